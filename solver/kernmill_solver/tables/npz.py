"""The npz reader and writer for stored tables, model files and uploads.

The reader never unpickles, and validates every declared size before it allocates memory.
"""

import io
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import orjson
from zlib_ng.zlib_ng import crc32  # Several times as fast as `zlib.crc32`.

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_value
from kernmill_solver.tables.spill import CHUNK_BYTES, SpillBuffer, iter_chunks

File = str | os.PathLike[str] | IO[bytes]
SizeCheck = Callable[[int], None]

# What zipfile, NumPy's header parser and SciPy's constructors raise for corrupt input.
_CORRUPTION_ERRORS = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, SyntaxError),
    *(TokenError, TypeError, ValueError, zipfile.BadZipFile, zlib.error),
)


class NpzError(ValueError):
    """An npz or npy file is corrupt, or holds an array of a type that is not allowed."""


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"]


def write_npz(file: File, arrays: Mapping[str, np.ndarray]) -> None:
    """Write numeric `arrays` as an uncompressed npz. Unlike `np.savez`, this does not copy them."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(member, header | {"fortran_order": False})
                for chunk in iter_chunks(array):
                    member.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)


def load_npz(
    file: File,
    *,
    check_size: SizeCheck | None = None,
    numeric_only: bool = True,
    spill: bool = False,
) -> dict[str, np.ndarray]:
    """Load every array of an npz archive, and verify its checksum.

    Parameters
    ----------
    file : path or seekable binary file
    check_size : callable, optional
        Raises if a size in bytes is too large. It receives the uncompressed size of the archive,
        and then that of each array at 8 or more bytes per element. Without it, the uncompressed
        size may not exceed the size of `file`.
    numeric_only : bool
        Whether to reject dtypes other than boolean, integer and floating point.
    spill : bool
        Whether to copy large arrays to temporary files instead of memory.

    Returns
    -------
    dict of str to ndarray
        Writable arrays, by member name without ".npy".

    Raises
    ------
    NpzError
        If the archive is corrupt, or holds pickled objects or a rejected dtype.
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return load_npz(opened, check_size=check_size, numeric_only=numeric_only, spill=spill)
    arrays = {}
    with translate_corruption_errors():
        for member, stream in _iter_members(file, check_size):
            start = stream.tell()
            header = _read_header(stream, member.file_size, check_size, numeric_only)
            header_size = stream.tell() - start
            stream.seek(start)
            array, checksum = _read_values(stream, header, crc32(stream.read(header_size)), spill)
            if checksum != member.CRC:
                raise NpzError(f"the checksum of {quote_value(member.filename)} does not match")
            arrays[member.filename.removesuffix(".npy")] = array
    return arrays


def load_npy(path: os.PathLike[str], check_size: SizeCheck) -> np.ndarray:
    """Load an npy file of any dtype but object. See `load_npz` for `check_size` and errors."""
    with open(path, "rb") as stream, translate_corruption_errors():
        header = _read_header(stream, os.path.getsize(path), check_size, numeric_only=False)
        return _read_values(stream, header, checksum=0, spill=False)[0]


def pack_json(value: Any) -> np.ndarray:
    """Encode `value` as a uint8 array of JSON, to be stored in an npz archive."""
    return np.frombuffer(orjson.dumps(value), dtype=np.uint8)


def unpack_json(array: np.ndarray) -> Any:
    return orjson.loads(array.tobytes())


@contextmanager
def translate_corruption_errors() -> Iterator[None]:
    """Convert the errors that libraries raise for corrupt arrays to `NpzError`."""
    try:
        yield
    except (InputError, NpzError):
        raise
    except _CORRUPTION_ERRORS as error:
        raise NpzError(f"{type(error).__name__}: {quote_value(str(error))}") from error


def _iter_members(
    file: IO[bytes], check_size: SizeCheck | None
) -> Iterator[tuple[zipfile.ZipInfo, IO[bytes]]]:
    """Yield each member with a stream that is positioned at its first byte."""
    file_size = file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        uncompressed_size = sum(member.file_size for member in archive.infolist())
        if check_size is not None:
            check_size(uncompressed_size)
        elif uncompressed_size > file_size:
            raise NpzError(f"it declares {uncompressed_size:,} bytes, and has {file_size:,}")
        for member in archive.infolist():
            with archive.open(member) as stream:
                # `open` leaves `file` at the member's data, which can then be read without a copy.
                yield member, file if member.compress_type == zipfile.ZIP_STORED else stream


def _read_header(
    stream: IO[bytes], member_size: int, check_size: SizeCheck | None, numeric_only: bool
) -> _Header:
    """Read an npy header, and check that it and its data fit in `member_size` bytes."""
    start = stream.tell()
    major_version, _ = np.lib.format.read_magic(stream)
    if major_version == 1:
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    if major_version == 3 and dtype.names:
        # Version 3 differs from version 2 only in encoding field names as UTF-8.
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    if dtype.hasobject:
        raise NpzError("an array holds pickled objects; save it with .astype(str)")
    if numeric_only and dtype.kind not in "biuf":
        raise NpzError(f"an array has the non-numeric dtype {quote_value(str(dtype))}")
    if check_size is not None:
        check_size(math.prod(shape) * max(dtype.itemsize, 8))
    if stream.tell() - start + math.prod(shape) * dtype.itemsize > member_size:
        raise NpzError(f"an array of shape {quote_value(shape)} has only {member_size:,} bytes")
    return _Header(shape, dtype, "F" if is_fortran else "C")


def _read_values(
    stream: Any, header: _Header, checksum: int, spill: bool
) -> tuple[np.ndarray, int]:
    """Return the array that follows `header`, and the CRC-32 continued from `checksum`."""

    def read_elements(count: int) -> np.ndarray:
        nonlocal checksum
        elements = np.empty(count, header.dtype)
        target = elements.view(np.uint8)
        # A decompressing stream copies what it reads, so its reads are kept short.
        step = CHUNK_BYTES if isinstance(stream, zipfile.ZipExtFile) else max(1, len(target))
        size = sum(stream.readinto(target[i : i + step]) for i in range(0, len(target), step))
        if size != len(target):
            raise NpzError("an array is truncated")
        checksum = crc32(target.data, checksum)
        return elements

    element_count = math.prod(header.shape)
    if spill:
        buffer = SpillBuffer(header.dtype)
        chunk_size = CHUNK_BYTES // header.dtype.itemsize
        for start in range(0, element_count, chunk_size):
            buffer.append(read_elements(min(chunk_size, element_count - start)))
        values = buffer.to_array()
    else:
        values = read_elements(element_count)
    return values.reshape(header.shape, order=header.order), checksum
