"""The steps that follow a search: calibration, and the fit on all rows of a training set."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.subtasks import (
    SubtaskDefinition,
    map_subtasks,
    run_subtask,
    run_unclaimed_subtasks,
)
from kernmill_solver.model.catalog import KernelCatalog
from kernmill_solver.model.decision import DecisionRule
from kernmill_solver.model.intervals import ConformalIntervals
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.model.predictor import Predictor
from kernmill_solver.model_selection.calibration import fit_class_decision
from kernmill_solver.model_selection.dual_problems import (
    DualProblems,
    compute_held_out_scores,
    solve_batch,
)
from kernmill_solver.model_selection.hyperparameters import Hyperparameters, SearchResult
from kernmill_solver.model_selection.splits import (
    Split,
    limit_splits,
    limit_splits_by_class,
    make_job_splits,
    sample_stratified_rows,
)
from kernmill_solver.model_selection.thresholds import count_required_minority_rows
from kernmill_solver.optimize.problem import ProblemBatch
from kernmill_solver.optimize.solve import DualSolution
from kernmill_solver.spec import SMOOTH_LOSSES, BoundedThreshold
from kernmill_solver.training_data.training_set import TrainingSet

# The search's fraction of the progress range of a search and the fit that follows it.
SEARCH_PROGRESS = 0.7
CALIBRATION_ROWS = 3_000
# A smooth loss gives nearly calibrated scores, which need less correction than margins do.
_SMOOTH_CALIBRATION_ROWS = 500
# The coverage of a 90% interval then has a standard error of about one point.
_REGRESSION_CALIBRATION_ROWS = 700
# A fold's regression on more centers takes as long as the final fit. With this many, it took
# under a tenth of the job, and 90% intervals covered 89 to 92% on 12,000 to 36,000 rows.
_MAX_REGRESSION_CALIBRATION_CENTERS = 1_000
# Forward splits are not stratified, so the latest ones may lack a class.
_FORWARD_CALIBRATION_ROWS_PER_CLASS = 10
# With this many rows per center, training rows are scored almost as held-out rows are.
_IN_SAMPLE_ROWS_PER_CENTER = 6
_IN_SAMPLE_CALIBRATION_ROWS = 20_000
# The fraction of the remaining time that calibration may use.
CALIBRATION_TIME_FRACTION = 0.5
# After the deadline, only the first stage of a fit on this many centers runs. It has a quarter of
# them, and takes milliseconds for each dual problem.
_FALLBACK_CENTERS = 1_024
_MAX_FALLBACK_PROBLEMS = 350


@dataclass(frozen=True)
class FitResult:
    """A fitted predictor, its kernel weights, the solver's output, and the search behind it."""

    predictor: Predictor
    catalog: KernelCatalog
    solution: DualSolution
    search_result: SearchResult
    warnings: list[str] = field(default_factory=list)


class CalibrationScores(NamedTuple):
    """The decision values of the `rows` of a training set.

    `residual_factor` converts their residuals to those of new rows. It is None if that is unknown.
    """

    scores: np.ndarray
    rows: np.ndarray
    residual_factor: float | None = 1.0


