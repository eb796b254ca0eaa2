"""Lookup tables, which make many kernels of one pairwise term cost about as much as one.

Each kernel is expanded in a basis that its group shares. On binary features there is one basis
function per level (an integer value of the metric), which is exact. Otherwise the basis is a cubic
spline on geometrically growing intervals, accurate to float32 precision. A weighted sum of kernels
is then one lookup, and the sums of coefficients per basis function give every kernel's product.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernmill_solver.jit.simd import REGISTER_LEVELS
from kernmill_solver.kernels.cpu.metrics import BINARY, PADDING, PackedRows
from kernmill_solver.kernels.cpu.tiles import LEVEL_TABLE, SPLINE_TABLE, apply_profiles
from kernmill_solver.kernels.definitions import IS_EXPONENTIAL, SQUARED_EUCLIDEAN, USES_SQRT

_MIN_KERNELS = 3
_MAX_OCTAVES = 48
_INTERVAL_BITS, _PRECISE_INTERVAL_BITS = 3, 7
# Chebyshev nodes, stretched to the ends of an interval so that the spline is continuous.
_NODES = (1 - np.cos(np.pi * (np.arange(4) + 0.5) / 4) / np.cos(np.pi / 8)) / 2
_NODES[0] = 0.0
_VALUES_TO_CUBIC = np.linalg.inv(np.vander(_NODES, increasing=True)).T


class Grid(NamedTuple):
    """The `size` metric values t at which a table is sampled.

    A spline's argument is 1 + scale·t, or 1 + scale·√t with `uses_sqrt`. Each octave of the
    argument has 2^interval_bits intervals.
    """

    mode: int
    size: int
    interval_bits: int = 0
    uses_sqrt: bool = False
    scale: float = 0.0
    max_argument: float = 0.0

    def compute_nodes(self) -> np.ndarray:
        if self.mode == LEVEL_TABLE:
            return np.arange(self.size, dtype=np.float64)
        intervals_per_octave = 1 << self.interval_bits
        octave, interval = np.divmod(np.arange(self.size // 4), intervals_per_octave)
        argument = 2.0 ** octave[:, None] * (
            1 + (interval[:, None] + _NODES) / intervals_per_octave
        )
        return ((argument.ravel() - 1) / self.scale) ** (2 if self.uses_sqrt else 1)


class LookupTable(NamedTuple):
    """Groups whose kernels have equal parameters, and those kernels in the basis of `grid`."""

    grid: Grid
    group_indices: np.ndarray
    term_indices: np.ndarray  # (n_groups, n_kernels)
    coefficients: np.ndarray  # (n_kernels, grid.size)


def _compute_coefficients(
    grid: Grid, terms: np.ndarray, output_count: int, group: np.ndarray
) -> np.ndarray:
    """Expand `terms` in the basis of `grid`, summed by output."""
    nodes = np.zeros((1, -(-grid.size // PADDING) * PADDING))
    nodes[0, : grid.size] = grid.compute_nodes()
    group = group.copy()
    group["first"], group["last"] = 0, len(terms)
    values = np.zeros((output_count, nodes.shape[1]))
    apply_profiles(group, terms, nodes, values)
    values = np.ascontiguousarray(values[:, : grid.size])
    if grid.mode == LEVEL_TABLE:
        return values
    return (values.reshape(-1, 4) @ _VALUES_TO_CUBIC).reshape(output_count, -1)


def pack_level_tables(values: np.ndarray) -> np.ndarray:
    """Convert tables of shape (n_tables, n_levels) to the format of `simd.gather_levels`."""
    table_count, level_count = values.shape
    low_levels = np.zeros((table_count, REGISTER_LEVELS), values.dtype)
    low_levels[:, :level_count] = values[:, :REGISTER_LEVELS]
    pairs = np.zeros((table_count, level_count, 256, 2), values.dtype)
    pairs[:, :, :level_count, 0] = values[:, None, :]
    pairs[..., 1] = values[:, :, None]
    return np.hstack((low_levels, pairs.reshape(table_count, -1)))


def _build_spline_grid(terms: np.ndarray, max_distance: float, interval_bits: int) -> Grid | None:
    """Return a grid up to `max_distance`, or None if no kernel decays or the range is too wide."""
    profiles, gamma = terms["profile"], terms["gamma"]
    uses_sqrt = bool(USES_SQRT[profiles].any())
    rates = np.where(~USES_SQRT[profiles] & uses_sqrt, np.sqrt(np.abs(gamma)), gamma)
    rates = rates[IS_EXPONENTIAL[profiles]]
    if len(rates) == 0:
        return None
    scale, interval_bits = float(rates.max()), interval_bits + uses_sqrt
    octaves = math.log2(2 + scale * (math.sqrt(max_distance) if uses_sqrt else max_distance))
    if not octaves <= _MAX_OCTAVES:
        return None
    octaves = math.ceil(octaves + 1e-3)
    size, max_argument = (4 * octaves) << interval_bits, 2.0**octaves * (1 - 1e-6)
    return Grid(SPLINE_TABLE, size, interval_bits, uses_sqrt, scale, max_argument)


def build_precise_spline(group: np.ndarray, terms: np.ndarray) -> tuple[Grid, np.ndarray] | None:
    """Tabulate a sum of many exponential kernels at any distance, to 1e-11 of their weights."""
    terms = terms[terms["weight"] != 0]
    if len(terms) <= _MIN_KERNELS or not IS_EXPONENTIAL[terms["profile"]].all():
        return None
    # exp(−36) is float64's precision.
    max_distance = ((36 / terms["gamma"]) ** (1 + USES_SQRT[terms["profile"]])).max()
    grid = _build_spline_grid(terms, max_distance, _PRECISE_INTERVAL_BITS)
    return None if grid is None else (grid, _compute_coefficients(grid, terms, 1, group))


def _estimate_max_distances(groups: np.ndarray, rows: PackedRows) -> np.ndarray:
    """Return an upper bound on each group's distance between any two rows."""
    spread = rows.dense.max(axis=0).astype(np.float64) - rows.dense.min(axis=0)
    ranges, squared_ranges = spread.tolist(), (spread**2).tolist()
    max_distances = np.zeros(len(groups))
    fields = groups[["metric_code", "is_distance", "start", "stop", "sparse_format", "partition"]]
    for index, (metric, is_distance, start, stop, sparse_format, partition) in enumerate(
        fields.tolist()
    ):
        if is_distance:
            summands = squared_ranges if metric == SQUARED_EUCLIDEAN else ranges
            max_distances[index] = sum(summands[start:stop])
            if sparse_format:
                max_distances[index] += 4 * rows.norms[partition, :-1].max()
    return max_distances


