"""The last stage of the default search: learned kernels against the winner of the screening.

The scales are learned again for each split, so the held-out scores of the learned kernels are not
optimistic. The selected model has the geometric mean of those scales.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.serialization import register_serializable
from kernmill_solver.distributed.subtasks import SubtaskDefinition, map_subtasks
from kernmill_solver.metrics.metric import Metric
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.model_selection.candidates import (
    Candidate,
    CandidateScorer,
    select_scored_targets,
)
from kernmill_solver.model_selection.centers import select_center_count
from kernmill_solver.model_selection.dual_problems import (
    DualProblems,
    compute_held_out_scores,
    solve_batch,
)
from kernmill_solver.model_selection.hyperparameters import (
    MAX_LEADERBOARD_ROWS,
    Hyperparameters,
    SearchResult,
)
from kernmill_solver.model_selection.learned_kernels import (
    build_weighted_kernels,
    learn_on_all_rows,
    learn_parameters,
    omits_varying_feature,
    round_parameter,
)
from kernmill_solver.model_selection.search_stages import refine_finalists
from kernmill_solver.model_selection.splits import (
    Split,
    limit_splits,
    make_job_splits,
    sample_stratified_rows,
)
from kernmill_solver.optimize.scales.batch_kernel import KernelParameters
from kernmill_solver.spec import LEARNED_SCALE_FAMILIES, JobSpec, KernelSpec
from kernmill_solver.targets.targets import Targets
from kernmill_solver.training_data.loss_selection import SMOOTH_LOSS_BY_TASK
from kernmill_solver.training_data.resolved_job import ResolvedJob
from kernmill_solver.training_data.training_set import TrainingSet

_KERNELS = [KernelSpec.model_construct(type=family) for family in LEARNED_SCALE_FAMILIES]
# Multiples of the C that the marginal likelihood gives. The Laplace approximation underestimates
# it where classes are nearly separable, and it is only a guide for the losses that are not smooth.
_C_FACTORS = {
    "squared": (1.0,),
    "logistic": (1.5, 6.0, 24.0),
    "hinge": (0.4, 0.1, 1.6),
    "epsilon_insensitive": (1.0, 0.25, 4.0),
}
# A later candidate must be better by this many standard errors. The exception is the screening's
# winner on small data, where learned scales overfit.
_MARGIN = 1.0
# Further passes over the rows do not change the test error of a fit on centers.
_CENTERS_TOLERANCE = 0.01
# This stage's fraction of its progress range, if a refinement is certain to follow.
_REFINED_PROGRESS = 0.4


@register_serializable
@dataclass(frozen=True)
class _SplitResult:
    """The parameters learned on a split, and each candidate's scores for its held-out `rows`."""

    parameters: KernelParameters
    rows: np.ndarray
    scores: list[np.ndarray]


def select_screening_options(
    job: ResolvedJob, kernel_options: list[list[KernelSpec]]
) -> list[list[KernelSpec]]:
    """Return the options to screen: all where they often win, and otherwise only two."""
    if len(job.data.targets) <= job.screening_rows or _is_refined(job):
        return kernel_options
    return [[KernelSpec.model_construct(type=name)] for name in job.config.default_kernel_families]


def compare_learned_kernels(
    training_set: TrainingSet, screening: SearchResult, context: ExecutionContext
) -> SearchResult:
    """Learn kernels, and select by validation among their values of `C` and `screening.best`."""
    job, targets = training_set.job, training_set.targets
    splits = make_job_splits(targets, training_set.spec)
    splits = limit_splits(splits, job.config.comparison_held_out_rows)
    if not splits:
        return screening
    is_compared = len(targets) <= job.config.max_screened_rows and not _is_refined(job)
    screened = [screening.best] if is_compared else []
    progress = _REFINED_PROGRESS if _is_refined(job) else 1.0
    definition: SubtaskDefinition[int, _SplitResult] = SubtaskDefinition(
        f"comparison of {len(targets)} rows",
        lambda index, context: _evaluate_split(training_set, screened, splits[index], context),
    )
    splits_context = context.with_scope(screened).with_progress(0, progress)
    results = map_subtasks(definition, range(len(splits)), splits_context)
    parameters = KernelParameters.from_geometric_mean([result.parameters for result in results])
    # A column that is recorded only in the latest period is constant in every forward split.
    if targets.times is not None and omits_varying_feature(training_set, parameters):
        relearning_context = context.with_progress(progress, progress)
        relearned = learn_on_all_rows(training_set, _KERNELS, relearning_context)
        parameters = parameters if context.is_expired else relearned
    learned = _build_learned_candidates(training_set, parameters)
    if any(len(result.scores) < len(learned + screened) for result in results):
        best = screening.best if _is_small(training_set) else learned[0]
        return replace(screening, best=best, timed_out=True)

    ranked, metric = _rank_candidates(training_set, learned, screened, results)
    n_rows = min(len(targets), job.config.comparison_rows + len(results[0].rows))
    leaderboard = [candidate.to_json(metric, n_rows, len(splits)) for candidate in ranked]
    leaderboard = (leaderboard + screening.leaderboard)[:MAX_LEADERBOARD_ROWS]
    result = replace(screening, best=ranked[0].hyperparameters, leaderboard=leaderboard)
    if _is_refined(job):
        result = replace(result, finalists=[result.best, *screening.finalists])
    elif result.best is not screening.best or _is_small(training_set) or not result.finalists:
        return result
    search = training_set.spec.search.model_copy(update={"metric": metric.name})
    return refine_finalists(
        training_set.with_spec(search=search), result, context.with_progress(progress, 1)
    )


