"""The compiled steps of SMO-MKL.

The method stores Kₖβ and sₖ for every kernel, and updates one pair (i, j) of coefficients at a
time. For a step t, sₖ(t) = sₖ + 2aₖt + cₖt², where aₖ = (Kₖβ)ᵢ − (Kₖβ)ⱼ and
cₖ = Kₖ[i,i] + Kₖ[j,j] − 2Kₖ[i,j].
"""

from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.jit.decorators import compile_cached, compile_helper, compile_inline
from kernmill_solver.jit.simd import broadcast_like, count_lanes, exp2, load, log2, store
from kernmill_solver.optimize.duality_gap import get_down_segment, get_up_segment
from kernmill_solver.optimize.problem import DualPoint
from kernmill_solver.optimize.svm.cpu.smo import update_pair

PAUSED, OPTIMAL = -1, -2


class SMOMKLState(NamedTuple):
    """The arrays that persist between calls of `run_smo_mkl_steps`. `width` is n_rows, padded."""

    products: np.ndarray  # (n_kernels, width): Kₖβ
    diagonals: np.ndarray  # (n_kernels, width), or narrower if all diagonals are constant
    row_cache: np.ndarray  # (n_slots, n_kernels, width)
    cache_slots: np.ndarray  # (n_rows,): each row's slot, or −1
    pair: np.ndarray  # (2,): the selected i and j, or −1
    remaining_steps: np.ndarray  # (1,): until the next pause
    predicted_step: np.ndarray  # (1,): for the selected pair
    forms: np.ndarray
    weights: np.ndarray
    scratch: np.ndarray  # (2, n_kernels padded)
    targets: np.ndarray
    q: float
    rho: float  # 0 for the constraint ‖d‖ₚ = 1


@compile_helper
def _compute_derivatives(state: SMOMKLState, a: Any, c: Any, t: float) -> tuple[float, float]:
    """Return the first two derivatives of R at step t, and set the weights for that step."""
    forms, weights, q, max_form = state.forms, state.weights, state.q, 0.0
    for k in range(len(forms)):
        weights[k] = max(forms[k] + t * (2 * a[k] + t * c[k]), 0.0)
        max_form = max(max_form, weights[k])
    ratios, powers = state.scratch[0], state.scratch[1]
    for k in range(len(forms)):
        ratios[k] = weights[k] / max_form if max_form > 0 else 1.0
    for k in range(0, len(forms), count_lanes(ratios)):
        ratio = load(ratios, k)
        store(powers, k, ratio if q == 2 else exp2(log2(ratio) * (q - 1)))
    power_sum = slope_sum = curvature_sum = squared_slope_sum = 0.0
    for k in range(len(forms)):
        weights[k] = powers[k] if powers[k] > 1e-12 else 0.0  # subnormal products are slow
        slope = a[k] + t * c[k]
        power_sum += weights[k] * ratios[k]
        slope_sum += weights[k] * slope
        curvature_sum += weights[k] * c[k]
        squared_slope_sum += weights[k] * slope * slope / ratios[k] if ratios[k] > 1e-30 else 0.0
    scale = power_sum ** (1 / q - 1)
    if state.rho > 0:
        scale *= max_form * power_sum ** (1 / q) / (2 * state.rho)
    for k in range(len(forms)):
        weights[k] *= scale
    norm_power = 2 if state.rho > 0 else 1
    coupling = (q - 1) * squared_slope_sum + (norm_power - q) * slope_sum * slope_sum / power_sum
    return scale * slope_sum, scale * (
        curvature_sum + (2 * coupling / max_form if max_form > 0 else 0.0)
    )


@compile_helper
def _solve_cubic(state: SMOMKLState, a: Any, c: Any, slope: float) -> float:
    """Return the step for p = 2 with `rho`: the real root of an increasing cubic, by Cardano."""
    constant, linear, quadratic, cubic = -2 * state.rho * slope, 0.0, 0.0, 0.0
    for k in range(len(a)):
        constant += state.forms[k] * a[k]
        linear += state.forms[k] * c[k] + 2 * a[k] * a[k]
        quadratic += 3 * a[k] * c[k]
        cubic += c[k] * c[k]
    shift = quadratic / (3 * cubic)
    p = (linear / cubic - 3 * shift * shift) / 3
    q = (constant / cubic + shift * (2 * shift * shift - linear / cubic)) / 2
    u = (abs(q) + np.sqrt(max(q * q + p * p * p, 0.0))) ** (1 / 3)
    return -2 * q / (u * u + p + (p / u) ** 2) - shift


@compile_helper
def _find_step(state: SMOMKLState, a: Any, c: Any, slope: float, max_step: float) -> float:
    """Return the t in (0, max_step] where R'(t) = slope, by bracketed Newton-Raphson.

    The weights are left at that step. A closed form is accepted at once unless it is inaccurate.
    """
    low, high, t = 0.0, np.inf, state.predicted_step[0]
    if state.q == 2 and state.rho > 0:
        t = _solve_cubic(state, a, c, slope)
    t = min(t, max_step) if t > 0 else max_step
    for _ in range(100):
        derivative, second_derivative = _compute_derivatives(state, a, c, t)
        delta = (slope - derivative) / second_derivative
        if abs(delta) <= 1e-3 * t or (t == max_step and derivative <= slope):
            break
        low, high = (t, high) if derivative < slope else (low, t)
        t = t + delta if low < t + delta < high else (low + min(high, 2 * max_step)) / 2
        t = min(t, max_step)
    return t


