"""The state of one API process: its stores, caches, thread pools and background threads."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from kernmill_app.core.settings import Settings
from kernmill_app.core.thread_pool import DaemonThreadPool
from kernmill_app.jobs import dispatch, reconciler
from kernmill_app.jobs.watcher import DatabaseWatcher
from kernmill_app.serving.json_codec import can_predict_inline
from kernmill_app.serving.model_cache import LoadedModel, ModelCache
from kernmill_app.store.db.engine import open_database, set_idle_transaction_timeout
from kernmill_app.store.repositories import keys
from kernmill_app.store.table_cache import TableCache
from kernmill_solver.common.threads import count_available_cpus, set_thread_count
from kernmill_solver.warmup import is_cold, warm_up

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_THREAD_JOIN_TIMEOUT_SECONDS = 2
_COMPILATION_LOG_INTERVAL_SECONDS = 10


class AppState:
    """The resources that the requests of one API process share.

    Parameters
    ----------
    settings : Settings
        The server's configuration.
    is_primary : bool, default=True
        Whether this is the first API process on its socket. Only that one accepts connections
        during warm-up, so once it reports ready, every process that accepts them is ready.

    Attributes
    ----------
    warm : asyncio.Event
        Set once the compiled prediction code is loaded.
    caller_cache : dict of bytes to Caller
        Authenticated callers by their raw `Authorization` header.
    """

    def __init__(self, settings: Settings, is_primary: bool = True) -> None:
        self.settings = settings
        self._is_primary = is_primary
        self.engine = set_idle_transaction_timeout(open_database(settings), settings.lease_seconds)
        self.queue = dispatch.open_queue(settings.redis_url) if settings.redis_url else None
        self.admin_key_digest = keys.hash_secret(keys.resolve_admin_key(settings))
        self.warm = asyncio.Event()
        self.table_cache = TableCache(self.engine, settings.table_cache_bytes)
        self.model_cache = ModelCache(self.engine, settings.model_cache_bytes, self.warm)
        self.caller_cache: dict[bytes, keys.Caller] = {}
        self.database_watcher = DatabaseWatcher(self.engine, self.invalidate_caches)
        total_thread_count = settings.threads or count_available_cpus()
        self._thread_count = max(1, total_thread_count // settings.api_processes)
        # A separate pool for each kind of slow work bounds its memory, and keeps it from blocking
        # the other kinds.
        self.upload_pool = DaemonThreadPool(2, "upload")
        self.validation_pool = DaemonThreadPool(4, "validation")
        self.probe_pool = DaemonThreadPool(4, "probe")
        self.batch_pool = DaemonThreadPool(self._thread_count + 2, "batch")
        self.explanation_pool = DaemonThreadPool(self._thread_count + 1, "explain")
        self._small_request_pool = DaemonThreadPool(self._thread_count + 2, "predict")

    def invalidate_caches(self) -> None:
        """Drop the lookups that an alias move, a model deletion or a key revocation outdates."""
        self.caller_cache = {}
        self.model_cache.invalidate_names()

    async def run_small_request(
        self, loaded: LoadedModel, row_count: int, function: Callable[..., Result], *args: Any
    ) -> Result:
        """Return `function(*args)`, on the event loop if `row_count` rows are cheap to predict."""
        if can_predict_inline(loaded, row_count):
            return function(*args)
        return await self._small_request_pool.run(function, *args)

    @asynccontextmanager
    async def run_background_threads(self) -> AsyncIterator[None]:
        """Run the warm-up, the database watcher and the reconciler. This is the ASGI lifespan."""
        loop = asyncio.get_running_loop()
        stop_event = threading.Event()
        set_thread_count(self._thread_count)
        threads = [
            _start_thread(self.database_watcher.run, loop, stop_event),
            _start_thread(
                reconciler.run_reconciler, self.engine, self.queue, self.settings, stop_event
            ),
        ]
        _start_thread(self._warm_up, loop)
        try:
            if not self._is_primary:
                await self.warm.wait()
            yield
        finally:
            stop_event.set()
            for thread in threads:
                thread.join(_THREAD_JOIN_TIMEOUT_SECONDS)
            self.engine.dispose()

    def _warm_up(self, loop: asyncio.AbstractEventLoop) -> None:
        finished_event = threading.Event()
        if self._is_primary and is_cold():
            _start_thread(_log_compilation_progress, finished_event)
        try:
            warm_up(include_training=False)
        finally:
            finished_event.set()
        loop.call_soon_threadsafe(self.warm.set)
        log.info("Ready to predict")


def _start_thread(function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _log_compilation_progress(finished_event: threading.Event) -> None:
    start_time = time.monotonic()
    log.info(
        "Compiling the solver for this processor. It happens once, and jobs and predictions wait "
        "for it."
    )
    while not finished_event.wait(_COMPILATION_LOG_INTERVAL_SECONDS):
        log.info("Still compiling, after %.0f s", time.monotonic() - start_time)
