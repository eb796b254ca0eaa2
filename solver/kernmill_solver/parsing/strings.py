"""Operations on Arrow string arrays. Predicates return NumPy boolean masks."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def match_regex(strings: pa.Array, pattern: str) -> np.ndarray:
    """Return which strings contain a match of the RE2 `pattern`. A null does not match."""
    return np.asarray(pc.match_substring_regex(strings, pattern).fill_null(False))


def is_in(strings: pa.Array, choices: frozenset[str]) -> np.ndarray:
    return np.asarray(pc.is_in(strings, _to_array(choices)))


def iter_values(array: pa.Array, batch_size: int = 10_000) -> Iterator[Any]:
    """Yield the elements as Python objects, of which `batch_size` are in memory at a time."""
    for start in range(0, len(array), batch_size):
        yield from array[start : start + batch_size].to_pylist()


def get_offsets(strings: pa.LargeStringArray) -> np.ndarray:
    """Return the byte offset of each string in the data buffer, and the end of the last one."""
    return np.frombuffer(strings.buffers()[1], np.int64, len(strings) + 1, 8 * strings.offset)


def build_strings(data: np.ndarray, lengths: np.ndarray) -> pa.LargeStringArray:
    """Split the UTF-8 bytes `data` into consecutive strings of `lengths` bytes, without a copy."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return pa.LargeStringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(data))


@lru_cache(maxsize=16)
def _to_array(choices: frozenset[str]) -> pa.Array:
    return pa.array(list(choices), pa.large_string())