class ModelFitter:
    """Fits one set of hyperparameters. Its calibration folds and its fit share one kernel set.

    Parameters
    ----------
    training_set : TrainingSet
    hyperparameters : Hyperparameters
    """

    def __init__(self, training_set: TrainingSet, hyperparameters: Hyperparameters) -> None:
        self._training_set = training_set
        self._hyperparameters = hyperparameters
        self.kernels = training_set.kernel_builder.build_kernel_set(
            hyperparameters.kernels, hyperparameters.normalize
        )

    def score_inner_folds(
        self, context: ExecutionContext, n_rows: int = CALIBRATION_ROWS
    ) -> CalibrationScores:
        """Fit on inner folds until they hold out enough rows to calibrate on, usually `n_rows`.

        The search's scores are not reused, so that the resolved spec gives the same calibration.
        """
        training_set, hyperparameters = self._training_set, self._hyperparameters
        spec, targets = training_set.spec, training_set.targets
        if targets.task == "regression" and hyperparameters.centers:
            centers = min(hyperparameters.centers, _MAX_REGRESSION_CALIBRATION_CENTERS)
            hyperparameters = replace(hyperparameters, centers=centers)
        splits = self._select_calibration_splits(n_rows)
        residual_factor = 1.0 if splits else None
        if not splits:
            all_rows = np.arange(len(targets))
            splits = [(all_rows, all_rows)]
        uncalibrated = training_set.build_decision_rule()

        def score_fold(fold: int, context: ExecutionContext) -> np.ndarray | None:
            if context.is_expired and fold > 0:
                return None
            training_rows, held_out = splits[fold]
            problems = DualProblems(
                training_set.weighted_targets, training_rows, spec, hyperparameters.loss
            )
            batch = problems.build_batch(hyperparameters.C)
            solution = self._solve_with_fallback(batch, context, approximate=True)
            return compute_held_out_scores(solution, self.kernels, held_out, uncalibrated)

        context = context.with_scope(spec, hyperparameters)
        context.report_progress()
        definition = SubtaskDefinition(f"calibration of {len(targets)} rows", score_fold)
        results = map_subtasks(definition, range(len(splits)), context)
        scores = {fold: result for fold, result in enumerate(results) if result is not None}
        rows = np.concatenate([splits[fold][1] for fold in scores])
        return CalibrationScores(np.concatenate(list(scores.values())), rows, residual_factor)

    def _select_calibration_splits(self, n_rows: int) -> list[Split]:
        spec, targets = self._training_set.spec, self._training_set.targets
        splits = make_job_splits(targets, spec)
        if targets.task == "regression":
            return limit_splits(splits, _REGRESSION_CALIBRATION_ROWS)
        if self._hyperparameters.loss in SMOOTH_LOSSES:
            n_rows = min(n_rows, _SMOOTH_CALIBRATION_ROWS)
        n_class_rows = count_required_minority_rows(spec.decision_threshold)
        if targets.times is not None:
            n_class_rows = max(n_class_rows, _FORWARD_CALIBRATION_ROWS_PER_CLASS)
        by_class = limit_splits_by_class(splits, targets, n_class_rows) if splits else []
        return max(limit_splits(splits, n_rows), by_class, key=len)

    @property
    def can_calibrate_in_sample(self) -> bool:
        """Whether there are too few centers for the model to overfit its training rows.

        Those rows do not show how a model ages, and are too optimistic for a bound on a rare class.
        """
        centers, targets = self._hyperparameters.centers, self._training_set.targets
        threshold = self._training_set.spec.decision_threshold
        if targets.times is not None or isinstance(threshold, BoundedThreshold):
            return False
        return centers is not None and len(targets) >= _IN_SAMPLE_ROWS_PER_CENTER * centers

    def score_in_sample(self, machine: KernelMachine) -> CalibrationScores:
        """Score a sample of the rows that `machine` was fitted to."""
        training_set = self._training_set
        seed, decision = training_set.spec.seed, training_set.build_decision_rule()
        rows = sample_stratified_rows(training_set.targets, _IN_SAMPLE_CALIBRATION_ROWS, 1, seed)
        scores = decision.compute_scores_in_batches(
            lambda chunk: machine.compute_outputs(training_set.X[rows[chunk]]), len(rows)
        )
        # Generalized cross-validation's correction, with at most one degree of freedom per center.
        leverage = (self._hyperparameters.centers or 0) / len(training_set.targets)
        return CalibrationScores(scores, rows, 1 / (1 - leverage))

    def fit_decision_rule(
        self, calibration: CalibrationScores, fits_intervals: bool
    ) -> tuple[DecisionRule, list[str]]:
        """Fit probabilities and a threshold, or a mean correction and intervals, with warnings."""
        spec, targets = self._training_set.spec, self._training_set.targets
        scores, y_true = calibration.scores, targets.take(calibration.rows)
        if y_true.task == "classification":
            return fit_class_decision(scores, y_true, spec.decision_threshold)
        decision = self._training_set.build_decision_rule().with_mean_correction(scores, y_true)
        if fits_intervals and calibration.residual_factor is not None:
            intervals = ConformalIntervals.from_predictions(
                y_true.values,
                decision.predict_from_scores(scores).predicted,
                0.0 if targets.values.min() >= 0 else -np.inf,
                spec.target_offset,
                calibration.residual_factor,
            )
            decision = replace(decision, intervals=intervals)
        return decision, []

    def solve(self, context: ExecutionContext) -> DualSolution:
        """Return the solution on all rows, whichever process computes it."""
        definition, batch = self._build_subtask()
        context.report_progress()
        return replace(run_subtask(definition, self._hyperparameters, context), problems=batch)

    def solve_if_unclaimed(self, context: ExecutionContext) -> None:
        """Compute and store the solution on all rows, unless another process has claimed it."""
        definition, _ = self._build_subtask()
        run_unclaimed_subtasks(definition, [self._hyperparameters], context)

    def _build_subtask(
        self,
    ) -> tuple[SubtaskDefinition[Hyperparameters, DualSolution], ProblemBatch]:
        """Also return the dual problems, which the subtask omits from its stored result."""
        spec, targets = self._training_set.spec, self._training_set.weighted_targets
        problems = DualProblems(targets, np.arange(len(targets)), spec, self._hyperparameters.loss)
        batch = problems.build_batch(self._hyperparameters.C)

        def compute_solution(_: Hyperparameters, context: ExecutionContext) -> DualSolution:
            return replace(self._solve_with_fallback(batch, context), problems=[])

        kind = f"fit of {len(targets)} rows"
        return SubtaskDefinition(kind, compute_solution, lambda values: (spec, values)), batch

    def _solve_with_fallback(
        self, batch: ProblemBatch, context: ExecutionContext, approximate: bool = False
    ) -> DualSolution:
        """Solve `batch`. If the deadline precedes a problem's first Newton step, use centers.

        The exact fit would be a constant then, whereas the first Nyström stage always completes.
        """
        values, spec = self._hyperparameters, self._training_set.spec
        solution = solve_batch(self.kernels, batch, values, spec, context, approximate=approximate)
        is_interrupted = solution.strategy.is_newton_cg and not solution.converged
        if not (is_interrupted and context.is_expired) or len(batch) > _MAX_FALLBACK_PROBLEMS:
            return solution
        if all(beta.any() for beta in solution.coefficients):
            return solution
        values = replace(values, centers=_FALLBACK_CENTERS)
        return solve_batch(self.kernels, batch, values, spec, context, approximate=True)


