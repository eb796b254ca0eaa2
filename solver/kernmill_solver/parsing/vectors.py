"""Expands a column of equally long lists of numbers into one numeric column for each element."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from kernmill_solver.parsing.cells import parse_vector
from kernmill_solver.parsing.errors import CellError
from kernmill_solver.parsing.raw_table import ParseOptions, RawTable
from kernmill_solver.parsing.strings import iter_values
from kernmill_solver.tables.matrix import stack_columns
from kernmill_solver.tables.names import check_unique_names, normalize_name
from kernmill_solver.tables.schema import Schema
from kernmill_solver.tables.spill import iter_row_slices, stack_chunks

_SAMPLE_ROWS = 200
_MIN_VECTOR_FRACTION = 0.9


def expand_vectors(raw: RawTable, schema: Schema | None, options: ParseOptions) -> None:
    """Replace each vector `NAME` with `NAME[0]`, `NAME[1]`, ..., and other nested cells by JSON."""
    lengths = _find_vectors(raw, schema, options)
    if lengths:
        elements = {name: [f"{name}[{i}]" for i in range(lengths[name])] for name in lengths}
        added_names = [element for names in elements.values() for element in names]
        matrix, n_rows = raw.matrix, raw.matrix.shape[0]
        options.limits.check_shape(n_rows, len(added_names))
        check_unique_names(raw.names + added_names)
        raw.ensure_text(list(lengths))
        raw.matrix = stack_chunks(
            stack_columns([matrix[rows], *_parse_vectors(raw, lengths, rows, schema)])
            for rows in iter_row_slices(n_rows, 8 * (matrix.size + n_rows * len(added_names)))
        )
        for name in filter((schema or ()).__contains__, lengths):
            elements[name].append(name)  # It is also a passthrough column.
        names = [element for name in raw.names for element in elements.get(name, [name])]
        raw.names = raw.names + added_names
        raw.derived_columns.update(added_names)
        raw.select_columns(names)
    for name in _find_nested_columns(raw, schema):
        cells = iter_values(raw.text_columns[name])
        texts = [cell if cell is None else orjson.dumps(cell, str) for cell in cells]
        raw.text_columns[name] = pa.array(texts, pa.large_string())


def _find_nested_columns(raw: RawTable, schema: Schema | None) -> list[str]:
    """Return the `text_columns` that do not hold strings, except those that `schema` lacks."""
    names = [name for name, cells in raw.text_columns.items() if cells.type != pa.large_string()]
    if names and schema is not None and raw.has_header:
        known_names = set(map(normalize_name, schema.names))
        return [name for name in names if normalize_name(name) in known_names]
    return names


def _find_vectors(raw: RawTable, schema: Schema | None, options: ParseOptions) -> dict[str, int]:
    """Return the length of each vector, by column name."""
    if schema is not None and (raw.has_header or not schema.vectors):
        lengths = {normalize_name(name): len(names) for name, names in schema.vectors.items()}
        keys = zip(raw.names, map(normalize_name, raw.names), strict=True) if lengths else ()
        return {
            name: lengths[key]
            for name, key in keys
            if key in lengths and f"{name}[0]" not in raw.names
        }
    return {
        name: length
        for name, cells in raw.text_columns.items()
        if name not in options.types and raw.get_declared_type(name).type != "category"
        if (length := _infer_length(cells)) > 1
    }


def _infer_length(cells: pa.Array) -> int:
    """Return the length of nearly all of the first cells that are present, or else 0."""
    counts: Counter[int] = Counter()
    lengths = (_measure_cell(cell) for cell in iter_values(cells, _SAMPLE_ROWS))
    for length in islice((length for length in lengths if length is not None), _SAMPLE_ROWS):
        counts[length] += 1
        if counts[0] > counts.total() / 2:
            return 0
    length, count = max(counts.items(), key=lambda item: item[1], default=(0, 0))
    return length if count >= _MIN_VECTOR_FRACTION * counts.total() else 0


def _measure_cell(cell: Any) -> int | None:
    with suppress(CellError):
        vector = parse_vector(cell)
        is_text_list = isinstance(cell, list) and any(isinstance(item, str) for item in cell)
        return None if vector is None else 0 if is_text_list else len(vector)
    return 0


def _parse_vectors(
    raw: RawTable, lengths: dict[str, int], rows: slice, schema: Schema | None
) -> Iterator[np.ndarray]:
    """Yield an array of shape (n_rows, length) for each vector."""
    for name, length in lengths.items():
        cells = raw.text_columns[name][rows].to_numpy(zero_copy_only=False)
        block = np.full((len(cells), length), np.nan)
        for index, cell in enumerate(cells):
            try:
                block[index] = parse_vector(cell, length)  # NumPy converts None to NaN.
            except CellError as error:
                if schema is None or f"{name}[0]" not in schema.optional:
                    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
                    raw.reject_cell(rows.start + index, name, cell, error)
        yield block
