"""A low-rank plus diagonal approximation of Gram matrices, and its use as a preconditioner."""

import math
from collections.abc import Callable

import numpy as np

from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.optimize.problem import create_overflow_error
from kernmill_solver.optimize.smooth.groups import divide_or_zero
from kernmill_solver.optimize.smooth.matrices import GramMatrices

_MAX_RANK, _MAX_FACTOR_BYTES = 2048, 512 << 20
_PIVOTS_PER_ROUND, _CHUNK_COLUMNS = 64, 1024
_MIN_PARALLEL_WIDTH, _SPAN_COUNT = 1500, 4


def compute_max_rank(row_count: int) -> int:
    """Return the largest rank of a factor on `row_count` rows."""
    return min(_MAX_RANK, max(1, _MAX_FACTOR_BYTES // (8 * row_count)))


class LowRankFactor:
    """K ≈ FᵀF + diag(residuals) on vectors that sum to zero, by randomly pivoted Cholesky.

    K is first centered on a few rows, which makes a conditionally positive definite kernel
    positive definite.

    Attributes
    ----------
    features : ndarray of shape (n_problems, 1 + rank, n_rows)
        A row of ones, which represents the bias, followed by F.
    residuals : ndarray of shape (n_problems, n_rows)

    References
    ----------
    Chen, Epperly, Tropp and Webber, "Randomly Pivoted Cholesky", arXiv:2207.06503.
    """

    def __init__(self, matrices: GramMatrices) -> None:
        self._matrices, self._rng = matrices, np.random.default_rng(0)
        problem_count, row_count = matrices.shape
        self.features, self._pivot_count = np.ones((problem_count, 1, row_count)), 0
        self._max_rank = compute_max_rank(problem_count * row_count)
        positions = np.tile(np.arange(0, row_count, -(-row_count // 8)), (problem_count, 1))
        means = matrices.compute_rows(positions).mean(axis=1, dtype=np.float64)
        self._centering = means - np.take_along_axis(means, positions, 1).mean(1, keepdims=True) / 2
        diagonals = matrices.compute_diagonals()
        self.residuals = np.maximum(diagonals - 2 * self._centering, 0)
        if not np.isfinite(self.residuals).all():
            raise create_overflow_error()
        magnitudes = np.abs(diagonals) + 2 * np.abs(self._centering)
        self._rounding_errors = 16 * np.finfo(matrices.dtype).eps * magnitudes

    @property
    def rank(self) -> int:
        return self.features.shape[1] - 1

    @property
    def can_grow(self) -> bool:
        """Whether `grow` could improve the approximation."""
        is_exact = (self.residuals <= self._rounding_errors).all()
        max_pivots = min(self._max_rank, 2 * self._matrices.shape[1])
        return not is_exact and self._pivot_count < max_pivots

    def grow(
        self, pivot_count: int, curvatures: np.ndarray, should_stop: Callable[[], bool]
    ) -> None:
        """Add up to `pivot_count` rows to F, preferring pivots with large `curvatures`."""
        problem_count, row_count = self._matrices.shape
        pivot_count = min(pivot_count, row_count, self._max_rank - self.rank)
        features = np.empty((problem_count, 1 + self.rank + pivot_count, row_count))
        features[:, : 1 + self.rank] = self.features
        round_count = math.ceil(pivot_count / _PIVOTS_PER_ROUND)
        for count in np.diff(np.linspace(0, pivot_count, round_count + 1, dtype=int)):
            if not self.can_grow or should_stop():
                break
            new_rows = self._compute_factor_rows(self._draw_pivots(count, curvatures))
            stop = 1 + self.rank + new_rows.shape[1]
            features[:, 1 + self.rank : stop] = new_rows
            self.features, self._pivot_count = features[:, :stop], self._pivot_count + count
            squares = np.einsum("prn,prn->pn", new_rows, new_rows)
            self.residuals = np.maximum(self.residuals - squares, 0)

    def _draw_pivots(self, count: int, curvatures: np.ndarray) -> np.ndarray:
        """Sample without replacement, in proportion to the weighted residual diagonal."""
        weights = curvatures * np.maximum(self.residuals - self._rounding_errors, 0)
        keys = weights / self._rng.standard_exponential(weights.shape)
        return np.argpartition(keys, -count, axis=1)[:, -count:]

    def _compute_factor_rows(self, pivots: np.ndarray) -> np.ndarray:
        factor = self.features[:, 1:]
        rows = self._matrices.compute_rows(pivots) - self._centering[:, None]
        rows -= np.take_along_axis(self._centering, pivots, 1)[..., None]
        pivot_features = np.take_along_axis(factor, pivots[:, None], 2).mT
        spans = _split_columns(rows.shape[2])

        def subtract_known_part(span: slice) -> None:
            rows[..., span] -= pivot_features @ factor[..., span]

        map_in_parallel(subtract_known_part, spans)
        # In units of its rounding errors, the block's eigenvalues have one threshold, which also
        # removes duplicate pivots.
        errors = np.take_along_axis(self._rounding_errors, pivots, 1)
        units = divide_or_zero(np.ones(1), np.sqrt(errors))[..., None]
        block = np.take_along_axis(rows, pivots[:, None], 2) * units * units.mT
        values, vectors = np.linalg.eigh(block)
        scales = np.where(values > 1, 1 / np.sqrt(np.maximum(values, 1)), 0)
        transform = (vectors * units * scales[:, None]).mT[:, scales.any(axis=0)]
        return np.concatenate(map_in_parallel(lambda span: transform @ rows[..., span], spans), 2)


class Preconditioner:
    """Inverts I + S·(FᵀF + diag(residuals))·S on the vectors u with Σᵢ Sᵢuᵢ = 0.

    S is the diagonal matrix `roots`. In the Woodbury identity, the constraint is the feature of
    ones without regularization. The result is invalid if `should_stop` has returned True.
    """

    def __init__(
        self, factor: LowRankFactor, roots: np.ndarray, should_stop: Callable[[], bool]
    ) -> None:
        self._features = features = factor.features
        self._inverse_diagonal = 1 / (1 + roots * roots * factor.residuals)
        self._scaled_roots = roots * self._inverse_diagonal
        weights = np.sqrt(roots * self._scaled_roots)[:, None]

        def compute_partial_core(span: slice) -> np.ndarray:
            core = np.zeros((len(roots), 1 + factor.rank, 1 + factor.rank))
            for start in range(span.start, span.stop, _CHUNK_COLUMNS):
                if should_stop():
                    break
                columns = slice(start, min(start + _CHUNK_COLUMNS, span.stop))
                scaled = features[..., columns] * weights[..., columns]
                core += scaled @ scaled.mT
            return core

        core, *others = map_in_parallel(compute_partial_core, _split_columns(roots.shape[1]))
        while others:
            core += others.pop()
        diagonal = np.einsum("pii->pi", core)
        diagonal *= 1 + 1e-13  # keeps the preconditioner positive definite despite rounding
        diagonal[:, 1:] += 1
        diagonal[:, 0] += diagonal[:, 0] == 0  # a problem whose costs are all 0
        if not np.isfinite(diagonal).all():
            raise create_overflow_error()
        self._inverse_root = np.linalg.inv(np.linalg.cholesky(core))

    def apply(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply `vectors`, of shape (n_problems, n_rows), by the inverse."""
        moments = np.matvec(self._features, vectors * self._scaled_roots)
        coefficients = np.vecmat(np.matvec(self._inverse_root, moments), self._inverse_root)
        fitted = np.vecmat(coefficients, self._features)
        return vectors * self._inverse_diagonal - fitted * self._scaled_roots


def _split_columns(width: int) -> list[slice]:
    """Return ranges for threads to share. They are fixed, so that results are reproducible."""
    count = _SPAN_COUNT if width >= _MIN_PARALLEL_WIDTH else 1
    return [slice(width * index // count, width * (index + 1) // count) for index in range(count)]
