"""Solvers for many small problems, which run no Python per problem.

At a few hundred rows, the Python in a decomposition costs more than the arithmetic, and 100 classes
make 4,950 such problems. `Backend.solve_batch` solves all of them in one call, in float64.
"""

import numpy as np

from kernmill_solver.kernels.gram_matrix import (
    cache_gram_matrices,
    should_cache_gram,
    wrap_gram_matrices,
)
from kernmill_solver.optimize.monitor import SolverMonitor, StopCallback
from kernmill_solver.optimize.problem import ProblemBatch
from kernmill_solver.optimize.solution import (
    DualSolution,
    SolverSettings,
    Strategy,
    compute_relative_gap,
)
from kernmill_solver.optimize.svm.backend import Backend, BatchResult
from kernmill_solver.optimize.svm.inner_solver import InnerSolver

_MAX_PASSES = 3
# The cost per kernel value above which a cached Gram matrix is faster, for few and many problems.
_MIN_CACHED_COST, _MIN_SHARED_CACHED_COST = 100.0, 6.0


def _create_initial_beta(problems: ProblemBatch, start: DualSolution | None) -> np.ndarray:
    if start is None:
        return problems.stacked.create_initial_beta()
    return problems.stacked.rescale_beta(start.batch.stacked, start.beta)


def solve_batched_smo(
    backend: Backend,
    problems: ProblemBatch,
    settings: SolverSettings,
    start: DualSolution | None,
    monitor: SolverMonitor,
    shares_rows: bool,
) -> tuple[DualSolution, bool]:
    """Solve problems with one kernel. Return the solution, and whether it reached the target gap.

    `shares_rows` states that there are enough problems to reuse a cached Gram matrix many times.
    """
    min_cost = _MIN_CACHED_COST
    if shares_rows:  # the larger a problem, the smaller the fraction of its kernel rows it needs
        min_cost = max(_MIN_SHARED_CACHED_COST, problems.offsets[-1] / len(problems) / 10)
    indexed_problems, uncached_cells = problems, (problems.sizes**2).sum()
    row_count = problems.count_distinct_rows()
    if should_cache_gram(backend.kernels, row_count, min_cost=min_cost, max_cells=uncached_cells):
        rows, indexed_problems = problems.reindex_rows()
        backend = backend.with_kernels(
            cache_gram_matrices(backend.kernels, rows, monitor.check_cancelled)
        )
    operator = backend.create_operator(np.float64)
    beta, target_gap = _create_initial_beta(problems, start), settings.tolerance
    for _ in range(_MAX_PASSES):
        result = backend.solve_batch(operator, indexed_problems, beta, 0.8 * target_gap, monitor)
        objective = result.linear - result.quadratic / 2
        gap = compute_relative_gap(objective, result.gap)
        target_gap = settings.compute_target_gap(objective, result.quadratic)
        if not gap > target_gap or result.is_stalled or monitor.is_timed_out():
            break
    monitor.report_progress(objective, gap)
    converged = gap <= settings.tolerance
    solution = DualSolution(
        problems, beta, result.biases, np.ones(1), objective, gap, converged, Strategy.BATCHED_SMO
    )
    return solution, gap <= target_gap


class BatchedInnerSolver(InnerSolver):
    """Solves all problems on the weighted sum of cached Gram matrices.

    Evaluating the problems costs almost as much as solving them, so the constructor already solves
    them at `weights`, to the relative gap `tolerance`.

    Attributes
    ----------
    beta : ndarray
        The stacked coefficients.
    """

    def __init__(
        self,
        backend: Backend,
        problems: ProblemBatch,
        start: DualSolution | None,
        weights: np.ndarray,
        tolerance: float,
        monitor: SolverMonitor,
    ) -> None:
        self._backend, self._monitor, self.problem_count = backend, monitor, len(problems)
        rows, self._problems = problems.reindex_rows()
        self._active = backend.kernels.table.is_active.nonzero()[0]
        cached = cache_gram_matrices(
            backend.kernels.select_kernels(self._active), rows, monitor.check_cancelled
        )
        # (n_rows, n_active_kernels, n_rows), without any padding columns
        self._gram_matrices = cached.matrix.reshape(len(rows), len(self._active), -1)[
            ..., : len(rows)
        ]
        self.beta, self._weights = _create_initial_beta(problems, start), weights
        self._result: BatchResult | None = self._solve_batch(tolerance)

    def _solve_batch(self, tolerance: float) -> BatchResult:
        kernels = wrap_gram_matrices(self._weights[self._active] @ self._gram_matrices, np.ones(1))
        backend = self._backend.with_kernels(kernels)
        operator = backend.create_operator(np.float64)
        return backend.solve_batch(operator, self._problems, self.beta, tolerance, self._monitor)

    def _get_result(self) -> BatchResult:
        if self._result is None:
            self._result = self._solve_batch(np.inf)
        return self._result

    @property
    def is_stalled(self) -> bool:
        return self._get_result().is_stalled

    @property
    def has_cheap_steps(self) -> bool:
        return True

    @property
    def biases(self) -> np.ndarray:
        return self._get_result().biases

    def set_weights(self, weights: np.ndarray) -> None:
        if not np.array_equal(weights, self._weights):
            self._weights, self._result = weights, None

    def solve(self, tolerance: float, quadratic_offset: float, should_stop: StopCallback) -> None:
        self._result = self._solve_batch(tolerance)

    def compute_totals(self) -> tuple[float, float, float]:
        result = self._get_result()
        return result.linear, result.quadratic, result.gap

    def compute_quadratic_forms(self) -> np.ndarray:
        rows = np.arange(len(self._gram_matrices))
        coefficients = self._problems.to_coefficient_matrix(self.beta, rows)
        outer_products = (coefficients.T @ coefficients).toarray()
        forms = np.zeros(len(self._weights))
        forms[self._active] = (self._gram_matrices @ outer_products[..., None]).sum(axis=(0, 2))
        return forms

    def scale_coefficients(self, factor: float) -> None:
        self.beta *= factor
        self._result = None

    def copy_coefficients(self) -> list[np.ndarray]:
        return [self.beta.copy()]

    def restore_coefficients(self, coefficients: list[np.ndarray]) -> None:
        self.beta[:], self._result = coefficients[0], None
