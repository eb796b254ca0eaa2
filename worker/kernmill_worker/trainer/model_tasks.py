"""The tasks that run a stored model on a stored dataset: importance and evaluation."""

import logging
import time
from collections.abc import Callable
from typing import Any

from kernmill_app.jobs import lifecycle
from kernmill_app.jobs.evaluation import evaluate_on_dataset
from kernmill_app.jobs.importance import compute_importance
from kernmill_app.jobs.lifecycle import Attempt
from kernmill_app.store.repositories import models
from kernmill_solver.common.progress import Progress
from kernmill_solver.explain.explainer import Explainer
from kernmill_solver.model.model import Model
from kernmill_worker.trainer.task_context import TaskContext

log = logging.getLogger(__name__)


def run_importance_task(context: TaskContext, attempt: Attempt) -> None:
    spec = context.job["spec"]

    def compute_result(model: Model) -> dict[str, Any]:
        permutations = compute_importance(
            context.engine,
            model,
            spec["dataset"],
            spec["metric"],
            spec["repeats"],
            monitor=lambda _: context.reporter.check_cancelled(),
        )
        return Explainer(model).rank_features(permutations) | {"next": None}

    _run_model_task(context, attempt, "importance", compute_result)


def run_evaluation_task(context: TaskContext, attempt: Attempt) -> None:
    dataset_id = context.job["spec"]["dataset"]

    def compute_result(model: Model) -> dict[str, Any]:
        check_cancelled = context.reporter.check_cancelled
        return evaluate_on_dataset(context.engine, model, dataset_id, check_cancelled)

    _run_model_task(context, attempt, "evaluate", compute_result)


def _run_model_task(
    context: TaskContext,
    attempt: Attempt,
    stage: str,
    compute_result: Callable[[Model], dict[str, Any]],
) -> None:
    """Load the job's model, and store what `compute_result` returns as the job's result."""
    engine, model_id = context.engine, context.job["spec"]["model"]
    context.tables.evict_except(())
    start_time = time.perf_counter()
    model = context.call_with_retry(
        lambda: models.load_model(engine, models.get_metadata(engine, model_id))
    )
    load_end_time = time.perf_counter()
    context.reporter(Progress(stage, 0.0))
    result = {"model": model_id, **context.call_with_retry(compute_result, model)}
    timings = {"load": load_end_time - start_time, stage: time.perf_counter() - load_end_time}

    def store_result() -> None:
        progress = context.reporter.serialize_progress(Progress("done", 1.0))
        with engine.begin() as connection:
            lifecycle.mark_succeeded(
                connection, attempt, result=result, progress=progress, timings=timings
            )

    context.call_with_retry(store_result)
    log.info("Job %s succeeded", attempt.job_id)
