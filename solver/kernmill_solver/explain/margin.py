"""Exact additive decompositions of one linear combination of a machine's outputs."""

from functools import cached_property

import numpy as np
from scipy import sparse

from kernmill_solver.common.types import Matrix
from kernmill_solver.explain.columns import ColumnDecoder
from kernmill_solver.explain.kernel_products import GroupedKernelProducts
from kernmill_solver.explain.shapley import DenseShapleyValues, SparseShapleyValues
from kernmill_solver.explain.term_groups import GroupBy, TermGroups
from kernmill_solver.kernels.cpu.piecewise_linear import PiecewiseLinearFunctions
from kernmill_solver.kernels.operator import CancellationCheck, skip_cancellation_check
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.tables.matrix import to_dense

_SHAPLEY_TOLERANCE = 1e-7
_OVERHEAD_BYTES = 2**14


class Margin:
    """The decision function `outputs @ problem_weights` of a kernel machine.

    A feature's contribution is its Shapley value, where an absent feature takes its value in a
    random row of `sample`, independently of the others. `base` is the mean score with all features
    absent. For sparse data an absent feature is 0, so that a zero contributes nothing.

    Parameters
    ----------
    machine : KernelMachine
    problem_weights : ndarray of shape (n_problems,)
    decoder : ColumnDecoder
    groups : TermGroups
    sample : ndarray or csr_array of shape (n_sampled, n_columns)
        Encoded training rows.
    first_score : float
        The function's value at the first row of `sample`.

    Attributes
    ----------
    machine : KernelMachine
        The equivalent machine with one problem.
    support_indices : ndarray of int
        The indices of its support vectors among those of the original machine.
    """

    def __init__(
        self,
        machine: KernelMachine,
        problem_weights: np.ndarray,
        decoder: ColumnDecoder,
        groups: TermGroups,
        sample: Matrix,
        first_score: float,
    ) -> None:
        self.machine, self.support_indices = machine.combine_problems(problem_weights)
        self._decoder = decoder
        self._groups = groups
        self._sample = sample
        self._first_score = first_score

    @property
    def nbytes(self) -> int:
        """An estimate of the memory in use."""
        shapley = vars(self).get("_shapley")
        return self.machine.nbytes + _OVERHEAD_BYTES + (shapley.nbytes if shapley else 0)

    def split_scores(
        self, X: Matrix, by: GroupBy, check_cancelled: CancellationCheck
    ) -> tuple[Matrix, float]:
        """Return the contributions, of shape (n_rows, n_groups), and the base they are added to."""
        if by == "column":
            return self.split_by_feature(X, check_cancelled), self.base
        products = self._view_products if by == "view" else self._kernel_products
        return products.compute_sums(X), float(self.machine.biases[0])

    def split_by_feature(
        self, X: Matrix, check_cancelled: CancellationCheck = skip_cancellation_check
    ) -> Matrix:
        """Return the features' contributions, of shape (n_rows, n_features)."""
        if isinstance(X, np.ndarray):
            contributions = self._compute_uncentered(X)
            contributions -= self._mean_contributions
            if isinstance(self._shapley, DenseShapleyValues):
                self._shapley.add_values(X, contributions, check_cancelled)
            return contributions
        values = self._compute_separable_entries(X)
        features = self._decoder.feature_indices[X.indices]
        shape = (X.shape[0], len(self._decoder.names))
        result = sparse.csr_array((values, features, X.indptr.copy()), shape)
        result.sum_duplicates()
        if self._nonlinear_products:
            nonlinear = self._nonlinear_products.compute_sums(X)
            result += sparse.csr_array(nonlinear - self._nonlinear_at_zero)
        if isinstance(self._shapley, SparseShapleyValues):
            result += self._shapley.compute_values(X, shape[1], check_cancelled)
        result.eliminate_zeros()
        return result

    def split_by_word(self, X: Matrix, check_cancelled: CancellationCheck) -> sparse.csr_array:
        """Divide the contributions of text features among their words, in the shape of `X`."""
        X, is_word = sparse.csr_array(X), self._decoder.is_word
        values = self._compute_separable_entries(X) * is_word[X.indices]
        result = sparse.csr_array((values, X.indices.copy(), X.indptr.copy()), X.shape)
        if isinstance(self._shapley, SparseShapleyValues):
            result += self._shapley.compute_word_values(X, is_word, check_cancelled)
        result.eliminate_zeros()
        return result

    @cached_property
    def base(self) -> float:
        """The score less the contributions of all features."""
        return self._first_score - float(self.split_by_feature(self._sample[:1]).sum())

    @cached_property
    def importance(self) -> np.ndarray:
        """The mean absolute contribution of each feature."""
        return np.asarray(abs(self.split_by_feature(self._sample)).mean(axis=0))

    @cached_property
    def shape_functions(self) -> PiecewiseLinearFunctions:
        """The separable kernel terms, as one piecewise linear function for each matrix column."""
        machine = self.machine
        if self._decoder.is_sparse:
            origin = np.zeros(machine.n_features)
            support = sparse.csr_array(machine.support)
        else:
            origin = machine.origin.copy()
            support = to_dense(machine.support) - origin
        coefficients = machine.coefficients.toarray()[0]
        weights = self._groups.column_weights
        return PiecewiseLinearFunctions.from_support_vectors(
            support, origin, coefficients, weights, machine.balanced
        )

    @cached_property
    def shape_function_intercept(self) -> float:
        """The score less the sum of `shape_functions`, if every term is separable."""
        row = to_dense(self._sample[:1])[0]
        return self._first_score - float(
            self.shape_functions.evaluate_at(np.arange(len(row)), row).sum()
        )

    @cached_property
    def combined_kernel(self) -> GroupedKernelProducts:
        return GroupedKernelProducts.from_machine(self.machine)

    def _compute_uncentered(self, X: np.ndarray) -> np.ndarray:
        nonlinear, decoder = self._nonlinear_products, self._decoder
        if self._groups.is_nonlinear.all():
            return (
                nonlinear.compute_sums(X) if nonlinear else np.zeros((len(X), len(decoder.names)))
            )
        values = self.shape_functions.sum_by_output(X, decoder.feature_indices, len(decoder.names))
        return values + nonlinear.compute_sums(X) if nonlinear else values

    def _compute_separable_entries(self, X: sparse.csr_array) -> np.ndarray:
        """Return what each stored entry of `X` adds to `shape_functions`, compared with 0."""
        values = self.shape_functions.evaluate_at(X.indices, X.data)
        return values - self._separable_at_zero[X.indices]

    @cached_property
    def _shapley(self) -> DenseShapleyValues | SparseShapleyValues | None:
        """The Shapley values of the terms that are products."""
        machine = self.machine.select_terms(self._groups.is_product)
        if machine.is_constant:
            return None
        # The tolerance is absolute, unless the scores are small.
        max_term = abs(machine.coefficients).max() * np.abs(machine.table.terms["weight"]).max()
        arguments = (machine, self._decoder.feature_indices, _SHAPLEY_TOLERANCE * min(1, max_term))
        if self._decoder.is_sparse:
            return SparseShapleyValues(*arguments)
        return DenseShapleyValues(*arguments, self._sample)

    @cached_property
    def _mean_contributions(self) -> np.ndarray:
        return self._compute_uncentered(self._sample).mean(axis=0)

    @cached_property
    def _separable_at_zero(self) -> np.ndarray:
        n_columns = self.machine.n_features
        return self.shape_functions.evaluate_at(np.arange(n_columns), np.zeros(n_columns))

    @cached_property
    def _nonlinear_at_zero(self) -> np.ndarray:
        assert self._nonlinear_products is not None
        zero_row = sparse.csr_array((1, self.machine.n_features))
        return self._nonlinear_products.compute_sums(zero_row)

    @cached_property
    def _nonlinear_products(self) -> GroupedKernelProducts | None:
        """The nonlinear terms that read one feature each, grouped by feature."""
        groups = self._groups
        if not groups.is_univariate.any():
            return None
        machine = self.machine.select_terms(groups.is_univariate)
        return GroupedKernelProducts(machine, groups.univariate_features, len(self._decoder.names))

    @cached_property
    def _view_products(self) -> GroupedKernelProducts:
        views = self._groups.views
        return GroupedKernelProducts(self.machine, views.group_indices, len(views.names))

    @cached_property
    def _kernel_products(self) -> GroupedKernelProducts:
        return GroupedKernelProducts(self.machine, None, len(self.machine.table.terms))
