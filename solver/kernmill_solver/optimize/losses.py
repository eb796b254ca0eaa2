"""The differentiable losses, as functions of a row's target and decision value."""

from enum import StrEnum

import numpy as np
from scipy.special import entr, expit

_MAX_BIAS_STEPS, _MAX_BIAS_STEP = 50, 10.0


class SmoothLoss(StrEnum):
    """A loss ℓ(y, f) in the primal objective ½‖w‖² + Σᵢ Cᵢ·ℓ(yᵢ, fᵢ)."""

    LOGISTIC = "logistic"  # log(1 + exp(−y·f)), for y = ±1
    SQUARED = "squared"  # ½(y − f)²

    def compute_values(self, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return ℓ for each row."""
        if self is SmoothLoss.SQUARED:
            return (targets - scores) ** 2 / 2
        margins = targets * scores  # `np.logaddexp` is slower
        return np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0)

    def compute_residuals(self, targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return −∂ℓ/∂f. At the optimum, a row's dual coefficient is its cost times this."""
        if self is SmoothLoss.SQUARED:
            return targets - scores
        return targets * expit(-targets * scores)

    def compute_curvatures(self, scores: np.ndarray) -> np.ndarray:
        """Return ∂²ℓ/∂f², which does not depend on the target."""
        if self is SmoothLoss.SQUARED:
            return np.ones_like(scores)
        odds = np.exp(-np.abs(scores))
        return odds / (1 + odds) ** 2

    def compute_dual_values(self, targets: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return the minimum over f of ℓ(y, f) + residual·f, which is −∞ outside its domain.

        With `residuals` = β/C, the dual objective is Σᵢ Cᵢ·valueᵢ − ½βᵀKβ.
        """
        if self is SmoothLoss.SQUARED:
            return residuals * (targets - residuals / 2)
        fractions = targets * residuals
        return entr(fractions) + entr(1 - fractions)

    def fit_bias(self, targets: np.ndarray, scores: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return the b that minimizes Σᵢ costsᵢ·ℓ(targetsᵢ, scoresᵢ + b) along the last axis.

        The result keeps that axis, with length 1. It is 0 where all costs are 0.
        """
        bias = np.zeros((*scores.shape[:-1], 1))
        for _ in range(1 if self is SmoothLoss.SQUARED else _MAX_BIAS_STEPS):
            slope = np.vecdot(costs, self.compute_residuals(targets, scores + bias))[..., None]
            curvature = np.vecdot(costs, self.compute_curvatures(scores + bias))[..., None]
            step = slope / np.maximum(curvature, 1e-300)
            if self is SmoothLoss.LOGISTIC:
                # The curvature changes by a factor of at most exp(|step|), so this is safe.
                step = np.sign(step) * np.minimum(np.log1p(np.abs(step)), _MAX_BIAS_STEP)
            bias += step
            if not np.abs(step).max() > 1e-6:
                break
        return bias
