"""Column statistics that a few extreme cells cannot move."""

from functools import cached_property

import numpy as np
from scipy import sparse

from kernmill_solver.common.outliers import MIN_OUTLIER_RATIO, find_inlier_limit
from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.rounding import round_to_grid

_MAX_SAMPLE_ROWS = 2**15
_SPREAD_STEPS_PER_OCTAVE = 8
_MAX_OUTLIER_FRACTION = 0.05
_MIN_SENTINEL_COUNT = 5
_DECILES = np.array([0.1, 0.5, 0.9])
# A log-normal distribution exceeds this if its logarithm has a standard deviation over 1.25.
_MIN_DECILE_ASYMMETRY = 5
# This keeps the upper tail within the range of the robust scaler.
_MAX_DECILE_RATIO = 200


class RobustStatistics:
    """The median and the spread of each column, from a bounded sample of rows.

    Both are rounded, because a median is the value of one row and a model must not reveal it.
    Neither counts a frequent sentinel, such as the end date 9999-12-31.

    Parameters
    ----------
    X : ndarray or csr_array of shape (n_rows, n_columns)
        NaN is ignored. A sparse matrix has only `clip_bounds`.
    """

    def __init__(self, X: Matrix) -> None:
        self._X = X

    @cached_property
    def sample(self) -> np.ndarray:
        """All rows, or a random subset if there are many."""
        if len(self._X) <= _MAX_SAMPLE_ROWS:
            return self._X
        rows = np.random.default_rng(0).choice(len(self._X), _MAX_SAMPLE_ROWS, replace=False)
        return self._X[np.sort(rows)]

    @cached_property
    def spreads(self) -> np.ndarray:
        """The median non-zero absolute deviation from the median: 0 for a constant column."""
        return self._medians_and_spreads[1]

    @cached_property
    def medians(self) -> np.ndarray:
        """The median, rounded to the column's grid."""
        medians, spreads = self._medians_and_spreads
        return round_to_grid(medians[None], medians, spreads)[0]

    @cached_property
    def origins_and_units(self) -> tuple[np.ndarray, np.ndarray]:
        """The point near which a column varies additively, and the size of that variation.

        These are `medians` and `spreads`, except for a positive column that spans orders of
        magnitude. It varies by factors on both sides of its median, and so has the origin 0.
        """
        low, median, high = self._sample_statistics[0]
        is_skewed = high - median > _MIN_DECILE_ASYMMETRY * (median - low)
        is_multiplicative = is_skewed & (low > 0) & (median > 2 * low)
        units = _round_geometrically(np.maximum(low, high / _MAX_DECILE_RATIO) / 4)
        return (
            np.where(is_multiplicative, 0, self.medians),
            np.where(is_multiplicative, units, self.spreads),
        )

    @cached_property
    def extents(self) -> np.ndarray:
        """The largest distance of any row from `medians`: 0 if every value is missing."""
        X, medians = self._X, self.medians
        return np.nan_to_num(np.fmax(np.fmax.reduce(X) - medians, medians - np.fmin.reduce(X)))

    @cached_property
    def clip_bounds(self) -> np.ndarray:
        """Bounds of shape (2, n_columns) that exclude gross outliers: infinite if it has none."""
        X = self._X
        centers, distances = np.zeros(X.shape[1]), np.full(X.shape[1], np.inf)
        if isinstance(X, np.ndarray):
            centers = self.medians
            for column in np.flatnonzero(self.extents > (MIN_OUTLIER_RATIO - 1) * self.spreads):
                deviations = np.abs(X[:, column] - self._medians_and_spreads[0][column])
                distances[column] = _find_clip_distance(deviations)
        elif len(candidates := _find_sparse_candidates(X)):
            columns = X[:, candidates].tocsc()
            values = np.split(np.abs(columns.data), columns.indptr[1:-1])
            distances[candidates] = list(map(_find_clip_distance, values))
        return np.array([centers - distances, centers + distances])

    @cached_property
    def _sample_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        return _compute_deciles_and_spreads(self.sample)

    @cached_property
    def _medians_and_spreads(self) -> tuple[np.ndarray, np.ndarray]:
        deciles, spreads = map(np.copy, self._sample_statistics)
        if len(self.sample) < len(self._X):
            # A column that is constant in the sample may vary in a few other rows.
            for column in np.flatnonzero(spreads == 0):
                span = slice(column, column + 1)
                deciles[:, span], spreads[span] = _compute_deciles_and_spreads(self._X[:, span])
        return deciles[1], _round_geometrically(spreads)


