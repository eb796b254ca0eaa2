"""Readiness checks. Each raises a 503 error that names what is unavailable."""

import asyncio
from collections.abc import Callable
from typing import Any

from redis import RedisError
from rq import Queue
from sqlalchemy import Engine

from kernmill_app.core.errors import ServiceUnavailable
from kernmill_app.state import AppState
from kernmill_app.store.db import notifications
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.health import check_writable

PROBE_TIMEOUT_SECONDS = 5.0


async def check_ready_to_predict(state: AppState) -> None:
    """Check that the compiled code is loaded and that the database is readable."""
    if not state.warm.is_set():
        raise ServiceUnavailable("The solver is being compiled or loaded.", "starting")
    await _run_probe(state, "database", _check_database, state.engine)


async def check_ready_to_train(state: AppState) -> None:
    """Check that the database is writable and that Redis, if it is configured, responds."""
    await _run_probe(state, "database", check_writable, state.engine)
    if state.queue is not None:
        await _run_probe(state, "redis", _check_redis, state.queue)


async def _run_probe(
    state: AppState, store_name: str, probe: Callable[[Any], None], store: Engine | Queue
) -> None:
    # An unresponsive server can still accept connections, so a timeout is also a failure.
    try:
        await asyncio.wait_for(state.probe_pool.run(probe, store), PROBE_TIMEOUT_SECONDS)
    except TimeoutError:
        detail = f"The {store_name} server did not respond within {PROBE_TIMEOUT_SECONDS:g} s."
        raise ServiceUnavailable(detail, f"{store_name}_unavailable") from None


def _check_database(engine: Engine) -> None:
    with connect_for_reading(engine) as connection:
        notifications.read_epoch(connection)


def _check_redis(queue: Queue) -> None:
    try:
        queue.connection.ping()
    except RedisError:
        detail = "Redis is unreachable. Prediction works, and jobs are accepted."
        raise ServiceUnavailable(detail, "redis_unavailable") from None
