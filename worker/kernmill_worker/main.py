"""The entry point of a worker process, with or without Redis."""

import faulthandler
import logging
import signal
import time
from contextlib import closing

from kernmill_app.core.logs import configure_logging
from kernmill_app.core.settings import Settings
from kernmill_app.store.db.notifications import CommitListener
from kernmill_worker import rq_worker
from kernmill_worker.supervisor import Supervisor

log = logging.getLogger(__name__)

# Less than the ten seconds after which Docker sends SIGKILL.
SHUTDOWN_TIMEOUT_SECONDS = 8
IDLE_POLL_INTERVAL_SECONDS = 0.5


def run_worker(settings: Settings) -> None:
    """Run jobs until SIGTERM or SIGINT, and then requeue any running job.

    Parameters
    ----------
    settings : Settings
        Job ids are read from Redis if `redis_url` is set, and otherwise from the database.
    """
    configure_logging(settings)
    supervisor = Supervisor(settings)

    def request_shutdown(*_: object) -> None:
        if not supervisor.is_stopping:
            # An unresponsive Postgres or Redis can block any call. This logs the stack and exits.
            faulthandler.dump_traceback_later(SHUTDOWN_TIMEOUT_SECONDS, exit=True)
        supervisor.is_stopping = True

    signal.signal(signal.SIGTERM, request_shutdown)
    signal.signal(signal.SIGINT, request_shutdown)
    with closing(supervisor):
        while supervisor.wait_until_ready():
            log.info("Worker ready")
            try:
                if settings.redis_url:
                    rq_worker.process_queues(supervisor, settings.redis_url)
                else:
                    _poll_database(supervisor)
            except Exception as error:  # An outage must not end the worker.
                log.warning("Worker interrupted: %s", error)
            if not supervisor.is_stopping:
                time.sleep(1)


def _poll_database(supervisor: Supervisor) -> None:
    with closing(CommitListener(supervisor.engine)) as listener:
        while not supervisor.is_stopping:
            if not (supervisor.run_job() or supervisor.join_job()):
                listener.wait(IDLE_POLL_INTERVAL_SECONDS)
