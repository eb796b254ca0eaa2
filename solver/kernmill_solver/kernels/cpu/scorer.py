"""Prediction: the decision values of a trained model, before the bias is added."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.jit.simd import broadcast_like, count_lanes, load, store
from kernmill_solver.kernels.cpu.additive import (
    AdditiveComponents,
    add_linear_products,
    compute_weight_vector,
)
from kernmill_solver.kernels.cpu.layout import ColumnStorage, CsrArrays, to_csr_arrays
from kernmill_solver.kernels.cpu.metrics import PackedRows, Panel
from kernmill_solver.kernels.cpu.piecewise_linear import (
    PiecewiseLinearFunctions,
    add_function_values,
)
from kernmill_solver.kernels.cpu.planner import ADDITIVE, LINEAR
from kernmill_solver.kernels.cpu.products import run_in_chunks
from kernmill_solver.kernels.cpu.support_vectors import PackedSupportVectors
from kernmill_solver.kernels.cpu.tiles import DIRECT, fill_tiles
from kernmill_solver.kernels.definitions import KernelTable, Matrix
from kernmill_solver.kernels.operator import skip_cancellation_check

_BLOCK_ROWS = 64
_MAX_CHUNK_VALUES = 2**22


@compile_cached
def _add_sparse_product(block: np.ndarray, coefficients: CsrArrays, out: np.ndarray) -> None:
    """Add `block @ coefficients.T` to `out`, processing two vectors of rows at a time."""
    lane_count = count_lanes(block)
    batch_size = 2 * lane_count
    transposed, sums = np.empty((block.shape[1], batch_size)), np.empty(batch_size)
    for start in range(0, len(block), batch_size):
        batch, out_rows = block[start : start + batch_size], out[start : start + batch_size]
        for source in range(block.shape[1]):
            for row in range(batch_size):
                transposed[source, row] = batch[row, source] if row < len(batch) else 0.0
        for problem in range(out.shape[1]):
            sum0 = sum1 = broadcast_like(block, 0)
            for entry in range(coefficients.indptr[problem], coefficients.indptr[problem + 1]):
                offset, beta = coefficients.indices[entry] * batch_size, coefficients.data[entry]
                sum0 = sum0 + load(transposed, offset) * beta
                sum1 = sum1 + load(transposed, offset + lane_count) * beta
            store(sums, 0, sum0)
            store(sums, lane_count, sum1)
            for row in range(len(batch)):
                out_rows[row, problem] += sums[row]


class Scorer:
    """Computes Σⱼ coefficients[problem, j]·k(x, support[j]), for k the sum of a table's kernels.

    Parameters
    ----------
    table : KernelTable
    support : ndarray or csr_array of shape (n_support, n_features)
    coefficients : csr_array of shape (n_problems, n_support)
    zero_sum : bool
        Whether each problem's coefficients sum to zero.
    storage : ColumnStorage
    """

    def __init__(
        self,
        table: KernelTable,
        support: Matrix,
        coefficients: sparse.csr_array,
        zero_sum: bool,
        storage: ColumnStorage,
    ) -> None:
        self._support = PackedSupportVectors(table, support, zero_sum, storage)
        planner = self._support.planner
        self._kernel = planner.kernel_sum
        self._problem_count, support_count = coefficients.shape
        self._weight_vectors: list[np.ndarray] = []
        self._functions: list[tuple[PiecewiseLinearFunctions, np.ndarray]] = []
        self._constants = np.zeros(self._problem_count)
        if planner.has_structure and support_count > 32 * self._problem_count:
            self._precompute_structured_groups(support, coefficients)
        # The coefficients by panel: dense for one problem, and sparse for several.
        self._dense_beta: list[np.ndarray] = []
        self._sparse_beta: list[tuple[Panel, CsrArrays]] = []
        if self._kernel.cost and self._problem_count == 1:
            self._dense_beta = self._support.pad_coefficients(coefficients.toarray()[0])
        elif self._kernel.cost:
            self._sparse_beta = [
                (panel, to_csr_arrays(coefficients[:, span]))
                for span, panel in self._support.panels
            ]
        self._chunk_rows = max(256, _MAX_CHUNK_VALUES // max(1, planner.rows.dense.shape[1]))

    def _precompute_structured_groups(
        self, support: Matrix, coefficients: sparse.csr_array
    ) -> None:
        """Replace linear groups by weight vectors, and additive ones by 1-D functions."""
        planner, groups, terms = (
            self._support.planner,
            self._kernel.plan.groups,
            self._kernel.plan.terms,
        )
        structures = groups["structure"] * (groups["mode"] == DIRECT)
        if (structures == ADDITIVE).sum() != (groups["structure"] == ADDITIVE).sum():
            structures[structures == ADDITIVE] = 0
        self._linear_groups = groups[structures == LINEAR]
        self._components = AdditiveComponents.from_planner(planner)
        values = (
            self._components.extract_values(support) if (structures == ADDITIVE).any() else None
        )
        weights = self._components.compute_metric_weights(terms)
        origin = np.zeros(weights.shape[1])  # `values` is already centered
        for problem, (start, stop) in enumerate(pairwise(coefficients.indptr)):
            sources = coefficients.indices[start:stop].astype(np.intp)
            beta = coefficients.data[start:stop].copy()
            if len(self._linear_groups):
                self._weight_vectors.append(
                    compute_weight_vector(planner.rows, self._linear_groups, sources, beta)
                )
            if values is not None:
                source_values = values[sources]
                functions = PiecewiseLinearFunctions.from_support_vectors(
                    source_values, origin, beta, weights, planner.layout.zero_sum
                )
                self._functions.append((functions, np.full(len(origin), problem)))
                self._constants[problem] = weights[0] @ (beta @ source_values)
        self._kernel = self._kernel.drop_groups(structures > 0)

    def __call__(self, X: Matrix) -> np.ndarray:
        """Return shape (n_rows, n_problems). Raises `NotBinaryError` as `pack_rows` does."""
        row_count, chunk_rows = X.shape[0], self._chunk_rows
        if row_count > chunk_rows:
            starts = range(0, row_count, chunk_rows)
            return np.concatenate([self(X[start : start + chunk_rows]) for start in starts])
        if self._kernel.cost or self._weight_vectors:
            scores = self._score_packed_rows(self._support.pack_rows(X))
        else:
            scores = np.zeros((row_count, self._problem_count))
        if self._functions:
            self._add_additive_scores(self._components.extract_values(X), scores)
        return scores

    def _score_packed_rows(self, rows: PackedRows) -> np.ndarray:
        row_count = len(rows.dense)
        if self._dense_beta:
            scores = self._support.multiply(self._kernel, rows, self._dense_beta)
        else:
            scores = np.zeros((row_count, self._problem_count))
        for panel, coefficients in self._sparse_beta:
            self._add_multiclass_scores(rows, panel, coefficients, scores)
        for problem, vector in enumerate(self._weight_vectors):
            products, terms = np.zeros((row_count, 1)), self._kernel.plan.terms
            add_linear_products(
                rows, self._linear_groups, terms, vector, np.arange(row_count), products
            )
            scores[:, problem] += products[:, 0]
        return scores

    def _add_multiclass_scores(
        self, rows: PackedRows, panel: Panel, coefficients: CsrArrays, scores: np.ndarray
    ) -> None:
        """Compute each kernel value once for all the problems that share its support vector."""
        all_targets = np.arange(len(scores))

        def score_chunk(span: slice) -> None:
            targets, out = all_targets[span], scores[span]
            buffer = np.empty((min(_BLOCK_ROWS, len(targets)), panel.width))
            for start in range(0, len(targets), _BLOCK_ROWS):
                batch = targets[start : start + _BLOCK_ROWS]
                block = buffer[: len(batch)]
                fill_tiles(rows, batch, panel, self._kernel.plan, block)
                _add_sparse_product(block, coefficients, out[start : start + len(batch)])

        cost = self._kernel.cost * panel.width + len(coefficients.data) / 4
        run_in_chunks(score_chunk, len(scores), cost, skip_cancellation_check)

    def _add_additive_scores(self, values: np.ndarray, scores: np.ndarray) -> None:
        def score_chunk(span: slice) -> None:
            for functions, output_indices in self._functions:
                add_function_values(functions, values[span], output_indices, scores[span])

        scores += self._constants
        cost = 60.0 * values.shape[1] * self._problem_count
        run_in_chunks(score_chunk, len(values), cost, skip_cancellation_check)
