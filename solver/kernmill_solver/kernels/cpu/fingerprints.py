"""A 64-bit hash of each row's values. Model files depend on the hashes, so they must not change."""

import numpy as np

from kernmill_solver.jit.decorators import compile_cached, compile_inline
from kernmill_solver.kernels.cpu.layout import to_csr_arrays
from kernmill_solver.kernels.definitions import Matrix, as_matrix


@compile_inline
def _hash_entry(column: int, bits: np.uint64) -> np.uint64:
    value = bits + np.uint64(column + 1) * np.uint64(0xD1342543DE82EF95)
    for _ in range(3):
        value = (value ^ (value >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return value ^ (value >> np.uint64(29))


@compile_cached
def _hash_dense_rows(bits: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        for column in range(bits.shape[1]):
            if bits[row, column] << np.uint64(1):  # neither 0.0 nor −0.0
                out[row] += _hash_entry(column, bits[row, column])


@compile_cached
def _hash_sparse_rows(
    indptr: np.ndarray, indices: np.ndarray, bits: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(out)):
        for entry in range(indptr[row], indptr[row + 1]):
            if bits[entry] << np.uint64(1):
                out[row] += _hash_entry(np.int64(indices[entry]), bits[entry])


def hash_rows(matrix: Matrix) -> np.ndarray:
    """Return a uint64 hash per row, which is the same for dense and sparse storage."""
    matrix = as_matrix(matrix)
    out = np.zeros(matrix.shape[0], np.uint64)
    if isinstance(matrix, np.ndarray):
        _hash_dense_rows(matrix.view(np.uint64), out)
    else:
        indptr, indices, values = to_csr_arrays(matrix)
        _hash_sparse_rows(indptr, indices, values.view(np.uint64), out)
    return out
