"""Cooperative cancellation of work that runs on a thread.

Cancelling an `await` does not stop the thread, so long work must call `raise_if_cancelled`.
"""

import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

Result = TypeVar("Result")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


async def run_cancellable(
    run: Callable[..., Awaitable[Result]], function: Callable[..., Result], *args: Any
) -> Result:
    """Await `run(function, *args)`. If this is cancelled, so is `function`, at its next check."""
    cancelled, context = threading.Event(), copy_context()
    context.run(_cancelled.set, cancelled)
    try:
        return await run(context.run, function, *args)
    finally:
        cancelled.set()


def raise_if_cancelled() -> None:
    """Raise CancelledError if the enclosing `run_cancellable`, if any, has been cancelled."""
    cancelled = _cancelled.get()
    if cancelled is not None and cancelled.is_set():
        raise CancelledError
