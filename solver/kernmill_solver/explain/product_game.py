"""Shapley values of a sum of products, in compiled code.

A kernel exp(−γ·distance) is a product with one factor for each player, a group of columns. Let aⱼ
be player j's factor at the explained row, and bⱼ its mean over the background rows. If each absent
player is drawn from the background independently, a coalition's value is the product of its
members' a and the others' b. Owen's multilinear extension then gives the Shapley value

    φⱼ = (aⱼ − bⱼ) ∫₀¹ Πₗ≠ⱼ (bₗ + t·(aₗ − bₗ)) dt

References
----------
G. Owen, "Multilinear Extensions of Games", Management Science 18, 1972.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.explain.quadrature import LegendreRules, get_legendre_rules
from kernmill_solver.jit.decorators import compile_cached, compile_inline
from kernmill_solver.jit.simd import (
    absolute,
    broadcast_like,
    exp2,
    load,
    maximum,
    reduce_max,
    store,
    sum_lanes,
)
from kernmill_solver.jit.vectors import VECTOR_BYTES
from kernmill_solver.kernels.cpu.metrics import compute_summand
from kernmill_solver.kernels.definitions import PairwiseMetric
from kernmill_solver.kernels.operator import CancellationCheck

LANES = VECTOR_BYTES // 8
_MAX_CHUNK_BLOCKS = 128
_MAX_CHUNK_FACTORS = 2**18
_MAX_FACTORS_PER_CALL = 2**23
_MAX_PARTIAL_SUM_CELLS = 2**22
_MIN_PARALLEL_FACTORS = 2**16
_NEGLIGIBLE_EXPONENT = -80


class _SupportChunk(NamedTuple):
    """Some support vectors, in blocks that fill a SIMD vector. Padding has the coefficient 0."""

    values: np.ndarray  # (n_blocks, n_columns, LANES)
    coefficients: np.ndarray  # (n_blocks, n_components, LANES)
    metric: int
    player_starts: np.ndarray  # (n_players + 1,), into the columns
    rates: np.ndarray  # (n_components,): a factor is 2^(rate·distance)


class ProductGame:
    """The Shapley values of f(x) = Σₖ Σᵢ coefficients[k, i]·exp(−gammas[k]·metric(x, support[i])).

    Parameters
    ----------
    metric : PairwiseMetric
        A distance.
    support : ndarray of shape (n_support, n_columns)
    players : ndarray of shape (n_columns,)
        The non-decreasing label of each column's player.
    gammas : ndarray of shape (n_components,)
        In increasing order.
    coefficients : ndarray of shape (n_components, n_support)
    background : ndarray of shape (n_background, n_columns)
    tolerance : float
        A bound on the sum of a row's absolute quadrature errors.
    max_cache_bytes : int, default=0
        The means over `background` are kept between calls, as far as they fit in this.

    Attributes
    ----------
    players : ndarray of shape (n_players,)
        The distinct labels.
    nbytes : int
        The memory in use after the first call.
    """

    def __init__(
        self,
        metric: PairwiseMetric,
        support: np.ndarray,
        players: np.ndarray,
        gammas: np.ndarray,
        coefficients: np.ndarray,
        background: np.ndarray,
        tolerance: float,
        max_cache_bytes: int = 0,
    ) -> None:
        self.players, starts = np.unique(players, return_index=True)
        self._background = np.ascontiguousarray(background)
        self._rules = get_legendre_rules(len(starts))
        self._tolerance = tolerance / coefficients.size
        self._n_support = len(support)
        values, blocked_coefficients = _pack_blocks(support), _pack_blocks(coefficients.T)
        block_factors = len(gammas) * len(starts) * LANES
        size = min(max(1, _MAX_CHUNK_FACTORS // block_factors), _MAX_CHUNK_BLOCKS)
        shared = (int(metric), np.append(starts, len(players)), -gammas / math.log(2))
        self._chunks = [
            _SupportChunk(values[i : i + size], blocked_coefficients[i : i + size], *shared)
            for i in range(0, len(values), size)
        ]
        self._chunk_factors = block_factors * min(size, len(values))
        self._cached_means: dict[int, np.ndarray] = {}
        self._n_cached = min(len(self._chunks), max_cache_bytes // (8 * self._chunk_factors))
        cache_bytes = 8 * self._chunk_factors * self._n_cached
        self.nbytes = values.nbytes + blocked_coefficients.nbytes + cache_bytes

    def compute_values(self, rows: np.ndarray, check_cancelled: CancellationCheck) -> np.ndarray:
        """Return the Shapley values of `rows`, of shape (n_rows, n_players)."""
        rows = np.ascontiguousarray(rows)
        values = np.empty((len(rows), len(self.players)))
        size = max(1, _MAX_PARTIAL_SUM_CELLS // (len(self.players) * len(self._chunks)))
        for start in range(0, len(rows), size):
            results = self._solve_chunks(rows[start : start + size], -1, check_cancelled)
            values[start : start + size] = sum(partial_sums for partial_sums, _ in results)
        return values

    def compute_factor_weights(
        self, row: np.ndarray, player: int, check_cancelled: CancellationCheck
    ) -> np.ndarray:
        """Return the weights w for which the Shapley value of `player` is Σ w·(a − b).

        The game with the coefficients w and only that player's columns divides its value among
        them, which gives their Owen values. The shape is that of `coefficients`.
        """
        index = int(np.searchsorted(self.players, player))
        results = self._solve_chunks(row[None], index, check_cancelled)
        weights = np.concatenate([chunk_weights for _, chunk_weights in results]).swapaxes(0, 1)
        return weights.reshape(len(weights), -1)[:, : self._n_support]

    def _solve_chunks(
        self, rows: np.ndarray, weighted_player: int, check_cancelled: CancellationCheck
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each chunk's part of the values, and its factor weights for `weighted_player`."""
        batch_size = max(1, _MAX_FACTORS_PER_CALL // self._chunk_factors)

        def solve_chunk(index: int) -> tuple[np.ndarray, np.ndarray]:
            check_cancelled()
            chunk, means = self._chunks[index], self._get_means(index)
            values = np.empty((len(rows), len(self.players)))
            weights = np.zeros(chunk.coefficients.shape)
            arguments = (chunk, means, self._rules, self._tolerance, weighted_player, weights)
            for start in range(0, len(rows), batch_size):
                check_cancelled()
                span = slice(start, start + batch_size)
                _fill_shapley_values(*arguments, rows[span], values[span])
            return values, weights

        indices = range(len(self._chunks))
        if len(rows) * self._chunk_factors * len(indices) < _MIN_PARALLEL_FACTORS:
            return list(map(solve_chunk, indices))
        return map_in_parallel(solve_chunk, indices)

    def _get_means(self, index: int) -> np.ndarray:
        """Return b, of shape (n_blocks, n_components, n_players, LANES)."""
        means = self._cached_means.get(index)
        if means is None:
            chunk = self._chunks[index]
            means = np.zeros((len(chunk.values), len(chunk.rates), len(self.players), LANES))
            _add_factors(chunk, self._background, means)
            means /= len(self._background)
            if index < self._n_cached:
                self._cached_means[index] = means
        return means


def _pack_blocks(matrix: np.ndarray) -> np.ndarray:
    """Convert (n_rows, n_columns) to (n_blocks, n_columns, LANES), padding with zero rows."""
    padded = np.zeros((-(-len(matrix) // LANES) * LANES, matrix.shape[1]))
    padded[: len(matrix)] = matrix
    return np.ascontiguousarray(padded.reshape(-1, LANES, matrix.shape[1]).swapaxes(1, 2))


@compile_inline
def _compute_distance(chunk: _SupportChunk, block: int, player: int, row: np.ndarray) -> Any:
    """Return the player's part of the distance from `row` to each support vector of a block."""
    distance = broadcast_like(row, 0)
    for column in range(chunk.player_starts[player], chunk.player_starts[player + 1]):
        support = load(chunk.values, (block * len(row) + column) * LANES)
        distance = distance + compute_summand(chunk.metric, row[column], support)
    return distance


@compile_cached
def _add_factors(chunk: _SupportChunk, rows: np.ndarray, totals: np.ndarray) -> None:
    """Add the factors at each of `rows` to `totals`."""
    block_count, component_count, player_count, _ = totals.shape
    for block in range(block_count):
        for player in range(player_count):
            for row in range(len(rows)):
                distance = _compute_distance(chunk, block, player, rows[row])
                min_distance = -reduce_max(0 - distance) if component_count > 1 else 0.0
                for component in range(component_count):
                    if chunk.rates[component] * min_distance < _NEGLIGIBLE_EXPONENT:
                        break
                    offset = ((block * component_count + component) * player_count + player) * LANES
                    factor = exp2(distance * chunk.rates[component])
                    store(totals, offset, load(totals, offset) + factor)


@compile_inline
def _fill_differences(
    distances: np.ndarray, rate: float, means: np.ndarray, differences: np.ndarray
) -> tuple[Any, float]:
    """Store each player's a − b. Return Π max(a, b), and the largest Σ |a − b| / max(a, b)."""
    bound, variation = broadcast_like(means, 1), broadcast_like(means, 0)
    for offset in range(0, means.size, LANES):
        factor, mean = exp2(load(distances, offset) * rate), load(means, offset)
        store(differences, offset, factor - mean)
        bound = bound * maximum(factor, mean)
        variation = variation + absolute(factor - mean) / maximum(factor, mean)
    return bound, reduce_max(variation)


@compile_inline
def _select_rule(rules: LegendreRules, variation: float, relative_tolerance: float) -> int:
    """Return the index of the smallest rule that is accurate enough."""
    log_tolerance, rule = math.log(relative_tolerance), 0
    while (
        rule < len(rules.log_errors) - 1
        and rules.log_errors[rule] + variation * rules.log_error_slopes[rule] > log_tolerance
    ):
        rule += 1
    return rule


@compile_inline
def _add_other_products(
    means: np.ndarray,
    differences: np.ndarray,
    node: float,
    weight: Any,
    prefixes: np.ndarray,
    integrals: np.ndarray,
) -> None:
    """Add to each player's integral `weight` times the other players' factors at t = `node`."""
    product = weight
    for offset in range(0, means.size, LANES):
        store(prefixes, offset, product)
        product = product * (load(means, offset) + load(differences, offset) * node)
    product = broadcast_like(means, 1)
    for offset in range(means.size - LANES, -1, -LANES):
        store(integrals, offset, load(integrals, offset) + load(prefixes, offset) * product)
        product = product * (load(means, offset) + load(differences, offset) * node)


@compile_cached
def _fill_shapley_values(
    chunk: _SupportChunk,
    all_means: np.ndarray,
    rules: LegendreRules,
    tolerance: float,
    weighted_player: int,
    factor_weights: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill `values`, and `factor_weights` unless `weighted_player` is −1.

    `tolerance` bounds the total error of each support vector and component.
    """
    block_count, component_count, player_count, _ = all_means.shape
    scratch = np.zeros((5, player_count * LANES))
    distances, differences, prefixes = scratch[0], scratch[1], scratch[2]
    integrals, totals = scratch[3], scratch[4]
    for row in range(len(rows)):
        for block in range(block_count):
            for player in range(player_count):
                store(distances, player * LANES, _compute_distance(chunk, block, player, rows[row]))
            first_offset = block * component_count * LANES
            max_coefficients = broadcast_like(rows, 0)
            for offset in range(first_offset, first_offset + component_count * LANES, LANES):
                magnitudes = absolute(load(chunk.coefficients, offset))
                max_coefficients = maximum(max_coefficients, magnitudes)
            for component in range(component_count):
                means, rate = all_means[block, component], chunk.rates[component]
                bound, variation = _fill_differences(distances, rate, means, differences)
                # `bound` decreases with gamma, so all later components are negligible too.
                if reduce_max(max_coefficients * bound) * player_count <= tolerance:
                    break
                coefficients = load(chunk.coefficients, first_offset + component * LANES)
                magnitude = reduce_max(absolute(coefficients) * bound) * max(variation, 1.0)
                rule = _select_rule(rules, variation, tolerance / magnitude)
                for index in range(rules.starts[rule], rules.starts[rule + 1]):
                    node, weight = rules.nodes[index], coefficients * rules.weights[index]
                    _add_other_products(means, differences, node, weight, prefixes, integrals)
                if weighted_player >= 0:
                    weights = load(integrals, weighted_player * LANES)
                    store(factor_weights, first_offset + component * LANES, weights)
                for offset in range(0, means.size, LANES):
                    product = load(integrals, offset) * load(differences, offset)
                    store(totals, offset, load(totals, offset) + product)
                    store(integrals, offset, broadcast_like(rows, 0))
        for player in range(player_count):
            values[row, player] = sum_lanes(load(totals, player * LANES))
            store(totals, player * LANES, broadcast_like(rows, 0))
