"""All state transitions of a job. The database stores the state, and a queue carries only ids.

queued -> running -> succeeded | failed
running -> queued            its worker stopped or was lost, or it yielded to another job
queued | running -> cancelled
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    RowMapping,
    and_,
    case,
    exists,
    select,
    tuple_,
)
from sqlalchemy.exc import IntegrityError

from kernmill_app.core.errors import Conflict
from kernmill_app.store.db import notifications
from kernmill_app.store.db.clock import Now
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import jobs
from kernmill_app.store.repositories import datasets
from kernmill_app.store.repositories.queries import (
    add_labels,
    build_tag_labels,
    delete_row,
    generate_id,
    get_row,
)

JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE_STATUSES = ("queued", "running")
# Each kind has a function in `kernmill_worker.trainer.main.TASKS`.
JobKind = Literal["training", "importance", "evaluation"]

# How long a queued job waits before the reconciler checks that it has a queue entry.
DISPATCH_GRACE_SECONDS = 3.0

NEXT_QUEUED_JOB = (
    select(jobs.c.id).where(jobs.c.status == "queued").order_by(jobs.c.due_at, jobs.c.id).limit(1)
)
_other_jobs = jobs.alias("other_jobs")
_IS_ANY_RUNNING = exists().where(_other_jobs.c.status == "running")


class Attempt(NamedTuple):
    """One worker's claim on a job. It expires when the job is cancelled or claimed again.

    Attributes
    ----------
    job_id : str
    claim_number : int
        The job's `claims` counter after this claim, which serves as a fencing token.
    """

    job_id: str
    claim_number: int

    @staticmethod
    def from_job(job: Mapping[Any, Any]) -> "Attempt":
        return Attempt(job["id"], job["claims"])


class SupersededError(Exception):
    """The attempt is no longer the job's current one, so its output must be discarded."""


def get_job(engine: Engine, job_id: str) -> RowMapping:
    with connect_for_reading(engine) as connection:
        return get_row(connection, jobs.c.id, job_id, "job")


def find_idempotent_job(
    engine: Engine, key_id: str, idempotency_key: str, spec: Any
) -> RowMapping | None:
    """Return the job that the API key `key_id` already submitted with `idempotency_key`."""
    query = select(jobs).where(jobs.c.key_id == key_id, jobs.c.idempotency_key == idempotency_key)
    with connect_for_reading(engine) as connection:
        job = connection.execute(query).mappings().first()
    if job is not None and job["spec"] != spec:
        raise Conflict(
            f"This Idempotency-Key belongs to job {job['id']}, which has a different spec. "
            "Use a new key.",
            "idempotency_key_reused",
        )
    return job


def create_job(
    engine: Engine, dataset_ids: Collection[str], tags: Mapping[str, str], **values: Any
) -> RowMapping | None:
    """Insert a queued job, or raise if one of `dataset_ids` has been deleted.

    Return None if a concurrent request has taken its idempotency key.
    """
    labels = [*(("dataset", dataset_id) for dataset_id in dataset_ids), *build_tag_labels(tags)]
    insert = jobs.insert().values(
        id=generate_id("job"),
        status="queued",
        created_at=Now(),
        due_at=Now() + DISPATCH_GRACE_SECONDS,
        **values,
    )
    try:
        with engine.begin() as connection:
            job = connection.execute(insert.returning(jobs)).mappings().one()
            datasets.lock_datasets(connection, dataset_ids)
            add_labels(connection, job["id"], labels)
            notifications.notify_listeners(connection)
    except IntegrityError:
        return None
    return job


