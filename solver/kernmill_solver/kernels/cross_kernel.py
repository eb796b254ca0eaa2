"""A tall block of a kernel matrix, which is evaluated a few rows at a time."""

from collections.abc import Callable

import numpy as np

from kernmill_solver.common.threads import map_in_parallel

RowTransform = Callable[[slice, np.ndarray], np.ndarray]
"""Maps a slice of the targets and one value per target to another value per target."""

_BLOCK_VALUES = 2**19  # a block stays in the CPU cache between its two products
_MAX_TASKS = 128
_GRAM_BATCH_ROWS, _GRAM_STRIP_ROWS = 2048, 256
_DIRECTION_COUNT = 64


class CrossKernel:
    """The matrix K[targets][:, sources] of a `KernelOperator`, for repeated products.

    Parameters
    ----------
    fill_rows : callable
        `fill_rows(span, out)` writes the rows `span` to the first columns of the C-ordered `out`.
    shape : tuple of int
        The numbers of targets and sources.
    width : int
        The number of columns that `out` must have, including padding.
    dtype : type
    check_cancelled : callable
        Is called between blocks of rows, and cancels by raising.
    cache_bytes : int
        The memory in which `multiply_chained` may store rows between calls.
    """

    def __init__(
        self,
        fill_rows: Callable[[slice, np.ndarray], object],
        shape: tuple[int, int],
        width: int,
        dtype: type,
        check_cancelled: Callable[[], None],
        cache_bytes: int = 0,
    ) -> None:
        self.shape, self.check_cancelled = shape, check_cancelled
        self._fill_rows, self._width, self._dtype = fill_rows, width, dtype
        self._block_rows = max(1, min(shape[0], max(16, _BLOCK_VALUES // width // 16 * 16)))
        cached_rows = min(shape[0], cache_bytes // (width * np.dtype(dtype).itemsize))
        if 4 * cached_rows < shape[0]:  # the saving would not justify the memory
            cached_rows = 0
        self._cache: np.ndarray = np.empty((cached_rows, width), dtype)
        self._cached_starts: set[int] = set()

    def _load_block(self, start: int, buffer: np.ndarray) -> tuple[slice, np.ndarray]:
        """Return the block of rows at `start`, from the cache or evaluated into `buffer`."""
        self.check_cancelled()
        span = slice(start, min(start + self._block_rows, self.shape[0]))
        is_cacheable = span.stop <= len(self._cache)
        block = self._cache[span] if is_cacheable else buffer[: span.stop - start]
        if start not in self._cached_starts:
            self._fill_rows(span, block)
            if is_cacheable:
                self._cached_starts.add(start)
        return span, block[:, : self.shape[1]]

    def _create_buffer(self) -> np.ndarray:
        return np.empty((self._block_rows, self._width), self._dtype)

    def multiply_chained(self, beta: np.ndarray, transform: RowTransform) -> np.ndarray:
        """Compute Kᵀ·transform(K·beta), evaluating each kernel value once.

        Parameters
        ----------
        beta : ndarray of shape (n_sources,)
        transform : RowTransform
            Is called on slices that cover the targets once, in any order and from any thread.

        Returns
        -------
        ndarray of shape (n_sources,)
        """
        starts, beta = np.arange(0, self.shape[0], self._block_rows), beta.astype(self._dtype)

        def multiply_blocks(task_starts: np.ndarray) -> np.ndarray:
            total, buffer = np.zeros(len(beta)), self._create_buffer()
            for start in task_starts.tolist():
                span, block = self._load_block(start, buffer)
                values = transform(span, (block @ beta).astype(np.float64))
                total += values.astype(self._dtype) @ block
            return total

        # The tasks are independent of the thread count, so that the rounding is too.
        tasks = np.array_split(starts, max(1, min(len(starts) // 2, _MAX_TASKS)))
        return sum(map_in_parallel(multiply_blocks, tasks), np.zeros(len(beta)))

    def compute_gram(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower triangle of Kᵀ·diag(weights)·K, and Kᵀ·weights, both in float64.

        In float32, the rounding errors of the largest eigenvalues would hide the small ones. So the
        rows are split as K = A·Vᵀ + E, for a few dominant directions V, and the products of E and A
        are computed separately.
        """
        row_count, column_count = self.shape
        directions = self._find_dominant_directions()
        size = column_count + directions.shape[1] + 1  # the columns of E, of A, and of ones
        batch_rows = -(-_GRAM_BATCH_ROWS // self._block_rows) * self._block_rows
        buffer: np.ndarray = np.empty((min(batch_rows, row_count), size), self._dtype)
        gram, scale = np.zeros((size, size)), weights.max(initial=0) or 1.0
        roots = np.sqrt(weights / scale).astype(self._dtype)

        def split_block(start: int) -> None:
            span, block = self._load_block(start, self._create_buffer())
            out = batch[start % batch_rows :][: len(block)]
            out[:, column_count:-1], out[:, -1] = block @ directions, 1
            np.subtract(block, out[:, column_count:-1] @ directions.T, out=out[:, :column_count])
            out *= roots[span, None]

        def add_strip(start: int) -> None:
            self.check_cancelled()
            stop = start + _GRAM_STRIP_ROWS
            gram[start:stop, :stop] += batch[:, start:stop].T @ batch[:, :stop]

        for first in range(0, row_count, batch_rows):
            batch = buffer[: row_count - first]
            map_in_parallel(split_block, range(first, first + len(batch), self._block_rows))
            map_in_parallel(add_strip, reversed(range(0, size, _GRAM_STRIP_ROWS)))
        return _merge_gram(gram, directions.astype(np.float64), scale)

    def _find_dominant_directions(self) -> np.ndarray:
        """Return an orthonormal basis of the first few rows, of shape (n_sources, n_directions)."""
        rows: np.ndarray = np.empty((min(_DIRECTION_COUNT, *self.shape), self._width), self._dtype)
        self._fill_rows(slice(0, len(rows)), rows)
        return np.linalg.qr(rows[:, : self.shape[1]].T)[0]


def _merge_gram(
    split_gram: np.ndarray, directions: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Convert the Gram matrix of (E, A, 1) to KᵀK and Kᵀ1 for K = A·Vᵀ + E, times `scale`."""
    count = len(directions)
    inner = np.tril(split_gram[count:-1, count:-1])
    inner[np.diag_indices_from(inner)] /= 2
    # With this H, the terms that involve A sum to H·Vᵀ + V·Hᵀ.
    half = split_gram[count:-1, :count].T + directions @ inner
    left, right = np.hstack((half, directions)), np.hstack((directions, half))
    gram = split_gram[:count, :count]

    def merge_strip(start: int) -> None:
        stop = start + _GRAM_STRIP_ROWS
        gram[start:stop, :stop] += left[start:stop] @ right[:stop].T
        gram[start:stop, :stop] *= scale

    map_in_parallel(merge_strip, range(0, count, _GRAM_STRIP_ROWS))
    return gram, scale * (split_gram[-1, :count] + directions @ split_gram[-1, count:-1])
