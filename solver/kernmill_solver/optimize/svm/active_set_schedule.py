"""When a slowly converging decomposition unshrinks its active set, and when it stores the matrix.

At a large C, most of a solve is a long linear convergence on thousands of free coefficients. Both
operations shorten it, but would slow down an easy problem. So each waits until the iterations have
cost a multiple of what the operation will.
"""

from kernmill_solver.kernels.operator import KernelOperator
from kernmill_solver.optimize.problem import DualPoint

MAX_ACTIVE_GRAM_BYTES = 256 << 20
_UNSHRINK_COST_RATIO, _STORE_COST_RATIO = 3.0, 3.0
_MAX_UNSHRINK_GAP = 0.03  # relative; at a larger gap, the shrunk rows' margins still change
_UNSHRINK_GAP_FACTOR = 0.1  # the decrease of the gap that is required between two unshrinks
_MIN_FREE_FRACTION = 0.6  # with fewer free rows, further shrinking saves more than storing


class ActiveSetSchedule:
    """Accumulates the cost of one solve, in CPU cycles, and decides on both operations.

    Parameters
    ----------
    max_stored_cells : int
        The size limit of the active set's Gram matrix.
    """

    def __init__(self, max_stored_cells: int) -> None:
        self._max_stored_cells = max_stored_cells
        self._total_cost = self._cost_at_unshrink = 0.0
        self._max_gap = _MAX_UNSHRINK_GAP

    def add_cost(self, cost: float) -> None:
        self._total_cost += cost

    def should_store(self, operator: KernelOperator, point: DualPoint) -> bool:
        """Return whether to solve the whole active set as one working set.

        SMO then computes no kernel values, and needs fewer steps since it can select any pair.
        """
        cell_count = len(operator) ** 2
        return (
            cell_count <= self._max_stored_cells
            and self._total_cost > _STORE_COST_RATIO * operator.cost * cell_count
            and len(point.find_free()) > _MIN_FREE_FRACTION * len(operator)
        )

    def start_unshrink(
        self, operator: KernelOperator, point: DualPoint, inactive_count: int, relative_gap: float
    ) -> bool:
        """Return whether to unshrink now, and if so record it.

        Rows that were shrunk in error would otherwise be found only at the target gap, and the
        solver would repeat most of the convergence with them.
        """
        if not (inactive_count and relative_gap < self._max_gap):
            return False
        # The gradient of the inactive rows, and half of a Gram matrix that may be stored again.
        cell_count = len(point.find_free()) * inactive_count + len(operator) ** 2 / 2
        elapsed_cost = self._total_cost - self._cost_at_unshrink
        if elapsed_cost <= _UNSHRINK_COST_RATIO * operator.cost * cell_count:
            return False
        self._cost_at_unshrink = self._total_cost
        self._max_gap = _UNSHRINK_GAP_FACTOR * relative_gap
        return True
