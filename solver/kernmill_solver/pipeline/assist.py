"""The entry point of a helper worker, which computes subtasks for a job's coordinator."""

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.subtasks import map_subtasks, run_unclaimed_subtasks
from kernmill_solver.evaluation.scoring import build_fold_subtask
from kernmill_solver.model_selection.fitting import CALIBRATION_TIME_FRACTION, ModelFitter
from kernmill_solver.model_selection.hyperparameters import has_fixed_hyperparameters
from kernmill_solver.model_selection.nested_cv import NestedCrossValidation
from kernmill_solver.spec import JobSpec
from kernmill_solver.training_data.config import DEFAULT_TRAINING_CONFIG, TrainingConfig
from kernmill_solver.training_data.resolved_job import resolve_job
from kernmill_solver.training_data.views import TableLoader


def is_distributable(spec: JobSpec) -> bool:
    """Return whether the job has a search or outer folds to divide among workers."""
    return spec.evaluate == "cv" or not has_fixed_hyperparameters(spec)


def assist_job(
    spec: JobSpec,
    load_table: TableLoader,
    context: ExecutionContext,
    config: TrainingConfig = DEFAULT_TRAINING_CONFIG,
) -> None:
    """Compute and store the subtasks that `train_model` needs, until none is unclaimed.

    Whole outer folds come first, because processes within one search often wait for each other.

    Parameters
    ----------
    spec : JobSpec
    load_table : callable
        Maps a dataset id to its table.
    context : ExecutionContext
        A root context with the job's result store.
    config : TrainingConfig
    """
    cv = NestedCrossValidation(resolve_job(spec, load_table, config=config), context)
    fold_subtask = build_fold_subtask(cv)
    folds = range(len(cv.scored_splits) if spec.evaluate == "cv" else 0)
    evaluation_context = context.with_progress(0, 1, "evaluate")
    # Start at the last fold, whose search is not the one that the coordinator is running.
    run_unclaimed_subtasks(fold_subtask, folds[:0:-1], evaluation_context)
    if cv.calibrates_on_first_fold:
        # The coordinator fits fold 0 first, so the final fit can run in parallel with it.
        _run_final_fit(cv, context)
    run_unclaimed_subtasks(fold_subtask, folds[:1], evaluation_context)
    cv.run_final_search(context)
    map_subtasks(fold_subtask, folds, evaluation_context)
    if (cv.job.spec.probability or cv.job.spec.intervals) and not cv.calibrates_on_first_fold:
        # The coordinator calibrates first, so take the two steps in the opposite order.
        fitter = _run_final_fit(cv, context)
        calibration_context = context.with_progress(0, 1, "calibrate")
        if not fitter.can_calibrate_in_sample:
            fitter.score_inner_folds(
                calibration_context.with_time_fraction(CALIBRATION_TIME_FRACTION)
            )


def _run_final_fit(cv: NestedCrossValidation, context: ExecutionContext) -> ModelFitter:
    best = cv.run_final_search(context).best
    fitter = ModelFitter(cv.training_set, best)
    fitter.solve_if_unclaimed(context)
    return fitter
