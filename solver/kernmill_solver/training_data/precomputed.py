"""Joining and validation of uploaded Gram matrices, for `precomputed` kernels."""

import numpy as np
from scipy.linalg import lapack

from kernmill_solver.common.messages import quote_value
from kernmill_solver.common.threads import serial_blas
from kernmill_solver.spec import JobSpec
from kernmill_solver.tables import Table
from kernmill_solver.targets.labeled_table import read_row_ids
from kernmill_solver.targets.spec_errors import make_spec_error, wrap_input_errors
from kernmill_solver.training_data.views import (
    TableLoader,
    append_columns,
    find_rows_by_id,
    get_gram_prefixes,
)

_MAX_CHOLESKY_ROWS = 2_000
# Relative to the matrix's magnitude. It accepts values that were rounded for a text file.
_TOLERANCE = 1e-4
# In LIBSVM's precomputed format, feature 0 is the row's serial number.
_SERIAL_COLUMN = "0"
_BLOCK_SIZE = 64


def join_gram_matrices(
    table: Table, main_table: Table, rows: np.ndarray, spec: JobSpec, load_table: TableLoader
) -> tuple[Table, dict[str, list[str]], set[str]]:
    """Validate each Gram matrix that `spec` names, and append its columns to `table`.

    Parameters
    ----------
    table : Table
        The training rows.
    main_table : Table
        The job's main dataset.
    rows : ndarray of shape (n_rows,)
        The index in `main_table` of each row of `table`.
    spec : JobSpec
    load_table : callable

    Returns
    -------
    table : Table
    gram_columns : dict
        For each dataset, the name of the column that corresponds to each row of `table`.
    reserved_columns : set of str
        All columns of the matrices, which must not be used as features.
    """
    gram_columns: dict[str, list[str]] = {}
    reserved_columns: set[str] = set()
    prefixes = get_gram_prefixes(spec)
    for index, kernel in enumerate(spec.kernels or []):
        dataset = kernel.dataset or spec.dataset
        if kernel.type != "precomputed" or dataset in gram_columns:
            continue
        field = f"kernels[{index}].dataset"
        source = main_table if dataset == spec.dataset else load_table(dataset)
        is_main = source is main_table
        value_columns = _find_value_columns(source, spec, is_main)
        id_column = _find_id_column(source, spec, value_columns)
        column_by_row = _match_columns_to_rows(source, value_columns, id_column, field)
        source_rows = rows
        if not is_main and id_column is not None:
            source_rows = find_rows_by_id(read_row_ids(table, spec.id), source, id_column, field)
        elif source.n_rows != main_table.n_rows:
            raise make_spec_error(
                field,
                f"the matrix has {source.n_rows:,} rows, and the dataset has "
                f"{main_table.n_rows:,}. Give both an `id` column, or the same rows.",
            )
        new_names = {name: name for name in value_columns}
        if dataset in prefixes:
            with wrap_input_errors(field):
                values = source.select(value_columns).take(source_rows)
                table, new_names = append_columns(table, values, prefixes[dataset])
        gram_columns[dataset] = [new_names[column_by_row[row]] for row in source_rows]
        reserved_columns.update(new_names.values())
        if is_main and main_table.format == "precomputed":
            reserved_columns.add(_SERIAL_COLUMN)
        _check_gram_matrix(
            table.get_columns(gram_columns[dataset]), spec.task != "one_class", field
        )
    return table, gram_columns, reserved_columns


def _find_value_columns(source: Table, spec: JobSpec, is_main: bool) -> list[str]:
    excluded: set[str | None] = set()
    if is_main:
        excluded = {spec.target, spec.id, spec.weight, spec.group, *spec.ignore}
    if source.schema.absent_is_zero:
        excluded |= {"label", _SERIAL_COLUMN} if source.format == "precomputed" else {"label"}
    names = [name for name in source.names if name not in excluded]
    if len(names) <= source.n_rows:
        return names
    excluded = {spec.id, spec.target if source.schema.has_header else None}
    return [
        name
        for name in names
        if name not in excluded and source.schema.get_type_name(name) == "number"
    ]