def _find_sparse_candidates(X: sparse.csr_array) -> np.ndarray:
    """Return the columns whose largest magnitude is far above the mean of their other values."""
    magnitudes, n_columns = np.abs(np.nan_to_num(X.data)), X.shape[1]
    maxima = np.zeros(n_columns)
    np.maximum.at(maxima, X.indices, magnitudes)
    other_totals = np.bincount(X.indices, magnitudes, n_columns) - maxima
    other_counts = np.bincount(X.indices, minlength=n_columns) - 1
    max_mean_ratio = _MAX_OUTLIER_FRACTION + 1 / MIN_OUTLIER_RATIO
    return np.flatnonzero(
        (other_counts > 0) & (other_totals < max_mean_ratio * maxima * other_counts)
    )


def _find_clip_distance(deviations: np.ndarray) -> float:
    """Return a round distance a little beyond every inlier, or infinity if all are inliers."""
    limit = find_inlier_limit(deviations, max(1, int(_MAX_OUTLIER_FRACTION * len(deviations))))
    return float(np.exp2(np.floor(4 * np.log2(limit)) / 4 + 0.5))


def _round_geometrically(values: np.ndarray) -> np.ndarray:
    octaves = np.log2(values, out=np.full(len(values), -np.inf), where=values > 0)
    return np.exp2(np.rint(octaves * _SPREAD_STEPS_PER_OCTAVE) / _SPREAD_STEPS_PER_OCTAVE)


def compute_lower_quantiles(columns: np.ndarray, fractions: float | np.ndarray = 0.5) -> np.ndarray:
    """Return lower quantiles of each row's non-NaN values, or 0. `columns` is sorted in place."""
    columns.sort(axis=1)
    last_indices = np.count_nonzero(~np.isnan(columns), axis=1) - 1
    indices = np.multiply.outer(fractions, last_indices).astype(np.intp)
    return np.nan_to_num(columns[np.arange(len(columns)), indices])


def _compute_deciles_and_spreads(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's `_DECILES` and its spread, without its sentinels."""
    columns = X.T.copy()
    for find_extreme in (np.fmin, np.fmax):
        _mask_sentinels(columns, find_extreme.reduce(columns, axis=1))
    deciles = compute_lower_quantiles(columns, _DECILES)
    deviations = np.abs(columns - deciles[1, :, None])
    deviations[deviations == 0] = np.nan
    return deciles, compute_lower_quantiles(deviations)


def _mask_sentinels(columns: np.ndarray, extremes: np.ndarray) -> None:
    """Replace each row's value in `extremes` with NaN, if it is frequent and far from the others.

    Such a value would otherwise set the rounding grid, and merge the others into one grid point.
    """
    counts = np.count_nonzero(columns == extremes[:, None], axis=1)
    other_counts = np.count_nonzero(~np.isnan(columns), axis=1) - counts
    min_count = np.maximum(_MAX_OUTLIER_FRACTION * (counts + other_counts), _MIN_SENTINEL_COUNT)
    candidates = np.flatnonzero(np.minimum(counts, other_counts) >= min_count)
    others, extremes = columns[candidates], extremes[candidates]
    others[others == extremes[:, None]] = np.nan
    low, median, high = compute_lower_quantiles(others, _DECILES)
    is_sentinel = (high > low) & (np.abs(extremes - median) > MIN_OUTLIER_RATIO * (high - low))
    columns[candidates[is_sentinel]] = others[is_sentinel]
