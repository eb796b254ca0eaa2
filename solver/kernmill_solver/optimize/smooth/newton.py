"""Newton's method on the primal objective ½βᵀKβ + Σᵢ Cᵢ·ℓ(yᵢ, (Kβ)ᵢ + b), for Σβ = 0.

The same β is the dual point of the duality gap, once it is within the bounds.
"""

from typing import NamedTuple

import numpy as np

from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.monitor import StopCallback
from kernmill_solver.optimize.smooth.conjugate_gradients import ConjugateGradientSolver
from kernmill_solver.optimize.smooth.groups import ProblemGroup, divide_or_zero, sum_products
from kernmill_solver.optimize.smooth.matrices import GramMatrices

_MAX_STEPS, _MAX_STALLED_STEPS, _MAX_HALVINGS = 200, 6, 30
_FORCING_TERM = 0.1  # a step's duality gap, relative to the decrease that it promises
_DAMPING = 0.1  # the least curvature per unit of slope, which bounds steps on saturated rows


class Iterate(NamedTuple):
    """A model for each problem of a group. Values per problem have shape (n_problems, 1).

    Attributes
    ----------
    beta, products : ndarray of shape (n_problems, n_rows)
        The coefficients, which sum to zero but may be outside the bounds, and Kβ.
    biases, primal : ndarray of shape (n_problems, 1)
    """

    beta: np.ndarray
    products: np.ndarray
    biases: np.ndarray
    primal: np.ndarray

    def replace_where(self, mask: np.ndarray, other: "Iterate") -> "Iterate":
        """Return `other` for the problems in `mask`, and this iterate for the rest."""
        return Iterate(*(np.where(mask, new, old) for old, new in zip(self, other, strict=True)))


