"""Adam on the log marginal likelihood of mini-batches, so the cost is independent of the row count.

The logarithm of kernel k's scale for feature j is levelₖ + deviationₖⱼ. A normal prior shrinks the
deviations, and is narrower when there are few rows per feature.

References
----------
[1] M. Varma and B. Babu, "More generality in efficient multiple kernel learning", ICML 2009.
[2] D. Kingma and J. Ba, "Adam: a method for stochastic optimization", ICLR 2015.
"""

from collections.abc import Callable

import numpy as np

from kernmill_solver.common.threads import serial_blas
from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.scales.batch_kernel import (
    FAMILIES,
    BatchKernel,
    KernelParameters,
)
from kernmill_solver.optimize.scales.batches import (
    BATCH_SIZE,
    find_local_batch,
    sample_balanced_batch,
)
from kernmill_solver.optimize.scales.features import CompactFeatures
from kernmill_solver.optimize.scales.likelihood import (
    compute_gaussian_sensitivity,
    compute_logistic_sensitivity,
)
from kernmill_solver.optimize.scales.restricted_loss import compute_restricted_gradient

_N_STEPS = 68
_N_FULL_BATCH_STEPS = 35
_LEARNING_RATES = (0.25, 0.05)  # first and last
_MOMENT_DECAYS = (0.8, 0.95)
# The fractions of the steps before full-size and local batches, and before iterates are averaged.
_FULL_SIZE_START, _AVERAGING_START = 0.15, 0.7
# Until this fraction of the steps, a Gaussian kernel's weight is fixed. It would otherwise outgrow
# the Laplacian's before that kernel has found its columns, which is a worse local optimum.
_GAUSSIAN_WEIGHT_START = 0.4

# The prior means, for a target of unit variance: the sum of each kernel's scales, and its weight.
_TOTAL_SCALES = {"laplacian": 1.5, "gaussian": 0.15, "stump": 0.1, "linear": 0.2}
_EXPONENTIAL_WEIGHT = 0.3
_NOISE = 0.2
_LOGIT_VARIANCE = 4.5
_LEVEL_PRIOR_VARIANCE = 9.0
_DEVIATION_PRIOR_VARIANCES = (0.3, 3.0)  # minimum and maximum
_ROWS_PER_FEATURE_AND_VARIANCE = 10
# Smaller noise variances are beyond float32.
_MIN_NOISE = 1e-4

_N_REFINEMENT_STEPS = 28
_N_CENTERS = 288
# The refinement starts with at least these: the sum of a kernel's scales, spread evenly, and its
# weight relative to the largest.
_MIN_TOTAL_SCALE = 0.2
_MIN_WEIGHT_RATIO = 0.3
# A scale grows only while that lowers the objective by this much per unit of its logarithm.
_SPARSITY = 3.0


def _minimize_by_adam(
    estimate_gradient: Callable[[np.ndarray, int, float], np.ndarray],
    vector: np.ndarray,
    n_steps: int,
    should_stop: Callable[[float], bool],
) -> np.ndarray:
    """Return the mean of the last iterates. The gradient also gets the step and its fraction."""
    first_moment, second_moment = np.zeros((2, len(vector)))
    first_decay, second_decay = _MOMENT_DECAYS
    late_iterates = []
    for step, rate in enumerate(np.linspace(*_LEARNING_RATES, n_steps), 1):
        if should_stop((step - 1) / n_steps):
            break
        gradient = estimate_gradient(vector, step, step / n_steps)
        first_moment += (1 - first_decay) * (gradient - first_moment)
        second_moment += (1 - second_decay) * (gradient**2 - second_moment)
        magnitudes = np.sqrt(second_moment / (1 - second_decay**step)) + 1e-8
        vector = vector - rate * first_moment / (1 - first_decay**step) / magnitudes
        if step > _AVERAGING_START * n_steps:
            late_iterates.append(vector)
    return np.mean(late_iterates or [vector], axis=0)


