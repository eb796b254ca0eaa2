"""Evaluation of the whole training procedure, including its search, on held-out rows."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.serialization import register_serializable
from kernmill_solver.distributed.subtasks import SubtaskDefinition, map_subtasks
from kernmill_solver.evaluation.adaboost import fit_predict_adaboost
from kernmill_solver.evaluation.baselines import (
    fit_best_single_view,
    fit_uniform_weights,
    predict_constant,
)
from kernmill_solver.evaluation.leakage import find_leaked_rows, format_leaked_rows_warning
from kernmill_solver.evaluation.permutation_importance import (
    combine_fold_permutations,
    predict_fold_permutation,
    predict_fold_view_permutations,
)
from kernmill_solver.metrics.report import build_metrics_report
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.model.explanation_data import PermutationImportance
from kernmill_solver.model_selection.fitting import FitResult
from kernmill_solver.model_selection.hyperparameters import has_fixed_hyperparameters
from kernmill_solver.model_selection.nested_cv import HeldOutFit, NestedCrossValidation
from kernmill_solver.model_selection.splits import make_job_splits
from kernmill_solver.targets.labeled_table import LabeledTable
from kernmill_solver.training_data.resolved_job import ResolvedJob

_MAX_ADABOOST_ROUNDS = 200
# The fraction of the remaining time for each baseline's search, and for importance, on a holdout.
_HOLDOUT_TIME_FRACTION = 0.3

register_serializable(EncodedPrediction)


@dataclass
class EvaluationResult:
    """What a model stores about its evaluation. The defaults are those of an unevaluated model.

    Parameters
    ----------
    metrics : dict, optional
        The `metrics` document.
    warnings : list of str
    predictions : dict of ndarray
        The held-out predictions in row order. The keys are stored in the model file.
    fold_shares : ndarray of shape (n_folds, n_kernels), optional
        Each kernel's share of the weight in each fold.
    permutation_importance, view_importance : PermutationImportance, optional
    """

    metrics: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)
    predictions: dict[str, np.ndarray] = field(default_factory=dict)
    fold_shares: np.ndarray | None = None
    permutation_importance: PermutationImportance | None = None
    view_importance: PermutationImportance | None = None


@register_serializable
@dataclass(frozen=True)
class _FoldResult:
    """The predictions of the model and its baselines for one fold's held-out `rows`."""

    rows: np.ndarray
    y_pred: EncodedPrediction
    baseline_predictions: dict[str, EncodedPrediction]
    is_training_duplicate: np.ndarray
    kernel_shares: np.ndarray
    search_timed_out: bool
    permutation_records: np.ndarray | None
    view_records: np.ndarray | None


def build_fold_subtask(cv: NestedCrossValidation) -> SubtaskDefinition[int, _FoldResult | None]:
    """Define the subtask that fits and scores an outer fold. It gives None after the deadline."""
    n_folds = len(cv.scored_splits)

    def evaluate_fold(fold: int, context: ExecutionContext) -> _FoldResult | None:
        if context.is_expired:
            return None
        time_fraction = 0.5 / (n_folds - fold)
        fit = cv.fit_fold(fold, context.with_progress(0, 0.7), time_fraction)
        _, held_out = cv.scored_splits[fold]
        result = _score_fold(cv, fold, fit, held_out, context.with_progress(0.7, 1), time_fraction)
        return None if context.is_expired else result

    return SubtaskDefinition("outer_fold", evaluate_fold, nested=True, threaded=False)


def evaluate_on_folds(
    cv: NestedCrossValidation, final_fit: FitResult, context: ExecutionContext
) -> EvaluationResult:
    """Score the outer folds that finish before the deadline, and pool their predictions."""
    job, n_folds = cv.job, len(cv.scored_splits)
    if not n_folds:
        warning = "There are too few rows to hold any out, so there is no score."
        return EvaluationResult(warnings=[warning])
    results = map_subtasks(build_fold_subtask(cv), range(n_folds), context)
    folds = [result for result in results if result is not None]
    if not folds:
        return EvaluationResult(warnings=["The time limit expired before any fold was scored."])
    method = "cv" if has_fixed_hyperparameters(job.spec) else "nested_cv"
    evaluation = _summarize_folds(job, job.data, final_fit, folds, method)
    if len(folds) < n_folds:
        evaluation.warnings.append(
            f"The time limit expired after {len(folds)} of {n_folds} folds were scored."
        )
    if any(fold.search_timed_out for fold in folds):
        evaluation.warnings.append("The time limit shortened the searches inside the scored folds.")
    n_unscored = len(job.data.targets) - sum(len(held_out) for _, held_out in cv.all_splits)
    if n_unscored and job.data.targets.times is None:
        evaluation.warnings.append(
            f"{n_unscored:,} rows were never held out, so that each fold trains on every class."
        )
    if final_fit.search_result.best.learns_weights and len(folds) > 1:
        evaluation.fold_shares = np.stack([fold.kernel_shares for fold in folds])
    return evaluation


