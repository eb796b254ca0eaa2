"""Postgres engines that keep no session state.

A transaction pooler such as PgBouncer gives one server session to many clients in turn. Every
setting is therefore local to a transaction, and no statement is prepared by name.
"""

from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import OperationalError

# With the system's defaults, detecting an unreachable server takes two hours.
_DEFAULT_TIMEOUTS: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 60_000,
}
# read_only_sql_transaction and idle_in_transaction_session_timeout.
_OUTAGE_SQLSTATES = ("25006", "25P03")


def create_postgres_engine(url: URL, **engine_options: Any) -> Engine:
    connect_args = {
        **{name: value for name, value in _DEFAULT_TIMEOUTS.items() if name not in url.query},
        "client_encoding": "UTF8",  # With SQL_ASCII, psycopg returns text as bytes.
        "prepare_threshold": None,
    }
    engine = create_engine(
        url,
        connect_args=connect_args,
        pool_pre_ping=True,
        # Sent with each BEGIN. After a lock wait, a transaction must see the holder's writes.
        isolation_level="READ COMMITTED",
        **engine_options,
    )
    event.listen(engine, "handle_error", _translate_outage_error, retval=True)
    return engine


def add_transaction_setting(engine: Engine, name: str, value: str | int) -> None:
    """Run `SET LOCAL name = value` at the start of each transaction of `engine`."""

    def apply_setting(connection: Connection) -> None:
        if connection.get_execution_options().get("isolation_level") != "AUTOCOMMIT":
            connection.exec_driver_sql(f"SET LOCAL {name} = {value}")

    event.listen(engine, "begin", apply_setting)


def is_pooled_connection(driver_connection: Any) -> bool:
    """Whether a pooler is between this psycopg connection and Postgres.

    A pooler reports a process id of its own at startup, because it routes cancel requests itself.
    """
    (server_pid,) = driver_connection.execute("SELECT pg_backend_pid()").fetchone()
    return server_pid != driver_connection.info.backend_pid


def _translate_outage_error(context: ExceptionContext) -> Exception | None:
    """Raise `_OUTAGE_SQLSTATES` as `OperationalError`, and invalidate the connection pool.

    After a failover, existing connections lead to the standby, and new ones to the primary.
    """
    error = context.original_exception
    if getattr(error, "sqlstate", None) not in _OUTAGE_SQLSTATES:
        return None
    context.is_disconnect = True
    return OperationalError(context.statement, None, error, connection_invalidated=True)
