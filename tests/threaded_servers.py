"""Servers whose worker, or whose API too, is a thread of the test process.

Importing and loading the solver costs each new process seconds of CPU time. These servers are for
tests that need their own database or settings, and that are not about the processes themselves.
"""

import socket
import threading
import traceback
from contextlib import ExitStack, closing, contextmanager
from ctypes import c_byte
from types import SimpleNamespace

import uvicorn

from kernmill_app.core.settings import Settings
from kernmill_app.jobs import lifecycle
from kernmill_app.main import create_app
from kernmill_app.state import AppState
from kernmill_app.store.db.engine import open_database
from kernmill_app.store.db.migration import migrate_database
from kernmill_app.store.db.notifications import CommitListener
from kernmill_app.store.table_cache import TableCache
from kernmill_worker.protocol import TrainerCommand
from kernmill_worker.trainer.job_tables import JobTables
from kernmill_worker.trainer.main import TASKS
from kernmill_worker.trainer.reporter import ProgressReporter
from kernmill_worker.trainer.task_context import TaskContext
from tests.servers import KernmillServer

LEASE_SECONDS = 3600  # Leases are not renewed.
POLL_INTERVAL_SECONDS = 0.2


def _run_job(settings, engine, job, stop_event):
    attempt, command = lifecycle.Attempt.from_job(job), c_byte(TrainerCommand.CONTINUE)

    def check_cancelled(_):
        if stop_event.is_set() or not lifecycle.is_current(engine, attempt):
            command.value = TrainerCommand.CANCEL

    reporter = ProgressReporter(SimpleNamespace(send=check_cancelled), command)
    tables = JobTables(TableCache(engine, settings.table_cache_bytes))
    try:
        TASKS[job["kind"]](TaskContext(settings, engine, engine, tables, reporter, job), attempt)
    except Exception:  # A cancelled job stays cancelled.
        lifecycle.mark_failed(engine, attempt, "internal_error", traceback.format_exc())


@contextmanager
def _run_worker_thread(settings):
    engine, stop_event = open_database(settings), threading.Event()

    def run_jobs():
        with closing(CommitListener(engine)) as listener:
            while not stop_event.is_set():
                if job := lifecycle.claim_job(engine, LEASE_SECONDS):
                    _run_job(settings, engine, dict(job), stop_event)
                else:
                    listener.wait(POLL_INTERVAL_SECONDS)

    thread = threading.Thread(target=run_jobs, daemon=True)
    thread.start()
    yield
    stop_event.set()
    thread.join()
    engine.dispose()


@contextmanager
def _run_api_thread(settings):
    """Migrate the database as `kernmill serve` does, and yield the API's URL."""
    state = AppState(settings)
    migrate_database(state.engine)
    server = uvicorn.Server(uvicorn.Config(create_app(state), loop="asyncio", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        yield url
        server.should_exit = True
        thread.join()


class ThreadedWorkerServer(KernmillServer):
    """A `kernmill serve` process with no workers. A thread of this process runs its jobs."""

    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self._threads = ExitStack()

    def _load_settings(self):
        defaults = {"database_url": None, "redis_url": None, "admin_key": None}
        return Settings(data_dir=self.data_dir, **defaults | self.settings)

    def start_api(self):
        return self.launch_api(worker_count=0)

    def start(self):
        self.connect(self.start_api())
        self._threads.enter_context(_run_worker_thread(self._load_settings()))

    def stop(self):
        self._threads.close()
        super().stop()


class ThreadedServer(ThreadedWorkerServer):
    """The API is a thread too, so there is no `api` process and no `log`."""

    def start_api(self):
        return self._threads.enter_context(_run_api_thread(self._load_settings()))
