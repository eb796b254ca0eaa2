"""Finding the stored dataset that an upload would duplicate."""

from sqlalchemy import Engine, RowMapping

from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import datasets, jobs
from kernmill_app.store.repositories.queries import Label, add_labels, select_by_labels
from kernmill_solver import __version__
from kernmill_solver.readers import ReadOptions


def _build_label(sha256: str, name: str, options: ReadOptions) -> Label:
    """Combine every input that determines which table a file is parsed into."""
    return "reuse", sha256, name, options.model_dump_json(), __version__


def mark_reusable(engine: Engine, dataset: RowMapping, options: ReadOptions) -> None:
    label = _build_label(dataset["sha256"], dataset["name"], options)
    with engine.begin() as connection:
        add_labels(connection, dataset["id"], [label])


def find_reusable(
    engine: Engine, sha256: str, name: str, options: ReadOptions
) -> RowMapping | None:
    """Return the oldest match that a job has used. Until then, its uploader may delete it."""
    matches = select_by_labels(datasets, [_build_label(sha256, name, options)]).order_by(
        datasets.c.id
    )
    with connect_for_reading(engine) as connection:
        for dataset_id in connection.scalars(matches.with_only_columns(datasets.c.id)).all():
            job_ids = select_by_labels(jobs, [("dataset", dataset_id)]).with_only_columns(jobs.c.id)
            if connection.scalar(job_ids.limit(1)):
                query = matches.where(datasets.c.id == dataset_id)
                return connection.execute(query).mappings().first()
    return None
