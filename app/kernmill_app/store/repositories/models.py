"""Trained models: the model file, and a summary that is readable without loading that file."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sqlalchemy import Connection, Engine, RowMapping, Select, Text, select, type_coerce

from kernmill_app.core.errors import Conflict, NotFound
from kernmill_app.store.blobs import storage
from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.db import notifications
from kernmill_app.store.db.clock import Now
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import aliases, models
from kernmill_app.store.repositories.queries import (
    Label,
    add_labels,
    build_tag_labels,
    delete_row,
    find_row,
    generate_id,
)
from kernmill_solver.model.model import Model

ID_PREFIX = "model"

# A summary lists every input column. Parsing one with 2**20 columns takes about 90 MiB.
_METADATA_COLUMNS = [column for column in models.c if column is not models.c.summary]
UNPARSED_COLUMNS = [*_METADATA_COLUMNS, type_coerce(models.c.summary, Text).label("summary")]
"""The columns of `models`, with `summary` as JSON text."""


def store_model(
    engine: Engine, model: Model, dataset_hashes: dict[str, str], job_id: str | None = None
) -> AbstractContextManager[tuple[Connection, str]]:
    """Store `model`, and yield the uncommitted transaction and the new id.

    `dataset_hashes` maps the id of each training dataset to its SHA-256. It is saved in the model
    file, so that a server that imports the file has it too.
    """
    model.metadata.datasets = dataset_hashes
    content = FileContent.from_writer(model.save)
    return store_model_file(engine, content, model.describe(), dataset_hashes, job_id)


@contextmanager
def store_model_file(
    engine: Engine,
    content: FileContent,
    summary: dict[str, Any],
    dataset_hashes: dict[str, str],
    job_id: str | None = None,
) -> Iterator[tuple[Connection, str]]:
    """Like `store_model`, for a saved model and the `summary` from its `Model.describe`."""
    model_id = generate_id(ID_PREFIX)
    spec = summary["spec"]
    lineage = {
        "dataset": spec["dataset"],
        "sha256": dataset_hashes.get(spec["dataset"]),
        "datasets": dataset_hashes,
        "seed": spec["seed"],
        "version": summary["version"],
        "tags": spec.get("tags") or {},
    }
    row = {"id": model_id, "job": job_id, "size": content.size, "created_at": Now()}
    with storage.store_file(engine, model_id, content) as connection:
        connection.execute(models.insert().values(lineage=lineage, summary=summary, **row))
        add_labels(connection, model_id, _build_labels(lineage, summary["task"]))
        yield connection, model_id


def _build_labels(lineage: dict[str, Any], task: str) -> list[Label]:
    return [
        ("task", task),
        ("seed", str(lineage["seed"])),
        ("version", lineage["version"]),
        *(("dataset", dataset_id) for dataset_id in lineage["datasets"]),
        *(("sha256", sha256) for sha256 in lineage["datasets"].values()),
        *build_tag_labels(lineage["tags"]),
    ]


def resolve_name(connection: Connection, name: str) -> RowMapping:
    """Return the row, without `summary`, of the model whose id or alias is `name`."""
    return _fetch_by_name(connection, select(*_METADATA_COLUMNS), name)


def get_model(engine: Engine, name: str) -> RowMapping:
    """Return the row of the model whose id or alias is `name`."""
    with connect_for_reading(engine) as connection:
        return _fetch_by_name(connection, select(models), name)


def get_metadata(engine: Engine, name: str) -> RowMapping:
    """Like `get_model`, without `summary`."""
    with connect_for_reading(engine) as connection:
        return resolve_name(connection, name)


def get_unparsed(engine: Engine, name: str) -> RowMapping:
    """Like `get_model`, with `summary` as JSON text."""
    with connect_for_reading(engine) as connection:
        return _fetch_by_name(connection, select(*UNPARSED_COLUMNS), name)


def _fetch_by_name(connection: Connection, query: Select, name: str) -> RowMapping:
    # An alias takes one statement, so that no move and deletion can come between it and its model.
    by_alias = query.join_from(models, aliases).where(aliases.c.name == name)
    if "\0" not in name:  # No stored name contains NUL, and Postgres rejects it.
        for statement in (query.where(models.c.id == name), by_alias):
            if row := connection.execute(statement).mappings().first():
                return row
    raise NotFound("model", name)


def read_model_file(engine: Engine, row: RowMapping) -> Iterator[bytes]:
    return storage.read_chunks(engine, "model", row["id"], row["size"])


def load_model(engine: Engine, row: RowMapping) -> Model:
    with storage.open_file(engine, "model", row["id"], row["size"]) as file:
        return Model.load(file)


def delete_model(engine: Engine, name: str) -> None:
    """Delete a model, or raise `Conflict` if an alias points at it."""
    with engine.begin() as connection:
        notifications.invalidate_caches(connection)
        model_id = resolve_name(connection, name)["id"]
        if alias := find_row(connection, aliases.c.model, model_id):
            raise Conflict(
                f"Alias {alias['name']!r} points at {model_id}. Move or delete the alias first.",
                "model_in_use",
            )
        delete_row(connection, models, model_id)
    storage.delete_file(engine, model_id)
