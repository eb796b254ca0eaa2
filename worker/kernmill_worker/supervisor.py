"""Runs one job at a time: claims or joins it, renews the lease, and monitors the trainer.

The supervisor does no numerical work, so compiled code cannot prevent it from renewing the lease
or from killing the trainer.
"""

import logging
import time
from collections import deque
from contextlib import suppress
from typing import Any

from redis import RedisError
from sqlalchemy import RowMapping
from sqlalchemy.exc import SQLAlchemyError

from kernmill_app.core import logs
from kernmill_app.core.settings import Settings
from kernmill_app.jobs import dispatch, helper_workers, lifecycle
from kernmill_app.jobs.lifecycle import Attempt
from kernmill_app.store.db.engine import open_database, set_idle_transaction_timeout
from kernmill_app.store.db.health import check_writable
from kernmill_worker.protocol import (
    ProgressUpdate,
    SharingStarted,
    TaskFailed,
    TaskFinished,
    TaskInterrupted,
    TaskPaused,
    TaskRequest,
    TrainerCommand,
)
from kernmill_worker.roles import CoordinatorRole, HelperRole, WorkerRole
from kernmill_worker.trainer_handle import POLL_INTERVAL_SECONDS, TrainerDiedError, TrainerHandle

log = logging.getLogger(__name__)

# How many of its lost attempts a worker records, which bounds the size of the claim query.
MAX_LOST_ATTEMPTS = 1000

_TIME_LIMIT_DETAIL = (
    "The job was still running long after its time limit of {:g} s. "
    "Raise time_limit, or use fewer rows or kernels."
)


def compute_kill_timeout(time_limit: float) -> float:
    """Return the seconds after which a job is killed. At `time_limit` it only stops its search."""
    return 1.5 * time_limit + 30


