"""Active-set Newton steps on the free coefficients, for problems too ill-conditioned for SMO."""

import numpy as np
from scipy.linalg import blas, lapack

from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.kernels.operator import KernelOperator
from kernmill_solver.optimize.problem import DualPoint

MAX_FREE_COUNT = 3000
_MAX_FIXED_COUNT = 400
_ROWS_PER_SOLVE = 32  # inverting a factor costs as much as one solve for this many of its rows


def estimate_newton_cost(free_count: int) -> float:
    """Return the cost of a step in CPU cycles. An SMO step costs about one cycle per row."""
    if free_count > MAX_FREE_COUNT:
        return np.inf
    return 1e6 + 60 * free_count**2 + free_count**3 / 20


def factorize_centered_block(operator: KernelOperator, positions: np.ndarray) -> np.ndarray | None:
    """Return the lower Cholesky factor of the centered Gram matrix at `positions`, or None.

    The matrix gets a positive eigenvalue along the vector of ones, so that solving with it maps a
    zero-sum gradient to a zero-sum step. A ridge covers the rounding error of the kernel values.
    """
    block, size = operator.compute_block(positions, up_to_centering=True), len(positions)
    noise = np.finfo(block.dtype).eps * float(np.abs(block).max()) * np.sqrt(size)
    means = block.mean(axis=1, dtype=np.float64)
    variance = max(float(block.diagonal().mean(dtype=np.float64) - means.mean()), noise)
    for ridge in (4 * noise, 1e3 * noise):
        matrix = block - means
        matrix -= (means - means.mean() - variance / size)[:, None]
        matrix[np.diag_indices(size)] += ridge
        factor, info = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True, clean=False)
        if info == 0:
            return factor
    return None


@compile_cached
def _move_to_first_bound(
    beta: np.ndarray, lower: np.ndarray, upper: np.ndarray, direction: np.ndarray
) -> int:
    """Move along `direction`, leaving the remainder in it. Return the blocking position, or −1."""
    length, blocking = 1.0, -1
    for i in range(len(beta)):
        distance = (upper[i] if direction[i] > 0 else lower[i]) - beta[i]
        if direction[i] != 0 and distance / direction[i] < length:
            length, blocking = distance / direction[i], i
    for i in range(len(beta)):
        beta[i] = min(max(beta[i] + length * direction[i], lower[i]), upper[i])
        if i == blocking:
            beta[i] = upper[i] if direction[i] > 0 else lower[i]
        direction[i] *= 1 - length
    return blocking


def apply_newton_step(operator: KernelOperator, point: DualPoint) -> float:
    """Optimize the free coefficients in place, fixing any that hits a bound. Return the gain."""
    free = point.find_free()
    count = len(free)
    factor = factorize_centered_block(operator, free) if 2 <= count <= MAX_FREE_COUNT else None
    if factor is None:
        return 0.0
    start = point.beta[free]
    beta = start.copy()
    lower = np.where(start > 0, 0.0, point.lower[free])
    upper = np.where(start > 0, point.upper[free], 0.0)
    slopes = point.gradient[free] - point.epsilon * np.sign(start)
    slopes -= slopes.mean()

    def solve_centered(vector: np.ndarray) -> np.ndarray:
        result = blas.dtrsv(factor, vector - vector.sum() / count, lower=True, overwrite_x=True)
        result = blas.dtrsv(factor, result, lower=True, trans=1, overwrite_x=True)
        return result - result.sum() / count

    direction, is_free, inverse = solve_centered(slopes), np.ones(count), None
    # Fixing a coefficient subtracts a rank-one term vvᵀ from the inverse. These are the vectors v.
    downdates = np.empty((min(count - 2, _MAX_FIXED_COUNT), count))
    for fixed_count in range(len(downdates) + 1):
        operator.check_cancelled()
        blocking = _move_to_first_bound(beta, lower, upper, direction)
        if blocking < 0 or fixed_count == len(downdates):
            break
        correction = downdates[:fixed_count, blocking] @ downdates[:fixed_count]
        if fixed_count == count // _ROWS_PER_SOLVE:
            inverse = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
        if inverse is None:
            column = solve_centered(np.eye(1, count, blocking)[0])
        else:
            column = np.concatenate((inverse[blocking, :blocking], inverse[blocking:, blocking]))
            column -= column.sum() / count
        column -= correction
        if not column[blocking] > 0:
            break
        downdates[fixed_count] = column / np.sqrt(column[blocking])
        direction -= column * (direction[blocking] / column[blocking])
        is_free[blocking] = 0
        direction -= direction @ is_free / (count - fixed_count - 1)
        direction *= is_free
    delta = beta - start
    products = operator.multiply(delta, free)
    gain = float(delta @ (slopes - 0.5 * products[free]))
    if not gain > 0:
        return 0.0
    point.beta[free] = beta
    point.gradient[:] -= products
    return gain
