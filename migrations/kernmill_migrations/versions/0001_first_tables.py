"""Create the initial schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _build_required_columns(column_type, *names):
    return [sa.Column(name, column_type, nullable=False) for name in names]


def _build_nullable_columns(column_type, *names):
    return [sa.Column(name, column_type) for name in names]


def _create_resource_table(name, *elements):
    id_column = sa.Column("id", sa.Text, primary_key=True)
    op.create_table(name, id_column, *_build_required_columns(sa.Double, "created_at"), *elements)


def upgrade() -> None:
    _create_storage_tables()
    _create_job_table()
    _create_alias_and_key_tables()


def _create_storage_tables() -> None:
    op.create_table(
        "chunks",
        sa.Column("owner", sa.Text, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        *_build_required_columns(sa.Double, "created_at"),
        *_build_required_columns(sa.LargeBinary, "data"),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Disables TOAST compression, which is slow on arrays and saves little space.
        op.execute("ALTER TABLE chunks ALTER COLUMN data SET STORAGE EXTERNAL")
    _create_resource_table(
        "datasets",
        *_build_required_columns(sa.BigInteger, "size"),
        *_build_required_columns(sa.Text, "name", "sha256", "summary"),
    )
    _create_resource_table(
        "models",
        *_build_required_columns(sa.BigInteger, "size"),
        *_build_nullable_columns(sa.Text, "job"),
        *_build_required_columns(sa.Text, "lineage", "summary"),
    )
    op.create_table(
        "labels",
        sa.Column("owner", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
    )
    op.create_index("labels_digest", "labels", ["digest", "owner"])


def _create_job_table() -> None:
    _create_resource_table(
        "jobs",
        *_build_required_columns(sa.Integer, "revision", "attempts", "losses", "dispatches"),
        *_build_required_columns(sa.Double, "due_at", "time_limit"),
        *_build_nullable_columns(sa.Double, "started_at", "finished_at"),
        *_build_required_columns(sa.Text, "status", "key_id", "key_name", "spec"),
        *_build_nullable_columns(sa.Text, "idempotency_key", "alias_move", "model"),
        *_build_nullable_columns(sa.Text, "progress", "timings", "error", "gate"),
        sa.UniqueConstraint("key_id", "idempotency_key", name="jobs_idempotency"),
    )
    op.create_index("jobs_status", "jobs", ["status", "id"])


def _create_alias_and_key_tables() -> None:
    op.create_table(
        "aliases",
        sa.Column("name", sa.Text, primary_key=True),
        *_build_required_columns(sa.Text, "model", "move"),
        *_build_required_columns(sa.Double, "updated_at"),
        sa.ForeignKeyConstraint(["model"], ["models.id"], name="aliases_model"),
    )
    _create_resource_table(
        "alias_moves",
        *_build_required_columns(sa.Text, "alias", "action", "by"),
        *_build_nullable_columns(sa.Text, "model", "previous", "undo", "job"),
    )
    op.create_index("alias_moves_alias", "alias_moves", ["alias", "id"])
    _create_resource_table(
        "keys",
        *_build_required_columns(sa.Text, "name", "role", "digest"),
        sa.UniqueConstraint("digest", name="keys_digest"),
    )
    epoch = op.create_table("epoch", *_build_required_columns(sa.BigInteger, "value"))
    op.bulk_insert(epoch, [{"value": 0}])
