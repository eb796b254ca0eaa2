"""The derivative of a batch's negative log marginal likelihood L with respect to its Gram matrix.

The model is a Gaussian process with covariance HKH + v·11ᵀ, where H subtracts the mean. That stands
for an unpenalized bias, and is positive definite even for the stump kernel. Each function returns
the sensitivity S for which dL = ½·Σᵢₖ Sᵢₖ·dKᵢₖ. Only lower triangles are read and written.

References
----------
[1] C. Rasmussen and C. Williams, "Gaussian Processes for Machine Learning", chapters 3 and 5.
"""

import numpy as np
from scipy.linalg import blas, lapack

from kernmill_solver.optimize.losses import SmoothLoss

BIAS_VARIANCE = 4.0
MIN_CURVATURE = 1e-5
MAX_NEWTON_STEPS = 12
# The mean squared change of the scores, weighted by curvature, at which Newton's method stops.
NEWTON_TOLERANCE = 0.03


def compute_gaussian_sensitivity(
    gram: np.ndarray, targets: np.ndarray, noises: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return S, and the derivative of L for the logarithm of a common factor of `noises`."""
    factor = _compute_cholesky(_center_matrix(gram, BIAS_VARIANCE), noises)
    coefficients = _solve_system(factor, targets)
    sensitivity = _add_outer(_compute_inverse(factor), coefficients, -coefficients / 2)
    noise_gradient = float(sensitivity.diagonal() @ noises) / 2
    return _center_matrix(sensitivity), noise_gradient


def compute_logistic_sensitivity(
    gram: np.ndarray,
    signs: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    tolerance: float = NEWTON_TOLERANCE,
) -> tuple[np.ndarray, np.ndarray]:
    """Return S under the Laplace approximation, and the posterior mode, starting from `scores`."""
    loss, covariance = SmoothLoss.LOGISTIC, _center_matrix(gram, BIAS_VARIANCE)
    for _ in range(MAX_NEWTON_STEPS):
        curvatures = weights * np.maximum(loss.compute_curvatures(scores), MIN_CURVATURE)
        working_targets = scores + weights * loss.compute_residuals(signs, scores) / curvatures
        factor = _compute_cholesky(covariance, 1 / curvatures)
        coefficients = _solve_system(factor, working_targets)
        previous, scores = scores, _multiply_symmetric(covariance, coefficients)
        if np.average((scores - previous) ** 2, weights=curvatures) < tolerance:
            break
    inverse = _compute_inverse(factor)
    # The mode moves with K, and the log determinant depends on the mode through the curvatures.
    mode_gradient = (1 - inverse.diagonal() / curvatures) * np.tanh(scores / 2) / 2
    correction = mode_gradient - _multiply_symmetric(
        inverse, _multiply_symmetric(covariance, mode_gradient)
    )
    return _center_matrix(_add_outer(inverse, coefficients, -coefficients / 2 - correction)), scores


# BLAS sees the transpose of a C-ordered matrix, so its default upper triangle is our lower one.
def _multiply_symmetric(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return blas.ssymv(1.0, matrix.T, vector).astype(np.float64)


def _add_outer(matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Add left·rightᵀ + right·leftᵀ in place."""
    return blas.ssyr2(1.0, left, right, a=matrix.T, overwrite_a=True).T


def _center_matrix(matrix: np.ndarray, constant: float = 0.0) -> np.ndarray:
    """Overwrite `matrix` with H·matrix·H + `constant`."""
    ones = np.ones(len(matrix))
    means = _multiply_symmetric(matrix, ones) / len(matrix)
    return _add_outer(matrix, (means.mean() + constant) / 2 - means, ones)


def _compute_cholesky(matrix: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of `matrix` + diag(`diagonal`), with jitter where needed."""
    for jitter in (0, *10.0 ** np.arange(-6, 3)):
        shifted = matrix.copy()
        shifted[np.diag_indices(len(matrix))] += diagonal + jitter * matrix.diagonal().max()
        factor, failed_pivot = lapack.spotrf(shifted.T, overwrite_a=True)
        if not failed_pivot:
            return factor
    raise FloatingPointError("the Gram matrix of a batch is not finite")


def _solve_system(factor: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return blas.strsv(factor, blas.strsv(factor, vector, trans=1)).astype(np.float64)


def _compute_inverse(factor: np.ndarray) -> np.ndarray:
    return lapack.spotri(factor, overwrite_c=True)[0].T
