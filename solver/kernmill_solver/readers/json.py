"""The readers for JSON documents and JSON Lines."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kernmill_solver.common.json_depth import check_json_depth
from kernmill_solver.common.limits import FileLimits, make_too_large_error
from kernmill_solver.common.messages import quote_values
from kernmill_solver.parsing.dates import MILLISECONDS_PER_DAY
from kernmill_solver.parsing.missing import MISSING_NUMBER
from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.readers import text
from kernmill_solver.readers.arrow import (
    convert_arrow_columns,
    convert_named_columns,
    to_arrow_column,
)
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.readers.json_decoder import decode_document, iter_array_blocks, replace_nan
from kernmill_solver.tables.errors import EmptyFileError, InvalidFileError
from kernmill_solver.tables.names import check_unique_names, make_positional_names
from kernmill_solver.tables.spill import spill_batches

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([\[\]{"]|[-\d][^\]\n]*,))')
# The column names that `pandas.read_json` takes for dates.
_DATE_NAME = re.compile(r"(?i).*(_at|_time)|timestamp.*|date|datetime|modified")
_ROW_KEYS = ("rows", "data")
_DOCUMENT_BATCH_ROWS = 10_000
# Converting a batch has a fixed cost per column, so the blocks of a wide file are merged.
_MIN_BATCH_ROWS = 256
_MAX_BLOCKS_PER_BATCH = 8


class _RowBatch(NamedTuple):
    row_numbers: Sequence[int]
    """The line number of each row in JSON Lines, and otherwise its 1-based position."""
    rows: list[Any]


def is_json(sample: str) -> bool:
    return bool(_JSON_START.match(sample))


def is_json_lines(sample: str) -> bool:
    if not is_json(sample):
        return False
    first_line, _, remainder = sample.strip().partition("\n")
    return first_line.rstrip()[-1:] in ("}", "]") and remainder.lstrip()[:1] in ("{", "[")


def read_json(file: InputFile) -> RawTable:
    """Read an array of rows, or an object in one of the layouts of `_convert_object`."""
    limits = file.limits
    if file.path.stat().st_size > limits.max_json_bytes:
        raise make_too_large_error(
            f"A JSON document may have {limits.max_json_bytes:,} bytes, JSON Lines or CSV more"
        )
    with text.open_text(file.path, file.options.encoding) as stream:
        content = _prepare_json(stream.read(), limits)
    if re.match(rb"\s*\[", content):
        return _convert_rows(_add_row_numbers(iter_array_blocks(content, text.BLOCK_SIZE)), file)
    document = decode_document(content)
    del content
    if not isinstance(document, dict):
        raise InvalidFileError("The JSON must be a list of rows, each a list or an object.")
    return _convert_object(document, file)


def read_json_lines(file: InputFile) -> RawTable:
    """Read one object or list from each line that is not blank."""

    def decode_block(first_line: int, block: str) -> _RowBatch:
        lines = _prepare_json(block, file.limits).split(b"\n")
        numbers = [number for number, line in enumerate(lines, first_line) if line.strip()]
        rows = [decode_document(lines[number - first_line], number) for number in numbers]
        return _RowBatch(numbers, rows)

    with text.open_text(file.path, file.options.encoding) as stream:
        batches = (decode_block(*block) for block in text.iter_numbered_blocks(stream))
        return _convert_rows(batches, file, format_name="jsonl")


def _prepare_json(content: str, limits: FileLimits) -> bytes:
    encoded = content.encode()
    del content
    check_json_depth(encoded, limits.max_json_depth)
    return replace_nan(encoded)


def _convert_object(document: dict[str, Any], file: InputFile) -> RawTable:
    """Convert wrapped rows, a matrix with columns, named columns, pandas' layout, or one row."""
    arrays = {key: value for key, value in document.items() if isinstance(value, list)}
    if any(arrays.get(key) == [] for key in _ROW_KEYS):
        raise EmptyFileError
    row_keys = [key for key, rows in arrays.items() if rows and isinstance(rows[0], list | dict)]
    names = None
    if row_keys:
        row_key = next((key for key in _ROW_KEYS if key in row_keys), row_keys[0])
        names, rows = arrays.get("columns"), arrays[row_key]
        sibling_keys = arrays.keys() - {row_key, "columns", "index"}
        if any(row_key not in _ROW_KEYS or len(arrays[key]) == len(rows) for key in sibling_keys):
            return _convert_matrix_and_columns(arrays, file.limits)
    elif arrays and len(arrays) == len(document):
        file.limits.check_shape(1, len(arrays))
        return convert_named_columns(arrays, "json")
    elif document and all(isinstance(column, dict) for column in document.values()):
        rows = _transpose_pandas_layout(document)
    elif file.schema is None:
        raise InvalidFileError(
            f"The JSON is one object, with the keys {quote_values(list(document))}, and not a "
            "table. Send the content of the file itself: the server does not fetch URLs."
        )
    else:
        rows = [document]
    step = _DOCUMENT_BATCH_ROWS
    blocks = (rows[start : start + step] for start in range(0, len(rows), step))
    return _convert_rows(_add_row_numbers(blocks), file, names)


