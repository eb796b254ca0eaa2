"""Packs a matrix for kernel evaluation, as dense, binary or sparse columns.

The storage is selected per column, so that one-hot columns next to continuous ones, or rare words
next to common ones, each get a suitable format. Column scales are multiplied into the packed
values, so they cost nothing per pair of rows.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.kernels.cpu.metrics import (
    BINARY,
    INVERTED_INDEX,
    MAX_ONES_PER_ROW,
    SCALED_BINARY,
    PackedRows,
    fill_sparse_norms,
)
from kernmill_solver.kernels.definitions import Matrix, PairwiseMetric, PairwiseTerm, as_matrix

MAX_DENSE_VALUES = 2**29
_MIN_SPARSE_ROWS = 512
_MIN_SPARSE_COLUMNS = 8
_MIN_EXPANDED_COLUMNS = 4
_MAX_BINARY_COLUMNS = 2048
_MAX_SPARSE_DENSITY = 0.15  # an inverted index costs the square of a column's density

GROUP_DTYPE = np.dtype(
    [
        # Set by `StorageLayout`:
        ("metric_code", np.int64),
        ("is_distance", np.int64),
        ("start", np.int64),  # the dense columns are `start:stop`
        ("stop", np.int64),
        ("sparse_format", np.int64),
        ("partition", np.int64),  # of the sparse columns
        ("is_expanded", np.int64),
        # Set by `KernelPlanner`:
        ("first", np.int64),  # the terms are `first:last`
        ("last", np.int64),
        ("structure", np.int64),
        ("mode", np.int64),
        ("table_offset", np.int64),
        ("output", np.int64),  # the first output of LEVEL_SUMS and SPLINE_SUMS
        ("uses_levels", np.int64),
        # Copied from a `lookup_tables.Grid`:
        ("size", np.int64),
        ("interval_bits", np.int64),
        ("uses_sqrt", np.int64),
        ("scale", np.float64),
        ("max_argument", np.float64),
    ]
)
"""A group: one pairwise term and the kernels that share it, as compiled code reads them."""


class NotBinaryError(Exception):
    """Columns stored as binary features contain other values, or too many ones in a row."""


class ColumnStorage(NamedTuple):
    """The storage format of each column of a matrix."""

    is_sparse: np.ndarray  # (n_features,)
    is_binary: bool  # whether the sparse columns contain only 0 and 1
    origin: np.ndarray  # (n_features,): the center of the dense columns


class CsrArrays(NamedTuple):
    """The arrays of a CSR matrix, in the dtypes that compiled code expects."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


