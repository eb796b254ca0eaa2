"""The primal objective ½·θᵀRθ + Σᵢ Cᵢ·ℓ(yᵢ, φᵢᵀθ) of a problem that is restricted to centers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kernmill_solver.optimize.nystrom.basis import CenterBasis
from kernmill_solver.optimize.nystrom.sampling import WeightedRows


class PrimalPoint(NamedTuple):
    """Parameters θ, and everything that one pass over the rows derives from them."""

    parameters: np.ndarray
    scores: np.ndarray
    duals: np.ndarray  # each row's cost times its residual
    penalty_gradient: np.ndarray  # Rθ
    gradient: np.ndarray
    value: float


class RestrictedObjective:
    """Evaluates the objective on `data`, with one pass over the rows per point.

    Parameters
    ----------
    basis : CenterBasis
    data : WeightedRows
    cache_bytes : int
        The memory for kernel values that are kept between passes.
    record_rows : callable
        Receives the number of rows of each block that a pass has processed.
    """

    def __init__(
        self,
        basis: CenterBasis,
        data: WeightedRows,
        cache_bytes: int,
        record_rows: Callable[[int], None],
    ) -> None:
        self.basis, self.data, self._record_rows = basis, data, record_rows
        self._features = basis.create_features(data.rows, cache_bytes)

    def evaluate(self, parameters: np.ndarray) -> PrimalPoint:
        zeros, row_zeros = np.zeros(len(parameters)), np.zeros(len(self.data.rows))
        return self.move(PrimalPoint(zeros, row_zeros, row_zeros, zeros, zeros, 0.0), parameters)

    def move(self, start: PrimalPoint, step: np.ndarray) -> PrimalPoint:
        """Return the point at `step` from `start`.

        Only differences are multiplied by kernel values, so rounding errors shrink with the step.
        """
        loss, _, targets, costs = self.data
        scores, duals, losses = (np.empty(len(targets)) for _ in range(3))

        def update_rows(span: slice, score_changes: np.ndarray) -> np.ndarray:
            scores[span] = start.scores[span] + score_changes
            duals[span] = costs[span] * loss.compute_residuals(targets[span], scores[span])
            losses[span] = loss.compute_values(targets[span], scores[span])
            self._record_rows(len(score_changes))
            return start.duals[span] - duals[span]

        penalty = self.basis.penalty[0]
        penalty_change = penalty @ step.astype(penalty.dtype)
        gradient = (
            start.gradient + penalty_change + self._features.multiply_chained(step, update_rows)
        )
        parameters = start.parameters + step
        penalty_gradient = start.penalty_gradient + penalty_change
        value = float(parameters @ penalty_gradient / 2 + costs @ losses)
        return PrimalPoint(parameters, scores, duals, penalty_gradient, gradient, value)
