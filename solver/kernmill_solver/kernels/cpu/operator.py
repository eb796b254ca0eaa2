"""The CPU implementation of `KernelOperator`."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kernmill_solver.kernels.cpu.additive import (
    AdditiveComponents,
    SortedColumns,
    add_linear_products,
    compute_weight_vector,
    multiply_additive,
)
from kernmill_solver.kernels.cpu.cross_kernel import CHUNK_ROWS, SplitCrossKernel, TiledCrossKernel
from kernmill_solver.kernels.cpu.kernel_set import KernelSet, build_kernel_set
from kernmill_solver.kernels.cpu.metrics import pack_panel
from kernmill_solver.kernels.cpu.planner import (
    ADDITIVE,
    LINEAR,
    SERIES,
    CombinedKernel,
    CpuProductBasis,
    KernelPlanner,
)
from kernmill_solver.kernels.cpu.products import (
    add_series_products,
    add_tiled_products,
    fill_cross_block,
    run_in_chunks,
)
from kernmill_solver.kernels.cpu.symmetry import (
    add_symmetric_products,
    compute_square_block,
    is_symmetric_product_faster,
)
from kernmill_solver.kernels.cpu.tiles import DIRECT
from kernmill_solver.kernels.cross_kernel import CrossKernel
from kernmill_solver.kernels.definitions import KernelTable, PairwiseMetric, PairwiseTerm
from kernmill_solver.kernels.operator import (
    CancellationCheck,
    KernelOperator,
    skip_cancellation_check,
)

_PREFIX_SUM_COST = 6.0  # per value
_SORT_CALL_COST = 2e4  # per column, whatever its length
_MIN_SPLIT_SOURCES = 512  # with fewer, tiles cost less than sorting


@dataclass(slots=True)
class _RowSubset:
    """Row indices and their lazily sorted columns, which operators with other weights share."""

    indices: np.ndarray
    sorted_columns: SortedColumns | None = None


class CpuKernelOperator(KernelOperator):
    """Evaluates kernels in SIMD tiles, or by a structured product where that is cheaper.

    Parameters
    ----------
    kernels : KernelSet
        The operator starts with all of its rows and with weights of 1.
    dtype : {np.float32, np.float64}
    zero_sum : bool
        Whether all coefficient vectors sum to zero, which allows centering linear kernels.
    check_cancelled : CancellationCheck
    """

    def __init__(
        self,
        kernels: KernelSet,
        dtype: type = np.float64,
        zero_sum: bool = True,
        check_cancelled: CancellationCheck = skip_cancellation_check,
        *,
        subset: _RowSubset | None = None,
        kernel: CombinedKernel | None = None,
    ) -> None:
        self.kernels, self.dtype, self.zero_sum = kernels, dtype, zero_sum
        self.check_cancelled = check_cancelled
        self._subset = subset or _RowSubset(np.arange(kernels.matrix.shape[0]))
        self._kernel = kernel

    def _copy_with(self, subset: _RowSubset, kernel: CombinedKernel | None) -> Self:
        return type(self)(
            self.kernels,
            self.dtype,
            self.zero_sum,
            self.check_cancelled,
            subset=subset,
            kernel=kernel,
        )

    def __len__(self) -> int:
        return len(self._subset.indices)

    @property
    def row_indices(self) -> np.ndarray:
        """The index in `kernels.matrix` of each row."""
        return self._subset.indices

    @property
    def planner(self) -> KernelPlanner:
        return self.kernels.get_planner(self.dtype, self.zero_sum)

    @property
    def kernel(self) -> CombinedKernel:
        return self.planner.kernel_sum if self._kernel is None else self._kernel

    @property
    def additive_components(self) -> AdditiveComponents:
        return self.kernels.get_additive_components(self.planner)

    @property
    def has_sorted_columns(self) -> bool:
        return self._subset.sorted_columns is not None

    @property
    def cost(self) -> float:
        return self.kernel.cost

    @property
    def fits_float32(self) -> bool:
        return self.kernels.get_planner(np.float32, self.zero_sum).fits_float32

    @property
    def basis(self) -> CpuProductBasis:
        return self.planner.basis

    def with_weights(self, weights: np.ndarray, *, use_tables: bool = True) -> Self:
        return self._copy_with(self._subset, self.planner.combine_kernels(weights, use_tables))

    def with_kernel_of(self, other: Self) -> Self:
        return other._copy_with(self._subset, other._kernel)

    def select_rows(self, positions: np.ndarray) -> Self:
        subset, columns = _RowSubset(self.row_indices[positions]), self._subset.sorted_columns
        if columns is not None and len(positions) > len(self) // 16:  # else sorting is cheaper
            subset.sorted_columns = columns.select_rows(positions)
        return self._copy_with(subset, self._kernel)

    def sort_columns(self) -> SortedColumns:
        """Return the sorted columns of the additive groups, sorting them on first use."""
        if self._subset.sorted_columns is None:
            values = self.additive_components.extract_values(self.kernels.matrix[self.row_indices])
            self._subset.sorted_columns = SortedColumns.from_values(values, self.check_cancelled)
        return self._subset.sorted_columns

    def merge_additive_groups(self, indices: np.ndarray) -> tuple[CombinedKernel, np.ndarray]:
        """Return a kernel and row indices equivalent to the matrix rows `indices`, up to centering.

        Many additive groups equal one stump kernel on rescaled columns, which is much cheaper.
        """
        kernel = self.kernel
        if len(kernel.plan.groups) < 4 or not kernel.is_additive:
            return kernel, indices
        components = self.additive_components
        scales = components.compute_stump_weights(kernel.plan.terms)
        values = components.extract_values(self.kernels.matrix[indices]) * scales
        pairwise = PairwiseTerm(PairwiseMetric.MANHATTAN, np.arange(values.shape[1]))
        stump = build_kernel_set(values, KernelTable.from_pairwise_terms([pairwise], -0.5))
        return stump.get_planner(self.dtype).combine_kernels(np.ones(1)), np.arange(len(indices))

    def compute_diagonal(self) -> np.ndarray:
        return self.planner.compute_diagonals(self.kernel, self.row_indices)[0, : len(self)]

    def compute_block(self, positions: np.ndarray, *, up_to_centering: bool = False) -> np.ndarray:
        kernel, indices = self.kernel, self.row_indices[positions]
        if up_to_centering:
            kernel, indices = self.merge_additive_groups(indices)
        return compute_square_block(kernel, indices, self.check_cancelled)[:, : len(positions)]

    def compute_cross_block(
        self, targets: np.ndarray, sources: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        if out is None:
            out = np.empty((len(targets), len(sources)), self.dtype)
        target_rows, source_rows = self.row_indices[targets], self.row_indices[sources]
        fill_cross_block(self.kernel, target_rows, source_rows, out, self.check_cancelled)
        return out

    def create_cross_kernel(
        self,
        targets: np.ndarray,
        sources: np.ndarray,
        check_cancelled: CancellationCheck,
        cache_bytes: int = 0,
    ) -> CrossKernel:
        kernel, panel = self.kernel, pack_panel(self.planner.rows, self.row_indices[sources])
        arguments = (kernel, self.row_indices[targets], panel, check_cancelled, cache_bytes)
        groups = kernel.plan.groups
        is_structured = np.isin(groups["structure"], (ADDITIVE, LINEAR)) & (
            groups["mode"] == DIRECT
        )
        is_cached = len(targets) * panel.width * panel.dense.itemsize <= cache_bytes
        is_large = len(targets) > CHUNK_ROWS and len(sources) >= _MIN_SPLIT_SOURCES
        if is_cached or not (is_large and is_structured.any()):
            return TiledCrossKernel(*arguments)
        all_rows = _RowSubset(np.arange(self.kernels.matrix.shape[0]))
        structured = self._copy_with(all_rows, kernel.drop_groups(~is_structured))
        return SplitCrossKernel(*arguments, is_structured, structured)

    def multiply(
        self, beta: np.ndarray, sources: np.ndarray | None = None, targets: np.ndarray | None = None
    ) -> np.ndarray:
        return self._add_products(self.kernel, beta, sources, targets, None)[:, 0]

    def multiply_basis(
        self,
        beta: np.ndarray,
        sources: np.ndarray | None = None,
        targets: np.ndarray | None = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        return self._add_products(self.basis.kernel, beta, sources, targets, out)

    def _get_indices(self, positions: np.ndarray | None) -> np.ndarray:
        return self.row_indices if positions is None else self.row_indices[positions]

    def _add_products(
        self,
        kernel: CombinedKernel,
        beta: np.ndarray,
        sources: np.ndarray | None,
        targets: np.ndarray | None,
        out: np.ndarray | None,
    ) -> np.ndarray:
        source_rows, target_rows = self._get_indices(sources), self._get_indices(targets)
        if out is None:
            out = np.zeros((len(target_rows), kernel.plan.output_count))
        min_count = min(len(source_rows), len(target_rows))
        if kernel.planner.has_structure and min_count > 16:
            is_done = self._add_linear_products(kernel, beta, source_rows, target_rows, out)
            is_done |= self._add_series_products(kernel, beta, source_rows, target_rows, out)
            is_done |= self._add_additive_products(kernel, beta, sources, targets, out)
            kernel = kernel.drop_groups(is_done)
        if kernel.cost:
            is_symmetric = is_symmetric_product_faster(kernel, min_count)
            add_products = add_symmetric_products if is_symmetric else add_tiled_products
            add_products(kernel, source_rows, beta, target_rows, out, self.check_cancelled)
        return out

    # Each structured product returns the mask of the groups that it added to `out`.

    def _add_linear_products(
        self,
        kernel: CombinedKernel,
        beta: np.ndarray,
        source_rows: np.ndarray,
        target_rows: np.ndarray,
        out: np.ndarray,
    ) -> np.ndarray:
        rows, groups, terms = kernel.planner.rows, kernel.plan.groups, kernel.plan.terms
        mask = (groups["mode"] == DIRECT) & (groups["structure"] == LINEAR)
        if mask.any():
            groups = groups[mask]
            vector = compute_weight_vector(rows, groups, source_rows, beta)

            def add_chunk(span: slice) -> None:
                add_linear_products(rows, groups, terms, vector, target_rows[span], out[span])

            run_in_chunks(
                add_chunk, len(out), 10 * kernel.group_costs[mask].sum(), self.check_cancelled
            )
        return mask

    def _add_series_products(
        self,
        kernel: CombinedKernel,
        beta: np.ndarray,
        source_rows: np.ndarray,
        target_rows: np.ndarray,
        out: np.ndarray,
    ) -> np.ndarray:
        families, mask = (
            kernel.planner.series_families,
            kernel.plan.groups["structure"] == SERIES,
        )
        if not families:
            return mask
        cost = sum(family.estimate_cost(len(beta) + len(out)) for family in families)
        if cost >= kernel.group_costs[mask].sum() * (len(beta) * len(out)):
            return np.zeros_like(mask)
        for family in families:
            add_series_products(
                family,
                kernel.plan.terms,
                source_rows,
                beta,
                target_rows,
                out,
                self.check_cancelled,
            )
        return mask

    def _add_additive_products(
        self,
        kernel: CombinedKernel,
        beta: np.ndarray,
        sources: np.ndarray | None,
        targets: np.ndarray | None,
        out: np.ndarray,
    ) -> np.ndarray:
        groups = kernel.plan.groups
        mask = groups["structure"] == ADDITIVE
        if not (mask.any() and (groups["mode"][mask] == DIRECT).all()):
            return np.zeros_like(mask)
        column_count = kernel.planner.additive_column_count
        cost = 3e5 + _PREFIX_SUM_COST * column_count * len(self)
        if not self.has_sorted_columns:
            cost += column_count * (2 * _PREFIX_SUM_COST * len(self) + _SORT_CALL_COST)
        if cost > kernel.group_costs[mask].sum() * (len(beta) * len(out)):
            return np.zeros_like(mask)
        columns, full_beta = self.sort_columns(), np.zeros(len(self))
        full_beta[slice(None) if sources is None else sources] = beta
        self.check_cancelled()
        output_indices, products = multiply_additive(
            columns, self.additive_components, kernel.plan.terms, full_beta
        )
        products = products if targets is None else products[:, targets]
        if out.shape[1] == len(output_indices):
            out += products.T
        else:
            out[:, output_indices] += products.T
        return mask
