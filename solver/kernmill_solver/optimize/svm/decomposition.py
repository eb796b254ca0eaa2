"""The decomposition method for one SVM at fixed kernel weights.

Each iteration selects a working set of the most violating rows, solves it by SMO, and updates the
gradient with one kernel product. Rows that satisfy the KKT conditions by a wide margin are shrunk
out of the active set. See Joachims, "Making Large-Scale SVM Learning Practical", 1999.
"""

from typing import NamedTuple

import numpy as np

from kernmill_solver.kernels.operator import KernelOperator
from kernmill_solver.optimize.duality_gap import (
    compute_duality_gap,
    compute_kkt_margins,
    compute_slopes,
)
from kernmill_solver.optimize.monitor import StallDetector, StopCallback
from kernmill_solver.optimize.problem import DualPoint
from kernmill_solver.optimize.solution import compute_relative_gap
from kernmill_solver.optimize.svm.active_set_schedule import ActiveSetSchedule
from kernmill_solver.optimize.svm.backend import (
    BASE_STEP_LIMIT,
    Backend,
    StoppingCriteria,
    Surrogate,
)
from kernmill_solver.optimize.svm.newton import apply_newton_step, estimate_newton_cost

MAX_WORKING_SET_SIZE = 2048
MAX_WORKING_SET_BYTES = 48 * 2**20  # for a larger active set whose Gram matrix is precomputed
_DEFAULT_WORKING_SET_SIZE = 1024
_MIN_PRECOMPUTE_COST = 5.0  # in cycles per kernel value
# The fraction of its initial violation at which a default, and a larger, working set is solved.
_VIOLATION_FRACTION, _LARGE_VIOLATION_FRACTION = 0.2, 0.1
_MAX_STEPS_PER_ROW, _MAX_SINGLE_SET_STEPS_PER_ROW = 4, 10
_STEP_COST = 2.0  # of SMO, in cycles per row
# A row is shrunk if its KKT margin exceeds these multiples of the recent changes in the gradient,
# and of the maximal violation.
_SHRINK_CHANGE_FACTOR, _SHRINK_VIOLATION_FACTOR = 2.0, 0.35
_TOP_VIOLATOR_COUNT = 256


class InitialActiveSet(NamedTuple):
    """The rows to shrink before the first iteration, and coefficients that were guessed.

    Attributes
    ----------
    inactive_mask : ndarray of shape (n_rows,)
    gradient_beta : ndarray of shape (n_rows,), optional
        The coefficients at which the gradient was computed, if they were changed since.
    objective_scale : float
        The estimated ratio of the optimum to the objective at `gradient_beta`.
    """

    inactive_mask: np.ndarray
    gradient_beta: np.ndarray | None = None
    objective_scale: float = 1.0


