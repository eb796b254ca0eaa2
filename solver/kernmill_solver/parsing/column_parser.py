"""Parses a column of text cells, in a given type or in one that it infers."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernmill_solver.common.messages import quote_value
from kernmill_solver.parsing import dates, numbers
from kernmill_solver.parsing.cells import parse_cell
from kernmill_solver.parsing.errors import CellError, DateOrderError, UnitError
from kernmill_solver.parsing.missing import MISSING_NUMBER, describe_na_values, get_missing_tokens
from kernmill_solver.parsing.raw_table import ParseOptions, RawTable
from kernmill_solver.parsing.strings import is_in, iter_values, match_regex
from kernmill_solver.parsing.units import DAYS
from kernmill_solver.tables.errors import InvalidFileError
from kernmill_solver.tables.schema import NUMBER, TEXT_TYPES, ColumnType, PassthroughType

_NUMBER_OR_DATE_PREFIX = re.compile(r"[A-Z]{0,2}\W{0,4}\d|[A-Za-z]{3,9}\.?[ -]-?\d")
_SHORT_YEAR = re.compile(r"^(?!\d{4})[^:]*[-/. ]\d\d($|[ ,T])")
_UPPERCASE_CODE = re.compile("[A-Z]{2,5}")
_SAMPLE_SIZE = 200
_MIN_VALID_FRACTION = 0.9
_MAX_NA_VALUES = 20


class ParsedColumn(NamedTuple):
    values: np.ndarray
    """The column as `Table.matrix` stores it."""
    column_type: ColumnType
    levels: list[str] | None = None


class ColumnParser:
    """Parses each distinct token of a column once, and maps the results back to the rows.

    Parameters
    ----------
    raw : RawTable
        Receives the warnings and errors.
    name : str
        A key of `raw.text_columns`.
    options : ParseOptions
    """

    def __init__(self, raw: RawTable, name: str, options: ParseOptions) -> None:
        self._raw, self._name, self._options = raw, name, options
        self._tokens, self._codes = _encode_tokens(raw.text_columns[name])
        self._is_present = ~is_in(self._tokens, MISSING_NUMBER)
        self._sample = self._sample_tokens(self._is_present)
        self._decimal = raw.decimal or "."

    def infer_and_parse(self) -> ParsedColumn:
        is_string = self._name in self._raw.string_columns
        if not self._sample:
            return ParsedColumn(np.full(len(self._codes), np.nan), NUMBER)
        if not is_string and {token.lower() for token in self._sample} <= {"true", "false"}:
            return self.parse_as(ColumnType("boolean"))
        if any(map(_NUMBER_OR_DATE_PREFIX.match, self._sample)):
            column = self._try_numbers(is_string) or self._try_durations() or self._try_dates()
            if column is not None:
                return column
        column = self.infer_format_and_parse(ColumnType("category"))
        levels = column.levels or []
        self._warn_similar_levels(levels)
        if _is_free_text(levels, int((~np.isnan(column.values)).sum())):
            return column._replace(column_type=replace(column.column_type, type="text"))
        return column

    def infer_format_and_parse(self, column_type: ColumnType) -> ParsedColumn:
        """Parse in a type that the user or the file declares, in the format that the cells have."""
        if column_type.type in TEXT_TYPES:
            keeps_na = column_type.keeps_na or self._has_uppercase_codes()
            column_type = replace(column_type, keeps_na=keeps_na)
        elif column_type.type == "number":
            column_type = self._infer_duration_type() or self._infer_number_type()
        elif column_type.type == "date":
            column_type = self._infer_date_type(column_type)
        return self.parse_as(column_type)

    def parse_as(self, column_type: ColumnType, is_required: bool = True) -> ParsedColumn:
        """Parse in `column_type`. An invalid cell is rejected if `is_required`, or else missing."""
        if column_type.type in TEXT_TYPES:
            return self._encode_levels(column_type)
        if column_type.type == "date":
            order = self._options.date_order or column_type.date_order
            column_type = replace(column_type, date_order=order or self._date_order)
        elif column_type.type == "number" and is_required:
            expected = column_type.decimal or self._raw.decimal
            self._decimal = self._detect_decimal(expected)
            if not self._options.decimal:
                self._raw.warnings += numbers.describe_changed_separator(
                    self._tokens, self._decimal, expected
                )
        values = self._parse_tokens(column_type)
        if is_required:
            is_na_value = is_in(self._tokens, frozenset(column_type.na_values))
            self._raw.warnings += describe_na_values(self._name, self._sample_tokens(is_na_value))
            for row_index, token, error in self._iter_errors(values, column_type):
                self._raw.reject_cell(row_index, self._name, token, error)
        return ParsedColumn(values[self._codes], column_type)

    def _parse_tokens(self, column_type: ColumnType) -> np.ndarray:
        """Return the value of each token, which is NaN if it is missing or invalid."""
        values, is_pending = np.full(len(self._tokens), np.nan), self._is_present
        if column_type.type == "number" and not column_type.is_duration:
            is_literal = self._is_literal
            if self._decimal == ",":
                is_literal = is_literal & ~match_regex(self._tokens, r"\.")
            values[is_literal], _ = numbers.cast_floats(self._tokens.filter(is_literal))
            is_pending = is_pending & ~is_literal

        def parse_token(token: str) -> float:
            try:
                return parse_cell(token, column_type, self._decimal)
            except CellError:
                return np.nan

        tokens = iter_values(self._tokens.filter(is_pending))
        values[is_pending] = np.fromiter(map(parse_token, tokens), np.float64)
        return values

    def _iter_errors(
        self, values: np.ndarray, column_type: ColumnType
    ) -> Iterator[tuple[int, str, CellError]]:
        """Yield the row index, token and error of each invalid cell, given the tokens' `values`."""
        for row_index in np.flatnonzero((np.isnan(values) & self._is_present)[self._codes]):
            token = self._tokens[int(self._codes[row_index])].as_py()
            try:
                parse_cell(token, column_type, self._decimal)
            except CellError as error:
                yield int(row_index), token, error

    def _try_numbers(self, is_string: bool) -> ParsedColumn | None:
        counts = (sum(bool(numbers.parse_quantity(t, mark)) for t in self._sample) for mark in ".,")
        if max(counts) < 0.2 * len(self._sample) or numbers.has_numeric_codes(self._tokens):
            return None
        column_type = self._infer_number_type()
        # A few distinct integer strings may be class labels, which must be returned as strings.
        are_few = self._is_present.sum() <= max(10, min(100, len(self._codes) / 2))
        if is_string and are_few and all(re.fullmatch(r"[-+]?\d+(\.0*)?", t) for t in self._sample):
            are_canonical = all(re.fullmatch(r"0|-?[1-9]\d*", token) for token in self._sample)
            if not (are_canonical and self._raw.format in ("json", "jsonl")):
                return None
            column_type = replace(column_type, label_type="string")
        return self._try_type(column_type)

    def _try_durations(self) -> ParsedColumn | None:
        column_type = self._infer_duration_type()
        return self._try_type(column_type) if column_type else None

    def _try_dates(self) -> ParsedColumn | None:
        def is_date(token: str) -> bool:
            try:
                return not token.isdigit() and dates.parse_date(token, NUMBER) is not None
            except DateOrderError:
                return True

        if sum(map(is_date, self._sample)) < len(self._sample) / 2:
            return None
        # Among dates in text, 0 denotes a missing one, and not 0 milliseconds since 1970.
        return self._try_type(self._infer_date_type(ColumnType("date", na_values=("0",))))

    def _try_type(self, column_type: ColumnType) -> ParsedColumn | None:
        """Accept `column_type` if few cells are invalid. Their tokens become `na_values`."""
        values = self._parse_tokens(column_type)
        is_invalid = np.isnan(values) & self._is_present
        if not is_invalid.any():
            return ParsedColumn(values[self._codes], replace(column_type, na_values=()))
        for row_index, token, error in self._iter_errors(values, column_type):
            cell = self._raw.describe_cell(row_index, self._name, token)
            if isinstance(error, DateOrderError):
                raise InvalidFileError(f"{cell} {error}")
            if isinstance(error, UnitError):
                self._raw.warnings.append(f"{cell} {error} Until then, the column is read as text.")
                return None
        cell_counts = np.bincount(self._codes, minlength=len(self._tokens))
        # Any number of cells may be bounds, such as `<0.4` for values below a detection limit.
        word_count = cell_counts[is_invalid & ~match_regex(self._tokens, r"^[<>≤≥]=? ?-?\d")].sum()
        if word_count > max(1, (1 - _MIN_VALID_FRACTION) * cell_counts[self._is_present].sum()):
            return None
        row_index, token = int(is_invalid[self._codes].argmax()), self._sample_tokens(is_invalid)[0]
        reason = (
            f"{self._raw.describe_cell(row_index, self._name, token)} is not a {column_type.type}"
        )
        if is_invalid.sum() > _MAX_NA_VALUES or np.count_nonzero(~np.isnan(values)) <= 10:
            self._raw.warnings.append(f"{reason}, so the whole column is read as text.")
            return None
        self._raw.warnings.append(
            f"{reason}. Such cells ({cell_counts[is_invalid].sum():,}) are read as missing; "
            "to keep them, set the column to category in `types`."
        )
        na_values = tuple(self._sample_tokens(is_invalid))
        return ParsedColumn(values[self._codes], replace(column_type, na_values=na_values))

    def _infer_number_type(self) -> ColumnType:
        self._decimal = self._detect_decimal(self._raw.decimal)
        tokens = self._sample_tokens(self._is_present & ~self._is_literal)
        quantities = filter(None, (numbers.parse_quantity(t, self._decimal) for t in tokens))
        units = Counter(unit for _, unit in quantities if unit)
        unit = self._raw.get_declared_type(self._name).unit or max(
            units, key=units.__getitem__, default=""
        )
        is_file_decimal = self._decimal == (self._raw.decimal or ".")
        return ColumnType(unit=unit, decimal=None if is_file_decimal else self._decimal)

    def _infer_duration_type(self) -> ColumnType | None:
        tokens = [token for token in self._sample if dates.parse_duration(token) is not None]
        # Beside 1:02:03, the token 59:30 could have minutes and seconds.
        has_one_format = len({token.count(":") for token in tokens}) == 1
        is_duration = has_one_format and len(tokens) > len(self._sample) / 2
        return ColumnType(unit=DAYS, is_duration=True) if is_duration else None

    def _infer_date_type(self, column_type: ColumnType) -> ColumnType:
        order = self._options.date_order or column_type.date_order or self._date_order
        column_type = replace(column_type, date_order=order)
        if "%y" not in column_type.date_format and not any(map(_SHORT_YEAR.search, self._sample)):
            return column_type
        days = self._parse_tokens(column_type)
        if np.isnan(days).all():
            return column_type
        return replace(
            column_type, first_year=dates.select_first_year(days[~np.isnan(days)], False)
        )

    def _detect_decimal(self, default: str | None) -> str:
        """Return the column's decimal separator, else `default`. Raise if it is ambiguous."""
        decimal = self._options.decimal or numbers.detect_decimal_separator(self._tokens) or default
        if decimal is not None:
            return decimal
        with_comma = self._sample_tokens(match_regex(self._tokens, ",[0-9]"))
        ambiguous = [token for token in with_comma if numbers.parse_quantity(token, ",")]
        separator_name = "comma" if ambiguous else "point"
        if ambiguous := ambiguous or numbers.find_point_grouped_numbers(iter_values(self._tokens)):
            row_index = np.argmax(self._codes == self._tokens.index(ambiguous[0]).as_py())
            cell = self._raw.describe_cell(int(row_index), self._name, ambiguous[0])
            raise InvalidFileError(f"{cell} {numbers.describe_ambiguous_separator(separator_name)}")
        return "."

    @cached_property
    def _is_literal(self) -> np.ndarray:
        return numbers.is_float_literal(self._tokens)

    @cached_property
    def _date_order(self) -> str | None:
        return dates.detect_date_order(self._tokens)

    def _sample_tokens(self, token_mask: np.ndarray) -> list[str]:
        return self._tokens.take(np.flatnonzero(token_mask)[:_SAMPLE_SIZE]).to_pylist()

    def _encode_levels(self, column_type: ColumnType) -> ParsedColumn:
        indices = np.flatnonzero(~is_in(self._tokens, get_missing_tokens(column_type)))
        indices = indices[np.asarray(pc.sort_indices(self._tokens.take(indices)))]
        level_codes = np.full(len(self._tokens), np.nan)
        level_codes[indices] = np.arange(len(indices))
        levels = self._tokens.take(indices).to_pylist()
        return ParsedColumn(level_codes[self._codes], column_type, levels)

    def _has_uppercase_codes(self) -> bool:
        """Return whether at least half of the tokens resemble `NA`, as `US` and `EMEA` do."""
        code_count = sum(bool(_UPPERCASE_CODE.fullmatch(token)) for token in self._sample)
        return code_count >= max(1, len(self._sample) / 2) and "YES" not in self._sample

    def _warn_similar_levels(self, levels: list[str]) -> None:
        if len(levels) > 1000:
            return
        levels_by_key: dict[str, str] = {}
        for level in levels:
            key = normalize("NFKC", level).casefold().rstrip(".")
            similar_level = levels_by_key.setdefault(key, level)
            if similar_level != level and len(level) > 1:
                self._raw.warnings.append(
                    f"Column {quote_value(self._name)} has both {quote_value(similar_level)} and "
                    f"{quote_value(level)}, which are different levels."
                )
                return


