"""Successive halving [1] with cross-validation folds as the resource.

Every candidate is scored on the first fold. Before each further round, the worse half is pruned,
and so is any candidate that a paired test shows to be worse than the best, as in racing [2].

One regularization path on one fold is a subtask. Each process ranks all the subtasks' results, so
all processes prune the same candidates.

References
----------
[1] K. Jamieson and A. Talwalkar, "Non-stochastic best arm identification and hyperparameter
    optimization", AISTATS 2016.
[2] O. Maron and A. Moore, "The racing algorithm: model selection for lazy learners", Artificial
    Intelligence Review 11, 1997.
"""

import time
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.serialization import register_serializable
from kernmill_solver.distributed.subtasks import SubtaskDefinition, map_subtasks
from kernmill_solver.metrics.metric import Metric
from kernmill_solver.model_selection.candidates import (
    Candidate,
    CandidateScorer,
    RegularizationPath,
    ValidationScore,
    select_scored_targets,
)
from kernmill_solver.model_selection.dual_problems import (
    DualProblems,
    compute_held_out_scores,
    solve_batch,
)
from kernmill_solver.model_selection.gram_cache import LazyKernels, SearchGramCache
from kernmill_solver.model_selection.hyperparameters import MAX_LEADERBOARD_ROWS, Hyperparameters
from kernmill_solver.model_selection.splits import Split
from kernmill_solver.spec import LossName
from kernmill_solver.targets.targets import Targets
from kernmill_solver.training_data.training_set import TrainingSet

# In standard errors: below the best candidate, and below a smaller C on the same path.
_PRUNING_THRESHOLD = 2.5
_EARLY_STOPPING_THRESHOLD = 1.25
_MIN_SURVIVORS = 3
# Candidates are pruned after each of the first folds. The remaining folds form the last round.
_N_PRUNING_FOLDS = 3


class _Round(NamedTuple):
    folds: range
    y_true: Targets
    """The held-out targets of this round's folds and of all earlier ones."""


@dataclass(frozen=True, eq=False)
class _PathTask:
    """The input of a subtask: one regularization path on some folds."""

    kernels: LazyKernels
    path: list[Hyperparameters]
    folds: range
    early_stopping: bool

    def get_key(self) -> tuple[Any, ...]:
        Cs = [hyperparameters.C for hyperparameters in self.path]
        return self.path[0], Cs, self.folds, self.early_stopping


@register_serializable
@dataclass(frozen=True)
class _PathResult:
    """Lists with an entry for each `C` that was fitted. Only early stopping fills `scores`."""

    fold_scores: list[list[np.ndarray]]
    scores: list[ValidationScore]
    fit_seconds: list[float]
    timed_out: bool


