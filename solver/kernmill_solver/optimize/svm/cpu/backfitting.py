"""Solves (K + diag(1/σ))·v = u + constant with Σv = 0, where K is a sum of one-column stumps.

Kv is a sum of piecewise linear functions gⱼ, and v = σ·(u − Σgⱼ). Each function alone solves a
tridiagonal system, and conjugate gradients, preconditioned by those systems, couple them. For
backfitting, see Buja, Hastie and Tibshirani, "Linear Smoothers and Additive Models", 1989.
"""

import numpy as np

from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.kernels.cpu.additive import SortedColumns

_MAX_ITERATIONS = 150


@compile_cached
def solve_backfitting(
    columns: SortedColumns, weights: np.ndarray, sigma: np.ndarray, u: np.ndarray
) -> np.ndarray:
    """Return Σgⱼ of shape (n_rows,), or an empty array if the iteration does not converge.

    The kernel of column j is −½·weights[j]·|x − z|.
    """
    order, values = columns
    shape, last = order.shape, order.shape[1] - 1
    column_count, row_count = shape
    # Factorize the tridiagonal systems. Arrays are indexed by column and by rank within it.
    sorted_sigma, spacings, multipliers = np.empty(shape), np.zeros(shape), np.empty(shape)
    residual, preconditioned = np.empty(shape), np.empty(shape)
    direction, penalized_direction = np.zeros(shape), np.zeros(shape)
    for j in range(column_count):
        pivot = 0.0
        for i in range(row_count):
            sorted_sigma[j, i] = sigma[order[j, i]]
            residual[j, i] = sorted_sigma[j, i] * u[order[j, i]]
            pivot += sorted_sigma[j, i]
            if i < last:
                spacings[j, i] = weights[j] * (values[j, i + 1] - values[j, i])
                multipliers[j, i] = 1 / (1 + spacings[j, i] * pivot)
                pivot *= multipliers[j, i]
            else:
                spacings[j, i], multipliers[j, i] = 1 / pivot, 1.0
    solution, summed_direction = np.zeros(row_count), np.zeros(row_count)
    initial_norm = norm = step = 0.0  # squared, in the preconditioner's inner product
    for iteration in range(_MAX_ITERATIONS):
        previous_norm, norm = norm, 0.0
        for j in range(column_count):
            forward = backward = 0.0
            for i in range(row_count):
                coupling = sorted_sigma[j, i] * summed_direction[order[j, i]]
                residual[j, i] -= step * (penalized_direction[j, i] + coupling)
                forward += residual[j, i]
                preconditioned[j, i] = forward
                forward *= multipliers[j, i]
            for i in range(np.uint64(row_count)):
                k = np.uint64(last) - i
                backward = multipliers[j, k] * (backward + spacings[j, k] * preconditioned[j, k])
                preconditioned[j, k] = backward
                norm += backward * residual[j, k]
        initial_norm = initial_norm if iteration else norm
        if not norm > 1e-19 * initial_norm:
            break
        momentum, curvature = norm / previous_norm if iteration else 0.0, 0.0
        summed_direction.fill(0)
        for j in range(column_count):
            for i in range(row_count):
                direction[j, i] = preconditioned[j, i] + momentum * direction[j, i]
                penalized = residual[j, i] - sorted_sigma[j, i] * preconditioned[j, i]
                penalized_direction[j, i] = penalized + momentum * penalized_direction[j, i]
                summed_direction[order[j, i]] += direction[j, i]
                curvature += direction[j, i] * penalized_direction[j, i]
        for row in range(row_count):
            curvature += sigma[row] * summed_direction[row] ** 2
        if not curvature > 0:
            break
        step = norm / curvature
        for row in range(row_count):
            solution[row] += step * summed_direction[row]
    return solution[:0] if norm > 1e-12 * initial_norm else solution
