"""The kernel values of one batch, and their derivatives with respect to the column scales."""

import math
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.jit.decorators import compile_cached, compile_inline
from kernmill_solver.jit.simd import absolute, broadcast_like, exp2, load, minimum, store
from kernmill_solver.optimize.scales.features import CompactFeatures

_LANES = 16  # of a float32 vector
_NEGATIVE_LOG2_E = -1 / math.log(2)


class KernelFamily(NamedTuple):
    """A kernel of the distance D = Σⱼ scaleⱼ·|xⱼ − zⱼ|^power: exp(−D), or −D / power."""

    power: int
    is_exponential: bool


FAMILIES = {
    "laplacian": KernelFamily(1, True),
    "gaussian": KernelFamily(2, True),
    "stump": KernelFamily(1, False),
    # −½(x − z)² and x·z differ by terms in x alone and in z alone, which the bias absorbs.
    "linear": KernelFamily(2, False),
}


@dataclass(frozen=True)
class KernelParameters:
    """The parameters of a sum of kernels.

    Attributes
    ----------
    scales : ndarray of shape (n_kernels, n_features)
    weights : ndarray of shape (n_kernels,)
    noise : float
        The variance of a regression target around the function. It is not used for classification.
    """

    scales: np.ndarray
    weights: np.ndarray
    noise: float

    @staticmethod
    def from_geometric_mean(estimates: "list[KernelParameters]") -> "KernelParameters":
        """Average the logarithms of `estimates`, ignoring scales that are 0."""

        def compute_mean(values: list[Any]) -> Any:
            return np.ma.exp(np.ma.log(np.array(values)[:, None]).mean(axis=0)).filled(0)[0]

        scales, weights, noises = zip(*map(astuple, estimates), strict=True)
        return KernelParameters(
            compute_mean(list(scales)), compute_mean(list(weights)), compute_mean(list(noises))
        )


@compile_inline
def _compute_term(columns: Any, offset: int, value: float, cap: float, power: int) -> Any:
    distance = minimum(absolute(load(columns, offset) - value), cap)
    return distance * distance if power == 2 else distance


@compile_cached
def _evaluate_kernel(
    row_values: np.ndarray,
    columns: np.ndarray,
    caps: np.ndarray,
    stops: np.ndarray,
    scales: np.ndarray,
    power: int,
    is_exponential: bool,
    out: np.ndarray,
) -> None:
    """Add the distances to `out[row, : stops[row]]`, and apply the kernel's profile to it."""
    width = out.shape[1]
    for row in range(len(stops)):
        for start in range(0, stops[row], 2 * _LANES):
            target = row * width + start
            first, second = load(out, target), load(out, target + _LANES)
            for column in range(len(columns)):
                value, cap, offset = row_values[column, row], caps[column], column * width + start
                scale = scales[column]
                first = first + _compute_term(columns, offset, value, cap, power) * scale
                second = second + _compute_term(columns, offset + _LANES, value, cap, power) * scale
            if is_exponential:
                first, second = exp2(first * _NEGATIVE_LOG2_E), exp2(second * _NEGATIVE_LOG2_E)
            else:
                first, second = first * (-1 / power), second * (-1 / power)
            store(out, target, first)
            store(out, target + _LANES, second)


@compile_cached
def _sum_weighted_terms(
    row_values: np.ndarray,
    columns: np.ndarray,
    caps: np.ndarray,
    stops: np.ndarray,
    power: int,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add Σ weightsᵢₖ·|xᵢ − zₖ|^power, over k < stopsᵢ, to the lanes `out[column]`."""
    width = weights.shape[1]
    for row in range(len(stops)):
        for column in range(len(columns)):
            value, cap = row_values[column, row], caps[column]
            first, second = load(out, column * _LANES), broadcast_like(out, 0)
            for start in range(0, stops[row], 2 * _LANES):
                offset, source = column * width + start, row * width + start
                term = _compute_term(columns, offset, value, cap, power)
                first = first + term * load(weights, source)
                term = _compute_term(columns, offset + _LANES, value, cap, power)
                second = second + term * load(weights, source + _LANES)
            store(out, column * _LANES, first + second)


class BatchKernel:
    """The sum of the kernels `families` between `rows` and `centers`.

    Without `centers`, it is the lower triangle of the Gram matrix of `rows`.

    Attributes
    ----------
    gram : ndarray of shape (n_rows, n_centers)
    """

    def __init__(
        self,
        features: CompactFeatures,
        rows: np.ndarray,
        families: list[KernelFamily],
        parameters: KernelParameters,
        centers: np.ndarray | None = None,
    ) -> None:
        self._features, self._families, self._parameters = features, families, parameters
        self._is_triangular = centers is None
        stops = np.arange(1, len(rows) + 1) if centers is None else np.full(len(rows), len(centers))
        centers = rows if centers is None else centers
        padded_centers = np.resize(centers, -(-len(centers) // (2 * _LANES)) * 2 * _LANES)
        columns = (features.columns.take(indices, axis=1) for indices in (rows, padded_centers))
        self._operands = (*columns, features.caps, stops)
        self._document_distances = features.compute_document_distances(rows, centers)
        self._values = np.zeros((len(families), len(rows), len(padded_centers)), np.float32)
        for family, scales, values in zip(families, parameters.scales, self._values, strict=True):
            for feature, distances in self._document_distances.items():
                values[:, : len(centers)] += float(scales[feature]) * distances
            _evaluate_kernel(*self._operands, features.to_column_scales(scales), *family, values)
        gram = parameters.weights.astype(np.float32) @ self._values.reshape(len(families), -1)
        self.gram = np.ascontiguousarray(gram.reshape(len(rows), -1)[:, : len(centers)])

    def compute_gradient(self, sensitivity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Differentiate Σᵢₖ sensitivityᵢₖ·gramᵢₖ for the logarithms of the scales and weights.

        For a Gram matrix, `sensitivity` is a lower triangle, and the sum is half of the symmetric
        one. This overwrites `sensitivity` and the kernel values, so it can be called only once.
        """
        features, parameters, width = self._features, self._parameters, sensitivity.shape[1]
        padding = self._values.shape[2] - width
        padded = np.pad(sensitivity, ((0, 0), (0, padding))) if padding else sensitivity
        if self._is_triangular:
            padded[np.diag_indices(width)] /= 2
        scale_gradient = np.zeros_like(parameters.scales)
        weight_gradient = np.zeros_like(parameters.weights)
        for index, (power, is_exponential) in enumerate(self._families):
            pair_weights, values = padded, self._values[index]
            weight_gradient[index] = np.vdot(padded, values)
            if is_exponential:
                pair_weights = np.multiply(padded, values, out=values)
            lanes = np.zeros((len(features.columns), _LANES), np.float32)
            _sum_weighted_terms(*self._operands, power, pair_weights, lanes)
            totals = scale_gradient[index]
            np.add.at(totals, features.owners, lanes.sum(axis=1) * features.multiplicities)
            for feature, distances in self._document_distances.items():
                totals[feature] = np.vdot(pair_weights[:, :width], distances)
            totals /= -1 if is_exponential else -power
        scale_gradient *= parameters.scales * parameters.weights[:, None]
        return scale_gradient, weight_gradient * parameters.weights
