"""A semismooth Newton augmented Lagrangian method for large problems with additive kernels.

A decomposition needs more passes over the rows as their number grows. Here each coefficient is a
proximal map of its residual r, β = clip(center + σ·r), which makes the primal smooth, so Newton's
method needs a few dozen passes at any size. Moving the center to β and doubling σ then closes the
duality gap. See Rockafellar, "Augmented Lagrangians and Applications of the Proximal Point
Algorithm in Convex Programming", 1976.

New kernel weights change the old coefficients' residuals greatly, but the optimal residuals only
slightly. So a warm start resumes from the final residuals, with a full first step.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.kernels.cpu.additive import SortedColumns
from kernmill_solver.kernels.cpu.operator import CpuKernelOperator
from kernmill_solver.optimize.duality_gap import compute_duality_gap
from kernmill_solver.optimize.monitor import StopCallback
from kernmill_solver.optimize.problem import DualPoint
from kernmill_solver.optimize.svm.cpu.backfitting import solve_backfitting

_MAX_STEPS = 80
_MAX_SHORT_STEPS = 4
# Initially n_rows^_FREE_EXPONENT rows are free, well above the model's degrees of freedom.
_FREE_EXPONENT = 0.78
_SUBPROBLEM_TOLERANCE = 0.2  # for the step size, relative to the smoothing width


@compile_cached
def apply_proximal_map(
    center: DualPoint, sigma: np.ndarray, delta: np.ndarray, length: float, out: np.ndarray
) -> float:
    """Set `out` to β at the residuals `center.gradient` − length·delta, and return βᵀdelta."""
    total = 0.0
    for i in range(len(out)):
        value = center.beta[i] + sigma[i] * (center.gradient[i] - length * delta[i])
        threshold = sigma[i] * center.epsilon
        value -= min(max(value, -threshold), threshold)
        out[i] = min(max(value, center.lower[i]), center.upper[i])
        total += out[i] * delta[i]
    return total


class SmoothingState(NamedTuple):
    """The residuals, and the range of a residual over which its coefficient goes from 0 to C."""

    residuals: np.ndarray
    width: float


def _create_initial_state(point: DualPoint) -> SmoothingState:
    residuals = point.gradient - compute_duality_gap(point)[1]
    distances = np.abs(np.abs(residuals) - point.epsilon)
    free_count = int(len(point.beta) ** _FREE_EXPONENT)
    return SmoothingState(residuals, 2 * float(np.partition(distances, free_count)[free_count]))


class _SemismoothNewton:
    """The iterate is the function f = K·`_primal` − `_warm_start_shift`.

    `center.gradient` holds its residuals, targets − f − bias, and `beta` their proximal map.
    """

    def __init__(
        self, operator: CpuKernelOperator, point: DualPoint, warm_start: SmoothingState | None
    ) -> None:
        self._operator, self._total = operator, float(point.beta.sum())
        self._primal, self.beta = point.beta.copy(), point.beta.copy()
        residuals, self.width = warm_start or _create_initial_state(point)
        self.center = point._replace(beta=point.beta.copy(), gradient=residuals)
        self._warm_start_shift = residuals - point.gradient if warm_start else None
        self.bounds = np.maximum(point.upper, -point.lower)
        self._sigma = self.bounds / (self.width or 1.0)
        # K·beta − f is `_dense_mismatch` + K·`_sparse_mismatch`.
        row_count = len(operator)
        self._dense_mismatch = (
            np.zeros(row_count) if self._warm_start_shift is None else self._warm_start_shift
        )
        self._sparse_mismatch = np.zeros(row_count)
        self._ones, self._short_step_count = np.ones(row_count), 0

    def update_bias(self) -> None:
        """Shift the bias until `beta` satisfies the equality constraint."""
        beta = np.empty(len(self.beta))

        def compute_surplus(shift: float) -> float:
            return (
                apply_proximal_map(self.center, self._sigma, self._ones, shift, beta) - self._total
            )

        surplus = compute_surplus(0.0)
        if abs(surplus) > 1e-11 * self.bounds.max():
            bracket = np.copysign(self.width / 64, surplus)
            while compute_surplus(bracket) * surplus > 0 and abs(bracket) < 1e30 * self.width:
                bracket *= 4
            shift = brentq(compute_surplus, 0.0, bracket, xtol=1e-14 * self.width)
            compute_surplus(shift)  # sets `beta`
            self.center.gradient[:] -= shift
        self._sparse_mismatch += beta - self.beta
        self.beta = beta

    def compute_mismatch(self) -> tuple[np.ndarray, CpuKernelOperator, np.ndarray]:
        """Return the free rows, their operator, and the centered K·beta − f on them."""
        free = self.center._replace(beta=self.beta).find_free()
        is_involved = self._sparse_mismatch != 0
        is_involved[free] = True
        involved = is_involved.nonzero()[0]
        operator, targets = self._operator.select_rows(involved), involved.searchsorted(free)
        operator.sort_columns()
        mismatch = operator.multiply(self._sparse_mismatch[involved], targets=targets)
        mismatch = mismatch + self._dense_mismatch[free]
        return free, operator.select_rows(targets), mismatch - (mismatch.mean() if len(free) else 0)

    def apply_step(
        self, free: np.ndarray, free_operator: CpuKernelOperator, mismatch: np.ndarray
    ) -> float | None:
        """Take a step with a line search. Return the full step's size in f, or None on failure."""
        columns = free_operator.sort_columns()
        weights = free_operator.additive_components.compute_stump_weights(
            free_operator.kernel.plan.terms
        )
        is_used = weights > 0
        columns = SortedColumns(columns.order[is_used], columns.values[is_used])
        fitted = solve_backfitting(columns, weights[is_used], self._sigma[free], mismatch)
        if len(fitted) == 0:
            return None
        free_delta = mismatch - fitted
        beta_response = self._sigma[free] * free_delta
        beta_response -= beta_response.mean()
        direction = self.beta - self._primal
        direction[free] -= beta_response
        delta = self._operator.multiply(direction)
        if self._warm_start_shift is not None:
            delta += self._warm_start_shift
        delta += (free_delta - delta[free]).mean()
        intercept, curvature, trial_beta = (
            self._primal @ delta,
            direction @ delta,
            np.empty(len(delta)),
        )

        def compute_slope(length: float) -> float:
            loss_slope = apply_proximal_map(self.center, self._sigma, delta, length, trial_beta)
            return intercept + length * curvature - loss_slope

        length = 1.0
        if self._warm_start_shift is None:
            initial_slope = compute_slope(0.0)
            if initial_slope < 0 and compute_slope(1.0) > -0.01 * initial_slope:
                length = brentq(compute_slope, 0.0, 1.0, xtol=1e-6, rtol=0.02)
        self._warm_start_shift = None
        self._primal += length * direction
        self.center.gradient[:] -= length * delta
        self._dense_mismatch, self._sparse_mismatch = (1 - length) * delta, np.zeros(len(delta))
        self._sparse_mismatch[free] = beta_response
        self._short_step_count = self._short_step_count + 1 if length < 0.1 else 0
        return float(free_delta.std()) if self._short_step_count < _MAX_SHORT_STEPS else None

    def update_center(self) -> None:
        """Start the next subproblem, centered at `beta` and half as smooth."""
        self.center = self.center._replace(beta=self.beta.copy())
        self.width /= 2
        self._sigma *= 2