class DecompositionSolver:
    """Improves a point in place until its gap is at most `tolerance`·|objective|.

    Parameters
    ----------
    backend : Backend
    operator : KernelOperator
    point : DualPoint
    objective : float
        The objective at `point`.
    tolerance : float
    should_stop : StopCallback
    surrogate : Surrogate, optional
        Proposes steps on all active rows, alternating with working sets.
    schedule : ActiveSetSchedule, optional
        Shortens slow solves. It cannot be combined with `surrogate`.
    """

    def __init__(
        self,
        backend: Backend,
        operator: KernelOperator,
        point: DualPoint,
        objective: float,
        tolerance: float,
        should_stop: StopCallback,
        surrogate: Surrogate | None = None,
        schedule: ActiveSetSchedule | None = None,
    ) -> None:
        self._backend, self._tolerance, self._should_stop = backend, tolerance, should_stop
        self._full_operator, self._full_point = operator, point
        # These are restricted to the active set.
        self._operator, self._point, self._surrogate = operator, point, surrogate
        self._active = np.arange(len(operator))
        self._objective, self._max_objective = objective, np.inf
        self._surrogate_step_count = 0
        self._retained = np.empty(0, np.intp)  # free rows of the last working set, for the next
        self._gradient_changes = (0.0, 0.0)  # the standard deviations of the last two
        self._cost_since_newton = 0.0
        self._schedule, self._should_unshrink = schedule, False
        # Each shrunk subset, with the coefficients at which its gradient is valid.
        self._inactive: list[tuple[np.ndarray, np.ndarray]] = []

    def solve(
        self, initial: InitialActiveSet | None = None, *, reconstruct_gradient: bool = True
    ) -> int:
        """Run the method, and return the number of accepted surrogate steps.

        Without `reconstruct_gradient`, the gradient of shrunk rows is left out of date.
        """
        if initial is not None:
            self._apply_initial_active_set(initial)
        while True:
            if self._iterate_working_sets():
                self._solve_as_single_working_set()
            self._write_back_active_set()
            if not self._should_unshrink:
                break
            self._unshrink_active_set()
        if reconstruct_gradient:
            self._reconstruct_gradient()
        return self._surrogate_step_count

    def _apply_initial_active_set(self, initial: InitialActiveSet) -> None:
        if initial.inactive_mask.any():
            self._shrink_active_set(initial.inactive_mask, initial.gradient_beta)
        if initial.gradient_beta is None:
            return
        beta = self._full_point.beta
        changed = (beta != initial.gradient_beta).nonzero()[0]
        if len(changed):
            delta = beta[changed] - initial.gradient_beta[changed]
            self._point.gradient[:] -= self._full_operator.multiply(delta, changed, self._active)
            # Noise in the guesses makes the true objective far lower for now, so the gains from
            # removing it would overestimate the optimum.
            self._objective *= initial.objective_scale
            self._max_objective = self._objective

    def _shrink_active_set(
        self, inactive_mask: np.ndarray, gradient_beta: np.ndarray | None = None
    ) -> None:
        self._write_back_active_set()
        if gradient_beta is None:
            gradient_beta = self._full_point.beta.copy()
        self._inactive.append((self._active[inactive_mask], gradient_beta))
        remaining = (~inactive_mask).nonzero()[0]
        self._retained = remaining.searchsorted(self._retained[~inactive_mask[self._retained]])
        self._active = self._active[remaining]
        self._operator = self._operator.select_rows(remaining)
        self._point = self._point.select_rows(remaining)
        if self._surrogate is not None:
            self._surrogate = self._surrogate.select_rows(remaining)

    def _unshrink_active_set(self) -> None:
        self._reconstruct_gradient()
        self._retained, self._inactive = self._active[self._retained], []
        self._operator, self._point = self._full_operator, self._full_point
        self._active, self._should_unshrink = np.arange(len(self._operator)), False

    def _write_back_active_set(self) -> None:
        if self._point is not self._full_point:
            self._full_point.beta[self._active] = self._point.beta
            self._full_point.gradient[self._active] = self._point.gradient

    def _reconstruct_gradient(self) -> None:
        point = self._full_point
        for positions, gradient_beta in self._inactive:
            changed = (point.beta != gradient_beta).nonzero()[0]
            delta = point.beta[changed] - gradient_beta[changed]
            point.gradient[positions] -= self._full_operator.multiply(delta, changed, positions)

    @property
    def _objective_estimate(self) -> float:
        return min(self._objective, self._max_objective)

    def _is_finished(self, gap: float, stall_detector: StallDetector) -> bool:
        """Return whether to stop iterating on this active set, and set `_should_unshrink`."""
        objective = self._objective_estimate
        if (
            not gap > self._tolerance * abs(objective)  # or NaN
            or self._should_stop(objective, gap)
            or stall_detector.is_stalled(gap, self._objective)
        ):
            return True
        if self._schedule is not None:
            self._should_unshrink = self._schedule.start_unshrink(
                self._operator,
                self._point,
                len(self._full_operator) - len(self._operator),
                compute_relative_gap(objective, gap),
            )
        return self._should_unshrink

    def _add_cost(self, cell_count: int, step_count: int, size: int) -> None:
        """Count kernel values, and SMO steps on a working set of `size` rows."""
        if self._schedule is not None:
            step_cost = _STEP_COST * step_count * size
            self._schedule.add_cost(self._operator.cost * cell_count + step_cost)

    def _is_precomputing_faster(self) -> bool:
        """Compare the active set's whole Gram matrix with the rows that SMO would request.

        Single rows cost three times as much per entry, and half of the matrix is a copy.
        """
        cost, point = self._operator.cost, self._point
        byte_count = len(self._operator) ** 2 * np.dtype(self._operator.dtype).itemsize
        if cost < _MIN_PRECOMPUTE_COST or byte_count > MAX_WORKING_SET_BYTES:
            return False
        requested_fraction = 0.2
        if point.beta.any():
            bias = compute_duality_gap(point)[1]
            requested_fraction = float(np.mean(compute_kkt_margins(point, bias) <= 0))
        return 3 * requested_fraction * cost > cost / 2 + 3

    def _is_single_working_set(self) -> bool:
        if len(self._operator) <= MAX_WORKING_SET_SIZE:
            return True
        if self._schedule is not None and self._schedule.should_store(self._operator, self._point):
            return True
        return self._surrogate is None and self._is_precomputing_faster()

    def _solve_as_single_working_set(self) -> None:
        row_count, point, stall_detector = len(self._operator), self._point, StallDetector(12)
        lazy = row_count <= MAX_WORKING_SET_SIZE and not self._is_precomputing_faster()
        working_set = self._backend.create_working_set(self._operator, None, lazy=lazy)
        max_steps, steps_since_newton = BASE_STEP_LIMIT + 2 * row_count, 0
        while True:
            criteria = StoppingCriteria(self._objective_estimate, self._tolerance, 0.0, max_steps)
            gain, step_count = self._backend.solve_working_set(working_set, point, criteria)
            self._objective += gain
            self._add_cost(0, step_count, row_count)
            if step_count < max_steps or self._is_finished(
                compute_duality_gap(point)[0], stall_detector
            ):
                return
            # Take a Newton step once the SMO steps have cost a comparable amount.
            newton_steps = estimate_newton_cost(len(point.find_free())) / (_STEP_COST * row_count)
            steps_since_newton += step_count
            if steps_since_newton >= newton_steps:
                self._objective += apply_newton_step(self._operator, point)
                steps_since_newton = 0
            max_steps = 1000 + int(min(newton_steps, _MAX_SINGLE_SET_STEPS_PER_ROW * row_count))

    def _solve_working_set(self, positions: np.ndarray) -> None:
        size, subproblem = len(positions), self._point.select_rows(positions)
        working_set = self._backend.create_working_set(self._operator, positions, lazy=False)
        fraction = (
            _VIOLATION_FRACTION if size <= _DEFAULT_WORKING_SET_SIZE else _LARGE_VIOLATION_FRACTION
        )
        criteria = StoppingCriteria(0.0, 0.0, fraction, _MAX_STEPS_PER_ROW * size)
        gain, step_count = self._backend.solve_working_set(working_set, subproblem, criteria)
        self._objective += gain
        delta = subproblem.beta - self._point.beta[positions]
        changed = delta.nonzero()[0]
        self._point.beta[positions] = subproblem.beta
        products = self._operator.multiply(delta[changed], positions[changed])
        self._point.gradient[:] -= products
        gradient_change = float(products[:: 1 + len(products) // 4096].std())
        self._gradient_changes = (self._gradient_changes[1], gradient_change)
        self._retained = positions[subproblem.find_free()][: size // 2]
        self._add_cost(size * size + len(changed) * len(products), step_count, size)
        if step_count > 3 * len(changed):  # a sign of ill-conditioning
            product_cost = self._operator.cost * len(changed) * len(self._operator)
            self._cost_since_newton += step_count * size + product_cost

    def _apply_surrogate_step(self, surrogate: Surrogate, bias: float) -> None:
        """Take the step if it improves the objective, and drop a surrogate that predicts badly."""
        point, operator = self._point, self._operator
        proposal = surrogate.propose_step(
            point, bias, self._objective_estimate, 0.3 * self._tolerance, operator.check_cancelled
        )
        delta = proposal.beta - point.beta
        changed = delta.nonzero()[0]
        gradient = point.gradient - operator.multiply(delta[changed], changed)
        gain = point.compute_gain(proposal.beta, gradient)
        if not gain > 0.2 * point.compute_gain(proposal.beta, proposal.gradient):
            self._surrogate = None
        if gain > 0:
            self._objective += gain
            self._surrogate_step_count += 1
            point.beta[:], point.gradient[:] = proposal.beta, gradient
            self._gradient_changes = (0.0, float(np.std(gradient - proposal.gradient)))

    def _iterate_working_sets(self) -> bool:
        """Iterate until finished (False), or until the active set is one working set (True)."""
        stall_detector, last_step_was_surrogate = StallDetector(60), False
        while not self._is_single_working_set():
            gap, bias, violation = compute_duality_gap(self._point)
            if self._is_finished(gap, stall_detector):
                return False
            up, down = compute_slopes(self._point)
            threshold = max(
                _SHRINK_CHANGE_FACTOR * max(self._gradient_changes),
                _SHRINK_VIOLATION_FACTOR * violation,
            )
            inactive_mask = (up < bias - threshold) & (down > bias + threshold)
            if np.count_nonzero(inactive_mask) > len(inactive_mask) // 8:
                self._shrink_active_set(inactive_mask)
                up, down = up[~inactive_mask], down[~inactive_mask]
                if len(self._operator) <= MAX_WORKING_SET_SIZE:
                    break
            # Working sets in between handle near-duplicate rows, which a surrogate cannot model.
            if (
                self._surrogate is not None
                and not last_step_was_surrogate
                and _is_violation_widespread(compute_kkt_margins(self._point, bias))
            ):
                self._apply_surrogate_step(self._surrogate, bias)
                last_step_was_surrogate = True
                continue
            last_step_was_surrogate = False
            free_count, size = len(self._point.find_free()), _DEFAULT_WORKING_SET_SIZE
            if free_count > 4 * size:
                size = MAX_WORKING_SET_SIZE
            self._solve_working_set(_select_working_set(up, down, self._retained, size))
            if self._cost_since_newton > max(2e7, 2 * estimate_newton_cost(free_count)):
                self._objective += apply_newton_step(self._operator, self._point)
                self._cost_since_newton = 0.0
        return True


def _is_violation_widespread(margins: np.ndarray) -> bool:
    """Return whether the top violators account for less than half of the total violation."""
    top_margins = np.partition(margins, _TOP_VIOLATOR_COUNT)[:_TOP_VIOLATOR_COUNT]
    return bool(top_margins.sum() > np.minimum(margins, 0).sum() / 2)


def _select_working_set(
    up: np.ndarray, down: np.ndarray, retained: np.ndarray, size: int
) -> np.ndarray:
    """Return the `retained` rows and the steepest others each way, overwriting the slopes."""
    retained = retained[: size // 2]
    up[retained], down[retained] = -np.inf, np.inf
    count = (size - len(retained)) // 2
    increasing = np.argpartition(-up, count)[:count]
    increasing = increasing[up[increasing] > -np.inf]
    down[increasing] = np.inf
    count = size - len(retained) - len(increasing)
    decreasing = np.argpartition(down, count)[:count]
    return np.concatenate((increasing, decreasing[down[decreasing] < np.inf], retained))
