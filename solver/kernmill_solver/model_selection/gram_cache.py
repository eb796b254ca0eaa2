"""Gram matrices that a search on wide data computes once.

The solver evaluates kernels on demand, which is faster than a lookup for short rows. For long rows
it is faster to compute each pairwise metric once, and reuse it across kernel families, gammas,
folds and values of `C`.
"""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from kernmill_solver.kernels.cpu.kernel_set import KernelSet, build_kernel_set
from kernmill_solver.kernels.definitions import PRECOMPUTED, KernelTable, PairwiseTerm
from kernmill_solver.kernels.gram_matrix import (
    MAX_GRAM_CELLS,
    cache_gram_matrices,
    should_cache_gram,
    wrap_gram_matrices,
)
from kernmill_solver.kernels.operator import CancellationCheck

# Enough for the three pairwise metrics of the default kernels on a sample of about 2,000 rows.
MAX_PAIRWISE_CELLS = 13_000_000
# The cost of evaluating one float64 kernel on about a hundred dense columns.
_MIN_COST_PER_KERNEL = 28.0


class LazyKernels:
    """Kernels that `precompute` replaces on first use, as a process may never need them."""

    def __init__(
        self, kernels: KernelSet, precompute: Callable[[CancellationCheck], KernelSet] | None
    ) -> None:
        self._kernels = kernels
        self._precompute = precompute
        self._lock = threading.Lock()

    def get_kernels(self, check_cancelled: CancellationCheck) -> KernelSet:
        with self._lock:
            if self._precompute is not None:
                self._kernels = self._precompute(check_cancelled)
                self._precompute = None
        return self._kernels


class SearchGramCache:
    """Precomputes Gram matrices of kernels on one set of rows, from shared pairwise metrics.

    Parameters
    ----------
    enabled : bool
        If false, all kernels are evaluated on demand.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._max_cells = MAX_GRAM_CELLS if enabled else 0
        self._pairwise_matrices: dict[tuple[object, ...], np.ndarray] = {}
        self._lock = threading.Lock()

    def wrap_kernels(self, kernel_sets: list[KernelSet], n_fits: int) -> list[LazyKernels]:
        """Select the kernel sets to precompute, given that each is fitted up to `n_fits` times."""
        wrapped, available_cells = [], self._max_cells
        for kernels in kernel_sets:
            precompute = None
            n_rows = kernels.matrix.shape[0]
            if n_fits > 1 and should_cache_gram(
                kernels, n_rows, min_cost=_MIN_COST_PER_KERNEL, max_cells=available_cells
            ):
                available_cells -= _count_cells(kernels)
                precompute = partial(self._precompute_kernels, kernels)
            wrapped.append(LazyKernels(kernels, precompute))
        return wrapped

    def _precompute_kernels(
        self, kernels: KernelSet, check_cancelled: CancellationCheck
    ) -> KernelSet:
        (sources, terms), n_rows = kernels.table, kernels.matrix.shape[0]
        rows, grams = np.arange(n_rows), np.zeros((n_rows, len(terms) * n_rows))
        for index in terms["weight"].nonzero()[0]:
            term = terms[[index]]
            source = sources[term["source"][0]]
            pairwise = self._get_pairwise_matrix(kernels, source, check_cancelled)
            term["source"] = 0
            kernel = build_kernel_set(
                pairwise, KernelTable([PairwiseTerm(PRECOMPUTED, rows)], term)
            )
            gram = cache_gram_matrices(kernel, rows, check_cancelled).matrix
            grams[:, index * n_rows : (index + 1) * n_rows] = gram[:, :n_rows]
        return wrap_gram_matrices(grams, terms["weight"] != 0)

    def _get_pairwise_matrix(
        self, kernels: KernelSet, source: PairwiseTerm, check_cancelled: CancellationCheck
    ) -> np.ndarray:
        """Return the distance or inner product that `source` defines, for all pairs of rows."""
        key = source.key
        with self._lock:
            matrix = self._pairwise_matrices.get(key)
            if matrix is None:
                metric = build_kernel_set(
                    kernels.matrix, KernelTable.from_pairwise_terms([source], 1)
                )
                matrix = cache_gram_matrices(
                    metric, np.arange(kernels.matrix.shape[0]), check_cancelled
                ).matrix
                if source.is_distance:  # Distances between sparse rows can round to below zero.
                    np.maximum(matrix, 0, out=matrix)
                if (len(self._pairwise_matrices) + 1) * matrix.size <= MAX_PAIRWISE_CELLS:
                    self._pairwise_matrices[key] = matrix
        return matrix


def _count_cells(kernels: KernelSet) -> int:
    return len(kernels) * kernels.matrix.shape[0] ** 2
