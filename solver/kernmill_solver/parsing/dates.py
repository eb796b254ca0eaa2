"""Dates, parsed to days since 1970 in UTC, and durations, parsed to days."""

import re
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from kernmill_solver.parsing.errors import DateOrderError
from kernmill_solver.parsing.strings import match_regex
from kernmill_solver.tables.schema import ColumnType

MILLISECONDS_PER_DAY = 86_400_000
_EPOCH, _UTC_EPOCH = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH_NAME = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_YEAR, _FULL_YEAR = r"(?P<year>\d{4}|\d\d)", r"(?P<year>\d{4})"
_CLOCK = (
    r"(?P<hour>\d{1,6}):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
)
_TIME = rf"(?:(?:t|,? +){_CLOCK} ?(?:z|utc|gmt)?(?:(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?"
_DATE_PATTERNS = [
    re.compile(pattern + _TIME, re.ASCII)
    for pattern in (
        rf"(?P<day>\d\d?)(?P<separator>[-/.])(?P<month>\d\d?)[-/.]{_YEAR}",
        rf"{_FULL_YEAR}[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        rf"(?P<day>\d\d?)\.?[- ]{_MONTH_NAME}[- ,]+{_YEAR}",
        rf"{_MONTH_NAME} (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_FULL_YEAR}",
        r"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)",
        r"(?P<month>\d\d?)/(?P<year>(?:19|20)\d\d)",
        rf"{_MONTH_NAME}[- ]{_FULL_YEAR}",
    )
]
_DURATION_PATTERNS = [
    re.compile(rf"(?:(?P<day>-?\d+) days?,? \+?)?(?P<sign>-?){_CLOCK}", re.ASCII),
    re.compile(
        r"(?P<sign>-?)p(?=.)(?:(?P<day>-?\d+)d)?"
        r"(?:t(?=.)(?:(?P<hour>\d+)h)?(?:(?P<minute>\d+)m)?(?:(?P<second>\d+(?:\.\d+)?)s)?)?",
        re.ASCII,
    ),
]
# With 14 digits, a number is more likely a timestamp such as 20240131143000.
_EPOCH_MILLISECONDS = re.compile(r"-?[0-9]{1,13}(\.0)?")


def parse_date(text: str, column_type: ColumnType) -> float | None:
    """Return None if `text` is not a date. Raise `DateOrderError` if it may be read wrongly."""
    date_format = column_type.date_format
    try:
        if date_format and get_format_order(date_format) in (None, column_type.date_order):
            timestamp = datetime.strptime(text, date_format)
            if "%y" in date_format:
                timestamp = timestamp.replace(year=_expand_year(timestamp.year, column_type))
            return _count_days(timestamp)
    except (ValueError, re.error):
        pass
    try:
        if text[4:5] == text[7:8] == "-":
            return _count_days(datetime.fromisoformat(text))
    except ValueError:
        pass
    if _EPOCH_MILLISECONDS.fullmatch(text):
        # Any other number could be in seconds or days, or be a date such as 20240131.
        value = float(text)
        is_milliseconds = abs(value) >= 1e10 or value % MILLISECONDS_PER_DAY == 0
        return value / MILLISECONDS_PER_DAY if is_milliseconds else None
    fields = _match_fields(text, _DATE_PATTERNS)
    return None if fields is None else _convert_date_fields(fields, column_type)


def parse_duration(text: str) -> float | None:
    """Parse `14:30`, `2:30 PM`, `1 days 14:30:00` or `P1DT14H30M`, or return None."""
    fields = _match_fields(text, _DURATION_PATTERNS)
    if fields is None:
        return None
    days, seconds = float(fields["day"] or 0), _count_seconds(fields)
    is_negative = bool(fields["sign"])
    return (days * 86_400 + seconds) / (-86_400 if is_negative else 86_400)


def get_format_order(date_format: str) -> str | None:
    """Return the date order of a `strptime` format that starts with the day or the month."""
    return {"%d": "dmy", "%m": "mdy"}.get(date_format[:2])


def detect_date_order(strings: pa.Array) -> str | None:
    """Return the order of day and month that more of `strings` require, if any does."""
    day = r"(1[3-9]|[23]\d)"
    dmy_count = match_regex(strings, rf"^({day}[-/]\d\d?[-/]|\d\d?\.\d\d?\.)\d\d").sum()
    mdy_count = match_regex(strings, rf"^\d\d?[-/]{day}[-/]\d\d").sum()
    return "mdy" if mdy_count > dmy_count else "dmy" if dmy_count else None


def select_first_year(days: np.ndarray, is_century_known: bool) -> int:
    """Return the first of 100 years that are centered on the dates `days`, of which none is NaN.

    Without their century, the dates start after the longest run of years that none of them has,
    and their center is at most 15 years from now.
    """
    years = 1970 + np.floor(days / 365.2425)
    if is_century_known:
        return int(np.clip(np.round(np.median(years), -1) - 50, 1, 9900))
    years, current_year = np.unique(years % 100), datetime.now(UTC).year
    gaps = np.diff(years, append=years[0] + 100)
    if gaps.max() < 10:
        return current_year - 99
    latest = current_year + 15 - 50
    return int(latest - (latest - years[gaps.argmax()] - gaps.max() // 2) % 100)


def _expand_year(year: int, column_type: ColumnType) -> int:
    """Return the first year from `column_type.first_year` on with the last two digits of `year`."""
    return column_type.first_year + (year - column_type.first_year) % 100


def _count_days(timestamp: datetime) -> float:
    return (timestamp - (_UTC_EPOCH if timestamp.tzinfo else _EPOCH)).total_seconds() / 86_400


def _match_fields(text: str, patterns: list[re.Pattern[str]]) -> dict[str, str] | None:
    text = text.lower() if len(text) < 100 else ""
    for pattern in patterns:
        if match := pattern.fullmatch(text):
            return match.groupdict("")
    return None


def _count_seconds(fields: dict[str, str]) -> float:
    hour = int(fields["hour"] or 0)
    if fields.get("half"):
        hour = hour % 12 + 12 * (fields["half"] == "pm")
    return 3600 * hour + 60 * int(fields["minute"] or 0) + float(fields["second"] or 0)


def _convert_date_fields(fields: dict[str, str], column_type: ColumnType) -> float | None:
    year, day, month_text = int(fields["year"]), int(fields.get("day", 1)), fields["month"]
    month = int(month_text) if month_text.isdigit() else _MONTHS.index(month_text) + 1
    if len(fields["year"]) == 2:
        year = _expand_year(year, column_type)
    if fields.get("separator") in ("-", "/"):
        order = column_type.date_order
        if order is None and day != month and max(day, month) <= 12 and min(day, month):
            raise DateOrderError(
                "could have the day or the month first. Set `date_order` to dmy or mdy."
            )
        if order == "mdy" or (order is None and month > 12):
            day, month = month, day
        if day <= 12 < month <= 31:
            raise DateOrderError(
                f"does not fit {order}, the column's date order. Write all dates in one order, "
                "and give that as `date_order`."
            )
    try:
        seconds = datetime(year, month, day, tzinfo=UTC).timestamp()
    except ValueError:
        return None
    if zone := fields["zone"]:
        seconds -= 3600 * int(zone) + 60 * int(zone[0] + (fields["zone_minute"] or "0"))
    return (seconds + _count_seconds(fields)) / 86_400 if int(fields["hour"] or 0) <= 24 else None
