"""Searches that several outer folds share.

A search on a large dataset uses only a sample. If the sample is drawn from a pool of rows that
several outer folds all train on, one search serves those folds and the final model. Preprocessing
is fitted on the pool, so the search sees no held-out row of any fold that uses it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.model_selection.hyperparameters import SearchResult, has_fixed_hyperparameters
from kernmill_solver.model_selection.search import (
    SCREENING_PROGRESS,
    needs_refinement,
    run_refinement,
    run_screening,
    search_hyperparameters,
)
from kernmill_solver.model_selection.splits import Split
from kernmill_solver.spec import KernelSpec
from kernmill_solver.targets.targets import Targets
from kernmill_solver.training_data.config import TrainingConfig
from kernmill_solver.training_data.resolved_job import ResolvedJob
from kernmill_solver.training_data.training_set import TrainingSet

# With fewer groups, a sample from a pool is less representative than one from all training rows.
_MIN_POOLED_GROUPS = 100


@dataclass(frozen=True)
class SearchRequest:
    """The kernel lists to choose among, and the updates to the job's spec under which to do so."""

    kernel_options: list[list[KernelSpec]]
    spec_updates: dict[str, Any]


class SharedSearchCache:
    """Runs the searches of a job and its outer folds, and memoizes the stages that they share.

    Parameters
    ----------
    job : ResolvedJob
    get_splits : callable
        Returns the outer splits that are scored. It is called only if a search may be shared.
    scope : str
        The scope of the job's root context.
    """

    def __init__(self, job: ResolvedJob, get_splits: Callable[[], list[Split]], scope: str) -> None:
        self._job = job
        self._get_splits = get_splits
        self._scope = scope
        self._results: dict[str, SearchResult] = {}

    def run_search(
        self,
        request: SearchRequest,
        fold: int | None,
        get_training_set: Callable[[], TrainingSet],
        context: ExecutionContext,
        first_fold_deadline: float | None,
    ) -> SearchResult:
        """Return the search result for one outer fold, or for the final model.

        Parameters
        ----------
        request : SearchRequest
        fold : int or None
            None for the final model.
        get_training_set : callable
            Returns all training rows of `fold`. It is called only for a stage that is not shared.
        context : ExecutionContext
        first_fold_deadline : float or None
            The deadline of the stages that fold 0 shares with the final model.

        Returns
        -------
        SearchResult
        """
        context = replace(context, scope=self._scope)
        screening_folds, refinement_folds = self._select_shared_folds(request, fold)
        options = request.kernel_options
        if screening_folds is None:
            return search_hyperparameters(get_training_set(), options, context.with_scope(fold))

        def run_shared(
            stage: Callable[..., SearchResult], inputs: Any, folds: range, context: ExecutionContext
        ) -> SearchResult:
            key = repr((stage.__name__, folds, request))
            if key not in self._results:
                pool = TrainingSet.from_job(self._job, self._find_pool_rows(folds))
                pool = pool.with_spec(**request.spec_updates)
                if 0 in folds:
                    context = replace(context, deadline=first_fold_deadline)
                self._results[key] = stage(pool, inputs, context.with_scope(folds))
            return self._results[key]

        if fold is not None:
            training_rows, _ = self._get_splits()[fold]
            spec = self._job.spec.model_copy(update=request.spec_updates)
            if not needs_refinement(self._job.data.targets.take(training_rows), self._job, spec):
                return run_shared(run_screening, options, screening_folds, context)
        screening_context = context.with_progress(0, SCREENING_PROGRESS)
        screening = run_shared(run_screening, options, screening_folds, screening_context)
        context = context.with_progress(SCREENING_PROGRESS, 1)
        if refinement_folds is None:
            return run_refinement(get_training_set(), screening, context.with_scope(fold))
        return run_shared(run_refinement, screening, refinement_folds, context)

    def _select_shared_folds(
        self, request: SearchRequest, fold: int | None
    ) -> tuple[range | None, range | None]:
        """Return the folds that share the screening and the refinement, or None for no sharing.

        Both ranges contain `fold`, and the second lies within the first, on whose result it
        depends. The final model shares the search of fold 0 even if the job is not evaluated, so
        that `evaluate` does not change the model.
        """
        spec = self._job.spec.model_copy(update=request.spec_updates)
        targets, config = self._job.data.targets, self._job.config
        if has_fixed_hyperparameters(spec) or spec.search.has_grid:  # These use no sample.
            return None, None
        if targets.times is not None:  # A pool would have only the earliest rows.
            return None, None
        # Without refinement, the screening alone selects the model, so it needs all rows.
        if not needs_refinement(targets, self._job, spec) or not self._get_splits():
            return None, None
        index, all_folds = fold or 0, range(len(self._get_splits()))
        middle = len(all_folds) // 2
        half = all_folds[:middle] if index < middle else all_folds[middle:]
        screening_folds = None
        for folds in (all_folds, half, all_folds[index : index + 1]):
            pool = targets.take(self._find_pool_rows(folds))
            if screening_folds is None and _can_screen(pool, self._job.screening_rows, config):
                screening_folds = folds
            if screening_folds is not None and _can_sample(pool, config.refinement_rows, config):
                return screening_folds, folds
        return screening_folds, None

    def _find_pool_rows(self, folds: range) -> np.ndarray:
        """Return the rows that all of `folds` train on."""
        in_pool = np.ones(len(self._job.data.targets), bool)
        for fold in folds:
            _, held_out = self._get_splits()[fold]
            in_pool[held_out] = False
        return np.flatnonzero(in_pool)


def _can_screen(pool: Targets, n_rows: int, config: TrainingConfig) -> bool:
    if pool.n_classes > config.screening_classes:
        largest_classes = np.sort(np.bincount(pool.values))[-config.screening_classes :]
        if largest_classes.sum() < n_rows:
            return False
    return _can_sample(pool, n_rows, config)


def _can_sample(pool: Targets, n_rows: int, config: TrainingConfig) -> bool:
    """Return whether `pool` gives as good a sample of `n_rows` rows as a larger set would."""
    if pool.groups is not None and len(np.unique(pool.groups)) < _MIN_POOLED_GROUPS:
        return False
    if pool.n_classes:
        class_counts = np.bincount(pool.values, minlength=pool.n_classes)
        if class_counts.min() < config.min_sampled_rows_per_class:
            return False
    return len(pool) >= n_rows
