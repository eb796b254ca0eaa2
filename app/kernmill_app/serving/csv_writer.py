"""Encodes CSV, with cells and column names escaped against spreadsheet formula injection.

The output equals that of Arrow's CSV writer, but a dictionary-encoded value is formatted only once.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernmill_app.serving.json_codec import VALUES_PER_CHUNK
from kernmill_app.serving.string_arrays import concatenate_elements, join_elementwise
from kernmill_solver.explain.explanation import DictionaryColumn

_FORMULA_START_PATTERN = r"""[ "\p{Zs}]*[=+\-@＝＋－＠]"""
_NEGATIVE_NUMBER_PATTERN = r"^-\d+([.,]\d+)?([eE][+-]?\d+)?$"
_CELLS_PER_CHUNK = 3 * VALUES_PER_CHUNK


def flatten_class_columns(columns: Mapping[str, Any], classes: list[Any] | None) -> dict[str, Any]:
    """Split each column of shape (n_rows, n_classes) into `NAME_CLASS` columns, and omit None."""
    flat_columns: dict[str, Any] = {}
    for name, values in columns.items():
        if values is None:
            continue
        if np.ndim(values[:1]) == 1:
            flat_columns[name] = values
            continue
        for label, column in zip(classes or [], np.asarray(values).T, strict=True):
            flat_columns[f"{name}_{label}"] = column
    return flat_columns


def iter_csv_chunks(
    columns: Mapping[str, Any], with_header: bool = True, escape_formulas: bool = True
) -> Iterator[bytes]:
    """Yield `columns` as CSV, in chunks of about `_CELLS_PER_CHUNK` cells."""
    if with_header:
        yield encode_header(columns, escape_formulas)
    row_count = max(map(len, columns.values()))
    rows_per_chunk = max(1, _CELLS_PER_CHUNK // len(columns))
    for start in range(0, row_count, rows_per_chunk):
        row_slice = slice(start, start + rows_per_chunk)
        yield join_rows(
            [encode_cells(values[row_slice], escape_formulas) for values in columns.values()]
        )


def encode_header(names: Iterable[str], escape_formulas: bool = True) -> bytes:
    return b",".join(encode_cells(list(names), escape_formulas).to_pylist()) + b"\n"


def join_rows(encoded_columns: list[pa.Array]) -> bytes:
    """Join equally long results of `encode_cells` into CSV lines."""
    last_column = join_elementwise(encoded_columns[-1], b"\n")
    lines = join_elementwise(*encoded_columns[:-1], last_column, separator=b",")
    return concatenate_elements(lines).to_pybytes()


def encode_cells(column: Any, escape_formulas: bool = True) -> pa.Array:
    """Format each value as a CSV cell. Strings are quoted, and a null is an empty cell."""
    if isinstance(column, DictionaryColumn):
        return encode_cells(column.values, escape_formulas).take(column.indices)
    values = pa.array(column)
    if pa.types.is_string(values.type):
        escaped = pc.replace_substring(
            _escape_formulas(values) if escape_formulas else values, '"', '""'
        )
        values = join_elementwise(b'"', escaped.cast(pa.binary()), b'"')
    else:
        values = values.cast(pa.string()).cast(pa.binary())
    return values.fill_null(b"")


def _escape_formulas(strings: pa.Array) -> pa.Array:
    """Insert an apostrophe before a formula at every offset where a cell can start.

    A spreadsheet that splits at semicolons or tabs ignores the quotes of all columns but the
    first, and so starts a cell inside a string.
    """
    escaped = pc.replace_substring_regex(
        strings, rf"([;\t\r\n])({_FORMULA_START_PATTERN})", r"\1'\2"
    )
    escaped = pc.replace_substring_regex(escaped, rf"^({_FORMULA_START_PATTERN}|[\t\r\n])", r"'\1")
    return pc.if_else(pc.match_substring_regex(strings, _NEGATIVE_NUMBER_PATTERN), strings, escaped)
