"""The term R(s) through which the kernel weights d enter the dual of ℓp-norm MKL.

For the quadratic forms s and 1/p + 1/q = 1, R(s) is ‖s‖_q / 2 under the constraint ‖d‖ₚ = 1, and
‖s‖_q² / (8·rho) under the penalty (rho/2)·‖d‖ₚ².
"""

import math
from typing import NamedTuple

import numpy as np


def compute_norm(values: np.ndarray, order: float) -> float:
    """Return a norm of non-negative `values`, without overflow or underflow."""
    max_value = float(values.max(initial=0))
    if max_value == 0 or order == math.inf:
        return max_value
    return max_value * float(((values / max_value) ** order).sum()) ** (1 / order)


class WeightPenalty(NamedTuple):
    """The regularizer of the kernel weights. See `SolverSettings` for `p` and `rho`."""

    p: float
    rho: float | None

    @property
    def q(self) -> float:
        return math.inf if self.p == 1 else 1 / (1 - 1 / self.p)

    def compute_value_and_gap(self, weights: np.ndarray, forms: np.ndarray) -> tuple[float, float]:
        """Return R(s), and the part of the duality gap that optimal weights would close."""
        norm = compute_norm(forms, self.q)
        if self.rho is None:
            value, primal_penalty = norm / 2, 0.0
        else:
            value = norm * norm / (8 * self.rho)
            primal_penalty = self.rho / 2 * compute_norm(weights, self.p) ** 2
        return value, max(value - float(weights @ forms) / 2 + primal_penalty, 0)

    def make_feasible(self, weights: np.ndarray) -> np.ndarray:
        return weights / compute_norm(weights, self.p) if self.rho is None else weights

    def apply_floor(self, weights: np.ndarray, max_loss: float) -> np.ndarray:
        """Raise the smallest weights, losing at most about the fraction `max_loss` of dᵀs.

        A kernel with a negligible weight does not regularize the coefficients, so its quadratic
        form is unbounded and the gap cannot close.
        """
        floor = compute_norm(weights, self.p) * (min(max_loss, 0.1) / len(weights)) ** (1 / self.p)
        return self.make_feasible(np.maximum(weights, floor))

    def compute_optimal_weights(self, forms: np.ndarray) -> np.ndarray:
        """Return the weights whose part of the gap is 0, for p > 1 and s ≠ 0."""
        norm = compute_norm(forms, self.q)
        weights = (forms / norm) ** (self.q - 1)
        return weights if self.rho is None else weights * (norm / (2 * self.rho))
