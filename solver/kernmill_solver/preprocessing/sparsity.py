"""When sparse input is encoded as a sparse matrix, and when it may be converted to a dense one."""

import numpy as np
from scipy import sparse

from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.fit_context import ADAPTIVE_SCALES
from kernmill_solver.tables.matrix import DENSITY_THRESHOLD

# Sparse data may become dense if that takes at most 256 MiB, or ten times its stored values.
_ALWAYS_DENSIFIABLE_CELLS = 2**25
_MAX_GROWTH_FACTOR = 10


def can_densify(matrix: sparse.csr_array, n_columns: int) -> bool:
    """Return whether the rows of `matrix` are small enough to hold as `n_columns` dense columns."""
    max_cells = max(_ALWAYS_DENSIFIABLE_CELLS, _MAX_GROWTH_FACTOR * matrix.nnz)
    return bool(matrix.shape[0] * n_columns <= max_cells)


def should_stay_sparse(X: Matrix, scale: str, non_negative: bool) -> bool:
    """Return whether the numeric features `X` are encoded as a sparse matrix."""
    if isinstance(X, np.ndarray) or scale not in ("none", *ADAPTIVE_SCALES):
        return False
    if scale == "none" or non_negative or not can_densify(X, X.shape[1]):
        return True
    # A few mostly non-zero continuous columns among many binary ones are best standardized.
    is_continuous = find_non_binary_columns(X)
    continuous_value_count = np.count_nonzero(is_continuous[X.indices])
    return bool(continuous_value_count <= DENSITY_THRESHOLD * X.shape[0] * is_continuous.sum())


def find_non_binary_columns(X: sparse.csr_array) -> np.ndarray:
    """Return a mask of the columns that hold a value other than 0, 1 and NaN."""
    is_other = (X.data != 1) & (X.data != 0) & ~np.isnan(X.data)
    return np.bincount(X.indices[is_other], minlength=X.shape[1]) > 0
