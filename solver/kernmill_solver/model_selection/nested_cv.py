"""Nested cross-validation: the search, calibration and fit of the final model and each outer fold.

References
----------
[1] G. Cawley and N. Talbot, "On over-fitting in model selection and subsequent selection bias in
    performance evaluation", JMLR 11, 2010.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from kernmill_solver.common.types import Matrix
from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.model_selection.calibration import (
    fit_class_decision,
    predict_cross_calibrated,
    split_for_cross_calibration,
)
from kernmill_solver.model_selection.fitting import (
    CALIBRATION_ROWS,
    SEARCH_PROGRESS,
    CalibrationScores,
    FitResult,
    fit_best_candidate,
)
from kernmill_solver.model_selection.hyperparameters import SearchResult
from kernmill_solver.model_selection.shared_search import SearchRequest, SharedSearchCache
from kernmill_solver.model_selection.splits import Split, limit_splits, make_job_splits
from kernmill_solver.spec import KernelSpec
from kernmill_solver.tables import Table
from kernmill_solver.training_data.resolved_job import ResolvedJob
from kernmill_solver.training_data.training_set import TrainingSet

# Temperature scaling has one parameter. Fitting it on n rows adds about 1/(2n) to a fold's log
# loss, which is far below the sampling error of that score.
_TEMPERATURE_CALIBRATION_ROWS = 200


@dataclass(frozen=True)
class HeldOutFit:
    """A model of `training_set`, and its predictions `y_pred` for the encoded rows `X_test`."""

    training_set: TrainingSet
    fit_result: FitResult
    X_test: Matrix
    y_pred: EncodedPrediction

    @staticmethod
    def from_table(table: Table, training_set: TrainingSet, fit_result: FitResult) -> "HeldOutFit":
        """Encode and predict the held-out rows in `table`."""
        X_test, _ = training_set.features.transform(table)
        return HeldOutFit(
            training_set, fit_result, X_test, fit_result.predictor.predict_encoded(X_test)
        )


class NestedCrossValidation:
    """Fits the final model and the outer folds of a job, and reuses the work that they share.

    All selection is repeated without each fold's held-out rows, so their score is unbiased [1].
    Methods identify an outer fold by its index, and the final model by None.

    Parameters
    ----------
    job : ResolvedJob
    context : ExecutionContext
        The job's root context.
    """

    def __init__(self, job: ResolvedJob, context: ExecutionContext) -> None:
        self.job = job
        self._scope = context.scope
        time_fraction = 0.4 if job.spec.evaluate == "cv" else 0.6
        search_context = context.with_progress(0, 0, "search").with_time_fraction(time_fraction)
        self._search_deadline = search_context.deadline
        self._searches = SharedSearchCache(job, lambda: self.scored_splits, context.scope)
        self._request = SearchRequest(job.list_kernel_options(), {})
        self._final_search_result: SearchResult | None = None
        # Fold 0, if it was fitted to calibrate the final model, until `fit_fold` consumes it.
        self._calibration_fit: HeldOutFit | None = None

    @cached_property
    def training_set(self) -> TrainingSet:
        """All rows of the job, for the final model."""
        return TrainingSet.from_job(self.job)

    @cached_property
    def all_splits(self) -> list[Split]:
        return make_job_splits(self.job.data.targets, self.job.spec)

    @cached_property
    def scored_splits(self) -> list[Split]:
        """The prefix of `all_splits` that cross-validation scores."""
        targets, config = self.job.data.targets, self.job.config
        n_rows = config.max_scored_rows
        if len(targets) > n_rows and not self.job.spec.kernels:
            n_rarest = int(np.bincount(targets.values).min()) if targets.n_classes else len(targets)
            rows_for_rarest = config.min_scored_rows_per_class * len(targets) // n_rarest
            n_rows = min(n_rows, max(config.min_scored_rows, rows_for_rarest))
        return limit_splits(self.all_splits, n_rows)

    @cached_property
    def calibrates_on_first_fold(self) -> bool:
        """Whether the scores of fold 0 calibrate the final model.

        It is independent of what is searched, so that the resolved spec gives the same calibration.
        """
        if self.job.spec.evaluate != "cv" or not self.scored_splits:
            return False
        _, held_out = self.scored_splits[0]
        if len(held_out) < self.job.config.calibration_fold_rows:
            return False
        return self._split_held_out_rows(0) is not None

    def run_final_search(self, context: ExecutionContext) -> SearchResult:
        """Return the final model's search result. Only the first call runs the search."""
        if self._final_search_result is None:
            deadline = self._search_deadline
            context = context.with_progress(0, SEARCH_PROGRESS, "search")
            context = replace(context, deadline=deadline)
            self._final_search_result = self._searches.run_search(
                self._request, None, lambda: self.training_set, context, deadline
            )
        return self._final_search_result

    def fit_final_model(self, context: ExecutionContext) -> FitResult:
        """Search, calibrate and fit on all rows."""
        search_result = self.run_final_search(context)
        score_held_out = None
        if self.calibrates_on_first_fold:
            score_held_out = partial(self._score_first_fold, search_result)
        return fit_best_candidate(
            self.training_set,
            search_result,
            context,
            score_held_out,
            fits_intervals=bool(self.job.spec.intervals),
        )

    def fit_fold(self, fold: int, context: ExecutionContext, time_fraction: float) -> HeldOutFit:
        """Fit and predict an outer fold. The search may use `time_fraction` of the time left."""
        previous = self._calibration_fit if fold == 0 else None
        self._calibration_fit = None

        @cache
        def get_training_set() -> TrainingSet:
            return previous.training_set if previous else self._build_training_set(fold)

        search_context = context.with_progress(0, SEARCH_PROGRESS).with_time_fraction(time_fraction)
        search_result = self._searches.run_search(
            self._request, fold, get_training_set, search_context, self._search_deadline
        )
        if previous and previous.fit_result.search_result.best == search_result.best:
            fit_result = replace(previous.fit_result, search_result=search_result)
            return replace(previous, fit_result=fit_result)
        return self._fit_and_predict(fold, get_training_set(), search_result, context)

    def fit_variant(
        self,
        fold: int | None,
        training_set: TrainingSet,
        context: ExecutionContext,
        time_fraction: float,
        spec_updates: dict[str, Any],
        kernels: list[KernelSpec],
    ) -> FitResult:
        """Search and fit `kernels` on the `training_set` of `fold`, with `spec_updates` applied."""
        training_set = training_set.with_spec(**spec_updates)
        request = SearchRequest([kernels], spec_updates)
        search_context = context.with_progress(0, SEARCH_PROGRESS).with_time_fraction(time_fraction)
        search_result = self._searches.run_search(
            request, fold, lambda: training_set, search_context, search_context.deadline
        )
        return fit_best_candidate(training_set, search_result, context)

    def _build_training_set(self, fold: int) -> TrainingSet:
        training_rows, _ = self.scored_splits[fold]
        return TrainingSet.from_job(self.job, training_rows)

    def _split_held_out_rows(self, fold: int) -> np.ndarray | None:
        """Return a mask for cross-calibration, which needs no inner folds, or None if unusable.

        It is unusable if the metric depends on probabilities, because permuted rows and baseline
        models then need a calibration that has not seen the held-out rows. It is also unusable
        in forward splits, whose calibration must not see the period that it is scored on.
        """
        spec, config = self.job.spec, self.job.config
        if self.job.data.targets.times is not None:
            return None
        if not spec.probability or METRICS[str(spec.search.metric)].uses_probabilities:
            return None
        _, held_out = self.scored_splits[fold]
        return split_for_cross_calibration(
            self.job.data.targets.take(held_out),
            config.cross_calibration_rows,
            config.cross_calibration_minority_rows,
            spec.seed,
        )

    def _fit_and_predict(
        self,
        fold: int,
        training_set: TrainingSet,
        search_result: SearchResult,
        context: ExecutionContext,
    ) -> HeldOutFit:
        data = self.job.data
        _, held_out = self.scored_splits[fold]
        # The final model's calibration also reaches fold 0, and must get the same subtask names.
        context = replace(context, scope=self._scope).with_scope("fold", fold)
        first_half = self._split_held_out_rows(fold)
        if first_half is None:
            is_multiclass = data.targets.n_classes > 2
            n_rows = _TEMPERATURE_CALIBRATION_ROWS if is_multiclass else CALIBRATION_ROWS
            fit_result = fit_best_candidate(
                training_set, search_result, context, calibration_rows=n_rows
            )
            return HeldOutFit.from_table(data.table.take(held_out), training_set, fit_result)
        uncalibrated_set = training_set.with_spec(probability=False)
        fit_result = fit_best_candidate(uncalibrated_set, search_result, context)
        uncalibrated = HeldOutFit.from_table(data.table.take(held_out), training_set, fit_result)
        scores, y_true = uncalibrated.y_pred.scores, data.targets.take(held_out)
        # This calibration has seen all held-out rows, so no scored probability comes from it.
        threshold = training_set.spec.decision_threshold
        decision, _ = fit_class_decision(scores, y_true, threshold)
        predictor = replace(fit_result.predictor, decision=decision)
        return replace(
            uncalibrated,
            fit_result=replace(fit_result, predictor=predictor),
            y_pred=predict_cross_calibrated(scores, y_true, first_half, threshold),
        )

    def _score_first_fold(
        self, search_result: SearchResult, context: ExecutionContext
    ) -> CalibrationScores:
        first_fold = self._fit_and_predict(0, self._build_training_set(0), search_result, context)
        self._calibration_fit = None if context.is_expired else first_fold
        _, held_out = self.scored_splits[0]
        return CalibrationScores(first_fold.y_pred.scores, held_out)
