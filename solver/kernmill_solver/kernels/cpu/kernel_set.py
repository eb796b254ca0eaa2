"""Kernels bound to a training matrix in host memory."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from kernmill_solver.kernels.cpu.additive import AdditiveComponents
from kernmill_solver.kernels.cpu.fingerprints import hash_rows
from kernmill_solver.kernels.cpu.layout import (
    ColumnStorage,
    StorageLayout,
    compress_if_sparse,
    select_storage,
)
from kernmill_solver.kernels.cpu.metrics import PackedRows
from kernmill_solver.kernels.cpu.planner import KernelPlanner
from kernmill_solver.kernels.definitions import KernelTable, Matrix, PairwiseMetric, as_matrix


class HasKernelTable(Protocol):
    @property
    def table(self) -> KernelTable: ...


class KernelSet:
    """A bank's kernels on the rows of a matrix. It caches packed rows, and threads may share it.

    Parameters
    ----------
    matrix : ndarray or csr_array of shape (n_rows, n_features)
    bank : KernelBank
    hash_function : callable
        Computes `fingerprints` from the matrix. A caller can pass one that caches its result.
    """

    def __init__(
        self,
        matrix: Matrix,
        bank: HasKernelTable,
        hash_function: Callable[[Matrix], np.ndarray] = hash_rows,
    ) -> None:
        self._hash_function = hash_function
        self.matrix, self.table = as_matrix(matrix), bank.table
        if all(
            pairwise.metric is PairwiseMetric.PRECOMPUTED for pairwise in self.table.pairwise_terms
        ):
            column_count = self.matrix.shape[1]
            self.storage = ColumnStorage(
                np.zeros(column_count, bool), False, np.zeros(column_count)
            )
        else:
            self.matrix = compress_if_sparse(self.matrix)
            self.storage = select_storage(self.matrix)
        # Keyed by `zero_sum`, or by (dtype, zero_sum).
        self._layouts: dict[bool, StorageLayout] = {}
        self._packed_rows: dict[tuple[type, bool], PackedRows] = {}
        self._planners: dict[tuple[type, bool], KernelPlanner] = {}
        self._additive_components: dict[bool, AdditiveComponents] = {}

    def __len__(self) -> int:
        return len(self.table.terms)

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """A hash per row."""
        return self._hash_function(self.matrix)

    @cached_property
    def is_continuous(self) -> bool:
        """Whether the matrix is dense and a substantial fraction of its values are distinct."""
        if not isinstance(self.matrix, np.ndarray):
            return False
        sample = np.sort(self.matrix[:: max(1, len(self.matrix) // 256)], axis=0)
        return bool(np.count_nonzero(np.diff(sample, axis=0)) > sample.size / 8)

    @property
    def is_sparse_text(self) -> bool:
        """Whether the matrix is sparse and stored in an inverted index, as word counts are."""
        if isinstance(self.matrix, np.ndarray) or self.storage.is_binary:
            return False
        return bool(self.storage.is_sparse.any())

    def select_kernels(self, indices: Sequence[int] | np.ndarray) -> "KernelSet":
        """Return the kernels at `indices`, sharing the packed rows."""
        subset = copy.copy(self)
        subset.table = self.table.take(np.asarray(indices, np.intp))
        subset._planners, subset._additive_components = {}, {}
        return subset

    def get_planner(self, dtype: type, zero_sum: bool = True) -> KernelPlanner:
        """Return the planner for `dtype`, packing the rows on first use."""
        key = (dtype, zero_sum)
        if key not in self._planners:
            if zero_sum not in self._layouts:
                self._layouts[zero_sum] = StorageLayout(
                    self.table.pairwise_terms, self.storage, zero_sum
                )
            layout = self._layouts[zero_sum]
            if key not in self._packed_rows:
                with np.errstate(over="ignore"):  # `fits_float32` detects overflow
                    self._packed_rows[key] = layout.pack_matrix(self.matrix, dtype)
            self._planners[key] = KernelPlanner(
                self.table, layout, self._packed_rows[key], is_training=True
            )
        return self._planners[key]

    def get_additive_components(self, planner: KernelPlanner) -> AdditiveComponents:
        zero_sum = planner.layout.zero_sum
        if zero_sum not in self._additive_components:
            self._additive_components[zero_sum] = AdditiveComponents.from_planner(planner)
        return self._additive_components[zero_sum]


class _TableHolder(NamedTuple):
    table: KernelTable


def build_kernel_set(matrix: Matrix, table: KernelTable) -> KernelSet:
    """Build a `KernelSet` from a table that belongs to no bank."""
    return KernelSet(matrix, _TableHolder(table))
