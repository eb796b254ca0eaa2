"""Matrices as named arrays of a model file, and a reader that validates such arrays."""

from typing import Any

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.definitions import Matrix, as_matrix


def convert_matrix_to_arrays(name: str, matrix: Matrix) -> dict[str, np.ndarray]:
    """Return the arrays that `ArrayReader.read_matrix(name)` reads."""
    if isinstance(matrix, np.ndarray):
        return {name: matrix}
    return {
        f"{name}_starts": matrix.indptr.astype(np.int64, copy=False),
        f"{name}_columns": matrix.indices.astype(np.int32, copy=False),
        f"{name}_values": matrix.data,
    }


def check_array(condition: Any, name: str) -> None:
    """Raise `InputError` unless `condition` holds for the stored array `name`."""
    if not condition:
        raise InputError(f"The model's array {name} is missing or damaged.", code="invalid_model")


class ArrayReader:
    """Reads untrusted arrays in the dtype and layout that compiled code requires.

    A `length` is the expected size of the last axis, and None accepts any.
    """

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays

    def read_floats(self, name: str, length: int | None = None, ndim: int = 1) -> np.ndarray:
        """Read an array of finite floats."""
        array = self._read_array(name, "f", length, ndim)
        check_array(np.isfinite(array).all(), name)
        return array

    def read_integers(self, name: str, limit: int, length: int | None = None) -> np.ndarray:
        """Read a vector of integers in [0, limit)."""
        array = self._read_array(name, "i", length)
        check_array(((array >= 0) & (array < limit)).all(), name)
        return array

    def read_offsets(self, name: str, total: int, length: int | None = None) -> np.ndarray:
        """Read a non-decreasing vector from 0 to `total`, such as a CSR `indptr`."""
        offsets = self.read_integers(name, total + 1, length)
        check_array(len(offsets) and offsets[0] == 0 and offsets[-1] == total, name)
        check_array((np.diff(offsets) >= 0).all(), name)
        return offsets

    def read_matrix(self, name: str, n_columns: int) -> Matrix:
        """Read a dense or sparse matrix."""
        if name in self._arrays:
            return self.read_floats(name, n_columns, ndim=2)
        values = self.read_floats(f"{name}_values")
        columns = self.read_integers(f"{name}_columns", n_columns, len(values))
        offsets = self.read_offsets(f"{name}_starts", len(values))
        shape = (len(offsets) - 1, n_columns)
        return as_matrix(sparse.csr_array((values, columns, offsets), shape))

    def _read_array(self, name: str, kind: str, length: int | None, ndim: int = 1) -> np.ndarray:
        check_array(name in self._arrays, name)
        array = self._arrays[name]
        check_array(array.dtype.kind == kind and array.ndim == ndim, name)
        check_array(length in (None, array.shape[-1]), name)
        return np.require(array, np.float64 if kind == "f" else np.int64, ("C", "A", "W"))
