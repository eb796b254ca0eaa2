"""Notifying other processes of a commit."""

import time
from typing import Any

from sqlalchemy import Connection, Engine, select

from kernmill_app.store.db.postgres import is_pooled_connection
from kernmill_app.store.db.schema import epoch

_CHANNEL = "kernmill"
# Where notifications are unavailable: a query whose result changes with every commit, and the
# seconds between polls. SQLite's reads shared memory, and takes microseconds.
_POLL_QUERIES = {
    "sqlite": ("PRAGMA data_version", 0.005),
    "postgresql": ("SELECT txid_current_snapshot()::text", 0.05),
}


def notify_listeners(connection: Connection) -> None:
    """Wake every `CommitListener` when this transaction commits."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"NOTIFY {_CHANNEL}")


def invalidate_caches(connection: Connection) -> None:
    """Invalidate every API process's cached lookups of aliases, models and keys.

    This also locks the row of `epoch` until the commit. Called first in a transaction, it
    serializes alias moves and deletions, so the rows that are read after it cannot change.
    """
    connection.execute(epoch.update().values(value=epoch.c.value + 1))
    notify_listeners(connection)


def read_epoch(connection: Connection) -> int:
    """Return the counter that `invalidate_caches` increments."""
    return connection.execute(select(epoch.c.value)).scalar_one()


class CommitListener:
    """Waits for commits by other connections, on a dedicated connection.

    It uses LISTEN on a direct connection to Postgres. It polls SQLite, and also a pooler, where
    LISTEN would subscribe a server session that other clients share.

    Parameters
    ----------
    engine : Engine
        The engine from whose pool the connection is detached.
    """

    def __init__(self, engine: Engine) -> None:
        # This reference keeps the pool from closing the connection as garbage.
        self._pool_proxy = engine.raw_connection()
        driver_connection: Any = self._pool_proxy.driver_connection
        self._connection = driver_connection
        self._pool_proxy.detach()
        self._poll_query, self._poll_interval_seconds = _POLL_QUERIES[engine.dialect.name]
        self._is_subscribed = False
        if engine.dialect.name == "postgresql":
            self._connection.autocommit = True
            self._is_subscribed = not is_pooled_connection(self._connection)
        if self._is_subscribed:
            self._connection.execute(f"LISTEN {_CHANNEL}")
        else:
            self._version = self._read_version()

    def wait(self, timeout: float) -> None:
        """Return after a notifying commit since the last call, or after `timeout` seconds."""
        if self._is_subscribed:
            for _ in self._connection.notifies(timeout=timeout, stop_after=1):
                pass
            return
        deadline = time.monotonic() + timeout
        previous_version = self._version
        while self._version == previous_version and time.monotonic() < deadline:
            # Sleeping first bounds the caller's query rate on a busy server.
            time.sleep(self._poll_interval_seconds)
            self._version = self._read_version()

    def _read_version(self) -> int | str:
        return self._connection.execute(self._poll_query).fetchone()[0]

    def close(self) -> None:
        self._pool_proxy.invalidate()  # Skips the rollback, which fails on a lost connection.
        self._connection.close()
