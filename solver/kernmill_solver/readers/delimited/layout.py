"""Detects the header, the first data row and the decimal separator from a sample of rows.

In this module, "numeric" means that a cell looks like a number or a date.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa

from kernmill_solver.common.messages import quote_value
from kernmill_solver.parsing.missing import MISSING_NUMBER
from kernmill_solver.parsing.numbers import (
    describe_ambiguous_separator,
    describe_changed_separator,
    detect_decimal_separator,
    find_point_grouped_numbers,
    parse_plain_number,
    parse_quantity,
)
from kernmill_solver.readers.delimited.dialect import find_modal_width
from kernmill_solver.readers.delimited.records import Record
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.tables.errors import EmptyFileError, InvalidFileError
from kernmill_solver.tables.names import normalize_name
from kernmill_solver.tables.schema import Schema

SAMPLE_ROWS = 200
_SAMPLE_COLUMNS = 300
_MAX_TITLE_ROWS = 50
_NUMERIC_CELL = re.compile(
    r"[-+−(]?[$€£¥]? ?[-−]?[.,]?\d[\d.,:/' \xa0\u202fTZeE+-]*(\)| ?[%$€£]| [a-z]{1,3})?"
)
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")

Row = list[str]


@dataclass(frozen=True)
class TableLayout:
    """The position and shape of the table in a text file or a worksheet.

    Attributes
    ----------
    width : int
        The number of columns.
    header : list of str or None
        The column names as written, if there are any.
    first_line : int
        The line number of the first data row.
    is_first_column_numeric : bool
    warnings : list of str
    decimal : {".", ","} or None
        The decimal separator, if the options or the sample determine it.
    ambiguous_number : str or None
        A cell such as 1.234, if `decimal` is None and the sample has one.
    keeps_empty_rows : bool
        Whether a row of `width` empty cells is data, as it is in rows to predict.
    keeps_full_rows : bool
        Whether a row of `width` cells is data, even if it resembles a total or a note.
    """

    width: int
    header: list[str] | None
    first_line: int
    is_first_column_numeric: bool
    warnings: list[str]
    decimal: str | None
    ambiguous_number: str | None
    keeps_empty_rows: bool
    keeps_full_rows: bool


def detect_layout(records: list[Record], file: InputFile) -> TableLayout:
    """Detect the layout from the first non-blank rows. A model's schema helps find the header."""
    options, schema = file.options, file.schema
    sample = [record for record in records if not re.fullmatch(r"sep=.?", record.cells[0])]
    if not sample:
        raise EmptyFileError
    rows = [list(map(str.strip, record.cells)) for record in sample]
    width = find_modal_width([len(row) for row in rows])
    numeric_columns = _find_numeric_columns([row for row in rows if len(row) == width])
    header_index = _count_title_rows(rows, width, numeric_columns)
    has_header = options.header
    if has_header is None:
        has_header = _is_header(
            rows[header_index], rows[header_index + 1 :], numeric_columns, schema
        )
    data_index, header, warnings = header_index, None, []
    if has_header:
        rows[header_index][0] = re.sub(r"^# +(?=\S)", "", rows[header_index][0])
        keeps_unit_row = file.marks_invalid or (schema is not None and not numeric_columns)
        header_index, data_index = _resolve_header_rows(
            rows, header_index, width, numeric_columns, keeps_unit_row
        )
        data_rows = [row for row in rows[data_index:] if len(row) == width]
        header = _align_header(rows[header_index], width, data_rows)
        if len(header) > len(rows[header_index]):
            warnings.append("The header has one name too few, so the first column names the rows.")
        width = len(header)
    if data_index >= len(rows) and schema is None:
        raise EmptyFileError("The file has a header but no rows of data.")
    title_lines = [sample[i].line_number for i in range(data_index) if i != header_index]
    if title_lines:
        warnings.append(describe_skipped_lines(title_lines, "a title or note above the data"))

    numeric_indices = [index for index in numeric_columns if index < width]
    numeric_cells = [
        row[index] for row in rows[data_index:] if len(row) >= width for index in numeric_indices
    ]
    numeric_strings = pa.array(numeric_cells, pa.string())
    decimal = options.decimal or detect_decimal_separator(numeric_strings)
    if schema is not None and not options.decimal:
        warnings += describe_changed_separator(numeric_strings, decimal, schema.decimal)
    if not options.decimal and (decimal or (schema and schema.decimal)) != ",":
        full_records = [record for record in sample[data_index:] if len(record.cells) >= width]
        for index in numeric_indices:
            _check_point_grouping(full_records, index, (header and header[index]) or str(index + 1))
    return TableLayout(
        width=width,
        header=header,
        first_line=_find_first_line(records, len(sample) - data_index, has_header),
        is_first_column_numeric=0 in numeric_columns,
        warnings=warnings,
        decimal=decimal,
        ambiguous_number=None if decimal else find_ambiguous_number(numeric_cells),
        keeps_empty_rows=schema is not None,
        keeps_full_rows=file.marks_invalid or (schema is not None and 0 not in numeric_columns),
    )


