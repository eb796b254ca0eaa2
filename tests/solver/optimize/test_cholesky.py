import numpy as np
import pytest

from kernmill_solver.kernels.operator import skip_cancellation_check
from kernmill_solver.optimize.cholesky import CholeskyFactor


@pytest.mark.parametrize("size", [1, 256, 790])
def test_solve_reads_lower_triangle_and_matches_numpy(size):
    rng = np.random.default_rng(0)
    root, vector = rng.normal(size=(size, 20)), rng.normal(size=size)
    matrix = root @ root.T
    factor = CholeskyFactor.from_matrix(np.tril(matrix), 0.5, skip_cancellation_check)
    expected = np.linalg.solve(matrix + 0.5 * np.eye(size), vector)
    np.testing.assert_allclose(factor.solve(vector), expected, atol=1e-9)


def test_jitter_grows_until_matrix_is_definite():
    factor = CholeskyFactor.from_matrix(np.diag([1, -0.005]), 1e-6, skip_cancellation_check)
    assert factor.jitter == pytest.approx(0.01)
    with pytest.raises(FloatingPointError):
        CholeskyFactor.from_matrix(np.diag([1, np.nan]), 1e-6, skip_cancellation_check)
