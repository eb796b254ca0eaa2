"""The sequence of search stages. Each stage is a subtask, so all processes agree on its result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.subtasks import SubtaskDefinition, run_subtask
from kernmill_solver.model_selection.comparison import (
    compare_learned_kernels,
    select_screening_options,
)
from kernmill_solver.model_selection.hyperparameters import (
    Hyperparameters,
    SearchResult,
    has_fixed_hyperparameters,
)
from kernmill_solver.model_selection.search_stages import refine_finalists, screen_candidates
from kernmill_solver.spec import JobSpec, KernelSpec
from kernmill_solver.targets.targets import Targets
from kernmill_solver.training_data.resolved_job import ResolvedJob
from kernmill_solver.training_data.training_set import TrainingSet

# The screening stage's fraction of a search's progress range, if refinement follows.
SCREENING_PROGRESS = 0.6
# Its fraction of the search's time limit, if kernels are learned next.
_SCREENING_TIME_FRACTION = 0.4


def search_hyperparameters(
    training_set: TrainingSet, kernel_options: list[list[KernelSpec]], context: ExecutionContext
) -> SearchResult:
    """Select the kernels, `gamma`, `p` and `C` by cross-validation within `training_set`.

    Parameters
    ----------
    training_set : TrainingSet
    kernel_options : list of list of KernelSpec
        The alternatives, each of which is one kernel or a combination.
    context : ExecutionContext
        At its deadline, the best candidate so far is returned.

    Returns
    -------
    SearchResult
    """
    spec = training_set.spec
    if has_fixed_hyperparameters(spec) and len(kernel_options) == 1:
        return SearchResult(Hyperparameters.from_kernels(training_set, kernel_options[0]))
    if spec.search.has_grid or not needs_refinement(training_set.targets, training_set.job, spec):
        return run_screening(training_set, kernel_options, context)
    screening_context = context.with_progress(0, SCREENING_PROGRESS)
    screening = run_screening(training_set, kernel_options, screening_context)
    return run_refinement(training_set, screening, context.with_progress(SCREENING_PROGRESS, 1))


def needs_refinement(targets: Targets, job: ResolvedJob, spec: JobSpec) -> bool:
    """Return whether kernels are learned, or the screening omits classes or over half the rows."""
    omits_data = (
        targets.n_classes > job.config.screening_classes or len(targets) > 2 * job.screening_rows
    )
    return omits_data or job.learns_kernels(spec)


def run_screening(
    training_set: TrainingSet, kernel_options: list[list[KernelSpec]], context: ExecutionContext
) -> SearchResult:
    """Run `screen_candidates` as a subtask."""
    if training_set.job.learns_kernels(training_set.spec):
        context = context.with_time_fraction(_SCREENING_TIME_FRACTION)
        kernel_options = select_screening_options(training_set.job, kernel_options)
    stage = partial(screen_candidates, training_set, kernel_options)
    return _run_stage("screening", stage, kernel_options, context.with_scope(training_set.spec))


def run_refinement(
    training_set: TrainingSet, screening: SearchResult, context: ExecutionContext
) -> SearchResult:
    """Run the second stage as a subtask: `compare_learned_kernels`, or `refine_finalists`."""
    context = context.with_scope(training_set.spec)
    if training_set.job.learns_kernels(training_set.spec):
        stage = partial(compare_learned_kernels, training_set, screening)
        return _run_stage("comparison", stage, (screening.best, screening.finalists), context)
    if screening.timed_out or not screening.finalists:
        return screening
    stage = partial(refine_finalists, training_set, screening)
    return _run_stage("refinement", stage, screening.finalists, context)


def _run_stage(
    kind: str,
    stage: Callable[[ExecutionContext], SearchResult],
    key: Any,
    context: ExecutionContext,
) -> SearchResult:
    definition: SubtaskDefinition[Any, SearchResult] = SubtaskDefinition(
        kind, lambda _, stage_context: stage(stage_context), nested=True, threaded=False
    )
    result = run_subtask(definition, key, context)
    context.report_progress(1, result.leaderboard)
    return result
