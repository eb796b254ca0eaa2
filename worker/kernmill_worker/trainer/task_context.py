"""The resources that the trainer process passes to the task of each job kind."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import Engine
from sqlalchemy.exc import OperationalError

from kernmill_app.core.settings import Settings
from kernmill_worker.trainer.job_tables import JobTables
from kernmill_worker.trainer.reporter import ProgressReporter

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# How long a job waits for a store that is unavailable or full, in multiples of the lease.
STORE_TIMEOUT_LEASES = 3
RETRY_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class TaskContext:
    """The resources of one task.

    Attributes
    ----------
    settings : Settings
    engine : Engine
    scratch_engine : Engine
        For subtask results. Its commits are not durable.
    tables : JobTables
    reporter : ProgressReporter
    job : dict
        The job's row.
    """

    settings: Settings
    engine: Engine
    scratch_engine: Engine
    tables: JobTables
    reporter: ProgressReporter
    job: dict[str, Any]

    def call_with_retry(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(*args)`, retrying while the store is unavailable or full."""
        deadline = None
        while True:
            try:
                return function(*args)
            except (OperationalError, OSError) as error:
                now = time.monotonic()
                deadline = deadline or now + STORE_TIMEOUT_LEASES * self.settings.lease_seconds
                if now >= deadline:
                    raise
                cause = getattr(error, "orig", error)
                log.warning("Job %s waits for the store: %s", self.job["id"], cause)
            time.sleep(RETRY_INTERVAL_SECONDS)
            self.reporter.check_cancelled()