def _find_id_column(source: Table, spec: JobSpec, value_columns: list[str]) -> str | None:
    """Return the `id` column, or the row names that R and pandas write under an empty header."""
    if spec.id is None:
        return None
    if spec.id in source.schema and spec.id not in value_columns:
        return spec.id
    first = source.names[0]
    return first if first in source.levels and source.schema.get_type_name(first) == "id" else None


def _match_columns_to_rows(
    source: Table, value_columns: list[str], id_column: str | None, field: str
) -> list[str]:
    """Return the column of each row: by id if the columns are named after ids, else by position."""
    key_column = _SERIAL_COLUMN if source.format == "precomputed" else id_column
    keys = [str(key) for key in source.get_strings(key_column)] if key_column else []
    # Generated column names could match numeric ids by coincidence.
    has_names = source.schema.has_header or source.format == "precomputed"
    if keys and has_names and set(keys) <= set(value_columns):
        return keys
    if source.format == "precomputed":
        message = "each row's serial number (0:N) must be the index of its own column."
        raise make_spec_error(field, message)
    if len(value_columns) != source.n_rows:
        shape = f"{source.n_rows:,} rows and {len(value_columns):,} numeric columns"
        raise make_spec_error(field, f"a Gram matrix must be square, and this has {shape}.")
    for name in value_columns:
        if name in source.levels:
            message = f"column {quote_value(name)} of the Gram matrix is not numeric."
            raise make_spec_error(field, message)
    return value_columns


def _check_gram_matrix(gram: np.ndarray, center: bool, field: str) -> None:
    min_value, max_value = gram.min(), gram.max()
    if np.isnan(min_value):
        row, column = np.argwhere(np.isnan(gram))[0] + 1
        message = f"the kernel value for rows {row:,} and {column:,} is missing."
        raise make_spec_error(field, message)
    magnitude = max(max_value, -min_value)
    tolerance = _TOLERANCE * magnitude
    asymmetric_entry = _find_asymmetric_entry(gram, tolerance)
    if asymmetric_entry:
        row, column = asymmetric_entry
        raise make_spec_error(
            field,
            f"the matrix is not symmetric: entry ({row + 1}, {column + 1}) is "
            f"{gram[row, column]:g}, and entry ({column + 1}, {row + 1}) is {gram[column, row]:g}. "
            "Its columns must be in the order of its rows, or be named after their ids.",
        )
    if magnitude > 0 and min_value >= -tolerance and gram.diagonal().max() <= tolerance:
        raise make_spec_error(
            field,
            "the matrix looks like a distance: its diagonal is zero and the rest is positive. "
            "Upload a similarity, such as exp(−gamma·distance), or the distance negated.",
        )
    if len(gram) > _MAX_CHOLESKY_ROWS:
        rows = np.random.default_rng(0).permutation(len(gram))[:_MAX_CHOLESKY_ROWS]
        gram = gram[np.ix_(rows, rows)]
    if not _is_positive_semidefinite(gram / (magnitude or 1), center):
        raise make_spec_error(
            field,
            "the matrix is not positive semidefinite, so it is not a kernel. "
            "Set its negative eigenvalues to zero.",
        )


def _find_asymmetric_entry(gram: np.ndarray, tolerance: float) -> tuple[int, int] | None:
    """Compare `gram` with its transpose, in blocks for cache locality."""
    for start in range(0, len(gram), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        differences = np.abs(gram[: block.stop, block] - gram[block, : block.stop].T)
        if differences.max() > tolerance:
            row, column = divmod(int(differences.argmax()), differences.shape[1])
            return row, start + column
    return None


def _is_positive_semidefinite(gram: np.ndarray, center: bool) -> bool:
    """Test by a float32 Cholesky factorization with a diagonal shift. Overwrites `gram`."""
    if center:
        # The dual coefficients sum to zero, so conditionally positive definite kernels are valid.
        gram -= gram.mean(axis=0)
        gram -= gram.mean(axis=1, keepdims=True)
    shifted = gram.astype(np.float32)
    with serial_blas:
        shifted.flat[:: len(gram) + 1] += _TOLERANCE * np.linalg.norm(gram) + 1e-12
        _, info = lapack.spotrf(shifted.T, lower=True, clean=False, overwrite_a=True)
    return bool(info == 0)
