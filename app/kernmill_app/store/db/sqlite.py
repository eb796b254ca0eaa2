"""SQLite engines, and checkpoints that cannot trigger SQLite's WAL-reset bug.

Before SQLite 3.51.3, committed pages can be lost if a writer resets the write-ahead log (WAL)
while another connection starts a checkpoint (https://sqlite.org/wal.html#walresetbug). That needs
a checkpoint that does not hold the write lock: an automatic or PASSIVE one, or one of another mode
that falls back to PASSIVE after its busy timeout.

Automatic checkpoints are therefore disabled, and `_run_checkpoint` holds the write lock on a second
connection. The checkpoint by the last connection to close is safe: it has an exclusive file lock.
"""

import logging
import os
import sqlite3
import time
from contextlib import AbstractContextManager, closing
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event

from kernmill_app.core.errors import SetupError

log = logging.getLogger(__name__)

# A commit that leaves a larger WAL runs a checkpoint. The next reset truncates it to this size.
_WAL_LIMIT_BYTES = 16 << 20
_BUSY_TIMEOUT_SECONDS = 30
_CHECKPOINT_TIMEOUT_SECONDS = 1
_TRUNCATE_TIMEOUT_SECONDS = 2
_TRUNCATE_RETRY_SECONDS = 0.02
# More than a WAL of one frame, at any page size.
_TRUNCATED_WAL_BYTES = 128 << 10


def create_sqlite_engine(url: URL, **engine_options: Any) -> Engine:
    if sqlite3.sqlite_version_info < (3, 35):  # The first version with RETURNING.
        raise SetupError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and Kernmill needs 3.35 or later. "
            "Use another Python, or set KERNMILL_DATABASE_URL to a Postgres database."
        )
    connect_args = {"timeout": _BUSY_TIMEOUT_SECONDS, "factory": _CheckpointingConnection}
    engine = create_engine(url, connect_args=connect_args, **engine_options)
    add_connection_pragma(engine, "foreign_keys", "ON")
    add_connection_pragma(engine, "journal_size_limit", _WAL_LIMIT_BYTES)
    return engine


def add_connection_pragma(engine: Engine, name: str, value: str | int) -> None:
    """Run `PRAGMA name = value` on each connection that `engine` opens from now on."""

    def apply_pragma(connection: sqlite3.Connection, _: object) -> None:
        connection.execute(f"PRAGMA {name} = {value}")

    event.listen(engine, "connect", apply_pragma)


class _CheckpointingConnection(sqlite3.Connection):
    """Replaces SQLite's automatic checkpoint after a commit with `_run_checkpoint`."""

    def __init__(self, database: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(database, *args, **kwargs)
        self._database_path = os.path.realpath(database)
        self.execute("PRAGMA wal_autocheckpoint = 0")

    def commit(self) -> None:
        was_in_transaction = self.in_transaction
        super().commit()
        if was_in_transaction and _get_wal_size(self._database_path) > _WAL_LIMIT_BYTES:
            try:
                _run_checkpoint(self._database_path)
            except sqlite3.Error as error:  # The commit is durable, and the next one retries.
                log.debug("The checkpoint of %s failed: %s", self._database_path, error)


def truncate_wal(database_path: str) -> None:
    """Checkpoint and truncate the WAL, which also shrinks the database file after a deletion.

    Gives up after `_TRUNCATE_TIMEOUT_SECONDS` if a reader, such as a backup, still uses the WAL.
    """
    database_path = os.path.realpath(database_path)
    deadline = time.monotonic() + _TRUNCATE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if _run_checkpoint(database_path):
            _reset_wal(database_path)
            if _get_wal_size(database_path) <= _TRUNCATED_WAL_BYTES:
                return
        time.sleep(_TRUNCATE_RETRY_SECONDS)


def _run_checkpoint(database_path: str) -> bool:
    """Copy the WAL to the database under the write lock. Returns whether all of it was copied."""
    with _connect(database_path) as lock_holder, _connect(database_path) as checkpointer:
        lock_holder.execute("BEGIN IMMEDIATE")
        result = checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    is_busy, frame_count, copied_frame_count = result
    return not is_busy and copied_frame_count == frame_count


def _reset_wal(database_path: str) -> None:
    """Commit one unchanged page. The first commit after a complete checkpoint resets the WAL."""
    with _connect(database_path) as connection:
        connection.execute("PRAGMA journal_size_limit = 0")
        connection.execute("BEGIN IMMEDIATE")
        (user_version,) = connection.execute("PRAGMA user_version").fetchone()
        connection.execute(f"PRAGMA user_version = {user_version}")
        connection.commit()


def _connect(database_path: str) -> AbstractContextManager[sqlite3.Connection]:
    return closing(
        sqlite3.connect(
            database_path, timeout=_CHECKPOINT_TIMEOUT_SECONDS, factory=_CheckpointingConnection
        )
    )


def _get_wal_size(database_path: str) -> int:
    try:
        return os.path.getsize(f"{database_path}-wal")
    except FileNotFoundError:
        return 0
