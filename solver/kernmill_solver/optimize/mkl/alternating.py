"""The outer loop, which alternates between SVM solves and updates of the kernel weights."""

import math
from typing import NamedTuple

import numpy as np

from kernmill_solver.kernels.definitions import KernelTable
from kernmill_solver.optimize.mkl.penalty import WeightPenalty
from kernmill_solver.optimize.mkl.weight_updates import (
    NEWTON_MAX_P,
    AndersonAcceleration,
    DampedNewton,
    WeightEvaluation,
)
from kernmill_solver.optimize.monitor import SolverMonitor, StallDetector, StopCallback
from kernmill_solver.optimize.problem import ProblemBatch, create_overflow_error
from kernmill_solver.optimize.solution import (
    DualSolution,
    SolverSettings,
    Strategy,
    compute_relative_gap,
)
from kernmill_solver.optimize.svm.backend import Backend
from kernmill_solver.optimize.svm.inner_solver import InnerSolver
from kernmill_solver.optimize.svm.problem_state import ProblemState
from kernmill_solver.optimize.svm.scale_estimates import estimate_weight_scale

# Near p = 1, these updates use Newton's method. It needs about half of them, unless low-rank
# kernels make the objective non-smooth, in which case the slower closed form takes over again.
_NEWTON_UPDATES = range(4, 22)
_MAX_FLOAT32_VERIFICATIONS, _MAX_VERIFICATIONS = 2, 8


def select_initial_weights(
    backend: Backend,
    states: list[ProblemState],
    settings: SolverSettings,
    start_weights: np.ndarray | None,
) -> np.ndarray:
    """Return feasible weights, from `start_weights` if they match.

    With `rho` and no start, their scale is estimated from `states`, if there are any.
    """
    weights = backend.kernels.table.is_active * 1.0
    if not settings.can_learn_weights(int(np.count_nonzero(weights))):
        return weights
    if start_weights is not None and len(start_weights) == len(weights) and start_weights.any():
        weights *= np.maximum(start_weights, 1e-3 * start_weights.max())  # 0 could never grow
        return WeightPenalty(settings.p, settings.rho).make_feasible(weights)
    weights = WeightPenalty(settings.p, None).make_feasible(weights)
    if settings.rho is None or not states or states[0].problem.total:
        return weights
    return weights * estimate_weight_scale(backend, states, weights, settings.rho)


class _Checkpoint(NamedTuple):
    primal: float
    weights: np.ndarray
    coefficients: list[np.ndarray]


