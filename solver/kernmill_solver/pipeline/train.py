"""The entry points that train a job, from its spec and datasets to a model."""

from dataclasses import replace

import numpy as np

from kernmill_solver.common.progress import ProgressCallback
from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.result_store import ResultStore
from kernmill_solver.evaluation.leakage import check_target_leakage
from kernmill_solver.evaluation.permutation_importance import find_view_indices
from kernmill_solver.evaluation.scoring import (
    EvaluationResult,
    evaluate_on_folds,
    evaluate_on_holdout,
)
from kernmill_solver.evaluation.view_report import describe_unhelpful_views
from kernmill_solver.model.explanation_data import ExplanationData
from kernmill_solver.model.input_ranges import InputRanges
from kernmill_solver.model.metadata import ModelMetadata, SolutionSummary
from kernmill_solver.model.model import Model
from kernmill_solver.model_selection.fitting import FitResult
from kernmill_solver.model_selection.hyperparameters import Hyperparameters
from kernmill_solver.model_selection.nested_cv import NestedCrossValidation
from kernmill_solver.optimize.devices import check_device
from kernmill_solver.pipeline.validation import (
    check_splits_and_metric,
    hash_training_ids,
    load_holdout,
)
from kernmill_solver.spec import SMOOTH_LOSSES, HeldOut, JobSpec, SearchSpec
from kernmill_solver.targets.labeled_table import LabeledTable, read_row_ids
from kernmill_solver.targets.time_order import find_last_time
from kernmill_solver.training_data.config import DEFAULT_TRAINING_CONFIG, TrainingConfig
from kernmill_solver.training_data.kernel_builder import check_scale_columns
from kernmill_solver.training_data.resolved_job import ResolvedJob, resolve_job
from kernmill_solver.training_data.views import TableLoader


def train_model(
    spec: JobSpec,
    load_table: TableLoader,
    monitor: ProgressCallback | None = None,
    result_store: ResultStore | None = None,
    elapsed_seconds: float = 0.0,
    config: TrainingConfig = DEFAULT_TRAINING_CONFIG,
) -> Model:
    """Search, calibrate, fit and evaluate the model that `spec` describes.

    Parameters
    ----------
    spec : JobSpec
    load_table : callable
        Maps a dataset id to its table.
    monitor : callable, optional
        Receives progress reports, and cancels the job by raising.
    result_store : ResultStore, optional
        Shares subtasks with helper workers and with earlier attempts.
    elapsed_seconds : float
        The part of `spec.time_limit` that earlier attempts used.
    config : TrainingConfig

    Returns
    -------
    Model
    """
    context = ExecutionContext.create_root(monitor, spec.time_limit, result_store, elapsed_seconds)
    context.with_progress(0, 0, "prepare").report_progress()
    job = resolve_job(spec, load_table, config=config)
    holdout = None
    if isinstance(spec.evaluate, HeldOut):
        holdout = load_holdout(job, spec.evaluate.dataset, load_table, "evaluate.dataset")
    return train_resolved_job(job, context, holdout)


