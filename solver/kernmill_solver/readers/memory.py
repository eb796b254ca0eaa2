"""Readers for data in memory: arrays, named columns, data frames and other tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.parsing.builder import build_table, check_finite
from kernmill_solver.parsing.raw_table import ParseOptions, RawTable
from kernmill_solver.readers.arrow import (
    MAX_EXACT_INTEGER,
    convert_arrow_columns,
    convert_named_columns,
    to_arrow_column,
)
from kernmill_solver.tables.matrix import select_storage
from kernmill_solver.tables.names import make_positional_names
from kernmill_solver.tables.schema import Schema
from kernmill_solver.tables.table import Table


def read_array(array: Any, schema: Schema | None = None) -> Table:
    """Convert a matrix to a table.

    Parameters
    ----------
    array : array-like or sparse matrix of shape (n_rows, n_columns)
        NaN and masked elements are missing values. It is not modified, but may be shared.
    schema : Schema, optional
        The columns and types of the result. Without it, the columns are "1", "2" and so on.

    Returns
    -------
    Table
    """
    if np.ma.is_masked(array) and array.dtype.kind in "biuf":
        array = array.astype(np.float64).filled(np.nan)
    if not sparse.issparse(array):
        array = np.asarray(array)
    if array.ndim != 2 or 0 in array.shape:
        raise InputError(f"The input has shape {list(array.shape)}; it must be [rows, features].")
    if array.dtype.kind not in "biuf":
        columns = dict(zip(make_positional_names(array.shape[1]), array.T, strict=True))
        raw = convert_named_columns(columns, "array")
        raw.has_header = False
        return build_table(raw, schema)
    if isinstance(array, np.ndarray):
        matrix = np.ascontiguousarray(array, dtype=np.float64)
    else:
        matrix = sparse.csr_array(array, dtype=np.float64, copy=True)
        matrix.sum_duplicates()
        matrix = select_storage(matrix)
    if schema and not schema.inputs.column_types and matrix.shape[1] == len(schema.inputs.names):
        table = Table(schema.inputs, matrix)
        check_finite(table, RawTable("array", table.names, matrix))
        return table
    # Applying a schema writes to the matrix, which may be the caller's.
    matrix = matrix.copy() if schema else matrix
    raw = RawTable("array", make_positional_names(matrix.shape[1]), matrix, has_header=False)
    return build_table(raw, schema)


def read_columns(columns: Mapping[str, Any], schema: Schema | None = None) -> Table:
    """Convert named columns to a table.

    Parameters
    ----------
    columns : mapping of str to list or ndarray of shape (n_rows,) or (n_rows, vector_length)
    schema : Schema, optional
        The columns and types of the result. Without it, types are inferred.

    Returns
    -------
    Table
    """
    return build_table(convert_named_columns(columns, "rows"), schema)


def read_dataframe(frame: Any, schema: Schema | None = None, detect_ids: bool = True) -> Table:
    """Convert a data frame to a table.

    Parameters
    ----------
    frame : pandas or Polars DataFrame, or Arrow table
        The pandas index is ignored.
    schema : Schema, optional
        The columns and types of the result. Without it, types are inferred.
    detect_ids : bool
        Whether a column can be inferred to be an id, and so not a feature.

    Returns
    -------
    Table
    """
    if hasattr(frame, "iloc"):
        names, columns = _get_pandas_names(frame), _extract_pandas_columns(frame)
    else:
        arrow_table = to_arrow_table(frame)
        names, columns = arrow_table.column_names, arrow_table.columns
    raw = convert_arrow_columns(names, columns, "rows")
    raw.has_header = names != make_positional_names(len(names))
    return build_table(raw, schema, ParseOptions(detects_ids=detect_ids))


def apply_schema(table: Table, schema: Schema) -> Table:
    """Convert a table that has its own inferred types, such as a test set, to another schema.

    Parameters
    ----------
    table : Table
    schema : Schema
        The columns and types of the result.

    Returns
    -------
    Table
    """
    raw = RawTable(table.format, table.names, table.matrix.copy())
    if not (table.schema.has_header or table.schema.absent_is_zero):
        names = schema.get_names_for_width(len(table.names), may_have_target=True)
        table, raw.names = table.rename(dict(zip(table.names, names, strict=True))), names
    raw.declared_types = dict(table.schema.column_types)
    for name in table.levels:
        raw.text_columns[name] = pa.array(table.decode_column(name), pa.large_string())
    # These rows are scored against their target, so it must be as valid as a feature.
    has_target = schema.target in table.schema
    required = replace(schema, optional=schema.optional - {schema.target}) if has_target else schema
    return build_table(raw, required)


def to_arrow_table(frame: Any) -> pa.Table:
    """Convert a data frame, or a mapping of columns, to an Arrow table."""
    if isinstance(frame, Mapping):
        return pa.table({str(name): to_arrow_column(values) for name, values in frame.items()})
    if not hasattr(frame, "iloc"):
        return pa.table(frame)
    columns = [to_arrow_column(column) for _, column in frame.items()]
    return pa.table(columns, _get_pandas_names(frame))


def _get_pandas_names(frame: Any) -> list[str]:
    """Return the column names. The default 0, 1, ... become the positional "1", "2", ..."""
    names = frame.columns.tolist()
    if names == list(range(len(names))):
        return make_positional_names(len(names))
    return list(map(str, names))


def _extract_pandas_columns(frame: Any) -> list[Any]:
    """Extract NumPy-backed numbers as one block, since pandas is slow to return single columns."""
    numeric_indices = [
        index
        for index, dtype in enumerate(frame.dtypes)
        if isinstance(dtype, np.dtype) and dtype.kind in "fiu"
    ]
    block = frame.take(numeric_indices, axis=1).to_numpy(np.float64).T
    magnitudes = np.fmax(np.fmax.reduce(block, 1, initial=0), -np.fmin.reduce(block, 1, initial=0))
    columns = {
        index: values
        for index, values, magnitude in zip(numeric_indices, block, magnitudes, strict=True)
        if magnitude < MAX_EXACT_INTEGER
    }
    other_indices = [index for index in range(frame.shape[1]) if index not in columns]
    other_columns = frame.take(other_indices, axis=1).items()
    for index, (_, column) in zip(other_indices, other_columns, strict=True):
        columns[index] = to_arrow_column(column)
    return [columns[index] for index in range(frame.shape[1])]
