"""Column operations on a matrix that may be dense or sparse, and in memory or spilled."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from kernmill_solver.common.types import Matrix
from kernmill_solver.tables.spill import iter_chunks, iter_row_slices, map_chunks, stack_chunks

DENSITY_THRESHOLD = 0.25
"""A matrix with at least this fraction of non-zero cells is stored densely."""


def to_dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def select_storage(matrix: sparse.csr_array) -> Matrix:
    """Remove explicit zeros in place, and return a dense matrix from `DENSITY_THRESHOLD` up."""
    if not all(chunk.all() for chunk in iter_chunks(matrix.data)):
        matrix.eliminate_zeros()
    n_rows, n_columns = matrix.shape
    is_dense = matrix.nnz >= DENSITY_THRESHOLD * n_rows * n_columns
    return map_chunks(to_dense, matrix) if is_dense else matrix


def view_columns(matrix: Matrix, indices: Sequence[int]) -> Matrix:
    """Return columns for reading only: a view for a `range` of a dense matrix, else a copy."""
    if isinstance(matrix, np.ndarray) and isinstance(indices, range):
        return matrix[:, indices.start : indices.stop]
    return take_columns(matrix, indices)


def take_columns(matrix: Matrix, indices: Sequence[int] | np.ndarray) -> Matrix:
    """Return a row-major copy of the columns at `indices`."""
    selection: slice | np.ndarray
    if isinstance(indices, range):
        selection = slice(indices.start, indices.stop)
    else:
        selection = np.asarray(indices, dtype=np.intp)
    if isinstance(matrix, np.ndarray):
        if isinstance(selection, slice):
            return map_chunks(lambda chunk: chunk[:, selection].copy(), matrix)
        return map_chunks(lambda chunk: chunk.take(selection, axis=1), matrix)

    def take_sparse_columns(chunk: sparse.csr_array) -> sparse.csr_array:
        columns = chunk[:, selection]
        columns.sort_indices()
        return columns

    return map_chunks(take_sparse_columns, matrix)


def replace_columns(matrix: Matrix, indices: list[int], columns: np.ndarray) -> Matrix:
    """Return `matrix` with `columns` at `indices`. A dense matrix is modified in place."""
    if not indices:
        return matrix
    n_rows, n_columns = matrix.shape
    if isinstance(matrix, np.ndarray):
        for rows in iter_row_slices(n_rows, matrix.nbytes):
            matrix[rows, indices] = columns[rows]
        return matrix
    order = np.arange(n_columns)
    order[indices] = n_columns + np.arange(len(indices))
    return stack_chunks(
        take_columns(stack_columns([matrix[rows], columns[rows]]), order)
        for rows in iter_row_slices(n_rows, 8 * (matrix.size + columns.size))
    )


def find_nonzero_columns(matrix: Matrix) -> np.ndarray:
    """Return a boolean mask of the columns that have a non-zero cell."""
    is_nonzero = np.zeros(matrix.shape[1], bool)
    for chunk in iter_chunks(matrix):
        if isinstance(chunk, np.ndarray):
            is_nonzero |= chunk.any(axis=0)
        else:
            is_nonzero[chunk.indices[chunk.data != 0]] = True
    return is_nonzero


def stack_columns(blocks: Sequence[Matrix]) -> Matrix:
    """Stack `blocks` horizontally, as `hstack` does. The result is sparse if any block is."""
    if all(isinstance(block, np.ndarray) for block in blocks):
        return np.concatenate(blocks, axis=1)
    return sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")
