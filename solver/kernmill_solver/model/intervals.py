"""Conformal prediction intervals for regression, whose width depends on the predicted value.

This is locally weighted conformal prediction [1]: each held-out absolute residual is divided by the
typical residual at its predicted value, and a quantile of these ratios scales every interval.

References
----------
[1] J. Lei, M. G'Sell, A. Rinaldo, R. Tibshirani and L. Wasserman, "Distribution-free predictive
    inference for regression", JASA 113, 2018.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.model.arrays import ArrayReader, check_array

_MAX_RATIOS = 1_999
_MAX_KNOTS = 11
# A knot's scale is the mean of the residuals between these quantiles, among the nearest rows.
_SCALE_QUANTILES = (0.6, 0.96)
_WINDOW_FRACTION = 0.25
_MIN_WINDOW_ROWS = 60
_MIN_RELATIVE_SCALE = 0.01


@dataclass(frozen=True)
class ConformalIntervals:
    """Maps a prediction p to p ± ratio·scale(p), on the scale that the model was fitted on.

    Attributes
    ----------
    knots, scales : ndarray of shape (n_knots,)
        The piecewise linear function scale(p), which is constant beyond its knots.
    ratios : ndarray of shape (n_ratios,)
        In increasing order. The k-th covers at least k / (n_ratios + 1) of new rows, on average.
    lower_bound : float
        0 if no training target is negative, and otherwise −inf.
    log_offset : float or None
        Set if the model fits log(target + log_offset).
    """

    knots: np.ndarray
    scales: np.ndarray
    ratios: np.ndarray
    lower_bound: float
    log_offset: float | None

    @classmethod
    def from_predictions(
        cls,
        y_true: np.ndarray,
        y_pred: np.ndarray,
        lower_bound: float,
        log_offset: float | None,
        inflation: float = 1.0,
    ) -> Self:
        """Fit to held-out predictions in the target's units. `inflation` multiplies each width."""
        order = np.argsort(y_pred, kind="stable")
        predicted = _transform(y_pred[order], log_offset)
        residuals = np.abs(_transform(y_true[order], log_offset) - predicted)
        knots, scales = _fit_scale_function(predicted, residuals)
        ratios = np.sort(residuals / np.interp(predicted, knots, scales))
        n_ratios = min(len(ratios), _MAX_RATIOS)
        ranks = -(-np.arange(1, n_ratios + 1) * (len(ratios) + 1) // (n_ratios + 1))
        return cls(knots, scales, inflation * ratios[ranks - 1], lower_bound, log_offset)

    @property
    def max_coverage(self) -> float:
        """The largest coverage that the held-out rows support, rounded down to four digits."""
        return 10_000 * len(self.ratios) // (len(self.ratios) + 1) / 10_000

    def check_coverage(self, coverage: float) -> None:
        """Raise `InputError` unless 0 < `coverage` ≤ `max_coverage`."""
        if not 0 < coverage <= self.max_coverage:
            raise InputError(
                f"coverage: it must be above 0 and at most {self.max_coverage:g}, which is the "
                "most that this model's held-out rows support.",
                "invalid_request",
                "coverage",
            )

    def compute_half_widths(self, coverage: float) -> np.ndarray:
        """Return the half-width at each knot."""
        self.check_coverage(coverage)
        rank = max(1, math.ceil(round(coverage * (len(self.ratios) + 1), 9)))
        return self.ratios[rank - 1] * self.scales

    def compute_bounds(self, predictions: np.ndarray, coverage: float) -> np.ndarray:
        """Return [lower, upper] for each of `predictions`, as an array of shape (n_rows, 2)."""
        centers = _transform(predictions, self.log_offset)
        half_widths = np.interp(centers, self.knots, self.compute_half_widths(coverage))
        bounds = centers[:, None] + half_widths[:, None] * [-1, 1]
        if self.log_offset is not None:
            with np.errstate(over="ignore"):
                bounds = np.nan_to_num(np.exp(bounds) - self.log_offset)
        bounds[:, 0] = np.minimum(np.maximum(bounds[:, 0], self.lower_bound), predictions)
        bounds[:, 1] = np.maximum(bounds[:, 1], predictions)
        return bounds

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"knots": self.knots, "scales": self.scales, "ratios": self.ratios}
        return arrays | {"is_non_negative": np.array([self.lower_bound == 0])}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], log_offset: float | None) -> Self:
        """Validate and read the result of `to_arrays`."""
        reader = ArrayReader(arrays)
        knots, ratios = reader.read_floats("knots"), reader.read_floats("ratios")
        scales = reader.read_floats("scales", len(knots))
        check_array(len(knots) and (np.diff(knots) > 0).all(), "knots")
        check_array((scales > 0).all(), "scales")
        check_array(len(ratios) and (np.diff(ratios, prepend=0) >= 0).all(), "ratios")
        lower_bound = 0.0 if arrays["is_non_negative"].item() else -np.inf
        return cls(knots, scales, ratios, lower_bound, log_offset)


def _transform(values: np.ndarray, log_offset: float | None) -> np.ndarray:
    if log_offset is None:
        return values
    return np.log(np.maximum(values + log_offset, np.finfo(float).tiny))


def _fit_scale_function(
    predicted: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the median of the sorted `predicted`, and the residual scale, in sliding windows.

    The mean of a band of upper quantiles tracks the widths that are asked for, whatever the shape
    of the distribution, and varies less between samples than one quantile does.
    """
    n_rows = len(predicted)
    size = min(n_rows, max(_MIN_WINDOW_ROWS, int(_WINDOW_FRACTION * n_rows)))
    windows = np.linspace(0, n_rows - size, _MAX_KNOTS).astype(np.intp)[:, None] + np.arange(size)
    knots, indices = np.unique(np.median(predicted[windows], axis=1), return_index=True)
    low, high = (int(quantile * size) for quantile in _SCALE_QUANTILES)
    scales = np.sort(residuals[windows[indices]], axis=1)[:, low : high + 1].mean(axis=1)
    return knots, np.maximum(scales, _MIN_RELATIVE_SCALE * residuals.mean() or 1.0)
