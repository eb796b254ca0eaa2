"""Splitting a file into compressed chunks, and reading chunks as a file. No SQL."""

import io
import os
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, BinaryIO, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa

# One large bytea value takes several times its size in client memory.
CHUNK_BYTES = 4 << 20
# Buffers up to this size are copied, and files up to this size are compressed on one thread.
SMALL_BUFFER_BYTES = 1 << 20
# Threads that compress or fetch the chunks of one file.
THREAD_COUNT = 2

_SAMPLE_COUNT = 8
_SAMPLE_BYTES = 8 << 10
# LZ4 is slowest on incompressible data. Below this ratio, storing the raw bytes is faster.
_MIN_COMPRESSION_RATIO = 1.5
_CODEC = "lz4"

Chunk = bytes | bytearray | memoryview


class FileContent(NamedTuple):
    """A file to store: its size in bytes, and its uncompressed chunks."""

    size: int
    chunks: Iterable[Chunk]

    @classmethod
    def from_file(cls, file: BinaryIO) -> Self:
        """Read `file` lazily, from its start."""
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return cls(size, iter(partial(file.read, CHUNK_BYTES), b""))

    @classmethod
    def from_writer(cls, save: Callable[[BinaryIO], object]) -> Self:
        """Capture what `save` writes. Large buffers are not copied, so they must not change."""
        writer = _ChunkWriter()
        save(cast(BinaryIO, writer))
        return cls(sum(map(len, writer.chunks)), writer.chunks)


class _ChunkWriter(io.RawIOBase):
    def __init__(self) -> None:
        self.chunks: list[bytearray | memoryview] = []

    def write(self, data: Any) -> int:
        view = memoryview(data)
        last_chunk = self.chunks[-1] if self.chunks else None
        if len(view) > SMALL_BUFFER_BYTES:
            for offset in range(0, len(view), CHUNK_BYTES):
                self.chunks.append(view[offset : offset + CHUNK_BYTES])
        elif isinstance(last_chunk, bytearray) and len(last_chunk) + len(view) <= CHUNK_BYTES:
            last_chunk += view
        elif view:
            self.chunks.append(bytearray(view))
        return len(view)


class StoredChunk(NamedTuple):
    """A chunk as it is stored. `uncompressed_size` is None unless `data` is an LZ4 frame."""

    data: Chunk
    uncompressed_size: int | None

    @staticmethod
    def from_chunk(chunk: Chunk) -> "StoredChunk":
        """Compress `chunk` if first a sample, and then all of it, reaches the minimum ratio."""
        stride = len(chunk) // _SAMPLE_COUNT
        if stride > _SAMPLE_BYTES:
            offsets = range(0, len(chunk), stride)
            sample = b"".join(chunk[offset : offset + _SAMPLE_BYTES] for offset in offsets)
            if _try_compress(sample) and (compressed := _try_compress(chunk)):
                return StoredChunk(compressed, len(chunk))
        return StoredChunk(chunk, None)

    def decompress(self) -> bytes:
        if self.uncompressed_size is None:
            return bytes(self.data)
        return pa.decompress(self.data, self.uncompressed_size, _CODEC, asbytes=True)


def _try_compress(chunk: Chunk) -> bytes | None:
    compressed = pa.compress(chunk, _CODEC, asbytes=True)
    return compressed if _MIN_COMPRESSION_RATIO * len(compressed) <= len(chunk) else None


def compress_chunks(content: FileContent, executor: Executor) -> Iterator[StoredChunk]:
    """Yield the chunks in order, compressing at most `THREAD_COUNT` ahead of the consumer."""
    if content.size <= SMALL_BUFFER_BYTES:
        yield from map(StoredChunk.from_chunk, content.chunks)
        return
    pending: deque[Future[StoredChunk]] = deque()
    for chunk in content.chunks:
        pending.append(executor.submit(StoredChunk.from_chunk, chunk))
        if len(pending) > THREAD_COUNT:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


class _Segment(NamedTuple):
    """Bytes `start:stop` of one chunk, which go to `output_offset` of a read's result."""

    chunk_index: int
    start: int
    stop: int
    output_offset: int


class ChunkedFile(io.RawIOBase):
    """A seekable, read-only file that fetches its chunks on demand.

    Parameters
    ----------
    fetch_chunk : callable
        Returns the uncompressed chunk with the given index.
    offsets : list of int
        The offset of each chunk, followed by the file's size.
    executor : Executor, optional
        Fetches the chunks of one `readinto` in parallel.

    Attributes
    ----------
    fetch_error : Exception or None
        The last error of a read, which a parser may have replaced with its own.
    """

    def __init__(
        self,
        fetch_chunk: Callable[[int], bytes],
        offsets: list[int],
        executor: Executor | None = None,
    ) -> None:
        self.fetch_error: Exception | None = None
        self._fetch_chunk = fetch_chunk
        self._fetch_cached_chunk = lru_cache(2)(fetch_chunk)
        self._offsets = offsets
        self._executor = executor
        self._size = offsets[-1]
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        with self._record_error():
            return b"".join(
                self._fetch_cached_chunk(segment.chunk_index)[segment.start : segment.stop]
                for segment in self._consume_segments(self._size if size < 0 else size)
            )

    def readinto(self, buffer: Any) -> int:
        """Each thread copies the chunks that it fetches, while they are in its CPU cache."""
        output = np.frombuffer(buffer, np.uint8)
        start_position = self._position

        def copy_segment(segment: _Segment) -> None:
            index, start, stop, output_offset = segment
            is_entire_chunk = stop - start == self._offsets[index + 1] - self._offsets[index]
            fetch = self._fetch_chunk if is_entire_chunk else self._fetch_cached_chunk
            chunk = np.frombuffer(fetch(index), np.uint8)
            output[output_offset : output_offset + stop - start] = chunk[start:stop]

        with self._record_error():
            segments = self._consume_segments(len(output))
            if self._executor and len(segments) > 1:
                list(self._executor.map(copy_segment, segments))
            else:
                for segment in segments:
                    copy_segment(segment)
        return self._position - start_position

    def _consume_segments(self, size: int) -> list[_Segment]:
        """Advance by up to `size` bytes, and return the segments that hold them."""
        start_position = self._position
        end_position = min(start_position + size, self._size)
        segments = []
        while self._position < end_position:
            index = bisect_right(self._offsets, self._position) - 1
            chunk_offset = self._offsets[index]
            next_position = min(end_position, self._offsets[index + 1])
            start, stop = self._position - chunk_offset, next_position - chunk_offset
            segments.append(_Segment(index, start, stop, self._position - start_position))
            self._position = next_position
        return segments

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fetch_error = error
            raise
