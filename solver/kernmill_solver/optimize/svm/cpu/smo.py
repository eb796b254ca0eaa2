"""Sequential minimal optimization (SMO) on a working set whose Gram matrix fits in cache.

Pairs are selected by second-order information (WSS2): Fan, Chen and Lin, "Working Set Selection
Using Second Order Information for Training Support Vector Machines", JMLR 6, 2005.
"""

from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.jit.decorators import compile_cached, compile_inline
from kernmill_solver.jit.simd import (
    broadcast_like,
    count_lanes,
    create_lane_indices,
    load,
    maximum,
    reduce_max,
    select_greater,
    store,
)
from kernmill_solver.kernels.cpu.metrics import PackedRows, Panel
from kernmill_solver.kernels.cpu.tiles import (
    EvaluationPlan,
    Workspace,
    allocate_workspace,
    fill_tile,
)
from kernmill_solver.optimize.duality_gap import (
    compute_duality_gap,
    get_down_segment,
    get_up_segment,
)
from kernmill_solver.optimize.problem import DualPoint
from kernmill_solver.optimize.svm.backend import StoppingCriteria

# From this many dense columns, one kernel row is memory-bound, and four cost little more.
_MIN_PREFETCH_COLUMNS = 48
# Successive over-relaxation: once the steps per row show slow convergence, each step is lengthened.
# Any factor below 2 still increases the objective.
_RELAXATION_FACTOR, _UNRELAXED_STEPS_PER_ROW = 1.6, 2


class WorkingSet(NamedTuple):
    """A padded Gram matrix. Rows without `is_computed` are computed on first use."""

    gram: np.ndarray
    is_computed: np.ndarray
    diagonal: np.ndarray
    rows: PackedRows
    panel: Panel
    evaluation_plan: EvaluationPlan


class _Prefetcher(NamedTuple):
    """Buffers for four kernel rows, and SMO's vectors, which predict the rows it will need."""

    kernel_rows: np.ndarray
    positions: np.ndarray
    targets: np.ndarray
    gradient: np.ndarray
    up: np.ndarray
    down: np.ndarray


@compile_inline
def _ensure_kernel_row(
    working_set: WorkingSet, i: int, prefetcher: _Prefetcher, bias: float, workspace: Workspace
) -> None:
    """Compute row i. On wide data, also prefetch the top violator in each third of the rows."""
    gram, is_computed, _, rows, panel, plan = working_set
    if is_computed[i]:
        return
    is_computed[i] = True
    if rows.dense.shape[1] < _MIN_PREFETCH_COLUMNS or len(rows.values):
        fill_tile(rows, panel.sources[i : i + 1], panel, plan, gram[i : i + 1], workspace)
        return
    kernel_rows, positions, targets, gradient, up, down = prefetcher
    for slot in range(4):
        max_violation, positions[slot] = -np.inf, i
        for j in range(slot, len(is_computed) if slot < 3 else 0, 3):
            violation = max(gradient[j] + up[j] - bias, bias - gradient[j] - down[j])
            if violation > max_violation and not is_computed[j]:
                max_violation, positions[slot] = violation, j
        targets[slot] = panel.sources[positions[slot]]
    fill_tile(rows, targets, panel, plan, kernel_rows, workspace)
    for slot in range(4):
        gram_row, is_computed[positions[slot]] = gram[positions[slot]], True
        for column in range(0, len(gram_row), count_lanes(gram_row)):
            store(gram_row, column, load(kernel_rows[slot], column))


@compile_inline
def _reduce_argmax(values: Any, positions: Any) -> tuple[float, int]:
    """Return the largest lane of `values`, and the same lane of `positions`."""
    max_value = reduce_max(values)
    return max_value, int(reduce_max(select_greater(max_value, values, -1, positions)))


@compile_inline
def update_pair(point: DualPoint, i: int, j: int, step: float) -> float:
    """Add `step` to βᵢ and subtract it from βⱼ, clipped to their segments. Return the step."""
    upper, lower = get_up_segment(point, i)[1], get_down_segment(point, j)[1]
    max_increase, max_decrease = upper - point.beta[i], point.beta[j] - lower
    step = min(step, max_increase, max_decrease)
    point.beta[i] = upper if max_increase <= step * (1 + 1e-13) else point.beta[i] + step
    point.beta[j] = lower if max_decrease <= step * (1 + 1e-13) else point.beta[j] - step
    return step


