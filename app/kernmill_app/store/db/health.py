"""Checks that a reachable database also accepts writes."""

import errno
import os
import shutil

from sqlalchemy import Engine

from kernmill_app.core.errors import ServiceUnavailable
from kernmill_app.store.db.engine import connect_for_reading

# Reserved on SQLite's disk, where even a deletion needs space for the WAL.
MIN_FREE_BYTES = 16 << 20


def check_writable(engine: Engine) -> None:
    """Raise `ServiceUnavailable` if the database is read-only, or if SQLite's disk is full."""
    with connect_for_reading(engine) as connection:
        if engine.dialect.name == "postgresql":  # The setting is also on for a standby.
            is_read_only = connection.exec_driver_sql("SHOW transaction_read_only").scalar() == "on"
        else:
            database_path = engine.url.database or ""
            is_read_only = not os.access(database_path, os.W_OK)
            if not is_read_only and shutil.disk_usage(database_path).free < MIN_FREE_BYTES:
                raise ServiceUnavailable(
                    "The database's disk is full. Prediction works.", "disk_full"
                )
    if is_read_only:
        engine.dispose()  # After a failover, a new connection may reach the primary.
        raise ServiceUnavailable(
            "The database is read-only. Prediction works.", "database_read_only"
        )


def check_free_space(engine: Engine, required_bytes: int) -> None:
    """Raise `OSError` if writing `required_bytes` to SQLite would leave under `MIN_FREE_BYTES`."""
    if engine.dialect.name == "sqlite":
        free_bytes = shutil.disk_usage(engine.url.database or "").free
        if free_bytes < required_bytes + MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, f"The database's disk has only {free_bytes:,} bytes free")
