"""The duality gap at fixed kernel weights, and the bias that minimizes it.

A coefficient's range consists of the segments [lower, 0] and [0, upper]. On each, the objective's
slope is the gradient plus or minus epsilon. At the optimum (the KKT conditions), a coefficient is
at the top of every segment whose slope exceeds the bias, and at the bottom of the others. The gap
is the sum, over segments, of the distance from that end times |slope − bias|.
"""

import numpy as np

from kernmill_solver.jit.decorators import compile_cached, compile_helper, compile_inline
from kernmill_solver.jit.simd import (
    broadcast_like,
    count_lanes,
    load,
    select_greater,
    store,
    sum_lanes,
)
from kernmill_solver.optimize.problem import DualPoint


@compile_inline
def get_up_segment(point: DualPoint, i: int) -> tuple[float, float]:
    """Return the slope minus the gradient as βᵢ increases (−∞ at its bound), and its limit."""
    if point.beta[i] < 0:
        return point.epsilon, 0.0
    return (-point.epsilon if point.beta[i] < point.upper[i] else -np.inf), point.upper[i]


@compile_inline
def get_down_segment(point: DualPoint, i: int) -> tuple[float, float]:
    """Return the slope minus the gradient as βᵢ decreases (+∞ at its bound), and its limit."""
    if point.beta[i] > 0:
        return -point.epsilon, 0.0
    return (point.epsilon if point.beta[i] > point.lower[i] else np.inf), point.lower[i]


@compile_cached
def compute_slopes(point: DualPoint) -> tuple[np.ndarray, np.ndarray]:
    """Return each coefficient's upward and downward slope. At the optimum, up ≤ bias ≤ down."""
    up, down = np.empty(len(point.beta)), np.empty(len(point.beta))
    for i in range(len(up)):
        up[i] = point.gradient[i] + get_up_segment(point, i)[0]
        down[i] = point.gradient[i] + get_down_segment(point, i)[0]
    return up, down


def compute_kkt_margins(point: DualPoint, bias: float) -> np.ndarray:
    """Return the amount by which each row satisfies the KKT conditions; negative if it does not."""
    up, down = compute_slopes(point)
    return np.minimum(bias - up, down - bias)


@compile_helper
def _find_weighted_quantile(
    slopes: np.ndarray, lengths: np.ndarray, count: int, mass: float
) -> float:
    """Find by quickselect the slope above which the first `count` lengths sum to `mass`.

    If that is an interval, return its midpoint. The arrays need one vector of spare capacity.
    """
    tolerance, seed = 1e-11 * mass, 1
    above, below, pivot = np.inf, -np.inf, slopes[0]
    while count > 0:
        seed = (seed * 48271) % 2147483647
        pivot = slopes[seed % count]
        store(lengths, count, broadcast_like(lengths, 0))
        greater_sums = at_least_sums = broadcast_like(lengths, 0)
        for i in range(0, count, count_lanes(lengths)):
            slope, length = load(slopes, i), load(lengths, i)
            greater_sums = greater_sums + select_greater(slope, pivot, length, 0)
            at_least_sums = at_least_sums + select_greater(pivot, slope, 0, length)
        greater, at_least = sum_lanes(greater_sums), sum_lanes(at_least_sums)
        if greater > mass + tolerance:
            side, below = 1.0, pivot
        elif at_least < mass - tolerance:
            side, above, mass = -1.0, pivot, mass - at_least
        else:
            for i in range(count):
                above = min(above, slopes[i] if slopes[i] > pivot else np.inf)
                below = max(below, slopes[i] if slopes[i] < pivot else -np.inf)
            high = above if greater >= mass - tolerance and above < np.inf else pivot
            low = below if at_least <= mass + tolerance and below > -np.inf else pivot
            return (high + low) / 2
        remaining = np.uint64(0)
        for i in range(count):
            value = slopes[i]
            slopes[remaining], lengths[remaining] = value, lengths[i]
            remaining += np.uint64(side * (value - pivot) > 0)
        count = np.int64(remaining)  # type: ignore[assignment]
    return pivot


@compile_cached
def compute_duality_gap(point: DualPoint) -> tuple[float, float, float]:
    """Return the absolute gap, the bias, and the maximal violation: max(up) − min(down).

    All three are NaN if the gradient is not finite.
    """
    beta, gradient, lower, upper, epsilon = point
    max_up, min_down, nan_check = -np.inf, np.inf, 0.0
    for i in range(len(beta)):
        max_up = max(max_up, gradient[i] + get_up_segment(point, i)[0])
        min_down = min(min_down, gradient[i] + get_down_segment(point, i)[0])
        nan_check += gradient[i] * 0
    if nan_check != 0:
        return np.nan, np.nan, np.nan
    if max_up <= min_down:
        bias = (max_up + min_down) / 2
        if min_down == np.inf or max_up == -np.inf:
            bias = max_up if min_down == np.inf else min_down
        return 0.0, bias if abs(bias) < np.inf else 0.0, 0.0
    # The bias is between min_down and max_up, so only segments with such slopes determine it.
    capacity = 2 * len(beta) + count_lanes(beta)
    slopes, lengths = np.empty(capacity), np.empty(capacity)
    count, mass = 0, 0.0
    for i in range(len(beta)):
        slope = gradient[i] - epsilon
        is_candidate = (upper[i] > 0) & (min_down <= slope) & (slope <= max_up)
        slopes[count], lengths[count] = slope, upper[i]
        mass += max(beta[i], 0.0) * is_candidate
        count += is_candidate
        slope = gradient[i] + epsilon
        is_candidate = (lower[i] < 0) & (min_down <= slope) & (slope <= max_up)
        slopes[count], lengths[count] = slope, -lower[i]
        mass += (min(beta[i], 0.0) - lower[i]) * is_candidate
        count += is_candidate
    bias, gap = _find_weighted_quantile(slopes, lengths, count, mass), 0.0
    for i in range(len(beta)):
        excess, positive = gradient[i] - epsilon - bias, max(beta[i], 0.0)
        gap += max(excess * (upper[i] - positive), -excess * positive)
        excess, negative = gradient[i] + epsilon - bias, min(beta[i], 0.0)
        gap += max(excess * -negative, excess * (lower[i] - negative))
    return gap, bias, max_up - min_down
