"""The scalers that the job spec's `scale` selects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse

from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.base import OnnxGraph, Scaler, check_stored, read_floats
from kernmill_solver.preprocessing.fit_context import ADAPTIVE_SCALES, FitContext, match_columns
from kernmill_solver.preprocessing.rounding import round_to_grid
from kernmill_solver.preprocessing.sparsity import find_non_binary_columns

MAX_QUANTILE_KNOTS = 256


class AffineScaler(Scaler):
    """Maps x to (x − shift) / divisor, for the scales `none`, `standard`, `minmax` and `auto`.

    Attributes
    ----------
    shift : ndarray of shape (n_features,)
        Zero for sparse data.
    divisor : ndarray of shape (n_features,)
        Infinite for a column that was constant in training, which maps it to 0.
    """

    type_name = "affine_scaler"
    supports_sparse = True

    def __init__(self, features: list[str], shift: np.ndarray, divisor: np.ndarray) -> None:
        self.features = features
        self.shift = shift
        self.divisor = divisor
        self._has_shift = np.count_nonzero(shift) > 0
        self._has_divisor = np.count_nonzero(divisor != 1) > 0

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        is_dense = isinstance(context.X, np.ndarray)
        shift, divisor = _fit_dense(context) if is_dense else _fit_sparse(context)
        divisor[context.absent_columns] = np.inf
        return cls(context.numeric_features, shift, divisor)

    def transform(self, X: Matrix, warnings: list[str], overwrite: bool = False) -> Matrix:
        if not isinstance(X, np.ndarray):
            if self._has_divisor:
                X = X if overwrite else X.copy()
                X.data /= self.divisor[X.indices]
            return X
        overwrite = overwrite and X.flags.carray
        if self._has_shift:
            X = np.subtract(X, self.shift, out=X if overwrite else None, order="C")
        elif not overwrite and (self._has_divisor or not X.flags.carray):
            X = X.copy()
        if self._has_divisor:
            X /= self.divisor
        return X

    def inverse_transform(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        shift, divisor = self.shift[columns], self.divisor[columns]
        restored = values * np.where(np.isinf(divisor), np.nan, divisor) + shift
        return remove_rounding_error(restored, np.abs(shift) + np.abs(restored))

    def get_breakpoints(self) -> tuple[np.ndarray, np.ndarray]:
        return np.empty(0, np.intp), np.empty(0)

    def get_tail_divisors(self) -> np.ndarray:
        return self.divisor

    def to_onnx(self, graph: OnnxGraph, row: str, columns: np.ndarray) -> str:
        shifted = graph.add_node("Sub", row, self.shift[columns])
        return graph.add_node("Div", shifted, self.divisor[columns])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"shift": self.shift, "divisor": self.divisor}

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        divisor = arrays["divisor"]
        check_stored(divisor.dtype == float and divisor.shape == (len(features),), "divisor")
        check_stored((divisor > 0).all(), "divisor")
        return cls(features, read_floats(arrays, "shift", len(features)), divisor)


@dataclass(eq=False)
class ClippingScaler(Scaler):
    """Clips gross outliers, and then applies an `AffineScaler` that is fitted to clipped values.

    Attributes
    ----------
    bounds : ndarray of shape (2, n_features)
        The lower and upper bounds, which are infinite for a column with no outlier in training.
    """

    type_name = "clipping_scaler"
    supports_sparse = True
    features: list[str]
    bounds: np.ndarray
    affine: AffineScaler

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        bounds = context.statistics.clip_bounds
        affine = AffineScaler.fit(replace(context, X=_clip_columns(context.X, bounds)))
        return cls(context.numeric_features, bounds, affine)

    def transform(self, X: Matrix, warnings: list[str], overwrite: bool = False) -> Matrix:
        return self.affine.transform(_clip_columns(X, self.bounds), warnings, overwrite=True)

    def inverse_transform(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self.affine.inverse_transform(columns, values)

    def get_breakpoints(self) -> tuple[np.ndarray, np.ndarray]:
        columns = np.flatnonzero(np.isfinite(self.bounds[0]))
        values = (self.bounds[:, columns] - self.affine.shift[columns]) / self.affine.divisor[
            columns
        ]
        return np.tile(columns, 2), values.ravel()

    def get_tail_divisors(self) -> np.ndarray:
        return np.where(np.isfinite(self.bounds[0]), np.inf, self.affine.divisor)

    def to_onnx(self, graph: OnnxGraph, row: str, columns: np.ndarray) -> str:
        lower, upper = self.bounds[:, columns]
        clipped = graph.add_node("Min", graph.add_node("Max", row, lower), upper)
        return self.affine.to_onnx(graph, clipped, columns)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"bounds": self.bounds} | self.affine.to_arrays()

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        bounds = arrays["bounds"]
        check_stored(bounds.dtype == float and bounds.shape == (2, len(features)), "bounds")
        is_finite = np.isfinite(bounds)
        check_stored(((bounds[0] < bounds[1]) & (is_finite[0] == is_finite[1])).all(), "bounds")
        return cls(features, bounds, AffineScaler.from_arrays(features, arrays))


@dataclass(eq=False)
class QuantileScaler(Scaler):
    """Maps each value to its rank in [0, 1], interpolating linearly between training quantiles.

    Attributes
    ----------
    knots, ranks : ndarray of shape (n_knots,)
        The distinct quantiles of all columns, concatenated, and their outputs.
    offsets : ndarray of shape (n_features + 1,)
        Column j has `knots[offsets[j]:offsets[j + 1]]`.
    """

    type_name = "quantile_scaler"
    features: list[str]
    knots: np.ndarray
    ranks: np.ndarray
    offsets: np.ndarray

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        n_rows = len(context.X)
        indices = np.linspace(0, n_rows - 1, min(n_rows, MAX_QUANTILE_KNOTS)).round().astype(int)
        sorted_columns = context.X.T.copy()
        sorted_columns.sort(axis=1)
        quantiles = sorted_columns[:, indices]
        is_first, is_last = np.ones((2, *quantiles.shape), bool)
        is_first[:, 1:] = is_last[:, :-1] = quantiles[:, 1:] != quantiles[:, :-1]
        knot_columns, first_ranks = is_first.nonzero()
        offsets = np.searchsorted(knot_columns, np.arange(len(quantiles) + 1))
        # Ties share their mid-rank, and the extremes map to 0 and 1, which keeps binary columns.
        mid_ranks = (first_ranks + is_last.nonzero()[1]) / 2
        min_ranks = mid_ranks[offsets[:-1]][knot_columns]
        max_ranks = mid_ranks[offsets[1:] - 1][knot_columns]
        ranks = (mid_ranks - min_ranks) / np.maximum(max_ranks - min_ranks, 1)
        return cls(context.numeric_features, quantiles[is_first], ranks, offsets)

    def transform(self, X: Matrix, warnings: list[str], overwrite: bool = False) -> Matrix:
        X = X if overwrite and X.flags.carray else X.copy()
        for column, (start, stop) in enumerate(pairwise(self.offsets)):
            X[:, column] = np.interp(X[:, column], self.knots[start:stop], self.ranks[start:stop])
        return X

    def inverse_transform(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        restored = values.copy()
        order = np.argsort(columns, kind="stable")
        distinct_columns, starts = np.unique(columns[order], return_index=True)
        for column, indices in zip(distinct_columns, np.split(order, starts[1:]), strict=False):
            span = slice(self.offsets[column], self.offsets[column + 1])
            restored[indices] = np.interp(values[indices], self.ranks[span], self.knots[span])
        return remove_rounding_error(restored, np.abs(restored))

    def get_breakpoints(self) -> tuple[np.ndarray, np.ndarray]:
        return np.repeat(np.arange(len(self.features)), np.diff(self.offsets)), self.ranks

    def get_tail_divisors(self) -> np.ndarray:
        return np.full(len(self.features), np.inf)

    def to_onnx(self, graph: OnnxGraph, row: str, columns: np.ndarray) -> str:
        # The interpolant is a sum of clipped linear segments, from each knot to the next.
        is_selected = np.isin(self.get_breakpoints()[0], columns)
        knots, ranks = self.knots[is_selected], self.ranks[is_selected]
        row_indices = np.repeat(np.arange(len(columns)), np.diff(self.offsets)[columns])
        has_next = np.append(np.diff(row_indices) == 0, False)
        widths = np.where(has_next, np.diff(knots, append=0), 1)
        heights = np.where(has_next, np.diff(ranks, append=0), 0)
        distances = graph.add_node("Sub", graph.add_node("Gather", row, row_indices), knots)
        fractions = graph.add_node("Div", distances, widths)
        fractions = graph.add_node("Min", graph.add_node("Max", fractions, 0.0), 1.0)
        segments = graph.add_node("Mul", fractions, heights)
        return graph.sum_by_group(segments, row_indices, len(columns))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"knots": self.knots, "ranks": self.ranks, "offsets": self.offsets}

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        offsets = arrays["offsets"]
        check_stored(offsets.dtype.kind == "i" and offsets.shape == (len(features) + 1,), "offsets")
        check_stored(offsets[0] == 0 and (offsets[1:] > offsets[:-1]).all(), "offsets")
        knots = read_floats(arrays, "knots", offsets[-1])
        return cls(features, knots, read_floats(arrays, "ranks", offsets[-1]), offsets)


def remove_rounding_error(values: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    """Round values within 4 ulps of `magnitudes` of a short decimal: 3.0000000000000004 to 3."""
    factors = 10.0 ** np.clip(13 - np.ceil(np.log10(np.maximum(magnitudes, 1e-9))), 0, 22)
    rounded = np.rint(values * factors) / factors + 0.0
    is_close = np.abs(rounded - values) <= 4 * np.finfo(float).eps * magnitudes
    return np.where(is_close, rounded, values)


def _clip_columns(X: Matrix, bounds: np.ndarray) -> Matrix:
    if isinstance(X, np.ndarray):
        return X.clip(*bounds)
    clipped = X.copy()
    clipped.data = X.data.clip(*bounds[:, X.indices])
    return clipped


def _fit_sparse(context: FitContext) -> tuple[np.ndarray, np.ndarray]:
    """Return the shift and divisor for sparse data: `auto` divides by the maximum magnitude."""
    X = sparse.csr_array(context.X)
    n_columns = X.shape[1]
    if context.scale == "none" or not find_non_binary_columns(X).any():
        return np.zeros(n_columns), np.ones(n_columns)
    max_magnitudes = np.zeros(n_columns)
    np.maximum.at(max_magnitudes, X.indices, np.abs(X.data))
    return np.zeros(n_columns), _to_magnitude_divisor(max_magnitudes, context)


def _fit_dense(context: FitContext) -> tuple[np.ndarray, np.ndarray]:
    """Return the shift and divisor for dense data."""
    X, scale = context.X, "auto" if context.scale in ADAPTIVE_SCALES else context.scale
    n_rows, n_columns = X.shape
    if scale == "none" or (scale == "auto" and context.is_binary.all()):
        return np.zeros(n_columns), np.ones(n_columns)
    if scale == "minmax":
        minima, maxima = X.min(axis=0), X.max(axis=0)
        return (minima + maxima) / 2, _to_divisor((maxima - minima) / 2)
    if scale == "auto" and context.non_negative:
        return np.zeros(n_columns), _to_magnitude_divisor(
            np.maximum(-X.min(axis=0), X.max(axis=0)), context
        )
    is_constant = match_columns(X, lambda values: values == values[0])
    centered = X - context.mean
    deviations = np.sqrt(np.einsum("ij,ij->j", centered, centered) / n_rows)
    shift, divisor = context.mean.copy(), _to_divisor(np.where(is_constant, 0, deviations))
    if scale == "auto":
        is_unscaled = context.is_binary & ~is_constant
        shift[is_unscaled], divisor[is_unscaled] = 0, 1
    return shift, divisor


def _to_magnitude_divisor(max_magnitudes: np.ndarray, context: FitContext) -> np.ndarray:
    return _to_divisor(round_to_grid(max_magnitudes) if context.is_private else max_magnitudes)


def _to_divisor(spreads: np.ndarray) -> np.ndarray:
    """Replace a zero spread with infinity, so that a constant column always maps to 0."""
    return np.where(spreads > 0, spreads, np.inf)
