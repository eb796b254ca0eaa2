"""Shapley values by feature for the kernels that are functions of a distance over many features."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from kernmill_solver.common.types import Matrix
from kernmill_solver.explain.product_game import ProductGame
from kernmill_solver.explain.quadrature import ExponentialMixture, build_mixture
from kernmill_solver.kernels.definitions import SQRT
from kernmill_solver.kernels.operator import CancellationCheck
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.tables.matrix import take_columns, to_dense

_MAX_CACHE_BYTES = 2**27
_MIN_PRECISION, _MAX_PRECISION = 1e-13, 1e-7
# A perceptron kernel's mixture is valid up to a distance, which grows by this for outlying rows.
_DISTANCE_BOUND_GROWTH = 1e4
_MAX_DISTANCE = 1e300


class _DistanceKernels:
    """The kernels of one pairwise term, on columns that are sorted by feature and prescaled."""

    def __init__(
        self, machine: KernelMachine, feature_indices: np.ndarray, tolerance: float
    ) -> None:
        (self._pairwise,), self._terms = machine.table
        order = np.argsort(feature_indices[self._pairwise.columns], kind="stable")
        self.columns = self._pairwise.columns[order]
        self.features = feature_indices[self.columns]
        self._factors = self._pairwise.value_factors[order]
        self._beta = machine.coefficients.toarray()[0]
        self._tolerance = tolerance
        self._has_unbounded_kernel = bool((self._terms["profile"] == SQRT).any())

    def _transform_values(self, values: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        """Return the `values` of `self.columns[columns]` as the unscaled metric takes them."""
        if self._pairwise.power is not None:
            values = np.maximum(values, 0) ** self._pairwise.power
        return values * self._factors[columns]

    def _build_mixture(self, diameter: float, max_distance: float) -> ExponentialMixture:
        diameter, max_distance = np.clip([diameter or 1, max_distance or 1], 1e-100, _MAX_DISTANCE)
        ranges = np.where(self._terms["profile"] == SQRT, np.sqrt(max_distance), 1)
        magnitude = np.abs(self._beta).sum() * np.abs(self._terms["weight"]) @ ranges
        precision = np.clip(self._tolerance / magnitude, _MIN_PRECISION, _MAX_PRECISION)
        return build_mixture(self._terms, diameter, max_distance, precision)


class _DenseKernels(_DistanceKernels):
    """Explains dense rows. Every row shares one game, unless it is far from the data."""

    def __init__(
        self,
        machine: KernelMachine,
        feature_indices: np.ndarray,
        tolerance: float,
        background: np.ndarray,
        max_cache_bytes: int,
    ) -> None:
        super().__init__(machine, feature_indices, tolerance)
        self._support, self._background = machine.support, background
        support, background = self._transform_rows(self._support), self._transform_rows(background)
        self._center = support.mean(axis=0)
        # This bounds the squared distance from a support vector to any mix of background rows.
        self._diameter = 2 * float(
            np.square(support - self._center).sum(axis=1).max()
            + np.square(background - self._center).max(axis=0).sum()
        )
        self._game = self._build_game(0, max_cache_bytes)
        self.nbytes = self._game.nbytes

    def add_values(self, X: np.ndarray, out: np.ndarray, check: CancellationCheck) -> None:
        """Add the Shapley values of `X` to `out`, of shape (n_rows, n_features)."""
        rows, levels = self._transform_rows(X), np.zeros(len(X))
        if self._has_unbounded_kernel:
            ratios = 2 * np.square(rows - self._center).sum(axis=1) / (self._diameter or 1)
            out[np.isinf(ratios)] = np.nan  # The kernel overflows.
            levels = np.ceil(np.log(np.maximum(ratios, 1)) / np.log(_DISTANCE_BOUND_GROWTH))
        for level in np.unique(levels):
            game = self._build_game(level) if level else self._game
            indices = np.flatnonzero(levels == level)
            out[np.ix_(indices, game.players)] += game.compute_values(rows[indices], check)

    def _transform_rows(self, X: Matrix) -> np.ndarray:
        return self._transform_values(to_dense(take_columns(X, self.columns)), slice(None))

    def _build_game(self, level: float, max_cache_bytes: int = 0) -> ProductGame:
        """Build the game for rows that add up to growth^`level` diameters to a distance."""
        max_distance = (self._diameter or 1) * (1 + _DISTANCE_BOUND_GROWTH**level)
        gammas, weights = self._build_mixture(self._diameter, max_distance)
        return ProductGame(
            self._pairwise.metric,
            self._transform_rows(self._support),
            self.features,
            gammas,
            np.outer(weights, self._beta),
            self._transform_rows(self._background),
            self._tolerance,
            max_cache_bytes,
        )


class _SparseRow(NamedTuple):
    """A row's game on its non-zero `columns`, which index those of the kernels."""

    row_index: int
    columns: np.ndarray
    values: np.ndarray
    gammas: np.ndarray
    game: ProductGame


