"""The Newton system of a smooth loss, solved by preconditioned conjugate gradients.

With the curvatures W = S² and g = C·residuals − β, the step satisfies Δβ = g − W·(KΔβ + Δb) and
ΣΔβ = 0. For Δβ = Su that is (I + SKS)·u = g/S − S·Δb. It minimizes a quadratic model of the primal
objective, whose duality gap is half the squared norm of the system's residual.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kernmill_solver.optimize.smooth.groups import divide_or_zero, sum_products
from kernmill_solver.optimize.smooth.matrices import GramMatrices
from kernmill_solver.optimize.smooth.preconditioner import LowRankFactor, Preconditioner

_MIN_ITERATIONS, _MAX_ITERATIONS = 10, 1000
_FACTOR_COST = 0.25  # CPU cycles per row and squared rank
_CALL_COST = 2e5  # CPU cycles of Python per iteration
# The cost of the first factor, in products. It is lower if every Newton step must reweight it.
_FACTOR_BUDGET, _REWEIGHTED_FACTOR_BUDGET = 10.0, 0.7


class NewtonStep(NamedTuple):
    """Changes of the coefficients, of their products with K, and of the biases."""

    beta: np.ndarray
    products: np.ndarray
    biases: np.ndarray


class ConjugateGradientSolver:
    """Solves successive Newton systems, and doubles the preconditioner's rank if they are slow.

    Parameters
    ----------
    matrices : GramMatrices
    is_reweighted : bool
        Whether the curvatures change from one system to the next.
    """

    def __init__(self, matrices: GramMatrices, is_reweighted: bool) -> None:
        self._matrices = matrices
        self._factor_budget = _REWEIGHTED_FACTOR_BUDGET if is_reweighted else _FACTOR_BUDGET
        self._factor: LowRankFactor | None = None
        self._is_slow = False
        problem_count, row_count = matrices.shape
        self._row_cost = row_count * matrices.entry_cost + _CALL_COST / problem_count / row_count

    def _update_factor(
        self, curvatures: np.ndarray, should_stop: Callable[[], bool]
    ) -> LowRankFactor:
        if self._factor is None:
            self._factor = LowRankFactor(self._matrices)
            rank = math.sqrt(self._factor_budget * self._row_cost / _FACTOR_COST)
            self._factor.grow(math.ceil(rank), curvatures, should_stop)
        elif self._is_slow:
            self._factor.grow(max(1, self._factor.rank), curvatures, should_stop)
        return self._factor

    def _get_iteration_limit(self, factor: LowRankFactor) -> int:
        """Return the number of iterations that cost as much as doubling the rank."""
        if not factor.can_grow:
            return _MAX_ITERATIONS
        return max(_MIN_ITERATIONS, int(_FACTOR_COST * (2 * factor.rank) ** 2 / self._row_cost))

    def solve(
        self,
        curvatures: np.ndarray,
        slopes: np.ndarray,
        is_accurate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> NewtonStep:
        """Compute an inexact step.

        Parameters
        ----------
        curvatures, slopes : ndarray of shape (n_problems, n_rows)
            W and g. Where a curvature is 0, the step is 0.
        is_accurate : callable
            Receives the decrease of the quadratic model and its duality gap, and returns which
            problems should stop. All three have shape (n_problems, 1). It may cancel by raising.
        """
        roots = np.sqrt(curvatures)
        unit_roots = divide_or_zero(roots, np.sqrt(sum_products(roots, roots)))

        def project(vectors: np.ndarray) -> np.ndarray:
            return vectors - unit_roots * sum_products(unit_roots, vectors)

        right_side = project(divide_or_zero(slopes, roots))
        initial_gap = sum_products(right_side, right_side) / 2
        no_decrease = np.zeros(initial_gap.shape)

        def should_stop() -> bool:
            return bool(is_accurate(no_decrease, initial_gap).all())

        factor = self._update_factor(curvatures, should_stop)
        preconditioner = Preconditioner(factor, roots, should_stop)
        # The iterate, its product with KS, and its residual. `best` is the combination of iterates
        # with the smallest residual (minimal residual smoothing), so its gap never increases.
        current = np.stack([np.zeros(slopes.shape), np.zeros(slopes.shape), right_side])
        best, direction = current.copy(), np.zeros(slopes.shape)
        previous_norm, is_done = no_decrease, is_accurate(no_decrease, initial_gap)
        for _ in range(self._get_iteration_limit(factor)):
            if is_done.all():
                break
            preconditioned = preconditioner.apply(current[2])
            norm = sum_products(current[2], preconditioned)
            direction = project(preconditioned + divide_or_zero(norm, previous_norm) * direction)
            product = self._matrices.multiply(roots * direction)
            image = project(direction + roots * product)
            length = divide_or_zero(norm, sum_products(direction, image))
            is_done |= ~(length > 0)  # rounding errors dominate, or the kernel is indefinite
            length[is_done] = norm[is_done] = 0
            current += length * np.stack([direction, product, -image])
            change = current - best
            slope, curvature = sum_products(best[2], change[2]), sum_products(change[2], change[2])
            best -= np.where(is_done, 0, divide_or_zero(slope, curvature)) * change
            gap, previous_norm = sum_products(best[2], best[2]) / 2, norm
            dual_gain = sum_products(best[0], right_side + best[2]) / 2
            is_done |= is_accurate(initial_gap - dual_gain - gap, gap)
        beta, products = roots * best[0], best[1]
        self._is_slow = not is_done.all()
        bias_slopes = (slopes - curvatures * products).sum(axis=1, keepdims=True)
        return NewtonStep(beta, products, divide_or_zero(bias_slopes, sum_products(roots, roots)))
