"""Compiled pairwise metrics between up to four target rows and a panel of source rows.

A panel stores its rows transposed, so that one SIMD vector spans several of them. Dense distances
are sums of differences. The expansion ‖x‖² + ‖z‖² − 2x·z is faster but cancels for nearby points,
so it is used only for groups with `is_expanded`, whose kernels are too wide to be affected.
"""

from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.jit.decorators import compile_cached, compile_inline
from kernmill_solver.jit.simd import (
    HAS_AVX512,
    absolute,
    allocate_aligned,
    broadcast_like,
    count_lanes,
    load,
    load_bytes,
    make_strided_loader,
    maximum,
    minimum,
    store,
)
from kernmill_solver.jit.vectors import VECTOR_BYTES
from kernmill_solver.kernels.definitions import (
    CHI2,
    DOT,
    INTERSECTION,
    MANHATTAN,
    PRECOMPUTED,
    SQUARED_EUCLIDEAN,
)

# Formats of a group's sparse columns in a panel. 0 means that it has none.
BINARY, INVERTED_INDEX, SCALED_BINARY = 1, 2, 3
BINARY_BLOCK_SIZE = 4 * VECTOR_BYTES
PADDING = 64  # a panel's width is a multiple of this: four float32 vectors
MAX_ONES_PER_ROW = 127  # so that a distance between binary rows fits in a byte
_EXPANDED_EUCLIDEAN: Any = np.int64(-1)  # a metric code that only this module uses
# Saturating the multipliers takes eight accumulator registers. With AVX-512 a vector is only one.
_UNROLL = 2 if HAS_AVX512 else 1
_load_unrolled, _load_four = make_strided_loader(_UNROLL), make_strided_loader(4)


class PackedRows(NamedTuple):
    """A matrix in one precision. Each group with sparse columns has its own CSR partition."""

    dense: np.ndarray  # (n_rows, n_dense_columns)
    indptr: np.ndarray  # (n_partitions, n_rows + 1), into `indices` and `values`
    indices: np.ndarray
    values: np.ndarray
    norms: np.ndarray  # (n_partitions, n_rows + 1): the metric between each row and zero
    gram: np.ndarray  # the columns of precomputed kernels
    sparse_width: int
    is_binary: bool


class Panel(NamedTuple):
    """Source rows, transposed and padded with zero rows to `width`."""

    sources: np.ndarray  # row indices
    dense: np.ndarray  # (n_blocks, n_dense_columns, n_lanes)
    binary: np.ndarray  # (n_blocks, sparse_width, BINARY_BLOCK_SIZE), one byte per value
    indptr: np.ndarray  # the inverted index: for each sparse column, into `positions` and `values`
    positions: np.ndarray
    values: np.ndarray
    norms: np.ndarray  # (n_partitions, width)
    one_counts: np.ndarray  # `norms` of binary features, as bytes
    width: int


def pack_panel(rows: PackedRows, sources: np.ndarray) -> Panel:
    """Pack the rows with the indices `sources` into a new panel."""
    size = (len(sources) + PADDING) * rows.dense.shape[1]
    panel: Panel = pack_panel_into(rows, sources, allocate_aligned(size, rows.dense.dtype))
    return panel


