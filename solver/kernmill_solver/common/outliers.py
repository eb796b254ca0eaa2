"""Tells gross outliers, such as typing errors and sentinels, from the tail of a distribution.

References
----------
B. Hill, "A Simple General Approach to Inference About the Tail of a Distribution", Annals of
Statistics 3, 1975.
"""

import numpy as np

MIN_OUTLIER_RATIO = 20
"""A gross outlier deviates at least this many times as much as every inlier."""
_TAIL_SIZE = 20
_MIN_INLIER_COUNT = 8
# In a Pareto tail, fewer than 3 samples in 1,000 have a gap of this many expected gaps.
_MIN_GAP_RATIO = 7


def find_inlier_limit(
    deviations: np.ndarray, max_outlier_count: int, min_ratio: float = MIN_OUTLIER_RATIO
) -> float:
    """Return the largest deviation of an inlier, or infinity if there is no gross outlier.

    Outliers lie beyond a gap in the sorted deviations. The gap must be too large for the tail
    below it, whose heaviness is measured by Hill's estimator, so heavy tails have no outliers.

    Parameters
    ----------
    deviations : ndarray of shape (n_values,)
        Absolute deviations from the center. Zeros and NaN are ignored.
    max_outlier_count : int
        More values than this beyond a gap are a mode of the distribution.
    min_ratio : float
        The smallest ratio of two consecutive deviations that counts as a gap.
    """
    descending = np.sort(deviations[deviations > 0])[::-1][: max_outlier_count + _TAIL_SIZE + 1]
    logs = np.log(descending)
    gaps = -np.diff(logs)[: max(0, min(max_outlier_count, len(logs) - _MIN_INLIER_COUNT))]
    for index in np.flatnonzero(gaps >= np.log(min_ratio))[::-1]:
        tail = logs[index + 1 : index + _TAIL_SIZE + 2]
        if gaps[index] >= _MIN_GAP_RATIO * np.mean(tail[:-1] - tail[-1]):
            return float(descending[index + 1])
    return np.inf
