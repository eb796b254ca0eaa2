"""A worker's two roles in a job, and the database update that each makes for each task outcome."""

import logging
import math
from dataclasses import dataclass
from typing import Any, ClassVar

from rq import Queue
from sqlalchemy import Engine

from kernmill_app.core.settings import Settings
from kernmill_app.jobs import dispatch, helper_workers, lifecycle
from kernmill_app.jobs.helper_workers import HelperLease
from kernmill_app.jobs.lifecycle import Attempt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CoordinatorRole:
    """The worker that claimed the job, whose task outcome determines the job's state.

    Attributes
    ----------
    time_slice_seconds : float
        How long the worker runs before it yields to a queued job.
    yield_timeout_seconds : float
        How long it may then take to finish a subtask. It is infinite, so no work is discarded.
    """

    engine: Engine
    queue: Queue | None
    settings: Settings
    lease: Attempt
    yield_timeout_seconds: ClassVar[float] = math.inf

    @property
    def time_slice_seconds(self) -> float:
        return self.settings.turn_seconds

    def is_current(self) -> bool:
        return lifecycle.is_current(self.engine, self.lease)

    def renew_lease(self, progress: dict[str, Any] | None) -> bool:
        return lifecycle.renew_lease(self.engine, self.lease, self.settings.lease_seconds, progress)

    def release_lease(self) -> None:
        lifecycle.release_job(self.engine, self.lease)

    def record_completion(self) -> None:
        """Do nothing: the trainer ended the job in the transaction that stored its output."""

    def record_pause(self) -> None:
        job = lifecycle.pause_job(self.engine, self.lease)
        if job is not None and self.queue is not None:
            dispatch.try_push_job(self.queue, job)

    def record_failure(self, code: str, detail: str) -> None:
        lifecycle.mark_failed(self.engine, self.lease, code, detail)

    def record_loss(self, cause: str) -> None:
        lifecycle.record_loss(self.engine, self.lease, self.settings.max_attempts, cause)


@dataclass(frozen=True)
class HelperRole:
    """A helper worker, with the interface of `CoordinatorRole`. It never changes a job's status."""

    engine: Engine
    settings: Settings
    lease: HelperLease
    time_slice_seconds: ClassVar[float] = 0.0
    yield_timeout_seconds: ClassVar[float] = 1.0

    def is_current(self) -> bool:
        return helper_workers.is_current(self.engine, self.lease)

    def renew_lease(self, progress: dict[str, Any] | None) -> bool:
        return helper_workers.renew_lease(self.engine, self.lease, self.settings.lease_seconds)

    def release_lease(self) -> None:
        helper_workers.release_lease(self.engine, self.lease)

    def record_completion(self) -> None:
        helper_workers.close_to_helpers(self.engine, self.lease.attempt)
        self.release_lease()

    def record_pause(self) -> None:
        self.release_lease()

    def record_failure(self, code: str, detail: str) -> None:
        self.record_loss(detail)

    def record_loss(self, cause: str) -> None:
        log.warning("Job %s lost a helper worker: %s", self.lease.attempt.job_id, cause)
        helper_workers.expire_lease(self.engine, self.lease)


WorkerRole = CoordinatorRole | HelperRole