def encode_passthrough(cells: pa.Array, column_type: PassthroughType) -> ParsedColumn:
    """Encode `cells` as levels without normalizing them."""
    levels = pc.unique(cells).drop_null()
    levels = levels.filter(pc.not_equal(levels, ""))
    codes = pc.index_in(cells, levels).cast(pa.float64()).fill_null(np.nan)
    return ParsedColumn(np.asarray(codes), column_type, levels.to_pylist())


def _encode_tokens(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct trimmed and NFC-normalized tokens, and the token index of each cell."""
    encoded = pc.dictionary_encode(cells.fill_null("") if cells.null_count else cells)
    if isinstance(encoded, pa.ChunkedArray):
        # The last chunk's dictionary is complete, and unifying the chunks would hash it again.
        codes = np.asarray(pa.concat_arrays([chunk.indices for chunk in encoded.chunks]))
        raw_tokens = encoded.chunks[-1].dictionary
    else:
        codes, raw_tokens = np.asarray(encoded.indices), encoded.dictionary
    tokens = pc.utf8_trim_whitespace(raw_tokens)
    if not pc.all(pc.string_is_ascii(tokens)).as_py():
        tokens = pc.replace_substring(pc.utf8_normalize(tokens, "NFC"), "\xa0", " ")
    if tokens.equals(raw_tokens):
        return tokens, codes
    merged = pc.dictionary_encode(tokens)
    return merged.dictionary, np.asarray(merged.indices)[codes]


def _is_free_text(levels: list[str], cell_count: int) -> bool:
    """Return whether the values repeat too rarely to be a category."""
    if len(levels) <= cell_count / 2:
        return False
    return len(levels) > 20 or sum(level.count(" ") for level in levels) >= 4 * len(levels)
