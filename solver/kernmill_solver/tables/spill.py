"""Arrays that spill to a temporary file when large, so that a table need not fit in memory.

A spilled array is an ordinary NumPy or Arrow array over a memory-mapped file. Its pages count as
resident memory from first access until `release_pages`, so it is processed in chunks of rows.
"""

import mmap
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import IO, Any
from weakref import WeakSet

import numpy as np
import pyarrow as pa
from scipy import sparse

from kernmill_solver.common.types import Matrix

SPILL_THRESHOLD_BYTES = 32 << 20
CHUNK_BYTES = 8 << 20

_mappings: WeakSet[mmap.mmap] = WeakSet()
_mappings_lock = threading.Lock()


class SpillBuffer:
    """An append-only 1-d array that moves to a temporary file above `SPILL_THRESHOLD_BYTES`."""

    def __init__(self, dtype: Any = np.float64) -> None:
        self.size = 0
        self._dtype = dtype
        self._memory = np.empty(0, dtype)
        self._file: IO[bytes] | None = None

    def append(self, values: np.ndarray) -> None:
        """Append `values` in row-major order."""
        start = self.size
        self.size += values.size
        max_size = SPILL_THRESHOLD_BYTES // self._memory.itemsize
        if self._file is None and self.size > max_size:
            self._file = tempfile.TemporaryFile(prefix="kernmill-")  # noqa: SIM115
            self._file.write(self._memory[:start].data)
            self._memory = np.empty(0, self._dtype)
        if self._file is not None:
            self._file.write(np.ascontiguousarray(values, self._dtype).reshape(-1).data)
            return
        if self.size > len(self._memory):
            # Capacity is not resident until it is written, so the growth factor can be large.
            resized = np.empty(min(max_size, 8 * self.size), self._dtype)
            resized[:start] = self._memory[:start]
            self._memory = resized
        self._memory[start : self.size].reshape(values.shape)[...] = values

    def to_array(self) -> np.ndarray:
        """Return the contents. The buffer must not be used afterwards."""
        if self._file is None:
            self._memory.resize(self.size, refcheck=False)
            return self._memory
        self._file.flush()
        mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_WRITE)
        with _mappings_lock:
            _mappings.add(mapping)
        self._file.close()
        return np.frombuffer(mapping, self._dtype)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


def release_pages() -> None:
    """Return mapped pages, whose contents stay on disk, and Arrow's free memory to the system."""
    with _mappings_lock:
        for mapping in _mappings:
            mapping.madvise(mmap.MADV_DONTNEED)
        if _mappings:
            pa.default_memory_pool().release_unused()


def is_spilled(matrix: Matrix) -> bool:
    base: Any = matrix if isinstance(matrix, np.ndarray) else matrix.data
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, memoryview) and isinstance(base.obj, mmap.mmap)


def iter_row_slices(n_rows: int, n_bytes: int) -> Iterator[slice]:
    """Split `n_rows` rows that total `n_bytes` into slices of about `CHUNK_BYTES`."""
    step = max(1, n_rows * CHUNK_BYTES // max(1, n_bytes))
    for start in range(0, n_rows, step):
        yield slice(start, min(start + step, n_rows))
        release_pages()


def iter_chunks(matrix: Matrix) -> Iterable[Matrix]:
    """Iterate over a spilled matrix in chunks of rows. A matrix in memory is a single chunk."""
    if not is_spilled(matrix):
        return (matrix,)
    return (matrix[rows] for rows in iter_row_slices(matrix.shape[0], 8 * matrix.size))


def map_chunks(transform: Callable[[Matrix], Matrix], matrix: Matrix) -> Matrix:
    """Compute `transform(matrix)` in bounded memory. `transform` must treat rows independently."""
    if not is_spilled(matrix):
        return transform(matrix)
    return stack_chunks(map(transform, iter_chunks(matrix)))


def stack_chunks(chunks: Iterable[Matrix]) -> Matrix:
    """Stack one or more chunks of rows, which are either all dense or all sparse."""
    values, indices = SpillBuffer(), SpillBuffer(np.int32)
    row_offsets = [np.zeros(1, np.int64)]
    n_rows = 0
    for chunk in chunks:
        n_rows += chunk.shape[0]
        if isinstance(chunk, np.ndarray):
            values.append(chunk)
        else:
            row_offsets.append(chunk.indptr[1:].astype(np.int64) + values.size)
            values.append(chunk.data)
            indices.append(chunk.indices)
    shape = (n_rows, chunk.shape[1])
    if isinstance(chunk, np.ndarray):
        return values.to_array().reshape(shape)
    indptr = np.concatenate(row_offsets, dtype=np.int32 if values.size < 2**31 else np.int64)
    return sparse.csr_array((values.to_array(), indices.to_array(), indptr), shape)


def spill_batches(batches: Iterable[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Collect `batches`, whose schemas may differ, spilling those past `SPILL_THRESHOLD_BYTES`."""
    collected, total_bytes = [], 0
    buffer, offsets = SpillBuffer(np.uint8), [0]
    for batch in batches:
        total_bytes += batch.get_total_buffer_size()
        if total_bytes <= SPILL_THRESHOLD_BYTES:
            collected.append(batch)
            continue
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        buffer.append(np.frombuffer(sink.getvalue(), np.uint8))
        offsets.append(buffer.size)
    serialized = pa.py_buffer(buffer.to_array())
    for start, end in pairwise(offsets):
        collected.append(pa.ipc.open_stream(serialized[start:end]).read_next_batch())
        release_pages()
    return collected
