"""Rounds training values to a coarse grid, so that predictions do not reveal them.

The scores of stump, Laplacian and perceptron kernels have a kink at each value of a support vector,
which predictions on a fine grid locate exactly. Grid points are multiples of 1, 2 or 5 times a
power of ten, so they depend on no cell, and small integers are grid points.
"""

import numpy as np

# A normal distribution's spread is 0.67 standard deviations, so a step is 1/83 to 1/208 of one.
_MAX_STEP_PER_SPREAD = 1 / 56
# Beyond this many spreads from the median, steps grow in proportion to the distance.
_UNIFORM_GRID_SPREADS = 4
_MAX_CHUNK_CELLS = 2**16
_MAX_DISCRETE_VALUES = 16
_MIN_DISCRETE_VALUE_COUNT = 5


def round_to_grid(
    values: np.ndarray, medians: np.ndarray | float = 0.0, spreads: np.ndarray | float = 0.0
) -> np.ndarray:
    """Round `values` to about 1/128 of a standard deviation, and more coarsely in the tails.

    Parameters
    ----------
    values : ndarray of shape (n_rows,) or (n_rows, n_columns)
    medians, spreads : float or ndarray of shape (n_columns,)
        Those of `RobustStatistics`. With the defaults, steps are under 1% of each value.
    """
    rounded = np.empty(values.shape)
    steps = _select_steps(np.asarray(spreads))
    chunk_size = max(1, _MAX_CHUNK_CELLS // max(1, steps.size))
    for start in range(0, len(values), chunk_size):
        chunk, out = values[start : start + chunk_size], rounded[start : start + chunk_size]
        out[:] = _round_to_steps(chunk, steps)
        tail_spreads = np.abs(chunk - medians) / _UNIFORM_GRID_SPREADS
        is_tail = tail_spreads > spreads
        out[is_tail] = _round_to_steps(chunk[is_tail], _select_steps(tail_spreads[is_tail]))
    return rounded


def is_discrete(column: np.ndarray) -> bool:
    """Return whether `column` has few distinct values, each of which several rows share."""
    _, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    return len(counts) <= _MAX_DISCRETE_VALUES and bool((counts >= _MIN_DISCRETE_VALUE_COUNT).all())


def round_continuous_columns(X: np.ndarray, medians: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """Return a copy of `X` in which the columns that are not discrete are rounded to their grid."""
    rounded = round_to_grid(X, medians, spreads)
    # The first rows rule out most columns.
    first_rows = np.sort(X[: 4 * _MAX_DISCRETE_VALUES], axis=0)
    is_candidate = (np.diff(first_rows, axis=0) > 0).sum(axis=0) < _MAX_DISCRETE_VALUES
    if is_candidate.any():
        is_candidate &= ((rounded < X) | (rounded > X)).any(axis=0)
    for column in np.flatnonzero(is_candidate):
        if is_discrete(X[:, column]):
            rounded[:, column] = X[:, column]
    return rounded


def _select_steps(spreads: np.ndarray) -> np.ndarray:
    limits = np.maximum(spreads * _MAX_STEP_PER_SPREAD, 1e-150)
    powers = 10.0 ** np.floor(np.log10(limits))
    steps = powers * np.where(limits >= 5 * powers, 5, np.where(limits >= 2 * powers, 2, 1))
    return np.where(spreads > 0, steps, 0)


def _round_to_steps(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Round `values` to multiples of `steps`. A value whose step is 0 is unchanged."""
    # Dividing by the integer 1 / step gives 0.3, where multiplying gives 0.30000000000000004.
    is_fraction = (steps > 0) & (steps < 1)
    denominators = np.rint(1 / np.where(is_fraction, steps, 1))
    numerators = np.maximum(steps, 1)
    rounded = np.rint(values * (denominators / numerators)) * numerators / denominators
    return np.where(steps > 0, rounded + 0.0, values)
