"""Time listing many jobs, which are copies of one real job's database row."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import orjson
from sqlalchemy import Engine, select

from benchmarks.sweep.context import (
    CLI,
    CLIENT,
    HTTP,
    Operation,
    SweepCase,
    SweepContext,
    make_dataset,
)
from benchmarks.sweep.training import GAUSSIAN_SPEC
from kernmill_app.core.settings import Settings
from kernmill_app.store.db import schema
from kernmill_app.store.db.engine import open_database
from kernmill_app.store.repositories.queries import generate_id


@contextmanager
def _open_engine(context: SweepContext) -> Iterator[Engine]:
    url = context.server.settings.get("database_url")
    engine = open_database(Settings(data_dir=context.server.data_dir, database_url=url))
    yield engine
    engine.dispose()


def replace_jobs_with_copies(context: SweepContext, job_count: int, spec: dict) -> None:
    job_id = context.client.train(*make_dataset(300), **spec)["job"]
    with _open_engine(context) as engine, engine.begin() as connection:
        query = select(schema.jobs).where(schema.jobs.c.id == job_id)
        row = dict(connection.execute(query).mappings().one(), idempotency_key=None)
        connection.execute(schema.jobs.delete())
        connection.execute(
            schema.jobs.insert(), [row | {"id": generate_id("job")} for _ in range(job_count)]
        )


def _serialize_jobs_from_database(engine: Engine) -> None:
    with engine.connect() as connection:
        for batch in connection.execute(select(schema.jobs)).mappings().partitions(1000):
            orjson.dumps([dict(row) for row in batch], option=orjson.OPT_NON_STR_KEYS)


def _fetch_all_pages(context: SweepContext) -> None:
    cursor = ""
    while cursor is not None:
        response = context.send_request("GET", "/v1/jobs", params={"limit": 1000, "cursor": cursor})
        cursor = orjson.loads(response.content)["next"]


def iter_list_cases(context: SweepContext) -> Iterator[SweepCase]:
    # A search's row includes its leaderboard, so it is many times the size of a single fit's.
    for job_count, kind, spec in (
        (100, "fits", GAUSSIAN_SPEC),
        (10_000, "fits", GAUSSIAN_SPEC),
        (1_000, "searches", {}),
    ):
        name = f"{job_count:,} jobs, all {kind}"
        if context.is_selected(name):
            replace_jobs_with_copies(context, job_count, spec)
            operations: dict[str, Operation] = {
                HTTP: partial(_fetch_all_pages, context),
                CLIENT: lambda: sum(1 for _ in context.client.jobs()),
                CLI: partial(context.run_cli, "jobs"),
            }
            with _open_engine(context) as engine:
                yield SweepCase(
                    name, "SQL to JSON", partial(_serialize_jobs_from_database, engine), operations
                )