def partition_by_parameters(
    groups: np.ndarray, terms: np.ndarray, group_indices: np.ndarray, keys: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Partition `group_indices` into classes with equal `keys` and equal kernel parameters.

    Yields
    ------
    group_indices : ndarray of shape (n_groups,)
    term_indices : ndarray of shape (n_groups, n_kernels)
    parameters : ndarray of shape (n_kernels,) and dtype TERM_DTYPE
    """
    parameters = terms.copy()
    parameters["source"], parameters["weight"], parameters["output"] = 0, 1.0, 0
    raw_bytes, item_size = parameters.tobytes(), parameters.itemsize
    starts, stops = groups["first"], groups["last"]
    classes: dict[tuple[int, bytes], list[int]] = {}
    records = np.array((group_indices, keys, starts[group_indices], stops[group_indices])).T
    for index, key, start, stop in records.tolist():
        classes.setdefault((key, raw_bytes[start * item_size : stop * item_size]), []).append(index)
    for members in classes.values():
        term_indices = starts[members][:, None] + np.arange(stops[members[0]] - starts[members[0]])
        yield np.array(members), term_indices, parameters[term_indices[0]]


def build_lookup_tables(
    groups: np.ndarray,
    terms: np.ndarray,
    rows: PackedRows,
    level_counts: list[int],
    allow_splines: bool,
) -> list[LookupTable]:
    """Build the tables that save time. `level_counts` has one entry per sparse partition."""
    kernel_counts = groups["last"] - groups["first"]
    is_binary = (groups["sparse_format"] == BINARY) & (groups["start"] == groups["stop"])
    is_faster = (kernel_counts >= _MIN_KERNELS) | (is_binary & (groups["structure"] == 0))
    is_possible = is_binary | (allow_splines & (groups["is_distance"] != 0))
    candidates = np.flatnonzero(is_faster & is_possible)
    if len(candidates) == 0:
        return []
    max_distances = _estimate_max_distances(groups, rows) if allow_splines else None
    sizes = np.where(is_binary, np.array([*level_counts, 0])[groups["partition"]], 0)
    tables = []
    for members, term_indices, parameters in partition_by_parameters(
        groups, terms, candidates, sizes[candidates]
    ):
        parameters["output"] = np.arange(len(parameters))
        grid: Grid | None = Grid(LEVEL_TABLE, int(sizes[members[0]]))
        if not is_binary[members[0]] and max_distances is not None:
            grid = _build_spline_grid(parameters, max_distances[members].max(), _INTERVAL_BITS)
        if grid is not None:
            coefficients = _compute_coefficients(grid, parameters, len(parameters), groups[:1])
            tables.append(LookupTable(grid, members, term_indices, coefficients))
    return tables
