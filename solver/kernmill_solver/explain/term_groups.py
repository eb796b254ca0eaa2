"""Groups a model's kernel terms by feature, by view and by kernel, and names the groups."""

from collections import Counter
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from kernmill_solver.kernels.definitions import (
    IS_EXPONENTIAL,
    POLYNOMIAL,
    PRECOMPUTED,
    USES_SQRT,
    KernelTable,
)
from kernmill_solver.model.catalog import KernelCatalog, format_kernel_columns, format_kernel_name
from kernmill_solver.model.machine import SEPARABLE_METRICS, find_separable_terms

GroupBy = Literal["column", "view", "kernel"]


class Grouping(NamedTuple):
    """The names of the groups, and the index in `names` of each term."""

    names: list[str]
    group_indices: np.ndarray


def _find_term_features(table: KernelTable, feature_indices: np.ndarray) -> np.ndarray:
    """Return the one feature that each term reads, or −1 if it reads several."""
    source_features = np.full(len(table.pairwise_terms), -1)
    for index, source in enumerate(table.pairwise_terms):
        features = feature_indices[source.columns]
        if source.metric != PRECOMPUTED and (features == features[0]).all():
            source_features[index] = features[0]
    return source_features[table.terms["source"]]


def is_additive(table: KernelTable, feature_indices: np.ndarray) -> bool:
    """Return whether the kernel is a sum of functions of one feature each.

    `feature_indices` holds the source feature of each matrix column.
    """
    is_nonlinear = ~find_separable_terms(table)
    if not is_nonlinear.any():
        return True
    return bool((_find_term_features(table, feature_indices)[is_nonlinear] >= 0).all())


class TermGroups:
    """The ways in which a model's score can be decomposed exactly.

    Parameters
    ----------
    table : KernelTable
    catalog : KernelCatalog
    feature_indices : ndarray of shape (n_columns,)
        The source feature of each matrix column.
    is_word : ndarray of shape (n_columns,)
        Whether each matrix column holds a word of a text feature.

    Attributes
    ----------
    is_nonlinear : ndarray of shape (n_terms,)
        Whether each term is not a sum of piecewise linear functions of single columns.
    is_product : ndarray of shape (n_terms,)
        Whether each term is a product over several features or words, or a mixture of those.
    is_univariate : ndarray of shape (n_terms,)
        Whether each term is any other nonlinear function of one feature.
    is_additive : bool
        Whether the score is a sum of functions of one feature each.
    has_feature_contributions : bool
        Whether the score can be decomposed by feature, into Shapley values.
    """

    def __init__(
        self,
        table: KernelTable,
        catalog: KernelCatalog,
        feature_indices: np.ndarray,
        is_word: np.ndarray,
    ) -> None:
        self._table = table
        self._catalog = catalog
        self._feature_indices = feature_indices
        self.is_nonlinear = ~find_separable_terms(table)
        self.is_additive = is_additive(table, feature_indices)
        self.is_product = self.is_univariate = self.is_nonlinear
        if self.is_nonlinear.any():
            profiles, features = table.terms["profile"], self._term_features
            is_multivariate = (features < 0) | np.isin(features, feature_indices[is_word])
            self.is_product = is_multivariate & (IS_EXPONENTIAL | USES_SQRT)[profiles]
            self.is_univariate = self.is_nonlinear & (features >= 0) & ~self.is_product
        is_supported = ~self.is_nonlinear | self.is_product | self.is_univariate
        self.has_feature_contributions = bool(is_supported.all())

    @property
    def univariate_features(self) -> np.ndarray:
        """The feature of each term in `is_univariate`."""
        return self._term_features[self.is_univariate]

    @cached_property
    def _term_features(self) -> np.ndarray:
        return _find_term_features(self._table, self._feature_indices)

    @cached_property
    def column_weights(self) -> np.ndarray:
        """The weights of |x − z|, min(x, z) and x·z in each column, of shape (3, n_columns)."""
        sources, terms = self._table.take(~self.is_nonlinear)
        term_weights = terms["weight"] * np.where(terms["profile"] == POLYNOMIAL, terms["gamma"], 1)
        source_weights = np.bincount(terms["source"], term_weights, len(sources))
        weights = np.zeros((len(SEPARABLE_METRICS), len(self._feature_indices)))
        for index in np.flatnonzero(source_weights):
            source = sources[index]
            metric_index = SEPARABLE_METRICS.index(source.metric)
            scales = 1 if source.scales is None else source.scales
            weights[metric_index, source.columns] += source_weights[index] * scales
        return weights

    def compute_relevances(self, n_features: int) -> np.ndarray | None:
        """Return each feature's share of a kernel's scales, averaged over the kernels by share.

        Only kernels with scales count. The result is None if there are none.
        """
        sources, terms = self._table
        shares = np.bincount(terms["source"], self._catalog.shares[self._catalog_indices])
        relevances = np.zeros(n_features)
        for source, share in zip(sources, shares, strict=False):
            if source.scales is not None:
                scales = np.zeros(n_features)
                scales[self._feature_indices[source.columns]] = source.scales
                relevances += share * scales / scales.sum()
        return relevances / relevances.sum() if relevances.any() else None

    @property
    def has_ensemble(self) -> bool:
        """Whether the model is an ensemble of stumps, with or without linear terms."""
        return not self.is_nonlinear.any() and bool(self.column_weights[:2].any())

    @property
    def default_group_by(self) -> GroupBy:
        if self.has_feature_contributions:
            return "column"
        return "view" if len(self.views.names) > 1 else "kernel"

    @cached_property
    def kernel_names(self) -> list[str]:
        """A distinct name for each term."""
        kernels = [self._catalog.get_kernel(index) for index in self._catalog_indices]
        return _make_names_unique([format_kernel_name(kernel) for kernel in kernels])

    @cached_property
    def views(self) -> Grouping:
        """The terms grouped by the columns that they read, whether or not the spec names a view."""
        _, first_terms, source_indices = np.unique(
            self._table.terms["source"], return_index=True, return_inverse=True
        )
        view_indices: dict[object, int] = {}
        names: list[str] = []
        source_views = []
        for index in self._catalog_indices[first_terms]:
            kernel = self._catalog.get_kernel(index)
            key = (kernel.dataset, kernel.type == "precomputed", str(kernel.columns))
            if key not in view_indices:
                view_indices[key] = len(names)
                names.append(format_kernel_columns(kernel))
            source_views.append(view_indices[key])
        return Grouping(_make_names_unique(names), np.array(source_views, np.intp)[source_indices])

    @cached_property
    def _catalog_indices(self) -> np.ndarray:
        """Each term's index in the catalog. A machine keeps the kernels of positive weight."""
        n_terms = len(self._table.terms)
        if n_terms > len(self._catalog):
            return np.zeros(n_terms, np.intp)
        return np.sort(self._catalog.indices_by_weight[:n_terms])


def _make_names_unique(names: list[str]) -> list[str]:
    """Append `#2`, `#3` and so on to repeated names, such as those of two close gammas."""
    existing_names, counts = set(names), Counter[str]()
    unique_names = []
    for name in names:
        counts[name] += 1
        if counts[name] == 1:
            unique_names.append(name)
            continue
        while f"{name} #{counts[name]}" in existing_names:
            counts[name] += 1
        unique_names.append(f"{name} #{counts[name]}")
    return unique_names
