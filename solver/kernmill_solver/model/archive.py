"""The container of a model file: an uncompressed npz of numeric arrays, one of which holds JSON."""

import io
from typing import Any, BinaryIO

import numpy as np
import orjson

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.json_depth import check_json_depth
from kernmill_solver.tables.npz import load_npz, write_npz

FORMAT_NAME = "kernmill-model"
# Format 2 stores a sampled row that is a support vector once, and downcasts large arrays.
# Format 3 stores the encoder by transformer, with infrequent levels as hashes.
FORMAT_VERSION = 3

_HEADER_KEY = "header"
_MAX_HEADER_DEPTH = 32
_MIN_DOWNCAST_SIZE = 1 << 14
_STORED_DTYPES = {"f": np.float32, "i": np.int32}
_LOADED_DTYPES = {"f": np.float64, "i": np.int64}


def make_corrupt_file_error(reason: str) -> InputError:
    return InputError(f"This is not a usable Kernmill model file: {reason}", "invalid_model")


def write_archive(file: BinaryIO, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Write the JSON `header` and the numeric `arrays` to `file`."""
    text = orjson.dumps({"format": FORMAT_NAME, "format_version": FORMAT_VERSION, **header})
    stored_arrays = {name: _downcast_losslessly(array) for name, array in arrays.items()}
    write_npz(file, {_HEADER_KEY: np.frombuffer(text, np.uint8), **stored_arrays})


def _downcast_losslessly(array: np.ndarray) -> np.ndarray:
    """Return a large 64-bit array as a 32-bit one, if no value changes."""
    dtype = _STORED_DTYPES.get(array.dtype.kind)
    if dtype is None or array.itemsize < 8 or array.size < _MIN_DOWNCAST_SIZE:
        return array
    sample = array.flat[:: 1 + array.size // 1000]
    with np.errstate(over="ignore"):
        if not np.array_equal(sample.astype(dtype), sample):
            return array
        downcast = array.astype(dtype)
    return downcast if np.array_equal(downcast, array) else array


def read_archive(file: BinaryIO) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays of an untrusted `file`, or raise `InputError`."""
    if not file.seekable():
        file = io.BytesIO(file.read())
    try:
        stored_arrays = load_npz(file)
        arrays = {name: _upcast_array(stored_arrays.pop(name)) for name in [*stored_arrays]}
        text = arrays.pop(_HEADER_KEY).tobytes()
        check_json_depth(text, _MAX_HEADER_DEPTH)
        header = orjson.loads(text)
        format_name, version = header.pop("format"), header.pop("format_version")
    # zipfile and NumPy's header parser raise many unrelated exception types for corrupt input.
    except Exception as error:
        raise make_corrupt_file_error(f"{type(error).__name__}: {str(error)[:200]}") from error
    if format_name != FORMAT_NAME or not isinstance(version, int):
        raise make_corrupt_file_error("its header names another format")
    if version > FORMAT_VERSION:
        raise InputError(
            f"The model file has format {version}, and this Kernmill reads up to "
            f"{FORMAT_VERSION}; upgrade Kernmill",
            "invalid_model",
        )
    return header, arrays


def _upcast_array(array: np.ndarray) -> np.ndarray:
    """Undo `_downcast_losslessly`, and convert to native byte order."""
    dtype = _LOADED_DTYPES.get(array.dtype.kind, array.dtype.newbyteorder("="))
    return array.astype(dtype, copy=False)
