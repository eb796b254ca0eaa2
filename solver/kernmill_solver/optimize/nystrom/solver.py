"""The Nyström fit: stages with more centers and rows, each of which warm-starts the next."""

import contextlib
import contextvars
import math
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import numpy as np

from kernmill_solver.common.threads import count_free_threads, map_in_parallel
from kernmill_solver.kernels.operator import KernelOperator
from kernmill_solver.optimize.duplicate_rows import MergedProblem
from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.monitor import SolverMonitor
from kernmill_solver.optimize.nystrom.basis import to_coefficients
from kernmill_solver.optimize.nystrom.problem_fit import DeadlineExceededError, ProblemFit
from kernmill_solver.optimize.nystrom.sampling import CenterSelector, WeightedRows
from kernmill_solver.optimize.nystrom.schedule import (
    CACHE_BYTES,
    Stage,
    estimate_fit_cycles,
    plan_stages,
)
from kernmill_solver.optimize.problem import ProblemBatch, create_overflow_error
from kernmill_solver.optimize.solution import DualSolution, SolverSettings, Strategy
from kernmill_solver.optimize.svm.backend import Backend

Result = TypeVar("Result")

_FLOAT32_MIN_TOLERANCE = 1e-7
_CANCELLATION_POLL_SECONDS = 0.1


def _run_cancellably(function: Callable[[], Result], monitor: SolverMonitor) -> Result:
    """Wait for `function` on another thread, which finishes unobserved after a cancellation."""
    executor = futures.ThreadPoolExecutor(1)
    future = executor.submit(contextvars.copy_context().run, function)  # with NumPy's error state
    executor.shutdown(wait=False)
    while not futures.wait([future], _CANCELLATION_POLL_SECONDS).done:
        monitor.check_cancelled()
    return future.result()