def _convert_matrix_and_columns(arrays: dict[str, list[Any]], limits: FileLimits) -> RawTable:
    """Convert {"X": [[...], ...], "y": [...]}, with optional `feature_names` or `columns`."""
    columns: dict[str, Any] = {}
    feature_names = list(map(str, arrays.pop("feature_names", []) or arrays.pop("columns", [])))
    has_matrix = False
    for key, values in arrays.items():
        if not (values and isinstance(values[0], list)):
            columns[key] = values
            continue
        if has_matrix:
            raise InvalidFileError("The JSON holds several matrices. Keep one, under `rows`.")
        has_matrix = True
        names = feature_names or make_positional_names(len(values[0]))
        check_unique_names([*names, *arrays])
        batch = _RowBatch(range(1, len(values) + 1), values)
        columns.update(zip(names, _transpose_lists(batch, len(names), "Row"), strict=True))
    limits.check_shape(1, len(columns))
    return convert_named_columns(columns, "json")


def _transpose_pandas_layout(columns: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Convert {column: {index: value}} to a list of rows."""
    rows: dict[str, dict[str, Any]] = {}
    for name, column in columns.items():
        for index, value in column.items():
            rows.setdefault(index, {})[name] = value
    return list(rows.values())


def _add_row_numbers(blocks: Iterable[list[Any]]) -> Iterator[_RowBatch]:
    row_number = 1
    for rows in blocks:
        yield _RowBatch(range(row_number, row_number + len(rows)), rows)
        row_number += len(rows)


def _merge_short_batches(batches: Iterable[_RowBatch]) -> Iterator[_RowBatch]:
    """Yield batches that are not empty. All but the last have at least two rows."""
    row_numbers: list[int] = []
    rows: list[Any] = []
    block_count = 0
    for batch in batches:
        row_numbers += batch.row_numbers
        rows += batch.rows
        block_count += bool(batch.rows)
        if len(rows) >= _MIN_BATCH_ROWS or block_count == _MAX_BLOCKS_PER_BATCH:
            yield _RowBatch(row_numbers, rows)
            row_numbers, rows, block_count = [], [], 0
    if rows:
        yield _RowBatch(row_numbers, rows)


def _convert_rows(
    batches: Iterator[_RowBatch],
    file: InputFile,
    header: list[Any] | None = None,
    format_name: str = "json",
) -> RawTable:
    """Convert rows that are all objects, or all lists with optional column names in `header`."""
    row_label = "Line" if format_name == "jsonl" else "Row"
    batches = _merge_short_batches(batches)
    first_batch = next(batches, None)
    if first_batch is None:
        raise EmptyFileError
    if header is None and _has_header_row(first_batch.rows):
        header = first_batch.rows[0]
        first_batch = _RowBatch(first_batch.row_numbers[1:], first_batch.rows[1:])
    first_row = first_batch.rows[0]
    has_list_rows = isinstance(first_row, list)
    names: list[str] = []
    if has_list_rows:
        names = make_positional_names(len(first_row)) if header is None else list(map(str, header))
        check_unique_names(names)
    row_numbers: list[np.ndarray] = []

    def iter_record_batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        n_rows = 0
        for batch in chain([first_batch], batches):
            if not has_list_rows:
                names = _collect_keys(batch, names, row_label)
            if not names:
                raise InvalidFileError(f"{row_label} {batch.row_numbers[0]} has no values.")
            n_rows += len(batch.rows)
            file.limits.check_shape(n_rows, len(names))
            if has_list_rows:
                columns = _transpose_lists(batch, len(names), row_label)
            else:
                columns = _transpose_objects(batch.rows, names)
            row_numbers.append(np.array(batch.row_numbers))
            yield pa.record_batch(list(map(to_arrow_column, columns)), names)

    columns = _concatenate_batches(spill_batches(iter_record_batches(names)))
    if file.schema is None:
        for name in columns.keys() - file.options.types.keys():
            columns[name] = _restore_dates(name, columns[name])
    raw = convert_arrow_columns(list(columns), list(columns.values()), format_name)
    raw.has_header = header is not None or not has_list_rows
    all_row_numbers = np.concatenate(row_numbers)
    raw.locate_row = lambda row_index: f"{row_label} {all_row_numbers[row_index]}"
    return raw


def _restore_dates(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert the milliseconds since 1970 that pandas writes for dates, if `column` has those."""
    if column.type != pa.int64():
        return column
    values = np.abs(column.drop_null().to_numpy())
    has_date_name = _DATE_NAME.fullmatch(name[-100:]) and (values >= 1e11).all()
    are_dates = 1e11 <= values.max(initial=0) < 1e13 and (
        has_date_name or not (values % MILLISECONDS_PER_DAY).any()
    )
    return column.cast(pa.timestamp("ms")) if are_dates else column


def _has_header_row(rows: list[Any]) -> bool:
    """Return whether a list of strings precedes a list that has a number."""
    if len(rows) < 2 or not (isinstance(rows[0], list) and isinstance(rows[1], list)):
        return False
    has_names = all(isinstance(cell, str) and cell not in MISSING_NUMBER for cell in rows[0])
    return has_names and any(isinstance(cell, int | float) for cell in rows[1])


def _collect_keys(batch: _RowBatch, known_keys: list[str], row_label: str) -> list[str]:
    """Return `known_keys`, followed by the new keys of `batch` in order of appearance."""
    keys = dict.fromkeys(known_keys)
    for row_number, row in zip(batch.row_numbers, batch.rows, strict=True):
        if not isinstance(row, dict):
            raise InvalidFileError(
                f"{row_label} {row_number}: every row must be an object, or every row a list."
            )
        keys.update(row)
    return list(keys)


def _transpose_objects(rows: list[dict[str, Any]], keys: list[str]) -> Iterator[Sequence[Any]]:
    """Yield the column of each key. `keys` includes every key of every row."""
    if len(keys) < 2 or min(map(len, rows)) < len(keys):
        return ([row.get(key) for row in rows] for key in keys)
    cells = list(chain.from_iterable(map(itemgetter(*keys), rows)))
    return (cells[index :: len(keys)] for index in range(len(keys)))


def _transpose_lists(batch: _RowBatch, n_columns: int, row_label: str) -> Iterator[Sequence[Any]]:
    for row_number, row in zip(batch.row_numbers, batch.rows, strict=True):
        if not isinstance(row, list) or len(row) != n_columns:
            raise InvalidFileError(
                f"{row_label} {row_number} must be a list of {n_columns:,} values, one per column."
            )
    return zip(*batch.rows, strict=True)


def _concatenate_batches(batches: list[pa.RecordBatch]) -> dict[str, pa.ChunkedArray]:
    """Each batch has the columns of the previous one, in order, and may add more."""
    return {
        name: _unify_chunks(
            [
                batch[index] if index < batch.num_columns else pa.nulls(len(batch))
                for batch in batches
            ]
        )
        for index, name in enumerate(batches[-1].schema.names)
    }


def _unify_chunks(chunks: list[pa.Array]) -> pa.ChunkedArray:
    """Combine the chunks of a column, whose inferred types may differ."""
    types = {chunk.type for chunk in chunks} - {pa.null()}
    if len(types) > 1 and types != {pa.int64(), pa.float64()}:
        values = [value for chunk in chunks for value in chunk.to_pylist()]
        return pa.chunked_array([to_arrow_column(values)])
    common_type = types.pop() if len(types) == 1 else pa.float64()
    return pa.chunked_array(
        [
            chunk if chunk.type == common_type else chunk.cast(common_type, safe=False)
            for chunk in chunks
        ],
        common_type,
    )
