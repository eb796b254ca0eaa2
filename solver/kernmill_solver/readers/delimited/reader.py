"""Reads delimited text in blocks. Columns of plain numbers are never retained as text."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress, islice
from types import MappingProxyType

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernmill_solver.parsing.block_parser import parse_plain_columns
from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.parsing.strings import match_regex
from kernmill_solver.readers.delimited.dialect import (
    DELIMITERS,
    Dialect,
    detect_dialect,
    split_sample,
)
from kernmill_solver.readers.delimited.layout import (
    SAMPLE_ROWS,
    TableLayout,
    describe_assumed_decimal_point,
    detect_layout,
)
from kernmill_solver.readers.delimited.records import RecordBlock
from kernmill_solver.readers.delimited.row_filter import filter_rows
from kernmill_solver.readers.delimited.tokenizer import tokenize_blocks
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.readers.text import iter_blocks, iter_lines, open_text
from kernmill_solver.tables.errors import EmptyFileError
from kernmill_solver.tables.names import make_positional_names, make_unique_names
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.tables.spill import SpillBuffer, iter_chunks, spill_batches

_MIN_SAMPLE_LINES = 5
_MAX_SAMPLE_LENGTH = 1 << 20
_MAX_BLOCK_SIZE = 1 << 23


def read_delimited(file: InputFile) -> RawTable:
    """Read CSV, TSV or space-aligned text."""
    dialect, layout = _detect_structure(file)
    # A text column has a fixed cost per block, so a wide file is read in larger blocks.
    block_size = min(200 * layout.width, _MAX_BLOCK_SIZE) if layout.width > 1000 else 0

    def iter_record_blocks() -> Iterator[RecordBlock]:
        with open_text(file.path, file.options.encoding, newline="") as stream:
            # Titles are not tokenized, so that an unclosed quote in one cannot affect the data.
            for _ in islice(iter_lines(stream), layout.first_line - 1):
                pass
            yield from tokenize_blocks(iter_blocks(stream, block_size), dialect, layout.first_line)

    raw = convert_blocks(iter_record_blocks, layout, "csv", file)
    if layout.ambiguous_number and dialect.delimiter == ";":
        raw.warnings.append(describe_assumed_decimal_point(layout.ambiguous_number))
    return raw


def convert_blocks(
    open_blocks: Callable[[], Iterable[RecordBlock]],
    layout: TableLayout,
    format_name: str,
    file: InputFile,
    column_types: Mapping[int, ColumnType] = MappingProxyType({}),
) -> RawTable:
    """Convert rows of text cells to a `RawTable`.

    Parameters
    ----------
    open_blocks : callable
        Returns the rows from `layout.first_line` on. It is called again if the text of a column
        is needed after the first block has shown only plain numbers there.
    layout : TableLayout
    format_name : str
    file : InputFile
    column_types : mapping of int to ColumnType
        The types that the format declares, by column index.
    """
    raw = RawTable(format_name, [], np.empty(0), decimal=layout.decimal)
    raw.has_header = layout.header is not None
    if layout.header is None:
        raw.names = make_positional_names(layout.width)
    else:
        raw.names = make_unique_names(layout.header, raw.warnings)
    raw.warnings += layout.warnings
    values, line_buffer = SpillBuffer(), SpillBuffer(np.int64)
    is_plain = np.ones(layout.width, bool)
    text_indices: list[int] = []
    column_indices = dict(zip(raw.names, range(layout.width), strict=True))
    line_errors: dict[int, str] | None = {} if file.marks_invalid else None

    def iter_text_batches() -> Iterator[pa.RecordBatch]:
        for block in _prefetch_blocks(
            filter_rows(open_blocks(), layout, raw.warnings, line_errors)
        ):
            is_first_block = line_buffer.size == 0
            line_buffer.append(block.line_numbers)
            file.limits.check_shape(line_buffer.size, layout.width)
            numbers, is_plain[:] = parse_plain_columns(
                block.trimmed_cells, is_plain, layout.decimal
            )
            values.append(numbers)
            if is_first_block:
                text_indices.extend(np.flatnonzero(~is_plain).tolist())
            yield _take_text_columns(block, text_indices, layout.width)

    def read_text(names: list[str]) -> list[pa.Array]:
        indices = [column_indices[name] for name in names]
        blocks = filter_rows(open_blocks(), layout, [], line_errors)
        return _collect_columns(_take_text_columns(b, indices, layout.width) for b in blocks)

    text_columns = _collect_columns(iter_text_batches())
    line_numbers = line_buffer.to_array()
    raw.matrix = values.to_array().reshape(len(line_numbers), layout.width)
    raw.locate_row = lambda row_index: f"Line {line_numbers[row_index]}"
    raw.read_text = read_text
    raw.errors = {
        int(line_numbers.searchsorted(line)): error for line, error in (line_errors or {}).items()
    }
    raw.declared_types = {
        raw.names[index]: column_types[index] for index in column_types if index < layout.width
    }
    raw.text_columns = {
        raw.names[i]: cells for i, cells in zip(text_indices, text_columns, strict=True)
    }
    raw.ensure_text(list(compress(raw.names, ~is_plain)))
    raw.select_columns(_find_retained_columns(raw, layout))
    return raw


def _detect_structure(file: InputFile) -> tuple[Dialect, TableLayout]:
    lines = _read_sample(file)
    dialect = detect_dialect(lines, file.options.delimiter)
    layout = detect_layout(split_sample(lines, dialect), file)
    file.limits.check_shape(1, layout.width)
    if layout.decimal is not None:
        return dialect, layout
    # The training file's decimal separator applies if it is the usual one for this delimiter.
    usual_decimal = "," if dialect.delimiter == ";" else "."
    if file.schema and file.schema.decimal == usual_decimal:
        return dialect, replace(layout, decimal=usual_decimal, ambiguous_number=None)
    if dialect.delimiter == ",":
        # A quoted "1,234" then has a thousands separator, unless its column shows otherwise.
        return dialect, replace(layout, decimal=".")
    return dialect, layout


def _read_sample(file: InputFile) -> list[str]:
    lines: list[str] = []
    length = 0
    with open_text(file.path, file.options.encoding, newline="") as stream:
        for line in islice(iter_lines(stream), _MIN_SAMPLE_LINES + SAMPLE_ROWS):
            if not lines or '"' not in line:  # Reject a wide line before it is split.
                file.limits.check_shape(1, max(map(line.count, DELIMITERS)))
            lines.append(line)
            length += len(line) if len(lines) > _MIN_SAMPLE_LINES else 0
            if length > _MAX_SAMPLE_LENGTH:
                break
    return lines


def _prefetch_blocks(blocks: Iterator[RecordBlock]) -> Iterator[RecordBlock]:
    """From the third block on, produce each on a thread while the previous one is consumed."""
    yield from islice(blocks, 1)
    with ThreadPoolExecutor(1) as executor:
        block = next(blocks, None)
        while block is not None:
            next_block = executor.submit(next, blocks, None)
            yield block
            block = next_block.result()


def _take_text_columns(block: RecordBlock, indices: list[int], width: int) -> pa.RecordBatch:
    n_rows = len(block.line_numbers)
    cell_indices = np.array(indices, np.intp)[:, None] + width * np.arange(n_rows)
    columns = [block.cells.take(column) for column in cell_indices]
    return pa.record_batch(columns, list(map(str, indices)))


def _collect_columns(batches: Iterable[pa.RecordBatch]) -> list[pa.ChunkedArray]:
    collected = spill_batches(batches)
    if not collected:
        raise EmptyFileError
    return pa.Table.from_batches(collected).columns


def _find_retained_columns(raw: RawTable, layout: TableLayout) -> list[str]:
    """Exclude the unnamed empty columns that margins and trailing delimiters produce."""

    def is_empty(index: int) -> bool:
        if (cells := raw.text_columns.get(raw.names[index])) is not None:
            return not match_regex(pc.unique(cells), r"\S").any()
        return all(np.isnan(chunk[:, index]).all() for chunk in iter_chunks(raw.matrix))

    if layout.header is not None:
        unnamed_indices = [index for index, name in enumerate(layout.header) if not name]
    else:
        # Columns are identified by position, so only the last one can be dropped.
        unnamed_indices = [layout.width - 1] if raw.matrix.shape[0] > 1 else []
    empty_indices = set(filter(is_empty, unnamed_indices))
    return [name for index, name in enumerate(raw.names) if index not in empty_indices]
