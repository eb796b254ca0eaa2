"""The RQ queues: one for queued jobs, and one for running jobs that accept helper workers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from redis import ReadOnlyError, Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry
from rq import Queue
from rq.serializers import JSONSerializer
from sqlalchemy import RowMapping

from kernmill_app.store.repositories.queries import generate_id

log = logging.getLogger(__name__)

JOB_QUEUE_NAME = "kernmill"
HELPER_QUEUE_NAME = "kernmill-assist"


def open_queue(url: str, socket_timeout: float = 2) -> Queue:
    """Return the job queue of the Redis server at `url`. It connects on first use."""
    # One retry replaces a connection that a restart has closed, or a failover left on a replica.
    retry = Retry(NoBackoff(), 1)
    retry.update_supported_errors([ReadOnlyError])
    connection = Redis.from_url(
        url, socket_connect_timeout=2, socket_timeout=socket_timeout, retry=retry
    )
    return Queue(JOB_QUEUE_NAME, connection=connection, serializer=JSONSerializer)


def open_helper_queue(job_queue: Queue) -> Queue:
    """Return the lower-priority queue of helper requests, on the connection of `job_queue`."""
    return Queue(HELPER_QUEUE_NAME, connection=job_queue.connection, serializer=JSONSerializer)


def format_entry_id(job: RowMapping) -> str:
    """Return the id of the job's latest queue entry. RQ stores state by id, so each is unique."""
    return f"{job['id']}-{job['claims']}-{job['dispatches']}"


def push_job(job_queue: Queue, job: RowMapping) -> None:
    """Add a queue entry for a committed job, or raise `RedisError`."""
    _add_entry(job_queue, job["id"], format_entry_id(job))


def try_push_job(job_queue: Queue, job: RowMapping) -> None:
    """Add a queue entry for a committed job. If Redis is unavailable, the reconciler retries."""
    with _log_redis_error(job["id"]):
        push_job(job_queue, job)


def request_helper(job_queue: Queue, job_id: str) -> None:
    """Enqueue a helper request unless one is pending. The helper that takes it adds the next."""
    helper_queue = open_helper_queue(job_queue)
    with _log_redis_error(job_id):
        if not any(entry_id.startswith(job_id) for entry_id in helper_queue.get_job_ids()):
            _add_entry(helper_queue, job_id, generate_id(job_id))


def _add_entry(queue: Queue, job_id: str, entry_id: str) -> None:
    # RQ requires a function name, but never calls it: workers dequeue entries themselves.
    queue.enqueue_call("kernmill.job", (job_id,), job_id=entry_id)


@contextmanager
def _log_redis_error(job_id: str) -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        log.warning("Job %s will be enqueued when Redis is available: %s", job_id, error)
