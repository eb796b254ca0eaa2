"""The trainer's end of `kernmill_worker.protocol` while a task runs."""

import threading
import time
from collections.abc import Callable
from ctypes import c_byte
from multiprocessing.connection import Connection as Pipe
from typing import Any

from kernmill_app.jobs.lifecycle import SupersededError
from kernmill_solver.common.progress import GapTrace, Progress
from kernmill_worker.protocol import ProgressUpdate, TrainerCommand, TrainerMessage

REPORT_INTERVAL_SECONDS = 0.1


class ProgressReporter:
    """A task's progress callback, which sends progress to the supervisor and raises on a cancel.

    Parameters
    ----------
    pipe : multiprocessing.connection.Connection
    command : ctypes.c_byte
        The `TrainerCommand` in shared memory.

    Attributes
    ----------
    on_report : callable
        Called after each progress message, so at most once in `REPORT_INTERVAL_SECONDS`.
    """

    def __init__(self, pipe: Pipe, command: c_byte) -> None:
        self.on_report: Callable[[], object] = lambda: None
        self._pipe = pipe
        self._command = command
        self._send_lock = threading.Lock()
        self._next_report_time = 0.0
        self._leaderboard: list[dict[str, Any]] | None = None
        self._gap_trace = GapTrace()

    def __call__(self, progress: Progress) -> None:
        self.check_cancelled()
        self._leaderboard = progress.leaderboard or self._leaderboard
        self._gap_trace.record_progress(progress)
        if time.monotonic() >= self._next_report_time:
            self._next_report_time = time.monotonic() + REPORT_INTERVAL_SECONDS
            self.send_message(ProgressUpdate(self.serialize_progress(progress)))
            self.on_report()

    @property
    def is_yield_requested(self) -> bool:
        return self._command.value == TrainerCommand.YIELD

    def check_cancelled(self) -> None:
        if self._command.value == TrainerCommand.CANCEL:
            raise SupersededError

    def serialize_progress(self, progress: Progress) -> dict[str, Any]:
        """Return the job's `progress` JSON. Its keys are stored, and are part of the API."""
        return {
            "stage": progress.stage,
            "fraction": progress.fraction,
            "remaining_seconds": progress.remaining_seconds,
            "objective": progress.objective,
            "duality_gap": progress.duality_gap,
            "leaderboard": self._leaderboard,
            "convergence": self._gap_trace.points,
        }

    def send_message(self, message: TrainerMessage) -> None:
        with self._send_lock:
            self._pipe.send(message)
