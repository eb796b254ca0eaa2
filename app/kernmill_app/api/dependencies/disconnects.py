"""Cancels the work of a request whose client has disconnected."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import Request

from kernmill_app.core.cancellation import run_cancellable
from kernmill_app.core.errors import ApiError

Result = TypeVar("Result")


async def cancel_on_disconnect(request: Request, awaitable: Awaitable[Result]) -> Result:
    """Return the result of `awaitable`, or cancel it and raise if the client disconnects.

    This discards any unread part of the request body, so read the body first.
    """
    work_task = asyncio.ensure_future(awaitable)
    disconnect_task = asyncio.create_task(_wait_for_disconnect(request))
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if work_task.done():
            return work_task.result()
        disconnect_task.result()
        raise ApiError("The client disconnected before the response.", "client_disconnected")
    finally:
        work_task.cancel()
        disconnect_task.cancel()
        del work_task  # Its exception references this frame, which would form a cycle.


async def run_while_connected(
    request: Request,
    run_in_pool: Callable[..., Awaitable[Result]],
    function: Callable[..., Result],
    *args: Any,
) -> Result:
    """Await `run_in_pool(function, *args)`, and stop `function` if the client disconnects."""
    return await cancel_on_disconnect(request, run_cancellable(run_in_pool, function, *args))


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