def train_resolved_job(
    job: ResolvedJob,
    context: ExecutionContext,
    holdout: LabeledTable | None = None,
    check_leakage: bool = True,
) -> Model:
    """Train a job whose data is already loaded.

    Parameters
    ----------
    job : ResolvedJob
    context : ExecutionContext
    holdout : LabeledTable, optional
        The rows to evaluate on, unless the spec asks for cross-validation.
    check_leakage : bool
        Whether to look for columns that leak the target, and store row hashes for the gate.

    Returns
    -------
    Model
    """
    check_device(job.spec.device)
    check_splits_and_metric(job)
    check_scale_columns(job)
    cross_validates = job.spec.evaluate == "cv"
    fit_progress = 0.25 if cross_validates else 0.8 if holdout else 1.0
    cv = NestedCrossValidation(job, context)
    final_fit = cv.fit_final_model(context.with_progress(0, fit_progress))
    fit_warnings = _collect_fit_warnings(final_fit, context)

    evaluation = EvaluationResult()
    evaluation_context = context.with_progress(fit_progress, 1, "evaluate")
    if cross_validates:
        evaluation = evaluate_on_folds(cv, final_fit, evaluation_context)
    elif holdout:
        evaluation = evaluate_on_holdout(cv, final_fit, holdout, evaluation_context)
    importance = evaluation.permutation_importance
    if job.spec.importance and evaluation.metrics and not importance:
        evaluation.warnings.append("The time limit expired before importance was measured.")

    training_set = cv.training_set
    leakage_warnings: list[str] = []
    row_hashes = np.empty(0, np.uint64)
    if check_leakage:
        encoder, X = training_set.features.encoder, training_set.transform_rows()
        leakage_warnings = check_target_leakage(encoder, X, job.data.targets)
        row_hashes = training_set.compute_row_hashes(X)

    solution, search_result = final_fit.solution, final_fit.search_result
    evaluation.warnings += describe_unhelpful_views(job, final_fit.catalog, evaluation)
    explanation_data = replace(
        ExplanationData.from_solution(training_set.X, job.data.row_numbers, solution, importance),
        views=find_view_indices(job),
        view_importance=evaluation.view_importance,
    )
    metadata = ModelMetadata(
        spec=_build_resolved_spec(training_set.spec, search_result.best),
        labels=job.data.labels,
        solution=SolutionSummary(
            objective=solution.objective,
            duality_gap=solution.duality_gap,
            converged=bool(solution.converged),
            strategy=solution.strategy.value,
            device=solution.device,
            centers=search_result.best.centers or "all",
        ),
        metrics=evaluation.metrics,
        warnings=job.warnings + leakage_warnings + fit_warnings + evaluation.warnings,
        leaderboard=search_result.leaderboard,
        scored_ids=_read_scored_ids(holdout or job.data, job.spec, evaluation),
        last_time=find_last_time(job.data.table, job.spec),
    )
    catalog = final_fit.catalog
    if evaluation.fold_shares is not None:
        catalog = catalog.with_fold_statistics(evaluation.fold_shares)
    return Model(
        metadata,
        job.build_prediction_schema(),
        final_fit.predictor,
        catalog,
        evaluation.predictions,
        row_hashes,
        hash_training_ids(job),
        explanation_data,
        InputRanges.from_table(job.data.table, job.feature_names),
    )


def _build_resolved_spec(spec: JobSpec, hyperparameters: Hyperparameters) -> JobSpec:
    """Return the spec that reproduces the model with no search, and without promoting it again."""
    return spec.model_copy(
        update={
            "kernels": [kernel.with_defaults() for kernel in hyperparameters.kernels],
            "C": None if spec.task == "one_class" else hyperparameters.C,
            "loss": hyperparameters.loss,
            "epsilon": None if hyperparameters.loss in SMOOTH_LOSSES else spec.epsilon,
            "centers": hyperparameters.centers or "all",
            "tolerance": hyperparameters.tolerance,
            "p": hyperparameters.p,
            "normalize": hyperparameters.normalize,
            "search": SearchSpec(folds=spec.search.folds, metric=spec.search.metric),
            "promote": None,
        }
    )


def _collect_fit_warnings(fit_result: FitResult, context: ExecutionContext) -> list[str]:
    warnings = list(fit_result.warnings)
    if fit_result.search_result.timed_out:
        warnings.append("The time limit ended the search, so this is the best candidate so far.")
    if not fit_result.solution.converged:
        if context.is_expired:
            cause = "the time limit"
        else:
            cause = "the limit of numerical precision. Scale the features or reduce `C`"
        gap = fit_result.solution.duality_gap
        warnings.append(
            f"The fit did not converge: it stopped with a duality gap of {gap:.2g}, at {cause}."
        )
    return warnings


def _read_scored_ids(
    data: LabeledTable, spec: JobSpec, evaluation: EvaluationResult
) -> list[str | None]:
    ids = read_row_ids(data.table, spec.id) if evaluation.predictions else []
    if not ids:
        return []
    return [ids[row] for row in np.searchsorted(data.row_numbers, evaluation.predictions["row"])]