@compile_inline
def _update_gradient(
    gradient: Any, up: Any, row_i: Any, row_j: Any, step: float
) -> tuple[float, int]:
    """Apply the last step, and return the largest upward slope and its index: the next i."""
    best_slopes, best_indices = broadcast_like(gradient, -np.inf), broadcast_like(gradient, 0)
    indices = create_lane_indices(gradient)
    for k in range(0, len(gradient), count_lanes(gradient)):
        value = load(gradient, k) - (load(row_i, k) - load(row_j, k)) * step
        store(gradient, k, value)
        slopes = value + load(up, k)
        best_indices = select_greater(slopes, best_slopes, indices, best_indices)
        best_slopes = maximum(slopes, best_slopes)
        indices = indices + count_lanes(gradient)
    return _reduce_argmax(best_slopes, best_indices)


@compile_inline
def _select_second_index(
    gradient: Any, down: Any, row_i: Any, diagonal: Any, i: int, slope_i: float
) -> Any:
    """Return the j with the largest second-order gain, and the maximal violation."""
    best_gains = max_violations = best_indices = broadcast_like(gradient, 0)
    indices = create_lane_indices(gradient)
    for k in range(0, len(gradient), count_lanes(gradient)):
        violations = maximum(slope_i - (load(gradient, k) + load(down, k)), 0)
        curvatures = maximum(load(diagonal, k) + diagonal[i] - load(row_i, k) * 2, 1e-30)
        gains = violations * violations / curvatures
        best_indices = select_greater(gains, best_gains, indices, best_indices)
        best_gains, max_violations = maximum(gains, best_gains), maximum(violations, max_violations)
        indices = indices + count_lanes(gradient)
    gain, j = _reduce_argmax(best_gains, best_indices)
    return j, reduce_max(max_violations) if gain > 0 else 0.0


@compile_cached
def run_smo(
    working_set: WorkingSet, point: DualPoint, criteria: StoppingCriteria
) -> tuple[float, int]:
    """Improve `point` in place, and return the objective's gain and the number of steps."""
    gram, diagonal, panel = working_set.gram, working_set.diagonal, working_set.panel
    count, workspace = len(point.beta), allocate_workspace(panel)
    # Subtracting the bias keeps a float32 gradient precise near the violations.
    gap, bias, violation = compute_duality_gap(point)
    width = -(-count // count_lanes(gram)) * count_lanes(gram)
    gradient = np.empty(width, gram.dtype)
    up, down = np.empty(width, gram.dtype), np.empty(width, gram.dtype)  # slopes minus gradient
    for k in range(width):
        gradient[k] = point.gradient[k] - bias if k < count else 0.0
        up[k] = get_up_segment(point, k)[0] if k < count else -np.inf
        down[k] = get_down_segment(point, k)[0] if k < count else np.inf
    target_violation, next_gap_check = criteria.violation_fraction * violation, 0.5 * violation
    i = j = step_count = 0
    gain = step = 0.0
    row_i = row_j = diagonal  # placeholders while the step is 0
    kernel_rows = np.empty((4, panel.width), gram.dtype)
    prefetcher = _Prefetcher(
        kernel_rows, np.empty(4, np.intp), np.empty(4, np.intp), gradient, up, down
    )
    while step_count < criteria.max_steps and violation > target_violation:
        slope_i, i = _update_gradient(gradient, up, row_i, row_j, step)
        _ensure_kernel_row(working_set, i, prefetcher, slope_i - violation / 2, workspace)
        j, violation = _select_second_index(gradient, down, gram[i], diagonal, i, slope_i)
        step = 0.0
        if violation <= target_violation:
            break
        if violation < next_gap_check and criteria.tolerance > 0:
            for k in range(count):
                point.gradient[k] = gradient[k] + bias
            gap = compute_duality_gap(point)[0]
            target_gap = criteria.tolerance * abs(criteria.objective + gain)
            if gap <= target_gap:
                break
            # Near the optimum, the gap decreases no faster than the squared violation.
            next_gap_check = violation * max(0.1, min(0.8, np.sqrt(target_gap / gap)))
        _ensure_kernel_row(working_set, j, prefetcher, slope_i - violation / 2, workspace)
        row_i, row_j = gram[i], gram[j]
        slope = np.float64(slope_i) - (gradient[j] + down[j])
        curvature = max((np.float64(row_i[i]) - row_i[j]) + (np.float64(row_j[j]) - row_i[j]), 0.0)
        factor = _RELAXATION_FACTOR if step_count > _UNRELAXED_STEPS_PER_ROW * count else 1.0
        step = update_pair(point, i, j, factor * slope / curvature)
        gain += step * (slope - 0.5 * step * curvature)
        up[i], down[i] = get_up_segment(point, i)[0], get_down_segment(point, i)[0]
        up[j], down[j] = get_up_segment(point, j)[0], get_down_segment(point, j)[0]
        step_count += 1
    for k in range(count):
        point.gradient[k] = gradient[k] - step * (np.float64(row_i[k]) - row_j[k]) + bias
    return gain, step_count
