"""The reader for Excel workbooks. Cells are formatted as text, and then read as in a CSV file."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    MergedCellsNotSupported,
    SheetVisibleEnum,
)

from kernmill_solver.common.limits import FileLimits
from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.parsing.units import FRACTION
from kernmill_solver.readers.delimited.layout import (
    SAMPLE_ROWS,
    describe_assumed_decimal_point,
    detect_layout,
    find_ambiguous_number,
)
from kernmill_solver.readers.delimited.reader import convert_blocks
from kernmill_solver.readers.delimited.records import RecordBlock
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.readers.xlsx_markup import check_sheet_extents, inspect_sheet
from kernmill_solver.tables.errors import EmptyFileError, InvalidFileError
from kernmill_solver.tables.formatting import format_numbers
from kernmill_solver.tables.schema import ColumnType

_THOUSANDS_GROUP = re.compile(r"[.,]\d{3}(?!\d)")
_BLOCK_CELLS = 1 << 16


def is_xlsx(member_names: list[str]) -> bool:
    return "[Content_Types].xml" in member_names


def read_xlsx(file: InputFile) -> RawTable:
    """Read the sheet `options.sheet`, or else the largest visible one."""
    options = file.options
    if zipfile.is_zipfile(file.path):
        check_sheet_extents(file.path, file.limits)
    file.limits.prepare_unbounded_read()
    warnings: list[str] = []
    try:
        with open(file.path, "rb") as stream:
            workbook = CalamineWorkbook.from_filelike(stream)
        sheet = _select_sheet(workbook, options.sheet, warnings)
        rows = np.array(sheet.to_python(), dtype=object, ndmin=2)
        _fill_merged_cells(rows, sheet, file.limits)
    except CalamineError as error:
        raise InvalidFileError(f"The workbook cannot be read: {quote_value(str(error))}.") from None
    first_row, first_column = sheet.start or (0, 0)
    first_line = first_row + 1
    column_types = {
        index - first_column: ColumnType(unit=FRACTION)
        for index, count in inspect_sheet(file.path, sheet.name).items()
        if 0 <= index - first_column < rows.shape[1]
        and 2 * count > list(map(type, rows[:, index - first_column])).count(float)
    }
    grouped_texts: list[str] = []
    blocks = list(_iter_blocks(rows, first_line, options.decimal, grouped_texts))
    records = chain.from_iterable(block.iter_records() for block in blocks)
    layout = detect_layout(list(islice(records, SAMPLE_ROWS)), file)
    if layout.decimal == "," and not options.decimal:
        # Text cells have decimal commas, so numeric cells are formatted with them too.
        blocks = list(_iter_blocks(rows, first_line, ",", []))

    def iter_data_blocks() -> Iterator[RecordBlock]:
        return (block.select_rows(block.line_numbers >= layout.first_line) for block in blocks)

    data_layout = replace(layout, decimal=layout.decimal or ".")
    raw = convert_blocks(iter_data_blocks, data_layout, "xlsx", file, column_types)
    # Only text cells can make the decimal separator ambiguous.
    raw.decimal = layout.decimal or (None if grouped_texts else ".")
    raw.warnings += warnings
    ambiguous_number = find_ambiguous_number(grouped_texts)
    if ambiguous_number and not options.decimal and layout.decimal != ",":
        raw.warnings.append(describe_assumed_decimal_point(ambiguous_number))
    return raw


def _select_sheet(workbook: CalamineWorkbook, name: str | None, warnings: list[str]) -> Any:
    if name is not None:
        if name not in workbook.sheet_names:
            raise InvalidFileError(
                f"`sheet` is {quote_value(name)}, but the workbook has only "
                f"{quote_values(workbook.sheet_names)}."
            )
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    largest, nonempty_names = None, []
    for metadata in workbook.sheets_metadata:
        if metadata.visible != SheetVisibleEnum.Visible:
            continue
        sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
        if sheet.height:
            nonempty_names.append(sheet.name)
            if largest is None or sheet.height * sheet.width > largest.height * largest.width:
                largest = sheet
    if largest is None:
        raise EmptyFileError("The workbook has no rows of data.")
    if len(nonempty_names) > 1:
        warnings.append(
            f"Read {quote_value(largest.name)}, the largest of the sheets "
            f"{quote_values(nonempty_names)}. Set `sheet` to read another."
        )
    return largest


def _fill_merged_cells(rows: np.ndarray, sheet: Any, limits: FileLimits) -> None:
    """Copy the value of each merged range to all of its cells, unless it is a title."""
    cell_count = 0
    with suppress(MergedCellsNotSupported):
        for corners in sheet.merged_cell_ranges:
            (top, left), (bottom, right) = np.subtract(corners, sheet.start or 0)
            cells = rows[top : bottom + 1, left : right + 1]
            cell_count += cells.size + rows.shape[1]
            limits.check_shape(cell_count, 1)
            if min(top, left) >= 0 and cells.size and np.count_nonzero(rows[top] != "") > 1:
                cells[:] = cells[0, 0]


def _iter_blocks(
    rows: np.ndarray, first_line: int, decimal: str | None, grouped_texts: list[str]
) -> Iterator[RecordBlock]:
    """Format `rows` as text. Text cells like "1.234" or "1,234" are added to `grouped_texts`."""
    step = max(1, _BLOCK_CELLS // max(1, rows.shape[1]))
    for start in range(0, len(rows) if rows.size else 0, step):
        cells = rows[start : start + step].copy()
        is_number = np.equal(np.frompyfunc(type, 1, 1)(cells), np.array(float, object))
        numbers = format_numbers(cells[is_number].astype(float))
        if decimal == ",":
            numbers = [number.replace(".", ",") for number in numbers]
        texts = list(map(str, cells[~is_number]))
        grouped_texts += filter(_THOUSANDS_GROUP.search, texts)
        cells[is_number], cells[~is_number] = np.array(numbers, object), np.array(texts, object)
        n_rows, n_columns = cells.shape
        yield RecordBlock(
            cells=pa.array(cells.ravel(), pa.large_string()),
            cell_counts=np.full(n_rows, n_columns),
            line_numbers=first_line + start + np.arange(n_rows),
        )
