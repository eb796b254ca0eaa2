"""A thread pool for blocking calls from the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class DaemonThreadPool:
    """Runs calls in order on at most `max_threads` daemon threads.

    The interpreter joins the threads of a `ThreadPoolExecutor` at exit, so there one long call
    whose client has disconnected would delay shutdown until it returned.

    Parameters
    ----------
    max_threads : int
        The maximum number of concurrent calls.
    name : str
        The name of the threads.
    """

    def __init__(self, max_threads: int, name: str) -> None:
        self._max_threads = max_threads
        self._name = name
        self._thread_count = 0
        self._idle_threads = threading.Semaphore(0)
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    async def run(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(*args)`. Cancellation discards a call that has not started."""
        # Reusing an idle thread also reuses its allocator arena, which avoids page faults.
        has_idle_thread = self._idle_threads.acquire(blocking=False)
        if not has_idle_thread and self._thread_count < self._max_threads:
            threading.Thread(target=self._process_calls, name=self._name, daemon=True).start()
            self._thread_count += 1
        future: Future[Result] = Future()
        future.add_done_callback(lambda _: self._idle_threads.release())
        self._calls.put((future, partial(function, *args)))
        return await asyncio.wrap_future(future)

    def _process_calls(self) -> None:
        while True:
            # No local variable, so that an idle thread keeps no arguments or result alive.
            _execute_call(*self._calls.get())


def _execute_call(future: Future[Result], call: Callable[[], Result]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
        del future  # The traceback references this frame; a cycle would keep the arguments alive.
