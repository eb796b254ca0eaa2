"""Products with additive and linear kernels, which need no kernel matrix.

Stump and histogram intersection kernels are sums over columns, and on a sorted column
Σⱼ βⱼ·min(x, xⱼ) follows from two prefix sums (Maji, Berg and Malik, "Classification using
Intersection Kernel Support Vector Machines is Efficient", CVPR 2008). The linear kernel's product
is a dot product with one weight vector.
"""

from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.common.threads import count_free_threads, map_in_parallel
from kernmill_solver.jit.decorators import compile_cached, compile_inline
from kernmill_solver.kernels.cpu.layout import extract_dense_columns
from kernmill_solver.kernels.cpu.metrics import PackedRows
from kernmill_solver.kernels.cpu.planner import ADDITIVE, KernelPlanner
from kernmill_solver.kernels.definitions import MANHATTAN, Matrix
from kernmill_solver.kernels.operator import CancellationCheck, skip_cancellation_check

_SORT_CHUNK_VALUES = 2**15


class AdditiveComponents(NamedTuple):
    """The components of a planner's additive groups: one per kernel and column."""

    columns: np.ndarray  # the distinct matrix columns
    origin: np.ndarray  # their center
    term_indices: np.ndarray  # (n_components,), into the planner's terms
    column_indices: np.ndarray  # (n_components,), into `columns`
    is_manhattan: np.ndarray  # (n_components,): |x − z| if true, else min(x, z)
    scales: np.ndarray  # (n_components,): the column scales

    @staticmethod
    def from_planner(planner: KernelPlanner) -> "AdditiveComponents":
        components, scales = [np.empty((3, 0), np.int64)], [np.empty(0)]
        for index in np.flatnonzero(planner.groups["structure"] == ADDITIVE):
            group = planner.groups[index]
            pairwise = planner.table.pairwise_terms[planner.pairwise_indices[index]]
            columns = pairwise.columns
            for term_index in range(group["first"], group["last"]):
                fields = np.broadcast_arrays(term_index, columns, group["metric_code"] == MANHATTAN)
                components.append(np.array(fields, np.int64))
                scales.append(pairwise.value_factors)
        term_indices, matrix_columns, is_manhattan = np.concatenate(components, axis=1)
        columns, column_indices = np.unique(matrix_columns, return_inverse=True)
        origin = planner.layout.storage.origin[columns] * planner.layout.zero_sum
        return AdditiveComponents(
            columns,
            origin,
            term_indices,
            column_indices,
            is_manhattan.astype(bool),
            np.concatenate(scales),
        )

    def _compute_weights(self, terms: np.ndarray) -> np.ndarray:
        return terms["weight"][self.term_indices] * self.scales

    def compute_stump_weights(self, terms: np.ndarray) -> np.ndarray:
        """Return w such that each column's components equal −½·w·|x − z|, up to centering."""
        weights = self._compute_weights(terms) * np.where(self.is_manhattan, -2, 1)
        return np.bincount(self.column_indices, weights, len(self.columns))

    def compute_metric_weights(self, terms: np.ndarray) -> np.ndarray:
        """Return the weights of |x − z|, min(x, z) and x·z, of shape (3, n_columns)."""
        weights = np.zeros((3, len(self.columns)))
        indices = (1 - self.is_manhattan, self.column_indices)
        np.add.at(weights, indices, self._compute_weights(terms))
        return weights

    def extract_values(self, matrix: Matrix) -> np.ndarray:
        """Return the centered columns, of shape (n_rows, n_columns)."""
        return extract_dense_columns(matrix, self.columns, self.origin)


