"""Compiled kernel evaluation. Metrics, profiles and sums are fused in cache-sized tiles."""

from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.jit.decorators import (
    compile_allocating_helper,
    compile_cached,
    compile_helper,
    compile_inline,
)
from kernmill_solver.jit.simd import (
    accumulate_moments,
    broadcast_like,
    count_lanes,
    evaluate_spline,
    exp2,
    gather_levels,
    load,
    locate_intervals,
    maximum,
    minimum,
    sqrt,
    store,
    sum_lanes,
)
from kernmill_solver.kernels.cpu.metrics import (
    BINARY_BLOCK_SIZE,
    INVERTED_INDEX,
    PADDING,
    PackedRows,
    Panel,
    compute_metrics,
)
from kernmill_solver.kernels.definitions import EXP, IDENTITY, POLYNOMIAL, SQRT, SQRT_EXP

# A group's evaluation mode: how its metric values become outputs.
DIRECT = 0  # apply each kernel's profile
LEVEL_TABLE = 1  # look up the kernels' weighted sum by level: the metric's integer value
SPLINE_TABLE = 2  # interpolate that sum with a cubic spline
LEVEL_SUMS = 3  # sum the coefficients by level, from which every kernel's product follows
SPLINE_SUMS = 4  # sum them by spline basis function
_MINUS_LOG2_E = -1.4426950408889634
_TARGETS_PER_TILE = 64


class EvaluationPlan(NamedTuple):
    """What the compiled loops evaluate. `KernelPlanner` builds it."""

    groups: np.ndarray  # of `layout.GROUP_DTYPE`
    terms: np.ndarray  # of `definitions.TERM_DTYPE`
    table: np.ndarray  # the groups' lookup tables, concatenated
    output_count: int


class Workspace(NamedTuple):
    """Scratch arrays for one thread and one panel."""

    values: np.ndarray  # (4, width): metric values
    overlaps: np.ndarray
    levels: np.ndarray  # (4, width): integer metric values of binary features
    intervals: np.ndarray  # spline intervals


@compile_allocating_helper
def allocate_workspace(panel: Panel) -> Workspace:
    dtype = panel.dense.dtype
    # The extra 16 columns map the four rows to different cache sets.
    values = np.empty((4, panel.width + 16), dtype)
    levels = np.empty((4, panel.width + BINARY_BLOCK_SIZE), np.uint8)
    overlaps, intervals = np.empty(panel.width, dtype), np.empty(panel.width, np.uint32)
    return Workspace(values, overlaps, levels, intervals)


@compile_inline
def _apply_profile(profile: int, value: Any, gamma: Any, coef0: Any, degree: int) -> Any:
    """`gamma` comes from `_scale_gamma`, and `KernelPlanner` has validated `profile`."""
    if profile == IDENTITY:
        return value
    if profile == SQRT:
        return sqrt(value)
    if profile == EXP:
        return exp2(value * gamma)
    if profile == SQRT_EXP:
        return exp2(sqrt(value) * gamma)
    base = value * gamma + coef0  # POLYNOMIAL
    if degree <= 3:  # the common degrees need no loop
        return base if degree == 1 else base * base if degree == 2 else base * base * base
    result = base
    for _ in range(degree - 1):
        result = result * base
    return result


@compile_inline
def _scale_gamma(profile: int, gamma: float) -> float:
    """Convert the rate of an exponential profile to a base-2 exponent."""
    return gamma * (_MINUS_LOG2_E if (profile == EXP) | (profile == SQRT_EXP) else 1.0)


@compile_inline
def _sum_profile(profile: int, term: Any, values: Any, count: int, beta: Any) -> float:
    gamma = broadcast_like(values, _scale_gamma(profile, term.gamma))
    coef0, degree = broadcast_like(values, term.coef0), term.degree
    total = broadcast_like(values, 0)
    for j in range(0, count, count_lanes(values)):
        total = total + _apply_profile(profile, load(values, j), gamma, coef0, degree) * load(
            beta, j
        )
    return term.weight * sum_lanes(total)


@compile_inline
def _add_profile(profile: int, term: Any, values: Any, count: int, out: Any) -> None:
    gamma = broadcast_like(values, _scale_gamma(profile, term.gamma))
    coef0, degree = broadcast_like(values, term.coef0), term.degree
    weight = broadcast_like(values, term.weight)
    for j in range(0, count, count_lanes(values)):
        value = _apply_profile(profile, load(values, j), gamma, coef0, degree)
        store(out, j, load(out, j) + value * weight)


