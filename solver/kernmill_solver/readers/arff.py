"""The reader for Weka's ARFF format, dense and sparse.

liac-arff parses the header. The data is split with Arrow, a block of lines at a time, after each
quoted value has been replaced with a placeholder.
"""

import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any, NamedTuple

import arff
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from kernmill_solver.common.limits import FileLimits
from kernmill_solver.common.messages import quote_value
from kernmill_solver.common.types import Matrix
from kernmill_solver.parsing.dates import get_format_order
from kernmill_solver.parsing.numbers import cast_floats
from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.parsing.strings import is_in, match_regex
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.readers.text import iter_lines, iter_numbered_blocks, open_text
from kernmill_solver.tables.errors import EmptyFileError, InvalidFileError
from kernmill_solver.tables.matrix import select_storage
from kernmill_solver.tables.names import make_unique_names
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.tables.spill import stack_chunks

_ATTRIBUTE_PREFIX = r"""(?i)^(@attribute +(?:'[^']*'|"[^"]*"|\S+) +)"""
_DATE_ATTRIBUTE = re.compile(_ATTRIBUTE_PREFIX + r"""date\b *(['"]?)(.*?)\2\s*$""")
_STRPTIME_FIELDS = {
    "yyyy": "%Y",
    "yy": "%y",
    "MMMM": "%B",
    "MMM": "%b",
    "MM": "%m",
    "M": "%m",
    "dd": "%d",
    "d": "%d",
    "HH": "%H",
    "H": "%H",
    "hh": "%I",
    "h": "%I",
    "mm": "%M",
    "ss": "%S",
    "a": "%p",
    "SSS": "%f",
    "EEEE": "%A",
    "EEE": "%a",
    "Z": "%z",
    "X": "%z",
    "XXX": "%z",
    "%": "%%",
}
# An unclosed quote matches the last alternative, which is outside the group.
_QUOTED_VALUE = re.compile(
    r"""['"](?:((?<=')[^'\\\n]*(?:\\.[^'\\\n]*)*'|(?<=")[^"\\\n]*(?:\\.[^"\\\n]*)*")|.*)"""
)
_PLACEHOLDER = "'"
_VALUE = r"""(?:[^,\s\pZ"'{}]+|')"""
_DENSE_LINE = rf"^{_VALUE}?(?:\s*,\s*{_VALUE}?)*$"
_SPARSE_ENTRY = rf"\s*\d{{1,9}}\s+{_VALUE}\s*"
_SPARSE_LINE = rf"^\{{(?:{_SPARSE_ENTRY}(?:,{_SPARSE_ENTRY})*|\s*)\}}$"
_ESCAPE = re.compile(r"""\\(?:([0-7]{1,3})|u([0-9a-f]{4})|([\\"'%tnrbf]))""")
_CONTROL_ESCAPES = {"t": "\t", "n": "\n", "r": "\r", "b": "\b", "f": "\f"}


class _Entries(NamedTuple):
    """The values of a block of rows, in coordinate form and ordered by row."""

    rows: np.ndarray
    columns: np.ndarray
    tokens: pa.Array
    """Unquoted text, or null for a missing value."""


def is_arff(sample: str) -> bool:
    first_line = next((line for line in sample.splitlines() if line.strip()[:1] not in "%"), "")
    return first_line.lstrip().lower().startswith("@relation")


def read_arff(file: InputFile) -> RawTable:
    """Read an ARFF file. The matrix is sparse if the first row is."""
    with open_text(file.path, file.options.encoding) as stream:
        header_lines, date_types = _read_header(stream, file.limits)
        attributes = _parse_header(header_lines)
        blocks = _iter_data_lines(stream, len(header_lines))
        first_block = next(blocks, None)
        if first_block is None:
            raise EmptyFileError
        is_sparse = first_block[0][0].as_py().startswith("{")
        parser = _DataParser(attributes, is_sparse, file.limits)
        matrix = stack_chunks(parser.parse_block(*block) for block in chain([first_block], blocks))
    raw = RawTable("arff", [], select_storage(matrix) if is_sparse else matrix)
    raw.names = make_unique_names([name for name, _ in attributes], raw.warnings)
    for index, chunks in parser.text_chunks.items():
        name, (_, attribute_type) = raw.names[index], attributes[index]
        raw.text_columns[name] = pa.chunked_array(chunks)
        if isinstance(attribute_type, list):
            raw.declared_types[name] = ColumnType("category", keeps_na="NA" in attribute_type)
        elif index in date_types:
            raw.declared_types[name] = date_types[index]
    raw.string_columns = set(raw.text_columns)
    return raw


def _read_header(stream: IO[str], limits: FileLimits) -> tuple[list[str], dict[int, ColumnType]]:
    """Return the lines up to `@data`, adapted to liac-arff, and the date types, which it lacks."""
    lines: list[str] = []
    date_types, attribute_index = {}, -1
    for line in iter_lines(stream):
        if line.lstrip().startswith("@"):
            line = line.replace("\t", " ").lstrip()
            if match := _DATE_ATTRIBUTE.match(line):
                line = f"{match[1]}string"
                date_types[attribute_index] = _convert_date_format(match[3], len(lines) + 1)
            limits.check_shape(1, attribute_index, sparse=True)
            attribute_index += 1
        lines.append("" if line.lstrip().startswith("%") else line)
        if line[:5].lower() == "@data":
            break
    return lines, date_types


