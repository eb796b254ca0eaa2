"""Linear-time products with smooth kernels of one column, by series expansion.

On an interval, such a kernel equals Σ cₐᵦ·Tₐ(x)·Tᵦ(z) to rounding error for a few dozen polynomials
T: Chebyshev polynomials for Gaussian kernels, and monomials for polynomial kernels. The sources
enter only through their moments Σⱼ βⱼ·Tᵦ(xⱼ), which all kernels on the column share.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.jit.decorators import compile_cached, compile_inline
from kernmill_solver.jit.simd import broadcast_like, count_lanes, load, store, sum_lanes
from kernmill_solver.kernels.cpu.lookup_tables import partition_by_parameters
from kernmill_solver.kernels.definitions import DOT, EXP, POLYNOMIAL, SQUARED_EUCLIDEAN

_MAX_KERNELS_PER_COLUMN = 64  # beyond this, lookup tables are faster
_MAX_ORDER = 160
_MAX_DEGREE = 16
_MIN_GRAM_CELLS = 2e5  # over all the kernels of a family
_TILE_ROWS = 32  # four float64 vectors


@dataclass
class SeriesFamily:
    """Single-column groups whose kernels have equal parameters."""

    group_indices: np.ndarray
    term_indices: np.ndarray  # (n_groups, n_kernels)
    parameters: np.ndarray  # (n_kernels,), as terms
    orders: np.ndarray  # (n_kernels,): the number of polynomials
    dense: np.ndarray
    columns: np.ndarray  # (n_groups,), into `dense`
    centers: np.ndarray
    radius: float

    @property
    def is_gaussian(self) -> bool:
        return bool(self.parameters["profile"][0] == EXP)

    @cached_property
    def values(self) -> np.ndarray:
        """The columns, of shape (n_groups, n_rows), scaled to [−1, 1] for Gaussian kernels."""
        return np.ascontiguousarray((self.dense[:, self.columns] - self.centers).T / self.radius)

    @cached_property
    def coefficients(self) -> list[np.ndarray]:
        """Each kernel's matrix c, of shape (order, order)."""
        pairs = zip(self.parameters, self.orders.tolist(), strict=True)
        if self.is_gaussian:
            return [_expand_gaussian(term, order, self.radius) for term, order in pairs]
        return [_expand_polynomial(term, order) for term, order in pairs]

    def estimate_cost(self, row_count: int) -> float:
        """Return the cost of a product with `row_count` sources and targets in total."""
        return 2e5 + 0.5 * row_count * len(self.group_indices) * float(self.orders.max())


class Series(NamedTuple):
    """The products Σₐ factors[group, k, a]·Tₐ(values[group, row]), over a < orders[k]."""

    values: np.ndarray
    factors: np.ndarray
    orders: np.ndarray
    output_indices: np.ndarray  # (n_groups, n_kernels)
    is_chebyshev: bool


def _expand_gaussian(term: Any, order: int, radius: float) -> np.ndarray:
    angles = np.pi * (np.arange(order) + 0.5) / order
    transform = np.cos(np.arange(order)[:, None] * angles) * (2 / order)
    transform[0] /= 2
    nodes = radius * np.cos(angles)
    return transform @ np.exp(-term["gamma"] * (nodes[:, None] - nodes) ** 2) @ transform.T


def _expand_polynomial(term: Any, order: int) -> np.ndarray:
    powers = np.arange(order)
    binomials = [math.comb(order - 1, power) for power in range(order)]
    return np.diag(binomials * term["gamma"] ** powers * term["coef0"] ** powers[::-1])


def _compute_gaussian_orders(gamma: Any, radius: Any, is_float64: bool) -> np.ndarray:
    """The a-th coefficient is about exp(−a² / (4·gamma·radius²)), and larger for small a."""
    slope, min_order = (11.6, 11) if is_float64 else (8.4, 5)
    return np.ceil(slope * radius * np.sqrt(gamma) + min_order)


def find_series_families(
    groups: np.ndarray, terms: np.ndarray, dense: np.ndarray
) -> list[SeriesFamily]:
    """Return the families that are large enough for a series to save time."""
    kernel_counts = groups["last"] - groups["first"]
    is_candidate = (groups["stop"] - groups["start"] == 1) & (groups["sparse_format"] == 0)
    is_candidate &= kernel_counts <= _MAX_KERNELS_PER_COLUMN
    if len(dense) ** 2 * kernel_counts[is_candidate].sum() < _MIN_GRAM_CELLS:
        return []
    families, candidates, metrics = [], is_candidate.nonzero()[0], groups["metric_code"]
    for members, term_indices, parameters in partition_by_parameters(
        groups, terms, candidates, metrics[candidates]
    ):
        if len(dense) ** 2 * term_indices.size < _MIN_GRAM_CELLS:
            continue
        metric, gamma = metrics[members[0]], parameters["gamma"]
        if metric == SQUARED_EUCLIDEAN and (parameters["profile"] == EXP).all():
            values, is_float64 = dense[:, groups["start"][members]], dense.dtype == np.float64
            minima, maxima = values.min(0).astype(np.float64), values.max(0).astype(np.float64)
            radii = (maxima - minima) / 2
            is_narrow = _compute_gaussian_orders(gamma.max(), radii, is_float64) <= _MAX_ORDER
            if not radii[is_narrow].any():
                continue
            members, term_indices = members[is_narrow], term_indices[is_narrow]
            centers, radius = (minima + radii)[is_narrow], radii[is_narrow].max()
            orders = _compute_gaussian_orders(gamma, radius, is_float64).astype(np.int64)
        elif metric == DOT and (parameters["profile"] == POLYNOMIAL).all():
            if parameters["degree"].max() > _MAX_DEGREE:
                continue
            centers, radius, orders = np.zeros(len(members)), 1.0, parameters["degree"] + 1
        else:
            continue
        columns = groups["start"][members]
        families.append(
            SeriesFamily(members, term_indices, parameters, orders, dense, columns, centers, radius)
        )
    return families


