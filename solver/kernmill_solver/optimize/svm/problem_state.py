"""One problem's coefficients, and the kernel products that are kept consistent with them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import blas

from kernmill_solver.kernels.operator import KernelOperator
from kernmill_solver.optimize.duality_gap import compute_duality_gap, compute_kkt_margins
from kernmill_solver.optimize.monitor import StopCallback
from kernmill_solver.optimize.problem import DualPoint, DualProblem
from kernmill_solver.optimize.svm.active_set_schedule import ActiveSetSchedule
from kernmill_solver.optimize.svm.backend import Backend, Surrogate
from kernmill_solver.optimize.svm.decomposition import (
    MAX_WORKING_SET_SIZE,
    DecompositionSolver,
    InitialActiveSet,
)
from kernmill_solver.optimize.svm.newton import factorize_centered_block
from kernmill_solver.optimize.svm.warm_start import SubsampleWarmStart

_VERIFICATION_SAMPLE_SIZE = 48


@dataclass(frozen=True)
class DecompositionOptions:
    """The accelerations that a strategy enables. See `StrategyThresholds` for the sizes."""

    additive_min_rows: float
    use_surrogate: bool
    max_cached_products: int
    max_active_gram_bytes: int | None
    """The limit of the `ActiveSetSchedule`, or None to solve without one."""


class ProblemState:
    """The state of one problem across the iterations of an outer loop.

    Attributes
    ----------
    point : DualPoint
    operator : KernelOperator
        The problem's rows, with the current weights and precision.
    targets : ndarray of shape (n_rows,)
        The problem's targets minus `target_offset`, which only shifts the bias.
    gap, bias, linear, quadratic : float
        The absolute duality gap, its bias, and the objective's terms at `point`.
    was_accelerated : bool
        Whether the additive solver or a surrogate has improved `point`.
    """

    def __init__(
        self,
        problem: DualProblem,
        beta: np.ndarray,
        operator: KernelOperator,
        backend: Backend,
        options: DecompositionOptions,
    ) -> None:
        self.problem, self.operator = problem, operator
        self._backend, self._options = backend, options
        self.target_offset = float(problem.targets[0])
        self.targets = problem.targets - self.target_offset
        self.point = DualPoint(
            beta, self.targets.copy(), problem.lower, problem.upper, problem.epsilon
        )
        self.gap = self.bias = self.linear = self.quadratic = 0.0
        self.was_accelerated = False
        # MKL caches `multiply_basis(beta)` if it fits in memory, so that new weights are cheap.
        self._basis_products: np.ndarray | None = None
        self._projected_weights: np.ndarray | None = None
        self._float64_correction = np.zeros(len(beta))  # to the gradient from `_basis_products`
        self._warm_start: SubsampleWarmStart | None = None
        self._predicted_residuals: np.ndarray | None = None
        self._additive_warm_start: Any = None
        self._surrogate: Surrogate | None = None
        self._needs_surrogate_fit = False

    def start_from_subsample(self, sample: "ProblemState", positions: np.ndarray) -> None:
        """Start from `sample`, the solved problem on the rows at `positions`."""
        self.point.beta[positions] = sample.point.beta
        if len(positions) == len(self.operator):
            return
        is_new = np.ones(len(self.operator), bool)
        is_new[positions] = False
        warm_start = SubsampleWarmStart.from_subsample(
            sample.point, sample.bias, sample._predicted_residuals, is_new.nonzero()[0]
        )
        self._warm_start = warm_start._replace(
            bias=sample.bias + sample.target_offset - self.target_offset
        )

    def reset_products(self, template: KernelOperator, use_cache: bool) -> None:
        """Switch to the precision of `template`. `set_kernel` must follow."""
        self.operator, self._basis_products = self.operator.with_kernel_of(template), None
        if use_cache:
            self._float64_correction[:] = 0
            self._basis_products = self._multiply_basis()

    def set_kernel(self, template: KernelOperator, projected_weights: np.ndarray | None) -> None:
        """Switch to the weights of `template`, and recompute the gradient."""
        self.operator = self.operator.with_kernel_of(template)
        self._projected_weights, self._surrogate = projected_weights, None
        self._needs_surrogate_fit = (
            self._options.use_surrogate and len(self.operator) > MAX_WORKING_SET_SIZE
        )
        self._recompute_gradient()

    @property
    def surrogate(self) -> Surrogate | None:
        """The surrogate of the current kernel, fitted on first use."""
        if self._needs_surrogate_fit:
            self._surrogate = self._backend.fit_surrogate(self.operator)
            self._needs_surrogate_fit = False
        return self._surrogate

    def scale_beta(self, factor: float) -> None:
        """Multiply the coefficients by `factor`. `set_kernel` must follow."""
        self.point.beta[:] *= factor
        self._float64_correction *= factor
        if self._basis_products is not None:
            self._basis_products *= factor

    def _multiply_beta(
        self, operator: KernelOperator, targets: np.ndarray | None = None
    ) -> np.ndarray:
        support = self.point.beta.nonzero()[0]
        return operator.multiply(self.point.beta[support], support, targets)

    def _multiply_basis(self, targets: np.ndarray | None = None) -> np.ndarray:
        support = self.point.beta.nonzero()[0]
        return self.operator.multiply_basis(self.point.beta[support], support, targets)

    def update_cached_products(self, previous_beta: np.ndarray) -> None:
        """Update the cached products, which are valid for `previous_beta`."""
        if self._basis_products is not None:
            changed = (self.point.beta != previous_beta).nonzero()[0]
            delta = self.point.beta[changed] - previous_beta[changed]
            self.operator.multiply_basis(delta, changed, out=self._basis_products)

    def compute_quadratic_forms(self) -> np.ndarray:
        """Return βᵀKₖβ, of shape (n_kernels,)."""
        if self._basis_products is None:
            return self.operator.compute_quadratic_forms(self.point.beta)
        return self.operator.basis.to_kernel_products(
            (self.point.beta @ self._basis_products)[None]
        )[0]

    def compute_kernel_products(self, targets: np.ndarray) -> np.ndarray:
        """Return Kₖβ at `targets`, of shape (n_targets, n_kernels)."""
        cached = self._basis_products
        products = self._multiply_basis(targets) if cached is None else cached[targets]
        return self.operator.basis.to_kernel_products(products)

    def _recompute_gradient(self) -> None:
        if self._basis_products is None:
            products = self._multiply_beta(self.operator)
        else:
            products = self._basis_products @ self._projected_weights - self._float64_correction
        np.subtract(self.targets, products, out=self.point.gradient)
        self._update_objective()

    def _update_objective(self) -> None:
        self.gap, self.bias, _ = compute_duality_gap(self.point)
        self.linear = self.problem.compute_linear_term(self.point.beta)
        self.quadratic = float(self.point.beta @ (self.targets - self.point.gradient))

    def solve(
        self,
        tolerance: float,
        quadratic_offset: float,
        should_stop: StopCallback,
        shrink_early: bool,
    ) -> None:
        """Improve the coefficients at the current weights, to the relative gap `tolerance`.

        `quadratic_offset` is a constant part of βᵀKβ. `shrink_early` suits one of many solves,
        because a later one corrects the rows that were shrunk in error.
        """
        operator, point, surrogate = self.operator, self.point, self.surrogate
        objective = self.linear - (self.quadratic + quadratic_offset) / 2
        is_cached = self._basis_products is not None
        previous_beta = point.beta.copy() if is_cached else point.beta
        initial = None
        is_large = len(operator) > self._options.additive_min_rows
        if is_large and self._backend.supports_additive_solver(operator):
            gain, self._additive_warm_start = self._backend.solve_additive(
                operator, point, objective, tolerance, should_stop, self._additive_warm_start
            )
            objective += gain
            self.was_accelerated |= gain > 0
        elif self._warm_start is not None and surrogate is None:
            initial, self._predicted_residuals = self._warm_start.initialize_point(point)
        elif shrink_early and point.beta.any():
            margins = compute_kkt_margins(point, self.bias)
            initial = InitialActiveSet(margins > 0.3 * abs(margins.min()))
        self._warm_start = None
        schedule, max_bytes = None, self._options.max_active_gram_bytes
        if max_bytes is not None:
            schedule = ActiveSetSchedule(max_bytes // np.dtype(operator.dtype).itemsize)
        solver = DecompositionSolver(
            self._backend, operator, point, objective, tolerance, should_stop, surrogate, schedule
        )
        self.was_accelerated |= solver.solve(initial, reconstruct_gradient=not is_cached) > 0
        if is_cached:
            self.update_cached_products(previous_beta)
            self._recompute_gradient()
        else:
            self._update_objective()

    def verify_gradient(self, float64_template: KernelOperator, target_gap: float) -> None:
        """Recompute in float64 every gradient entry on which the gap depends.

        A row whose KKT margin exceeds 8 times the largest error found adds exactly 0 to the gap. If
        many rows remain, a sample is checked first, and suffices if it shows that the gap would
        change by less than 5% of itself, or of half the relative `target_gap`.
        """
        operator = self.operator.with_kernel_of(float64_template)
        gradient, max_error = self.point.gradient, 0.0
        gap_scale = max(self.gap, target_gap * abs(self.linear - self.quadratic / 2) / 2)
        is_unverified, stride = np.ones(len(gradient), bool), max(1, len(gradient) // 16)
        while True:
            is_relevant = compute_kkt_margins(self.point, self.bias) <= 8 * max_error
            is_relevant[::stride] = True
            positions = (is_relevant & is_unverified).nonzero()[0]
            if len(positions) == 0:
                return
            cost = operator.cost * len(positions) * np.count_nonzero(self.point.beta)
            should_sample = (
                is_unverified.all()
                and cost > 2e6
                and len(positions) > 4 * _VERIFICATION_SAMPLE_SIZE
            )
            if should_sample and self._estimate_gap_error(operator, positions) < 0.05 * gap_scale:
                return
            exact = self.targets[positions] - self._multiply_beta(operator, positions)
            max_error = max(max_error, float(np.abs(exact - gradient[positions]).max()))
            self._float64_correction[positions] += exact - gradient[positions]
            gradient[positions], is_unverified[positions] = exact, False
            self._update_objective()

    def _estimate_gap_error(self, operator: KernelOperator, positions: np.ndarray) -> float:
        """Bound, to two standard errors, the gap that rounding hides in the rows at `positions`."""
        sample = positions[:: len(positions) // _VERIFICATION_SAMPLE_SIZE]
        rounded = self.point.select_rows(sample)
        exact = rounded._replace(
            gradient=self.targets[sample] - self._multiply_beta(operator, sample)
        )
        errors = np.minimum(compute_kkt_margins(exact, self.bias), 0)
        errors -= np.minimum(compute_kkt_margins(rounded, self.bias), 0)
        mean_error = abs(errors.mean()) + 2 * errors.std() / np.sqrt(len(sample))
        return float(mean_error * (self.point.upper[positions] - self.point.lower[positions]).sum())

    def compute_hessian_root(self, max_rows: int) -> np.ndarray:
        """Return V such that VᵀV is the Hessian of this problem's optimum in the kernel weights."""
        free = self.point.find_free()
        free = free[:: -(-len(free) // max_rows) or 1]
        factor = factorize_centered_block(self.operator, free) if len(free) >= 2 else None
        if factor is None:
            return np.zeros((1, len(self._backend.kernels)))
        products = self.compute_kernel_products(free)
        return blas.dtrsm(1.0, factor, products - products.mean(axis=0), lower=True)
