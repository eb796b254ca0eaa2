"""The optimizer's entry point."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.progress import ProgressCallback
from kernmill_solver.common.threads import serial_blas
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.normalization import compute_ensemble_constants
from kernmill_solver.optimize.duplicate_rows import MergedProblem
from kernmill_solver.optimize.mkl.alternating import AlternatingMKLSolver, select_initial_weights
from kernmill_solver.optimize.mkl.smo_mkl import SMOMKLSolver
from kernmill_solver.optimize.mkl.weight_updates import NEWTON_MAX_P
from kernmill_solver.optimize.monitor import SolverMonitor
from kernmill_solver.optimize.nystrom.sampling import sample_problems
from kernmill_solver.optimize.nystrom.solver import NystromSolver
from kernmill_solver.optimize.problem import DualProblem, ProblemBatch
from kernmill_solver.optimize.smooth.inner_solver import SmoothInnerSolver
from kernmill_solver.optimize.solution import DualSolution, SolverSettings, Strategy
from kernmill_solver.optimize.strategy import (
    StrategyThresholds,
    select_decomposition_options,
    select_strategy,
    supports_strategy,
)
from kernmill_solver.optimize.svm.backend import Backend
from kernmill_solver.optimize.svm.batched import BatchedInnerSolver, solve_batched_smo
from kernmill_solver.optimize.svm.cpu.backend import CpuBackend
from kernmill_solver.optimize.svm.decomposition import MAX_WORKING_SET_SIZE
from kernmill_solver.optimize.svm.inner_solver import DecompositionInnerSolver
from kernmill_solver.optimize.svm.problem_state import DecompositionOptions, ProblemState
from kernmill_solver.optimize.svm.scale_estimates import should_use_float32

_SUBSAMPLE_FACTOR = 4
_SUBSAMPLE_TOLERANCE = 0.03
_FIRST_BATCH_TOLERANCE = 0.01
_FLOAT32_MIN_TOLERANCE = 1e-7
_DEFAULT_THRESHOLDS = StrategyThresholds()


def solve(
    kernels: KernelSet,
    problems: Sequence[DualProblem],
    settings: SolverSettings | None = None,
    start: DualSolution | None = None,
    monitor: ProgressCallback | None = None,
    *,
    strategy: Strategy | None = None,
    thresholds: StrategyThresholds = _DEFAULT_THRESHOLDS,
    backend_type: type[Backend] = CpuBackend,
) -> DualSolution:
    """Solve dual problems that share one vector of kernel weights.

    Parameters
    ----------
    kernels : KernelSet
    problems : sequence of DualProblem
        Problems of one task, such as the class pairs of a multiclass model.
    settings : SolverSettings, optional
    start : DualSolution, optional
        A warm start: a solution on the same rows, with other bounds, kernels or `p`. A fit with
        `settings.centers` ignores it.
    monitor : callable, optional
        Receives `Progress` reports, and cancels the solve by raising.
    strategy : Strategy, optional
        The method to use instead of the result of `select_strategy`. It may still fall back.
    thresholds : StrategyThresholds
    backend_type : type of Backend

    Returns
    -------
    DualSolution

    Raises
    ------
    InputError
        If kernel values overflow, or `settings.method` cannot solve the problems.
    ValueError
        If `strategy` cannot solve the problems.
    """
    settings = settings or SolverSettings()
    if settings.method == "smo" and settings.p == 1 and len(kernels) > 1:
        raise InputError('"solver": "smo" needs p > 1.', code="invalid_spec", field="solver")
    batch, solver_monitor = ProblemBatch.from_problems(problems), SolverMonitor(settings, monitor)
    if settings.method == "smo" and batch.stacked.loss is not None:
        raise InputError(
            f'"solver": "smo" does not support "loss": "{batch.stacked.loss}". '
            'Set "solver" to "auto".',
            code="invalid_spec",
            field="solver",
        )
    if settings.centers is not None and batch.stacked.loss is None:
        raise InputError(
            'A number of "centers" requires "loss": "logistic" or "squared". '
            'Set "loss", or set "centers" to "all".',
            code="invalid_spec",
            field="centers",
        )
    backend = backend_type(kernels, solver_monitor.check_cancelled)
    # Overflow makes the duality gap NaN, which is raised as an InputError.
    with np.errstate(over="ignore", invalid="ignore"), serial_blas:
        if strategy is None:
            strategy = select_strategy(backend, batch, settings, solver_monitor, thresholds)
        elif not supports_strategy(strategy, backend, batch, settings):
            raise ValueError(
                f"strategy={strategy} does not support these kernels, problems and settings"
            )
        if strategy is Strategy.NYSTROM:
            return _solve_nystrom(backend, batch, settings, solver_monitor)
        if strategy.is_newton_cg:
            return _solve_smooth(
                backend, batch, settings, start, solver_monitor, strategy, thresholds
            )
        if strategy.is_batched:
            if strategy is Strategy.BATCHED_SMO:
                shares_rows = len(batch) >= thresholds.batched_sharing_min_problems
                solution, is_finished = solve_batched_smo(
                    backend, batch, settings, start, solver_monitor, shares_rows
                )
            else:
                solution, is_finished = _solve_batched_mkl(
                    backend, batch, settings, start, solver_monitor
                )
            is_finite = math.isfinite(solution.duality_gap)
            if is_finished or (is_finite and solver_monitor.is_timed_out()):
                return solution
            start = solution if is_finite else None
            strategy = select_strategy(
                backend, batch, settings, solver_monitor, thresholds, allow_batched=False
            )
        options = select_decomposition_options(strategy, backend, batch, settings, thresholds)
        driver = _DecompositionDriver(backend, solver_monitor, strategy, options, thresholds)
        return driver.solve(batch, settings, start)


def _solve_nystrom(
    backend: Backend, problems: ProblemBatch, settings: SolverSettings, monitor: SolverMonitor
) -> DualSolution:
    """Fit with fixed weights. Any that are variables come from an exact fit on a sample."""
    weights = backend.kernels.table.is_active * 1.0
    if settings.can_learn_weights(int(np.count_nonzero(weights))):
        samples, fraction = sample_problems(problems)
        weights = solve(
            backend.kernels,
            samples,
            replace(settings, centers=None),
            monitor=lambda _: monitor.check_cancelled(),
            backend_type=type(backend),
        ).weights
        if settings.rho is not None:  # the weights grow as the cube root of the row count
            weights = weights / fraction ** (1 / 3)
    return NystromSolver(backend, problems, weights, settings, monitor).solve()


def _solve_smooth(
    backend: Backend,
    problems: ProblemBatch,
    settings: SolverSettings,
    start: DualSolution | None,
    monitor: SolverMonitor,
    strategy: Strategy,
    thresholds: StrategyThresholds,
) -> DualSolution:
    weights = select_initial_weights(backend, [], settings, start.weights if start else None)
    max_stored_bytes = thresholds.max_stored_gram_bytes if strategy is Strategy.NEWTON_CG else 0
    beta = start.beta.copy() if start else problems.stacked.create_initial_beta()
    inner = SmoothInnerSolver(backend, problems, beta, max_stored_bytes)
    solver = AlternatingMKLSolver(inner, backend.kernels.table, weights, settings, monitor)
    solver.solve()
    return solver.build_solution(problems, beta, strategy)


def _solve_batched_mkl(
    backend: Backend,
    problems: ProblemBatch,
    settings: SolverSettings,
    start: DualSolution | None,
    monitor: SolverMonitor,
) -> tuple[DualSolution, bool]:
    """Return the solution, and whether it has reached the target gap."""
    weights = select_initial_weights(backend, [], settings, start.weights if start else None)
    learns_weights = settings.can_learn_weights(int(np.count_nonzero(weights)))
    tolerance = _FIRST_BATCH_TOLERANCE if learns_weights else 0.8 * settings.tolerance
    inner = BatchedInnerSolver(backend, problems, start, weights, tolerance, monitor)
    solver = AlternatingMKLSolver(inner, backend.kernels.table, weights, settings, monitor)
    solver.solve()
    solution = solver.build_solution(problems, inner.beta, Strategy.BATCHED_MKL)
    return solution, solver.has_reached_target


@dataclass(frozen=True)
class _DecompositionDriver:
    """Sets up and runs the strategies that are not batched."""

    backend: Backend
    monitor: SolverMonitor
    strategy: Strategy
    options: DecompositionOptions
    thresholds: StrategyThresholds

    def solve(
        self, batch: ProblemBatch, settings: SolverSettings, start: DualSolution | None
    ) -> DualSolution:
        merges = [
            MergedProblem.from_fingerprints(problem, self.backend.kernels.fingerprints)
            if len(problem.rows) > MAX_WORKING_SET_SIZE
            else MergedProblem(problem, problem)
            for problem in batch
        ]
        problems = [merge.merged for merge in merges]
        if start is None:
            solver, states = self._start_from_subsample(problems, settings)
        else:
            betas = map(DualProblem.rescale_beta, batch, start.problems, start.coefficients)
            states = self._create_states(
                problems, list(map(MergedProblem.merge_beta, merges, betas))
            )
            solver = self._create_solver(states, start.weights, settings)
        solver.solve()
        beta = np.concatenate(
            [
                merge.split_beta(state.point.beta)
                for merge, state in zip(merges, states, strict=True)
            ]
        )
        strategy = self.strategy
        is_acceleration = strategy in (Strategy.AUGMENTED_LAGRANGIAN, Strategy.SURROGATE)
        if is_acceleration and not any(state.was_accelerated for state in states):
            strategy = Strategy.DECOMPOSITION
        return solver.build_solution(batch, beta, strategy)

    def _create_states(
        self, problems: list[DualProblem], betas: list[np.ndarray]
    ) -> list[ProblemState]:
        operator = self.backend.create_operator(np.float64, zero_sum=not problems[0].total)
        return [
            ProblemState(
                problem, beta, operator.select_rows(problem.rows), self.backend, self.options
            )
            for problem, beta in zip(problems, betas, strict=True)
        ]

    def _create_solver(
        self, states: list[ProblemState], start_weights: np.ndarray | None, settings: SolverSettings
    ) -> AlternatingMKLSolver:
        kernels = self.backend.kernels
        learns_weights = self.strategy in (Strategy.ALTERNATING_MKL, Strategy.SMO_MKL)
        weights = select_initial_weights(self.backend, states, settings, start_weights)
        form_offsets = None
        if states[0].problem.total:
            form_offsets = sum(
                (
                    compute_ensemble_constants(kernels, state.problem.rows) * state.problem.total**2
                    for state in states
                ),
                np.zeros(len(kernels)),
            )
        needs_float64 = settings.tolerance <= _FLOAT32_MIN_TOLERANCE or (
            learns_weights and settings.p < NEWTON_MAX_P
        )
        use_float32 = not needs_float64 and should_use_float32(self.backend, states, weights)
        dtype = np.float32 if use_float32 else np.float64
        inner = DecompositionInnerSolver(self.backend, states, dtype, learns_weights, self.options)
        arguments = (kernels.table, weights, settings, self.monitor, form_offsets)
        if self.strategy is Strategy.SMO_MKL:
            return SMOMKLSolver(
                inner, *arguments, cache_bytes=self.thresholds.kernel_row_cache_bytes
            )
        return AlternatingMKLSolver(inner, *arguments)

    def _start_from_subsample(
        self, problems: list[DualProblem], settings: SolverSettings
    ) -> tuple[AlternatingMKLSolver, list[ProblemState]]:
        """Warm-start large problems from the solution on a subsample of their rows, recursively.

        The subsample provides kernel weights, and predicts which rows are far from the margin.
        """
        states = self._create_states(
            problems, [problem.create_initial_beta() for problem in problems]
        )
        sizes = [len(problem.rows) for problem in problems]
        is_mostly_small = 2 * sum(size for size in sizes if size > MAX_WORKING_SET_SIZE) < sum(
            sizes
        )
        uses_published_smo = settings.method == "smo" or self.strategy is Strategy.SMO_MKL
        if is_mostly_small or problems[0].total or uses_published_smo:
            return self._create_solver(states, None, settings), states
        if self.options.use_surrogate and len(self.backend.kernels) == 1:
            solver = self._create_solver(states, None, settings)
            if (
                states[int(np.argmax(sizes))].surrogate is not None
            ):  # a better start than a subsample
                return solver, states
        rng, samples = np.random.default_rng(0), []
        for size in sizes:
            sample_size = size // _SUBSAMPLE_FACTOR if size > MAX_WORKING_SET_SIZE else size
            samples.append(np.sort(rng.permutation(size)[:sample_size]))
        tolerance = max(settings.tolerance, _SUBSAMPLE_TOLERANCE)
        sample_solver, sample_states = self._start_from_subsample(
            list(map(DualProblem.select_rows, problems, samples)),
            replace(settings, tolerance=tolerance, verify_in_float64=False),
        )
        sample_solver.solve(report_progress=False)
        for state, sample_state, positions in zip(states, sample_states, samples, strict=True):
            state.start_from_subsample(sample_state, positions)
        # With `rho`, the weights grow approximately as the cube root of the row count.
        weights = sample_solver.weights * _SUBSAMPLE_FACTOR ** (1 / 3)
        del sample_solver, sample_states  # free their cached products first
        return self._create_solver(states, weights, settings), states