def claim_job(
    engine: Engine,
    lease_seconds: float,
    job_id: str | None = None,
    lost_attempts: Collection[Attempt] = (),
) -> RowMapping | None:
    """Claim the queued job `job_id`, or the next queued job. Only one concurrent caller succeeds.

    `lost_attempts` are those that this worker has lost. While another worker is running any job,
    their retries are left to it, so that one broken worker cannot exhaust a job's attempts.
    """
    candidate = NEXT_QUEUED_JOB
    if lost_attempts:
        is_own_retry = tuple_(jobs.c.id, jobs.c.claims).in_([*map(tuple, lost_attempts)])
        candidate = candidate.where(~(is_own_retry & _IS_ANY_RUNNING))
    if job_id is None:
        # Reading first avoids SQLite's write lock when the queue is empty.
        with connect_for_reading(engine) as connection:
            if connection.scalar(candidate) is None:
                return None
    else:
        candidate = candidate.where(jobs.c.id == job_id)
    locked_id = candidate.with_for_update(skip_locked=job_id is None).scalar_subquery()
    with engine.begin() as connection:
        return _update_job(
            connection,
            jobs.c.id == locked_id,
            status="running",
            claims=jobs.c.claims + 1,
            attempts=case((jobs.c.paused, jobs.c.attempts), else_=jobs.c.attempts + 1),
            started_at=case((jobs.c.paused, jobs.c.started_at), else_=Now()),
            paused=False,
            deadline=None,
            warning=None,
            due_at=Now() + lease_seconds,
        )


def is_current(engine: Engine, attempt: Attempt) -> bool:
    with connect_for_reading(engine) as connection:
        return connection.scalar(select(jobs.c.id).where(match_attempt(attempt))) is not None


def renew_lease(
    engine: Engine, attempt: Attempt, lease_seconds: float, progress: Any = None
) -> bool:
    """Extend the lease, and record any `progress`. Return False if `attempt` has expired."""
    with engine.begin() as connection:
        if progress is not None:
            job = _update_job(
                connection, match_attempt(attempt), due_at=Now() + lease_seconds, progress=progress
            )
            return job is not None
        update = jobs.update().where(match_attempt(attempt)).values(due_at=Now() + lease_seconds)
        return connection.execute(update).rowcount == 1


def mark_succeeded(connection: Connection, attempt: Attempt, **values: Any) -> None:
    """End a job in the transaction that stores its output, which `SupersededError` rolls back."""
    if _finish_job(connection, match_attempt(attempt), "succeeded", **values) is None:
        raise SupersededError


def mark_failed(engine: Engine, attempt: Attempt, code: str, detail: str) -> None:
    with engine.begin() as connection:
        _finish_job(
            connection, match_attempt(attempt), "failed", error={"code": code, "detail": detail}
        )


def release_job(engine: Engine, attempt: Attempt) -> None:
    """Requeue a job without counting a loss, as a worker does when it shuts down."""
    with engine.begin() as connection:
        _requeue_job(connection, match_attempt(attempt))


def pause_job(engine: Engine, attempt: Attempt) -> RowMapping | None:
    """Move a job to the end of the queue. Its next claim does not increase `attempts`."""
    with engine.begin() as connection:
        progress = connection.scalar(select(jobs.c.progress).where(match_attempt(attempt)))
        return _update_job(
            connection,
            match_attempt(attempt),
            status="queued",
            paused=True,
            progress={"fraction": 0, **(progress or {}), "stage": "paused"},
            dispatches=1,
            due_at=Now() + DISPATCH_GRACE_SECONDS,
        )


def record_loss(
    engine: Engine, attempt: Attempt, max_attempts: int, cause: str, *, if_expired: bool = False
) -> None:
    """Requeue a job whose worker was lost, or fail it after `max_attempts` losses."""
    is_lost = (
        and_(match_attempt(attempt), jobs.c.due_at < Now())
        if if_expired
        else match_attempt(attempt)
    )
    losses = jobs.c.losses + 1
    detail = f"The job lost its worker on each of {max_attempts} attempts. The last time, {cause}."
    with engine.begin() as connection:
        if _requeue_job(connection, and_(is_lost, losses < max_attempts), losses=losses) is None:
            _finish_job(
                connection, is_lost, "failed", error={"code": "worker_lost", "detail": detail}
            )


def list_expired_attempts(engine: Engine) -> list[Attempt]:
    query = select(jobs.c.id, jobs.c.claims).where(
        jobs.c.status == "running", jobs.c.due_at < Now()
    )
    with connect_for_reading(engine) as connection:
        return [Attempt(*row) for row in connection.execute(query)]


def list_overdue_jobs(engine: Engine) -> list[RowMapping]:
    """Return the queued jobs whose dispatch grace period has passed."""
    query = select(jobs.c.id, jobs.c.claims, jobs.c.dispatches).where(
        jobs.c.status == "queued", jobs.c.due_at <= Now()
    )
    with connect_for_reading(engine) as connection:
        return list(connection.execute(query.order_by(jobs.c.due_at, jobs.c.id)).mappings())


