"""Recovers jobs after a worker has died, or after Redis has lost its data.

Every API process runs one reconciler. Each repair is a conditional update, so they do not conflict.
"""

import logging
import math
import threading
import time

from redis import RedisError
from rq import Queue
from sqlalchemy import Engine

from kernmill_app.core.settings import Settings
from kernmill_app.jobs import dispatch, helper_workers, lifecycle, subtasks
from kernmill_app.store.blobs import storage
from kernmill_solver.warmup import is_cold

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0
BLOB_CLEANUP_INTERVAL_SECONDS = 3600
# `is_cold` stays true if compilation fails, and must not suppress the warning indefinitely.
MAX_COMPILE_SECONDS = 900
NO_WORKER_WARNING = (
    "No worker has started a job for {seconds:g} s, and none is running. Queued jobs start once a "
    "worker is available, which for a newly installed one is after it has compiled the solver. "
    "Check that one is running, that it reaches the API's KERNMILL_DATABASE_URL and "
    "KERNMILL_REDIS_URL, and its log."
)


class StallMonitor:
    """Warns, in the log and on queued jobs, when no worker starts one for `timeout_seconds`.

    Time during which this installation compiles the solver is not counted, because its workers
    wait for the compilation.
    """

    def __init__(self, engine: Engine, timeout_seconds: float) -> None:
        self._engine = engine
        self._timeout_seconds = timeout_seconds
        self._unserved_job: tuple[str, int] | None = None
        self._stall_start_time = 0.0
        self._compile_deadline = time.monotonic() + MAX_COMPILE_SECONDS

    def update_warnings(self) -> None:
        job = lifecycle.find_unserved_job(self._engine)
        if job is None or job != self._unserved_job or self._is_compiling():
            self._unserved_job, self._stall_start_time = job, time.monotonic()
            lifecycle.set_queue_warning(self._engine, None)
        elif time.monotonic() - self._stall_start_time > self._timeout_seconds:
            warning = NO_WORKER_WARNING.format(seconds=self._timeout_seconds)
            if lifecycle.set_queue_warning(self._engine, warning):
                log.warning(warning)

    def _is_compiling(self) -> bool:
        return time.monotonic() < self._compile_deadline and is_cold()


def reconcile_jobs(
    engine: Engine, queue: Queue | None, settings: Settings, check_leases: bool = True
) -> None:
    """Requeue jobs whose lease has expired, and restore missing queue entries."""
    if check_leases:
        for attempt in lifecycle.list_expired_attempts(engine):
            log.warning("Job %s lost its worker", attempt.job_id)
            cause = "the worker stopped renewing its lease"
            lifecycle.record_loss(engine, attempt, settings.max_attempts, cause, if_expired=True)
    subtasks.delete_stale_rows(engine)
    if queue is None:
        return
    _restore_queue_entries(engine, queue)
    for job_id in helper_workers.list_open_job_ids(engine, settings):
        dispatch.request_helper(queue, job_id)


def _restore_queue_entries(engine: Engine, queue: Queue) -> None:
    overdue_jobs = lifecycle.list_overdue_jobs(engine)
    entry_ids = set(queue.get_job_ids()) if overdue_jobs else set()
    for job in overdue_jobs:
        if dispatch.format_entry_id(job) not in entry_ids:
            # A Redis that is out of memory or disk space serves reads, and rejects this write.
            with lifecycle.record_dispatch(engine, job) as updated_job:
                if updated_job is not None:
                    dispatch.push_job(queue, updated_job)


def run_reconciler(
    engine: Engine, queue: Queue | None, settings: Settings, stop_event: threading.Event
) -> None:
    """Reconcile every `INTERVAL_SECONDS` until `stop_event` is set."""
    last_cleanup_time, last_outage_time = -math.inf, time.monotonic()
    # No worker can renew its lease during a database outage, so expiry resumes only after this.
    grace_seconds = settings.lease_seconds / 2 + INTERVAL_SECONDS
    stall_monitor = StallMonitor(engine, settings.lease_seconds)
    while not stop_event.wait(INTERVAL_SECONDS):
        try:
            stall_monitor.update_warnings()
            check_leases = time.monotonic() - last_outage_time > grace_seconds
            reconcile_jobs(engine, queue, settings, check_leases)
            if time.monotonic() - last_cleanup_time > BLOB_CLEANUP_INTERVAL_SECONDS:
                storage.delete_orphaned_chunks(engine)
                last_cleanup_time = time.monotonic()
        except Exception as error:  # An outage must not end the thread that recovers from it.
            log.warning("Could not reconcile jobs: %s", error)
            if not isinstance(error, RedisError):
                last_outage_time = time.monotonic()
