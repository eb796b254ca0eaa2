"""A model with stump, histogram intersection and linear kernels as one function per column."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from kernmill_solver.jit.decorators import compile_cached, compile_inline
from kernmill_solver.kernels.cpu.additive import SortedColumns
from kernmill_solver.kernels.cpu.products import run_in_chunks
from kernmill_solver.kernels.definitions import Matrix
from kernmill_solver.kernels.operator import skip_cancellation_check

_BLOCK_ROWS = 1024


class PiecewiseLinearFunctions(NamedTuple):
    """For each column c, the function slopes[c]·u + Σᵢ bᵢ·min(u, knotᵢ) of u = x − origin[c].

    Attributes
    ----------
    origin, slopes : ndarray of shape (n_columns,)
    knots : ndarray of shape (n_knots,)
        Column c has the increasing knots `knots[starts[c]:starts[c + 1]]`.
    starts : ndarray of shape (n_columns + 1,)
    prefix_sums : ndarray of shape (n_knots + n_columns, 2)
        Row `starts[c] + c + i` holds Σb and Σb·knot over the first i knots of column c.
    """

    origin: np.ndarray
    slopes: np.ndarray
    knots: np.ndarray
    starts: np.ndarray
    prefix_sums: np.ndarray

    @staticmethod
    def from_support_vectors(
        support: Matrix, origin: np.ndarray, beta: np.ndarray, weights: np.ndarray, zero_sum: bool
    ) -> "PiecewiseLinearFunctions":
        """Build the functions, omitting the constant `weights[0] @ (beta @ support)`.

        Parameters
        ----------
        support : ndarray or csr_array of shape (n_support, n_columns)
            The support vectors, with `origin` subtracted.
        origin : ndarray of shape (n_columns,)
        beta : ndarray of shape (n_support,)
        weights : ndarray of shape (3, n_columns)
            The weights of |x − z|, min(x, z) and x·z.
        zero_sum : bool
            Whether `beta` sums to zero.
        """
        manhattan, intersection, dot = weights
        total = 0.0 if zero_sum else float(beta.sum())
        slopes = manhattan * total + dot * (beta @ support + total * origin)
        knot_weights = intersection - 2 * manhattan
        build_knots = _build_dense_knots if isinstance(support, np.ndarray) else _build_sparse_knots
        knots, starts, prefix_sums = build_knots(support, beta, knot_weights)
        if zero_sum:  # Σb is rounding error, which an extreme feature value would amplify.
            prefix_sums[starts[1:] + np.arange(len(knot_weights)), 0] = 0
        return PiecewiseLinearFunctions(origin, slopes, knots, starts, prefix_sums)

    def evaluate_at(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the function of `columns[i]` at `values[i]`, for each i."""
        out = np.empty(len(values))
        _fill_function_values(
            self, np.asarray(columns, np.intp), np.require(values, float, ("C", "W")), out
        )
        return out

    def get_slope_changes(self, columns: np.ndarray) -> np.ndarray:
        """Return Σb: each function's slope before its first knot minus that after its last."""
        return self.prefix_sums[self.starts[columns + 1] + columns, 0]

    def sum_by_output(
        self, X: np.ndarray, output_indices: np.ndarray, n_outputs: int
    ) -> np.ndarray:
        """Evaluate dense `X` into (n_rows, n_outputs), adding column c to `output_indices[c]`."""
        X, out = np.require(X, float, ("C", "W")), np.zeros((len(X), n_outputs))
        cost = (60.0 if len(self.knots) else 3.0) * len(output_indices)
        run_in_chunks(
            lambda span: add_function_values(self, X[span], output_indices, out[span]),
            len(X),
            cost,
            skip_cancellation_check,
        )
        return out


