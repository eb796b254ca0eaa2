"""Runs a function with a large input in a subprocess.

The subprocess shares neither memory nor the GIL with the API process, releases all its memory
on exit, and is the only process to end if it runs out of memory.
"""

import multiprocessing
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from kernmill_app.core.cancellation import raise_if_cancelled
from kernmill_solver.common.limits import make_too_large_error

Result = TypeVar("Result")

_CANCELLATION_POLL_SECONDS = 0.1

# The first call starts a fork server, which imports these modules once for all children.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["kernmill_app.preload"])


def run_in_subprocess(function: Callable[..., Result], *args: Any) -> Result:
    """Return `function(*args)`, computed in a child process, or raise its exception.

    Under `run_cancellable`, cancellation kills the child. If the child runs out of memory, this
    raises an `InputError` with the code `too_large`.
    """
    receiver, sender = _context.Pipe(duplex=False)
    # The parent owns the child's temporary files, which a killed child could not remove.
    with receiver, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        arguments = (sender, directory, function, args)
        child = _context.Process(target=_run_child, args=arguments, daemon=True)
        with sender:
            child.start()
        try:
            while not receiver.poll(_CANCELLATION_POLL_SECONDS):
                raise_if_cancelled()
            # No `join`: the child's exit is slow, and the fork server reaps it.
            result, error = receiver.recv()
        except EOFError:
            child.join()
            result, error = None, _build_exit_error(function, child.exitcode)
        except CancelledError:
            child.kill()
            child.join()
            raise
    if isinstance(error, MemoryError):
        raise make_too_large_error("The server ran out of memory on this input")
    if error is not None:
        raise error
    return result


def _build_exit_error(function: Callable[..., Any], exit_code: int | None) -> Exception:
    # The OOM killer sends SIGKILL, and native readers abort when an allocation fails.
    if exit_code in (-signal.SIGKILL, -signal.SIGABRT):
        return MemoryError()
    return RuntimeError(f"{function.__name__} exited with code {exit_code}")


def _run_child(
    sender: Connection, directory: str, function: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    attach_to_parent_process()
    tempfile.tempdir = directory
    with suppress(OSError):  # The OOM killer then selects this process first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    message: tuple[Any, Exception | None]
    try:
        message = function(*args), None
    except Exception as error:
        error.add_note(traceback.format_exc())
        message = None, error
    sender.send(message)


def attach_to_parent_process() -> None:
    """Make this process ignore SIGINT, and exit when its parent process exits."""
    # Ctrl-C signals the entire process group. The parent stops its children in order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_wait_for_parent_and_exit, daemon=True).start()


def _wait_for_parent_and_exit() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()  # Returns even when the parent is killed by SIGKILL.
        os._exit(1)