def _rank_candidates(
    training_set: TrainingSet,
    learned: list[Hyperparameters],
    screened: list[Hyperparameters],
    results: list[_SplitResult],
) -> tuple[list[Candidate], Metric]:
    """Score the candidates on all held-out rows. Return the winner, then the others by score."""
    rows = np.concatenate([result.rows for result in results])
    y_true = select_scored_targets(training_set).take(rows)
    metric = _select_metric(training_set, y_true)
    scorer = CandidateScorer(metric, training_set.build_decision_rule(), "accuracy" in metric.name)
    candidates = list(map(Candidate, learned + screened))
    winner = candidates[0]
    for index, candidate in enumerate(candidates):
        fold_scores = [result.scores[index] for result in results]
        score = scorer.compute_score(y_true, fold_scores)
        candidate.record_round(fold_scores, score, 0.0)
        is_favored = index >= len(learned) and _is_small(training_set)
        if scorer.is_worse(winner.round_scores[0], score, 0 if is_favored else _MARGIN):
            winner = candidate
    candidates.sort(key=lambda candidate: (candidate is winner, candidate.rank), reverse=True)
    return candidates, metric


def _is_refined(job: ResolvedJob) -> bool:
    """Return whether a refinement stage, on more rows, decides between the finalists.

    If classes are nearly separable, an exact hinge fit gains more from those rows than centers do.
    """
    targets, config = job.data.targets, job.config
    has_more_rows = config.min_refined_rows <= len(targets) <= config.max_screened_rows
    return targets.task == "classification" and has_more_rows


def _is_small(training_set: TrainingSet) -> bool:
    return len(training_set.targets) <= training_set.job.screening_rows


def _select_metric(training_set: TrainingSet, y_true: Targets) -> Metric:
    """Return the spec's metric, or by default a proper score, which a rare class does not break."""
    metric = METRICS[str(training_set.spec.search.metric)]
    if training_set.job.has_default_metric or metric.find_undefined_reason(y_true):
        return METRICS["log_loss" if y_true.task == "classification" else "rmse"]
    return metric


def _evaluate_split(
    training_set: TrainingSet,
    screened: list[Hyperparameters],
    split: Split,
    context: ExecutionContext,
) -> _SplitResult:
    """Learn on the training rows, then fit each candidate on a sample of them."""
    parameters = learn_parameters(training_set, _KERNELS, split[0], context.with_progress(0, 0.7))
    training_rows, held_out = map(partial(_sample_rows, training_set), split)
    sample = training_set.select_rows(np.concatenate((training_rows, held_out)))
    fitted, scored = np.split(np.arange(len(sample.targets)), [len(training_rows)])
    decision, scores = sample.build_decision_rule(), []
    for path in (_build_learned_candidates(training_set, parameters), screened):
        if not path or context.is_expired:
            break
        kernels = sample.kernel_builder.build_kernel_set(path[0].kernels, path[0].normalize)
        problems = DualProblems(sample.weighted_targets, fitted, sample.spec, path[0].loss)
        solution = None
        for values in path:
            solution = solve_batch(
                kernels,
                problems.build_batch(values.C),
                replace(values, centers=None),
                sample.spec,
                context.with_progress(0.7, 1),
                approximate=True,
                warm_start=solution,
            )
            scores.append(compute_held_out_scores(solution, kernels, scored, decision))
    return _SplitResult(parameters, held_out, [] if context.is_expired else scores)


def _sample_rows(training_set: TrainingSet, rows: np.ndarray) -> np.ndarray:
    config = training_set.job.config
    if len(rows) <= config.comparison_rows:
        return rows
    targets, seed = training_set.targets.take(rows), training_set.spec.seed
    min_per_class = min(
        config.min_sampled_rows_per_class, config.comparison_rows // max(1, targets.n_classes)
    )
    return rows[sample_stratified_rows(targets, config.comparison_rows, min_per_class, seed)]


def _build_learned_candidates(
    training_set: TrainingSet, parameters: KernelParameters
) -> list[Hyperparameters]:
    """Return the kernels with `parameters`, at each `C` of their path."""
    spec, targets = training_set.spec, training_set.fit_targets
    loss = spec.loss or SMOOTH_LOSS_BY_TASK[targets.task]
    C = 1 / targets.weights.mean()
    if loss == "squared":
        C /= parameters.noise
    elif loss == "epsilon_insensitive":
        C *= targets.compute_scale() / parameters.noise**0.5
    kernels = build_weighted_kernels(_KERNELS, training_set.features.encoded_names, parameters)
    base = Hyperparameters.from_kernels(training_set.with_spec(loss=loss), kernels)
    base = replace(base, centers=select_center_count(training_set.job, loss))
    if base.centers and spec.tolerance == JobSpec.model_fields["tolerance"].default:
        base = replace(base, tolerance=_CENTERS_TOLERANCE)
    return [replace(base, C=round_parameter(C * factor)) for factor in _C_FACTORS[loss]]
