"""A Cholesky factorization that runs on the solver's threads, and can be cancelled."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.kernels.operator import CancellationCheck

_BLOCK_SIZE = 256


class CholeskyFactor(NamedTuple):
    """The matrix L such that L·Lᵀ = A + jitter·I. The upper triangle of `lower` is undefined.

    It has the dtype of A.
    """

    lower: np.ndarray
    jitter: float

    @staticmethod
    def from_matrix(
        matrix: np.ndarray, jitter: float, check_cancelled: CancellationCheck
    ) -> "CholeskyFactor":
        """Factorize the lower triangle of `matrix`, raising the positive `jitter` until it works.

        Raises
        ------
        FloatingPointError
            If `matrix` is not finite.
        """
        lower = np.empty(matrix.shape, matrix.dtype)
        while not _factorize_blocks(matrix, jitter, lower, check_cancelled):
            jitter *= 10
            if not (0 < jitter < math.inf and np.isfinite(matrix).all()):
                raise FloatingPointError("matrix or jitter is not finite")
        return CholeskyFactor(lower, jitter)

    def solve_lower(self, vector: np.ndarray) -> np.ndarray:
        """Return L⁻¹·vector."""
        return self._solve_triangular(vector, transpose=False)

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Return (L·Lᵀ)⁻¹·vector."""
        return self._solve_triangular(self.solve_lower(vector), transpose=True)

    def _solve_triangular(self, vector: np.ndarray, transpose: bool) -> np.ndarray:
        trsv = get_blas_funcs("trsv", dtype=self.lower.dtype)
        return trsv(self.lower.T, vector, trans=not transpose).astype(np.float64)


def _factorize_blocks(
    matrix: np.ndarray, jitter: float, lower: np.ndarray, check_cancelled: CancellationCheck
) -> bool:
    """Fill `lower` by block columns, and return whether the matrix is positive definite."""
    potrf = get_lapack_funcs("potrf", dtype=matrix.dtype)
    trsm = get_blas_funcs("trsm", dtype=matrix.dtype)

    def compute_schur_block(rows: slice, columns: slice) -> np.ndarray:
        check_cancelled()
        previous = slice(columns.start)
        return matrix[rows, columns] - lower[rows, previous] @ lower[columns, previous].T

    def fill_block(columns: slice, factor: np.ndarray, start: int) -> None:
        rows = slice(start, start + 2 * _BLOCK_SIZE)
        lower[rows, columns] = trsm(1, factor, compute_schur_block(rows, columns).T, lower=True).T

    for start in range(0, len(matrix), _BLOCK_SIZE):
        columns = slice(start, start + _BLOCK_SIZE)
        block = compute_schur_block(columns, columns)
        block[np.diag_indices_from(block)] += jitter
        factor, status = potrf(block, lower=True)
        if status or not np.isfinite(factor.diagonal()).all():
            return False
        lower[columns, columns] = factor
        row_starts = range(columns.stop, len(matrix), 2 * _BLOCK_SIZE)
        map_in_parallel(partial(fill_block, columns, factor), row_starts)
    return True
