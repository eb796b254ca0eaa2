"""The reader for uploaded npz and npy files."""

import math
import zipfile
from itertools import islice

import numpy as np
from scipy import sparse

from kernmill_solver.common.limits import FileLimits
from kernmill_solver.common.messages import quote_value
from kernmill_solver.common.types import Matrix
from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.readers.arrow import convert_named_columns
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.tables.errors import InvalidFileError
from kernmill_solver.tables.matrix import select_storage, stack_columns
from kernmill_solver.tables.names import check_unique_names, make_positional_names
from kernmill_solver.tables.npz import NpzError, load_npy, load_npz, translate_corruption_errors


def is_npz(member_names: list[str]) -> bool:
    return all(name.endswith(".npy") for name in member_names)


def read_npz(file: InputFile) -> RawTable:
    """Read matrices, dense or as `scipy.sparse.save_npz` writes one, and named 1-d columns."""
    matrices: dict[str, Matrix] = {}
    try:
        if zipfile.is_zipfile(file.path):
            arrays = load_npz(file.path, check_size=file.limits.check_bytes, numeric_only=False)
        else:
            arrays = {"X": load_npy(file.path, file.limits.check_bytes)}
        if {"format", "shape", "data"} <= arrays.keys():
            with translate_corruption_errors():
                matrices["X"] = _pop_sparse_matrix(arrays, file.limits)
    except NpzError as error:
        raise InvalidFileError(f"The NumPy file cannot be read: {error}.") from None
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if array.dtype.names:
            columns |= {field: array[field] for field in array.dtype.names}
        elif array.ndim == 1 or (array.ndim == 2 and array.shape[1] == 1 and name != "X"):
            columns[name] = array
        elif array.ndim > 1 and array.dtype.kind in "biuf":
            shape = (len(array), math.prod(array.shape[1:]))
            matrices[name] = array.reshape(shape).astype(float, copy=False)
        elif array.ndim:
            raise InvalidFileError(f"The matrix {quote_value(name)} must hold real numbers.")
    return _combine_arrays(matrices, columns, file.limits)


def _pop_sparse_matrix(arrays: dict[str, np.ndarray], limits: FileLimits) -> Matrix:
    """Remove from `arrays` those that `scipy.sparse.save_npz` writes, and return their matrix."""
    n_rows, n_columns = shape = tuple(map(int, arrays.pop("shape")))
    limits.check_shape(n_rows, n_columns, sparse=True)
    limits.check_bytes(8 * n_rows)
    layout, data = arrays.pop("format").astype(str).item(), arrays.pop("data")
    if layout == "coo":
        indices = (
            arrays.pop("coords") if "coords" in arrays else (arrays.pop("row"), arrays.pop("col"))
        )
        matrix = sparse.coo_array((data, indices), shape)
    elif layout == "dia":
        matrix = sparse.dia_array((data, arrays.pop("offsets")), shape)
    else:
        array_class = {"csr": sparse.csr_array, "csc": sparse.csc_array, "bsr": sparse.bsr_array}
        matrix = array_class[layout]((data, arrays.pop("indices"), arrays.pop("indptr")), shape)
        matrix.check_format(full_check=True)
    matrix = sparse.csr_array(matrix, dtype=np.float64)
    matrix.sum_duplicates()
    return select_storage(matrix)


def _combine_arrays(
    matrices: dict[str, Matrix], columns: dict[str, np.ndarray], limits: FileLimits
) -> RawTable:
    """Return the columns of `matrices`, followed by `columns`."""
    names: list[str] = []
    for name, matrix in matrices.items():
        limits.check_shape(matrix.shape[0], matrix.shape[1], sparse=sparse.issparse(matrix))
        prefix = f"{name}." if len(matrices) > 1 else ""
        names += [prefix + position for position in make_positional_names(matrix.shape[1])]
    has_header = bool(columns)
    names_key = next((key for key in ("feature_names", "columns") if key in columns), None)
    if names_key and len(columns[names_key]) == len(names):
        names = list(map(str, columns.pop(names_key)))
    row_counts = {name: array.shape[0] for name, array in (matrices | columns).items()}
    if len(set(row_counts.values())) > 1:
        details = ", ".join(
            f"{quote_value(name)} has {count:,}" for name, count in islice(row_counts.items(), 6)
        )
        raise InvalidFileError(f"The arrays must have the same number of rows, but {details}.")
    raw = convert_named_columns(columns, "npz")
    raw.has_header = has_header
    if not matrices:
        return raw
    raw.names = names + raw.names
    check_unique_names(raw.names)
    raw.matrix = stack_columns([*matrices.values(), *([raw.matrix] if columns else [])])
    return raw
