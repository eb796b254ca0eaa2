"""The scaler of `scale: robust`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kernmill_solver.common.types import Matrix
from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.preprocessing.base import OnnxGraph, Scaler, check_stored, read_floats
from kernmill_solver.preprocessing.fit_context import FitContext
from kernmill_solver.preprocessing.scaling import remove_rounding_error

WIDTH_PER_SPREAD = 4.0
"""The map is nearly linear within this many median absolute deviations of the median."""

# The knots of asinh(u), on which model files depend. 1 + |u| has eight in each octave, so its
# exponent and the first three bits of its mantissa are the index of a segment.
_KNOTS = np.append(np.outer(2.0 ** np.arange(14), 1 + np.arange(8) / 8), 2.0**14) - 1
_KNOT_VALUES = np.arcsinh(_KNOTS)
_SLOPES = np.append(np.diff(_KNOT_VALUES) / np.diff(_KNOTS), 0)
_SEGMENT_SHIFT = 49
_FIRST_SEGMENT = 1023 * 8
# To measure their deviation, outputs are clipped at this distance from the median's.
_WINSORIZING_BOUND = 2.5
# This keeps the few other values of a nearly constant column within a few units.
_MIN_DIVISOR = 1 / (4 * WIDTH_PER_SPREAD)
# 0 and 1 then lie in one linear segment, and dividing by the output for 1 restores both exactly.
_BINARY_WIDTH = 16.0


@dataclass(eq=False)
class RobustScaler(Scaler):
    """Maps x to asinh((x − center) / width) / divisor: linear near the center, then logarithmic.

    asinh is interpolated linearly, to within 0.003, and is constant beyond ±`limit`. The map is
    thus bounded, and a stump model remains an exact ensemble of stumps in input units.

    Attributes
    ----------
    center : ndarray of shape (n_features,)
        The median, or 0 for a positive column that spans orders of magnitude.
    width : ndarray of shape (n_features,)
        Infinite for a column that was constant in training, which maps it to 0.
    divisor : ndarray of shape (n_features,)
        Gives the output about unit variance, or keeps the values of a 0/1 column.
    limit : ndarray of shape (n_features,)
        Two to four times the range of the training values, or just beyond that of the inliers.
    """

    type_name = "robust_scaler"
    features: list[str]
    center: np.ndarray
    width: np.ndarray
    divisor: np.ndarray
    limit: np.ndarray

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        statistics, is_binary = context.statistics, context.is_binary
        origins, units = statistics.origins_and_units
        center = np.where(is_binary, 0, origins)
        width = np.where(is_binary, _BINARY_WIDTH, WIDTH_PER_SPREAD * units)
        width[units == 0] = np.inf
        # A power of two, since the extent is the value of one row.
        extents = np.exp2(np.frexp(statistics.extents)[1] + 1.0)
        distances = np.minimum(extents, statistics.clip_bounds[1] - statistics.medians)
        limit = np.minimum((distances + statistics.medians - origins) / width, _KNOTS[-1])
        sample = np.where(np.isnan(statistics.sample), statistics.medians, statistics.sample)
        unit_scaler = cls(context.numeric_features, center, width, np.ones(len(center)), limit)
        outputs = unit_scaler.transform(sample, [], overwrite=True)
        outputs -= unit_scaler.transform(statistics.medians[None], [])
        deviations = outputs.clip(-_WINSORIZING_BOUND, _WINSORIZING_BOUND).std(axis=0)
        divisor = np.where(is_binary, _SLOPES[0] / width, np.maximum(deviations, _MIN_DIVISOR))
        divisor[np.isinf(width)] = 1
        return cls(context.numeric_features, center, width, divisor, limit)

    def transform(self, X: Matrix, warnings: list[str], overwrite: bool = False) -> Matrix:
        X = X if overwrite and X.flags.carray else X.copy()
        _scale_in_place(X, self._parameters)
        return X

    @cached_property
    def _parameters(self) -> np.ndarray:
        return np.array([self.center, self.width, self.divisor, self.limit])

    def inverse_transform(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        center, width = self.center[columns], self.width[columns]
        magnitudes = np.interp(np.abs(values) * self.divisor[columns], _KNOT_VALUES, _KNOTS)
        offsets = np.copysign(magnitudes, values) * np.where(np.isinf(width), np.nan, width)
        restored = center + offsets
        return remove_rounding_error(restored, 4 * (np.abs(center) + np.abs(restored)))

    def get_breakpoints(self) -> tuple[np.ndarray, np.ndarray]:
        columns = np.flatnonzero(np.isfinite(self.width))
        maxima = np.interp(self.limit[columns, None], _KNOTS, _KNOT_VALUES)
        values = np.minimum(_KNOT_VALUES[1:], maxima) / self.divisor[columns, None]
        values = np.hstack([-values, values])
        return np.repeat(columns, values.shape[1]), values.ravel()

    def get_tail_divisors(self) -> np.ndarray:
        return np.full(len(self.features), np.inf)

    def to_onnx(self, graph: OnnxGraph, row: str, columns: np.ndarray) -> str:
        shifted = graph.add_node("Sub", row, self.center[columns])
        inputs = graph.add_node("Div", shifted, self.width[columns])
        # The interpolant is concave for positive inputs, and so the minimum of its segments' lines.
        magnitudes = graph.add_node("Min", graph.add_node("Abs", inputs), self.limit[columns])
        magnitudes = graph.add_node("Unsqueeze", magnitudes, [1])
        lines = graph.add_node("Mul", magnitudes, _SLOPES)
        lines = graph.add_node("Add", lines, _KNOT_VALUES - _SLOPES * _KNOTS)
        outputs = graph.add_node("ReduceMin", lines, [1], keepdims=0)
        outputs = graph.add_node("Mul", outputs, graph.add_node("Sign", inputs))
        return graph.add_node("Div", outputs, self.divisor[columns])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            "center": self.center,
            "width": self.width,
            "divisor": self.divisor,
            "limit": self.limit,
        }

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        width, divisor = arrays["width"], read_floats(arrays, "divisor", len(features))
        check_stored(width.dtype == float and width.shape == divisor.shape, "width")
        check_stored((width > 0).all() and (divisor > 0).all(), "width or divisor")
        limit = read_floats(arrays, "limit", len(features))
        check_stored(((limit >= 0) & (limit <= _KNOTS[-1])).all(), "limit")
        return cls(features, read_floats(arrays, "center", len(features)), width, divisor, limit)


@compile_cached
def _scale_in_place(X: np.ndarray, parameters: np.ndarray) -> None:
    """Apply the map to `X`. The rows of `parameters` are the center, width, divisor and limit."""
    for row in range(X.shape[0]):
        for column in range(X.shape[1]):
            offset = (X[row, column] - parameters[0, column]) / parameters[1, column]
            # NaN fails this comparison, so it cannot index out of bounds.
            magnitude = (
                abs(offset) if abs(offset) < parameters[3, column] else parameters[3, column]
            )
            segment = (np.float64(1 + magnitude).view(np.int64) >> _SEGMENT_SHIFT) - _FIRST_SEGMENT
            value = _KNOT_VALUES[segment] + (magnitude - _KNOTS[segment]) * _SLOPES[segment]
            X[row, column] = math.copysign(value, offset) / parameters[2, column] + 0.0