def evaluate_on_holdout(
    cv: NestedCrossValidation,
    final_fit: FitResult,
    holdout: LabeledTable,
    context: ExecutionContext,
) -> EvaluationResult:
    """Score the final model and its baselines on a separate dataset."""
    rows = np.arange(len(holdout.targets))
    fit = HeldOutFit.from_table(holdout.table, cv.training_set, final_fit)
    result = _score_fold(cv, None, fit, rows, context, _HOLDOUT_TIME_FRACTION)
    warnings = list(holdout.warnings)
    baselines = result.baseline_predictions
    if context.is_expired and set(baselines) - {"baseline"}:
        # Only the constant predictor is certain to have been fitted completely.
        result = replace(result, baseline_predictions={"baseline": baselines["baseline"]})
        warnings.append("The time limit expired before the baseline models were fitted.")
    evaluation = _summarize_folds(cv.job, holdout, final_fit, [result], "holdout")
    evaluation.warnings += warnings
    return evaluation


def _score_fold(
    cv: NestedCrossValidation,
    fold: int | None,
    fit: HeldOutFit,
    rows: np.ndarray,
    context: ExecutionContext,
    time_fraction: float,
) -> _FoldResult:
    """Add the baselines and the permutation records to `fit`. `fold` is None for a holdout."""
    training_set, X_test = fit.training_set, fit.X_test
    spec, search_result = training_set.spec, fit.fit_result.search_result
    baselines = {}
    if spec.task != "one_class":
        baselines["baseline"] = predict_constant(training_set.targets, len(rows))
    # With explicit kernels, all searches select the same ones, so the final search is not needed.
    final_search = (
        search_result if spec.kernels else cv.run_final_search(context.with_progress(0, 0))
    )
    final, mkl_fit = final_search.best, fit.fit_result
    if final.learns_weights and spec.task != "one_class":
        fit_variant = partial(cv.fit_variant, fold, training_set, context, time_fraction)
        if search_result.best.kernels != final.kernels:
            # Kernel weights are comparable only if this fold fits the final model's kernels.
            mkl_fit = fit_variant({"kernels": final.kernels, "probability": False}, final.kernels)
        uniform = fit_uniform_weights(fit_variant, spec, mkl_fit)
        baselines["uniform_weights"] = uniform.predictor.predict_encoded(X_test)
        single = fit_best_single_view(training_set, search_result, mkl_fit, context, time_fraction)
        baselines["best_single_view"] = single.predictor.predict_encoded(X_test)
    if "adaboost" in spec.compare:
        baselines["adaboost"] = fit_predict_adaboost(
            training_set.X,
            training_set.weighted_targets,
            X_test,
            make_job_splits(training_set.targets, spec)[:1],
            _MAX_ADABOOST_ROUNDS,
            context,
        )
    is_training_duplicate = find_leaked_rows(X_test, training_set.compute_row_hashes())
    n_scored_rows = len(rows)
    if fold is not None:
        n_scored_rows = sum(len(held_out) for _, held_out in cv.scored_splits)
    importance_context = context.with_progress(1, 1).with_time_fraction(time_fraction)
    view_records = predict_fold_view_permutations(
        cv.job, fit.fit_result.predictor, X_test, rows, n_scored_rows, importance_context
    )
    permutation_records = predict_fold_permutation(
        cv.job, final, fit.fit_result.predictor, X_test, rows, n_scored_rows, importance_context
    )
    return _FoldResult(
        rows,
        fit.y_pred,
        baselines,
        is_training_duplicate,
        mkl_fit.catalog.shares,
        search_result.timed_out,
        permutation_records,
        view_records,
    )


def _summarize_folds(
    job: ResolvedJob,
    data: LabeledTable,
    final_fit: FitResult,
    folds: list[_FoldResult],
    method: str,
) -> EvaluationResult:
    spec = job.spec
    rows = np.concatenate([fold.rows for fold in folds])
    y_true = data.targets.take(rows)
    y_pred = EncodedPrediction.concatenate([fold.y_pred for fold in folds])
    baselines = {
        name: EncodedPrediction.concatenate([fold.baseline_predictions[name] for fold in folds])
        for name in folds[0].baseline_predictions
    }
    report, warnings = build_metrics_report(
        y_true, y_pred, baselines, spec.search.metric, data.labels
    )
    duplicate_rows = rows[np.concatenate([fold.is_training_duplicate for fold in folds])]
    warnings += format_leaked_rows_warning(np.sort(data.row_numbers[duplicate_rows]), len(rows))
    predictions = {
        "row": data.row_numbers[rows],
        "fold": np.repeat(np.arange(len(folds)), [len(fold.rows) for fold in folds]),
        "actual": y_true.values,
        "predicted": y_pred.predicted,
        "score": y_pred.scores,
    }
    if y_pred.probabilities is not None:
        predictions["probabilities"] = y_pred.probabilities
    order = np.argsort(rows)
    predictions = {name: values[order] for name, values in predictions.items()}
    fold_records = [fold.permutation_records for fold in folds]
    n_columns = len(final_fit.predictor.features.column_names)
    importance = combine_fold_permutations(n_columns, data.targets, fold_records, report["metric"])
    view_importance = combine_fold_permutations(
        len(job.view_groups), data.targets, [fold.view_records for fold in folds], report["metric"]
    )
    time_column = None if data.targets.times is None else spec.time
    metrics = {
        "method": method,
        "rows": len(rows),
        "folds": len(folds),
        "time": time_column,
    } | report
    return EvaluationResult(metrics, warnings, predictions, None, importance, view_importance)
