"""The production worker's loop: it reads job ids from RQ queues and runs those jobs.

`rq.Worker.work` is not used, because its signal handlers, timeouts and heartbeats cannot be
replaced through public APIs. An `rq.Worker` serves only as this worker's registration in Redis.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis import RedisError
from rq import Queue, Worker
from rq.exceptions import DequeueTimeout
from rq.serializers import JSONSerializer
from rq.suspension import is_suspended

from kernmill_app.core.errors import NotFound
from kernmill_app.jobs import dispatch, lifecycle
from kernmill_worker.supervisor import Supervisor

log = logging.getLogger(__name__)

DEQUEUE_TIMEOUT_SECONDS = 1
SOCKET_TIMEOUT_SECONDS = 15


def process_queues(supervisor: Supervisor, redis_url: str) -> None:
    """Run jobs until shutdown. A Redis or database error unregisters the worker and propagates."""
    supervisor.check_database()  # Otherwise this worker would consume entries that it cannot run.
    job_queue = dispatch.open_queue(redis_url, SOCKET_TIMEOUT_SECONDS)
    queues = [job_queue, dispatch.open_helper_queue(job_queue)]  # In order of priority.
    with job_queue.connection, _register_worker(queues, supervisor.settings.lease_seconds):
        has_backlog = False
        while supervisor.wait_until_ready():
            if is_suspended(job_queue.connection):
                time.sleep(DEQUEUE_TIMEOUT_SECONDS)
                continue
            entry = _dequeue_entry(queues, None if has_backlog else DEQUEUE_TIMEOUT_SECONDS)
            if entry is None:
                # A broken or misconfigured worker may have consumed a queued job's entry.
                has_backlog = supervisor.run_job()
                continue
            job_id, queue = entry
            if queue != job_queue:
                supervisor.join_job(job_id)
            elif not supervisor.run_job(job_id):
                _warn_if_unknown(supervisor, job_id)


def _dequeue_entry(queues: list[Queue], timeout_seconds: int | None) -> tuple[str, Queue] | None:
    """Remove the first entry, and return its job id and queue. A timeout of None does not block."""
    try:
        dequeued = Queue.dequeue_any(
            queues, timeout_seconds, queues[0].connection, serializer=JSONSerializer
        )
    except DequeueTimeout:
        return None
    if dequeued is None:
        return None
    entry, queue = dequeued
    entry.delete(remove_from_queue=False)
    return entry.args[0], queue


def _warn_if_unknown(supervisor: Supervisor, job_id: str) -> None:
    try:
        lifecycle.get_job(supervisor.engine, job_id)
    except NotFound:
        log.warning(
            "Job %s is not in this worker's database. Unless it was deleted, "
            "KERNMILL_DATABASE_URL differs from the API's.",
            job_id,
        )


@contextmanager
def _register_worker(queues: list[Queue], lease_seconds: float) -> Iterator[None]:
    """Keep this worker in `rq.Worker.all`. If it is killed, the entry expires after one lease."""
    connection, ttl_seconds = queues[0].connection, math.ceil(lease_seconds)
    worker = Worker(
        queues, connection=connection, serializer=JSONSerializer, worker_ttl=ttl_seconds
    )
    stop_event = threading.Event()

    def renew_registration() -> None:
        if not connection.expire(worker.key, ttl_seconds):  # New, expired, or lost by Redis.
            worker.register_birth()
            connection.expire(worker.key, ttl_seconds)

    def renew_until_stopped() -> None:
        while not stop_event.wait(lease_seconds / 4):
            with suppress(RedisError):
                renew_registration()

    renew_registration()
    # On its own thread, so that a Redis outage cannot delay the renewal of a job's lease.
    thread = threading.Thread(target=renew_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        with suppress(RedisError):
            worker.register_death()