class NewtonSolver:
    """Solves the problems of one group.

    Parameters
    ----------
    group : ProblemGroup
    matrices : GramMatrices
    beta : ndarray of shape (n_problems, n_rows)
        The starting point.

    Attributes
    ----------
    iterate : Iterate
    """

    def __init__(self, group: ProblemGroup, matrices: GramMatrices, beta: np.ndarray) -> None:
        self._loss, self._targets, self._costs = group.loss, group.targets, group.costs
        self._is_logistic, self._matrices = group.loss is SmoothLoss.LOGISTIC, matrices
        self._linear_solver = ConjugateGradientSolver(matrices, is_reweighted=self._is_logistic)
        zeros = np.zeros(beta.shape)
        self.iterate = self._constant_model = self._fit_biases(zeros, zeros, zeros[:, :1])
        if beta.any():
            self.iterate = self._fit_biases(beta, matrices.multiply(beta), self.iterate.biases)

    def _evaluate(self, beta: np.ndarray, products: np.ndarray, biases: np.ndarray) -> Iterate:
        losses = self._loss.compute_values(self._targets, products + biases)
        primal = sum_products(beta, products) / 2 + sum_products(self._costs, losses)
        return Iterate(beta, products, biases, primal)

    def _fit_biases(self, beta: np.ndarray, products: np.ndarray, biases: np.ndarray) -> Iterate:
        changes = self._loss.fit_bias(self._targets, products + biases, self._costs)
        return self._evaluate(beta, products, biases + changes)

    def set_products(self, products: np.ndarray) -> None:
        """Replace Kβ by more accurate values."""
        self.iterate = self._fit_biases(self.iterate.beta, products, self.iterate.biases)

    def compute_totals(self, iterate: Iterate) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each problem's separable dual term, βᵀKβ and duality gap.

        If β is outside the bounds, the term is 0, so the dual objective is below that of β = 0.
        """
        residuals = divide_or_zero(iterate.beta, self._costs)
        values = self._loss.compute_dual_values(self._targets, residuals)
        separable = sum_products(self._costs, values)
        separable[np.isneginf(separable)] = 0
        quadratic = sum_products(iterate.beta, iterate.products)
        return separable, quadratic, np.maximum(iterate.primal - separable + quadratic / 2, 0)

    def linearize(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the curvatures and slopes of the Newton system."""
        beta, products, biases, _ = self.iterate
        scores = products + biases
        slopes = self._costs * self._loss.compute_residuals(self._targets, scores) - beta
        curvatures = self._costs * self._loss.compute_curvatures(scores)
        if self._is_logistic:
            curvatures = np.maximum(curvatures, _DAMPING * np.abs(slopes))
        return curvatures, slopes

    def solve(self, tolerance: float, should_stop: StopCallback) -> None:
        """Iterate until the relative gap is `tolerance`, progress stalls, or `should_stop`."""
        # With the squared loss, the primal exaggerates errors that the first iterations remove.
        max_primal = (1 if self._is_logistic else 100) * self._constant_model.primal
        is_poor_start = ~(self.iterate.primal <= max_primal)
        self.iterate = self.iterate.replace_where(is_poor_start, self._constant_model)
        stalled_count, min_gap, min_primal = 0, np.inf, np.inf
        tolerances = np.full(max_primal.shape, tolerance)
        for _ in range(_MAX_STEPS):
            primal, (curvatures, slopes) = self.iterate.primal, self.linearize()
            gaps = sum_products(slopes, divide_or_zero(slopes, curvatures)) / 2  # to second order
            is_improved = gaps.sum() < 0.9 * min_gap or primal.sum() < 0.999 * min_primal
            stalled_count = 0 if is_improved else stalled_count + 1
            min_gap, min_primal = min(min_gap, gaps.sum()), min(min_primal, primal.sum())
            is_stalled = stalled_count > _MAX_STALLED_STEPS
            if is_stalled or (gaps <= tolerances * (primal - gaps)).all():
                # Where K is large, a small projection can ruin the model, so it is only a trial.
                feasible = self._project_onto_bounds()
                exact_gaps = self.compute_totals(feasible)[2]
                is_converged = exact_gaps <= tolerance * (feasible.primal - exact_gaps)
                if is_converged.all() or is_stalled:
                    is_better = feasible.primal <= primal * (1 + tolerance)
                    self.iterate = self.iterate.replace_where(is_converged | is_better, feasible)
                    return
                tolerances = np.where(is_converged, tolerances, divide_or_zero(gaps, primal) / 4)
            if should_stop((primal - gaps).sum(), gaps.sum()):
                return
            self._take_step(curvatures, slopes, 0.8 * tolerances, should_stop)

    def _take_step(
        self,
        curvatures: np.ndarray,
        slopes: np.ndarray,
        tolerances: np.ndarray,
        should_stop: StopCallback,
    ) -> None:
        beta, products, biases, primal = self.iterate
        forcing_term = _FORCING_TERM if self._is_logistic else 0

        def is_accurate(decreases: np.ndarray, gaps: np.ndarray) -> np.ndarray:
            dual = primal - decreases - gaps
            max_gaps = np.maximum(tolerances * dual, forcing_term * decreases)
            return (gaps <= max_gaps) | should_stop(dual.sum(), gaps.sum())

        step = self._linear_solver.solve(curvatures, slopes, is_accurate)
        lengths = np.ones(primal.shape)
        for _ in range(_MAX_HALVINGS):
            self.iterate = self._evaluate(
                beta + lengths * step.beta,
                products + lengths * step.products,
                biases + lengths * step.biases,
            )
            # The primal objective may rise within the tolerance while the dual converges.
            is_rejected = self.iterate.primal > primal * (1 + np.maximum(tolerances, 1e-14))
            if not (self._is_logistic and is_rejected.any()):
                break
            lengths[is_rejected] /= 2

    def _project_onto_bounds(self) -> Iterate:
        """Clip β, scale down its heavier class to restore Σβ = 0, and refit the biases."""
        beta, products, biases, _ = self.iterate
        magnitudes = self._targets * beta
        if self._is_logistic and ((magnitudes < 0) | (magnitudes > self._costs)).any():
            magnitudes, is_positive = np.clip(magnitudes, 0, self._costs), self._targets > 0
            sums = sum_products(magnitudes, is_positive), sum_products(magnitudes, ~is_positive)
            factors = divide_or_zero(np.minimum(*sums), np.where(is_positive, *sums))
            beta = self._targets * magnitudes * factors
            products = products + self._matrices.multiply(beta - self.iterate.beta)
        return self._fit_biases(beta, products, biases)