@compile_inline
def _evaluate_function(functions: PiecewiseLinearFunctions, column: int, x: float) -> float:
    u = x - functions.origin[column]
    start, stop = functions.starts[column], functions.starts[column + 1]
    if start == stop:
        return functions.slopes[column] * u
    index, remaining = np.uint64(start), np.uint64(stop - start)
    while remaining > 1:  # a branchless binary search
        half = remaining >> np.uint64(1)
        index += half * np.uint64(functions.knots[index + half] <= u)
        remaining -= half
    index += np.uint64(functions.knots[index] <= u) + np.uint64(column)
    sums = functions.prefix_sums
    slope = functions.slopes[column] + sums[stop + column, 0] - sums[index, 0]
    return sums[index, 1] + u * slope


@compile_cached
def _fill_function_values(
    functions: PiecewiseLinearFunctions, columns: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(values)):
        out[i] = _evaluate_function(functions, columns[i], values[i])


@compile_cached
def add_function_values(
    functions: PiecewiseLinearFunctions, X: np.ndarray, output_indices: np.ndarray, out: np.ndarray
) -> None:
    """Add each function's value at `X[row, column]` to `out[row, output_indices[column]]`."""
    for start in range(0, len(X), _BLOCK_ROWS):
        for column in range(len(output_indices)):
            for row in range(start, min(start + _BLOCK_ROWS, len(X))):
                out[row, output_indices[column]] += _evaluate_function(
                    functions, column, X[row, column]
                )


def _build_dense_knots(
    support: np.ndarray, beta: np.ndarray, knot_weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Make every distinct value of each nonlinear column a knot."""
    has_knots = knot_weights != 0
    order, knots = SortedColumns.from_values(support if has_knots.all() else support[:, has_knots])
    masses = beta[order] * knot_weights[has_knots, None]
    sums = np.zeros((len(knots), len(beta) + 1, 2))
    np.cumsum(masses, axis=1, out=sums[:, 1:, 0])
    np.cumsum(masses * knots, axis=1, out=sums[:, 1:, 1])
    is_kept = np.ones(sums.shape[:2], bool)  # the empty sum, and the last of each run of ties
    is_kept[:, 1:-1] = knots[:, :-1] != knots[:, 1:]
    knot_counts = np.zeros(len(knot_weights), np.int64)
    knot_counts[has_knots] = is_kept.sum(axis=1) - 1
    prefix_sums = sums.reshape(-1, 2).compress(is_kept.ravel(), axis=0)
    if not has_knots.all():
        preceding_counts = np.cumsum(knot_counts + has_knots)
        prefix_sums = np.insert(prefix_sums, preceding_counts[~has_knots], 0, axis=0)
    return knots[is_kept[:, 1:]], np.append(0, knot_counts.cumsum()), prefix_sums


def _build_sparse_knots(
    support: Matrix, beta: np.ndarray, knot_weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Make every distinct value of each nonlinear column a knot, including 0."""
    nonlinear, column_count = np.flatnonzero(knot_weights), len(knot_weights)
    entries = sparse.coo_array(support[:, nonlinear])
    nonzero_masses = np.bincount(entries.col, beta[entries.row], len(nonlinear))
    has_zero = np.bincount(entries.col, minlength=len(nonlinear)) < len(beta)
    columns = np.concatenate([nonlinear[entries.col], nonlinear[has_zero]])
    values = np.concatenate([entries.data, np.zeros(has_zero.sum())])
    masses = np.concatenate([beta[entries.row], (beta.sum() - nonzero_masses)[has_zero]])
    order = np.lexsort((values, columns))
    columns, values = columns[order], values[order]
    is_distinct = (np.diff(columns, prepend=-1) != 0) | (np.diff(values, prepend=0) != 0)
    run_starts = np.flatnonzero(is_distinct)
    columns, knots = columns[run_starts], values[run_starts]
    starts = np.searchsorted(columns, np.arange(column_count + 1))
    sums, indices = np.zeros((len(knots) + column_count, 2)), np.arange(len(knots)) + columns + 1
    sums[indices, 0] = np.add.reduceat(masses[order], run_starts) * knot_weights[columns]
    sums[indices, 1] = sums[indices, 0] * knots
    sums = sums.cumsum(axis=0)
    sums -= np.repeat(sums[starts[:-1] + np.arange(column_count)], np.diff(starts) + 1, axis=0)
    return knots, starts, sums