class _SparseKernels(_DistanceKernels):
    """Explains sparse rows against the all-zero row, so only their non-zero columns are players."""

    def __init__(
        self, machine: KernelMachine, feature_indices: np.ndarray, tolerance: float
    ) -> None:
        super().__init__(machine, feature_indices, tolerance)
        support = self._transform_rows(machine.support)
        self._support = support.tocsc()
        self._distances_to_zero = abs(support) ** (2 if self._pairwise.metric.is_quadratic else 1)
        self._max_norm = float(self._distances_to_zero.sum(axis=1).max())
        self.nbytes = 24 * support.nnz

    def compute_values(self, X: Matrix, check: CancellationCheck) -> Iterator[tuple]:
        """Yield each row's index, and its features with their Shapley values."""
        for row in self._iter_rows(X):
            yield (
                row.row_index,
                row.game.players,
                row.game.compute_values(row.values[None], check)[0],
            )

    def compute_word_values(
        self, X: Matrix, is_word: np.ndarray, check: CancellationCheck
    ) -> Iterator[tuple]:
        """Yield a row's index, and the matrix columns of one text with their Owen values."""
        is_word = is_word[self.columns]
        for row in self._iter_rows(X) if is_word.any() else ():
            features = self.features[row.columns]
            for feature in np.unique(features[is_word[row.columns]]):
                weights = row.game.compute_factor_weights(row.values, feature, check)
                is_selected = features == feature
                columns = row.columns[is_selected]
                game = self._build_game(columns, columns, row.gammas, weights)
                values = game.compute_values(row.values[None, is_selected], check)[0]
                yield row.row_index, self.columns[columns], values

    def _transform_rows(self, X: Matrix) -> sparse.csr_array:
        rows = sparse.csr_array(take_columns(X, self.columns))
        rows.data = self._transform_values(rows.data, rows.indices)
        return rows

    def _iter_rows(self, X: Matrix) -> Iterator[_SparseRow]:
        rows = self._transform_rows(X)
        for index, (start, stop) in enumerate(pairwise(rows.indptr)):
            columns, values = rows.indices[start:stop], rows.data[start:stop]
            if start == stop:
                continue
            max_distance = 2 * (self._max_norm + values @ values)
            gammas, weights = self._build_mixture(self._max_norm, max_distance)
            # The other columns are 0 in every coalition, so their factor is a constant.
            is_zero = np.ones(len(self.columns))
            is_zero[columns] = 0
            factors = np.exp(np.outer(-gammas, self._distances_to_zero @ is_zero))
            coefficients = factors * np.outer(weights, self._beta)
            game = self._build_game(columns, self.features[columns], gammas, coefficients)
            yield _SparseRow(index, columns, values, gammas, game)

    def _build_game(
        self, columns: np.ndarray, players: np.ndarray, gammas: np.ndarray, coefficients: np.ndarray
    ) -> ProductGame:
        support, zero_row = self._support[:, columns].toarray(), np.zeros((1, len(columns)))
        return ProductGame(
            self._pairwise.metric, support, players, gammas, coefficients, zero_row, self._tolerance
        )


def _split_by_pairwise_term(machine: KernelMachine) -> list[KernelMachine]:
    sources = machine.table.terms["source"]
    return [machine.select_terms(sources == source) for source in np.unique(sources)]


class DenseShapleyValues:
    """The Shapley values of a machine's output, for dense rows.

    An absent feature takes its value in a random row of `background`, independently of the others.
    The sum of a row's absolute errors is below `tolerance`, rounding aside.

    Parameters
    ----------
    machine : KernelMachine
        It has one problem, and only kernels that `find_product_terms` accepts.
    feature_indices : ndarray of shape (n_columns,)
        The feature of each matrix column.
    tolerance : float
    background : ndarray of shape (n_background, n_columns)
    """

    def __init__(
        self,
        machine: KernelMachine,
        feature_indices: np.ndarray,
        tolerance: float,
        background: np.ndarray,
    ) -> None:
        machines = _split_by_pairwise_term(machine)
        cache_bytes = _MAX_CACHE_BYTES // len(machines)
        self._kernels = [
            _DenseKernels(each, feature_indices, tolerance / len(machines), background, cache_bytes)
            for each in machines
        ]
        self.nbytes = sum(kernels.nbytes for kernels in self._kernels)

    def add_values(self, X: np.ndarray, out: np.ndarray, check: CancellationCheck) -> None:
        """Add the values of `X` to `out`, of shape (n_rows, n_features)."""
        for kernels in self._kernels:
            kernels.add_values(X, out, check)


class SparseShapleyValues:
    """Like `DenseShapleyValues`, for sparse rows. An absent feature is 0."""

    def __init__(
        self, machine: KernelMachine, feature_indices: np.ndarray, tolerance: float
    ) -> None:
        machines = _split_by_pairwise_term(machine)
        self._kernels = [
            _SparseKernels(each, feature_indices, tolerance / len(machines)) for each in machines
        ]
        self.nbytes = sum(kernels.nbytes for kernels in self._kernels)

    def compute_values(self, X: Matrix, n_features: int, check: CancellationCheck) -> Matrix:
        """Return the values of `X`, of shape (n_rows, n_features)."""
        rows = [row for kernels in self._kernels for row in kernels.compute_values(X, check)]
        return _sum_sparse_rows(rows, (X.shape[0], n_features))

    def compute_word_values(
        self, X: Matrix, is_word: np.ndarray, check: CancellationCheck
    ) -> Matrix:
        """Divide each text feature's value among its columns in the mask `is_word`."""
        rows = [
            row for each in self._kernels for row in each.compute_word_values(X, is_word, check)
        ]
        return _sum_sparse_rows(rows, X.shape)


def _sum_sparse_rows(rows: list[tuple], shape: tuple[int, int]) -> sparse.csr_array:
    """Add up `rows`, each of which is a row index, column indices and their values."""
    if not rows:
        return sparse.csr_array(shape)
    indices, columns, values = zip(*rows, strict=True)
    coordinates = (np.repeat(indices, list(map(len, columns))), np.concatenate(columns))
    return sparse.csr_array((np.concatenate(values), coordinates), shape)
