"""A linear-plus-diagonal surrogate of the kernel, for sparse rows that barely overlap, like text.

On such data most rows are free support vectors, which a decomposition must visit many times. Dual
coordinate descent (Hsieh et al., "A Dual Coordinate Descent Method for Large-scale Linear SVM",
ICML 2008) solves the surrogate's problem in a few passes over the non-zero values. One exact
product then corrects the gradient, so the surrogate affects the speed but not the optimum.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.kernels.cpu.layout import CsrArrays, to_csr_arrays
from kernmill_solver.kernels.cpu.operator import CpuKernelOperator
from kernmill_solver.kernels.definitions import DOT, EXP, SQUARED_EUCLIDEAN
from kernmill_solver.kernels.operator import CancellationCheck
from kernmill_solver.optimize.duality_gap import compute_kkt_margins
from kernmill_solver.optimize.problem import DualPoint

_SAMPLE_SIZE = 128
_MAX_EPOCHS = 40
_PENALTY_FACTOR = 0.1  # the penalty on the equality constraint, relative to the mean diagonal
# The state of the descent is Σ Δβ·scale·φ, followed by Σ Δβ·rank_one, Σ Δβ and the bias.
_RANK_ONE_SUM, _BETA_SUM, _BIAS = -3, -2, -1


class LinearSurrogate(NamedTuple):
    """k(xᵢ, xⱼ) ≈ scaleᵢ·scaleⱼ·φᵢᵀφⱼ + rank_oneᵢ·rank_oneⱼ + ridgeᵢ·[i = j], up to centering."""

    features: CsrArrays  # φ, for all rows of the matrix
    feature_count: int
    error: float  # the RMS error of a kernel value
    rows: np.ndarray  # this and the following fields have shape (n_rows,)
    scale: np.ndarray
    rank_one: np.ndarray
    ridge: np.ndarray
    diagonal: np.ndarray

    def select_rows(self, positions: np.ndarray) -> "LinearSurrogate":
        row_arrays = (array[positions] for array in self[3:])
        return LinearSurrogate(self.features, self.feature_count, self.error, *row_arrays)

    def propose_step(
        self,
        start: DualPoint,
        bias: float,
        objective: float,
        tolerance: float,
        check_cancelled: CancellationCheck,
    ) -> DualPoint:
        """Implement `Surrogate.propose_step`."""
        point = start._replace(beta=start.beta.copy(), gradient=start.gradient.copy())
        state = np.zeros(self.feature_count + 3)
        state[_BIAS] = bias
        penalty = _PENALTY_FACTOR * float(self.diagonal.mean())
        rng, active = np.random.default_rng(0), np.arange(len(self.rows))
        ranges = point.upper - point.lower
        for _ in range(_MAX_EPOCHS):
            check_cancelled()
            gap = _run_epoch(self, start, point, rng.permutation(active), state, penalty)
            # Precision beyond the surrogate's own error is useless.
            gradient_error = self.error * np.linalg.norm(point.beta - start.beta)
            target_gap = tolerance * abs(objective + start.compute_gain(point.beta, point.gradient))
            if gap < max(target_gap, 0.1 * gradient_error * ranges[point.find_free()].sum()):
                break
            margins = compute_kkt_margins(point.select_rows(active), state[_BIAS])
            active = active[margins <= -margins.min()]
        _run_epoch(self, start, point, np.arange(len(self.rows)), state, np.inf)
        _remove_surplus(point, start, state[_BETA_SUM])
        return point


def fit_linear_surrogate(operator: CpuKernelOperator) -> LinearSurrogate | None:
    """Fit a surrogate to a sample of the kernel, or return None if its error exceeds its ridge."""
    planner, rows = operator.planner, operator.row_indices
    features: Any = operator.kernels.matrix
    if not (operator.kernels.is_sparse_text and planner.rows.sparse_width):
        return None
    if not np.isin(planner.groups["metric_code"], (SQUARED_EUCLIDEAN, DOT)).all():
        # In the other metrics, an overlap contributes approximately √x·√z.
        roots = np.copysign(np.sqrt(np.abs(features.data)), features.data)
        features = sparse.csr_array((roots, features.indices, features.indptr), features.shape)
    csr_features = to_csr_arrays(features)
    squared_norms = _compute_squared_norms(csr_features, rows)
    is_exponential = len(planner.terms) == 1 and planner.terms["profile"][0] == EXP
    scale = np.exp(
        -planner.terms["gamma"][0] * (squared_norms - squared_norms.min()) * is_exponential
    )
    rank_one = scale - scale.mean()

    sample = np.arange(0, len(rows), -(-len(rows) // _SAMPLE_SIZE))
    block, sample_features = operator.compute_block(sample), features[rows[sample]]
    overlaps = (sample_features @ sample_features.T).toarray() * np.outer(
        scale[sample], scale[sample]
    )
    factors, error = _fit_off_diagonal(
        block, overlaps, np.outer(rank_one[sample], rank_one[sample])
    )
    scale, rank_one = scale * np.sqrt(factors[0]), rank_one * np.sqrt(factors[1])

    # The ridge is the part of a row's squared distance from the sample mean that is unexplained.
    uniform = np.full(len(sample), 1 / len(sample))
    mean_residuals = operator.multiply(uniform, sample)
    mean_residuals -= scale * (features @ (sample_features.T @ (scale[sample] * uniform)))[rows]
    mean_residuals -= rank_one * rank_one[sample].mean()
    diagonal = operator.compute_diagonal()
    diagonal += np.mean(block.diagonal() - diagonal[sample])
    explained = scale**2 * squared_norms + rank_one**2
    ridge = diagonal - explained - 2 * mean_residuals + mean_residuals[sample].mean()
    error_norm = 2 * error * np.sqrt(len(rows))  # the spectral norm of a matrix of such errors
    if not error_norm < 2 * np.median(ridge) + 1e-3 * explained.mean():
        return None
    ridge = np.maximum(ridge, error_norm)
    return LinearSurrogate(
        csr_features, features.shape[1], error, rows, scale, rank_one, ridge, explained + ridge
    )


def _fit_off_diagonal(block: np.ndarray, *components: np.ndarray) -> tuple[np.ndarray, float]:
    """Regress `block` on the components. Return non-negative factors, and the RMS error."""
    values, *columns = map(_extract_interactions, (block, *components))
    is_inlier = columns[0] <= np.quantile(columns[0], 0.998)  # near-duplicates would dominate
    design, values = np.column_stack(columns)[is_inlier], values[is_inlier]
    factors = np.maximum(np.linalg.lstsq(design, values, rcond=1e-6)[0], 0)
    return factors, float(np.sqrt(np.mean((values - design @ factors) ** 2)))


def _extract_interactions(matrix: np.ndarray) -> np.ndarray:
    """Return the entries above the diagonal, minus their best fit of the form uᵢ + uⱼ."""
    size = len(matrix)
    sums = matrix.sum(axis=1, dtype=np.float64) - matrix.diagonal()
    effects = (sums - sums.sum() / (2 * size - 2)) / (size - 2)
    return (matrix - effects - effects[:, None])[np.triu_indices(size, 1)]


@compile_cached
def _compute_squared_norms(matrix: CsrArrays, rows: np.ndarray) -> np.ndarray:
    norms = np.zeros(len(rows))
    for i in range(len(rows)):
        for entry in range(matrix.indptr[rows[i]], matrix.indptr[rows[i] + 1]):
            norms[i] += matrix.data[entry] ** 2
    return norms


@compile_cached
def _run_epoch(
    surrogate: LinearSurrogate,
    start: DualPoint,
    point: DualPoint,
    order: np.ndarray,
    state: np.ndarray,
    penalty: float,
) -> float:
    """Optimize each coefficient in `order`, and return an estimate of the gap before the updates.

    If `penalty` is infinite, only the gradient is updated.
    """
    indptr, indices, data = surrogate.features
    gap = 0.0
    for i in order:
        row = surrogate.rows[i]
        first, last = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        dot = 0.0
        for entry in range(first, last):
            dot += data[entry] * state[np.uint32(indices[entry])]
        beta, scale, rank_one = point.beta[i], surrogate.scale[i], surrogate.rank_one[i]
        product = (
            scale * dot
            + rank_one * state[_RANK_ONE_SUM]
            + surrogate.ridge[i] * (beta - start.beta[i])
        )
        point.gradient[i] = start.gradient[i] - product
        if penalty == np.inf:
            continue
        curvature = surrogate.diagonal[i] + penalty
        value = beta + (point.gradient[i] - state[_BIAS] - penalty * state[_BETA_SUM]) / curvature
        value -= min(max(value, -point.epsilon / curvature), point.epsilon / curvature)
        point.beta[i] = min(max(value, point.lower[i]), point.upper[i])
        delta = point.beta[i] - beta
        if delta != 0:
            gap += abs(delta) * curvature * (point.upper[i] - point.lower[i]) / 2
            for entry in range(first, last):
                state[np.uint32(indices[entry])] += delta * scale * data[entry]
            state[_RANK_ONE_SUM] += delta * rank_one
            state[_BETA_SUM] += delta
    state[_BIAS] += penalty * state[_BETA_SUM] if penalty < np.inf else 0.0
    return gap


def _remove_surplus(point: DualPoint, start: DualPoint, surplus: float) -> None:
    """Restore Σβ by scaling back the changes that caused `surplus`, on free rows if possible."""
    delta = point.beta - start.beta
    is_adjusted = delta * surplus > 0
    is_free = np.zeros(len(delta), bool)
    is_free[point.find_free()] = True
    if np.abs(delta[is_adjusted & is_free]).sum() > abs(surplus):
        is_adjusted &= is_free
    if is_adjusted.any():
        point.beta[is_adjusted] -= delta[is_adjusted] * (surplus / delta[is_adjusted].sum())
