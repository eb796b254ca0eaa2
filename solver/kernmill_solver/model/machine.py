"""A trained kernel machine: support vectors, dual coefficients and weighted kernels."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.cpu.layout import ColumnStorage, select_storage
from kernmill_solver.kernels.cpu.scorer import Scorer
from kernmill_solver.kernels.cpu.support_vectors import StorageFallback
from kernmill_solver.kernels.definitions import (
    CHI2,
    DOT,
    IDENTITY,
    INTERSECTION,
    IS_EXPONENTIAL,
    MANHATTAN,
    POLYNOMIAL,
    PRECOMPUTED,
    SQRT,
    TERM_DTYPE,
    KernelTable,
    Matrix,
    PairwiseMetric,
    PairwiseTerm,
    Profile,
    as_matrix,
)
from kernmill_solver.model.arrays import ArrayReader, check_array, convert_matrix_to_arrays
from kernmill_solver.optimize.solution import DualSolution
from kernmill_solver.tables.matrix import to_dense

SEPARABLE_METRICS = (MANHATTAN, INTERSECTION, DOT)

_MAX_DEGREE = 1000
# Values are clipped this many times the widest column's range beyond the support vectors.
_CLIP_DISTANCE = 1e7
_MAX_EXPONENT = 40.0  # exp(−40) is below float64's precision


@dataclass
class KernelMachine:
    """Computes output[problem] = Σⱼ coefficients[problem, j]·k(x, support[j]) + biases[problem].

    Attributes
    ----------
    table : KernelTable
        k is the sum of its terms, whose weights include the learned kernel weights. Column j of a
        precomputed kernel holds its value for support vector j.
    support : ndarray or csr_array of shape (n_support, n_features)
        The encoded support vectors.
    coefficients : csr_array of shape (n_problems, n_support)
    biases : ndarray of shape (n_problems,)
    origin : ndarray of shape (n_features,)
        Translation-invariant kernels subtract it from both arguments, for precision.
    balanced : bool
        Whether each problem's coefficients sum to zero.
    """

    table: KernelTable
    support: Matrix
    coefficients: sparse.csr_array
    biases: np.ndarray
    origin: np.ndarray
    balanced: bool

    @classmethod
    def from_solution(cls, kernels: KernelSet, solution: DualSolution) -> Self:
        """Keep the support vectors of `solution`, and the kernels whose weight is not zero."""
        rows = solution.support
        coefficients = solution.batch.to_coefficient_matrix(solution.beta, rows)
        terms = kernels.table.terms.copy()
        terms["weight"] *= solution.weights
        table = _build_table(kernels.table.pairwise_terms, terms[terms["weight"] != 0])
        computed_columns = [
            each.columns for each in table.pairwise_terms if each.metric != PRECOMPUTED
        ]
        if len(computed_columns) == len(table.pairwise_terms):
            support = kernels.matrix[rows]
        else:
            # A support vector's own precomputed kernel values are not needed to predict.
            table = _select_precomputed_columns(table, rows)
            n_columns = kernels.matrix.shape[1]
            support = sparse.csr_array((len(rows), n_columns))
            if computed_columns:
                is_read = np.bincount(np.concatenate(computed_columns), minlength=n_columns) > 0
                support = sparse.csr_array(kernels.matrix[rows] * is_read)
                support.eliminate_zeros()
        origin = kernels.storage.origin
        return cls(table, support, coefficients, solution.biases, origin, solution.is_zero_sum)

    @property
    def n_support(self) -> int:
        return int(self.support.shape[0])

    @property
    def n_features(self) -> int:
        return int(self.support.shape[1])

    @property
    def n_problems(self) -> int:
        return len(self.biases)

    @property
    def is_constant(self) -> bool:
        """Whether the outputs are the biases, for lack of support vectors or of kernels."""
        return not (self.n_support and len(self.table.terms))

    @property
    def has_precomputed_kernel(self) -> bool:
        return any(source.metric == PRECOMPUTED for source in self.table.pairwise_terms)

    @cached_property
    def nbytes(self) -> int:
        """An estimate of the memory in use after the first prediction."""
        values_per_column = self.support.size / max(1, self.n_features)
        n_packed_columns = sum(len(source.columns) for source in self.table.pairwise_terms)
        packed_bytes = int(24 * values_per_column * n_packed_columns)
        return packed_bytes + sum(array.nbytes for array in self.to_arrays().values())

    @cached_property
    def storage(self) -> ColumnStorage:
        """The storage format of each column of the packed support vectors."""
        return select_storage(self.support, self.origin)

    @cached_property
    def _scorers(self) -> StorageFallback[Scorer]:
        build_scorer = partial(Scorer, self.table, self.support, self.coefficients, self.balanced)
        return StorageFallback(build_scorer, self.storage)

    @cached_property
    def clip_bounds(self) -> np.ndarray | None:
        """For each column, a magnitude beyond which no output changes. None if none is needed.

        Stump and perceptron outputs converge far from the data, but as sums of large terms that
        cancel. For a sentinel such as 9.99e37 the sum would be only rounding error.
        """
        sources, terms = self.table
        is_unbounded = (terms["profile"] == IDENTITY) | (terms["profile"] == SQRT)
        unclippable = {
            index for index, source in enumerate(sources) if source.metric in (DOT, PRECOMPUTED)
        }
        if not (self.balanced and self.n_support):
            return None
        if unclippable.issuperset(terms["source"][is_unbounded].tolist()):
            return None
        minima, maxima = to_dense(self.support.min(axis=0)), to_dense(self.support.max(axis=0))
        bounds = np.maximum(maxima, -minima) + _compute_clip_distances(self.table, maxima - minima)
        for index in unclippable:
            bounds[sources[index].columns] = np.inf
        return bounds if np.isfinite(bounds).any() else None

    def clip_rows(self, X: Matrix) -> Matrix:
        """Return `X` clipped to `clip_bounds`."""
        bounds = self.clip_bounds
        if bounds is None:
            return X
        if isinstance(X, np.ndarray):
            return np.maximum(np.minimum(X, bounds), -bounds)
        entry_bounds = bounds[X.indices]
        values = np.clip(X.data, -entry_bounds, entry_bounds)
        return sparse.csr_array((values, X.indices, X.indptr), X.shape)

    def compute_outputs(self, X: Matrix) -> np.ndarray:
        """Return the outputs, of shape (n_rows, n_problems), for the encoded rows `X`."""
        X = as_matrix(X)
        if X.ndim != 2 or X.shape[1] != self.n_features:
            raise InputError(f"X must have shape (n_rows, {self.n_features}), not {X.shape}.")
        if self.is_constant or not X.shape[0]:
            return np.zeros((X.shape[0], 1)) + self.biases
        X = self.clip_rows(X)
        return self._scorers.call_with_instance(lambda scorer: scorer(X)) + self.biases

    def find_used_columns(self) -> np.ndarray:
        """Return a mask of the columns that computing the outputs reads."""
        is_used = np.zeros(self.n_features, bool)
        if self.is_constant:
            return is_used
        for index in np.unique(self.table.terms["source"]):
            is_used[self.table.pairwise_terms[index].columns] = True
        return is_used

    def drop_canceling_columns(self) -> Self:
        """Return an equivalent machine whose kernels skip the columns that cancel out.

        If all support vectors share a column's value, a separable kernel adds the same amount to
        each kernel value, which cancels when the coefficients sum to zero.
        """
        if self.is_constant or not self.balanced:
            return self
        sources, terms = self.table
        is_varying = to_dense(self.support.min(axis=0)) != to_dense(self.support.max(axis=0))
        inseparable = set(terms["source"][~find_separable_terms(self.table)].tolist())
        sources = [
            source if index in inseparable else source.select_columns(is_varying[source.columns])
            for index, source in enumerate(sources)
        ]
        has_columns = np.array([len(source.columns) > 0 for source in sources])
        return replace(self, table=_build_table(sources, terms[has_columns[terms["source"]]]))

    def combine_problems(self, weights: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the machine with the one output `outputs @ weights`, and its support indices."""
        coefficients = weights @ self.coefficients
        indices = np.flatnonzero(coefficients)
        table, support = self.table, self.support
        if len(indices) < self.n_support:
            table, support = _select_precomputed_columns(table, indices), support[indices]
        combined = replace(
            self,
            table=table,
            support=support,
            coefficients=sparse.csr_array(coefficients[None, indices]),
            biases=weights[None] @ self.biases,
        )
        return combined, indices

    def select_terms(self, mask: np.ndarray) -> Self:
        """Return the machine with only the kernel terms in the boolean `mask`."""
        return replace(self, table=_build_table(self.table.pairwise_terms, self.table.terms[mask]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a model file stores."""
        sources, terms = self.table
        source_columns = [source.columns for source in sources]
        return {
            "term_source": np.ascontiguousarray(terms["source"]),
            "term_profile": np.ascontiguousarray(terms["profile"]),
            "term_degree": np.ascontiguousarray(terms["degree"]),
            "term_gamma": np.ascontiguousarray(terms["gamma"]),
            "term_coef0": np.ascontiguousarray(terms["coef0"]),
            "term_weight": np.ascontiguousarray(terms["weight"]),
            "source_statistic": np.array([source.metric for source in sources], np.int64),
            "source_power": np.array([source.power or 0 for source in sources], np.float64),
            "source_movable": np.array([source.allows_centering for source in sources], np.int64),
            "source_starts": np.cumsum([0, *map(len, source_columns)], dtype=np.int64),
            "source_columns": np.concatenate([np.empty(0, np.int64), *source_columns]),
            **_convert_scales_to_arrays(sources),
            **convert_matrix_to_arrays("support", self.support),
            **convert_matrix_to_arrays("coefficients", self.coefficients),
            "biases": self.biases,
            "origin": self.origin,
            "balanced": np.array([self.balanced], np.int64),
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Invert `to_arrays`, validating everything that compiled code assumes."""
        reader = ArrayReader(arrays)
        biases, origin = reader.read_floats("biases"), reader.read_floats("origin")
        support = reader.read_matrix("support", len(origin))
        coefficients = sparse.csr_array(reader.read_matrix("coefficients", support.shape[0]))
        check_array(0 < len(biases) == coefficients.shape[0], "biases")
        sources = _read_sources(reader, len(origin), support.shape[0], "source_scales" in arrays)
        table = KernelTable(sources, _read_terms(reader, sources))
        balanced = bool(reader.read_integers("balanced", 2, 1)[0])
        return cls(table, support, coefficients, biases, origin, balanced)

    def has_consistent_kernels(self, n_encoded_columns: int) -> bool:
        """Return whether no weight is 0, and computed kernels read only the encoded columns."""
        sources, terms = self.table
        return bool(terms["weight"].all()) and all(
            source.metric == PRECOMPUTED or source.columns.max() < n_encoded_columns
            for source in sources
        )


def find_separable_terms(table: KernelTable) -> np.ndarray:
    """Return a mask of the terms that are sums of one piecewise linear function per column."""
    sources, terms = table
    has_no_power = np.array([source.power is None for source in sources], bool)[terms["source"]]
    metrics = np.array([source.metric for source in sources], np.int64)[terms["source"]]
    is_plain_sum = (terms["profile"] == IDENTITY) & np.isin(metrics, SEPARABLE_METRICS)
    is_affine = (terms["profile"] == POLYNOMIAL) & (terms["degree"] == 1)
    return has_no_power & (is_plain_sum | is_affine)


def _compute_clip_distances(table: KernelTable, ranges: np.ndarray) -> np.ndarray:
    """Return each column's distance from the support vectors at which all kernels converge."""
    distances = np.full(len(ranges), _CLIP_DISTANCE * ranges.max())
    sources, terms = table
    is_scaled = np.array([source.scales is not None for source in sources])[terms["source"]]
    # A small scale delays the convergence of a nonlinear profile.
    for term in terms[
        is_scaled & (terms["profile"] != IDENTITY) & (terms["profile"] != POLYNOMIAL)
    ]:
        source = sources[term["source"]]
        columns, factors = source.columns, source.value_factors
        if term["profile"] == SQRT:
            scaled_distance = _CLIP_DISTANCE * (ranges[columns] * factors).max()
        else:
            scaled_distance = max(1.0, _MAX_EXPONENT / term["gamma"])
        distances[columns] = np.maximum(distances[columns], scaled_distance / factors)
    return distances


def _convert_scales_to_arrays(sources: list[PairwiseTerm]) -> dict[str, np.ndarray]:
    """Return one scale per entry of "source_columns", or no array if no source has scales."""
    if all(source.scales is None for source in sources):
        return {}
    scales = [
        np.ones(len(source.columns)) if source.scales is None else source.scales
        for source in sources
    ]
    return {"source_scales": np.concatenate(scales)}


def _build_table(sources: list[PairwiseTerm], terms: np.ndarray) -> KernelTable:
    """Return a table of `terms`, renumbered in place, with only the `sources` that they use."""
    used_indices, terms["source"] = np.unique(terms["source"], return_inverse=True)
    return KernelTable([sources[index] for index in used_indices], terms)


def _select_precomputed_columns(table: KernelTable, rows: np.ndarray) -> KernelTable:
    """Return `table` with each precomputed kernel restricted to the columns of `rows`."""
    sources = [
        replace(source, columns=source.columns[rows]) if source.metric == PRECOMPUTED else source
        for source in table.pairwise_terms
    ]
    return KernelTable(sources, table.terms)


def _read_sources(
    reader: ArrayReader, n_features: int, n_support: int, has_scales: bool
) -> list[PairwiseTerm]:
    metrics = reader.read_integers("source_statistic", len(PairwiseMetric))
    powers = reader.read_floats("source_power", len(metrics))
    is_invariant = reader.read_integers("source_movable", 2, len(metrics))
    all_columns = reader.read_integers("source_columns", n_features)
    offsets = reader.read_offsets("source_starts", len(all_columns), len(metrics) + 1)
    check_array((powers >= 0).all() and (powers[metrics == CHI2] > 0).all(), "source_power")
    column_counts, is_precomputed = np.diff(offsets), metrics == PRECOMPUTED
    check_array((column_counts[is_precomputed] == n_support).all(), "source_starts")
    check_array(column_counts[~is_precomputed].all(), "source_starts")
    all_scales = np.ones(len(all_columns))
    if has_scales:
        all_scales = reader.read_floats("source_scales", len(all_columns))
        check_array((all_scales > 0).all(), "source_scales")
    sources = []
    for index, metric in enumerate(metrics):
        span = slice(offsets[index], offsets[index + 1])
        columns = all_columns[span]
        scales = all_scales[span] if has_scales and (all_scales[span] != 1).any() else None
        check_array(scales is None or metric != PRECOMPUTED, "source_scales")
        check_array(len(columns) < 2 or len(np.unique(columns)) == len(columns), "source_columns")
        power = float(powers[index]) or None
        sources.append(PairwiseTerm(metric, columns, power, bool(is_invariant[index]), scales))
    return sources


def _read_terms(reader: ArrayReader, sources: list[PairwiseTerm]) -> np.ndarray:
    source_indices = reader.read_integers("term_source", len(sources))
    n_terms = len(source_indices)
    profiles = reader.read_integers("term_profile", len(Profile), n_terms)
    terms = np.zeros(n_terms, TERM_DTYPE)
    terms["source"] = source_indices
    terms["profile"] = profiles
    terms["degree"] = reader.read_integers("term_degree", _MAX_DEGREE + 1, n_terms)
    terms["gamma"] = reader.read_floats("term_gamma", n_terms)
    terms["coef0"] = reader.read_floats("term_coef0", n_terms)
    terms["weight"] = reader.read_floats("term_weight", n_terms)
    metrics = np.array([source.metric for source in sources], np.int64)[source_indices]
    is_supported = np.array(
        [[profile.supports_metric(metric) for metric in PairwiseMetric] for profile in Profile]
    )
    check_array(is_supported[profiles, metrics].all(), "term_profile")
    check_array((terms["gamma"][IS_EXPONENTIAL[profiles]] > 0).all(), "term_gamma")
    return terms
