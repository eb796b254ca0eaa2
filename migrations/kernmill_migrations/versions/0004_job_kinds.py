"""Add the columns `kind`, `result` and `warning` to `jobs`."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("kind", sa.Text, nullable=False, server_default="training"))
    op.add_column("jobs", sa.Column("result", sa.Text))
    op.add_column("jobs", sa.Column("warning", sa.Text))
