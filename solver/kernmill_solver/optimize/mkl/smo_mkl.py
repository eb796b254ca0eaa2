"""SMO-MKL, which optimizes the dual with the kernel weights eliminated. It runs on the CPU only."""

from typing import Any

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.cpu.metrics import PADDING, pack_panel
from kernmill_solver.kernels.cpu.products import fill_kernel_rows
from kernmill_solver.optimize.duality_gap import compute_duality_gap
from kernmill_solver.optimize.mkl.alternating import AlternatingMKLSolver
from kernmill_solver.optimize.mkl.smo_mkl_steps import (
    OPTIMAL,
    PAUSED,
    SMOMKLState,
    run_smo_mkl_steps,
)
from kernmill_solver.optimize.monitor import StallDetector, StopCallback
from kernmill_solver.optimize.svm.cpu.backend import as_cpu_operator
from kernmill_solver.optimize.svm.inner_solver import DecompositionInnerSolver
from kernmill_solver.optimize.svm.problem_state import ProblemState

MAX_KERNEL_PRODUCTS = 2**27  # n_rows × n_kernels
KERNEL_ROW_CACHE_BYTES = 2**28


class SMOMKLSolver(AlternatingMKLSolver):
    """Replaces the alternation by SMO steps that each update the weights too.

    It shares the stopping criteria and the float64 verification of `AlternatingMKLSolver`, whose
    `arguments` it takes. Kernel rows that do not fit in `cache_bytes` are recomputed.

    References
    ----------
    Vishwanathan, Sun, Theera-Ampornpunt and Varma, "Multiple Kernel Learning and the SMO
    Algorithm", NIPS 2010.
    """

    def __init__(self, inner: DecompositionInnerSolver, *arguments: Any, cache_bytes: int) -> None:
        self._states, self._cache_bytes = inner.states, cache_bytes
        super().__init__(inner, *arguments)

    @property
    def _is_inner_gap_total(self) -> bool:
        return len(self._states) == 1

    def _update_forms(self) -> None:
        super()._update_forms()
        if self._forms.any():
            self.weights = self._penalty.compute_optimal_weights(self._forms)

    def _run_iteration(self, target_gap: float, should_stop: StopCallback) -> None:
        # Several problems are coupled by the weights, so each is solved only inexactly in a pass.
        tolerance = max(0.8 * target_gap, 0.1 * self._relative_gap * (len(self._states) > 1))
        for state in self._states:
            previous_beta = state.point.beta.copy()
            self._solve_problem(state, tolerance, should_stop)
            state.update_cached_products(previous_beta)
        self._synchronize_inner_solver()

    def _create_smo_state(self, state: ProblemState, width: int) -> SMOMKLState:
        operator = as_cpu_operator(state.operator)
        planner, row_count, kernel_count = operator.planner, len(operator), len(self.weights)
        if row_count * kernel_count > MAX_KERNEL_PRODUCTS:
            raise InputError(
                f'"solver": "smo" stores one value per row and kernel, and {row_count:,} × '
                f"{kernel_count:,} exceeds the limit of {MAX_KERNEL_PRODUCTS:,}. "
                'Use "solver": "auto".',
                code="too_large",
                field="solver",
            )
        products = np.zeros((kernel_count, width), planner.dtype)
        if state.point.beta.any():
            products[:, :row_count] = state.compute_kernel_products(np.arange(row_count)).T
        diagonal_rows = operator.row_indices[: 1 if planner.is_radial else row_count]
        diagonals = planner.compute_diagonals(planner.separate_kernels, diagonal_rows)
        slot_count = min(row_count, max(2, self._cache_bytes // products.nbytes))
        return SMOMKLState(
            products=products,
            diagonals=diagonals.astype(planner.dtype),
            row_cache=np.empty((slot_count, kernel_count, width), planner.dtype),
            cache_slots=np.full(row_count, -1),
            pair=np.array([-1, -1]),
            remaining_steps=np.zeros(1, np.int64),
            predicted_step=np.zeros(1),
            forms=self._forms,
            weights=self.weights,
            scratch=np.ones((2, kernel_count + PADDING)),
            targets=state.targets,
            q=self._penalty.q,
            rho=float(self._penalty.rho or 0),
        )

    def _solve_problem(
        self, state: ProblemState, tolerance: float, should_stop: StopCallback
    ) -> None:
        """Improve one problem's coefficients, and the shared forms and weights, in place."""
        operator, point = as_cpu_operator(state.operator), state.point
        planner, rows = operator.planner, operator.row_indices
        panel = pack_panel(planner.rows, rows)
        smo_state = self._create_smo_state(state, panel.width)
        point.gradient[:] = state.targets - (self.weights @ smo_state.products)[: len(rows)]
        steps_per_check = int(np.clip(5e7 / smo_state.products.size, 1, 10 + len(rows) // 16))
        slot_rows, slot = np.full(len(smo_state.row_cache), -1), 0
        stall_detector = StallDetector(200)
        while True:
            status = run_smo_mkl_steps(smo_state, point)
            if status == OPTIMAL:
                return
            if status == PAUSED:
                gap = compute_duality_gap(point)[0]
                objective = state.problem.compute_linear_term(point.beta)
                objective -= float(point.beta @ (state.targets - point.gradient)) / 2
                if not gap > tolerance * abs(objective) or should_stop(objective, gap):
                    return
                if stall_detector.is_stalled(gap, objective):
                    return
                smo_state.remaining_steps[0] = steps_per_check
                continue
            # A cache miss. Evict in round-robin order, but never the pair's first row.
            position, slot = status, (slot + 1) % len(slot_rows)
            if slot_rows[slot] == smo_state.pair[0]:
                slot = (slot + 1) % len(slot_rows)
            if slot_rows[slot] >= 0:
                smo_state.cache_slots[slot_rows[slot]] = -1
            target, out = rows[position : position + 1], smo_state.row_cache[slot]
            fill_kernel_rows(
                planner.separate_kernels, planner.rows, target, panel, out, operator.check_cancelled
            )
            slot_rows[slot], smo_state.cache_slots[position] = position, slot
