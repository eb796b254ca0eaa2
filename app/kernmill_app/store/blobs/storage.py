"""Files stored as chunks in the database, which is the only storage that all processes share."""

import logging
import sqlite3
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import BinaryIO, cast

from sqlalchemy import Connection, Engine, and_, exists, func, select
from sqlalchemy.exc import SQLAlchemyError

from kernmill_app.core.errors import NotFound
from kernmill_app.store.blobs import chunking
from kernmill_app.store.blobs.chunking import THREAD_COUNT, ChunkedFile, FileContent, StoredChunk
from kernmill_app.store.db import sqlite
from kernmill_app.store.db.clock import Now
from kernmill_app.store.db.engine import connect_for_binary_reads, connect_for_reading
from kernmill_app.store.db.health import check_free_space
from kernmill_app.store.db.schema import chunks, datasets, models

log = logging.getLogger(__name__)

# Bounds the size of SQLite's WAL, and how long one transaction holds its write lock.
TRANSACTION_BYTES = 56 << 20
ORPHAN_AGE_SECONDS = 6 * 3600

_INSERT_CHUNK = chunks.insert().values(created_at=Now())
# With NOT IN, Postgres would scan the list for each chunk once it exceeds `work_mem`.
_IS_ORPHAN = and_(*(~exists().where(table.c.id == chunks.c.owner) for table in (datasets, models)))


@contextmanager
def store_file(engine: Engine, owner_id: str, content: FileContent) -> Iterator[Connection]:
    """Store `content`, and yield the transaction in which to insert the row `owner_id`.

    A large file takes several transactions. Its chunks are unreachable until the last one
    commits, and are deleted if that fails.
    """
    wal_bytes = min(content.size, TRANSACTION_BYTES)
    check_free_space(engine, content.size + wal_bytes)
    remaining_bytes = content.size
    try:
        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            indexed_chunks = enumerate(chunking.compress_chunks(content, executor))
            while remaining_bytes > TRANSACTION_BYTES + chunking.CHUNK_BYTES:
                with engine.begin() as connection:
                    remaining_bytes -= _insert_chunks(
                        connection, owner_id, indexed_chunks, TRANSACTION_BYTES
                    )
            with engine.begin() as connection:
                _insert_chunks(connection, owner_id, indexed_chunks, remaining_bytes)
                yield connection
    except BaseException as error:
        if getattr(error, "connection_invalidated", False):
            raise  # The commit may still succeed. Otherwise the chunks expire as orphans.
        # If the database is unavailable, `delete_orphaned_chunks` deletes them later.
        with suppress(SQLAlchemyError), engine.begin() as connection:
            connection.execute(chunks.delete().where(chunks.c.owner == owner_id, _IS_ORPHAN))
        raise


def _insert_chunks(
    connection: Connection,
    owner_id: str,
    indexed_chunks: Iterable[tuple[int, StoredChunk]],
    target_bytes: int,
) -> int:
    """Insert chunks until their uncompressed size reaches `target_bytes`. Returns that size."""
    inserted_bytes = 0
    for position, (data, uncompressed_size) in indexed_chunks:
        row = {"owner": owner_id, "position": position, "data": data, "unpacked": uncompressed_size}
        connection.execute(_INSERT_CHUNK, row)
        inserted_bytes += uncompressed_size or len(data)
        if inserted_bytes >= target_bytes:
            break
    return inserted_bytes


def _fetch_chunk(engine: Engine, resource_kind: str, owner_id: str, position: int) -> bytes:
    query = select(chunks.c.data, chunks.c.unpacked).where(
        chunks.c.owner == owner_id, chunks.c.position == position
    )
    with connect_for_binary_reads(engine) as connection:
        row = connection.execute(query).first()
    if row is None:
        raise NotFound(resource_kind, owner_id)
    return StoredChunk(*row).decompress()


def read_chunks(engine: Engine, resource_kind: str, owner_id: str, size: int) -> Iterator[bytes]:
    """Yield the chunks of a file. Raises `NotFound` if it is deleted during the iteration."""
    position = 0
    while size > 0:
        chunk = _fetch_chunk(engine, resource_kind, owner_id, position)
        yield chunk
        size -= len(chunk)
        position += 1


@contextmanager
def open_file(engine: Engine, resource_kind: str, owner_id: str, size: int) -> Iterator[BinaryIO]:
    """Yield a seekable file that holds only a few chunks in memory at a time."""
    chunk_size = func.coalesce(chunks.c.unpacked, func.length(chunks.c.data))
    query = select(chunk_size).where(chunks.c.owner == owner_id).order_by(chunks.c.position)
    with connect_for_reading(engine) as connection:
        offsets = [0, *accumulate(connection.scalars(query))]
    if offsets[-1] != size:
        raise NotFound(resource_kind, owner_id)
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        fetch_chunk = partial(_fetch_chunk, engine, resource_kind, owner_id)
        file = ChunkedFile(fetch_chunk, offsets, executor)
        try:
            yield cast(BinaryIO, file)
        finally:
            if file.fetch_error:  # The parser would report it as a corrupt file.
                raise file.fetch_error from None


def delete_file(engine: Engine, owner_id: str) -> None:
    """Delete the chunks of a file whose owning row is deleted, and release their disk space.

    Each chunk takes one transaction. A single one would hold SQLite's write lock throughout, and
    need a WAL as large as the file, on a disk that may be full.
    """
    is_owned = chunks.c.owner == owner_id
    query = select(chunks.c.position).where(is_owned).order_by(chunks.c.position.desc())
    try:
        with connect_for_reading(engine) as connection:
            positions = connection.scalars(query).all()
        for position in positions:
            with engine.begin() as connection:
                connection.execute(chunks.delete().where(is_owned, chunks.c.position == position))
        _release_disk_space(engine)
    except (SQLAlchemyError, sqlite3.Error) as error:  # The remaining chunks expire as orphans.
        log.warning("The disk space of %s is not released yet: %s", owner_id, error)


def _release_disk_space(engine: Engine) -> None:
    if engine.dialect.name == "sqlite":
        sqlite.truncate_wal(engine.url.database or "")
        return
    with connect_for_reading(engine) as connection:
        # Autovacuum is triggered by the number of dead rows, and chunks are few but large.
        connection.exec_driver_sql("VACUUM (SKIP_LOCKED) chunks")


def delete_orphaned_chunks(engine: Engine) -> None:
    """Delete the chunks that a process left behind by exiting while it stored or deleted a file."""
    is_expired = chunks.c.created_at < Now() - ORPHAN_AGE_SECONDS
    with engine.begin() as connection:
        connection.execute(chunks.delete().where(_IS_ORPHAN, is_expired))
