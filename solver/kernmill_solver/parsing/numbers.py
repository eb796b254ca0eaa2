"""Numbers in plain and locale-specific notation: 1234.5, 1.234,5, (1,234.50), $12, 7 kg."""

import re
from collections.abc import Iterable
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernmill_solver.common.messages import quote_value
from kernmill_solver.parsing.strings import match_regex

MAX_MAGNITUDE = 1e100
"""Squares and sums of larger values can overflow."""
NOT_FINITE = (
    f"is not a finite number of magnitude up to {MAX_MAGNITUDE:.0e}. "
    "Correct it, or leave it empty or null."
)

_FLOAT_LITERAL = r"^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(?i:nan|inf|infinity))$"
_PLAIN_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_CURRENCY = "[A-Z]{0,2}[$€£¥₹]"
# Other letters that directly follow digits are more often part of a code, as in 4G or 2nd.
_ATTACHED_UNIT = (
    "[kcm]?m|[km]?g|m?[lLs]|lbs?|oz|mi|ft|in|km/h|mph|min|h|hrs?|yrs?|[kKMGT]B|[kMG]?Hz|k?Wh?|hp|cc"
)
_QUANTITY_PATTERNS = {
    decimal: re.compile(
        rf"(?P<open>\(?)(?P<sign>[-+]?)(?:(?P<prefix>{_CURRENCY}|[A-Z]{{3}}(?= )) ?)?"
        r"(?P<inner_sign>[-(]?)"
        rf"(?P<digits>(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}' ]\d{{2,3}})*[{group}' ]\d{{3}})"
        rf"(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))"
        r"(?P<trailing_sign>-?)"
        rf"(?P<suffix> ?(?:%|{_CURRENCY}|°[CF]?|{_ATTACHED_UNIT})| [a-zA-Zμ][a-zA-Z/]{{0,7}}[23]?)?"
        r"(?P<close>\)?)",
        re.ASCII,
    )
    for decimal, group in (".,", ",.")
}
_MAX_NUMBER_LENGTH = 400
_MAX_SEPARATOR_SAMPLES = 1000
# A leading zero, or more digits than a float64 holds, indicates a code and not a quantity.
_NUMERIC_CODE = r"^(0[0-9]+|[0-9]{16,})$"
_AMBIGUOUS_NUMBER = r"^[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*$"
_INTEGER_BELOW_MILLION = re.compile(r"[^\d.,]*[1-9]\d{0,2}(\.\d{3})?[^\d.,]*")


def parse_plain_number(text: str) -> float | None:
    """Return the value of a finite float literal, or None for other text and codes like 02139."""
    if not _PLAIN_NUMBER.fullmatch(text) or (len(text) > 15 and text.isdigit()):
        return None
    return float(text)


def is_float_literal(strings: pa.Array) -> np.ndarray:
    """Return which strings `cast_floats` accepts: float literals and nulls."""
    return match_regex(strings, _FLOAT_LITERAL) | np.asarray(strings.is_null())


def cast_floats(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Cast float literals, and return the values (NaN if null or invalid) and a validity mask."""
    try:
        return np.asarray(strings.cast(pa.float64())), np.ones(len(strings), bool)
    except pa.ArrowInvalid:  # Arrow does not report which strings are invalid.
        is_valid = is_float_literal(strings)
        return np.asarray(pc.if_else(is_valid, strings, None).cast(pa.float64())), is_valid


def has_numeric_codes(strings: pa.Array) -> bool:
    """Return whether some strings are codes such as 02139, and none has a fraction."""
    has_code = bool(match_regex(strings, _NUMERIC_CODE).any())
    return has_code and not match_regex(strings, r"^-?[0-9]*[.,][0-9]+$").any()


def parse_quantity(text: str, decimal: str) -> tuple[float, str] | None:
    """Return the value and the unit of a number, which may have digit grouping and any sign."""
    if not text.isascii():
        text = normalize("NFKC", text).replace("−", "-").replace("’", "'")
    match = _QUANTITY_PATTERNS[decimal].fullmatch(text) if len(text) < _MAX_NUMBER_LENGTH else None
    if match is None:
        return None
    opening, sign, prefix, inner_sign, digits, trailing_sign, suffix, closing = match.groups("")
    if (opening + inner_sign).count("(") != len(closing):
        return None
    digits = digits.replace(",."[decimal == ","], "").replace("'", "").replace(" ", "")
    value = float(digits.replace(",", "."))
    is_negative = closing or "-" in (sign, inner_sign, trailing_sign)
    return -value if is_negative else value, (prefix + suffix).strip()


def detect_decimal_separator(strings: pa.Array) -> str | None:
    """Return the decimal separator under which more strings parse, or None for a tie."""
    is_ambiguous = match_regex(strings, _AMBIGUOUS_NUMBER)
    indices = np.flatnonzero(match_regex(strings, r"[.,][0-9]") & ~is_ambiguous)
    sample = strings.take(indices[:: 1 + len(indices) // _MAX_SEPARATOR_SAMPLES]).to_pylist()
    votes = sum(
        bool(parse_quantity(text, ".")) - bool(parse_quantity(text, ",")) for text in sample
    )
    return "." if votes > 0 else "," if votes < 0 else None


def find_point_grouped_numbers(strings: Iterable[str]) -> list[str]:
    """Return the strings like 3.449, if all other numbers are integers below 1000 and one is."""
    grouped_numbers, has_integer = [], False
    for text in strings:
        match = _INTEGER_BELOW_MILLION.fullmatch(text)
        if match and match[1]:
            grouped_numbers.append(text)
        elif match:
            has_integer = True
        elif re.search(r"[1-9]|0\.0", text):
            return []
    return grouped_numbers if has_integer else []


def describe_changed_separator(
    strings: pa.Array, detected: str | None, expected: str | None
) -> list[str]:
    """Return a warning if a string has another value with `detected` than with `expected`."""
    if None in (detected, expected) or detected == expected:
        return []
    return [
        f"Numbers like {quote_value(text)} are read with the decimal separator '{detected}', "
        f"which other cells have. If that is wrong, set `decimal` to '{expected}'."
        for text in strings.filter(match_regex(strings, _AMBIGUOUS_NUMBER))[:1].to_pylist()
    ]


def describe_ambiguous_separator(separator_name: str) -> str:
    """Return the end of an error message about a number with a "point" or a "comma"."""
    return (
        f"could have a decimal {separator_name} or a thousands separator. "
        "Set `decimal` to ',' or '.'."
    )
