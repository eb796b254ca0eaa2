"""Serializes explanations as JSON or CSV, in chunks of bounded size, or as NumPy arrays."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernmill_app.serving import csv_writer
from kernmill_app.serving.json_codec import VALUES_PER_CHUNK, encode_json
from kernmill_app.serving.string_arrays import join_elementwise
from kernmill_solver.explain.explanation import DictionaryColumn, Explanation

_VALUES_PER_CHUNK = 3 * VALUES_PER_CHUNK
_VALUES_PER_CHUNK_WITH_SUPPORT_VECTORS = VALUES_PER_CHUNK
# An allowance for the values of a row other than its contributions and support vectors.
_FIXED_VALUES_PER_ROW = 8


def iter_json_chunks(
    model_id: str, explanation: Explanation, support_value_count: int
) -> Iterator[bytes]:
    """Yield the JSON body. Each row's support vectors have `support_value_count` values."""
    yield encode_json(_build_metadata(model_id, explanation))[:-1] + b',"explanations":['
    for row_slice in _iter_row_slices(explanation, support_value_count):
        records = encode_json(explanation.select_rows(row_slice).records())[1:-1]
        yield b"," + records if row_slice.start else records
    yield b"]}"


def list_csv_columns(explanation: Explanation) -> list[str]:
    """Return the column names of `explanation.table()`."""
    row_columns, _, contribution_columns = explanation.select_rows(slice(0)).to_long_format()
    return [*row_columns, *contribution_columns]


def iter_csv_chunks(
    explanation: Explanation, passthrough_columns: dict[str, Any]
) -> Iterator[bytes]:
    """Yield `explanation.table()` as CSV, after columns that have one value per input row."""
    yield csv_writer.encode_header([*passthrough_columns, *list_csv_columns(explanation)])
    for row_slice in _iter_row_slices(explanation, 0):
        chunk = explanation.select_rows(row_slice)
        row_columns, row_indices, contribution_columns = chunk.to_long_format(row_slice.start + 1)
        # An input row spans several lines. Their common prefix is encoded once.
        prefix_columns = [values[row_slice] for values in passthrough_columns.values()]
        prefix_columns += row_columns.values()
        prefixes = join_elementwise(*map(csv_writer.encode_cells, prefix_columns), separator=b",")
        contribution_cells = map(csv_writer.encode_cells, contribution_columns.values())
        yield csv_writer.join_rows([prefixes.take(row_indices), *contribution_cells])


def encode_npz(model_id: str, explanation: Explanation) -> memoryview:
    """Return an npz file of numeric arrays.

    The array `about` is UTF-8 JSON. Its `labels` decode the dictionary-encoded arrays.
    """
    contributions = explanation.contributions
    arrays: dict[str, Any]
    if isinstance(contributions, np.ndarray):
        arrays = {"contributions": contributions}
    else:
        arrays = {name: getattr(contributions, name) for name in ("data", "indices", "indptr")}
    labels = {}
    for name, column in explanation.to_record_columns().items():
        if isinstance(column, DictionaryColumn):
            arrays[name] = column.indices
            labels[name] = column.values.tolist()
        else:
            arrays[name] = column
    metadata = _build_metadata(model_id, explanation)
    metadata |= {"names": explanation.names, "labels": labels}
    metadata_array = np.frombuffer(encode_json(metadata), np.uint8)
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, about=metadata_array, **arrays)
    return file.getbuffer()


def _build_metadata(model_id: str, explanation: Explanation) -> dict[str, Any]:
    names = ("by", "background", "units", "target_offset", "warnings")
    return {"model": model_id} | {name: getattr(explanation, name) for name in names}


def _iter_row_slices(explanation: Explanation, support_value_count: int) -> Iterator[slice]:
    row_count = len(explanation)
    contributions_per_row = explanation.contributions.size // max(1, row_count)
    values_per_row = _FIXED_VALUES_PER_ROW + support_value_count + contributions_per_row
    max_values = (
        _VALUES_PER_CHUNK_WITH_SUPPORT_VECTORS if support_value_count else _VALUES_PER_CHUNK
    )
    rows_per_chunk = max(1, max_values // values_per_row)
    for start in range(0, row_count, rows_per_chunk):
        yield slice(start, start + rows_per_chunk)
