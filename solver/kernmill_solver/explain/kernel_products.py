"""Evaluates groups of a machine's kernel terms separately, with prediction's compiled code."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kernmill_solver.kernels.cpu.layout import ColumnStorage
from kernmill_solver.kernels.cpu.metrics import PackedRows
from kernmill_solver.kernels.cpu.planner import CombinedKernel
from kernmill_solver.kernels.cpu.support_vectors import PackedSupportVectors, StorageFallback
from kernmill_solver.kernels.definitions import Matrix, as_matrix
from kernmill_solver.model.machine import KernelMachine


class _GroupedKernel(NamedTuple):
    support: PackedSupportVectors
    kernel: CombinedKernel


class GroupedKernelProducts:
    """Products of rows with the support vectors, with one output for each group of terms.

    Parameters
    ----------
    machine : KernelMachine
    group_indices : ndarray of shape (n_terms,) or None
        The group of each term. Terms with the same source must be in the same group. None puts
        each term in its own.
    n_groups : int
    """

    def __init__(
        self, machine: KernelMachine, group_indices: np.ndarray | None, n_groups: int
    ) -> None:
        self._machine = machine
        self._group_indices = group_indices
        self._n_groups = n_groups

    @classmethod
    def from_machine(cls, machine: KernelMachine) -> Self:
        """Put all terms of `machine` in one group."""
        return cls(machine, np.zeros(len(machine.table.terms), np.intp), 1)

    def compute_sums(self, X: Matrix) -> np.ndarray:
        """Return Σⱼ βⱼ·k(x, support[j]) of a one-problem machine, of shape (n_rows, n_groups)."""
        if self._machine.is_constant:
            return np.zeros((X.shape[0], self._n_groups))
        (support, kernel), rows = self._pack_rows(X)
        beta = self._machine.coefficients.toarray()[0]
        return support.multiply(kernel, rows, support.pad_coefficients(beta))

    def compute_kernel_values(self, X: Matrix) -> np.ndarray:
        """Return k(x, support[j]) of the only group, of shape (n_rows, n_support)."""
        if self._machine.is_constant:
            return np.zeros((X.shape[0], self._machine.n_support))
        (support, kernel), rows = self._pack_rows(X)
        return support.compute_kernel_values(kernel, rows)

    def _pack_rows(self, X: Matrix) -> tuple[_GroupedKernel, PackedRows]:
        return self._grouped_kernel.call_with_instance(
            lambda grouped: (grouped, grouped.support.pack_rows(as_matrix(X)))
        )

    @cached_property
    def _grouped_kernel(self) -> StorageFallback[_GroupedKernel]:
        return StorageFallback(self._build_grouped_kernel, self._machine.storage)

    def _build_grouped_kernel(self, storage: ColumnStorage) -> _GroupedKernel:
        machine = self._machine
        support = PackedSupportVectors(machine.table, machine.support, machine.balanced, storage)
        if self._group_indices is None:
            return _GroupedKernel(support, support.planner.separate_kernels)
        kernel = support.planner.split_kernel_sum(self._group_indices, self._n_groups)
        return _GroupedKernel(support, kernel)
