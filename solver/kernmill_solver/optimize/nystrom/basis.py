"""The functions that a set of centers spans, with an unpenalized bias and Σβ = 0.

The constraint determines the first center's coefficient, so the bias takes its index: the
parameters are θ = (bias, β₁, …, βₘ₋₁), and a row's features are (1, k₁ − k₀, …, kₘ₋₁ − k₀) for its
kernel values kⱼ with the centers. A conditionally positive definite kernel is then convex in θ.
"""

import math
from functools import cached_property

import numpy as np

from kernmill_solver.kernels.cross_kernel import CrossKernel, RowTransform
from kernmill_solver.kernels.operator import CancellationCheck, KernelOperator
from kernmill_solver.optimize.cholesky import CholeskyFactor


def to_coefficients(parameters: np.ndarray) -> np.ndarray:
    """Return the centers' coefficients β for the parameters θ."""
    return np.concatenate(([-parameters[1:].sum()], parameters[1:]))


def _subtract_first_center(matrix: np.ndarray) -> None:
    """Convert a quadratic form in β to one in θ, in place. Only the lower triangle is read."""
    offsets = matrix[:, 0] - matrix[0, 0] / 2
    matrix -= offsets[:, None]
    matrix -= offsets


class FeatureMatrix:
    """The features Φ of some rows, of shape (n_rows, n_centers), which are never stored."""

    def __init__(self, cross_kernel: CrossKernel) -> None:
        self._cross_kernel = cross_kernel

    def multiply_chained(self, parameters: np.ndarray, transform: RowTransform) -> np.ndarray:
        """Return Φᵀ·transform(Φ·parameters), in one pass over the rows."""
        values = np.empty(self._cross_kernel.shape[0])

        def transform_with_bias(span: slice, products: np.ndarray) -> np.ndarray:
            values[span] = transform(span, products + parameters[0])
            return values[span]

        sums = self._cross_kernel.multiply_chained(to_coefficients(parameters), transform_with_bias)
        return np.concatenate(([values.sum()], sums[1:] - sums[0]))

    def multiply(self, parameters: np.ndarray) -> np.ndarray:
        """Return the rows' scores Φ·parameters."""
        scores = np.empty(self._cross_kernel.shape[0])

        def store_scores(span: slice, values: np.ndarray) -> np.ndarray:
            scores[span] = values
            return values

        self.multiply_chained(parameters, store_scores)
        return scores

    def compute_gram(self, weights: np.ndarray) -> np.ndarray:
        """Return the lower triangle of Φᵀ·diag(weights)·Φ."""
        gram, sums = self._cross_kernel.compute_gram(weights)
        _subtract_first_center(gram)
        gram[:, 0] = sums - sums[0]
        gram[0, 0] = weights.sum()
        return gram


class CenterBasis:
    """A set of centers, and the penalty ½·θᵀRθ that their kernel matrix defines.

    R includes a jitter of the size of the kernel values' rounding error, which keeps it definite.

    Parameters
    ----------
    operator : KernelOperator
        Covers all training rows.
    centers : ndarray of shape (n_centers,)
    check_cancelled : CancellationCheck
    """

    def __init__(
        self, operator: KernelOperator, centers: np.ndarray, check_cancelled: CancellationCheck
    ) -> None:
        self.operator, self.centers, self.check_cancelled = operator, centers, check_cancelled

    def create_features(self, rows: np.ndarray, cache_bytes: int = 0) -> FeatureMatrix:
        return FeatureMatrix(
            self.operator.create_cross_kernel(rows, self.centers, self.check_cancelled, cache_bytes)
        )

    @cached_property
    def penalty(self) -> tuple[np.ndarray, CholeskyFactor]:
        """R, and the factor of R with a 1 in the bias's otherwise empty row."""
        matrix = self.operator.compute_block(self.centers)
        magnitude = float(np.abs(matrix[:: -(-len(matrix) // 64)]).mean()) or 1.0
        jitter = 2 * float(np.finfo(self.operator.dtype).eps) * magnitude * math.sqrt(len(matrix))
        _subtract_first_center(matrix)
        matrix[0], matrix[:, 0], matrix[0, 0] = 0, 0, 1
        factor = CholeskyFactor.from_matrix(matrix, jitter, self.check_cancelled)
        matrix[np.diag_indices_from(matrix)] += factor.jitter
        matrix[0, 0] = 0
        return matrix, factor