class SortedColumns(NamedTuple):
    """Each column's row positions and values in increasing order, of shape (n_columns, n_rows)."""

    order: np.ndarray
    values: np.ndarray

    @staticmethod
    def from_values(
        values: np.ndarray, check_cancelled: CancellationCheck = skip_cancellation_check
    ) -> "SortedColumns":
        shape = values.shape[::-1]
        result = SortedColumns(np.empty(shape, np.uint32), np.empty(shape))
        chunk_size = max(1, _SORT_CHUNK_VALUES // max(1, len(values)))

        def sort_chunk(start: int) -> None:
            check_cancelled()
            span = slice(start, start + chunk_size)
            columns = np.ascontiguousarray(values[:, span].T)
            result.order[span] = order = columns.argsort()
            order += np.arange(len(order))[:, None] * len(values)
            result.values[span] = columns.take(order)

        map_in_parallel(sort_chunk, range(0, shape[0], chunk_size))
        return result

    def select_rows(self, positions: np.ndarray) -> "SortedColumns":
        """Return the sorted columns of the rows at `positions`, without sorting again."""
        new_positions = np.full(self.order.shape[1], -1, np.int32)
        new_positions[positions] = np.arange(len(positions))
        shape = (len(self.order), len(positions))
        result = SortedColumns(np.empty(shape, np.uint32), np.empty(shape))
        _filter_sorted_columns(self, new_positions, result)
        return result


@compile_cached
def _filter_sorted_columns(
    columns: SortedColumns, new_positions: np.ndarray, out: SortedColumns
) -> None:
    for column in range(len(columns.order)):
        count, rank = 0, 0
        while count < out.order.shape[1]:
            position = new_positions[columns.order[column, rank]]
            out.order[column, count] = position
            out.values[column, count] = columns.values[column, rank]
            count += position >= 0
            rank += 1


@compile_inline
def _evaluate_component(is_manhattan: bool, x: float, prefix: Any, total: Any) -> float:
    """Return Σ βⱼ·|x − xⱼ| or Σ βⱼ·min(x, xⱼ), from (Σβ, Σβx) over xⱼ ≤ x and over all rows."""
    intersection = prefix[1] + x * (total[0] - prefix[0])
    return x * total[0] + total[1] - 2 * intersection if is_manhattan else intersection


@compile_cached
def _add_components(
    columns: SortedColumns,
    components: AdditiveComponents,
    terms: np.ndarray,
    indices: np.ndarray,
    beta: np.ndarray,
    out: np.ndarray,
) -> None:
    sorted_beta = np.empty(len(beta))
    for index in indices:
        column = components.column_indices[index]
        order, values = columns.order[column], columns.values[column]
        term, is_manhattan = terms[components.term_indices[index]], components.is_manhattan[index]
        products, weight = out[term.output], term.weight * components.scales[index]
        mass = moment = 0.0
        for rank in range(len(order)):
            sorted_beta[rank] = beta[order[rank]]
            mass += sorted_beta[rank]
            moment += sorted_beta[rank] * values[rank]
        total = (mass, moment)
        mass = moment = 0.0
        for rank in range(len(order)):
            mass += sorted_beta[rank]
            moment += sorted_beta[rank] * values[rank]
            value = _evaluate_component(is_manhattan, values[rank], (mass, moment), total)
            products[order[rank]] += weight * value


def multiply_additive(
    columns: SortedColumns, components: AdditiveComponents, terms: np.ndarray, beta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the affected outputs' indices, and their products of shape (n_outputs, n_rows)."""
    active = np.flatnonzero(terms["weight"][components.term_indices])
    terms, active_terms = terms.copy(), components.term_indices[active]
    output_indices, renumbered = np.unique(terms["output"][active_terms], return_inverse=True)
    terms["output"][active_terms] = renumbered
    products = np.zeros((len(output_indices), len(beta)))

    def add_chunk(indices: np.ndarray, out: np.ndarray = products) -> None:
        _add_components(columns, components, terms, indices, beta, out)

    if len(active) * len(beta) < 100_000:
        add_chunk(active)
    elif len(output_indices) > 1:
        thread_count = count_free_threads()
        map_in_parallel(
            add_chunk, [active[renumbered % thread_count == index] for index in range(thread_count)]
        )
    else:
        # The chunks are independent of the thread count, so that the rounding is too.
        chunks = np.array_split(active, min(len(active), 2 if len(beta) < 50_000 else 4))
        partial_sums = np.zeros((len(chunks), *products.shape))
        map_in_parallel(
            lambda index: add_chunk(chunks[index], partial_sums[index]), range(len(chunks))
        )
        partial_sums.sum(axis=0, out=products)
    return output_indices, products


@compile_cached
def compute_weight_vector(
    rows: PackedRows, groups: np.ndarray, sources: np.ndarray, beta: np.ndarray
) -> np.ndarray:
    """Return Σⱼ βⱼ·xⱼ on the linear groups' dense columns, followed by their sparse columns."""
    dense_width = rows.dense.shape[1]
    vector = np.zeros(dense_width + rows.sparse_width)
    for j in range(len(sources)):
        row = sources[j]
        for group in groups:
            for column in range(np.uint64(group.start), np.uint64(group.stop)):
                vector[column] += beta[j] * rows.dense[row, column]
            if group.sparse_format:
                partition = group.partition
                for entry in range(rows.indptr[partition, row], rows.indptr[partition, row + 1]):
                    vector[dense_width + rows.indices[entry]] += beta[j] * rows.values[entry]
    return vector


@compile_cached
def add_linear_products(
    rows: PackedRows,
    groups: np.ndarray,
    terms: np.ndarray,
    vector: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each target's dot product with a weight vector to `out[target, output]`."""
    sparse_weights = vector[rows.dense.shape[1] :]
    for i in range(len(targets)):
        row = targets[i]
        for group in groups:
            total = 0.0
            for column in range(np.uint64(group.start), np.uint64(group.stop)):
                total += vector[column] * rows.dense[row, column]
            if group.sparse_format:
                start, stop = (
                    rows.indptr[group.partition, row],
                    rows.indptr[group.partition, row + 1],
                )
                for entry in range(np.uint64(start), np.uint64(stop)):
                    total += sparse_weights[rows.indices[entry]] * rows.values[entry]
            for term in terms[group.first : group.last]:
                out[i, term.output] += term.weight * total
