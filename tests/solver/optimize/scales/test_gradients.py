"""The learner's gradients against finite differences of objectives written in plain float64."""

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import null_space
from scipy.optimize import approx_fprime, minimize
from scipy.special import expit

from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.scales.batch_kernel import FAMILIES, BatchKernel, KernelParameters
from kernmill_solver.optimize.scales.features import CompactFeatures
from kernmill_solver.optimize.scales.likelihood import (
    BIAS_VARIANCE,
    compute_gaussian_sensitivity,
    compute_logistic_sensitivity,
)
from kernmill_solver.optimize.scales.restricted_loss import compute_restricted_gradient

N_ROWS = 45
RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(size=(N_ROWS, 2))
NUMBERS /= NUMBERS.std(axis=0)
# Two numbers, a category of three levels, and a text feature of four words.
X = np.hstack([NUMBERS, np.eye(3)[np.arange(N_ROWS) % 3], RNG.random((N_ROWS, 4))])
OWNERS = np.array([0, 1, 2, 2, 2, 3, 3, 3, 3])
FEATURES = CompactFeatures.from_matrix(sparse.csr_array(X), OWNERS, 4, [3])
TARGETS = np.sin(2 * X[:, 0]) + X[:, 2] + 0.3 * RNG.normal(size=N_ROWS)
SIGNS = np.sign(TARGETS)
ROW_WEIGHTS = RNG.uniform(0.5, 2, N_ROWS)
SCALES = RNG.uniform(0.1, 0.6, (4, 4))
SCALES[[0, 2], 3] = 0  # Manhattan distances do not apply to text.
PARAMETERS = KernelParameters(SCALES, np.array([1.5, 0.7, 1.0, 1.0]), 0.3)
KERNELS = [FAMILIES[name] for name in ("laplacian", "gaussian", "stump", "linear")]
CENTERING = np.eye(N_ROWS) - 1 / N_ROWS


def compute_gram(log_factors):
    """`log_factors` multiply the 16 scales, and then the 4 weights."""
    scales = (SCALES * np.exp(log_factors[:16]).reshape(4, 4))[:, OWNERS]
    differences = np.abs(X[:, None] - X)
    grams = [
        np.exp(-differences @ scales[0]),
        np.exp(-(differences**2) @ scales[1]),
        -differences @ scales[2],
        X * scales[3] @ X.T,
    ]
    return np.tensordot(PARAMETERS.weights * np.exp(log_factors[16:20]), grams, 1)


def compute_covariance(log_factors):
    return CENTERING @ compute_gram(log_factors) @ CENTERING + BIAS_VARIANCE


def flatten_gradient(kernel, sensitivity):
    scale_gradient, weight_gradient = kernel.compute_gradient(sensitivity)
    return np.append(scale_gradient, weight_gradient)


def test_gaussian_likelihood_gradient_matches_finite_differences():
    def compute_objective(log_factors):
        noises = PARAMETERS.noise * np.exp(log_factors[20]) / ROW_WEIGHTS
        covariance = compute_covariance(log_factors) + np.diag(noises)
        return (
            TARGETS @ np.linalg.solve(covariance, TARGETS) + np.linalg.slogdet(covariance)[1]
        ) / 2

    kernel = BatchKernel(FEATURES, np.arange(N_ROWS), KERNELS, PARAMETERS)
    sensitivity, noise_gradient = compute_gaussian_sensitivity(
        kernel.gram, TARGETS, PARAMETERS.noise / ROW_WEIGHTS
    )
    gradient = np.append(flatten_gradient(kernel, sensitivity), noise_gradient)
    expected = approx_fprime(np.zeros(21), compute_objective, 1e-6)
    np.testing.assert_allclose(gradient, expected, atol=1e-3)


def test_laplace_approximation_gradient_matches_finite_differences():
    def compute_objective(log_factors):
        covariance, scores = compute_covariance(log_factors), np.zeros(N_ROWS)
        for _ in range(20):
            curvatures = ROW_WEIGHTS * expit(scores) * expit(-scores)
            residuals = ROW_WEIGHTS * SIGNS * expit(-SIGNS * scores)
            system = np.eye(N_ROWS) + covariance * curvatures
            scores = np.linalg.solve(system, covariance @ (curvatures * scores + residuals))
        loss = ROW_WEIGHTS @ np.logaddexp(0, -SIGNS * scores)
        return loss + (residuals @ scores + np.linalg.slogdet(system)[1]) / 2

    kernel = BatchKernel(FEATURES, np.arange(N_ROWS), KERNELS, PARAMETERS)
    sensitivity, _ = compute_logistic_sensitivity(
        kernel.gram, SIGNS, ROW_WEIGHTS, np.zeros(N_ROWS), tolerance=1e-9
    )
    expected = approx_fprime(np.zeros(20), compute_objective, 1e-6)
    np.testing.assert_allclose(flatten_gradient(kernel, sensitivity), expected, atol=1e-3)


@pytest.mark.parametrize("loss", SmoothLoss)
def test_restricted_gradient_matches_finite_differences_of_minimum(loss):
    centers, basis = np.arange(10), null_space(np.ones((1, 10)))
    targets = TARGETS if loss is SmoothLoss.SQUARED else SIGNS

    def minimize_objective(log_factors):
        block = compute_gram(np.append(log_factors, np.zeros(4)))[:, centers] @ basis
        penalty = basis.T @ block[centers]

        def compute_objective(vector):
            scores = vector[0] + block @ vector[1:]
            slopes = -ROW_WEIGHTS * loss.compute_residuals(targets, scores)
            value = ROW_WEIGHTS @ loss.compute_values(targets, scores)
            gradient = np.append(slopes.sum(), slopes @ block + penalty @ vector[1:])
            return value + vector[1:] @ penalty @ vector[1:] / 2, gradient

        result = minimize(compute_objective, np.zeros(10), jac=True, tol=1e-7)
        return result.fun

    scores = np.zeros(N_ROWS)
    for _ in range(3):  # Each call stops Newton's method early, and the next continues it.
        gradient, scores = compute_restricted_gradient(
            FEATURES, KERNELS, PARAMETERS, centers, loss, targets, ROW_WEIGHTS, scores
        )
    expected = approx_fprime(np.zeros(16), minimize_objective, 1e-5)
    np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-3)