def solve_augmented_lagrangian(
    operator: CpuKernelOperator,
    point: DualPoint,
    objective: float,
    tolerance: float,
    should_stop: StopCallback,
    warm_start: SmoothingState | None,
) -> tuple[float, SmoothingState | None]:
    """Implement `Backend.solve_additive`."""
    newton, step_size = _SemismoothNewton(operator, point, warm_start), np.inf
    if not newton.width > 0:
        return 0.0, None
    gap, objective_estimate = compute_duality_gap(point)[0], objective
    for _ in range(_MAX_STEPS):
        newton.update_bias()
        if step_size < _SUBPROBLEM_TOLERANCE * newton.width:
            gap = compute_duality_gap(newton.center._replace(beta=newton.beta))[0]
            objective_estimate = objective + point.compute_gain(newton.beta, newton.center.gradient)
            if gap > 0.7 * tolerance * abs(objective_estimate):
                newton.update_center()
                newton.update_bias()
                step_size = np.inf
        free, free_operator, mismatch = newton.compute_mismatch()
        if len(free) < 2 or should_stop(objective_estimate, gap):
            break
        if step_size < _SUBPROBLEM_TOLERANCE * newton.width:
            gap_error = np.abs(mismatch).mean() * newton.bounds[free].sum()
            if gap_error < 0.3 * tolerance * abs(objective_estimate):
                break
        new_step_size = newton.apply_step(free, free_operator, mismatch)
        if new_step_size is None:
            break
        step_size = new_step_size
    gradient = point.gradient - operator.multiply(newton.beta - point.beta)
    gain = point.compute_gain(newton.beta, gradient)
    if not gain > 0:
        return 0.0, None
    point.beta[:], point.gradient[:] = newton.beta, gradient
    has_converged = step_size < _SUBPROBLEM_TOLERANCE * newton.width
    return gain, SmoothingState(newton.center.gradient, newton.width) if has_converged else None