class Supervisor:
    """Owns one trainer process, and runs jobs in it.

    Parameters
    ----------
    settings : Settings

    Attributes
    ----------
    engine : Engine
    is_stopping : bool
        Set it to requeue the running job and start no other. It is not a `threading.Event`,
        because a signal handler sets it and must not take locks.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engine = set_idle_transaction_timeout(open_database(settings), settings.lease_seconds)
        self.is_stopping = False
        self._queue = dispatch.open_queue(settings.redis_url) if settings.redis_url else None
        self._trainer = TrainerHandle(settings)
        self._lost_attempts: deque[Attempt] = deque(maxlen=MAX_LOST_ATTEMPTS)

    def close(self) -> None:
        self._trainer.kill_process()

    def check_database(self) -> None:
        """Raise unless the database is reachable and accepts writes."""
        check_writable(self.engine)

    def wait_until_ready(self) -> bool:
        """Wait for a trainer that has loaded the solver. Return False once `is_stopping` is set."""
        while not self.is_stopping:
            if not self._trainer.is_alive():
                self._trainer.kill_process()
                self._trainer = TrainerHandle(self.settings)
            try:
                if self._trainer.poll_ready():
                    return True
            except TrainerDiedError as error:
                log.error("The trainer died while starting: %s", error)
                time.sleep(1)
        return False

    def run_job(self, job_id: str | None = None) -> bool:
        """Claim and run the job `job_id`, or the next queued job. Return False if there is none."""
        if not self.wait_until_ready():
            return False
        job = lifecycle.claim_job(
            self.engine, self.settings.lease_seconds, job_id, self._lost_attempts
        )
        if job is None:
            return False
        log.info("Job %s started, attempt %d", job["id"], job["attempts"])
        role = CoordinatorRole(self.engine, self._queue, self.settings, Attempt.from_job(job))
        self._run_task(role, job)
        return True

    def join_job(self, job_id: str | None = None) -> bool:
        """Compute subtasks of the job `job_id`, or of any. Return False if none accepts helpers."""
        if not self.wait_until_ready():
            return False
        acquired = helper_workers.acquire_lease(self.engine, self.settings, job_id)
        if acquired is None:
            return False
        lease, job = acquired
        log.info("Job %s gained a helper worker", job["id"])
        self._run_task(HelperRole(self.engine, self.settings, lease), job)
        return True

    def _run_task(self, role: WorkerRole, job: RowMapping) -> None:
        self._trainer.start_task(TaskRequest(role.lease, dict(job)))
        try:
            with logs.bind_log_fields(job=job["id"], attempt=job["attempts"]):
                self._monitor_task(role, job)
        except TrainerDiedError as error:
            log.error("Job %s lost its trainer: %s", job["id"], error)
            self._record_loss(role, str(error))

    def _record_loss(self, role: WorkerRole, cause: str) -> None:
        if isinstance(role, CoordinatorRole):
            self._lost_attempts.append(role.lease)
        role.record_loss(cause)

    def _monitor_task(self, role: WorkerRole, job: RowMapping) -> None:
        """Handle the trainer's messages and renew the lease, until the task ends or must stop."""
        trainer, lease_seconds = self._trainer, self.settings.lease_seconds
        start_time = last_check_time = last_renewal_time = time.monotonic()
        pending_progress: dict[str, Any] | None = None
        is_sharing = False
        preemption_timer, suspension_timer = _ValueTimer(), _ValueTimer()
        while not self.is_stopping:
            match trainer.receive_message():
                case TaskFinished():
                    return role.record_completion()
                case TaskPaused():
                    return role.record_pause()
                case TaskFailed(code, detail):
                    return role.record_failure(code, detail)
                case TaskInterrupted(cause):
                    return self._record_loss(role, cause)
                case ProgressUpdate(progress):
                    pending_progress = progress
                case SharingStarted():
                    is_sharing = True
                    if self._queue is not None and self.settings.workers_per_job > 1:
                        dispatch.request_helper(self._queue, job["id"])
            now = time.monotonic()
            if now - last_check_time < POLL_INTERVAL_SECONDS:
                continue
            last_check_time = now
            if suspension_timer.measure_duration(trainer.is_suspended()) > lease_seconds:
                trainer.kill_process()
                raise TrainerDiedError("its process was suspended for longer than the lease")
            if now - start_time > compute_kill_timeout(job["time_limit"]):
                trainer.kill_process()
                detail = _TIME_LIMIT_DETAIL.format(job["time_limit"])
                return role.record_failure("time_limit", detail)
            try:
                if pending_progress is not None or now - last_renewal_time > lease_seconds / 4:
                    is_current = role.renew_lease(pending_progress)
                    pending_progress, last_renewal_time = None, now
                else:
                    is_current = role.is_current()
                can_yield = is_sharing and now - start_time > role.time_slice_seconds
                preempting_job_id = self._find_preempting_job(role) if can_yield else None
            except SQLAlchemyError as error:
                # The task continues, because the database may recover before it ends.
                log.warning("Job %s could not renew its lease: %s", job["id"], error)
                continue
            # This is 0 when the job is first seen, so that an idle worker can still claim it.
            waited_seconds = preemption_timer.measure_duration(preempting_job_id)
            if not is_current or waited_seconds > role.yield_timeout_seconds:
                trainer.cancel_task()
                return role.release_lease()
            trainer.set_command(TrainerCommand.YIELD if waited_seconds else TrainerCommand.CONTINUE)
        trainer.kill_process()
        role.release_lease()

    def _find_preempting_job(self, role: WorkerRole) -> str | None:
        """Return a job to yield to. During a Redis outage there is none, since none could start."""
        job_id = helper_workers.find_preempting_job(self.engine, role.lease)
        with suppress(RedisError):
            if job_id is not None and (self._queue is None or self._queue.count):
                return job_id
        return None


class _ValueTimer:
    """Measures how long a polled value has been unchanged."""

    def __init__(self) -> None:
        self._value: object = None
        self._change_time = 0.0

    def measure_duration(self, value: object) -> float:
        """Return the seconds since `value` was first polled, or 0 if it is new or falsy."""
        if not value or value != self._value:
            self._value, self._change_time = value, time.monotonic()
            return 0.0
        return time.monotonic() - self._change_time
