"""The worker's child process, which runs the task of each job that the supervisor sends it."""

import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_byte
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

from sqlalchemy.exc import SQLAlchemyError

from kernmill_app.core import logs
from kernmill_app.core.errors import NotFound
from kernmill_app.core.settings import Settings
from kernmill_app.jobs.helper_workers import HelperLease
from kernmill_app.jobs.lifecycle import Attempt, JobKind, SupersededError
from kernmill_app.store.db.engine import (
    disable_synchronous_commit,
    open_database,
    set_idle_transaction_timeout,
)
from kernmill_app.store.table_cache import TableCache
from kernmill_solver.common.errors import InputError
from kernmill_solver.common.threads import count_available_cpus, set_thread_count
from kernmill_solver.warmup import warm_up
from kernmill_worker.protocol import (
    TaskFailed,
    TaskFinished,
    TaskInterrupted,
    TaskOutcome,
    TaskPaused,
    TaskRequest,
    TrainerReady,
)
from kernmill_worker.trainer.job_tables import JobTables
from kernmill_worker.trainer.model_tasks import run_evaluation_task, run_importance_task
from kernmill_worker.trainer.reporter import ProgressReporter
from kernmill_worker.trainer.result_store import YieldRequested
from kernmill_worker.trainer.task_context import TaskContext
from kernmill_worker.trainer.training_task import run_helper_task, run_training_task

log = logging.getLogger(__name__)

# A task ends its job with `lifecycle.mark_succeeded`, or raises.
TASKS: dict[JobKind, Callable[[TaskContext, Attempt], None]] = {
    "training": run_training_task,
    "importance": run_importance_task,
    "evaluation": run_evaluation_task,
}

# How long an idle trainer keeps its last job's tables for a following job.
TABLE_RETENTION_SECONDS = 30.0


def main(settings: Settings, pipe: Pipe, command: c_byte) -> None:
    """Run each `TaskRequest` from `pipe` until it closes. `command` holds a `TrainerCommand`."""
    # systemd signals every process of a service, and an exit here would count as a worker loss.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(OSError):  # Linux's OOM killer should select this process before a server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    logs.configure_logging(settings)
    set_thread_count(settings.threads or count_available_cpus())
    warm_up()
    engine = set_idle_transaction_timeout(open_database(settings), settings.lease_seconds)
    scratch_engine = disable_synchronous_commit(
        set_idle_transaction_timeout(open_database(settings), settings.lease_seconds)
    )
    tables = JobTables(TableCache(engine, settings.table_cache_bytes))
    pipe.send(TrainerReady())
    log.info("The trainer is ready")
    while True:
        try:
            lease, job = receive_task(pipe, tables, TABLE_RETENTION_SECONDS)
        except EOFError:
            return
        reporter = ProgressReporter(pipe, command)
        context = TaskContext(settings, engine, scratch_engine, tables, reporter, job)
        with logs.bind_log_fields(job=job["id"], attempt=job["attempts"]):
            pipe.send(_run_task(context, lease))
        del context, reporter  # The reporter references the job's subtask results.


def receive_task(pipe: Pipe, tables: JobTables, retention_seconds: float) -> TaskRequest:
    """Wait for the next task, and release `tables` if none arrives within `retention_seconds`."""
    if not pipe.poll(retention_seconds):
        tables.evict_except(())
    return pipe.recv()


def _run_task(context: TaskContext, lease: Attempt | HelperLease) -> TaskOutcome:
    """Run the job's task, and return the message that reports its outcome to the supervisor."""
    job = context.job
    try:
        if isinstance(lease, HelperLease):
            run_helper_task(context, lease)
        else:
            TASKS[job["kind"]](context, lease)
    except SupersededError:
        log.info("Job %s is no longer assigned to this worker", job["id"])
    except YieldRequested:
        log.info("Job %s yielded to another job", job["id"])
        return TaskPaused()
    except (InputError, NotFound) as error:
        return TaskFailed(error.code, str(error))
    except MemoryError:
        detail = "The worker ran out of memory. Use fewer rows or kernels."
        return TaskFailed("out_of_memory", detail)
    except (SQLAlchemyError, OSError) as error:
        log.exception("Job %s could not use the store", job["id"])
        cause = getattr(error, "orig", error)
        if getattr(cause, "sqlite_errorname", None) == "SQLITE_IOERR_SHMMAP":  # "disk I/O error"
            cause = "SQLite could not map its shared memory; the worker may be short of memory"
        return TaskInterrupted(f"storage failed ({cause})")
    except Exception as error:
        log.exception("Job %s failed", job["id"])
        detail = f"Internal error in Kernmill ({error!r:.200}). The worker's log has the traceback."
        return TaskFailed("internal_error", detail)
    return TaskFinished()
