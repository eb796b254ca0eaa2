"""The choice of the rows of each batch.

A uniform batch is much sparser than the training set, so it cannot show short-range structure that
the final fit could use. Local batches, of the rows nearest to a random one, have the true density.

References
----------
[1] H. Chen, L. Zheng, R. Al Kontar and G. Raskutti, "Stochastic gradient descent in correlated
    settings: a study on Gaussian processes", NeurIPS 2020.
"""

import numpy as np

from kernmill_solver.optimize.scales.batch_kernel import KernelFamily, KernelParameters
from kernmill_solver.optimize.scales.features import CompactFeatures

BATCH_SIZE = 512


def sample_balanced_batch(
    is_positive: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Sample up to half of a batch from the smaller class, which changes only the logistic bias.

    Returns the rows, and the mean over both classes of the fraction that was sampled.
    """
    small, large = sorted((np.flatnonzero(is_positive), np.flatnonzero(~is_positive)), key=len)
    small_rows = rng.permutation(small)[: size // 2]
    large_rows = rng.permutation(large)[: size - len(small_rows)]
    fraction = (len(small_rows) / len(small) + len(large_rows) / len(large)) / 2
    return np.concatenate((small_rows, large_rows)), fraction


def find_local_batch(
    features: CompactFeatures,
    families: list[KernelFamily],
    parameters: KernelParameters,
    center: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the rows nearest to `center` under the exponential kernels, with random ties."""
    differences = np.abs(features.columns - features.columns[:, center, None])
    np.minimum(differences, features.caps[:, None], out=differences)
    distances = 1e-6 * rng.random(differences.shape[1])
    for family, scales, weight in zip(families, parameters.scales, parameters.weights, strict=True):
        if family.is_exponential:
            distances += weight * (features.to_column_scales(scales) @ differences**family.power)
    return np.argpartition(distances, BATCH_SIZE)[:BATCH_SIZE]