def _find_first_line(records: list[Record], data_count: int, has_header: bool) -> int:
    """Return the line of the first row, which may be empty. `data_count` records are data."""
    if not has_header:
        return 1 if data_count == len(records) else records[-data_count].line_number
    line_number, cells = records[-data_count - 1]
    next_line = line_number + len(re.split(r"\r\n?|\n", " ".join(cells)))
    # A line break in a worksheet's cell does not start a line.
    return min(next_line, records[-data_count].line_number) if data_count else next_line


def find_ambiguous_number(cells: Iterable[str]) -> str | None:
    """Return the first cell like 1.234, whose point may be a thousands separator."""
    return next(filter(_AMBIGUOUS_NUMBER.fullmatch, cells), None)


def describe_assumed_decimal_point(cell: str) -> str:
    return (
        f"The point in numbers like {quote_value(cell)} is read as the decimal separator. "
        "If it groups thousands, set `decimal` to ','."
    )


def describe_skipped_lines(line_numbers: Sequence[int] | np.ndarray, reason: str) -> str:
    suffix = f" and {len(line_numbers) - 5:,} more" if len(line_numbers) > 5 else ""
    return f"Skipped as {reason}: line {', '.join(map(str, line_numbers[:5]))}{suffix}."


def _check_point_grouping(records: list[Record], index: int, name: str) -> None:
    """Reject a column with both 835 and 1.500: no decimal format pads one and not the other."""
    for cell in find_point_grouped_numbers(record.cells[index] for record in records):
        if re.search(r"0\D*$", cell):
            record = next(record for record in records if record.cells[index] == cell)
            raise InvalidFileError(
                f"Line {record.line_number}, column {quote_value(name)}: "
                f"{quote_value(cell.strip())} {describe_ambiguous_separator('point')}"
            )


def _is_numeric(cell: str) -> bool:
    return len(cell) < 400 and (
        cell.removeprefix("-").replace(".", "", 1).isdecimal()  # Cheaper than the pattern.
        or bool(_NUMERIC_CELL.fullmatch(cell))
        or cell.lower() in ("inf", "-inf")
    )


def _is_text(cell: str) -> bool:
    return cell not in MISSING_NUMBER and not _is_numeric(cell)


