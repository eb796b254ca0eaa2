"""Turns kernels and their weights into evaluation plans for `tiles`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.kernels.cpu.layout import StorageLayout
from kernmill_solver.kernels.cpu.lookup_tables import (
    Grid,
    LookupTable,
    build_lookup_tables,
    build_precise_spline,
    pack_level_tables,
)
from kernmill_solver.kernels.cpu.metrics import (
    INVERTED_INDEX,
    MAX_ONES_PER_ROW,
    PADDING,
    PackedRows,
    add_diagonal_metrics,
)
from kernmill_solver.kernels.cpu.series import find_series_families
from kernmill_solver.kernels.cpu.tiles import (
    DIRECT,
    LEVEL_SUMS,
    LEVEL_TABLE,
    SPLINE_SUMS,
    EvaluationPlan,
    apply_profiles,
)
from kernmill_solver.kernels.definitions import (
    DOT,
    EXP,
    IDENTITY,
    IS_EXPONENTIAL,
    IS_PIECEWISE_LINEAR,
    MANHATTAN,
    TERM_DTYPE,
    KernelTable,
)

# A group's structure, which allows a product that is cheaper than all pairs. 0 means none.
ADDITIVE = 1  # prefix sums over sorted columns
LINEAR = 2  # one weight vector
SERIES = 3  # a series expansion
_MAX_PRECISE_SPLINES = 256
_NONZERO_COSTS = np.array([0, 0.03, 0.1, 0.15])  # by sparse format
_PASSTHROUGH_TERM = (0, IDENTITY, 0, 0.0, 0.0, 1.0, 0)  # outputs a lookup table's values unchanged


class CombinedKernel(NamedTuple):
    """An evaluation plan with its planner and its cost per pair of rows."""

    planner: "KernelPlanner"
    plan: EvaluationPlan
    group_costs: np.ndarray
    cost: float

    @property
    def is_additive(self) -> bool:
        """Whether the kernel is a sum of piecewise linear functions of one column."""
        groups = self.plan.groups
        is_additive = (groups["structure"] == ADDITIVE) & (groups["mode"] == DIRECT)
        return self.planner.has_structure and bool(is_additive.all())

    def drop_groups(self, mask: np.ndarray) -> "CombinedKernel":
        plan = self.plan._replace(groups=self.plan.groups[~mask])
        group_costs = self.group_costs[~mask]
        return CombinedKernel(self.planner, plan, group_costs, float(group_costs.sum()))


class KernelPlanner:
    """Builds evaluation plans for a table of kernels, in the precision of the packed rows.

    Parameters
    ----------
    table : KernelTable
    layout : StorageLayout
    rows : PackedRows
    is_training : bool
        Whether all targets are among `rows`, so that approximations may rely on their range.

    Attributes
    ----------
    terms : ndarray of TERM_DTYPE
        The kernels with a non-zero weight, ordered by pairwise term.
    kernel_indices : ndarray
        The index in `table` of each of `terms`.
    groups : ndarray of GROUP_DTYPE
        One per pairwise term in use.
    pairwise_indices : ndarray
        The index in `table.pairwise_terms` of each of `groups`.
    """

    def __init__(
        self, table: KernelTable, layout: StorageLayout, rows: PackedRows, is_training: bool
    ) -> None:
        table.validate_profiles()
        self.table, self.layout, self.rows, self.is_training = table, layout, rows, is_training
        self.dtype: Any = rows.dense.dtype.type
        self.is_float64 = self.dtype is np.float64
        self.kernel_count = len(table.terms)
        active = table.terms["weight"].nonzero()[0]
        self.kernel_indices = active[table.terms["source"][active].argsort(kind="stable")]
        self.terms = table.terms[self.kernel_indices]
        term_counts = np.bincount(self.terms["source"])
        self.pairwise_indices = term_counts.nonzero()[0]
        term_counts = term_counts[self.pairwise_indices]
        self.groups = groups = layout.groups[self.pairwise_indices]
        groups["last"] = term_counts.cumsum()
        groups["first"] = groups["last"] - term_counts
        self._empty_table = np.empty(0, self.dtype)

        metrics, sparse_formats = groups["metric_code"], groups["sparse_format"]
        is_identity = self._sum_by_group(self.terms["profile"] != IDENTITY) == 0
        if is_identity.any():
            is_additive = IS_PIECEWISE_LINEAR[metrics] & (sparse_formats != INVERTED_INDEX)
            groups["structure"] = is_identity * (ADDITIVE * is_additive + LINEAR * (metrics == DOT))
        self.series_families = (
            find_series_families(groups, self.terms, rows.dense) if is_training else []
        )
        for family in self.series_families:
            groups["structure"][family.group_indices] = SERIES
        self.has_structure = bool(groups["structure"].any())
        for index in groups["is_expanded"].nonzero()[0].tolist():
            groups["is_expanded"][index] = self._can_expand_distance(groups[index])

        self._metric_costs = 0.3 + 0.1 * (groups["stop"] - groups["start"])
        if layout.partitions:
            nonzeros_per_row = len(rows.indices) / max(1, len(rows.dense)) / len(layout.partitions)
            self._metric_costs += nonzeros_per_row * _NONZERO_COSTS[sparse_formats]

    def _can_expand_distance(self, group: Any) -> bool:
        """Expanding the square costs a Gaussian kernel about gamma·‖x‖² rounding errors."""
        terms = self.terms[group["first"] : group["last"]]
        if (terms["profile"] != EXP).any():
            return False
        half_norms, rate = self.rows.dense[:, group["stop"]], -2 * terms["gamma"].max()
        if self.is_float64:
            return bool(rate * half_norms.min() < 1e3)
        return bool(rate * half_norms.min() < 300 and rate * half_norms.mean() < 4)

    def _sum_by_group(self, term_values: np.ndarray) -> np.ndarray:
        if len(self.groups) == len(term_values):
            return term_values
        return np.add.reduceat(term_values, self.groups["first"], dtype=np.int64)

    @property
    def is_radial(self) -> bool:
        """Whether every kernel is a function of a distance, so that k(x, x) is constant."""
        return bool(self.groups["is_distance"].all())

    @cached_property
    def additive_column_count(self) -> int:
        """The total number of columns in the additive groups."""
        indices = self.pairwise_indices[self.groups["structure"] == ADDITIVE]
        return sum(len(self.table.pairwise_terms[index].columns) for index in indices)

    @cached_property
    def lookup_tables(self) -> list[LookupTable]:
        if len(self.terms) == len(self.groups) and not self.rows.is_binary:
            return []
        max_ones = np.diff(self.rows.indptr).max(axis=1, initial=0)
        max_levels = max_ones + (max_ones if self.is_training else MAX_ONES_PER_ROW)
        widths = [partition.size for partition in self.layout.partitions]
        level_counts = (np.minimum(widths, max_levels) + 1).tolist()
        allow_splines = self.is_training and not self.is_float64
        return build_lookup_tables(self.groups, self.terms, self.rows, level_counts, allow_splines)

    def build_kernel(
        self,
        groups: np.ndarray,
        terms: np.ndarray,
        output_count: int,
        table: np.ndarray | None = None,
    ) -> CombinedKernel:
        """Assemble a plan without the groups whose weights are all 0, and estimate its cost."""
        active_counts = self._sum_by_group(terms["weight"][: len(self.terms)] != 0)
        costs = self._metric_costs + np.where(groups["mode"] == DIRECT, active_counts, 2.5)
        if self.is_float64:
            costs *= 2.5
        if not active_counts.all():
            groups, costs = groups[active_counts > 0], costs[active_counts > 0]
        plan = EvaluationPlan(
            groups, terms, self._empty_table if table is None else table, output_count
        )
        return CombinedKernel(self, plan, costs, float(costs.sum()))

    def _iter_weighted_tables(
        self, terms: np.ndarray
    ) -> Iterator[tuple[Grid, np.ndarray, np.ndarray]]:
        """Yield each grid, the groups that use it, and those groups' tabulated sums of kernels."""
        needs_table = self.groups["last"] - self.groups["first"] > 1
        for grid, group_indices, term_indices, coefficients in self.lookup_tables:
            values = terms["weight"][term_indices] @ coefficients
            if not self.is_float64 and len(coefficients) > 2:
                # Subtracting the value at distance 0 preserves the precision of flat kernels.
                values[:, :: 1 if grid.mode == LEVEL_TABLE else 4] -= values[:, :1].copy()
            if grid.mode == LEVEL_TABLE:
                values = pack_level_tables(values.astype(self.dtype))
            needs_table[group_indices] = False
            yield grid, group_indices, values
        # Building a precise spline costs as much as about 10,000 kernel values.
        if self.is_float64 and not (self.is_training and len(self.rows.dense) < 400):
            for index in needs_table.nonzero()[0][:_MAX_PRECISE_SPLINES]:
                group = self.groups[index : index + 1]
                spline = build_precise_spline(group, terms[group["first"][0] : group["last"][0]])
                if spline is not None:
                    yield spline[0], np.array([index]), spline[1]

    def combine_kernels(self, weights: np.ndarray, use_tables: bool = True) -> CombinedKernel:
        """Plan the single output Σₖ weightsₖ·kernelₖ, up to a constant offset in float32."""
        terms = np.empty(len(self.terms) + 1, TERM_DTYPE)
        terms[:-1], terms[-1] = self.terms, _PASSTHROUGH_TERM
        terms["weight"][:-1] *= weights[self.kernel_indices]
        if not use_tables or (len(self.terms) == len(self.groups) and not self.lookup_tables):
            return self.build_kernel(self.groups, terms, 1)
        groups, tables, offset = self.groups.copy(), [self._empty_table], 0
        for grid, indices, values in self._iter_weighted_tables(terms):
            _assign_grid(groups, indices, grid, grid.mode)
            groups["table_offset"][indices] = offset + values.shape[1] * np.arange(len(indices))
            groups["first"][indices], groups["last"][indices] = len(terms) - 1, len(terms)
            tables.append(values.ravel())
            offset += values.size
        return self.build_kernel(groups, terms, 1, np.concatenate(tables, dtype=self.dtype))

    @cached_property
    def _kernel_sum_fields(self) -> tuple[EvaluationPlan, np.ndarray, float]:
        # Caching the `CombinedKernel` would create a reference cycle, and delay freeing the rows.
        return self.combine_kernels(np.ones(self.kernel_count))[1:]

    @property
    def kernel_sum(self) -> CombinedKernel:
        """The unweighted sum of the kernels."""
        return CombinedKernel(self, *self._kernel_sum_fields)

    @cached_property
    def separate_kernels(self) -> CombinedKernel:
        """One output per kernel of the table."""
        terms = self.terms.copy()
        terms["output"] = self.kernel_indices
        return self.build_kernel(self.groups, terms, self.kernel_count)

    def split_kernel_sum(self, kernel_outputs: np.ndarray, output_count: int) -> CombinedKernel:
        """Plan `kernel_sum` with kernel k added to the output `kernel_outputs[k]`.

        Kernels with the same pairwise term must have the same output. Groups that are looked up by
        level support only output 0.
        """
        plan, group_costs, cost = self._kernel_sum_fields
        groups = plan.groups.copy()
        counts = groups["last"] - groups["first"]
        stops = counts.cumsum()
        # Groups with a lookup table share the passthrough term, so each needs its own copy.
        terms = plan.terms[np.arange(stops[-1]) + np.repeat(groups["last"] - stops, counts)]
        terms["output"] = np.repeat(
            kernel_outputs[self.kernel_indices[self.groups["first"]]], counts
        )
        groups["first"], groups["last"] = stops - counts, stops
        plan = EvaluationPlan(groups, terms, plan.table, output_count)
        return CombinedKernel(self, plan, group_costs, cost)

    def compute_diagonals(self, kernel: CombinedKernel, targets: np.ndarray) -> np.ndarray:
        """Return k(x, x) without any offset, of shape (n_outputs, n_targets rounded up)."""
        width = -(-len(targets) // PADDING) * PADDING
        metrics = np.zeros((len(self.groups), width))
        diagonals = np.zeros((kernel.plan.output_count, width))
        add_diagonal_metrics(self.groups, self.rows, targets, metrics)
        apply_profiles(self.groups, kernel.plan.terms, metrics, diagonals)
        return diagonals

    @cached_property
    def basis(self) -> "CpuProductBasis":
        return CpuProductBasis(self)

    @cached_property
    def fits_float32(self) -> bool:
        """See `KernelOperator.fits_float32`."""
        magnitude = self._compute_max_magnitude()
        if not 1e-6 < magnitude < 1e6:
            return False
        profiles, gamma = self.terms["profile"], self.terms["gamma"]
        groups = self.layout.groups[["metric_code", "is_distance"]][self.terms["source"]]
        is_squared = (
            (profiles == EXP) & (groups["is_distance"] != 0) & (groups["metric_code"] != MANHATTAN)
        )
        rates = np.where(is_squared, np.sqrt(np.abs(gamma)), gamma)
        return bool(magnitude * rates[IS_EXPONENTIAL[profiles]].max(initial=0) < 1e3)

    def _compute_max_magnitude(self) -> float:
        """Return the largest absolute value, or root mean square for columns with stored norms."""
        dense = self.rows.dense
        magnitudes, other_values, next_column = [], [self.rows.values, self.rows.gram], 0
        for start, stop in self.layout.norm_spans.tolist():
            magnitudes.append(np.sqrt(-2 * dense[:, stop].min() / (stop - start)))
            other_values.append(dense[:, next_column:start])
            next_column = stop + 1
        for values in (*other_values, dense[:, next_column:]):
            magnitudes.append(max(values.max(initial=0), -values.min(initial=0)))
        return float(max(magnitudes))


def _assign_grid(groups: np.ndarray, indices: np.ndarray, grid: Grid, mode: int) -> None:
    fields = grid._asdict() | {"mode": mode, "uses_levels": grid.mode == LEVEL_TABLE}
    for name, value in fields.items():
        groups[name][indices] = value


class CpuProductBasis:
    """A `ProductBasis` of the lookup tables' basis functions, followed by the other kernels.

    Attributes
    ----------
    size : int
    kernel : CombinedKernel
        Has one output per basis element.
    """

    def __init__(self, planner: KernelPlanner) -> None:
        self._kernel_count = planner.kernel_count
        groups, terms = planner.groups.copy(), planner.terms.copy()
        is_direct, row_count = np.ones(len(terms), bool), len(planner.rows.dense)
        # For each table: its outputs, kernel indices, kernel weights and coefficients.
        self._tables: list[tuple[slice, np.ndarray, np.ndarray, np.ndarray]] = []
        offset = 0
        for grid, group_indices, term_indices, coefficients in planner.lookup_tables:
            is_tiled = groups["structure"][group_indices] != SERIES
            group_indices, term_indices = group_indices[is_tiled], term_indices[is_tiled]
            if len(group_indices) and row_count * (len(coefficients) - 3) > 8 * grid.size:
                mode = LEVEL_SUMS if grid.mode == LEVEL_TABLE else SPLINE_SUMS
                _assign_grid(groups, group_indices, grid, mode)
                groups["output"][group_indices] = offset + grid.size * np.arange(len(group_indices))
                span = slice(offset, offset + grid.size * len(group_indices))
                scales = terms["weight"][term_indices]
                self._tables.append(
                    (span, planner.kernel_indices[term_indices], scales, coefficients)
                )
                is_direct[term_indices] = False
                offset = span.stop
        self._direct_kernels, self._direct_offset = planner.kernel_indices[is_direct], offset
        self.size = offset + len(self._direct_kernels)
        terms["output"][is_direct] = np.arange(offset, self.size)
        self.kernel = planner.build_kernel(groups, terms, self.size)

    def project_weights(self, weights: np.ndarray) -> np.ndarray:
        projected = np.empty(self.size)
        projected[self._direct_offset :] = weights[self._direct_kernels]
        for span, kernels, scales, coefficients in self._tables:
            projected[span] = ((weights[kernels] * scales) @ coefficients).ravel()
        return projected

    def to_kernel_products(self, basis_products: np.ndarray) -> np.ndarray:
        row_count = len(basis_products)
        products = np.zeros((row_count, self._kernel_count))
        products[:, self._direct_kernels] = basis_products[:, self._direct_offset :]
        for span, kernels, scales, coefficients in self._tables:
            values = basis_products[:, span].reshape(-1, coefficients.shape[1]) @ coefficients.T
            products[:, kernels.ravel()] = values.reshape(row_count, -1) * scales.ravel()
        return products
