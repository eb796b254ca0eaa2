"""Aggregate statistics of jobs, datasets and models, for the metrics endpoint."""

from typing import NamedTuple

from sqlalchemy import Engine, func, select

from kernmill_app.store.db.clock import Now
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import datasets, jobs, models

RECENT_SECONDS = 3600


class JobStatistics(NamedTuple):
    """Aggregates over the jobs with one status.

    Attributes
    ----------
    job_count : int
        The number of jobs.
    oldest_age_seconds : float
        The time since the oldest job was submitted.
    recent_count : int
        The number of jobs that finished in the last `RECENT_SECONDS`.
    recent_total_seconds : float
        The sum of the times from submission to finish of those jobs.
    warning_count : int
        The number of jobs that have a warning.
    """

    job_count: int = 0
    oldest_age_seconds: float = 0
    recent_count: int = 0
    recent_total_seconds: float = 0
    warning_count: int = 0


class StoreStatistics(NamedTuple):
    """Job statistics by status, and the number and total bytes of files by resource kind."""

    jobs_by_status: dict[str, JobStatistics]
    file_counts: dict[str, int]
    file_bytes: dict[str, float]


def collect_statistics(engine: Engine) -> StoreStatistics:
    is_recent = jobs.c.finished_at > Now() - RECENT_SECONDS
    job_query = select(
        jobs.c.status,
        func.count(),
        Now() - func.min(jobs.c.created_at),
        func.count().filter(is_recent),
        func.coalesce(func.sum(jobs.c.finished_at - jobs.c.created_at).filter(is_recent), 0),
        func.count(jobs.c.warning),
    ).group_by(jobs.c.status)
    file_counts, file_bytes = {}, {}
    with connect_for_reading(engine) as connection:
        jobs_by_status = {row[0]: JobStatistics(*row[1:]) for row in connection.execute(job_query)}
        for resource_kind, table in (("dataset", datasets), ("model", models)):
            file_query = select(func.count(), func.sum(table.c.size))
            file_count, total_bytes = connection.execute(file_query).one()
            file_counts[resource_kind] = file_count
            file_bytes[resource_kind] = float(total_bytes or 0)
    return StoreStatistics(jobs_by_status, file_counts, file_bytes)