def _convert_date_format(pattern: str, line_number: int) -> ColumnType:
    """Convert a pattern of Java's SimpleDateFormat."""

    def convert_field(match: re.Match[str]) -> str:
        if match[1] is None and match[0] not in _STRPTIME_FIELDS:
            reason = f"the date format has the unsupported field {quote_value(match[0])}"
            raise _make_line_error(line_number, reason)
        return _STRPTIME_FIELDS[match[0]] if match[1] is None else match[1].replace("%", "%%")

    pattern = pattern.replace("\\", "")
    date_format = re.sub(r"'([^']*)'|([a-zA-Z])\2*|%", convert_field, pattern)
    return ColumnType("date", date_order=get_format_order(date_format), date_format=date_format)


def _parse_header(lines: list[str]) -> list[tuple[str, Any]]:
    """Return the name of each attribute, with its type name or its list of nominal values."""
    remaining_lines = iter(lines)
    try:
        return arff.load(remaining_lines, return_type=arff.DENSE_GEN)["attributes"]
    except arff.ArffException as error:
        reason = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(error).__name__).lower()
    except (IndexError, OverflowError, TypeError, ValueError) as error:
        reason = quote_value(str(error))
    raise _make_line_error(len(lines) - len(list(remaining_lines)), reason)


def _iter_data_lines(stream: IO[str], header_length: int) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """Yield blocks of trimmed lines that are neither blank nor comments, with their numbers."""
    for first_line, text in iter_numbered_blocks(stream, header_length + 1, 200 * header_length):
        lines = pc.utf8_trim_whitespace(pa.array(text.split("\n"), pa.large_string()))
        is_data = match_regex(lines, "^[^%]")
        if is_data.any():
            yield lines.filter(is_data), first_line + np.flatnonzero(is_data)


class _DataParser:
    """Parses blocks of data lines to matrices, and collects text columns in `text_chunks`."""

    def __init__(
        self, attributes: list[tuple[str, Any]], is_sparse: bool, limits: FileLimits
    ) -> None:
        limits.check_shape(1, len(attributes), is_sparse)
        self._attributes = attributes
        self._is_sparse = is_sparse
        self._limits = limits
        self._n_rows = 0
        types = [attribute_type for _, attribute_type in attributes]
        # Nominal {0,1} attributes are read as numbers, which keeps a bag of words sparse.
        self._is_binary = np.array([entry == ["0", "1"] for entry in types])
        self._is_text = np.array([entry == "STRING" or isinstance(entry, list) for entry in types])
        self._is_text &= ~self._is_binary
        self.text_chunks: dict[int, list[pa.Array]] = {
            index: [] for index in np.flatnonzero(self._is_text).tolist()
        }

    def parse_block(self, lines: pa.Array, line_numbers: np.ndarray) -> Matrix:
        shape = (len(lines), len(self._attributes))
        self._n_rows += len(lines)
        dense_column_count = len(self.text_chunks) if self._is_sparse else shape[1]
        self._limits.check_shape(self._n_rows, dense_column_count)
        entries = _split_entries(lines, line_numbers, shape[1])
        is_number = ~self._is_text[entries.columns]
        values = np.zeros(len(is_number))
        is_valid = np.ones(len(is_number), bool)
        values[is_number], is_valid[is_number] = cast_floats(entries.tokens.filter(is_number))
        is_binary = self._is_binary[entries.columns]
        is_valid[is_binary] = _is_declared(entries.tokens.filter(is_binary), ["0", "1"])
        self._collect_text(entries, len(lines), is_valid)
        if not is_valid.all():
            index = int(np.argmin(is_valid))
            name, attribute_type = self._attributes[entries.columns[index]]
            expected = "a declared value" if isinstance(attribute_type, list) else "a number"
            raise InvalidFileError(
                f"Line {line_numbers[entries.rows[index]]}, column {quote_value(name)}: "
                f"{quote_value(entries.tokens[index].as_py())} is not {expected}."
            )
        if not self._is_sparse:
            matrix = np.zeros(shape)
            matrix[entries.rows, entries.columns] = values
            return matrix
        chunk = sparse.csr_array((values, (entries.rows, entries.columns)), shape)
        chunk.eliminate_zeros()
        return chunk

    def _collect_text(self, entries: _Entries, n_rows: int, is_valid: np.ndarray) -> None:
        """Extend `text_chunks`, and clear `is_valid` for each undeclared nominal value."""
        text_entries = np.flatnonzero(self._is_text[entries.columns])
        slots = np.searchsorted(list(self.text_chunks), entries.columns[text_entries])
        entry_indices = np.full((len(self.text_chunks), n_rows), -1)
        entry_indices[slots, entries.rows[text_entries]] = text_entries
        for (column, chunks), indices in zip(self.text_chunks.items(), entry_indices, strict=True):
            is_omitted = indices < 0
            cells = entries.tokens.take(pa.array(indices, mask=is_omitted))
            _, attribute_type = self._attributes[column]
            if isinstance(attribute_type, list):
                is_valid[indices[~_is_declared(cells, attribute_type)]] = False
                # A sparse row omits the first declared value.
                cells = pc.if_else(is_omitted, pa.scalar(attribute_type[0], cells.type), cells)
            chunks.append(cells)


