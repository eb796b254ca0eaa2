"""A stump or histogram-intersection model as the equivalent ensemble of decision stumps.

A column's shape function is linear between two adjacent knots, where it equals the mean vote of
the stumps sign(x − t) with thresholds t between them.

References
----------
H.-T. Lin and L. Li, "Support Vector Machinery for Infinite Ensemble Learning", JMLR 9, 2008.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kernmill_solver.explain.columns import ColumnDecoder
from kernmill_solver.explain.margin import Margin

# Coefficients that cancel leave intervals of about this relative weight.
_RELATIVE_ROUNDING_ERROR = 1e-13


@dataclass(frozen=True)
class StumpEnsemble:
    """score = bias + Σ signed_weight·vote, summed over intervals of thresholds.

    Attributes
    ----------
    decoder : ColumnDecoder
    bias : float
    columns : ndarray of shape (n_intervals,)
        The matrix column of each interval.
    low, high : ndarray of shape (n_intervals,)
        In input units. A vote rises from −1 at `low` to 1 at `high`. It is min(x − high, 0) if
        `low` is NaN, and max(x − low, 0) if `high` is NaN.
    signed_weights : ndarray of shape (n_intervals,)
    """

    decoder: ColumnDecoder
    bias: float
    columns: np.ndarray
    low: np.ndarray
    high: np.ndarray
    signed_weights: np.ndarray

    @classmethod
    def from_margin(cls, margin: Margin, decoder: ColumnDecoder) -> Self:
        """Convert a `margin` whose kernel terms are all piecewise linear."""
        functions = margin.shape_functions
        columns, x = _find_breakpoints(margin, decoder)
        y = functions.evaluate_at(columns, x)
        is_numeric = columns < decoder.n_numeric
        x[is_numeric] = decoder.encoder.inverse_scale(columns[is_numeric], x[is_numeric])
        last = np.flatnonzero(np.diff(columns, append=-1))
        first = np.concatenate([[0], last[:-1] + 1])
        bias = margin.shape_function_intercept + float((y[first] + y[last]).sum()) / 2

        half_steps = np.diff(y) / 2
        is_interval = (np.diff(columns) == 0) & (np.diff(x) > 0)
        min_weight = _RELATIVE_ROUNDING_ERROR * np.abs(half_steps[is_interval]).max(initial=0)
        starts = np.flatnonzero(is_interval & (np.abs(half_steps) > min_weight))
        intervals = (columns[starts], x[starts], x[starts + 1], half_steps[starts])

        numeric, unbounded = np.arange(decoder.n_numeric), np.full(decoder.n_numeric, np.nan)
        divisors = decoder.encoder.scaler.get_tail_divisors()
        upper_slopes = functions.slopes[numeric]
        lower_slopes = upper_slopes + (
            0 if margin.machine.balanced else functions.get_slope_changes(numeric)
        )
        lower_tails = (numeric, unbounded, x[first[numeric]], lower_slopes / divisors)
        upper_tails = (numeric, x[last[numeric]], unbounded, upper_slopes / divisors)

        fields = zip(intervals, lower_tails, upper_tails, strict=True)
        columns, low, high, weights = map(np.concatenate, fields)
        sort_keys = (np.nan_to_num(low, nan=-np.inf), columns, decoder.feature_indices[columns])
        order = np.lexsort(sort_keys)
        order = order[weights[order] != 0]
        return cls(decoder, bias, columns[order], low[order], high[order], weights[order])

    def __len__(self) -> int:
        return len(self.signed_weights)

    def to_table(self, span: slice) -> dict[str, list[Any]]:
        """Return the intervals in `span` as columns of equal length."""
        decoder, columns = self.decoder, self.columns[span]
        generated = decoder.generated_columns
        # Index 0 stands for every numeric column.
        kind_indices = np.maximum(columns - decoder.n_numeric + 1, 0)
        kinds = np.array(["value", *(output.kind for output in generated)], object)
        levels = np.array([None, *(output.level for output in generated)], object)
        missing_values = np.concatenate(
            [decoder.encoder.imputer.fill_values, [output.missing_value for output in generated]]
        )
        arrays = {
            "column": np.array(decoder.names, object)[decoder.feature_indices[columns]],
            "feature": kinds[kind_indices],
            "level": levels[kind_indices],
            "low": np.where(np.isnan(self.low[span]), np.array(None), self.low[span]),
            "high": np.where(np.isnan(self.high[span]), np.array(None), self.high[span]),
            "direction": np.sign(self.signed_weights[span]).astype(int),
            "weight": np.abs(self.signed_weights[span]),
            "missing": missing_values[columns],
        }
        return {name: values.tolist() for name, values in arrays.items()}

    def iter_tables_with_bias(self, batch_size: int) -> Iterator[dict[str, list[Any]]]:
        """Yield a one-row table whose `feature` is `bias`, then all intervals in batches."""
        direction = 1 if self.bias >= 0 else -1
        bias_row = {"feature": "bias", "direction": direction, "weight": abs(self.bias)}
        yield {name: [bias_row.get(name)] for name in self.to_table(slice(0))}
        for start in range(0, len(self), batch_size):
            yield self.to_table(slice(start, start + batch_size))

    def to_records(self, span: slice) -> list[dict[str, Any]]:
        """Return the intervals in `span` as one dict each."""
        table = self.to_table(span)
        return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def _find_breakpoints(margin: Margin, decoder: ColumnDecoder) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted (column, encoded value) pairs. The score is linear between them."""
    functions = margin.shape_functions
    n_columns, n_numeric = len(functions.origin), decoder.n_numeric
    knot_counts = np.diff(functions.starts)
    knot_columns = np.repeat(np.arange(n_columns), knot_counts)
    knots = functions.knots + functions.origin[knot_columns]
    generated = n_numeric + np.arange(len(decoder.generated_columns))
    # An indicator is only evaluated at 0 and 1, so its knots are irrelevant.
    is_continuous = np.arange(n_columns) < n_numeric
    is_continuous[generated] = [not output.is_indicator for output in decoder.generated_columns]
    scaler_columns, scaler_values = decoder.encoder.scaler.get_breakpoints()
    # Complex numbers sort by their real part first, which gives (column, value) order.
    keys = [
        (knot_columns + 1j * knots)[is_continuous[knot_columns]],
        np.flatnonzero(knot_counts[:n_numeric] == 0),  # Every column needs at least one point.
        np.arange(n_numeric, n_columns),
        generated + 1j,
        scaler_columns + 1j * scaler_values,
    ]
    breakpoints = np.unique(np.concatenate(keys))
    return breakpoints.real.astype(np.intp), breakpoints.imag.copy()
