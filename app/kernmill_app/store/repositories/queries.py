"""Ids, lookups, labels and pagination, for every table."""

import hashlib
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    Column,
    Connection,
    Engine,
    LargeBinary,
    RowMapping,
    Select,
    Table,
    cast,
    func,
    literal,
    select,
)

from kernmill_app.core.errors import NotFound
from kernmill_app.store.db import schema
from kernmill_app.store.db.engine import connect_for_reading

Label = tuple[str, ...]
"""An attribute that lists can filter by, such as ("seed", "0") or ("tag", "commit", "1f3a")."""

# The stored JSON that one query of `fetch_batched_page` reads, unless a single row has more.
_BATCH_BYTES = 2 << 20


def generate_id(prefix: str, after: str | None = None) -> str:
    """Generate an id that sorts by creation time, and so can be a cursor.

    It sorts after the id `after`, even if that is from a machine whose clock is ahead.
    """
    min_timestamp = int(after.removeprefix(f"{prefix}_")[:14], 16) + 1 if after else 0
    timestamp = max(time.time_ns() // 1000, min_timestamp)
    return f"{prefix}_{timestamp:014x}{secrets.token_hex(5)}"


def find_row(connection: Connection, key: Column, value: str) -> RowMapping | None:
    """Return the row whose column `key` equals `value`, or None."""
    if "\0" in value:  # No stored name contains NUL, and Postgres rejects it.
        return None
    return connection.execute(select(key.table).where(key == value)).mappings().first()


def get_row(connection: Connection, key: Column, value: str, resource_kind: str) -> RowMapping:
    """Like `find_row`, but raise `NotFound` if there is no such row."""
    row = find_row(connection, key, value)
    if row is None:
        raise NotFound(resource_kind, value)
    return row


def delete_row(connection: Connection, table: Table, row_id: str) -> None:
    """Delete a row and its labels. If it owns a file, call `delete_file` after the commit."""
    connection.execute(table.delete().where(table.c.id == row_id))
    connection.execute(schema.labels.delete().where(schema.labels.c.owner == row_id))


def build_tag_labels(tags: Mapping[str, str]) -> list[Label]:
    return [("tag", name, value) for name, value in tags.items()]


def add_labels(connection: Connection, owner_id: str, labels: Iterable[Label]) -> None:
    rows = [{"owner": owner_id, "digest": _hash_label(label)} for label in set(labels)]
    connection.execute(schema.labels.insert(), rows)


def select_by_labels(table: Table, labels: Iterable[Label]) -> Select:
    """Select the rows of `table` that have all of `labels`."""
    query = select(table)
    for label in labels:
        has_label = schema.labels.c.digest == _hash_label(label)
        query = query.where(table.c.id.in_(select(schema.labels.c.owner).where(has_label)))
    return query


def _hash_label(label: Label) -> str:
    # A digest fits an index, whatever the length and content of the label.
    return hashlib.sha256(orjson.dumps(label)).hexdigest()


class PageRequest(NamedTuple):
    """A request for up to `limit` rows that follow the key `cursor`."""

    limit: int
    cursor: str | None


class Page(NamedTuple):
    """One page of rows. `next_cursor` is None on the last page."""

    items: Sequence[RowMapping]
    next_cursor: str | None


class BatchedPage(NamedTuple):
    """A page whose `rows` are fetched during the iteration, in `batch_count` queries."""

    rows: Iterator[RowMapping]
    batch_count: int
    next_cursor: str | None


def fetch_page(engine: Engine, query: Select, key: Column, page_request: PageRequest) -> Page:
    """Fetch one page of `query`: newest first if `key` is an id, else in ascending order."""
    is_descending = key.name == "id"
    if page_request.cursor is not None:
        query = query.where(
            key < page_request.cursor if is_descending else key > page_request.cursor
        )
    query = query.order_by(key.desc() if is_descending else key).limit(page_request.limit + 1)
    with connect_for_reading(engine) as connection:
        result = connection.execute(query)
        column_names = list(result.keys())
        # Callers copy every row, and a dict is faster to copy than a RowMapping.
        rows: list[Any] = [dict(zip(column_names, row, strict=True)) for row in result]
    items = rows[: page_request.limit]
    return Page(items, items[-1][key.name] if len(rows) > page_request.limit else None)


def fetch_batched_page(
    engine: Engine, query: Select, key: Column, page_request: PageRequest
) -> BatchedPage:
    """Like `fetch_page`, but hold only about `_BATCH_BYTES` of JSON columns in memory at a time.

    No connection is held between batches, so a row that is deleted meanwhile is omitted.
    """
    size_query = query.with_only_columns(key, _sum_json_bytes(engine, key.table).label("bytes"))
    row_sizes = fetch_page(engine, size_query, key, page_request)
    key_batches: list[list[str]] = []
    batch_bytes = 0
    for row in row_sizes.items:
        if not key_batches or batch_bytes + row["bytes"] > _BATCH_BYTES:
            key_batches.append([])
            batch_bytes = 0
        key_batches[-1].append(row[key.name])
        batch_bytes += row["bytes"]

    def fetch_rows() -> Iterator[RowMapping]:
        for keys in key_batches:
            yield from fetch_page(
                engine, query.where(key.in_(keys)), key, PageRequest(len(keys), None)
            ).items

    return BatchedPage(fetch_rows(), len(key_batches), row_sizes.next_cursor)


def _sum_json_bytes(engine: Engine, table: Table) -> Any:
    """Build the SQL expression for the total size of a row's JSON columns."""
    total_bytes: Any = literal(0)
    for column in table.c:
        if isinstance(column.type, schema.JsonText):
            if engine.dialect.name == "postgresql":
                column_bytes = func.octet_length(column)
            else:  # SQLite has `octet_length` only from 3.43.
                column_bytes = func.length(cast(column, LargeBinary))
            total_bytes += func.coalesce(column_bytes, 0)
    return total_bytes
