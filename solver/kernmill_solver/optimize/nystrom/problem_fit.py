"""The model of one problem, and its improvement in each stage."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from kernmill_solver.kernels.operator import KernelOperator
from kernmill_solver.optimize.monitor import SolverMonitor, StallDetector
from kernmill_solver.optimize.nystrom.basis import CenterBasis
from kernmill_solver.optimize.nystrom.hessian import SampledHessian
from kernmill_solver.optimize.nystrom.lbfgs import PreconditionedLBFGS
from kernmill_solver.optimize.nystrom.objective import (
    PrimalPoint,
    RestrictedObjective,
)
from kernmill_solver.optimize.nystrom.sampling import WeightedRows
from kernmill_solver.optimize.nystrom.schedule import CostModel

_MIN_SAMPLE_ROWS = 1000
_ROUNDING_FRACTION = 0.1  # of the tolerance
_MAX_STALLED_ITERATIONS = 30
_MAX_ITERATIONS_PER_HESSIAN, _HESSIAN_GROWTH = 25, 4
_WARM_START_ACCURACY = 0.2  # relative to the statistical error of a stage, centers / rows


class DeadlineExceededError(Exception):
    """Interrupts a pass over the rows or a factorization."""


class ProblemFit:
    """Holds a usable model at all times.

    Parameters
    ----------
    data : WeightedRows
    operator : KernelOperator
    monitor : SolverMonitor
    record_cycles : callable
        Receives the estimated cost of each completed unit of work.

    Attributes
    ----------
    basis : CenterBasis
    parameters : ndarray of shape (n_centers,)
    primal, gap : float
        The objective on all rows and its absolute duality gap. Both are infinite until a pass over
        all rows is complete.
    uses_deadline : bool
        Whether the deadline raises `DeadlineExceededError`.
    """

    def __init__(
        self,
        data: WeightedRows,
        operator: KernelOperator,
        monitor: SolverMonitor,
        record_cycles: Callable[[float], None],
    ) -> None:
        self.data, self._monitor, self._record_cycles = data, monitor, record_cycles
        self.basis = CenterBasis(operator, np.empty(0, np.intp), self._check_interrupted)
        self.parameters = np.zeros(1)
        self.primal = self.gap = math.inf
        self.uses_deadline = False
        self._rng = np.random.default_rng(0)
        self._sample, self._positions = data, np.empty(0, np.intp)
        self._hessian: SampledHessian | None = None

    def _check_interrupted(self) -> None:
        if self._monitor.is_timed_out() and self.uses_deadline:
            raise DeadlineExceededError

    def draw_rows(self, fraction: float, is_unbiased: bool) -> None:
        """Select the rows of the next stage.

        With `is_unbiased`, their expected objective is that of all rows. Otherwise they keep their
        costs on average, which regularizes a small sample more, as its own fit needs.
        """
        row_count = len(self.data.rows)
        size = max(fraction * row_count, _MIN_SAMPLE_ROWS)
        if self._hessian is not None:  # the next stage has all rows, and reuses it
            self._hessian.positions = self._positions[self._hessian.positions]
        if size >= row_count:
            self._positions, self._sample = np.arange(row_count), self.data
            return
        # With the same seed, each sample contains the previous one, and thus the centers.
        self._positions, factors = self.data.draw_balanced_sample(size, np.random.default_rng(1))
        if is_unbiased:
            factors *= row_count / size
        self._sample = self.data.select_rows(self._positions, factors)

    def score_candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the stage's rows, and their importances as new centers."""
        loss, rows, targets, costs = self._sample
        if len(self.basis.centers):
            scores = self.basis.create_features(rows).multiply(self.parameters)
        else:
            self.parameters = loss.fit_bias(targets, np.zeros(len(rows)), costs)
            scores = self.parameters
        importances = costs * loss.compute_values(targets, scores)
        return rows, importances / (importances.sum() or 1.0)

    def set_basis(self, operator: KernelOperator, centers: np.ndarray) -> None:
        """Extend the current centers to `centers`, which leaves the model unchanged."""
        self.basis, self._hessian = CenterBasis(operator, centers, self._check_interrupted), None
        self.parameters = np.pad(self.parameters, (0, len(centers) - len(self.parameters)))

    def minimize(self, tolerance: float | None, cache_bytes: int, is_unbiased: bool) -> None:
        """Improve the model on the stage's rows, until the relative gap is at most `tolerance`.

        With a `tolerance` of None, stop at the accuracy that a warm start needs.
        """
        center_count, row_count = len(self.basis.centers), len(self._sample.rows)
        costs = CostModel(row_count, center_count, self.basis.operator.cost)
        row_cycles = costs.estimate_pass_cycles(is_first=True) / row_count
        objective = RestrictedObjective(
            self.basis,
            self._sample,
            cache_bytes,
            lambda count: self._record_cycles(count * row_cycles),
        )
        start = point = objective.evaluate(self.parameters)
        row_cycles = costs.estimate_pass_cycles() / row_count
        if is_unbiased:  # the Hessian will also serve the passes over all rows
            costs = costs._replace(row_count=len(self.data.rows))
        if not math.isfinite(point.value):
            raise FloatingPointError("the objective is not finite")
        # A gap costs two passes over the sampled rows, so it is only computed if it may be small
        # enough, judging by its last ratio to the predicted decrease and by the sampling ratio.
        gap_ratio = 0.0
        with contextlib.suppress(DeadlineExceededError):
            for point, decrease in self._iter_points(objective, start, costs):
                self.parameters = point.parameters
                if tolerance is None:
                    if decrease <= _WARM_START_ACCURACY * center_count / row_count * point.value:
                        break
                    continue
                self.uses_deadline, max_gap = True, tolerance * point.value
                if self._estimate_float32_error() > max(_ROUNDING_FRACTION * max_gap, decrease):
                    break
                assert self._hessian is not None
                min_ratio = row_count / len(self._hessian.positions)
                if max(gap_ratio / 3, min_ratio / 2) * decrease <= max_gap:
                    if self._update_gap(point) <= max_gap:
                        return
                    gap_ratio = self.gap / decrease
        if tolerance is not None and self._hessian is not None:
            self.uses_deadline = False
            self._update_gap(point)

    def _iter_points(
        self, objective: RestrictedObjective, point: PrimalPoint, costs: CostModel
    ) -> Iterator[tuple[PrimalPoint, float]]:
        """Yield each iterate and the decrease that the next step predicts, until progress stops."""
        stall_detector, hessian_size = StallDetector(_MAX_STALLED_ITERATIONS), costs.hessian_size
        hessian = self._hessian
        while True:
            if hessian is None:
                hessian = self._hessian = SampledHessian(
                    self.basis, self._sample, point.scores, hessian_size, self._rng
                )
                self._record_cycles(costs.estimate_hessian_cycles())
            optimizer = PreconditionedLBFGS(objective, hessian.factor)
            step = optimizer.compute_direction(point.gradient)
            is_complete = hessian_size >= len(point.scores)
            for _ in itertools.count() if is_complete else range(_MAX_ITERATIONS_PER_HESSIAN):
                if (next_point := optimizer.search_line(point, step)) is None:
                    return
                point, step = next_point, optimizer.compute_direction(next_point.gradient)
                decrease = max(-float(step @ point.gradient) / 2, 1e-300)
                yield point, decrease
                if stall_detector.is_stalled(decrease, -point.value):
                    return
                if hessian.is_stale(point.scores):
                    break
            else:  # the sample lacks some rows of high leverage
                hessian_size *= _HESSIAN_GROWTH
            hessian = None

    def _update_gap(self, point: PrimalPoint) -> float:
        assert self._hessian is not None
        self.primal, self.gap = point.value, self._hessian.compute_duality_gap(self.data, point)
        return self.gap

    def _estimate_float32_error(self) -> float:
        """Return the jitter's part of the objective, which is as large as its rounding error."""
        if self.basis.operator.dtype is np.float64:
            return 0.0
        return self.basis.penalty[1].jitter * float((self.parameters[1:] ** 2).sum()) / 2

    def is_accurate(self, tolerance: float) -> bool:
        """Return whether the gap, and the distortion by float32, are both within `tolerance`."""
        error = self._estimate_float32_error() / _ROUNDING_FRACTION
        return max(error, self.gap) <= tolerance * self.primal
