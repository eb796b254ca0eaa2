"""The database's clock, which is the only clock that all processes share."""

from typing import Any

from sqlalchemy import Double
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement


class Now(FunctionElement):
    """The SQL expression for the current time, in seconds since the Unix epoch."""

    type = Double()
    inherit_cache = True


@compiles(Now, "postgresql")
def _compile_now_for_postgres(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


@compiles(Now, "sqlite")
def _compile_now_for_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"
