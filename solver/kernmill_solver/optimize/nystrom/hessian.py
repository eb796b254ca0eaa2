"""The Hessian on a sample of the rows: a preconditioner, and the source of a dual point."""

import numpy as np

from kernmill_solver.optimize.cholesky import CholeskyFactor
from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.nystrom.basis import CenterBasis
from kernmill_solver.optimize.nystrom.objective import PrimalPoint
from kernmill_solver.optimize.nystrom.sampling import WeightedRows, draw_sample

_MIN_CURVATURE = 1e-12
_MIN_OTHER_FACTOR = 0.5
_MAX_DRIFT = 0.5
_CENTER_WEIGHT = 0.5  # relative to that of another row in the sample


def _draw_weighted_rows(
    weights: np.ndarray, is_center: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return about `size` positions, and new weights for them that have about the same sum.

    The centers are always included. No other row sees as much of a center's function, so without
    them the estimate is far too small in some directions, and the fit takes twice the passes.
    """
    if size >= len(weights):
        return np.arange(len(weights)), weights
    centers, others = is_center.nonzero()[0], (~is_center).nonzero()[0]
    positions, probabilities = draw_sample(weights[others], size - len(centers), rng)
    typical_weights = np.minimum(weights[centers], weights.mean()) * (len(weights) / size)
    center_weights = np.maximum(weights[centers], _CENTER_WEIGHT * typical_weights)
    # If classes are separable, the centers' weights alone can exceed the sum.
    factor = max((weights.sum() - center_weights.sum()) / weights[others].sum(), _MIN_OTHER_FACTOR)
    positions = others[positions]
    return np.r_[positions, centers], np.r_[
        weights[positions] / probabilities * factor, center_weights
    ]


class SampledHessian:
    """R + Σᵢ wᵢ·φᵢφᵢᵀ over rows that are drawn in proportion to their cost times curvature.

    Parameters
    ----------
    basis : CenterBasis
    data : WeightedRows
    scores : ndarray of shape (n_rows,)
        The scores at which the curvature is evaluated.
    size : int
        The expected number of rows in the sample.
    rng : numpy.random.Generator

    Attributes
    ----------
    positions : ndarray
        The sample, as positions in `data`. A caller that replaces `data` by a superset with the
        same expected objective updates them.
    factor : CholeskyFactor
    """

    def __init__(
        self,
        basis: CenterBasis,
        data: WeightedRows,
        scores: np.ndarray,
        size: int,
        rng: np.random.Generator,
    ) -> None:
        self._basis, self._loss = basis, data.loss
        curvatures = np.maximum(data.loss.compute_curvatures(scores), _MIN_CURVATURE)
        weights = data.costs * curvatures
        is_center = np.isin(data.rows, basis.centers, kind="table")
        self.positions, self._weights = _draw_weighted_rows(weights, is_center, size, rng)
        self._curvatures = curvatures[self.positions]
        self._features = basis.create_features(data.rows[self.positions])
        matrix = self._features.compute_gram(self._weights)
        matrix += basis.penalty[0]
        jitter = 1e-15 * float(matrix.diagonal()[1:].max(initial=1e-280))
        self.factor = CholeskyFactor.from_matrix(matrix, jitter, basis.check_cancelled)

    def is_stale(self, scores: np.ndarray) -> bool:
        """Return whether the curvature at `scores` differs enough to slow the convergence."""
        curvatures = self._loss.compute_curvatures(scores[self.positions])
        ratios = np.maximum(curvatures, _MIN_CURVATURE) / self._curvatures
        return bool(self._weights @ np.abs(ratios - 1) > _MAX_DRIFT * self._weights.sum())

    def compute_duality_gap(self, data: WeightedRows, point: PrimalPoint) -> float:
        """Return the absolute gap between `point` and a feasible dual point α.

        The gap is Σᵢ Cᵢ·(Fenchel-Young gap of αᵢ) + ½·vᵀR⁻¹v, with v = Rθ − Φᵀα. For `point.duals`,
        v is the gradient, and the gap overstates the error by a factor of the order of ΣCᵢ. So the
        sampled rows' duals take a Newton step, which absorbs most of v and needs no other rows.
        """
        loss, _, targets, costs = data.select_rows(self.positions, 1.0)
        scores, previous = point.scores[self.positions], point.duals[self.positions]
        step = self.factor.solve(point.gradient)
        duals = previous + self._weights * self._features.multiply(step)
        if loss is SmoothLoss.LOGISTIC:
            duals = targets * np.clip(targets * duals, 0, costs)
        # Shrinking the duals of one sign restores Σα = 0 and keeps them within their bounds.
        excess = float((duals - previous).sum() - point.gradient[0])
        has_same_sign = duals * excess > 0
        if has_same_sign.any() and abs(excess) <= abs(available := duals[has_same_sign].sum()):
            duals[has_same_sign] *= 1 - excess / available
        elif excess:
            return point.value  # α = 0 is feasible, and its objective is 0
        changes = duals - previous
        remainder = point.gradient - self._features.multiply_chained(
            np.zeros(len(step)), lambda span, _: changes[span]
        )
        remainder[0] = 0
        whitened = self._basis.penalty[1].solve_lower(remainder)
        residuals = duals / costs
        gaps = loss.compute_values(targets, scores) + residuals * scores
        gaps -= loss.compute_dual_values(targets, residuals)
        return float(np.clip(costs @ gaps + whitened @ whitened / 2, 0, point.value))
