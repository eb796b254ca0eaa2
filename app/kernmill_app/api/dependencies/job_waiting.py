"""Waiting for a job inside a request."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from typing import Any

from fastapi import Request
from sqlalchemy import RowMapping

from kernmill_app.api.dependencies.disconnects import cancel_on_disconnect
from kernmill_app.core.errors import ApiError, Conflict, ServiceUnavailable
from kernmill_app.jobs import lifecycle
from kernmill_app.jobs.lifecycle import ACTIVE_STATUSES
from kernmill_app.state import AppState
from kernmill_solver.common.errors import InputError

KEEP_ALIVE_SECONDS = 15

# The HTTP status of a failed job's error code. Any other code is an input error.
_ERROR_STATUSES = {
    "dataset_not_found": 404,
    "model_not_found": 404,
    "internal_error": 500,
    "out_of_memory": 500,
    "time_limit": 500,
    "worker_lost": 500,
}


async def watch_job(state: AppState, job_id: str) -> AsyncGenerator[RowMapping]:
    """Yield the job now, at each change until it ends, and at least every KEEP_ALIVE_SECONDS."""
    with state.database_watcher.subscribe_to_job(job_id) as changed_event:
        while True:
            changed_event.clear()
            job = await asyncio.to_thread(lifecycle.get_job, state.engine, job_id)
            if job["gate"]:  # A client that sees a promotion must not get the old model.
                state.invalidate_caches()
            yield job
            if job["status"] not in ACTIVE_STATUSES:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await changed_event.wait()


async def wait_for_job(
    request: Request, state: AppState, job_id: str, timeout_seconds: float
) -> RowMapping:
    """Return the job when it ends, or its latest state after `timeout_seconds`."""
    return await _wait_in_request(request, _wait_until_timeout(state, job_id, timeout_seconds))


async def _wait_in_request(request: Request, awaitable: Awaitable[RowMapping]) -> RowMapping:
    try:
        return await cancel_on_disconnect(request, awaitable)
    except asyncio.CancelledError:
        # uvicorn cancels open requests at shutdown, and would answer 500, which is not retried.
        raise ServiceUnavailable(
            "The server is shutting down. Try again.", "shutting_down"
        ) from None


async def _wait_until_timeout(state: AppState, job_id: str, timeout_seconds: float) -> RowMapping:
    async with aclosing(watch_job(state, job_id)) as updates:
        job = await anext(updates)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                async for update in updates:
                    job = update
    return job


def is_async_preferred(prefer_header: str) -> bool:
    """Return whether a `Prefer` header (RFC 7240) lists `respond-async`."""
    names = (item.partition(";")[0].strip().lower() for item in prefer_header.split(","))
    return "respond-async" in names


async def collect_job_result(request: Request, state: AppState, job_id: str) -> dict[str, Any]:
    """Wait for a job that exists only to answer `request`, and return its result.

    A succeeded job is deleted. The job is cancelled if the client disconnects, the server shuts
    down or no worker is available. A failure is raised as the request's own error.
    """
    try:
        job = await _wait_in_request(request, _wait_while_worker_available(state, job_id))
    except Exception:
        # Not awaited, so that the response is sent before a shutdown stops the event loop.
        asyncio.get_running_loop().run_in_executor(None, lifecycle.cancel_job, state.engine, job_id)
        raise
    if job["status"] == "cancelled":
        raise Conflict(f"Job {job_id}, which this request started, was cancelled.", "job_cancelled")
    if job["status"] == "failed":
        raise _build_error(job["error"]["code"], job["error"]["detail"])
    await asyncio.to_thread(lifecycle.delete_job, state.engine, job_id)
    return job["result"]


async def _wait_while_worker_available(state: AppState, job_id: str) -> RowMapping:
    async with aclosing(watch_job(state, job_id)) as updates:
        async for job in updates:
            if job["warning"]:
                raise ServiceUnavailable(job["warning"], "no_worker")
    return job


def _build_error(code: str, detail: str) -> Exception:
    if code not in _ERROR_STATUSES:
        return InputError(detail, code)
    error = ApiError(detail, code)
    error.status = _ERROR_STATUSES[code]
    return error
