"""Kernel values and products between new rows and packed support vectors, in float64."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from kernmill_solver.kernels.cpu.layout import ColumnStorage, NotBinaryError, StorageLayout
from kernmill_solver.kernels.cpu.metrics import PackedRows, Panel, pack_panel
from kernmill_solver.kernels.cpu.planner import CombinedKernel, KernelPlanner
from kernmill_solver.kernels.cpu.products import (
    add_panel_products,
    fill_kernel_rows,
    pad_with_zeros,
    select_panel_size,
)
from kernmill_solver.kernels.definitions import KernelTable, Matrix
from kernmill_solver.kernels.operator import skip_cancellation_check

Instance = TypeVar("Instance")
Result = TypeVar("Result")


class StorageFallback(Generic[Instance]):
    """Builds an object for `storage` on first use, and another for rows that are not binary."""

    def __init__(self, build: Callable[[ColumnStorage], Instance], storage: ColumnStorage) -> None:
        self._build, self._storage = build, storage

    def call_with_instance(self, function: Callable[[Instance], Result]) -> Result:
        try:
            return function(self._default_instance)
        except NotBinaryError:
            return function(self._non_binary_instance)

    @cached_property
    def _default_instance(self) -> Instance:
        return self._build(self._storage)

    @cached_property
    def _non_binary_instance(self) -> Instance:
        return self._build(self._storage._replace(is_binary=False))


def build_support_planner(
    table: KernelTable, support: Matrix, zero_sum: bool, storage: ColumnStorage
) -> KernelPlanner:
    layout = StorageLayout(table.pairwise_terms, storage, zero_sum)
    rows = layout.pack_matrix(support, np.float64, include_gram=False)
    return KernelPlanner(table, layout, rows, is_training=False)


def iter_support_panels(planner: KernelPlanner) -> Iterator[tuple[slice, Panel]]:
    row_count, panel_size = len(planner.rows.dense), select_panel_size(planner.rows)
    for start in range(0, row_count, panel_size):
        stop = min(start + panel_size, row_count)
        yield slice(start, stop), pack_panel(planner.rows, np.arange(start, stop))


class PackedSupportVectors:
    """Support vectors, packed once for any number of predictions or explanations.

    The methods take a `CombinedKernel` of `planner`: `kernel_sum`, `separate_kernels` or the
    result of `split_kernel_sum`.

    Parameters
    ----------
    table : KernelTable
    support : ndarray or csr_array of shape (n_support, n_features)
    zero_sum : bool
        Whether the coefficients sum to zero.
    storage : ColumnStorage
    """

    def __init__(
        self, table: KernelTable, support: Matrix, zero_sum: bool, storage: ColumnStorage
    ) -> None:
        self.planner = build_support_planner(table, support, zero_sum, storage)

    @cached_property
    def panels(self) -> list[tuple[slice, Panel]]:
        """Each panel with its slice of the support vectors."""
        return list(iter_support_panels(self.planner))

    def pack_rows(self, X: Matrix) -> PackedRows:
        """Pack new rows. Raises `NotBinaryError` if they do not fit the storage."""
        return self.planner.layout.pack_matrix(X, np.float64)

    def pad_coefficients(self, beta: np.ndarray) -> list[np.ndarray]:
        """Split `beta` of shape (n_support,) by panel, for `multiply`."""
        return [pad_with_zeros(beta[span], panel.width, np.float64) for span, panel in self.panels]

    def multiply(
        self, kernel: CombinedKernel, rows: PackedRows, padded_beta: list[np.ndarray]
    ) -> np.ndarray:
        """Return Σⱼ βⱼ·k(row, support vector j), of shape (n_rows, n_outputs)."""
        targets = np.arange(len(rows.dense))
        out = np.zeros((len(targets), kernel.plan.output_count))
        for (_, panel), beta in zip(self.panels, padded_beta, strict=True):
            add_panel_products(kernel, rows, targets, panel, beta, out, skip_cancellation_check)
        return out

    def compute_kernel_values(self, kernel: CombinedKernel, rows: PackedRows) -> np.ndarray:
        """Return the values of a kernel with one output, of shape (n_rows, n_support)."""
        targets = np.arange(len(rows.dense))
        values = np.empty((len(targets), len(self.planner.rows.dense)))
        for span, panel in self.panels:
            block = np.empty((len(targets), panel.width))
            fill_kernel_rows(kernel, rows, targets, panel, block, skip_cancellation_check)
            values[:, span] = block[:, : span.stop - span.start]
        return values
