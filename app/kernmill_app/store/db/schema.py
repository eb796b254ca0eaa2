"""The tables. A change here needs a migration, and a test checks that the two agree."""

from typing import Any

import orjson
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    false,
)


class JsonText(TypeDecorator):
    """JSON stored as text, because JSONB reorders keys and rejects an escaped NUL."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        if value is None:
            return None
        return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else orjson.loads(value)


metadata = MetaData()

# Timestamps are seconds since the Unix epoch, from the database's clock.

chunks = Table(
    "chunks",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("created_at", Double, nullable=False),
    Column("data", LargeBinary, nullable=False),
    # The uncompressed size in bytes if `data` is an LZ4 frame, otherwise NULL.
    Column("unpacked", Integer),
)

datasets = Table(
    "datasets",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("summary", JsonText, nullable=False),
)

models = Table(
    "models",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job", Text),
    Column("size", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("lineage", JsonText, nullable=False),
    Column("summary", JsonText, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("status", Text, nullable=False),
    # Incremented by each change that is visible to clients.
    Column("revision", Integer, nullable=False, default=0),
    # A fencing token, incremented by each claim. A worker writes only while its value is current.
    Column("claims", Integer, nullable=False, server_default="0"),
    # The number of claims that did not resume a paused job, one that yielded to another job.
    Column("attempts", Integer, nullable=False, default=0),
    Column("paused", Boolean, nullable=False, server_default=false()),
    # The numbers of attempts whose worker was lost, and of queue entries for the next attempt.
    Column("losses", Integer, nullable=False, default=0),
    Column("dispatches", Integer, nullable=False, default=1),
    # Running: when the lease expires. Queued: when to check that the queue still has the job,
    # which is also the sort key of queued jobs.
    Column("due_at", Double, nullable=False),
    Column("key_id", Text, nullable=False),
    Column("key_name", Text, nullable=False),
    Column("idempotency_key", Text),
    Column("time_limit", Double, nullable=False),
    # When the time limit expires. It is set only while the job accepts helper workers.
    Column("deadline", Double),
    # The id of the latest move, at submission, of the alias that the job may promote to.
    Column("alias_move", Text),
    Column("model", Text),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("spec", JsonText, nullable=False),
    Column("progress", JsonText),
    Column("timings", JsonText),
    Column("error", JsonText),
    Column("gate", JsonText),
    Column("kind", Text, nullable=False, server_default="training"),
    # The output of a succeeded job of any kind but training, whose output is `model`.
    Column("result", JsonText),
    # Set while the job is queued and no worker is starting jobs.
    Column("warning", Text),
    UniqueConstraint("key_id", "idempotency_key", name="jobs_idempotency"),
    Index("jobs_status", "status", "id"),
    Index("jobs_due", "status", "due_at", "id"),
)

# The leases of helper workers on unfinished jobs.
assistants = Table(
    "assistants",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job", Text, nullable=False),
    Column("claim", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
)

# The claims and results of the subtasks of unfinished jobs.
parts = Table(
    "parts",
    metadata,
    Column("job", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    # A helper worker's id, or the coordinator's claim number.
    Column("holder", Text, nullable=False),
    # The seconds of the job's time limit that had elapsed when the result was stored.
    Column("spent", Double),
    Column("result", LargeBinary),
)

labels = Table(
    "labels",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("digest", Text, primary_key=True),
    Index("labels_digest", "digest", "owner"),
)

aliases = Table(
    "aliases",
    metadata,
    Column("name", Text, primary_key=True),
    Column("model", Text, ForeignKey("models.id", name="aliases_model"), nullable=False),
    Column("move", Text, nullable=False),
    Column("updated_at", Double, nullable=False),
)

alias_moves = Table(
    "alias_moves",
    metadata,
    Column("id", Text, primary_key=True),
    Column("alias", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("model", Text),
    Column("previous", Text),
    # The move that a rollback from this one restores.
    Column("undo", Text),
    Column("by", Text, nullable=False),
    Column("job", Text),
    Column("created_at", Double, nullable=False),
    Index("alias_moves_alias", "alias", "id"),
)

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    UniqueConstraint("digest", name="keys_digest"),
)

# One row: a counter that is incremented whenever the caches of API processes become stale.
epoch = Table("epoch", metadata, Column("value", BigInteger, nullable=False))
