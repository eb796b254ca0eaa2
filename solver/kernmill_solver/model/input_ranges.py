"""Detection of input values that lie far outside the range of the training data."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from kernmill_solver.common.messages import quote_value
from kernmill_solver.tables.matrix import to_dense
from kernmill_solver.tables.names import exclude_names
from kernmill_solver.tables.schema import Schema
from kernmill_solver.tables.table import Table

_MIN_ROWS = 20
_MAX_SAMPLE_CELLS = 1 << 20
_MIN_SAMPLE_ROWS = 200
_TAIL_FRACTION = 0.005
_OUTLIER_DISTANCE = 5
"""A value is an outlier if it lies this many times the range without the tails from that range."""
_MARGIN = 2
"""The distance from the training range to each bound, as a multiple of that range."""
_MIN_OUTSIDE_FRACTION = 0.05
"""A heavy tail puts a few rows outside their interval, whereas another unit puts many there."""
_EXTREME_DISTANCE = 20
"""One value suffices if it lies this many times the interval's width outside it."""
_MAX_WARNINGS = 10


class InputRanges:
    """The interval outside which a value of each numeric feature causes a warning.

    An interval is the training range without outliers, extended on each side. It is rounded
    outward to a power of ten near the range's width, so it does not reveal a training value.

    Parameters
    ----------
    columns : ndarray of int of shape (n_features,)
        The index of each feature in `schema`.
    bounds : ndarray of shape (2, n_features)
        The lower and upper bounds.
    schema : Schema
        The model's schema.
    """

    def __init__(self, columns: np.ndarray, bounds: np.ndarray, schema: Schema) -> None:
        self._arrays = {"columns": columns, "bounds": bounds}
        self._names = [schema.names[index] for index in columns.tolist()]
        self._cached_bounds: tuple[Schema | None, np.ndarray, np.ndarray] = (None, bounds, bounds)

    @classmethod
    def from_table(cls, table: Table, feature_names: Sequence[str]) -> Self | None:
        """Measure the numeric `feature_names`. Return None for sparse data or very few rows."""
        names = exclude_names(feature_names, table.levels)
        if table.is_sparse or table.n_rows < _MIN_ROWS or not names:
            return None
        step = 1 + table.n_rows // max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // len(names))
        sample = np.sort(table.take(slice(None, None, step)).get_columns(names), axis=0)
        # NaN sorts last, and a column that is all NaN has NaN bounds.
        counts, indices = np.count_nonzero(sample == sample, axis=0), np.arange(len(names))
        tail_counts = np.minimum(np.ceil(_TAIL_FRACTION * counts).astype(np.intp), counts // 3)
        low, high = sample[tail_counts, indices], sample[counts - 1 - tail_counts, indices]
        distance = np.where(high > low, _OUTLIER_DISTANCE * (high - low), np.inf)
        sample[(sample < low - distance) | (sample > high + distance)] = np.nan
        low, high = np.fmin.reduce(sample), np.fmax.reduce(sample)
        is_varying = high - low > 1e-300
        low, high = low[is_varying], high[is_varying]
        width = high - low
        unit = 10 ** np.floor(np.log10(width))
        bounds = unit * [
            np.floor((low - _MARGIN * width) / unit),
            np.ceil((high + _MARGIN * width) / unit),
        ]
        columns = np.array(table.schema.get_column_indices(names))[is_varying]
        return cls(columns, bounds, table.schema)

    def check_table(self, table: Table, strict: bool = False) -> list[str]:
        """Return a warning for each column of `table` that lies outside its interval.

        With `strict`, one value suffices, so no warning means none for any subset of the rows.
        """
        schema, low, high = self._cached_bounds
        if schema is not table.schema:  # Requests pass the same schema object repeatedly.
            bounds = np.full((2, len(table.names)), np.nan)
            bounds[:, table.schema.get_column_indices(self._names)] = self._arrays["bounds"]
            _, low, high = self._cached_bounds = table.schema, bounds[:1], bounds[1:]
        X = table.matrix
        if not isinstance(X, np.ndarray):
            X = np.vstack([to_dense(X.nanmin(axis=0)), to_dense(X.nanmax(axis=0))])
        if not (np.count_nonzero(low > X) or np.count_nonzero(high < X)):
            return []
        warnings = []
        for index in np.flatnonzero(((low > X) | (high < X)).any(axis=0)):
            name, lower, upper = table.names[index], low[0, index], high[0, index]
            values = table.get_column(name)
            distances = np.maximum(lower - values, values - upper)[~np.isnan(values)]
            is_extreme = distances.max() > _EXTREME_DISTANCE * (upper - lower)
            if strict or is_extreme or np.mean(distances > 0) >= _MIN_OUTSIDE_FRACTION:
                warnings.append(
                    f"Column {quote_value(name)} has values far outside the training range. "
                    "Check their unit."
                )
            if len(warnings) == _MAX_WARNINGS:
                break
        return warnings

    def to_arrays(self) -> dict[str, np.ndarray]:
        return self._arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], schema: Schema) -> Self:
        """Invert `to_arrays`. Raise `LookupError` or `ValueError` if `arrays` are invalid."""
        columns, bounds = arrays["columns"], arrays["bounds"]
        if columns.dtype.kind != "i" or columns.ndim != 1 or bounds.shape != (2, len(columns)):
            raise ValueError("`columns` and `bounds` have inconsistent shapes")
        if bounds.dtype.kind != "f":
            raise ValueError(f"`bounds` must have a floating-point dtype, not {bounds.dtype}")
        ranges = cls(columns, bounds, schema)
        if not schema.optional.isdisjoint(ranges._names):
            raise ValueError("`columns` includes a column that is not a feature")
        return ranges