@compile_inline
def _select_second_index(
    state: SMOMKLState, point: DualPoint, i: int, sums: Any
) -> tuple[int, float]:
    """Return the j with the largest second-order gain, or −1, and the predicted step."""
    products, rows_i, weights = state.products, state.row_cache[state.cache_slots[i]], state.weights
    has_constant_diagonals = state.diagonals.shape[1] < products.shape[1]
    for j in range(0, products.shape[1], count_lanes(sums)):
        store(sums, j, broadcast_like(sums, 0))
    diagonal_i = quadratic = 0.0
    for k in range(len(weights)):
        if weights[k] > 0:
            coupling = (
                2 * (state.q - 1) * weights[k] / state.forms[k] if state.forms[k] > 0 else 0.0
            )
            weight, product_i = weights[k], products[k, i]
            diagonal_i += weight * rows_i[k, i]
            quadratic += weight * state.forms[k]
            for j in range(0, len(point.beta), count_lanes(sums)):
                a = load(products[k], j) - product_i
                diagonal = load(state.diagonals[k], 0 if has_constant_diagonals else j)
                c = diagonal - load(rows_i[k], j) * 2
                store(sums, j, load(sums, j) + c * weight + a * a * coupling)
    norm_power = 2 if state.rho > 0 else 1
    norm_coupling = 2 * (norm_power - state.q) / quadratic if quadratic > 0 else 0.0
    slope_i = point.gradient[i] + get_up_segment(point, i)[0]
    best_gain, best_index, step = 0.0, -1, 0.0
    for j in range(len(point.beta)):
        violation = max(slope_i - (point.gradient[j] + get_down_segment(point, j)[0]), 0.0)
        difference = state.targets[i] - point.gradient[i] - state.targets[j] + point.gradient[j]
        curvature = max(diagonal_i + sums[j] + norm_coupling * difference * difference, 1e-30)
        if violation * violation > best_gain * curvature:
            best_gain, best_index = violation * violation / curvature, j
            step = violation / curvature
    return best_index, step


@compile_inline
def _update_products(
    state: SMOMKLState, point: DualPoint, rows_i: Any, rows_j: Any, step: float, sums: Any
) -> None:
    """Update every Kₖβ, and the gradient at the new weights."""
    for row in range(0, len(sums), count_lanes(sums)):
        store(sums, row, broadcast_like(sums, 0))
    for k in range(len(state.weights)):
        products, weight = state.products[k], state.weights[k]
        for row in range(0, len(point.beta), count_lanes(sums)):
            value = load(products, row) + (load(rows_i[k], row) - load(rows_j[k], row)) * step
            store(products, row, value)
            store(sums, row, load(sums, row) + value * weight)
    for row in range(len(point.beta)):
        point.gradient[row] = state.targets[row] - sums[row]


@compile_cached
def run_smo_mkl_steps(state: SMOMKLState, point: DualPoint) -> int:
    """Take steps, and return PAUSED, OPTIMAL, or the position of a row that is not in the cache."""
    pair, products, forms, slots = state.pair, state.products, state.forms, state.cache_slots
    sums = np.empty(products.shape[1], products.dtype)
    a, c = np.empty(len(forms)), np.empty(len(forms))
    while state.remaining_steps[0] > 0:
        if pair[0] < 0:
            max_slope = -np.inf
            for row in range(len(point.beta)):
                row_slope = point.gradient[row] + get_up_segment(point, row)[0]
                if row_slope > max_slope:
                    max_slope, pair[0] = row_slope, row
        i = pair[0]
        if i < 0 or slots[i] < 0:
            return i if i >= 0 else OPTIMAL
        if pair[1] < 0:
            pair[1], state.predicted_step[0] = _select_second_index(state, point, i, sums)
        j = pair[1]
        if j < 0 or slots[j] < 0:
            return j if j >= 0 else OPTIMAL
        rows_i, rows_j = state.row_cache[slots[i]], state.row_cache[slots[j]]
        for k in range(len(forms)):
            a[k] = np.float64(products[k, i]) - products[k, j]
            c[k] = max(np.float64(rows_i[k, i]) - rows_i[k, j] + rows_j[k, j] - rows_i[k, j], 0.0)
        (up, upper), (down, lower) = get_up_segment(point, i), get_down_segment(point, j)
        max_step = min(upper - point.beta[i], point.beta[j] - lower)
        slope = state.targets[i] + up - state.targets[j] - down
        step = update_pair(point, i, j, _find_step(state, a, c, slope, max_step))
        for k in range(len(forms)):
            forms[k] = max(forms[k] + step * (2 * a[k] + step * c[k]), 0.0)
        _update_products(state, point, rows_i, rows_j, step, sums)
        pair[0], pair[1] = -1, -1
        state.remaining_steps[0] -= 1
    return PAUSED