@compile_cached
def pack_panel_into(rows: PackedRows, sources: np.ndarray, buffer: np.ndarray) -> Panel:
    """Pack a panel whose dense columns are stored in `buffer`."""
    width = -(-len(sources) // PADDING) * PADDING
    lane_count, partition_count = count_lanes(rows.dense), len(rows.indptr)
    column_count = rows.dense.shape[1]
    dense = buffer[: width * column_count].reshape(width // lane_count, column_count, lane_count)
    for block in range(len(dense)):
        block_rows = sources[block * lane_count : (block + 1) * lane_count]
        for column in range(np.uint64(column_count)):
            store(dense[block, column], 0, broadcast_like(dense, 0))
            for lane in range(len(block_rows)):
                dense[block, column, lane] = rows.dense[np.uint64(block_rows[lane]), column]
    binary_width = rows.sparse_width if rows.is_binary else 0
    binary = np.zeros((-(-width // BINARY_BLOCK_SIZE), binary_width, BINARY_BLOCK_SIZE), np.uint8)
    indptr = np.zeros(rows.sparse_width - binary_width + 2, np.uint32)
    norms = np.zeros((partition_count, width), rows.dense.dtype)
    one_counts = np.zeros((partition_count, len(binary) * BINARY_BLOCK_SIZE), np.uint8)
    for j in range(len(sources)):
        row = sources[j]
        for partition in range(partition_count):
            norms[partition, j] = rows.norms[partition, row]
            one_counts[partition, j] = rows.indptr[partition, row + 1] - rows.indptr[partition, row]
            for entry in range(rows.indptr[partition, row], rows.indptr[partition, row + 1]):
                if rows.is_binary:
                    binary[j // BINARY_BLOCK_SIZE, rows.indices[entry], j % BINARY_BLOCK_SIZE] = 1
                else:
                    indptr[rows.indices[entry] + 2] += 1
    for column in range(2, len(indptr)):
        indptr[column] += indptr[column - 1]
    positions, values = np.empty(indptr[-1], np.uint32), np.empty(indptr[-1], rows.dense.dtype)
    for j in range(0 if rows.is_binary else len(sources)):
        row = sources[j]
        for partition in range(partition_count):
            for entry in range(rows.indptr[partition, row], rows.indptr[partition, row + 1]):
                cursor = rows.indices[entry] + 1
                positions[indptr[cursor]], values[indptr[cursor]] = j, rows.values[entry]
                indptr[cursor] += 1
    return Panel(sources, dense, binary, indptr, positions, values, norms, one_counts, width)


@compile_inline
def compute_summand(metric: int, x: Any, z: Any) -> Any:
    """Return one dense column's term of the metric."""
    if metric == SQUARED_EUCLIDEAN:
        return (z - x) * (z - x)
    if metric == MANHATTAN:
        return absolute(z - x)
    if metric == CHI2:
        return (z - x) * ((z - x) / maximum(z + x, 1e-37))
    if metric == INTERSECTION:
        return minimum(z, x)
    return z * x  # DOT and _EXPANDED_EUCLIDEAN


@compile_inline
def _to_squared_distance(total: Any, half_norm: Any) -> Any:
    """Combine x·z − ½‖z‖² with −½‖x‖², which is stored in the column after an expanded group."""
    return total * -2 + np.float32(-2) * half_norm


@compile_inline
def _fill_one_target(metric: int, group: Any, row: Any, panel: Panel, span: Any, out: Any) -> None:
    """Accumulate one target's metric with four vectors of sources in registers."""
    lane_count = count_lanes(out)
    stride = panel.dense.shape[1] * lane_count
    for j in range(0, span[1] - span[0], 4 * lane_count):
        offset = (span[0] + j) * panel.dense.shape[1]
        total = broadcast_like(_load_four(panel.dense, offset, stride), 0)
        if metric == _EXPANDED_EUCLIDEAN:
            total = _load_four(panel.dense, offset + group.stop * lane_count, stride)
        for column in range(np.uint64(group.start), np.uint64(group.stop)):
            z = _load_four(panel.dense, offset + np.int64(column) * lane_count, stride)
            total = total + compute_summand(metric, row[column], z)
        if metric == _EXPANDED_EUCLIDEAN:
            total = _to_squared_distance(total, row[group.stop])
        store(out, j, total)


@compile_inline
def _fill_four_targets(
    metric: int, group: Any, rows: PackedRows, targets: Any, panel: Panel, span: Any, out: Any
) -> None:
    """Accumulate four targets' metrics, which share each load of sources."""
    lane_count = count_lanes(out)
    stride = panel.dense.shape[1] * lane_count
    row0, row1 = rows.dense[targets[0]], rows.dense[targets[1]]
    row2, row3 = rows.dense[targets[2]], rows.dense[targets[3]]
    for j in range(0, span[1] - span[0], _UNROLL * lane_count):
        offset = (span[0] + j) * panel.dense.shape[1]
        sum0 = broadcast_like(_load_unrolled(panel.dense, offset, stride), 0)
        if metric == _EXPANDED_EUCLIDEAN:
            sum0 = _load_unrolled(panel.dense, offset + group.stop * lane_count, stride)
        sum1 = sum2 = sum3 = sum0
        for column in range(np.uint64(group.start), np.uint64(group.stop)):
            z = _load_unrolled(panel.dense, offset + np.int64(column) * lane_count, stride)
            sum0 = sum0 + compute_summand(metric, row0[column], z)
            sum1 = sum1 + compute_summand(metric, row1[column], z)
            sum2 = sum2 + compute_summand(metric, row2[column], z)
            sum3 = sum3 + compute_summand(metric, row3[column], z)
        if metric == _EXPANDED_EUCLIDEAN:
            sum0 = _to_squared_distance(sum0, row0[group.stop])
            sum1 = _to_squared_distance(sum1, row1[group.stop])
            sum2 = _to_squared_distance(sum2, row2[group.stop])
            sum3 = _to_squared_distance(sum3, row3[group.stop])
        store(out, j, sum0)
        store(out, j + out.shape[1], sum1)
        store(out, j + 2 * out.shape[1], sum2)
        store(out, j + 3 * out.shape[1], sum3)


@compile_inline
def _fill_dense(
    metric: int, group: Any, rows: PackedRows, targets: Any, panel: Panel, span: Any, out: Any
) -> None:
    last = len(targets) - 1
    if last == 0:
        _fill_one_target(metric, group, rows.dense[targets[0]], panel, span, out)
    else:
        padded_targets = (targets[0], targets[1], targets[min(2, last)], targets[last])
        _fill_four_targets(metric, group, rows, padded_targets, panel, span, out)


@compile_inline
def _dispatch_dense(
    group: Any, rows: PackedRows, targets: Any, panel: Panel, span: Any, out: Any
) -> None:
    """Pass the metric as a constant, so that each inlined loop has no branch."""
    if group.is_expanded:
        _fill_dense(_EXPANDED_EUCLIDEAN, group, rows, targets, panel, span, out)
    elif group.metric_code == SQUARED_EUCLIDEAN:
        _fill_dense(SQUARED_EUCLIDEAN, group, rows, targets, panel, span, out)
    elif group.metric_code == MANHATTAN:
        _fill_dense(MANHATTAN, group, rows, targets, panel, span, out)
    elif group.metric_code == DOT:
        _fill_dense(DOT, group, rows, targets, panel, span, out)
    elif group.metric_code == CHI2:
        _fill_dense(CHI2, group, rows, targets, panel, span, out)
    elif group.metric_code == INTERSECTION:
        _fill_dense(INTERSECTION, group, rows, targets, panel, span, out)


@compile_inline
def _compute_overlap(metric: int, x: Any, z: Any) -> Any:
    """Return a sparse column's term where both rows are non-zero. A distance adds −2 times it."""
    half, zero = np.float32(0.5), np.float32(0)
    if metric == MANHATTAN:
        return (abs(x) + abs(z) - abs(x - z)) * half
    if metric == CHI2:
        return x * (z / max((x + z) * half, np.float32(1e-37)))
    if metric == INTERSECTION:
        return min(x, z) - min(x, zero) - min(z, zero)
    return x * z  # DOT and SQUARED_EUCLIDEAN


@compile_cached
def fill_sparse_norms(
    metric: int, is_distance: bool, indptr: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """Set `out[row]` to metric(row, 0), rounded as overlaps are, so that equal rows give 0."""
    for row in range(len(indptr) - 1):
        out[row] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            if is_distance:
                out[row] += _compute_overlap(metric, values[entry], values[entry])
            elif metric == INTERSECTION and values[entry] < 0:
                out[row] += values[entry]


@compile_inline
def _add_overlaps(
    metric: int, partition: int, rows: PackedRows, row: int, panel: Panel, out: Any
) -> None:
    for entry in range(rows.indptr[partition, row], rows.indptr[partition, row + 1]):
        column, x = rows.indices[entry], rows.values[entry]
        for posting in range(np.uint64(panel.indptr[column]), np.uint64(panel.indptr[column + 1])):
            out[panel.positions[posting]] += _compute_overlap(metric, x, panel.values[posting])


@compile_inline
def _fill_binary(group: Any, rows: PackedRows, row: int, panel: Panel, span: Any, out: Any) -> None:
    """Compute the metric on binary features as bytes, by summing the columns where `row` is 1."""
    start = np.uint64(rows.indptr[group.partition, row])
    stop = np.uint64(rows.indptr[group.partition, row + 1])
    row_ones = broadcast_like(out, stop - start)
    source_ones = panel.one_counts[group.partition, span[0] :]
    for j in range(0, span[1] - span[0], BINARY_BLOCK_SIZE):
        sum0 = sum1 = sum2 = sum3 = broadcast_like(out, 0)
        block_offset = (span[0] + j) * panel.binary.shape[1]
        for entry in range(start, stop):
            offset = block_offset + rows.indices[entry] * BINARY_BLOCK_SIZE
            sum0 = sum0 + load(panel.binary, offset)
            sum1 = sum1 + load(panel.binary, offset + VECTOR_BYTES)
            sum2 = sum2 + load(panel.binary, offset + 2 * VECTOR_BYTES)
            sum3 = sum3 + load(panel.binary, offset + 3 * VECTOR_BYTES)
        if group.is_distance:
            sum0 = load(source_ones, j) + row_ones - sum0 - sum0
            sum1 = load(source_ones, j + VECTOR_BYTES) + row_ones - sum1 - sum1
            sum2 = load(source_ones, j + 2 * VECTOR_BYTES) + row_ones - sum2 - sum2
            sum3 = load(source_ones, j + 3 * VECTOR_BYTES) + row_ones - sum3 - sum3
        store(out, j, sum0)
        store(out, j + VECTOR_BYTES, sum1)
        store(out, j + 2 * VECTOR_BYTES, sum2)
        store(out, j + 3 * VECTOR_BYTES, sum3)


@compile_inline
def _fill_scaled_binary(
    group: Any, rows: PackedRows, row: int, panel: Panel, span: Any, out: Any
) -> None:
    """Sum the scales of the binary features that are 1 in both rows: one term per one-hot group."""
    start = np.uint64(rows.indptr[group.partition, row])
    stop = np.uint64(rows.indptr[group.partition, row + 1])
    lane_count = count_lanes(out)
    is_quadratic = (group.metric_code == SQUARED_EUCLIDEAN) | (group.metric_code == DOT)
    for j in range(0, span[1] - span[0], 4 * lane_count):
        sum0 = sum1 = sum2 = sum3 = broadcast_like(out, 0)
        position = (span[0] + j) % BINARY_BLOCK_SIZE
        block_offset = (span[0] + j - position) * panel.binary.shape[1] + position
        for entry in range(start, stop):
            offset = block_offset + rows.indices[entry] * BINARY_BLOCK_SIZE
            value = rows.values[entry]
            scale = value * value if is_quadratic else value
            sum0 = sum0 + load_bytes(panel.binary, offset, out) * scale
            sum1 = sum1 + load_bytes(panel.binary, offset + lane_count, out) * scale
            sum2 = sum2 + load_bytes(panel.binary, offset + 2 * lane_count, out) * scale
            sum3 = sum3 + load_bytes(panel.binary, offset + 3 * lane_count, out) * scale
        store(out, j, sum0)
        store(out, j + lane_count, sum1)
        store(out, j + 2 * lane_count, sum2)
        store(out, j + 3 * lane_count, sum3)


@compile_inline
def _fill_overlaps(
    group: Any, rows: PackedRows, row: int, panel: Panel, count: int, out: Any
) -> None:
    """Sum the overlaps of `row` with each source, by the inverted index."""
    for j in range(0, count, count_lanes(out)):
        store(out, j, broadcast_like(out, 0))
    if group.metric_code == SQUARED_EUCLIDEAN or group.metric_code == DOT:
        _add_overlaps(DOT, group.partition, rows, row, panel, out)
    elif group.metric_code == MANHATTAN:
        _add_overlaps(MANHATTAN, group.partition, rows, row, panel, out)
    else:
        _add_overlaps(group.metric_code, group.partition, rows, row, panel, out)


@compile_inline
def _add_sparse(
    group: Any, rows: PackedRows, row: int, panel: Panel, span: Any, out: Any, workspace: Any
) -> None:
    count, lane_count = span[1] - span[0], count_lanes(out)
    row_norm = rows.norms[group.partition, row]
    norm_offset = group.partition * panel.width + span[0]
    factor, lower_bound = (-2.0, 0.0) if group.is_distance else (1.0, -np.inf)
    is_sparse_only = group.start == group.stop
    if group.sparse_format == BINARY:
        _fill_binary(group, rows, row, panel, span, workspace.levels[0])
        for j in range(0, count, lane_count):
            value = load_bytes(workspace.levels, j, out)
            store(out, j, value if is_sparse_only else value + load(out, j))
        return
    overlaps = workspace.overlaps
    if group.sparse_format == SCALED_BINARY:
        _fill_scaled_binary(group, rows, row, panel, span, overlaps)
    else:
        _fill_overlaps(group, rows, row, panel, count, overlaps)
    for j in range(0, count, lane_count):
        value = load(panel.norms, norm_offset + j) + row_norm + load(overlaps, j) * factor
        value = maximum(value, lower_bound)
        store(out, j, value if is_sparse_only else value + load(out, j))


@compile_inline
def compute_metrics(
    group: Any, rows: PackedRows, targets: np.ndarray, panel: Panel, span: Any, workspace: Any
) -> None:
    """Set `workspace.values[i, j]` to metric(targets[i], source span[0] + j), up to span[1].

    There are at most four targets. A group with `uses_levels` sets `workspace.levels` instead. The
    span starts at a multiple of PADDING, or of BINARY_BLOCK_SIZE for binary features. With an
    inverted index, it must cover the panel.
    """
    out = workspace.values
    if group.metric_code == PRECOMPUTED:
        for i in range(len(targets)):
            gram_row = rows.gram[targets[i], group.start :]
            sources = panel.sources[span[0] : span[1]]
            for j in range(len(sources)):
                out[i, j] = gram_row[np.uint64(sources[j])]
            for j in range(len(sources), span[1] - span[0]):
                out[i, j] = 0
        return
    if group.uses_levels:
        for i in range(len(targets)):
            _fill_binary(group, rows, targets[i], panel, span, workspace.levels[i])
        return
    if group.start < group.stop:
        _dispatch_dense(group, rows, targets, panel, span, out)
    if group.sparse_format:
        for i in range(len(targets)):
            _add_sparse(group, rows, targets[i], panel, span, out[i], workspace)


@compile_cached
def add_diagonal_metrics(
    groups: np.ndarray, rows: PackedRows, targets: np.ndarray, out: np.ndarray
) -> None:
    """Add metric(x, x) to `out[group, target]`."""
    for group_index in range(len(groups)):
        group = groups[group_index]
        for i in range(0 if group.is_distance else len(targets)):
            row, total = targets[i], 0.0
            if group.metric_code == PRECOMPUTED:
                total = rows.gram[row, group.start + row]
            for column in range(group.start, group.stop):
                x = np.float64(rows.dense[row, column])
                total += x * x if group.metric_code == DOT else x
            if group.sparse_format:
                partition = group.partition
                for entry in range(rows.indptr[partition, row], rows.indptr[partition, row + 1]):
                    x = np.float64(rows.values[entry])
                    total += x * x if group.metric_code == DOT else x
            out[group_index, i] += total