def _split_entries(lines: pa.Array, line_numbers: np.ndarray, n_columns: int) -> _Entries:
    """Split dense and sparse data lines into values, and validate their syntax and positions."""

    def check_lines(is_valid: np.ndarray, reason: str) -> None:
        if not is_valid.all():
            raise _make_line_error(line_numbers[np.argmin(is_valid)], reason)

    lines, quoted_values = _extract_quoted_values(lines, line_numbers)
    has_weight = match_regex(lines, r"[,}]\s*\{[^{},]*\}$")
    if has_weight.any():
        raise InvalidFileError(
            f"Line {line_numbers[has_weight.argmax()]} ends in a row weight, which is not "
            "supported. Put the weights in an attribute, and name it as the job's `weight`."
        )
    is_sparse_line = np.asarray(pc.starts_with(lines, "{"))
    check_lines(
        match_regex(lines, f"{_DENSE_LINE}|{_SPARSE_LINE}"),
        "values must be separated by commas, and quoted if they contain spaces or braces",
    )
    fields = pc.split_pattern(pc.ascii_trim(lines, "{}"), ",")
    offsets = np.asarray(fields.offsets)
    field_counts = np.diff(offsets)
    check_lines(is_sparse_line | (field_counts == n_columns), f"{n_columns:,} values are expected")
    tokens = pc.ascii_trim_whitespace(fields.values)
    rows = np.repeat(np.arange(len(lines)), field_counts)
    columns = np.arange(len(rows)) - offsets[rows]
    if is_sparse_line.any():
        # A dense value splits into one part, and a sparse one into two. The line `{}` has none.
        parts = pc.ascii_split_whitespace(tokens, max_splits=1)
        part_offsets = np.asarray(parts.offsets)
        has_index = np.diff(part_offsets) == 2
        columns[has_index] = parts.values.take(part_offsets[:-1][has_index]).cast(pa.int64())
        is_entry = has_index | ~is_sparse_line[rows]
        tokens = parts.values.take(part_offsets[1:][is_entry] - 1)
        rows, columns = rows[is_entry], columns[is_entry]
        is_valid = np.ones(len(lines), bool)
        is_valid[rows[columns >= n_columns]] = False
        check_lines(is_valid, f"an index is not below the number of attributes, {n_columns:,}")
        cell_indices = np.sort(rows * n_columns + columns, kind="stable")
        is_valid[cell_indices[1:][np.diff(cell_indices) == 0] // n_columns] = False
        check_lines(is_valid, "an index appears twice")
    tokens = pc.if_else(pc.or_(pc.equal(tokens, "?"), pc.equal(tokens, "")), None, tokens)
    if quoted_values:
        is_quoted = pc.equal(tokens, _PLACEHOLDER).fill_null(False)
        tokens = pc.replace_with_mask(tokens, is_quoted, pa.array(quoted_values, tokens.type))
    return _Entries(rows, columns, tokens)


def _extract_quoted_values(lines: pa.Array, line_numbers: np.ndarray) -> tuple[pa.Array, list[str]]:
    """Return `lines` with a placeholder for each quoted value, and those values unescaped."""
    if not match_regex(lines, "['\"]").any():
        return lines, []
    segments = _QUOTED_VALUE.split("\n".join(lines.to_pylist()))
    unquoted, quoted = segments[::2], segments[1::2]
    if None in quoted:
        line_index = "".join(unquoted[: quoted.index(None) + 1]).count("\n")
        raise _make_line_error(line_numbers[line_index], "a quote is not closed")
    # Each match includes its closing quote.
    values = [
        _ESCAPE.sub(_decode_escape, text[:-1]) if "\\" in text else text[:-1] for text in quoted
    ]
    return pa.array(_PLACEHOLDER.join(unquoted).split("\n"), pa.large_string()), values


def _decode_escape(match: re.Match[str]) -> str:
    octal, hexadecimal, character = match.groups()
    if character:
        return _CONTROL_ESCAPES.get(character, character)
    return chr(int(octal, 8) if octal else int(hexadecimal, 16))


def _is_declared(tokens: pa.Array, declared_values: list[str]) -> np.ndarray:
    return is_in(tokens, frozenset(declared_values)) | np.asarray(tokens.is_null())


def _make_line_error(line_number: int, reason: str) -> InvalidFileError:
    return InvalidFileError(f"Line {line_number} is not valid ARFF: {reason}.")
