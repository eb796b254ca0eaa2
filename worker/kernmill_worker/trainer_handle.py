"""The supervisor's handle on its trainer, a child process that is reused between jobs."""

import os
import signal
import time
from contextlib import suppress
from typing import Any

from kernmill_app.core.settings import Settings
from kernmill_worker import processes
from kernmill_worker.protocol import TaskOutcome, TaskRequest, TrainerCommand, TrainerMessage

POLL_INTERVAL_SECONDS = 0.2
CANCEL_TIMEOUT_SECONDS = 1.0


class TrainerDiedError(Exception):
    """The trainer process has exited or was killed. The message gives the cause."""


def _run_trainer(*args: Any) -> None:
    from kernmill_worker.trainer.main import main  # It loads Numba, so only the child imports it.

    main(*args)


class TrainerHandle:
    """Starts a trainer process, and communicates with it as the `protocol` module describes."""

    def __init__(self, settings: Settings) -> None:
        self._pipe, child_pipe = processes.SPAWN_CONTEXT.Pipe()
        self._command = processes.SPAWN_CONTEXT.RawValue("b", TrainerCommand.CONTINUE)
        self._process = processes.start_process(_run_trainer, settings, child_pipe, self._command)
        child_pipe.close()
        self._is_ready = False

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def is_suspended(self) -> bool:
        """Return whether a signal has stopped the process. macOS reports it from Python 3.13 on."""
        with suppress(ChildProcessError, AttributeError):
            flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            return os.waitid(os.P_PID, self._process.pid or 0, flags) is not None
        return False

    def poll_ready(self) -> bool:
        """Return whether `TrainerReady` has arrived, waiting up to `POLL_INTERVAL_SECONDS`."""
        if not self._is_ready:
            self._is_ready = self.receive_message() is not None
        return self._is_ready

    def start_task(self, request: TaskRequest) -> None:
        self.set_command(TrainerCommand.CONTINUE)
        with suppress(OSError):  # If the trainer has died, `receive_message` raises.
            self._pipe.send(request)

    def set_command(self, command: TrainerCommand) -> None:
        self._command.value = command

    def receive_message(self) -> TrainerMessage | None:
        """Return the next message, or None after `POLL_INTERVAL_SECONDS`."""
        try:
            return self._pipe.recv() if self._pipe.poll(POLL_INTERVAL_SECONDS) else None
        except (EOFError, OSError):
            self._process.join(1)
            self.kill_process()
            raise TrainerDiedError(_describe_exit(self._process.exitcode or 0)) from None

    def cancel_task(self) -> None:
        """Cancel the task, and kill the process if it runs on for `CANCEL_TIMEOUT_SECONDS`."""
        self.set_command(TrainerCommand.CANCEL)
        deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if isinstance(self.receive_message(), TaskOutcome):
                return
        self.kill_process()

    def kill_process(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _describe_exit(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "its process was killed, as happens when memory runs out"
    return f"its process ended with {'signal' if exit_code < 0 else 'status'} {abs(exit_code)}"
