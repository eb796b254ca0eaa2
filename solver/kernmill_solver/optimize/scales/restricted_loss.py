"""The training objective of a model on a few centers, as a function of the column scales.

A batch of hundreds of rows cannot detect a weak interaction that a million rows would fit. With far
more rows than centers the objective J = min Σᵢ Cᵢ·ℓ(yᵢ, fᵢ) + ½·βᵀKβ barely overfits, so its
gradient, which is that of its terms at the optimal β, can take the marginal likelihood's place.
"""

import numpy as np
from scipy import linalg

from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.scales.batch_kernel import BatchKernel, KernelFamily, KernelParameters
from kernmill_solver.optimize.scales.features import CompactFeatures
from kernmill_solver.optimize.scales.likelihood import (
    MAX_NEWTON_STEPS,
    MIN_CURVATURE,
    NEWTON_TOLERANCE,
)

_CHUNK_ROWS = 1024
# Relative to the Hessian's largest diagonal entry. It covers the rounding error of float32.
_JITTER = 3e-7


def compute_restricted_gradient(
    features: CompactFeatures,
    families: list[KernelFamily],
    parameters: KernelParameters,
    centers: np.ndarray,
    loss: SmoothLoss,
    targets: np.ndarray,
    costs: np.ndarray,
    scores: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return dJ for the logarithms of the scales, and the optimal scores, from initial ones."""
    chunks = np.array_split(np.arange(len(targets)), -(-len(targets) // _CHUNK_ROWS))
    blocks = map_in_parallel(
        lambda rows: BatchKernel(features, rows, families, parameters, centers), chunks
    )
    square = BatchKernel(features, centers, families, parameters)
    gram = np.tril(square.gram).astype(np.float64)
    gram += np.tril(gram, -1).T
    # The first parameter is the bias. The others are centered to give β, which must sum to zero.
    penalty = np.pad(gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean(), (1, 0))
    column_means = (gram.mean(axis=0) - gram.mean()).astype(np.float32)

    def build_design(block: BatchKernel) -> np.ndarray:
        centered = block.gram - block.gram.mean(axis=1, keepdims=True) - column_means
        return np.pad(centered, ((0, 0), (1, 0)), constant_values=1)

    designs = map_in_parallel(build_design, blocks)
    for _ in range(MAX_NEWTON_STEPS):
        curvatures = costs * np.maximum(loss.compute_curvatures(scores), MIN_CURVATURE)
        right_side = curvatures * scores + costs * loss.compute_residuals(targets, scores)
        solution = _solve_normal_equations(designs, chunks, curvatures, right_side, penalty)
        previous = scores
        scores = np.concatenate([design @ solution for design in designs]).astype(np.float64)
        change = np.average((scores - previous) ** 2, weights=curvatures)
        if loss is SmoothLoss.SQUARED or change < NEWTON_TOLERANCE:
            break
    beta = solution[1:] - solution[1:].mean()
    residuals = (costs * loss.compute_residuals(targets, scores)).astype(np.float32)
    gradients = map_in_parallel(
        lambda index: blocks[index].compute_gradient(np.outer(-residuals[chunks[index]], beta))[0],
        range(len(chunks)),
    )
    return sum(gradients) + square.compute_gradient(np.tril(np.outer(beta, beta)))[0], scores


def _solve_normal_equations(
    designs: list[np.ndarray],
    chunks: list[np.ndarray],
    curvatures: np.ndarray,
    right_side: np.ndarray,
    penalty: np.ndarray,
) -> np.ndarray:
    def compute_terms(index: int) -> tuple[np.ndarray, np.ndarray]:
        design, rows = designs[index], chunks[index]
        weighted = design * np.sqrt(curvatures[rows, None]).astype(np.float32)
        return weighted.T @ weighted, right_side[rows].astype(np.float32) @ design

    hessians, vectors = zip(*map_in_parallel(compute_terms, range(len(chunks))), strict=True)
    hessian = sum(hessians, penalty)
    hessian[np.diag_indices_from(hessian)] += _JITTER * hessian.diagonal()[1:].max() + 1e-12
    vector = np.sum(vectors, axis=0, dtype=np.float64)
    return linalg.lu_solve(linalg.lu_factor(hessian), vector).astype(np.float32)
