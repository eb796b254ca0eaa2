"""Extends the solution on a subsample of a problem's rows to the other rows."""

from typing import NamedTuple

import numpy as np

from kernmill_solver.optimize.duality_gap import compute_duality_gap, compute_kkt_margins
from kernmill_solver.optimize.problem import DualPoint
from kernmill_solver.optimize.svm.decomposition import InitialActiveSet

_SHRINK_ERROR_FACTOR = 2.5
_MIN_BOUNDED_FRACTION = 0.6


class SubsampleWarmStart(NamedTuple):
    """What a solved subsample predicts about the whole problem.

    Attributes
    ----------
    new_positions : ndarray
        The rows that are not in the subsample.
    bias : float
    prediction_error : float
        The RMS error, near the margin, with which the next smaller subsample predicted this one.
    is_mostly_bounded : bool
        Whether most of the subsample's support vectors are at their bounds.
    """

    new_positions: np.ndarray
    bias: float
    prediction_error: float
    is_mostly_bounded: bool

    @staticmethod
    def from_subsample(
        sample: DualPoint,
        bias: float,
        predicted_residuals: np.ndarray | None,
        new_positions: np.ndarray,
    ) -> "SubsampleWarmStart":
        error = np.inf
        if predicted_residuals is not None:
            distances = np.abs(compute_kkt_margins(sample, bias))
            rank = len(distances) // 3
            is_near_margin = distances <= np.partition(distances, rank)[rank]
            errors = (sample.gradient - bias - predicted_residuals)[is_near_margin]
            error = float(np.sqrt(np.mean(errors**2)))
        max_free_count = (1 - _MIN_BOUNDED_FRACTION) * np.count_nonzero(sample.beta)
        return SubsampleWarmStart(
            new_positions, bias, error, bool(len(sample.find_free()) < max_free_count)
        )

    def initialize_point(self, point: DualPoint) -> tuple[InitialActiveSet, np.ndarray]:
        """Guess the new rows' coefficients in `point`, which must hold the subsample's solution.

        Returns the initial active set, and the residuals that the subsample predicts.
        """
        bias, gradient_beta = self.bias, point.beta.copy()
        if self.is_mostly_bounded:
            new_rows = point.select_rows(self.new_positions)
            bias = compute_duality_gap(new_rows)[1]
            point.beta[self.new_positions] = _round_to_bounds(new_rows, bias)
        inactive_mask = (
            compute_kkt_margins(point, bias) > _SHRINK_ERROR_FACTOR * self.prediction_error
        )
        # The optimum grows approximately in proportion to the row count.
        scale = len(point.beta) / (len(point.beta) - len(self.new_positions))
        return InitialActiveSet(inactive_mask, gradient_beta, scale), point.gradient - bias


def _round_to_bounds(point: DualPoint, bias: float) -> np.ndarray:
    """Return coefficients at the bounds that the gradient indicates, adjusted to sum to zero."""
    residuals = point.gradient - bias
    beta = np.where(residuals > point.epsilon, point.upper, 0.0)
    beta = np.where(residuals < -point.epsilon, point.lower, beta)
    surplus = beta.sum()
    # Remove the surplus from the rows that are nearest to the margin.
    order = (beta * surplus > 0).nonzero()[0]
    order = order[np.abs(residuals[order]).argsort()]
    magnitudes = np.abs(beta[order])
    beta[order] = np.sign(surplus) * np.clip(magnitudes.cumsum() - abs(surplus), 0, magnitudes)
    return beta
