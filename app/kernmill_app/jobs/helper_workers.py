"""The leases of helper workers, which compute subtasks of a job that another worker has claimed.

The worker that claimed a job is its coordinator, and opens it to helpers once it has run long
enough. Each helper holds its own lease, a row of `assistants`, which is valid only under the
coordinator's claim. The loss of a helper discards only the subtasks that it was computing.
"""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Engine, RowMapping, Select, and_, exists, func, select

from kernmill_app.core.settings import Settings
from kernmill_app.jobs import lifecycle
from kernmill_app.jobs.lifecycle import Attempt
from kernmill_app.store.db import notifications
from kernmill_app.store.db.clock import Now
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import assistants, jobs
from kernmill_app.store.repositories.queries import generate_id

_IS_UNDER_CURRENT_CLAIM = and_(
    assistants.c.job == jobs.c.id, assistants.c.claim == jobs.c.claims, jobs.c.status == "running"
)
IS_HELPER_ACTIVE = and_(_IS_UNDER_CURRENT_CLAIM, assistants.c.due_at > Now())


class HelperLease(NamedTuple):
    """A helper worker's lease on a job.

    Attributes
    ----------
    id : str
        The id of its row in `assistants`.
    attempt : Attempt
        The coordinator's claim. The lease expires with it.
    """

    id: str
    attempt: Attempt


def open_to_helpers(engine: Engine, attempt: Attempt, remaining_seconds: float) -> None:
    """Accept helpers for `remaining_seconds`, which is the rest of the job's time limit."""
    with engine.begin() as connection:
        update = jobs.update().where(lifecycle.match_attempt(attempt))
        connection.execute(update.values(deadline=Now() + remaining_seconds))
        notifications.notify_listeners(connection)


def close_to_helpers(engine: Engine, attempt: Attempt) -> None:
    """Accept no more helpers, because the job's remaining work cannot be distributed."""
    with engine.begin() as connection:
        update = jobs.update().where(lifecycle.match_attempt(attempt))
        connection.execute(update.values(deadline=None))


def list_open_job_ids(engine: Engine, settings: Settings) -> list[str]:
    """Return the ids of the jobs that accept another helper."""
    with connect_for_reading(engine) as connection:
        return list(connection.scalars(_select_open_jobs(settings, jobs.c.id)))


def acquire_lease(
    engine: Engine, settings: Settings, job_id: str | None = None
) -> tuple[HelperLease, RowMapping] | None:
    """Join the job `job_id`, or any job, as a helper. Return None if none accepts a helper.

    The returned job row also has `elapsed_seconds`, the used part of its time limit.
    """
    elapsed_seconds = jobs.c.time_limit - (jobs.c.deadline - Now())
    query = _select_open_jobs(settings, jobs, elapsed_seconds.label("elapsed_seconds")).limit(1)
    if job_id is not None:
        query = query.where(jobs.c.id == job_id)
    with engine.begin() as connection:
        job = connection.execute(query).mappings().first()
        if job is None:
            return None
        lease_id = generate_id("assistant")
        insert = assistants.insert().values(
            id=lease_id, job=job["id"], claim=job["claims"], due_at=Now() + settings.lease_seconds
        )
        connection.execute(insert)
    return HelperLease(lease_id, Attempt.from_job(job)), job


def is_current(engine: Engine, lease: HelperLease) -> bool:
    with connect_for_reading(engine) as connection:
        return connection.scalar(select(assistants.c.id).where(_match_lease(lease))) is not None


def renew_lease(engine: Engine, lease: HelperLease, lease_seconds: float) -> bool:
    """Extend `lease`. Return False if it, or the coordinator's claim, has expired."""
    with engine.begin() as connection:
        update = assistants.update().where(_match_lease(lease))
        return connection.execute(update.values(due_at=Now() + lease_seconds)).rowcount == 1


def release_lease(engine: Engine, lease: HelperLease) -> None:
    """End `lease` without counting a loss."""
    with engine.begin() as connection:
        connection.execute(assistants.delete().where(assistants.c.id == lease.id))


def expire_lease(engine: Engine, lease: HelperLease) -> None:
    """End `lease` and keep its row, which counts as a loss."""
    with engine.begin() as connection:
        connection.execute(assistants.update().where(assistants.c.id == lease.id).values(due_at=0))


def find_preempting_job(engine: Engine, lease: Attempt | HelperLease) -> str | None:
    """Return the id of a queued job to which the holder of `lease` should yield.

    Helpers yield first, the newest first, and to any job. A coordinator yields only to a job that
    has had no time slice yet, or to an older one.
    """
    # Each worker that yields before this one takes one queued job.
    earlier_yield_count = select(func.count()).select_from(assistants, jobs).where(IS_HELPER_ACTIVE)
    query = lifecycle.NEXT_QUEUED_JOB
    if isinstance(lease, HelperLease):
        earlier_yield_count = earlier_yield_count.where(assistants.c.id > lease.id)
    else:
        query = query.where(~jobs.c.paused | (jobs.c.id < lease.job_id))
    query = query.offset(earlier_yield_count.correlate(None).scalar_subquery())
    with connect_for_reading(engine) as connection:
        return connection.scalar(query)


def _select_open_jobs(settings: Settings, *columns: Any) -> Select:
    """Select jobs that accept a helper, by helper count. `max_attempts` losses close a job."""
    count = select(func.count()).select_from(assistants).correlate(jobs)
    active_count = count.where(IS_HELPER_ACTIVE).scalar_subquery()
    loss_count = count.where(
        _IS_UNDER_CURRENT_CLAIM, assistants.c.due_at <= Now()
    ).scalar_subquery()
    return (
        select(*columns)
        .where(jobs.c.status == "running", jobs.c.deadline > Now(), jobs.c.due_at > Now())
        .where(active_count + 1 < settings.workers_per_job, loss_count < settings.max_attempts)
        .order_by(active_count, jobs.c.id)
    )


def _match_lease(lease: HelperLease) -> ColumnElement[bool]:
    is_active = exists().where(IS_HELPER_ACTIVE).correlate(assistants)
    return and_(assistants.c.id == lease.id, is_active)
