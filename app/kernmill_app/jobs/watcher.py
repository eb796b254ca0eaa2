"""Notifies an API process of other processes' writes: job updates and cache invalidation."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from sqlalchemy import Engine, select

from kernmill_app.store.db import notifications
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import jobs

log = logging.getLogger(__name__)

# The fallback for notifications that are dropped, as they are by a transaction pooler.
POLL_INTERVAL_SECONDS = 0.25


class DatabaseWatcher:
    """Detects changes with one thread and two queries, for any number of waiting requests.

    Parameters
    ----------
    engine : Engine
    on_invalidate : callable
        Called on the event loop whenever the cache epoch has changed.
    """

    def __init__(self, engine: Engine, on_invalidate: Callable[[], None]) -> None:
        self._engine = engine
        self._on_invalidate = on_invalidate
        self._subscriptions: dict[asyncio.Event, str] = {}
        self._epoch = -1
        self._revisions: dict[str, int] = {}

    @contextmanager
    def subscribe_to_job(self, job_id: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever the job may have changed. Read the job afterwards."""
        event = asyncio.Event()
        self._subscriptions[event] = job_id
        try:
            yield event
        finally:
            del self._subscriptions[event]

    def run(self, loop: asyncio.AbstractEventLoop, stop_event: threading.Event) -> None:
        """Schedule the callbacks on `loop` until `stop_event` is set."""
        while not stop_event.is_set():
            try:
                with closing(notifications.CommitListener(self._engine)) as listener:
                    while not stop_event.is_set():
                        self._poll_changes(loop)
                        listener.wait(POLL_INTERVAL_SECONDS)
            except Exception as error:  # Cached models are still served during an outage.
                log.warning("Could not watch the database: %s", error)
                stop_event.wait(1)

    def _poll_changes(self, loop: asyncio.AbstractEventLoop) -> None:
        subscriptions = self._subscriptions.copy()
        # Postgres rejects a query whose parameter contains NUL.
        job_ids = {job_id for job_id in subscriptions.values() if "\0" not in job_id}
        revisions: dict[str, int] = {}
        with connect_for_reading(self._engine) as connection:
            if job_ids:
                query = select(jobs.c.id, jobs.c.revision).where(jobs.c.id.in_(job_ids))
                revisions = dict(connection.execute(query).all())
            # Read last and handled first, so a client that sees a promotion sees the moved alias.
            epoch = notifications.read_epoch(connection)
        if epoch != self._epoch:
            loop.call_soon_threadsafe(self._on_invalidate)
        for event, job_id in subscriptions.items():
            if job_id not in revisions or revisions[job_id] != self._revisions.get(job_id):
                loop.call_soon_threadsafe(event.set)
        self._epoch, self._revisions = epoch, revisions