@compile_inline
def _add_term(term: Any, values: Any, count: int, out: Any) -> None:
    """Pass the common profiles as constants, so that their inlined loops have no branch."""
    if term.profile == EXP:
        _add_profile(EXP, term, values, count, out)
    elif term.profile == IDENTITY:
        _add_profile(IDENTITY, term, values, count, out)
    elif term.profile == POLYNOMIAL:
        _add_profile(POLYNOMIAL, term, values, count, out)
    else:
        _add_profile(term.profile, term, values, count, out)


@compile_inline
def _find_intervals(group: Any, values: Any, count: int, intervals: Any) -> None:
    """Set each metric value's spline interval, and replace the value by its position within it."""
    scale, max_argument = group.scale, group.max_argument
    uses_sqrt, interval_bits = group.uses_sqrt, group.interval_bits
    for j in range(0, count, count_lanes(values)):
        value = sqrt(load(values, j)) if uses_sqrt else load(values, j)
        argument = maximum(minimum(value * scale + 1, max_argument), 1)
        store(values, j, locate_intervals(intervals, j, argument, interval_bits))


@compile_helper
def _interpolate_kernel(group: Any, table: Any, values: Any, count: int, intervals: Any) -> None:
    """Replace metric values by the group's combined kernel."""
    _find_intervals(group, values, count, intervals)
    offset = group.table_offset
    for j in range(0, count, count_lanes(values)):
        store(values, j, evaluate_spline(table, offset, intervals, j, load(values, j)))


@compile_inline
def _sum_level_table(table: Any, offset: int, levels: Any, count: int, beta: Any) -> float:
    total = broadcast_like(beta, 0)
    for j in range(0, count, count_lanes(beta)):
        total = total + gather_levels(table, offset, levels, j) * load(beta, j)
    return sum_lanes(total)


@compile_inline
def _add_level_table(table: Any, offset: int, levels: Any, count: int, out: Any) -> None:
    for j in range(0, count, count_lanes(out)):
        store(out, j, load(out, j) + gather_levels(table, offset, levels, j))


@compile_inline
def _sum_by_level(group: Any, levels: Any, count: int, beta: Any, out: Any) -> None:
    """Interleave four targets, so that additions to the same level do not serialize."""
    histograms = out[:, group.output :]
    if len(out) == 4:
        out0, out1 = out[0, group.output :], out[1, group.output :]
        out2, out3 = out[2, group.output :], out[3, group.output :]
        levels0, levels1, levels2, levels3 = levels[0], levels[1], levels[2], levels[3]
        for j in range(np.uint64(count)):
            weight = np.float64(beta[j])
            out0[levels0[j]] += weight
            out1[levels1[j]] += weight
            out2[levels2[j]] += weight
            out3[levels3[j]] += weight
        return
    for i in range(len(out)):
        for j in range(count):
            histograms[i, levels[i, j]] += beta[j]


@compile_inline
def _reduce_tile(
    group: Any, plan: EvaluationPlan, workspace: Workspace, count: int, beta: Any, out: Any
) -> None:
    """Add the products that follow from the metric values in `workspace` to `out`."""
    if group.mode == LEVEL_SUMS:
        _sum_by_level(group, workspace.levels, count, beta, out)
        return
    intervals = workspace.intervals
    for i in range(len(out)):
        values = workspace.values[i]
        if group.mode == SPLINE_SUMS:
            _find_intervals(group, values, count, intervals)
            moments, offset = out[i], group.output
            for j in range(0, count, count_lanes(values)):
                accumulate_moments(moments, offset, intervals, j, load(values, j), load(beta, j))
            continue
        if group.mode == LEVEL_TABLE:
            levels = workspace.levels[i]
            out[i, 0] += _sum_level_table(plan.table, group.table_offset, levels, count, beta)
            continue
        if group.mode == SPLINE_TABLE:
            _interpolate_kernel(group, plan.table, values, count, intervals)
        for term_index in range(group.first, group.last):
            term = plan.terms[term_index]
            if term.weight == 0:
                continue
            if term.profile == EXP:
                out[i, term.output] += _sum_profile(EXP, term, values, count, beta)
            elif term.profile == IDENTITY:
                out[i, term.output] += _sum_profile(IDENTITY, term, values, count, beta)
            elif term.profile == POLYNOMIAL:
                out[i, term.output] += _sum_profile(POLYNOMIAL, term, values, count, beta)
            else:
                out[i, term.output] += _sum_profile(term.profile, term, values, count, beta)