class SuccessiveHalving:
    """Ranks candidates on one set of splits, over one or more calls to `evaluate_paths`.

    Parameters
    ----------
    training_set : TrainingSet
    splits : list of Split
    metric : Metric

    Attributes
    ----------
    candidates : list of Candidate
        In the order in which they were submitted.
    best_candidate : Candidate or None
    timed_out : bool
        Whether the deadline truncated any subtask.
    """

    def __init__(self, training_set: TrainingSet, splits: list[Split], metric: Metric) -> None:
        spec = training_set.spec
        self._training_set = training_set
        self._splits = splits
        self._decision = training_set.build_decision_rule()
        self._get_problems = cache(self._build_problems)
        self._rounds = _schedule_rounds(select_scored_targets(training_set), splits, metric)
        # Error counts are too noisy to rank many close candidates. An explicit grid is ranked by
        # the metric alone, as GridSearchCV would rank it.
        blend = "accuracy" in metric.name and not spec.search.has_grid
        self._scorer = CandidateScorer(metric, self._decision, blend)
        self._gram_cache = SearchGramCache(training_set.job.config.cache_gram_matrices)
        self.candidates: list[Candidate] = []
        self.best_candidate: Candidate | None = None
        self.timed_out = False

    def evaluate_paths(
        self, paths: list[RegularizationPath], context: ExecutionContext, threaded: bool = True
    ) -> None:
        """Run all rounds on `paths`, which also compete with the best earlier candidate.

        If `threaded` is false, the paths are fitted one at a time, each with all threads.
        """
        n_fits = len(self._splits) * max(len(path.candidates) for path in paths)
        kernel_sets = self._gram_cache.wrap_kernels([path.kernels for path in paths], n_fits)
        active = dict(zip(kernel_sets, (path.candidates for path in paths), strict=True))
        n_rounds = len(self._rounds)
        for index in range(n_rounds):
            round_context = context.with_progress(index / n_rounds, (index + 1) / n_rounds)
            scored = self._run_round(active, index, round_context, threaded)
            if index == n_rounds - 1:
                break
            survivors = self._prune_candidates(scored, index)
            active = {
                kernels: [candidate for candidate in candidates if candidate in survivors]
                for kernels, candidates in active.items()
                if not survivors.isdisjoint(candidates)
            }
        self._add_candidates([candidate for path in paths for candidate in path.candidates])

    def rank_candidates(self) -> list[Candidate]:
        """Return all candidates, best first."""
        return sorted(self.candidates, key=attrgetter("rank"), reverse=True)

    def find_best_single_kernel(self) -> Hyperparameters | None:
        """Return the best scored candidate that has one kernel, if there is any."""
        for candidate in self.rank_candidates():
            if candidate.hyperparameters.is_single_kernel and candidate.n_folds:
                return candidate.hyperparameters
        return None

    def build_leaderboard(self) -> list[dict[str, Any]]:
        n_rows, n_folds = len(self._training_set.targets), len(self._splits)
        top = self.rank_candidates()[:MAX_LEADERBOARD_ROWS]
        return [candidate.to_json(self._scorer.metric, n_rows, n_folds) for candidate in top]

    def _build_problems(self, fold: int, loss: LossName | None) -> DualProblems:
        training_set, (training_rows, _) = self._training_set, self._splits[fold]
        return DualProblems(training_set.weighted_targets, training_rows, training_set.spec, loss)

    def _add_candidates(self, candidates: list[Candidate]) -> None:
        previous_best = self.best_candidate
        if previous_best is not None and not any(candidate.n_folds for candidate in candidates):
            return
        self.candidates += candidates
        competitors = candidates if previous_best is None else [previous_best, *candidates]
        self.best_candidate = max(competitors, key=attrgetter("rank"))
        for candidate in competitors:
            if candidate is not self.best_candidate:
                candidate.release_arrays()

    def _run_round(
        self,
        active: dict[LazyKernels, list[Candidate]],
        index: int,
        context: ExecutionContext,
        threaded: bool,
    ) -> list[Candidate]:
        """Score the paths on one round's folds. Return the candidates that completed all folds."""
        folds = self._rounds[index].folds
        early_stopping = index == 0 and len(self._rounds) > 1
        fold_ranges = [folds] if early_stopping else [range(fold, fold + 1) for fold in folds]
        tasks_by_path = {}
        expected_seconds = {}
        for kernels, candidates in active.items():
            path = [candidate.hyperparameters for candidate in candidates]
            tasks_by_path[kernels] = [
                _PathTask(kernels, path, fold_range, early_stopping) for fold_range in fold_ranges
            ]
            expected_seconds[kernels] = sum(candidate.fit_seconds for candidate in candidates)
        tasks = [task for path_tasks in tasks_by_path.values() for task in path_tasks]
        # Longest-processing-time-first scheduling shortens the wait for the last subtask.
        tasks.sort(key=lambda task: -expected_seconds[task.kernels])
        targets = self._training_set.targets
        kind = f"path of {len(targets)} rows in {targets.n_classes} classes"
        definition = SubtaskDefinition(
            kind, self._evaluate_path, _PathTask.get_key, threaded=threaded
        )
        results = dict(zip(tasks, map_subtasks(definition, tasks, context), strict=True))
        self.timed_out |= any(result.timed_out for result in results.values())
        scored = []
        for kernels, candidates in active.items():
            path_results = [results[task] for task in tasks_by_path[kernels]]
            scored += self._record_results(candidates, path_results, self._rounds[index].y_true)
        return scored

    def _record_results(
        self, candidates: list[Candidate], results: list[_PathResult], y_true: Targets
    ) -> list[Candidate]:
        """Record one path's results, and return the candidates that are in all of them."""
        completed = candidates[: min(len(result.fold_scores) for result in results)]
        for index, candidate in enumerate(completed):
            new_scores = [scores for result in results for scores in result.fold_scores[index]]
            fold_scores = candidate.fold_scores + new_scores
            if results[0].scores:
                score = results[0].scores[index]
            else:
                score = self._scorer.compute_score(y_true, fold_scores)
            candidate.record_round(fold_scores, score, results[0].fit_seconds[index])
        return completed

    def _evaluate_path(self, task: _PathTask, context: ExecutionContext) -> _PathResult:
        """Fit each `C` in increasing order with warm starts. This does not modify `self`.

        With early stopping, it returns once the score has peaked or `C` no longer binds.
        """
        fold_scores: list[list[np.ndarray]] = []
        scores: list[ValidationScore] = []
        fit_seconds: list[float] = []
        solutions: dict[int, Any] = dict.fromkeys(task.folds)
        for hyperparameters in task.path:
            context.report_progress()
            start_time, held_out_scores = time.perf_counter(), []
            if not context.is_expired:
                kernels = task.kernels.get_kernels(context.report_progress)
                for fold in task.folds:
                    solutions[fold] = solve_batch(
                        kernels,
                        self._get_problems(fold, hyperparameters.loss).build_batch(
                            hyperparameters.C
                        ),
                        hyperparameters,
                        self._training_set.spec,
                        context,
                        approximate=True,
                        warm_start=solutions[fold],
                    )
                    _, held_out = self._splits[fold]
                    held_out_scores.append(
                        compute_held_out_scores(solutions[fold], kernels, held_out, self._decision)
                    )
            if context.is_expired:
                return _PathResult(fold_scores, scores, fit_seconds, timed_out=True)
            fold_scores.append(held_out_scores)
            fit_seconds.append(time.perf_counter() - start_time)
            if task.early_stopping:
                scores.append(self._scorer.compute_score(self._rounds[0].y_true, held_out_scores))
                if self._has_peaked(scores) or all(
                    self._get_problems(fold, hyperparameters.loss).is_interior(
                        solutions[fold], hyperparameters.C
                    )
                    for fold in task.folds
                ):
                    break
        return _PathResult(fold_scores, scores, fit_seconds, timed_out=False)

    def _has_peaked(self, scores: list[ValidationScore]) -> bool:
        """Return whether the last score fell twice in a row, or is significantly below the peak."""
        if len(scores) >= 3 and scores[-3].merit > scores[-2].merit > scores[-1].merit:
            return True
        peak = max(scores, key=attrgetter("sort_key"))
        return self._scorer.is_worse(scores[-1], peak, _EARLY_STOPPING_THRESHOLD)

    def _prune_candidates(self, candidates: list[Candidate], index: int) -> set[Candidate]:
        """Return the candidates that survive the round `index`, and release the others' arrays."""
        if not candidates:
            return set()
        ranked = sorted(candidates, key=attrgetter("rank"), reverse=True)
        references = ranked[:1]
        if self.best_candidate is not None and len(self.best_candidate.sort_keys) > index:
            references.append(self.best_candidate)
        best = max(references, key=lambda candidate: candidate.sort_keys[index])
        better_half = ranked[: max(_MIN_SURVIVORS, (len(ranked) + 1) // 2)]
        survivors = {
            candidate for candidate in better_half if not self._should_prune(candidate, best, index)
        }
        for candidate in candidates:
            if candidate not in survivors:
                candidate.release_arrays()
        return survivors

    def _should_prune(self, candidate: Candidate, best: Candidate, index: int) -> bool:
        score, best_score = candidate.round_scores[index], best.round_scores[index]
        if not self._scorer.blend:
            return self._scorer.is_worse(score, best_score, _PRUNING_THRESHOLD)
        # The fewer folds remain, the smaller the difference that they could reverse.
        remaining = 1 - self._rounds[index].folds.stop / len(self._splits)
        return self._scorer.is_blend_worse(score, best_score, _PRUNING_THRESHOLD * remaining**0.5)


def _schedule_rounds(targets: Targets, splits: list[Split], metric: Metric) -> list[_Round]:
    """Group the folds into rounds. A round is extended until `metric` is defined on its rows."""
    rounds, start = [], 0
    for stop in range(1, len(splits) + 1):
        if _N_PRUNING_FOLDS < stop < len(splits):
            continue
        y_true = targets.take(np.concatenate([held_out for _, held_out in splits[:stop]]))
        if not metric.find_undefined_reason(y_true):
            rounds.append(_Round(range(start, stop), y_true))
            start = stop
    return rounds