class AlternatingMKLSolver:
    """Alternates between an inner SVM solver and weight updates until the duality gap is small.

    The gap is the sum of the problems' gaps at the current weights, and of the weight gap, which
    optimal weights would close at the current coefficients. If the weights are fixed, the loop
    only repeats the inner solve until its gap has been verified in float64.

    Parameters
    ----------
    inner : InnerSolver
    table : KernelTable
    weights : ndarray of shape (n_kernels,)
        The result of `select_initial_weights`.
    settings : SolverSettings
    monitor : SolverMonitor
    form_offsets : ndarray of shape (n_kernels,), optional
        For one-class problems, each kernel's Δ·total², which is part of βᵀKₖβ but of no product.

    References
    ----------
    Kloft, Brefeld, Sonnenburg and Zien, "ℓp-Norm Multiple Kernel Learning", JMLR 12, 2011.
    """

    def __init__(
        self,
        inner: InnerSolver,
        table: KernelTable,
        weights: np.ndarray,
        settings: SolverSettings,
        monitor: SolverMonitor,
        form_offsets: np.ndarray | None = None,
    ) -> None:
        self.weights = weights
        self._inner, self._settings, self._monitor = inner, settings, monitor
        self._active = table.is_active.nonzero()[0]
        self._learns_weights = settings.can_learn_weights(len(self._active))
        self._is_zero_sum = form_offsets is None
        self._form_offsets = np.zeros(len(weights)) if form_offsets is None else form_offsets
        self._forms = np.zeros(len(weights))
        self._penalty = WeightPenalty(settings.p, settings.rho)
        self._update_rule: AndersonAcceleration | DampedNewton = AndersonAcceleration(self._penalty)
        self._update_count, self._weights_before_newton = 0, weights
        self._synchronize_inner_solver()

    def _synchronize_inner_solver(self) -> None:
        """Recompute everything, after the coefficients or the precision changed outside a solve."""
        self._update_forms()
        self._inner.set_weights(self.weights)
        self._update_gap()

    def _update_forms(self) -> None:
        if self._learns_weights:
            self._forms = np.maximum(self._inner.compute_quadratic_forms() + self._form_offsets, 0)

    def _update_gap(self) -> None:
        self._linear, quadratic, self._inner_gap = self._inner.compute_totals()
        if self._learns_weights:
            self._quadratic = float(self.weights @ self._forms)
            penalty, self._weight_gap = self._penalty.compute_value_and_gap(
                self.weights, self._forms
            )
        else:
            self._quadratic = quadratic + self._quadratic_offset
            penalty, self._weight_gap = self._quadratic / 2, 0.0
        self._objective = self._linear - penalty
        self._primal = self._objective + self._inner_gap + self._weight_gap
        if not math.isfinite(self._primal):
            raise create_overflow_error()
        self._relative_gap = compute_relative_gap(
            self._objective, self._inner_gap + self._weight_gap
        )

    @property
    def _quadratic_offset(self) -> float:
        return 0.0 if self._is_zero_sum else float(self.weights @ self._form_offsets)

    @property
    def _target_gap(self) -> float:
        return self._settings.compute_target_gap(
            self._objective + self._weight_gap, self._quadratic
        )

    @property
    def has_reached_target(self) -> bool:
        return self._relative_gap <= self._target_gap

    @property
    def _is_inner_gap_total(self) -> bool:
        """Whether the gap that an inner solve reports is the whole gap."""
        return self._inner.problem_count == 1 and not self._learns_weights

    def solve(self, *, report_progress: bool = True) -> None:
        """Iterate until the target gap is reached, progress stalls, or the deadline passes."""
        inner, monitor = self._inner, self._monitor

        def should_stop(objective: float, gap: float) -> bool:
            if report_progress and self._is_inner_gap_total:
                monitor.report_progress(objective, compute_relative_gap(objective, gap))
            return monitor.is_timed_out()

        max_stalled_iterations = 100 if self._learns_weights else 3
        stall_detector = StallDetector(max_stalled_iterations)
        best, verification_count = self._save_checkpoint(), 0
        while True:
            if report_progress:
                monitor.report_progress(self._objective, self._relative_gap)
            is_timed_out = monitor.is_timed_out()
            is_stalled = (
                stall_detector.is_stalled(self._relative_gap, self._objective) or inner.is_stalled
            )
            if self._primal < best.primal:
                best = self._save_checkpoint()
            elif is_timed_out and self._primal > best.primal and not self.has_reached_target:
                # An interrupted iteration can leave a far worse model than it started from.
                self._restore_checkpoint(best)
            if self.has_reached_target or is_timed_out or is_stalled:
                if not self._settings.verify_in_float64:
                    return
                verification_count += 1
                has_drifted = self._verify_gap()
                if is_timed_out or (self.has_reached_target and not has_drifted):
                    return
                if inner.is_float64:
                    if is_stalled or verification_count > _MAX_VERIFICATIONS:
                        return
                # The verified gradient is exact, so float32 usually suffices for the last steps.
                elif is_stalled or has_drifted or verification_count > _MAX_FLOAT32_VERIFICATIONS:
                    inner.switch_to_float64()
                    self._synchronize_inner_solver()
                stall_detector = StallDetector(max_stalled_iterations)
            self._run_iteration(
                self._target_gap * (0.7 if verification_count else 1.0), should_stop
            )

    def build_solution(
        self, problems: ProblemBatch, beta: np.ndarray, strategy: Strategy
    ) -> DualSolution:
        gap = self._relative_gap
        converged = gap <= self._settings.tolerance
        return DualSolution(
            problems,
            beta,
            self._inner.biases,
            self.weights,
            self._objective,
            gap,
            converged,
            strategy,
        )

    def _verify_gap(self) -> bool:
        """Verify the gap in float64, and return whether float32 had distorted the objective."""
        previous = self._objective
        self._inner.verify_gap(self._target_gap)
        self._update_gap()
        max_drift = 0.1 * self._target_gap * abs(previous)
        return not self._inner.is_float64 and abs(self._objective - previous) > max_drift

    def _save_checkpoint(self) -> _Checkpoint:
        return _Checkpoint(self._primal, self.weights.copy(), self._inner.copy_coefficients())

    def _restore_checkpoint(self, checkpoint: _Checkpoint) -> None:
        self._inner.restore_coefficients(checkpoint.coefficients)
        self.weights = checkpoint.weights
        self._synchronize_inner_solver()

    def _run_iteration(self, target_gap: float, should_stop: StopCallback) -> None:
        if not self._learns_weights:
            tolerance = 0.8 * target_gap
        elif not self._forms.any():
            tolerance = 0.1
        else:
            should_update, tolerance = self._schedule_iteration(target_gap)
            tolerance = min(tolerance, 0.1)
            if should_update:
                self._update_weights()
        self._inner.solve(tolerance, self._quadratic_offset, should_stop)
        self._update_forms()
        self._update_gap()

    def _schedule_iteration(self, target_gap: float) -> tuple[bool, float]:
        """Return whether to update the weights now, and the tolerance of the next inner solve.

        Forms from an inexact solve suffice for extrapolation, but not for Newton's method.
        """
        is_newton = isinstance(self._update_rule, DampedNewton)
        # Both are relative to the weight gap: the next inner gap, and the largest that is accurate.
        fraction, max_gap_ratio = (0.01, 0.1) if is_newton else (0.5, 3.0)
        if self._inner.has_cheap_steps:
            fraction = min(fraction, 0.03)
        inner_gap = self._inner_gap / abs(self._primal)
        weight_gap = self._weight_gap / (abs(self._objective + self._weight_gap) or 1.0)
        # Inexact solves make the forms of low-weight kernels erratic, and the weight gap with them,
        # so each update also tightens the tolerance.
        max_tolerance = max(0.1 * 0.5**self._update_count, 1e-4 * target_gap)
        if inner_gap > max(0.3, 3 * weight_gap):  # the forms are not yet meaningful
            return False, 0.1 * inner_gap
        if weight_gap < 0.7 * target_gap:
            return False, max(fraction * weight_gap, 0.9 * (target_gap - weight_gap))
        if self._inner_gap > max_gap_ratio * self._weight_gap:
            return False, min(fraction * weight_gap, max_tolerance)
        min_tolerance = 0 if is_newton else 0.8 * fraction * target_gap
        return True, min(max(fraction * weight_gap / 2, min_tolerance), max_tolerance)

    def _compute_hessian_root(self) -> np.ndarray:
        root = self._inner.compute_hessian_root()[:, self._active]
        return np.asarray(np.linalg.qr(root, mode="r")) if len(root) > root.shape[1] else root

    def _update_weights(self) -> None:
        uses_newton = self._settings.p < NEWTON_MAX_P
        if uses_newton and self._update_count == _NEWTON_UPDATES.start:
            self._update_rule = DampedNewton(self._penalty, self._compute_hessian_root)
            self._weights_before_newton = self.weights
        if uses_newton and self._update_count == _NEWTON_UPDATES.stop:
            self._update_rule = AndersonAcceleration(self._penalty)
            self.weights = self._weights_before_newton
        else:
            self.weights = self._propose_weights()
            # If the weights grow, the optimal coefficients shrink approximately in proportion.
            factor = self._linear / float(self.weights @ self._forms)
            if self._is_zero_sum and 0 < factor < 0.8:
                self._inner.scale_coefficients(factor)
        self._update_count += 1
        self._inner.set_weights(self.weights)

    def _propose_weights(self) -> np.ndarray:
        active, bounds = self._active, (self._primal - self._inner_gap, self._primal)
        proposal = self._update_rule.propose_weights(
            WeightEvaluation(self.weights[active], self._forms[active], *bounds)
        )
        if not isinstance(self._update_rule, DampedNewton):  # whose purpose is exact zeros
            max_loss = 0.1 * self._target_gap * abs(self._primal) / max(self._quadratic, 1e-300)
            proposal = self._penalty.apply_floor(proposal, max_loss)
        weights = np.zeros(len(self.weights))
        weights[active] = proposal
        return weights
