"""Engines and connections that behave alike on SQLite and Postgres."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import URL, Connection, Engine, event, make_url
from sqlalchemy.exc import ArgumentError

from kernmill_app.core.errors import SetupError
from kernmill_app.core.settings import Settings
from kernmill_app.store.db import postgres, sqlite

# Statement parameters hold users' data, which must not reach a log.
_ENGINE_OPTIONS: dict[str, Any] = {"pool_size": 8, "max_overflow": 16, "hide_parameters": True}
_INVALID_URL_MESSAGE = (
    "KERNMILL_DATABASE_URL must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE."
)


def open_database(settings: Settings) -> Engine:
    """Create an engine for `settings.database_url`, or for SQLite in `settings.data_dir`."""
    url = _resolve_url(settings)
    if url.get_backend_name() == "postgresql":
        return postgres.create_postgres_engine(url, **_ENGINE_OPTIONS)
    return sqlite.create_sqlite_engine(url, **_ENGINE_OPTIONS)


def _resolve_url(settings: Settings) -> URL:
    if settings.database_url is None:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        return URL.create("sqlite", database=str(settings.data_dir.resolve() / "kernmill.db"))
    try:
        url = make_url(settings.database_url)
    except (ArgumentError, ValueError):
        raise SetupError(_INVALID_URL_MESSAGE) from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise SetupError(_INVALID_URL_MESSAGE)
    return url


def set_idle_transaction_timeout(engine: Engine, timeout_seconds: float) -> Engine:
    """Make Postgres abort transactions of `engine` that are idle for `timeout_seconds`.

    This releases the locks of a process that is frozen or disconnected. Returns `engine`.
    """
    if engine.dialect.name == "postgresql":
        timeout_ms = math.ceil(timeout_seconds * 1000)
        postgres.add_transaction_setting(engine, "idle_in_transaction_session_timeout", timeout_ms)
    return engine


def disable_synchronous_commit(engine: Engine) -> Engine:
    """Make the transactions of a new `engine` commit without fsync. Returns `engine`.

    A crash of Postgres, or of SQLite's machine, can undo the latest commits but corrupts nothing,
    so use it only for data that can be recomputed.
    """
    if engine.dialect.name == "postgresql":
        postgres.add_transaction_setting(engine, "synchronous_commit", "off")
    else:
        sqlite.add_connection_pragma(engine, "synchronous", "NORMAL")
    return engine


@contextmanager
def connect_for_reading(engine: Engine) -> Iterator[Connection]:
    """Yield a connection for single queries, in autocommit mode on Postgres.

    That saves a BEGIN and a ROLLBACK, but the engine's isolation level and transaction settings
    do not apply, so writes must use `engine.begin()`.
    """
    with engine.connect() as connection:
        if engine.dialect.name == "postgresql":
            connection.execution_options(isolation_level="AUTOCOMMIT")
        yield connection


@contextmanager
def connect_for_binary_reads(engine: Engine) -> Iterator[Connection]:
    """Like `connect_for_reading`, but Postgres sends `bytea` as binary, not hexadecimal."""

    def request_binary_format(_: Connection, cursor: Any, *__: Any) -> None:
        cursor.format = type(cursor.format).BINARY

    with connect_for_reading(engine) as connection:
        if engine.dialect.name == "postgresql":
            event.listen(connection, "before_cursor_execute", request_binary_format)
        yield connection
