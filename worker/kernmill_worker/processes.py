"""Child processes that exit with their parent, and are restarted when they die."""

import logging
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from kernmill_app.core.subprocesses import attach_to_parent_process

log = logging.getLogger(__name__)

# Spawned, because a fork would copy the locks of the parent's threads, and its connections.
SPAWN_CONTEXT = multiprocessing.get_context("spawn")

SHUTDOWN_TIMEOUT_SECONDS = 5


def start_process(target: Callable[..., None], *args: Any) -> BaseProcess:
    process = SPAWN_CONTEXT.Process(target=_run_child, args=(target, *args))
    process.start()
    return process


def _run_child(target: Callable[..., None], *args: Any) -> None:
    attach_to_parent_process()
    target(*args)


@contextmanager
def run_supervised(process_count: int, target: Callable[..., None], *args: Any) -> Iterator[None]:
    """Keep `process_count` processes running `target` until the block ends."""
    children = [start_process(target, *args) for _ in range(process_count)]
    stop_event = threading.Event()

    def restart_dead_children() -> None:
        while not stop_event.wait(1):
            for index, child in enumerate(children):
                if not child.is_alive():
                    log.warning("Process %s ended with status %s", child.pid, child.exitcode)
                    children[index] = start_process(target, *args)

    monitor_thread = threading.Thread(target=restart_dead_children, daemon=True)
    monitor_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        monitor_thread.join()
        for child in children:
            child.terminate()
        for child in children:
            child.join(SHUTDOWN_TIMEOUT_SECONDS)
            child.kill()
