"""Add the uncompressed size of an LZ4-compressed chunk."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("chunks", sa.Column("unpacked", sa.Integer))
    if op.get_bind().dialect.name == "postgresql":
        # TOAST compression of a wide model's summary takes five times as long as storing it.
        op.execute("ALTER TABLE models ALTER COLUMN summary SET STORAGE EXTERNAL")
