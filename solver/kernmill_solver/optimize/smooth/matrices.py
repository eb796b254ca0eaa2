"""The Gram matrices of a group's problems: stored, or evaluated in every product."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.kernels.operator import KernelOperator
from kernmill_solver.optimize.smooth.groups import divide_or_zero

MAX_STORED_GRAM_BYTES = 512 << 20
_STORED_ENTRY_COST = 0.4  # CPU cycles per entry of a product
_MAX_SERIAL_CELLS, _CHUNK_COUNT = 2**21, 8


class GramMatrices(ABC):
    """One Gram matrix per problem, each up to a constant offset.

    Attributes
    ----------
    shape : tuple of (n_problems, n_rows)
    dtype : type
        The precision of the entries.
    entry_cost : float
        The cost of a product per entry, in CPU cycles.
    """

    shape: tuple[int, int]
    dtype: type
    entry_cost: float

    @abstractmethod
    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        """Return each matrix times its vector. Both arrays are float64, and have `shape`."""

    @abstractmethod
    def compute_diagonals(self) -> np.ndarray:
        """Return the diagonals, with the same offset as the other entries."""

    @abstractmethod
    def compute_rows(self, positions: np.ndarray) -> np.ndarray:
        """Return the rows at `positions` (n_problems, n), of shape (n_problems, n, n_rows)."""


class StoredMatrices(GramMatrices):
    """Matrices in one array `blocks`, of shape (n_problems, n_rows, n_rows)."""

    entry_cost = _STORED_ENTRY_COST

    def __init__(self, blocks: np.ndarray) -> None:
        self._blocks, self.shape, self.dtype = blocks, blocks.shape[:2], blocks.dtype.type

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        scales = np.abs(vectors).max(axis=1, keepdims=True)  # float32 has a narrow range
        vectors = divide_or_zero(vectors, scales).astype(self.dtype)
        if self._blocks.size <= _MAX_SERIAL_CELLS:
            return np.matvec(self._blocks, vectors) * scales
        chunks = np.array_split(self._blocks, _CHUNK_COUNT, axis=1)
        return np.hstack(map_in_parallel(lambda chunk: np.matvec(chunk, vectors), chunks)) * scales

    def compute_diagonals(self) -> np.ndarray:
        return self._blocks.diagonal(axis1=1, axis2=2)

    def compute_rows(self, positions: np.ndarray) -> np.ndarray:
        return self._blocks[np.arange(len(positions))[:, None], positions]


class OperatorMatrices(GramMatrices):
    """The submatrices of `operator` at `rows` (n_problems, n_rows), which are never stored."""

    def __init__(self, operator: KernelOperator, rows: np.ndarray) -> None:
        self._operator, self._rows = operator, rows
        self.shape, self.dtype, self.entry_cost = rows.shape, operator.dtype, operator.cost / 2

    @cached_property
    def _operators(self) -> list[KernelOperator]:
        return [self._operator.select_rows(positions) for positions in self._rows]

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        products = np.zeros(self.shape)
        for operator, vector, product in zip(self._operators, vectors, products, strict=True):
            if scale := np.abs(vector).max():
                product[:] = operator.multiply(vector / scale) * scale
        return products

    def compute_diagonals(self) -> np.ndarray:
        diagonals = np.array([operator.compute_diagonal() for operator in self._operators])
        for operator, diagonal in zip(self._operators, diagonals, strict=True):
            smallest = np.abs(diagonal).argmin(keepdims=True)
            diagonal += operator.compute_block(smallest)[0] - diagonal[smallest]
        return diagonals

    def compute_rows(self, positions: np.ndarray) -> np.ndarray:
        rows, columns = np.empty((*positions.shape, self.shape[1])), np.arange(self.shape[1])
        for operator, targets, out in zip(self._operators, positions, rows, strict=True):
            operator.compute_cross_block(targets, columns, out)
        return rows


@compile_cached
def copy_blocks(matrix: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Set `out[k]` to `matrix[rows[k]][:, rows[k]]`, several times faster than NumPy's indexing."""
    for k in range(len(rows)):
        for i in range(rows.shape[1]):
            source, target = matrix[rows[k, i]], out[k, i]
            for j in range(rows.shape[1]):
                target[j] = source[np.uint64(rows[k, j])]


class GramStore:
    """Creates the `GramMatrices` of groups, for one precision and one vector of kernel weights.

    Parameters
    ----------
    operator : KernelOperator
        On the distinct rows of all problems.
    sizes : ndarray of shape (n_problems,)
    max_bytes : int
        The memory for stored matrices.

    Attributes
    ----------
    is_shared : bool
        Whether one matrix on all rows is stored, from which the problems' matrices are copied.
    """

    def __init__(self, operator: KernelOperator, sizes: np.ndarray, max_bytes: int) -> None:
        self.operator, self._shared = operator, None
        self._max_cells = max_bytes // np.dtype(operator.dtype).itemsize
        copied_cells = 0 if len(sizes) == 1 else sizes.max() ** 2
        self.is_shared = len(operator) ** 2 <= min((sizes**2).sum(), self._max_cells - copied_cells)
        if self.is_shared:
            self._shared = operator.compute_block(np.arange(len(operator)))

    def create_matrices(self, rows: np.ndarray) -> GramMatrices:
        """Return the matrices at `rows`, of shape (n_problems, n_rows). Threads may call this."""
        if self._shared is not None:
            if np.array_equal(rows, np.arange(len(self.operator))[None]):
                return StoredMatrices(self._shared[None])
            copies = np.empty((*rows.shape, rows.shape[1]), self._shared.dtype)
            copy_blocks(self._shared, rows, copies)
            return StoredMatrices(copies)
        if rows.size * rows.shape[1] > self._max_cells:
            return OperatorMatrices(self.operator, rows)
        blocks = [self.operator.compute_block(positions) for positions in rows]
        return StoredMatrices(blocks[0][None] if len(blocks) == 1 else np.array(blocks))
