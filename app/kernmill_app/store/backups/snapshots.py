"""Backups: a snapshot of either database as a SQLite file, which restores into either.

Tables are copied at the database's own revision, so a backup can be taken before an upgrade and
restored after it.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    LargeBinary,
    MetaData,
    NullPool,
    create_engine,
    select,
)

from kernmill_app.core.errors import SetupError
from kernmill_app.store.backups import integrity
from kernmill_app.store.db import migration, schema

RowCounts = dict[str, int]

_REPORTED_TABLES = ("datasets", "models", "jobs", "aliases", "keys")


def create_backup(engine: Engine, backup_path: Path) -> RowCounts:
    """Copy a database that may be in use. `backup_path` is written atomically, with mode 0600."""
    if engine.dialect.name == "sqlite":
        database_path = Path(engine.url.database or "")
        if not database_path.exists():
            raise SetupError(f"There is no database at {database_path}. Specify --data-dir.")
        if backup_path.exists() and backup_path.samefile(database_path):
            raise SetupError(f"{backup_path} is the database itself. Specify another path.")
    with tempfile.TemporaryDirectory(prefix=".kernmill-", dir=backup_path.parent) as directory:
        temporary_path = Path(directory, "backup")
        temporary_path.touch(mode=0o600)
        with _open_snapshot(engine) as source, _open_backup(temporary_path).begin() as target:
            if not migration.has_kernmill_schema(source):
                raise SetupError("The database holds no readable Kernmill data.")
            revision = migration.read_revision(source)
            migration.upgrade_schema(target, revision)
            metadata = migration.build_revision_metadata(revision)
            row_counts = _copy_tables(source, target, metadata)
            integrity.write_checksum(target, metadata)
        os.replace(temporary_path, backup_path)
    return row_counts


def restore_backup(engine: Engine, backup_path: Path) -> RowCounts:
    """Verify a backup, then copy it into an empty database and migrate it, in one transaction."""
    with _open_snapshot(_open_backup(backup_path)) as source:
        metadata = integrity.verify_backup(source, backup_path)
        with migration.acquire_migration_lock(engine) as target:
            if migration.has_kernmill_schema(target):
                _drop_empty_schema(target)
            migration.upgrade_schema(target, migration.read_revision(source))
            row_counts = _copy_tables(source, target, metadata)
            migration.upgrade_schema(target, "head")
    return row_counts


def _open_backup(backup_path: Path) -> Engine:
    url = URL.create("sqlite", database=str(backup_path))
    return create_engine(url, poolclass=NullPool, hide_parameters=True)


@contextmanager
def _open_snapshot(engine: Engine) -> Iterator[Connection]:
    with engine.connect() as connection:
        if engine.dialect.name == "postgresql":
            connection.execution_options(isolation_level="REPEATABLE READ")
        else:
            connection.exec_driver_sql("BEGIN")  # sqlite3 begins a transaction only to write.
        yield connection


def _drop_empty_schema(connection: Connection) -> None:
    """Drop the empty tables that a server has created, which may be newer than the backup's."""
    metadata = migration.build_revision_metadata(migration.read_revision(connection))
    for table in metadata.sorted_tables:
        has_rows = connection.scalar(select(1).select_from(table).limit(1))
        if has_rows and table.name != schema.epoch.name:
            raise SetupError(
                f"This database already holds data, in the table {table.name}. Restore into a new "
                "one, with another --data-dir or KERNMILL_DATABASE_URL."
            )
    metadata.drop_all(connection)
    connection.exec_driver_sql(f"DROP TABLE {migration.VERSION_TABLE}")


def _copy_tables(source: Connection, target: Connection, metadata: MetaData) -> RowCounts:
    row_counts = dict.fromkeys(metadata.tables, 0)
    for table in metadata.sorted_tables:
        target.execute(table.delete())  # The migrations insert the row of `epoch`.
        has_large_rows = "summary" in table.c or any(
            isinstance(column.type, LargeBinary) for column in table.c
        )
        query = select(table).execution_options(yield_per=2 if has_large_rows else 200)
        for rows in source.execute(query).mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])
            row_counts[table.name] += len(rows)
    return {table_name: row_counts[table_name] for table_name in _REPORTED_TABLES}