@compile_inline
def _evaluate_polynomials(
    values: np.ndarray, rows: np.ndarray, is_chebyshev: bool, out: np.ndarray
) -> None:
    """Set `out[a, i]` to Tₐ(values[rows[i]]) by the three-term recurrence, for one tile of rows."""
    for i in range(_TILE_ROWS):
        out[0, i], out[1, i] = 1.0, values[rows[i]] if i < len(rows) else 0.0
    first_factor, second_factor = (2.0, 1.0) if is_chebyshev else (1.0, 0.0)
    for a in range(2, len(out)):
        for i in range(0, _TILE_ROWS, count_lanes(out)):
            offset = a * _TILE_ROWS + i
            product = load(out, _TILE_ROWS + i) * first_factor * load(out, offset - _TILE_ROWS)
            store(out, offset, product - load(out, offset - 2 * _TILE_ROWS) * second_factor)


@compile_cached
def _add_moments(
    values: np.ndarray, rows: np.ndarray, beta: np.ndarray, is_chebyshev: bool, out: np.ndarray
) -> None:
    """Add Σⱼ βⱼ·Tₐ(xⱼ) to `out[group, a]`. `beta` is zero-padded."""
    tile = np.empty((out.shape[1], _TILE_ROWS))
    for group in range(len(values)):
        for start in range(0, len(rows), _TILE_ROWS):
            _evaluate_polynomials(
                values[group], rows[start : start + _TILE_ROWS], is_chebyshev, tile
            )
            for a in range(len(tile)):
                total = broadcast_like(beta, 0)
                for i in range(0, _TILE_ROWS, count_lanes(beta)):
                    total = total + load(tile, a * _TILE_ROWS + i) * load(beta, start + i)
                out[group, a] += sum_lanes(total)


@compile_cached
def add_series_values(series: Series, rows: np.ndarray, out: np.ndarray) -> None:
    """Add the series' values at `rows` to `out[row, output]`."""
    values, factors, orders, output_indices, is_chebyshev = series
    tile, results = np.empty((factors.shape[2], _TILE_ROWS)), np.empty(_TILE_ROWS)
    lane_count = count_lanes(factors)
    for start in range(0, len(rows), _TILE_ROWS):
        tile_rows = rows[start : start + _TILE_ROWS]
        for group in range(len(values)):
            _evaluate_polynomials(values[group], tile_rows, is_chebyshev, tile)
            for k in range(factors.shape[1]):
                sum0 = sum1 = sum2 = sum3 = broadcast_like(results, 0)
                for a in range(np.uint64(orders[k])):
                    factor, offset = factors[group, k, a], np.int64(a) * _TILE_ROWS
                    sum0 = sum0 + load(tile, offset) * factor
                    sum1 = sum1 + load(tile, offset + lane_count) * factor
                    sum2 = sum2 + load(tile, offset + 2 * lane_count) * factor
                    sum3 = sum3 + load(tile, offset + 3 * lane_count) * factor
                store(results, 0, sum0)
                store(results, lane_count, sum1)
                store(results, 2 * lane_count, sum2)
                store(results, 3 * lane_count, sum3)
                out_column = out[start:, output_indices[group, k]]
                for i in range(len(tile_rows)):
                    out_column[i] += results[i]


def build_series(
    family: SeriesFamily,
    terms: np.ndarray,
    sources: np.ndarray,
    beta: np.ndarray,
    has_single_output: bool,
) -> Series:
    """Expand the family's products with `beta`, using the weights and outputs of `terms`."""
    orders = family.orders
    moments = np.zeros((len(family.group_indices), orders.max()))
    padded_beta = np.concatenate((beta, np.zeros(_TILE_ROWS)))
    _add_moments(family.values, sources, padded_beta, family.is_gaussian, moments)
    factors = np.zeros((*family.term_indices.shape, moments.shape[1]))
    for k, coefficients in enumerate(family.coefficients):
        factors[:, k, : len(coefficients)] = moments[:, : len(coefficients)] @ coefficients
    factors *= terms["weight"][family.term_indices][..., None]
    if has_single_output:
        factors, orders = factors.sum(axis=1, keepdims=True), orders.max(keepdims=True)
    output_indices = terms["output"][family.term_indices]
    return Series(family.values, factors, orders, output_indices, family.is_gaussian)
