"""Uploaded datasets. They are stored parsed, so no job parses a file again."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, Engine, RowMapping, func, select

from kernmill_app.core.errors import Conflict, NotFound
from kernmill_app.store.blobs import storage
from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.db.clock import Now
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import datasets, jobs
from kernmill_app.store.repositories.queries import (
    delete_row,
    generate_id,
    get_row,
    select_by_labels,
)
from kernmill_solver.tables import Table

MAX_IN_PROCESS_BYTES = 64 << 20
"""The API process loads no larger table. It validates a job on one in a subprocess."""


def create_dataset(
    engine: Engine, name: str, sha256: str, content: FileContent, summary: dict[str, Any]
) -> RowMapping:
    """Store a dataset. `content` is from `Table.save`, and `sha256` is of the uploaded file."""
    dataset_id = generate_id("ds")
    statement = datasets.insert().values(
        id=dataset_id,
        name=name,
        sha256=sha256,
        size=content.size,
        created_at=Now(),
        summary=summary,
    )
    with storage.store_file(engine, dataset_id, content) as connection:
        return connection.execute(statement.returning(datasets)).mappings().one()


def get_dataset(engine: Engine, dataset_id: str) -> RowMapping:
    with connect_for_reading(engine) as connection:
        return get_row(connection, datasets.c.id, dataset_id, "dataset")


def get_hashes(engine: Engine, dataset_ids: list[str]) -> dict[str, str]:
    """Map each of `dataset_ids` that exists to its SHA-256."""
    query = select(datasets.c.id, datasets.c.sha256).where(datasets.c.id.in_(dataset_ids))
    with connect_for_reading(engine) as connection:
        return dict(connection.execute(query).all())


def get_total_size(engine: Engine, dataset_ids: list[str]) -> int:
    query = select(func.sum(datasets.c.size)).where(datasets.c.id.in_(dataset_ids))
    with connect_for_reading(engine) as connection:
        return int(connection.scalar(query) or 0)


def lock_datasets(connection: Connection, dataset_ids: Collection[str]) -> None:
    """Lock the datasets against deletion until the transaction ends, or raise `NotFound`.

    On SQLite, the transaction must already have written, so that it holds the write lock.
    """
    query = select(datasets.c.id).where(datasets.c.id.in_(dataset_ids)).with_for_update(read=True)
    missing_ids = set(dataset_ids).difference(connection.scalars(query))
    if missing_ids:
        raise NotFound("dataset", min(missing_ids))


def delete_dataset(engine: Engine, dataset_id: str) -> None:
    """Delete a dataset, or raise `Conflict` if an unfinished job uses it."""
    get_dataset(engine, dataset_id)
    active_jobs = select_by_labels(jobs, [("dataset", dataset_id)]).where(
        jobs.c.finished_at.is_(None)
    )
    with engine.begin() as connection:
        delete_row(connection, datasets, dataset_id)  # First, to wait for `lock_datasets`.
        job = connection.execute(active_jobs.limit(1)).first()
        if job is not None:
            raise Conflict(
                f"Job {job.id} is {job.status} and needs this dataset. Cancel it, or wait.",
                "dataset_in_use",
            )
    storage.delete_file(engine, dataset_id)


def load_table(engine: Engine, dataset_id: str, memory_mapped: bool = False) -> Table:
    """Load a dataset's table. With `memory_mapped`, temporary files back its large arrays."""
    # `get_dataset` would parse the summary, which for a wide table is slower than the load.
    size = get_total_size(engine, [dataset_id])
    if not size:
        raise NotFound("dataset", dataset_id)
    with storage.open_file(engine, "dataset", dataset_id, size) as file:
        return Table.load(file, memory_mapped)
