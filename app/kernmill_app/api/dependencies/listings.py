"""List responses whose memory does not grow with the number of large items on the page."""

from collections.abc import Callable, Iterator

import orjson
from fastapi import Response
from fastapi.responses import StreamingResponse
from sqlalchemy import Column, Engine, RowMapping, Select

from kernmill_app.store.repositories.queries import BatchedPage, PageRequest, fetch_batched_page

# Each chunk of a streamed body costs a switch between threads, so small items are combined.
_MIN_CHUNK_BYTES = 256 << 10


def build_list_response(
    engine: Engine,
    query: Select,
    key_column: Column,
    page_request: PageRequest,
    serialize_row: Callable[[RowMapping], bytes],
) -> Response:
    """Respond with one page of `query` as a `Listing`. `serialize_row` returns an item's JSON."""
    page = fetch_batched_page(engine, query, key_column, page_request)
    chunks = _serialize_page(page, serialize_row)
    if page.batch_count > 1:
        return StreamingResponse(chunks, media_type="application/json")
    return Response(b"".join(chunks), media_type="application/json")


def _serialize_page(
    page: BatchedPage, serialize_row: Callable[[RowMapping], bytes]
) -> Iterator[memoryview]:
    buffer = bytearray(b'{"items":[')
    separator = b""
    for item_json in map(serialize_row, page.rows):
        buffer += separator
        buffer += item_json
        separator = b","
        del item_json  # Frees a large item before the next row is fetched.
        if len(buffer) >= _MIN_CHUNK_BYTES:
            yield memoryview(buffer)
            buffer = bytearray()
    buffer += b'],"next":' + orjson.dumps(page.next_cursor) + b"}"
    yield memoryview(buffer)