@contextmanager
def record_dispatch(engine: Engine, job: RowMapping) -> Iterator[RowMapping | None]:
    """Increment the job's `dispatches`, and roll that back if the block raises.

    Yield the updated row, or None if the job has changed since the row `job` was read.
    """
    is_unchanged = and_(
        jobs.c.id == job["id"],
        jobs.c.status == "queued",
        jobs.c.claims == job["claims"],
        jobs.c.dispatches == job["dispatches"],
    )
    due_at = Now() + DISPATCH_GRACE_SECONDS
    update = (
        jobs.update().where(is_unchanged).values(dispatches=jobs.c.dispatches + 1, due_at=due_at)
    )
    with engine.begin() as connection:
        yield connection.execute(update.returning(jobs)).mappings().first()


def find_unserved_job(engine: Engine) -> tuple[str, int] | None:
    """Return the id and claim count of the oldest queued job, unless any job is running."""
    query = select(jobs.c.id, jobs.c.claims).where(jobs.c.status == "queued", ~_IS_ANY_RUNNING)
    with connect_for_reading(engine) as connection:
        job = connection.execute(query.order_by(jobs.c.id).limit(1)).first()
    return None if job is None else (job.id, job.claims)


def set_queue_warning(engine: Engine, warning: str | None) -> bool:
    """Set `warning` on every queued job, and return whether any job changed.

    A warning is set only while no job is running, and cleared only while one is, so reconcilers
    that started at different times do not undo each other's updates.
    """
    is_outdated = and_(
        jobs.c.status == "queued",
        jobs.c.warning.is_distinct_from(warning),
        _IS_ANY_RUNNING if warning is None else ~_IS_ANY_RUNNING,
    )
    with engine.begin() as connection:
        # Reading first avoids SQLite's write lock when there is nothing to change.
        if not connection.scalar(select(exists().where(is_outdated))):
            return False
        update = jobs.update().where(is_outdated)
        connection.execute(update.values(warning=warning, revision=jobs.c.revision + 1))
        notifications.notify_listeners(connection)
    return True


def cancel_job(engine: Engine, job_id: str) -> RowMapping:
    """Cancel a job. One that has already ended is returned unchanged."""
    get_job(engine, job_id)
    with engine.begin() as connection:
        is_active = and_(jobs.c.id == job_id, jobs.c.status.in_(ACTIVE_STATUSES))
        job = _finish_job(connection, is_active, "cancelled")
        return job or get_row(connection, jobs.c.id, job_id, "job")


def delete_job(engine: Engine, job_id: str) -> None:
    """Delete a job that has ended. Its model is not deleted."""
    status = get_job(engine, job_id)["status"]
    if status in ACTIVE_STATUSES:
        raise Conflict(f"Job {job_id} is {status}. Cancel it first.", "job_active")
    with engine.begin() as connection:
        delete_row(connection, jobs, job_id)


def match_attempt(attempt: Attempt) -> ColumnElement[bool]:
    """Return the condition that selects the job's row only while `attempt` is current."""
    return and_(
        jobs.c.id == attempt.job_id,
        jobs.c.claims == attempt.claim_number,
        jobs.c.status == "running",
    )


def _update_job(
    connection: Connection, condition: ColumnElement[bool], **values: Any
) -> RowMapping | None:
    update = jobs.update().where(condition).values(revision=jobs.c.revision + 1, **values)
    job = connection.execute(update.returning(jobs)).mappings().first()
    if job is not None:
        notifications.notify_listeners(connection)
    return job


def _finish_job(
    connection: Connection, condition: ColumnElement[bool], status: JobStatus, **values: Any
) -> RowMapping | None:
    return _update_job(
        connection, condition, status=status, finished_at=Now(), warning=None, **values
    )


def _requeue_job(
    connection: Connection, condition: ColumnElement[bool], **values: Any
) -> RowMapping | None:
    reset_values = {"started_at": None, "progress": None, "dispatches": 0, "due_at": Now()}
    return _update_job(connection, condition, status="queued", **reset_values, **values)