def fit_best_candidate(
    training_set: TrainingSet,
    search_result: SearchResult,
    context: ExecutionContext,
    score_held_out: Callable[[ExecutionContext], CalibrationScores] | None = None,
    calibration_rows: int = CALIBRATION_ROWS,
    fits_intervals: bool = False,
) -> FitResult:
    """Fit the best hyperparameters on all rows, and calibrate their decision rule.

    Parameters
    ----------
    training_set : TrainingSet
    search_result : SearchResult
    context : ExecutionContext
        Its progress range includes the search.
    score_held_out : callable, optional
        Replaces the inner folds as the source of held-out scores.
    calibration_rows : int
        The number of held-out rows to collect from inner folds.
    fits_intervals : bool
        Whether to calibrate prediction intervals, for regression.

    Returns
    -------
    FitResult
    """
    best = search_result.best
    fitter = ModelFitter(training_set, best)
    decision = training_set.build_decision_rule()
    is_calibrated = training_set.spec.probability or decision.log_link is not None or fits_intervals
    calibration = None
    progress = SEARCH_PROGRESS if search_result.leaderboard else 0.0
    if is_calibrated and not fitter.can_calibrate_in_sample:
        start, progress = progress, (1 + progress) / 2
        calibration_context = context.with_progress(start, progress, "calibrate")
        calibration_context = calibration_context.with_time_fraction(CALIBRATION_TIME_FRACTION)
        if score_held_out is None:
            calibration = fitter.score_inner_folds(calibration_context, calibration_rows)
        else:
            calibration = score_held_out(calibration_context)
    solution = fitter.solve(context.with_progress(progress, 1, "fit"))
    machine = KernelMachine.from_solution(fitter.kernels, solution)
    warnings: list[str] = []
    if is_calibrated:
        calibration = calibration or fitter.score_in_sample(machine)
        decision, warnings = fitter.fit_decision_rule(calibration, fits_intervals)
    predictor = Predictor(training_set.features, machine, decision)
    bank = training_set.kernel_builder.build_bank(best.kernels, best.normalize)
    catalog = KernelCatalog.from_bank(
        best.kernels, training_set.job.feature_names, bank, solution.weights
    )
    return FitResult(predictor, catalog, solution, search_result, warnings)
