"""Updates of the kernel weights d between SVM solves.

Both rules minimize J(d) + penalty(d), where J(d) is the SVM's optimum and has the gradient −s/2.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from kernmill_solver.optimize.mkl.penalty import WeightPenalty

NEWTON_MAX_P = 1.05  # below this p, the closed-form update converges too slowly


class WeightEvaluation(NamedTuple):
    """Weights, the quadratic forms s of their SVM solution, and bounds on J + penalty there."""

    weights: np.ndarray
    forms: np.ndarray
    lower_bound: float
    upper_bound: float


class AndersonAcceleration:
    """The closed-form update, with Anderson acceleration on the logarithms of the weights.

    The closed form never increases J, so it is the fallback when an extrapolation does.

    References
    ----------
    Kloft, Brefeld, Sonnenburg and Zien, "ℓp-Norm Multiple Kernel Learning", JMLR 12, 2011.
    Walker and Ni, "Anderson Acceleration for Fixed-Point Iterations", SIAM J. Numer. Anal., 2011.
    """

    _HISTORY_SIZE = 8
    _MAX_LOG_STEP = 1.5  # beyond this, the map is too nonlinear to extrapolate

    def __init__(self, penalty: WeightPenalty) -> None:
        self._penalty = penalty
        self._inputs: list[np.ndarray] = []
        self._outputs: list[np.ndarray] = []
        self._upper_bound, self._should_restart = np.inf, False

    def _apply_closed_form(self, log_weights: np.ndarray, forms: np.ndarray) -> np.ndarray:
        p, rho = self._penalty
        log_squared_norms = 2 * log_weights + np.log(forms)
        result = log_squared_norms / (p + 1)
        result -= _compute_logsumexp(p * result) / p
        if rho is None:
            return result
        return result + (_compute_logsumexp(log_squared_norms - result) - np.log(2 * rho)) / 3

    def propose_weights(self, evaluation: WeightEvaluation) -> np.ndarray:
        if evaluation.lower_bound > self._upper_bound and len(self._inputs) > 1:
            fallback = self._outputs[-1]
            self._inputs, self._outputs = [], []
            return np.exp(fallback)
        self._upper_bound = evaluation.upper_bound
        forms = np.maximum(evaluation.forms, 1e-14 * evaluation.forms.max())
        log_weights = np.log(np.maximum(evaluation.weights, 1e-40 * evaluation.weights.max()))
        output = self._apply_closed_form(log_weights, forms)
        # Kernels are weighted by their contribution, at the current or the optimal weights.
        importance = evaluation.weights * forms
        importance /= importance.sum()
        if self._should_restart:
            self._inputs, self._outputs = [], []
        self._should_restart = importance @ (output - log_weights) ** 2 > self._MAX_LOG_STEP**2
        self._inputs = [*self._inputs[-self._HISTORY_SIZE :], log_weights]
        self._outputs = [*self._outputs[-self._HISTORY_SIZE :], output]
        if len(self._inputs) > 1:
            outputs = np.array(self._outputs)
            if self._penalty.p > 1:
                contributions = self._penalty.compute_optimal_weights(forms) * forms
                importance += contributions / contributions.sum()
            residuals = (outputs - self._inputs) * np.sqrt(importance)
            differences = residuals[:-1] - residuals[-1]
            gram = differences @ differences.T
            gram[np.diag_indices(len(gram))] *= 1 + 1e-4
            mixing = np.linalg.lstsq(gram, -differences @ residuals[-1], rcond=1e-12)[0]
            output = output + np.clip(mixing @ (outputs[:-1] - output), -2, 2)
        return self._penalty.make_feasible(np.exp(output))


def _compute_logsumexp(values: np.ndarray) -> float:
    max_value = values.max()
    return float(max_value + np.log(np.exp(values - max_value).sum()))


class DampedNewton:
    """Newton's method on J, for p at or near 1, where weights must reach exactly 0.

    A step that increases J is retried with more damping. `compute_hessian_root()` returns V with
    ∇²J = VᵀV at the latest evaluation.

    References
    ----------
    Chapelle and Rakotomamonjy, "Second Order Optimization of Kernel Parameters", 2008.
    """

    def __init__(
        self, penalty: WeightPenalty, compute_hessian_root: Callable[[], np.ndarray]
    ) -> None:
        self._penalty, self._compute_hessian_root = penalty, compute_hessian_root
        self._damping = 0.3
        self._accepted: WeightEvaluation | None = None
        self._hessian_root = np.empty((0, 0))

    def propose_weights(self, evaluation: WeightEvaluation) -> np.ndarray:
        if self._accepted is not None and evaluation.lower_bound > self._accepted.upper_bound:
            self._damping = max(self._damping, 1e-3) * 8
        else:
            self._damping = max(self._damping / 4, 1e-6)
            self._accepted, self._hessian_root = evaluation, self._compute_hessian_root()
        weights, forms = self._accepted.weights, self._accepted.forms
        # Rescale so that the weights sum to 1 and the largest slope is 1.
        weight_scale, slope_scale = weights.sum(), forms.max() / 2
        p, rho = self._penalty
        penalty = WeightPenalty(p, None if rho is None else rho * weight_scale / slope_scale)
        root = self._hessian_root * np.sqrt(weight_scale / slope_scale)
        model = _QuadraticModel(weights / weight_scale, forms / forms.max(), root, self._damping)
        return self._penalty.make_feasible(weight_scale * model.find_minimum(penalty))


class _QuadraticModel(NamedTuple):
    """−slopeᵀδ + ½‖root·δ‖² + ½·damping·‖δ‖², with δ = d − center."""

    center: np.ndarray
    slope: np.ndarray
    root: np.ndarray
    damping: float

    def _solve_newton_system(self, diagonal: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        """Return (diag(diagonal) + rootᵀroot)⁻¹·rhs, by the Woodbury identity if root is wide."""
        scale = 1 / np.sqrt(diagonal)
        root, rhs = self.root * scale, rhs * scale[:, None]
        is_wide = root.shape[0] < root.shape[1]
        gram = root @ root.T if is_wide else root.T @ root
        gram[np.diag_indices(len(gram))] += 1 + 1e-14 * np.trace(gram)
        factor = linalg.cho_factor(gram, check_finite=False)
        solution = linalg.cho_solve(factor, root @ rhs if is_wide else rhs, check_finite=False)
        return (rhs - root.T @ solution if is_wide else solution) * scale[:, None]

    def find_minimum(self, penalty: WeightPenalty) -> np.ndarray:
        """Run a primal-dual interior-point method, with multipliers for d ≥ 0 and for Σdᵖ."""
        p, rho = penalty
        count, target_power_sum = len(self.center), (self.center**p).sum()
        weights = 0.9 * self.center + 0.1 / count
        bound_duals, norm_dual = 0.1 / count / weights, 1.0
        for _ in range(60):
            delta, powers = weights - self.center, weights ** (p - 1)
            power_sum, complementarity = powers @ weights, bound_duals @ weights
            gradient = self.root.T @ (self.root @ delta) + self.damping * delta - self.slope
            if complementarity < 1e-10:
                break
            barrier = 0.1 * complementarity / count
            diagonal = self.damping + (bound_duals + norm_dual * (p - 1) * powers) / weights
            rhs = np.column_stack((barrier / weights - gradient - norm_dual * powers, powers))
            base_step, sensitivity = self._solve_newton_system(diagonal, rhs).T
            if rho is None:
                residual = power_sum - target_power_sum + p * (powers @ base_step)
                norm_dual_step = residual / (p * (powers @ sensitivity))
            else:
                target_dual = rho * power_sum ** (2 / p - 1)
                rate = target_dual * (2 - p) / power_sum
                residual = target_dual - norm_dual + rate * (powers @ base_step)
                norm_dual_step = residual / (1 + rate * (powers @ sensitivity))
            step = base_step - norm_dual_step * sensitivity
            dual_step = (barrier - bound_duals * step) / weights - bound_duals
            # Go at most 99% of the way to the boundary.
            divisor = max(
                1.0, (-step / weights).max() / 0.99, (-dual_step / bound_duals).max() / 0.99
            )
            weights, bound_duals = weights + step / divisor, bound_duals + dual_step / divisor
            norm_dual = max(norm_dual + norm_dual_step / divisor, 0.1 * norm_dual)
        return np.where(weights < 1e-3 * bound_duals, 0.0, weights)
