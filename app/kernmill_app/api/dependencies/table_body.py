"""Reads a request body that holds a table, as JSON rows or as a file."""

import re
from collections.abc import Callable

from fastapi import Request

from kernmill_app.api.dependencies.disconnects import Result, run_while_connected
from kernmill_app.api.dependencies.raw_body import Upload, is_multipart, read_body, receive_upload
from kernmill_app.api.schemas.datasets import FileQuery
from kernmill_app.api.schemas.predictions import RowsQuery
from kernmill_app.ingest.uploads import TableFile
from kernmill_app.state import AppState

_ROWS_SIZE_HINT = "Send fewer rows, or send a file with ?name=FILENAME."
_JSON_ROWS_PREFIX = re.compile(rb'\s*\{\s*"rows"')
# Clients send these by default, whatever the body holds.
_DEFAULT_MEDIA_TYPES = ("", "application/x-www-form-urlencoded", "text/plain")


def build_table_file(state: AppState, upload: Upload, query: FileQuery) -> TableFile:
    return TableFile(upload.path, upload.name, query.to_read_options(), state.settings.file_limits)


async def read_rows_or_file(
    request: Request,
    state: AppState,
    query: RowsQuery,
    process_file: Callable[[TableFile], Result],
) -> bytes | Result:
    """Return a body of JSON rows unparsed, or run `process_file` on a file in the batch pool."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_json = media_type == "application/json"
    is_declared_file = query.name or query.file_format or is_multipart(request)
    body = None
    if not is_declared_file and (is_json or media_type in _DEFAULT_MEDIA_TYPES):
        body = await read_body(request, state.settings.max_body_bytes, _ROWS_SIZE_HINT)
        if is_json or _JSON_ROWS_PREFIX.match(body):
            return body
    async with receive_upload(request, state.settings.max_upload_bytes, query.name, body) as upload:
        file = build_table_file(state, upload, query)
        return await run_while_connected(request, state.batch_pool.run, process_file, file)