class ScaleLearner:
    """Learns the scales and weights of a sum of kernels, and the noise variance.

    Parameters
    ----------
    features : CompactFeatures
    kernel_types : list of str
        Keys of `FAMILIES`.
    masks : ndarray of shape (n_kernels, n_features)
        Whether each kernel reads each feature.
    targets : ndarray of shape (n_rows,)
        Class indices, or standardized regression targets.
    is_classification : bool
        With more than two classes, each step contrasts one class with the rest.
    weights : ndarray of shape (n_rows,)
        Positive row weights with mean 1.
    seed : int
    """

    def __init__(
        self,
        features: CompactFeatures,
        kernel_types: list[str],
        masks: np.ndarray,
        targets: np.ndarray,
        is_classification: bool,
        weights: np.ndarray,
        seed: int,
    ) -> None:
        self._features, self._targets, self._weights = features, targets, weights
        self._is_classification = is_classification
        self._families = [FAMILIES[name] for name in kernel_types]
        self._powers, self._is_exponential = map(np.array, zip(*self._families, strict=True))
        self._masks = masks & (features.spreads > 0)
        self._masks[np.ix_(self._powers == 1, list(features.documents))] = False
        self._rng = np.random.default_rng(seed)
        self._scores_by_class: dict[int, np.ndarray] = {}

        variance = _LOGIT_VARIANCE if is_classification else 1.0
        totals = np.array([_TOTAL_SCALES[name] for name in kernel_types])
        totals *= np.where(self._is_exponential, 1, variance)
        levels = totals / np.maximum(self._masks.sum(axis=1), 1)
        kernel_weights = np.where(self._is_exponential, _EXPONENTIAL_WEIGHT * variance, 1)
        # The parameter vector is the logarithms of: noise, weights, levels, deviations.
        shared_means = np.log(np.concatenate(([_NOISE], kernel_weights, levels)))
        self._prior_means = np.concatenate((shared_means, np.zeros(masks.size)))
        rows_per_feature = len(targets) / max(1, self._masks.any(axis=0).sum())
        deviation_variance = np.clip(
            rows_per_feature / _ROWS_PER_FEATURE_AND_VARIANCE, *_DEVIATION_PRIOR_VARIANCES
        )
        self._prior_variances = np.repeat(
            [_LEVEL_PRIOR_VARIANCE, deviation_variance], [len(shared_means), masks.size]
        )

    def learn_parameters(
        self, should_stop: Callable[[float], bool], refine: bool = False
    ) -> KernelParameters:
        """Return the parameters, in the units of the matrix that `features` was built from.

        Parameters
        ----------
        should_stop : callable
            Receives the completed fraction before each step, and cancels by raising.
        refine : bool
            Whether to continue on `compute_restricted_gradient`, which suits far larger datasets.
        """
        n_steps = _N_STEPS if len(self._targets) > BATCH_SIZE else _N_FULL_BATCH_STEPS
        split = 0.1 if refine else 1.0
        with serial_blas:
            vector = _minimize_by_adam(
                self._estimate_gradient,
                self._prior_means,
                n_steps,
                lambda fraction: should_stop(split * fraction),
            )
            if refine and not should_stop(split):
                vector = self._refine_scales(
                    vector, lambda fraction: should_stop(split + (1 - split) * fraction)
                )
        parameters = self._unpack_parameters(vector)
        spreads = np.where(self._features.spreads > 0, self._features.spreads, 1)
        scales = parameters.scales / spreads ** self._powers[:, None]
        return KernelParameters(scales, parameters.weights, parameters.noise)

    def _refine_scales(
        self, vector: np.ndarray, should_stop: Callable[[float], bool]
    ) -> np.ndarray:
        """Optimize the exponential kernels' scales on all rows, after reviving those near 0."""
        vector, is_free = vector.copy(), self._is_exponential
        _, weights, levels, deviations = self._split_vector(vector)
        weights[is_free] = np.maximum(weights, weights[is_free].max() + np.log(_MIN_WEIGHT_RATIO))[
            is_free
        ]
        floors = np.log(_MIN_TOTAL_SCALE / np.maximum(self._masks.sum(axis=1), 1)) - levels
        deviations[is_free] = np.maximum(deviations, floors[:, None])[is_free]
        centers = self._rng.permutation(len(self._targets))[:_N_CENTERS]
        self._scores_by_class.clear()

        def compute_gradient(vector: np.ndarray, *_: object) -> np.ndarray:
            parameters, gradient = self._unpack_parameters(vector), np.zeros_like(vector)
            loss, targets, costs = (
                SmoothLoss.SQUARED,
                self._targets,
                self._weights / parameters.noise,
            )
            label = self._sample_label() if self._is_classification else 0
            if self._is_classification:
                loss, targets, costs = (
                    SmoothLoss.LOGISTIC,
                    np.where(targets == label, 1.0, -1.0),
                    self._weights,
                )
            scores = self._scores_by_class.setdefault(label, np.zeros(len(targets)))
            scale_gradient, scores[:] = compute_restricted_gradient(
                self._features, self._families, parameters, centers, loss, targets, costs, scores
            )
            self._split_vector(gradient)[-1][is_free] = (scale_gradient + _SPARSITY * self._masks)[
                is_free
            ]
            return gradient

        return _minimize_by_adam(compute_gradient, vector, _N_REFINEMENT_STEPS, should_stop)

    def _split_vector(self, vector: np.ndarray) -> list[np.ndarray]:
        """Return views of the noise, the weights, the levels and the deviations."""
        *shared, deviations = np.split(vector, 1 + len(self._families) * np.arange(3))
        return [*shared, deviations.reshape(self._masks.shape)]

    def _unpack_parameters(self, vector: np.ndarray) -> KernelParameters:
        noise, weights, levels, deviations = self._split_vector(np.exp(vector))
        scales = levels[:, None] * deviations * self._masks
        return KernelParameters(scales, weights, float(noise[0]) + _MIN_NOISE)

    def _estimate_gradient(self, vector: np.ndarray, step: int, progress: float) -> np.ndarray:
        """Estimate the gradient of the negative log posterior of all rows from one batch."""
        parameters, is_full_size = self._unpack_parameters(vector), progress > _FULL_SIZE_START
        size, is_local = (
            BATCH_SIZE if is_full_size else BATCH_SIZE // 2,
            is_full_size and step % 2 == 0,
        )
        label = self._sample_label() if self._is_classification else None
        rows, fraction = self._sample_batch(parameters, label, size, is_local)
        kernel = BatchKernel(self._features, rows, self._families, parameters)
        targets, weights = self._targets[rows], self._weights[rows]
        if label is None:
            sensitivity, noise_gradient = compute_gaussian_sensitivity(
                kernel.gram, targets, parameters.noise / weights
            )
            noise_gradient *= 1 - _MIN_NOISE / parameters.noise
        else:
            scores = self._scores_by_class.setdefault(label, np.zeros(len(self._targets)))
            sensitivity, scores[rows] = compute_logistic_sensitivity(
                kernel.gram, np.where(targets == label, 1.0, -1.0), weights, 0.8 * scores[rows]
            )
            noise_gradient = 0.0
        scale_gradient, weight_gradient = kernel.compute_gradient(sensitivity)
        # An additive kernel's weight would duplicate its level.
        weight_gradient *= self._is_exponential & (
            (self._powers == 1) | (progress > _GAUSSIAN_WEIGHT_START)
        )
        parts = (
            [noise_gradient],
            weight_gradient,
            scale_gradient.sum(axis=1),
            scale_gradient.ravel(),
        )
        return (
            np.concatenate(parts) / fraction + (vector - self._prior_means) / self._prior_variances
        )

    def _sample_label(self) -> int:
        """Return the class to contrast with the rest. Two classes need only one contrast."""
        counts = np.bincount(self._targets)
        sizes = np.minimum(counts, len(self._targets) - counts)
        return int(self._rng.choice(len(sizes), p=sizes / sizes.sum())) if len(sizes) > 2 else 1

    def _sample_batch(
        self, parameters: KernelParameters, label: int | None, size: int, is_local: bool
    ) -> tuple[np.ndarray, float]:
        """Return the rows of a batch, and the fraction of the data that they represent."""
        rng, n_rows = self._rng, len(self._targets)
        if n_rows <= size:
            return np.arange(n_rows), 1.0
        if is_local:
            candidates = np.arange(n_rows)
            if label is not None:
                candidates = candidates[(self._targets == label) == (rng.random() < 0.5)]
            center = int(rng.choice(candidates))
            rows = find_local_batch(self._features, self._families, parameters, center, rng)
            return rows, BATCH_SIZE / n_rows
        if label is None:
            return rng.permutation(n_rows)[:size], size / n_rows
        return sample_balanced_batch(self._targets == label, size, rng)
