"""Preconditioned L-BFGS, which takes one pass over the rows per iteration.

On the squared loss the line search is exact, so the iterates are those of conjugate gradients.
"""

from collections import deque

import numpy as np

from kernmill_solver.optimize.cholesky import CholeskyFactor
from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.nystrom.objective import PrimalPoint, RestrictedObjective

_HISTORY_SIZE = 30
_MAX_TRIALS = 12


class PreconditionedLBFGS:
    """Minimizes `objective`, with `preconditioner` as the initial estimate of its Hessian."""

    def __init__(self, objective: RestrictedObjective, preconditioner: CholeskyFactor) -> None:
        self._objective, self._preconditioner = objective, preconditioner
        # Each step, the change of the gradient along it, and their dot product.
        self._history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_HISTORY_SIZE)

    def compute_direction(self, gradient: np.ndarray) -> np.ndarray:
        """Return the quasi-Newton step, by the two-loop recursion."""
        direction, coefficients = -gradient, []
        for step, change, curvature in reversed(self._history):
            coefficients.append(step @ direction / curvature)
            direction -= coefficients[-1] * change
        direction = self._preconditioner.solve(direction)
        for step, change, curvature in self._history:
            direction += (coefficients.pop() - change @ direction / curvature) * step
        return direction

    def search_line(self, start: PrimalPoint, step: np.ndarray) -> PrimalPoint | None:
        """Return a better point in the direction `step`, or None if rounding errors hide it."""
        for _ in range(_MAX_TRIALS):
            end = self._objective.move(start, step)
            change = end.gradient - start.gradient
            slope, curvature = float(step @ start.gradient), float(step @ change)
            if not (slope < 0 < curvature):
                return None
            fraction = -slope / curvature  # where the interpolated slope is 0
            if self._objective.data.loss is SmoothLoss.SQUARED:
                arrays = (a + fraction * (b - a) for a, b in zip(start[:-1], end[:-1], strict=True))
                end = PrimalPoint._make((*arrays, max(start.value + fraction * slope / 2, 0.0)))
            elif fraction < 1 and end.value > start.value + 0.05 * slope:
                step = step * max(-slope / (2 * (end.value - start.value - slope)), 0.1)
                continue
            self._history.append((step, change, curvature))
            return end
        return None
