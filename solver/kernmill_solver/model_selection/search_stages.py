"""The two stages of a search: screening on a small sample, and refinement on a larger one."""

from dataclasses import replace

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.model_selection.candidates import RegularizationPath
from kernmill_solver.model_selection.hyperparameters import (
    MAX_LEADERBOARD_ROWS,
    Hyperparameters,
    SearchResult,
    has_fixed_hyperparameters,
)
from kernmill_solver.model_selection.learned_kernels import resolve_learned_scales
from kernmill_solver.model_selection.parameter_grid import ParameterGrid, build_parameter_grid
from kernmill_solver.model_selection.splits import make_job_splits, sample_stratified_rows
from kernmill_solver.model_selection.successive_halving import SuccessiveHalving
from kernmill_solver.model_selection.view_selection import drop_uninformative_views
from kernmill_solver.spec import KernelSpec
from kernmill_solver.training_data.training_set import TrainingSet

_N_FINALISTS = 3
# With more classes, a kernel combination is slow, and is refined only if it won the screening.
_MAX_CLASSES_FOR_COMBINATIONS = 32
_REFINEMENT_C_FACTORS = (4, 0.25)


def screen_candidates(
    training_set: TrainingSet, kernel_options: list[list[KernelSpec]], context: ExecutionContext
) -> SearchResult:
    """Run successive halving on all candidates: on a sample, unless the spec has a grid."""
    if training_set.spec.kernels and len(kernel_options) == 1:
        kernels = resolve_learned_scales(
            training_set, kernel_options[0], context.with_progress(0, 0)
        )
        training_set, kernel_options = training_set.with_spec(kernels=kernels), [kernels]
        if has_fixed_hyperparameters(training_set.spec):
            fixed = Hyperparameters.from_kernels(training_set, kernels)
            return SearchResult(fixed, timed_out=context.is_expired)
    sample = training_set
    if not training_set.spec.search.has_grid:
        n_rows = training_set.job.screening_rows
        sample = _sample_rows(_select_largest_classes(training_set), n_rows)
    halving = _create_halving(sample)
    if halving is None:  # No row can be held out, so use the middle of the grid.
        candidates = build_parameter_grid(training_set, kernel_options[0]).paths[0].candidates
        return SearchResult(candidates[len(candidates) // 2].hyperparameters)
    job = training_set.job
    # A baseline's search has other options, and must keep their views.
    if job.view_groups and not job.spec.kernels and kernel_options == job.list_kernel_options():
        kernel_options = drop_uninformative_views(
            sample, kernel_options, context.with_progress(0, 0)
        )
    n_options = len(kernel_options)
    for index, kernels in enumerate(kernel_options):
        # Not `context.is_expired`: the result store can still supply results after the deadline.
        if halving.timed_out:
            break
        option_context = context.with_progress(index / n_options, (index + 1) / n_options)
        _evaluate_grid(halving, build_parameter_grid(sample, kernels), option_context)
        leaderboard = halving.build_leaderboard() if option_context.shows_leaderboard else None
        option_context.report_progress(1, leaderboard)
    best = halving.best_candidate
    assert best is not None
    if not best.n_folds:  # Nothing was scored, so use the middle of the grid.
        best = halving.candidates[len(halving.candidates) // 2]
    include_combinations = (
        training_set.targets.n_classes <= _MAX_CLASSES_FOR_COMBINATIONS
        or not best.hyperparameters.is_single_kernel
    )
    return SearchResult(
        best.hyperparameters,
        halving.build_leaderboard(),
        halving.timed_out,
        _select_finalists(halving, include_combinations),
        halving.find_best_single_kernel(),
    )


def refine_finalists(
    training_set: TrainingSet, screening: SearchResult, context: ExecutionContext
) -> SearchResult:
    """Re-evaluate the finalists on one split of more rows, where the best kernel and `C` differ."""
    config = training_set.job.config
    sample = _sample_rows(training_set, config.refinement_rows)
    halving = _create_halving(sample, max_splits=1)
    if halving is None:
        return screening
    paths = []
    for finalist in screening.finalists:
        kernels = sample.kernel_builder.build_kernel_set(finalist.kernels, finalist.normalize)
        paths.append(RegularizationPath.from_grid(kernels, finalist, [finalist.C]))
    halving.evaluate_paths(paths, context.with_progress(0, 0.6), threaded=False)
    if halving.best_candidate is None or not halving.best_candidate.n_folds:
        return replace(screening, timed_out=halving.timed_out)
    # The best C depends on the rows per class pair, so retune it only if those have doubled.
    class_ratio = max(1, sample.targets.n_classes / config.screening_classes)
    has_doubled = len(sample.targets) > 2 * training_set.job.screening_rows * class_ratio
    if has_doubled and training_set.spec.C is None:
        winners = (halving.best_candidate.hyperparameters, halving.find_best_single_kernel())
        neighbors = [
            RegularizationPath.from_grid(path.kernels, finalist, [finalist.C * factor])
            for path, finalist in zip(paths, screening.finalists, strict=True)
            if finalist in winners
            for factor in _REFINEMENT_C_FACTORS
        ]
        halving.evaluate_paths(neighbors, context.with_progress(0.6, 1), threaded=False)
    return SearchResult(
        halving.best_candidate.hyperparameters,
        (halving.build_leaderboard() + screening.leaderboard)[:MAX_LEADERBOARD_ROWS],
        halving.timed_out,
        best_single_kernel=halving.find_best_single_kernel(),
    )


def _evaluate_grid(
    halving: SuccessiveHalving, grid: ParameterGrid, context: ExecutionContext
) -> None:
    """Evaluate all paths, or the middle three automatic gammas and more while an end is best."""
    paths = grid.paths
    if not grid.is_automatic_gamma:
        halving.evaluate_paths(paths, context)
        return
    low, high = len(paths) // 2 - 1, len(paths) // 2 + 1
    halving.evaluate_paths(paths[low : high + 1], context.with_progress(0, 0.7))
    while not halving.timed_out:
        best = max(
            range(low, high + 1),
            key=lambda index: max(candidate.rank for candidate in paths[index].candidates),
        )
        if best == low and low > 0:
            low = next_index = low - 1
        elif best == high and high < len(paths) - 1:
            high = next_index = high + 1
        else:
            return
        halving.evaluate_paths([paths[next_index]], context.with_progress(0.7, 1))


def _select_finalists(
    halving: SuccessiveHalving, include_combinations: bool
) -> list[Hyperparameters]:
    """Return the best candidate of each of the top regularization paths."""
    best_by_path: dict[tuple[int, float], Hyperparameters] = {}
    for candidate in halving.rank_candidates():
        values = candidate.hyperparameters
        if include_combinations or values.is_single_kernel:
            best_by_path.setdefault((id(values.kernels), values.p), values)
    return list(best_by_path.values())[:_N_FINALISTS]


def _sample_rows(training_set: TrainingSet, n_rows: int) -> TrainingSet:
    if len(training_set.targets) <= n_rows:
        return training_set
    min_per_class = training_set.job.config.min_sampled_rows_per_class
    seed = training_set.spec.seed
    rows = sample_stratified_rows(training_set.targets, n_rows, min_per_class, seed)
    return training_set.select_rows(rows)


def _select_largest_classes(training_set: TrainingSet) -> TrainingSet:
    """Limit the classes, because the number of one-vs-one problems is quadratic in it."""
    max_classes = training_set.job.config.screening_classes
    if training_set.targets.n_classes <= max_classes:
        return training_set
    largest = np.argsort(-training_set.targets.sum_weights_by_class(), kind="stable")[:max_classes]
    return training_set.select_classes(np.sort(largest))


def _create_halving(
    training_set: TrainingSet, max_splits: int | None = None
) -> SuccessiveHalving | None:
    spec = training_set.spec
    splits = make_job_splits(training_set.targets, spec)[:max_splits]
    if not splits:
        return None
    return SuccessiveHalving(training_set, splits, METRICS[str(spec.search.metric)])
