"""Add the tables of helper workers and subtasks, and the columns for pausing a job."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("claims", sa.Integer, nullable=False, server_default="0"))
    op.add_column(
        "jobs", sa.Column("paused", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("jobs", sa.Column("deadline", sa.Double))
    op.execute("UPDATE jobs SET claims = attempts")
    op.create_index("jobs_due", "jobs", ["status", "due_at", "id"])
    op.create_table(
        "assistants",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("job", sa.Text, nullable=False),
        sa.Column("claim", sa.Integer, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
    )
    op.create_table(
        "parts",
        sa.Column("job", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("spent", sa.Double),
        sa.Column("result", sa.LargeBinary),
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER TABLE parts ALTER COLUMN result SET STORAGE EXTERNAL")