class NystromSolver:
    """Minimizes smooth losses over the models whose coefficients are 0 except at the centers.

    Parameters
    ----------
    backend : Backend
    problems : ProblemBatch
    weights : ndarray of shape (n_kernels,)
        The kernel weights, which stay fixed.
    settings : SolverSettings
    monitor : SolverMonitor
    """

    def __init__(
        self,
        backend: Backend,
        problems: ProblemBatch,
        weights: np.ndarray,
        settings: SolverSettings,
        monitor: SolverMonitor,
    ) -> None:
        assert settings.centers is not None
        self._backend, self._problems, self._weights = backend, problems, weights
        self._tolerance, self._monitor = settings.tolerance, monitor
        self._biases = np.zeros(len(problems))
        self._fits: dict[int, ProblemFit] = {}  # by problem index
        # Packing, hashing and sorting millions of rows takes seconds, in a few library calls.
        self._operator = _run_cancellably(self._select_operator, monitor)
        _run_cancellably(self._create_fits, monitor)
        self._selector = CenterSelector(problems, backend.kernels.fingerprints, settings.centers)
        row_count, sizes = problems.count_distinct_rows(), problems.sizes
        merged_count = sum(len(fit.data.rows) for fit in self._fits.values())
        distinct_count = math.ceil(row_count * merged_count / sizes.sum())
        self._stages = plan_stages(max(distinct_count, 1), min(settings.centers, row_count))
        self._completed_cycles = 0.0
        self._expected_cycles = sum(
            estimate_fit_cycles(
                self._stages, len(fit.data.rows), sizes[index] / row_count, self._operator.cost
            )
            for index, fit in self._fits.items()
        )

    def _create_operator(self, dtype: type) -> KernelOperator:
        return self._backend.create_operator(dtype).with_weights(self._weights)

    def _select_operator(self) -> KernelOperator:
        if self._tolerance > _FLOAT32_MIN_TOLERANCE:
            operator = self._create_operator(np.float32)
            if operator.fits_float32:
                return operator
        return self._create_operator(np.float64)

    def _create_fits(self) -> None:
        for index, problem in enumerate(self._problems):
            weighted = problem.select_rows(problem.costs.nonzero()[0])
            labels = weighted.targets
            if not len(labels) or (problem.loss is SmoothLoss.LOGISTIC and not np.ptp(labels)):
                # There is no optimum, so the bias is the same as in the exact fit.
                self._biases[index] = labels[:1].sum() * math.log1p(len(problem.rows))
                continue
            merge = MergedProblem.from_fingerprints(weighted, self._backend.kernels.fingerprints)
            data = WeightedRows.from_problem(merge.merged)
            self._fits[index] = ProblemFit(data, self._operator, self._monitor, self._record_cycles)

    def _record_cycles(self, cycles: float) -> None:
        self._completed_cycles += cycles
        ratio = self._completed_cycles / self._expected_cycles
        # The fraction approaches 1 smoothly if the fit takes more passes than expected.
        self._monitor.report_fraction(ratio if ratio < 0.8 else 1 - 0.04 / (ratio - 0.6))

    def _map_fits(self, function: Callable[[ProblemFit], Result]) -> list[Result]:
        """Run many problems on one thread each, and a few in turn on all threads."""
        if len(self._fits) >= 2 * count_free_threads():
            return map_in_parallel(function, self._fits.values())
        return [function(fit) for fit in self._fits.values()]

    def _run_stage(self, stage: Stage, adds_centers: bool) -> None:
        last_stage = self._stages[-1]
        is_unbiased = stage.center_count == last_stage.center_count
        for fit in self._fits.values():
            fit.uses_deadline = stage is not self._stages[0]
            fit.draw_rows(stage.row_fraction, is_unbiased)
        if adds_centers:
            candidates = zip(*self._map_fits(ProblemFit.score_candidates), strict=True)
            rows, importances = map(np.concatenate, candidates)
            self._selector.add_centers(rows, importances, stage.center_count)
            for index, fit in self._fits.items():
                centers = self._selector.select_centers_of(self._problems[index].rows)
                fit.set_basis(self._operator, centers)
        tolerance = self._tolerance if stage is last_stage else None
        cache_bytes = CACHE_BYTES // min(len(self._fits), count_free_threads())
        self._map_fits(lambda fit: fit.minimize(tolerance, cache_bytes, is_unbiased))

    def _refine_in_float64(self, fit: ProblemFit) -> None:
        """Continue in float64 if the jitter or the rounding errors of float32 are significant."""
        if self._operator.dtype is np.float64 or fit.is_accurate(self._tolerance):
            return
        fit.uses_deadline = True
        fit.set_basis(self._create_operator(np.float64), fit.basis.centers)
        fit.minimize(self._tolerance, CACHE_BYTES // count_free_threads(), is_unbiased=True)

    def solve(self) -> DualSolution:
        """Run the stages until the deadline. The first, which is small, always completes."""
        try:
            with contextlib.suppress(DeadlineExceededError):
                previous_count = 0
                for stage in self._stages if self._fits else ():
                    self._run_stage(stage, adds_centers=stage.center_count > previous_count)
                    previous_count = stage.center_count
                if not self._monitor.is_timed_out():
                    self._map_fits(self._refine_in_float64)
        except FloatingPointError:
            raise create_overflow_error() from None
        return self._build_solution()

    def _build_solution(self) -> DualSolution:
        beta = np.zeros(len(self._problems.stacked.rows))
        positions = np.empty(self._backend.kernels.matrix.shape[0], np.intp)
        for index, fit in self._fits.items():
            rows = self._problems[index].rows
            positions[rows] = self._problems.offsets[index] + np.arange(len(rows))
            self._biases[index] = fit.parameters[0]
            beta[positions[fit.basis.centers]] = to_coefficients(fit.parameters)
        primal = sum(fit.primal for fit in self._fits.values())
        gap = sum(fit.gap for fit in self._fits.values())
        # Without a pass over all rows, the only known dual point is 0, whose relative gap is 1.
        objective, relative_gap = (
            (primal - gap, gap / (primal or 1.0)) if gap < math.inf else (0, 1)
        )
        self._monitor.report_progress(objective, relative_gap)
        self._monitor.check_cancelled()
        return DualSolution(
            self._problems,
            beta,
            self._biases,
            self._weights,
            float(objective),
            float(relative_gap),
            relative_gap <= self._tolerance,
            Strategy.NYSTROM,
        )