def _find_numeric_columns(rows: list[Row]) -> list[int]:
    """Return the indices of numeric columns, judged by the second half of `rows`."""
    rows = rows[len(rows) // 2 :]
    width, edge_width = len(rows[0]), _SAMPLE_COLUMNS // 2
    indices = []
    for index in sorted({*range(width)[:edge_width], *range(width)[-edge_width:]}):
        cells = [row[index] for row in rows if row[index] not in MISSING_NUMBER]
        if cells and sum(map(_is_numeric, cells)) > 0.7 * len(cells):
            indices.append(index)
    return indices


def _count_title_rows(rows: list[Row], width: int, numeric_columns: list[int]) -> int:
    """Count the titles, comments and notes that precede the header or the data."""
    filled_counts = [sum(map(bool, row)) for row in rows]
    median_count = sorted(filled_counts)[len(rows) // 2]
    max_title_rows = min(_MAX_TITLE_ROWS, len(rows) - 1)
    for index in range(max_title_rows):
        row, next_row, filled_count = rows[index], rows[index + 1], filled_counts[index]
        is_full_row = len(row) == width and filled_count > 2
        if is_full_row and not any(_is_text(row[column]) for column in numeric_columns):
            return index
        is_comment = row[0].startswith("#") and (len(row) != width or next_row[0].startswith("#"))
        is_title = filled_count == 1 and median_count > 1 and _is_text(row[0])
        # Notes and group headings have fewer cells than a header below them.
        has_header_below = any(
            filled_counts[later] > filled_count
            and _has_names(rows[later], numeric_columns)
            and not _is_unit_row(rows[later], [])
            for later in range(index + 1, min(index + 20, len(rows) - 1))
        )
        is_short = filled_count <= max(2, median_count / 2) or len(row) < width - 1
        is_sentence = len(row) < width and row[0].count(" ") > 1 and all(map(_is_text, next_row))
        if not (is_comment or is_title or (has_header_below and is_short) or is_sentence):
            return index
    return max_title_rows


def _has_names(row: Row, numeric_columns: list[int]) -> bool:
    """Return whether `row` has text in over half of the numeric columns that it fills."""
    cells = [row[index] for index in numeric_columns if index < len(row) and row[index]]
    return sum(map(_is_text, cells)) > len(cells) / 2


def _is_unit_row(row: Row, numeric_columns: list[int]) -> bool:
    """Return whether `row` is a second header: bracketed, or text over the numeric columns."""
    labels = [cell for cell in row if cell.strip("-–—")]
    if all(re.match(r"\(|\[(?!\s*-?[\d.])", cell) and not _is_numeric(cell) for cell in labels):
        return True
    other_cells = (cell for index, cell in enumerate(row) if index not in numeric_columns)
    if len(numeric_columns) <= 1 and any(other_cells):
        return False
    cells = [row[index] for index in numeric_columns if index < len(row)]
    has_number = any(_is_numeric(cell) or parse_quantity(cell, ".") for cell in cells)
    return any(map(_is_text, cells)) and not has_number


def _resolve_header_rows(
    rows: list[Row], first_index: int, width: int, numeric_columns: list[int], keeps_unit_row: bool
) -> tuple[int, int]:
    """Return the indices of the names and of the first data row, for one or two header rows."""
    second_index = first_index + 1
    if second_index >= len(rows) - 2:
        return first_index, second_index
    second_row = rows[second_index]
    if len(second_row) != width or not _is_unit_row(second_row, numeric_columns):
        return first_index, second_index
    # A first row with repeated names only groups the unique names of the second.
    names = [name for name in rows[first_index] if name]
    is_group_row = len(set(names)) < len(names) and len(set(second_row)) == width
    if is_group_row or not keeps_unit_row:
        return second_index if is_group_row else first_index, second_index + 1
    return first_index, second_index


def _is_header(
    row: Row, later_rows: list[Row], numeric_columns: list[int], schema: Schema | None
) -> bool:
    if schema is not None:
        known_names = set(map(normalize_name, row)) & set(
            map(normalize_name, [*schema.names, *schema.vectors])
        )
        if any(map(_is_text, known_names)) or row in (schema.names, schema.inputs.names):
            return True
    if not later_rows:
        return schema is None and all(map(_is_text, filter(None, row)))
    if _has_names(row, numeric_columns):
        return True
    if numeric_columns:
        return _is_numeric_header(row, later_rows)
    # Values recur in their column, and names do not.
    has_recurring_cell = any(
        index < len(later_row) and later_row[index] == cell
        for index, cell in islice(enumerate(row), _SAMPLE_COLUMNS)
        if cell
        for later_row in later_rows
    )
    return not has_recurring_cell and (schema is None or schema.has_header)


def _is_numeric_header(row: Row, later_rows: list[Row]) -> bool:
    """Recognize increasing names such as `0,1,2,label`, or years or wavelengths beside a name."""
    sample = later_rows[:20]
    if len(sample) < 3 or sum(map(_is_increasing, sample)) > len(sample) / 2:
        return False
    if not _is_increasing(row):
        return False
    steps = list(_iter_steps(row))
    has_name = any(
        _is_text(cell)
        and _is_atypical(cell, [later[index] for later in later_rows if index < len(later)])
        for index, cell in enumerate(row)
    )
    if set(steps) == {1} and (row[0] or row[1]) in ("0", "1"):
        has_fraction_below = any("." in cell for cell in later_rows[0][: len(steps)])
        if has_name or len(steps) >= 4 or not row[0] or has_fraction_below:
            return True
    return has_name and len(steps) >= 2 and (len(set(steps)) == 1 or len(steps) >= 7)


def _iter_steps(row: Row) -> Iterator[float]:
    """Yield the differences between consecutive plain numbers of `row`."""
    numbers = (number for number in map(parse_plain_number, row) if number is not None)
    return (right - left for left, right in pairwise(numbers))


def _is_increasing(row: Row) -> bool:
    steps = _iter_steps(row)
    return next(steps, 0) > 0 and not any(step <= 0 for step in steps)


def _is_atypical(cell: str, column: list[str]) -> bool:
    """Return whether `cell` is absent from a column that is categorical or numeric."""
    return cell not in column and (len(set(column)) <= len(column) / 2 or _is_numeric(column[0]))


def _align_header(names: Row, width: int, data_rows: list[Row]) -> Row:
    """Allow for trailing delimiters, and for R's row names, which have no header cell."""
    while len(names) > width and not names[-1]:
        names = names[:-1]
    if len(names) == width - 1 and any(row[-1] for row in data_rows):
        first_cell = data_rows[0][0]
        are_unique = len({row[0] for row in data_rows}) == len(data_rows)
        if are_unique and (not _is_numeric(first_cell) or first_cell.isdigit()):
            return ["", *names]
    return names
