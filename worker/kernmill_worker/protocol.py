"""The commands and messages that a supervisor and its trainer process exchange.

Over a pipe, the trainer sends `TrainerReady` once. For each `TaskRequest` that it then receives, it
sends any number of `ProgressUpdate` and `SharingStarted` messages, and exactly one `TaskOutcome`.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from kernmill_app.jobs.helper_workers import HelperLease
from kernmill_app.jobs.lifecycle import Attempt


class TrainerCommand(IntEnum):
    """Controls the running task. It is in shared memory, so reading it needs no system call."""

    CONTINUE = 0
    YIELD = 1  # Stop before the next subtask.
    CANCEL = 2  # Stop at the next progress report.


class TaskRequest(NamedTuple):
    """Run the job whose row is `job`, as its coordinator or as a helper according to `lease`."""

    lease: Attempt | HelperLease
    job: dict[str, Any]


@dataclass(frozen=True)
class TrainerReady:
    """The trainer has compiled or loaded the solver."""


@dataclass(frozen=True)
class ProgressUpdate:
    """A new value for the job's `progress` JSON."""

    progress: dict[str, Any]


@dataclass(frozen=True)
class SharingStarted:
    """The task now stores its subtask results, so it can accept helpers and can yield."""


@dataclass(frozen=True)
class TaskFinished:
    """The task completed, or stopped because its lease was no longer current."""


@dataclass(frozen=True)
class TaskPaused:
    """The task stopped after `TrainerCommand.YIELD`."""


@dataclass(frozen=True)
class TaskFailed:
    """The task raised an error that a retry would repeat. The fields become the job's `error`."""

    code: str
    detail: str


@dataclass(frozen=True)
class TaskInterrupted:
    """The task raised a storage error. This counts as a worker loss, so the job may be retried."""

    cause: str


TaskOutcome = TaskFinished | TaskPaused | TaskFailed | TaskInterrupted
TrainerMessage = TrainerReady | ProgressUpdate | SharingStarted | TaskOutcome
