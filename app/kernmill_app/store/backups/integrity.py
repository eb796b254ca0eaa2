"""Detecting a truncated or corrupt backup.

A backup stores a CRC-32 of its rows in the `user_version` field of the SQLite header, and marks
that with its `application_id`. Backups of releases up to 0.4.0 have no checksum, so each of their
values is validated instead, and each stored file against the CRC-32s of its own zip archive.
"""

import sqlite3
import zipfile
import zlib
from itertools import accumulate
from pathlib import Path

import orjson
from sqlalchemy import Connection, MetaData, Table, func, inspect, null, or_, select
from sqlalchemy.exc import SQLAlchemyError

from kernmill_app.core.errors import SetupError
from kernmill_app.store.blobs.chunking import ChunkedFile, StoredChunk
from kernmill_app.store.db import migration, schema

_APPLICATION_ID = int.from_bytes(b"KMIL")
_STORAGE_CLASSES = {bool: "integer", int: "integer", float: "real", str: "text", bytes: "blob"}


class _CorruptBackupError(Exception):
    pass


def write_checksum(backup: Connection, metadata: MetaData) -> None:
    backup.exec_driver_sql(f"PRAGMA application_id = {_APPLICATION_ID}")
    backup.exec_driver_sql(f"PRAGMA user_version = {_compute_checksum(backup, metadata)}")


def verify_backup(backup: Connection, backup_path: Path) -> MetaData:
    """Read all of a backup, and return its tables. Raises `SetupError` if it is corrupt."""
    try:
        _verify_pages(backup, backup_path.stat().st_size)
        metadata = _verify_schema(backup)
        if _read_pragma(backup, "application_id") != _APPLICATION_ID:
            _verify_rows(backup, metadata)
        elif _read_pragma(backup, "user_version") != _compute_checksum(backup, metadata):
            raise _CorruptBackupError("its rows do not match their checksum")
    except (_CorruptBackupError, SQLAlchemyError, sqlite3.Error, UnicodeDecodeError) as error:
        # sqlite3 appends undecodable text, which is users' data, to its message.
        reason = str(getattr(error, "orig", error)).partition(" with text ")[0]
        raise SetupError(
            f"{backup_path} holds no readable Kernmill data: {reason}. Nothing was restored."
        ) from None
    return metadata


def _read_pragma(backup: Connection, name: str) -> int:
    return backup.exec_driver_sql(f"PRAGMA {name}").scalar_one()


def _compute_checksum(backup: Connection, metadata: MetaData) -> int:
    """Return the CRC-32 of the revision and of all rows, as a signed 32-bit integer."""
    checksum = zlib.crc32(migration.read_revision(backup).encode())
    for table_name in sorted(metadata.tables):
        for row in backup.exec_driver_sql(f'SELECT * FROM "{table_name}" ORDER BY rowid'):
            for value in row:
                encoded = value if isinstance(value, bytes) else f"{value!a},".encode()
                checksum = zlib.crc32(encoded, checksum)
    return int.from_bytes(checksum.to_bytes(4), signed=True)


def _verify_pages(backup: Connection, file_size: int) -> None:
    # SQLite reads the missing end of a page as zeros, and its integrity check accepts that.
    if partial_page_bytes := file_size % _read_pragma(backup, "page_size"):
        raise _CorruptBackupError(f"it is truncated {partial_page_bytes:,} bytes into a page")
    result = backup.exec_driver_sql("PRAGMA integrity_check(1)").scalar_one()
    if result != "ok":
        raise _CorruptBackupError(f"SQLite's integrity check reports {result.splitlines()[-1]!r}")


def _verify_schema(backup: Connection) -> MetaData:
    if not migration.has_kernmill_schema(backup):
        raise _CorruptBackupError("it does not have Kernmill's tables")
    revision = migration.read_revision(backup)
    try:
        metadata = migration.build_revision_metadata(revision)
    except SetupError:
        raise _CorruptBackupError(
            f"its revision {revision!r} is unknown. If a newer Kernmill wrote it, upgrade this one"
        ) from None
    inspector = inspect(backup)
    for table in metadata.sorted_tables:
        columns = inspector.get_columns(table.name) if inspector.has_table(table.name) else []
        if {column["name"] for column in columns} != set(table.c.keys()):
            raise _CorruptBackupError(f"the table {table.name} does not have the expected columns")
    return metadata


def _verify_rows(backup: Connection, metadata: MetaData) -> None:
    for table in metadata.sorted_tables:
        _verify_value_types(backup, table)
        _verify_text_values(backup, table)
    if violation := backup.exec_driver_sql("PRAGMA foreign_key_check").first():
        raise _CorruptBackupError(f"a row of {violation.table} violates a foreign key")
    if backup.scalar(select(func.count()).select_from(schema.epoch)) != 1:
        raise _CorruptBackupError("the table epoch does not have exactly one row")
    for table in (schema.datasets, schema.models):
        for owner_id, size in backup.execute(select(table.c.id, table.c.size)).all():
            try:
                _verify_stored_file(backup, metadata.tables["chunks"], owner_id, size)
            except Exception as error:  # zipfile and LZ4 raise many types for corrupt input.
                raise _CorruptBackupError(f"the file of {owner_id} is corrupt ({error})") from None


def _verify_value_types(backup: Connection, table: Table) -> None:
    type_mismatches = [
        func.typeof(column).not_in(["null", _STORAGE_CLASSES[column.type.python_type]])
        for column in table.c
    ]
    if backup.scalar(select(1).select_from(table).where(or_(*type_mismatches)).limit(1)):
        raise _CorruptBackupError(f"the table {table.name} has a value of the wrong type")


def _verify_text_values(backup: Connection, table: Table) -> None:
    """Decode every text value as UTF-8, and parse those of JSON columns."""
    json_columns = {
        (current_table.name, column.name)
        for current_table in schema.metadata.sorted_tables
        for column in current_table.c
        if isinstance(column.type, schema.JsonText)
    }
    for column in table.c:
        if column.type.python_type is not str:
            continue
        for value in backup.scalars(select(column).where(column.is_not(None))):
            if (table.name, column.name) in json_columns:
                try:
                    orjson.loads(value)
                except orjson.JSONDecodeError:
                    raise _CorruptBackupError(f"a value of {column} is not JSON") from None


def _verify_stored_file(backup: Connection, chunks: Table, owner_id: str, size: int) -> None:
    # Revisions before 0003 have no compressed chunks.
    uncompressed_size = chunks.c.unpacked if "unpacked" in chunks.c else null()
    is_owned = chunks.c.owner == owner_id

    def fetch_chunk(position: int) -> bytes:
        query = select(chunks.c.data, uncompressed_size).where(chunks.c.position == position)
        return StoredChunk(*backup.execute(query.where(is_owned)).one()).decompress()

    chunk_sizes = select(func.coalesce(uncompressed_size, func.length(chunks.c.data)))
    chunk_sizes = chunk_sizes.where(is_owned).order_by(chunks.c.position)
    offsets = [0, *accumulate(backup.scalars(chunk_sizes))]
    if offsets[-1] != size:
        raise ValueError(f"it has {offsets[-1]:,} of {size:,} bytes")
    with zipfile.ZipFile(ChunkedFile(fetch_chunk, offsets)) as archive:
        if member_name := archive.testzip():
            raise ValueError(f"{member_name} does not match its checksum")
