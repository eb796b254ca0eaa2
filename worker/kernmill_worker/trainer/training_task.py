"""The task of a training job: load the tables, fit, run the gate, and store the model."""

import logging
import time
from functools import partial

from kernmill_app.jobs import helper_workers, lifecycle
from kernmill_app.jobs.helper_workers import HelperLease
from kernmill_app.jobs.lifecycle import Attempt
from kernmill_app.jobs.submission import fetch_dataset_hashes
from kernmill_app.jobs.subtasks import SubtaskRepository
from kernmill_app.store.repositories import models
from kernmill_solver.common.progress import Progress
from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.model.model import Model
from kernmill_solver.pipeline.assist import assist_job, is_distributable
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.spec import JobSpec, parse_spec
from kernmill_worker.protocol import SharingStarted
from kernmill_worker.trainer import promotion
from kernmill_worker.trainer.result_store import DatabaseResultStore
from kernmill_worker.trainer.task_context import TaskContext

log = logging.getLogger(__name__)


def run_training_task(context: TaskContext, attempt: Attempt) -> None:
    """Train as the job's coordinator, and store the model."""
    engine, load_table = context.engine, context.tables.load_table
    spec = _prepare_spec(context)
    start_time = time.perf_counter()
    hashes = context.call_with_retry(fetch_dataset_hashes, engine, spec)
    for dataset_id in hashes:
        context.call_with_retry(load_table, dataset_id)
    load_end_time = time.perf_counter()
    result_store, earlier_seconds = None, 0.0
    if is_distributable(spec):
        result_store, earlier_seconds = _open_result_store(context, attempt)
    try:
        model = train_model(spec, load_table, context.reporter, result_store, earlier_seconds)
    finally:
        _log_subtask_counts(attempt.job_id, result_store)
    train_end_time = time.perf_counter()
    timings = {
        "load": load_end_time - start_time,
        "train": earlier_seconds + train_end_time - load_end_time,
    }
    pending_promotion = None
    if spec.promote:
        pending_promotion = context.call_with_retry(
            promotion.run_gate, engine, spec.promote, model, load_table
        )
        timings["gate"] = time.perf_counter() - train_end_time
    training_hashes = {
        dataset_id: hashes[dataset_id] for dataset_id in spec.list_training_dataset_ids()
    }
    context.call_with_retry(
        _store_model, context, attempt, model, training_hashes, timings, pending_promotion
    )


def run_helper_task(context: TaskContext, lease: HelperLease) -> None:
    """Compute subtasks of a training job that another worker has claimed."""
    spec, reporter = _prepare_spec(context), context.reporter
    reporter.send_message(SharingStarted())
    repository = SubtaskRepository(context.scratch_engine, lease)
    result_store = DatabaseResultStore(
        repository, context.job["elapsed_seconds"], 0, lambda: reporter.is_yield_requested
    )
    execution_context = ExecutionContext.create_root(
        lambda _: reporter.check_cancelled(),
        spec.time_limit,
        result_store,
        result_store.elapsed_seconds,
    )
    try:
        assist_job(
            spec, partial(context.call_with_retry, context.tables.load_table), execution_context
        )
    finally:
        _log_subtask_counts(lease.attempt.job_id, result_store)


def _prepare_spec(context: TaskContext) -> JobSpec:
    """Parse the job's spec, and release the previous job's tables unless it names them."""
    job = context.job
    spec = parse_spec(job["spec"]).model_copy(update={"time_limit": job["time_limit"]})
    context.tables.evict_except(spec.list_dataset_ids())
    return spec


def _open_result_store(context: TaskContext, attempt: Attempt) -> tuple[DatabaseResultStore, float]:
    """Return the result store, and the seconds that earlier claims spent on stored subtasks."""
    repository, reporter = SubtaskRepository(context.scratch_engine, attempt), context.reporter
    earlier_seconds = None
    if attempt.claim_number > 1:
        earlier_seconds = context.call_with_retry(repository.get_elapsed_seconds)
    delay_seconds = context.settings.share_after_seconds if earlier_seconds is None else 0

    def start_sharing() -> None:
        remaining_seconds = context.job["time_limit"] - result_store.elapsed_seconds
        helper_workers.open_to_helpers(context.engine, attempt, remaining_seconds)
        reporter.send_message(SharingStarted())

    def should_yield() -> bool:
        # Every time slice must store a result, or the job might never finish.
        return reporter.is_yield_requested and result_store.stored_count > 0

    earlier_seconds = earlier_seconds or 0.0
    result_store = DatabaseResultStore(
        repository, earlier_seconds, delay_seconds, should_yield, start_sharing
    )
    reporter.on_report = result_store.flush_if_due
    return result_store, earlier_seconds


def _log_subtask_counts(job_id: str, result_store: DatabaseResultStore | None) -> None:
    if result_store is not None and result_store.read_count + result_store.stored_count:
        log.info("Job %s %s", job_id, result_store.format_summary())


def _store_model(
    context: TaskContext,
    attempt: Attempt,
    model: Model,
    hashes: dict[str, str],
    timings: dict[str, float],
    pending_promotion: promotion.PendingPromotion | None,
) -> None:
    """Safe to retry: after an unacknowledged earlier commit, this raises `SupersededError`."""
    solution, job = model.metadata.solution, context.job
    progress = Progress("done", 1.0, solution.objective, solution.duality_gap)
    with models.store_model(context.engine, model, hashes, job["id"]) as (connection, model_id):
        gate = None
        if pending_promotion is not None:
            gate = promotion.apply_gate_result(connection, pending_promotion, job, model_id)
        lifecycle.mark_succeeded(
            connection,
            attempt,
            model=model_id,
            progress=context.reporter.serialize_progress(progress),
            timings=timings,
            gate=gate,
        )
    log.info("Job %s succeeded with %s", job["id"], model_id)