@compile_inline
def _count_used_columns(panel: Panel) -> int:
    """Return the number of sources, rounded up to a multiple of the vector length."""
    return -(-len(panel.sources) // count_lanes(panel.dense)) * count_lanes(panel.dense)


@compile_inline
def _select_chunk_size(group: Any, panel: Panel) -> int:
    """Return a number of sources whose dense columns fit in the core's cache."""
    if group.sparse_format == INVERTED_INDEX:
        return panel.width
    if group.stop - group.start <= 128:
        return 2 * BINARY_BLOCK_SIZE
    return BINARY_BLOCK_SIZE if group.sparse_format else PADDING


@compile_cached
def multiply_tiles(
    rows: PackedRows,
    targets: np.ndarray,
    panel: Panel,
    plan: EvaluationPlan,
    beta: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add Σⱼ βⱼ·k(targets[i], source j) to float64 `out[i, output]`. `beta` is zero-padded."""
    workspace, source_count = allocate_workspace(panel), _count_used_columns(panel)
    for tile_start in range(0, len(targets), _TARGETS_PER_TILE):
        tile_stop = min(tile_start + _TARGETS_PER_TILE, len(targets))
        for group_index in range(len(plan.groups)):
            group = plan.groups[group_index]
            chunk_size = _select_chunk_size(group, panel)
            for start in range(0, source_count, chunk_size):
                stop = min(start + chunk_size, source_count)
                for i in range(tile_start, tile_stop, 4):
                    end = min(i + 4, tile_stop)
                    compute_metrics(group, rows, targets[i:end], panel, (start, stop), workspace)
                    _reduce_tile(group, plan, workspace, stop - start, beta[start:], out[i:end])


@compile_helper
def fill_tile(
    rows: PackedRows,
    targets: np.ndarray,
    panel: Panel,
    plan: EvaluationPlan,
    out: np.ndarray,
    workspace: Workspace,
) -> None:
    """Set `out[i * output_count + output, j]` to k(targets[i], source j), for a few targets."""
    for j in range(0, out.size, count_lanes(out)):
        store(out, j, broadcast_like(out, 0))
    source_count = _count_used_columns(panel)
    for group_index in range(len(plan.groups)):
        group = plan.groups[group_index]
        chunk_size = _select_chunk_size(group, panel)
        for start in range(0, source_count, chunk_size):
            count = min(chunk_size, source_count - start)
            for first in range(0, len(targets), 4):
                batch = targets[first : first + 4]
                compute_metrics(group, rows, batch, panel, (start, start + count), workspace)
                for i in range(len(batch)):
                    if group.mode == LEVEL_TABLE:
                        levels, kernel_row = workspace.levels[i], out[first + i, start:]
                        _add_level_table(plan.table, group.table_offset, levels, count, kernel_row)
                        continue
                    values = workspace.values[i]
                    if group.mode == SPLINE_TABLE:
                        _interpolate_kernel(group, plan.table, values, count, workspace.intervals)
                    for term in plan.terms[group.first : group.last]:
                        if term.weight != 0:
                            kernel_row = out[(first + i) * plan.output_count + term.output, start:]
                            _add_term(term, values, count, kernel_row)


@compile_cached
def fill_tiles(
    rows: PackedRows, targets: np.ndarray, panel: Panel, plan: EvaluationPlan, out: np.ndarray
) -> None:
    """Run `fill_tile` for any number of targets."""
    workspace = allocate_workspace(panel)
    for i in range(0, len(targets), 16):
        kernel_rows = out[i * plan.output_count : (i + 16) * plan.output_count]
        fill_tile(rows, targets[i : i + 16], panel, plan, kernel_rows, workspace)


@compile_cached
def apply_profiles(
    groups: np.ndarray, terms: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """Add each group's kernels at the padded float64 metrics `values[group]` to `out[output]`."""
    for index in range(len(groups)):
        for term in terms[groups[index].first : groups[index].last]:
            _add_profile(term.profile, term, values[index], values.shape[1], out[term.output])