@compile_cached
def _convert_dense_to_csr(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    indptr, column_count = np.zeros(len(matrix) + 1, np.int64), np.uint64(matrix.shape[1])
    # Pages that are never written are never committed.
    indices, data = np.empty(matrix.size + 1, np.int32), np.empty(matrix.size + 1)
    count = np.uint64(0)
    for row in range(len(matrix)):
        row_values = matrix[row]
        for column in range(column_count):
            value = row_values[column]
            indices[count], data[count] = column, value
            count += np.uint64(value != 0)
        indptr[row + 1] = count
    return indptr, indices[: indptr[-1]], data[: indptr[-1]]


def compress_if_sparse(matrix: Matrix) -> Matrix:
    """Convert a large dense matrix that is mostly zeros to CSR, so that it is scanned only once."""
    if not isinstance(matrix, np.ndarray) or len(matrix) < _MIN_SPARSE_ROWS:
        return matrix
    sample = matrix[:: len(matrix) // 64]
    if matrix.shape[1] < 32 or matrix.size >= 2**31 or np.count_nonzero(sample) > sample.size / 5:
        return matrix
    indptr, indices, data = _convert_dense_to_csr(matrix)
    return sparse.csr_array((data, indices, indptr.astype(np.int32)), shape=matrix.shape)


def to_csr_arrays(matrix: Matrix) -> CsrArrays:
    if isinstance(matrix, np.ndarray):
        return CsrArrays(*_convert_dense_to_csr(matrix))
    return CsrArrays(
        np.require(matrix.indptr, np.int64, ("C", "W")),
        np.require(matrix.indices, np.int32, ("C", "W")),
        np.require(matrix.data, np.float64, ("C", "W")),
    )


@compile_cached
def _extract_sparse_columns(matrix: CsrArrays, column_map: np.ndarray) -> tuple[Any, ...]:
    """Renumber the columns by `column_map`, dropping zeros and the columns that map to −1.

    The last result is whether the values can be stored as binary features.
    """
    indptr = np.zeros(len(matrix.indptr), np.int64)
    indices, data = np.empty(len(matrix.indices), np.uint32), np.empty(len(matrix.indices))
    count, is_binary = 0, True
    for row in range(len(indptr) - 1):
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            column = column_map[matrix.indices[entry]]
            if column >= 0 and matrix.data[entry] != 0:
                indices[count], data[count] = column, matrix.data[entry]
                is_binary &= data[count] == 1
                count += 1
        indptr[row + 1] = count
        is_binary &= count - indptr[row] <= MAX_ONES_PER_ROW
    return indptr, indices[:count], data[:count], is_binary


@compile_cached
def _copy_columns(
    matrix: np.ndarray, columns: Any, origin: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(matrix)):
        row_values, out_row = matrix[row], out[row]
        for index in range(len(columns)):
            out_row[index] = (row_values[np.uint64(columns[index])] - origin[index]) * factors[
                index
            ]


@compile_cached
def _gather_csr_columns(matrix: CsrArrays, columns: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to `matrix[:, columns]`. SciPy's indexing would dominate a one-row prediction."""
    row_values = np.zeros(columns.max() + 1)
    for row in range(len(out)):
        entries = range(matrix.indptr[row], matrix.indptr[row + 1])
        for entry in entries:
            if matrix.indices[entry] < len(row_values):
                row_values[matrix.indices[entry]] += matrix.data[entry]
        for index in range(len(columns)):
            out[row, index] = row_values[np.uint64(columns[index])]
        for entry in entries:
            if matrix.indices[entry] < len(row_values):
                row_values[matrix.indices[entry]] = 0


@compile_cached
def _fill_half_norms(dense: np.ndarray, spans: np.ndarray) -> None:
    """Set the column after each range of columns, a row of `spans`, to their −½‖x‖²."""
    for row in dense:
        for span in range(len(spans)):
            total = 0.0
            for column in range(np.uint64(spans[span, 0]), np.uint64(spans[span, 1])):
                total += np.float64(row[column]) ** 2
            row[spans[span, 1]] = -0.5 * total


def extract_dense_columns(
    matrix: Matrix,
    columns: np.ndarray,
    origin: np.ndarray | None = None,
    dtype: type = np.float64,
    factors: np.ndarray | None = None,
) -> np.ndarray:
    """Return `(matrix[:, columns] - origin) * factors` as a new dense array."""
    if matrix.shape[0] * len(columns) > MAX_DENSE_VALUES:
        raise InputError(
            f"The kernels require {len(columns):,} dense columns of {matrix.shape[0]:,} rows, "
            f"which exceeds the limit of {MAX_DENSE_VALUES:,} values. Use fewer column sets or "
            "fewer rows.",
            code="too_large",
            field="kernels",
        )
    # NumPy requests huge pages, and Numba's allocator does not.
    out: np.ndarray = np.empty((matrix.shape[0], len(columns)), dtype)
    if len(columns):
        origin = np.zeros(len(columns)) if origin is None else origin
        factors = np.ones(len(columns)) if factors is None else factors
        columns = np.array(columns, np.intp)
        if not isinstance(matrix, np.ndarray):
            gathered = out if dtype is np.float64 else np.empty(out.shape)
            _gather_csr_columns(to_csr_arrays(matrix), columns, gathered)
            matrix, columns = gathered, np.arange(len(columns))
        _copy_columns(as_matrix(matrix), columns, origin, factors, out)
    return out


def select_storage(matrix: Matrix, origin: np.ndarray | None = None) -> ColumnStorage:
    """Select each column's format from its values. `origin` defaults to the dense columns' mean."""
    row_count, column_count = matrix.shape
    is_sparse, uses_binary = np.zeros(column_count, bool), False
    if isinstance(matrix, np.ndarray):
        sample = matrix[:: max(1, row_count // 64)]
        if (
            row_count < _MIN_SPARSE_ROWS
            or np.count_nonzero(sample == 0) < _MIN_SPARSE_COLUMNS * len(sample) / 4
        ):
            origin = matrix.sum(axis=0) / row_count if origin is None else origin
            return ColumnStorage(is_sparse, uses_binary, origin)
    indptr, indices, data = to_csr_arrays(matrix)
    is_uncentered = np.ones(column_count, bool) if origin is None else origin == 0
    nonzero_counts = np.bincount(indices, minlength=column_count)
    is_rare = is_uncentered & (nonzero_counts < _MAX_SPARSE_DENSITY * row_count)
    is_binary = is_uncentered.copy()
    is_binary[indices[data != 1]] = False
    if (
        _MIN_SPARSE_COLUMNS <= is_binary.sum() <= _MAX_BINARY_COLUMNS
        and (is_rare & ~is_binary).sum() <= 64
    ):
        cumulative_ones = np.concatenate(([0], np.cumsum(is_binary[indices])))
        uses_binary = bool(np.diff(cumulative_ones[indptr]).max() <= MAX_ONES_PER_ROW)
    if uses_binary:
        is_sparse = is_binary
    elif is_rare.sum() >= 64:
        is_sparse = is_rare
    if origin is None:
        origin = np.where(is_sparse, 0.0, np.bincount(indices, data, column_count) / row_count)
    return ColumnStorage(is_sparse, uses_binary, origin)


class _SparsePartition(NamedTuple):
    pairwise: PairwiseTerm
    column_map: np.ndarray  # for each matrix column, its index among all sparse columns, or −1
    size: int


class StorageLayout:
    """The position of each pairwise term's columns in `PackedRows`.

    Parameters
    ----------
    pairwise_terms : list of PairwiseTerm
    storage : ColumnStorage
    zero_sum : bool
        Whether all coefficient vectors sum to zero. See `PairwiseTerm.allows_centering`.

    Attributes
    ----------
    groups : ndarray of shape (n_pairwise_terms,) and dtype GROUP_DTYPE
    norm_spans : ndarray of shape (n_spans, 2)
        The dense column ranges that are followed by a column of −½‖x‖².
    """

    def __init__(
        self, pairwise_terms: list[PairwiseTerm], storage: ColumnStorage, zero_sum: bool
    ) -> None:
        self.storage, self.zero_sum = storage, zero_sum
        self.partitions: list[_SparsePartition] = []
        self.sparse_width = 0
        self._power_spans: list[tuple[slice, float]] = []
        dense_columns, gram_columns = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
        centering_mask, records, scaled_spans, norm_spans = [], [], [], []
        dense_width = gram_width = 0
        has_sparse_columns = storage.is_sparse.any()
        for pairwise in pairwise_terms:
            columns, metric = pairwise.columns, pairwise.metric
            if metric is PairwiseMetric.PRECOMPUTED:
                records.append((int(metric), False, gram_width, gram_width, 0, 0, False))
                gram_columns.append(columns)
                gram_width += len(columns)
                continue
            sparse_format = partition = 0
            if has_sparse_columns:
                is_sparse = storage.is_sparse[columns]
                if is_sparse.sum() >= _MIN_SPARSE_COLUMNS:
                    sparse_format, partition = self._add_partition(
                        pairwise.select_columns(is_sparse)
                    )
                    pairwise = pairwise.select_columns(~is_sparse)
                    columns = pairwise.columns
            span = slice(dense_width, dense_width + len(columns))
            if pairwise.scales is not None:
                scaled_spans.append((span, pairwise.value_factors))
            if pairwise.power is not None:
                self._power_spans.append((span, pairwise.power))
            has_norm = (
                len(columns) >= _MIN_EXPANDED_COLUMNS and metric is PairwiseMetric.SQUARED_EUCLIDEAN
            )
            records.append(
                (
                    int(metric),
                    metric.is_distance,
                    span.start,
                    span.stop,
                    sparse_format,
                    partition,
                    has_norm,
                )
            )
            if has_norm:  # `pack_matrix` overwrites this placeholder column
                norm_spans.append((span.start, span.stop))
                columns = np.concatenate((columns, columns[:1]))
            dense_columns.append(columns)
            centering_mask += [pairwise.is_centered(zero_sum)] * len(columns)
            dense_width += len(columns)
        self.groups = np.zeros(len(pairwise_terms), GROUP_DTYPE)
        for name, values in zip(GROUP_DTYPE.names or (), zip(*records, strict=True), strict=False):
            self.groups[name] = values
        self._dense_columns = np.concatenate(dense_columns)
        self._gram_columns = np.concatenate(gram_columns)
        self._origin = storage.origin[self._dense_columns] * np.array(centering_mask, bool)
        for span, power in self._power_spans:
            self._origin[span] = np.maximum(self._origin[span], 0) ** power
        self.norm_spans = np.array(norm_spans, np.int64).reshape(-1, 2)
        self._sparse_factors = np.concatenate(
            [np.empty(0), *(partition.pairwise.value_factors for partition in self.partitions)]
        )
        self._factors = np.ones(dense_width)
        for span, factors in scaled_spans:
            self._factors[span] = factors

    def _add_partition(self, pairwise: PairwiseTerm) -> tuple[int, int]:
        """Add a partition for a term on sparse columns, and return its format and its index."""
        start, size = self.sparse_width, len(pairwise.columns)
        column_map = np.full(len(self.storage.is_sparse), -1, np.int32)
        column_map[pairwise.columns] = np.arange(start, start + size)
        is_scaled = pairwise.scales is not None and (pairwise.scales != 1).any()
        self.partitions.append(_SparsePartition(pairwise, column_map, size))
        self.sparse_width += size
        binary_format = SCALED_BINARY if is_scaled else BINARY
        return binary_format if self.storage.is_binary else INVERTED_INDEX, len(self.partitions) - 1

    def pack_matrix(self, matrix: Matrix, dtype: type, include_gram: bool = True) -> PackedRows:
        """Pack `matrix`. Rows that are never targets do not need `include_gram`."""
        transformed, columns = matrix, self._dense_columns
        if self._power_spans:
            transformed, columns = extract_dense_columns(matrix, columns), np.arange(len(columns))
            for span, power in self._power_spans:
                transformed[:, span] = np.maximum(transformed[:, span], 0) ** power
        dense = extract_dense_columns(transformed, columns, self._origin, dtype, self._factors)
        _fill_half_norms(dense, self.norm_spans)
        if include_gram and len(self._gram_columns):
            gram = self._pack_gram(matrix, dtype)
        else:
            gram = np.empty((0, 0), dtype)
        sparse_arrays = self._pack_sparse(matrix, dtype)
        return PackedRows(dense, *sparse_arrays, gram, self.sparse_width, self.storage.is_binary)

    def _pack_gram(self, matrix: Matrix, dtype: type) -> np.ndarray:
        is_prefix = np.array_equal(self._gram_columns, np.arange(len(self._gram_columns)))
        if is_prefix and dtype is np.float64 and isinstance(matrix, np.ndarray):
            return as_matrix(matrix)
        return extract_dense_columns(matrix, self._gram_columns, None, dtype)

    def _pack_sparse(self, matrix: Matrix, dtype: type) -> tuple[Any, Any, Any, Any]:
        shape = (len(self.partitions), matrix.shape[0] + 1)
        all_indptr, norms = np.empty(shape, np.int64), np.empty(shape, dtype)
        if not self.partitions:
            return all_indptr, np.empty(0, np.uint32), np.empty(0, dtype), norms
        csr, all_indices, all_values, offset = to_csr_arrays(matrix), [], [], 0
        for index, partition in enumerate(self.partitions):
            pairwise = partition.pairwise
            indptr, indices, values, is_binary = _extract_sparse_columns(csr, partition.column_map)
            if self.storage.is_binary and not is_binary:
                raise NotBinaryError
            if pairwise.power is not None:
                values = np.maximum(values, 0) ** pairwise.power
            if pairwise.scales is not None:
                values *= self._sparse_factors.take(indices)
            values = values.astype(dtype, copy=False)
            fill_sparse_norms(
                int(pairwise.metric), pairwise.is_distance, indptr, values, norms[index]
            )
            all_indptr[index] = indptr + offset
            offset += len(indices)
            all_indices.append(indices)
            all_values.append(values)
        return all_indptr, np.concatenate(all_indices), np.concatenate(all_values), norms
