"""Reads request bodies under a size limit, into memory or into a temporary file.

Routes that take rows or a file call these functions directly. The others declare a typed body,
which `JsonBodyRoute` reads.
"""

import asyncio
import shutil
import tempfile
import zlib
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.datastructures import UploadFile
from starlette.types import Message

from kernmill_app.api.exception_handlers import build_validation_error
from kernmill_app.core.errors import PayloadTooLarge
from kernmill_app.core.settings import MIB
from kernmill_solver.common.errors import InputError

SchemaT = TypeVar("SchemaT", bound=BaseModel)

DEFAULT_UPLOAD_NAME = "upload"
_UPLOAD_SIZE_HINT = "Send a smaller file, or raise KERNMILL_MAX_UPLOAD_BYTES."


class Upload(NamedTuple):
    """A received file: its temporary path, and the name that the client gave it."""

    path: Path
    name: str


def _limit_body_size(request: Request, max_bytes: int, hint: str) -> Request:
    """Return a copy of `request` that raises 413 once its body is known to exceed `max_bytes`."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise PayloadTooLarge(max_bytes, hint)
    received_bytes = 0

    async def receive_message() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > max_bytes:
            raise PayloadTooLarge(max_bytes, hint)
        return message

    return Request(request.scope, receive_message)


async def read_body(request: Request, max_bytes: int, hint: str) -> bytes:
    """Return the request body, decompressed if its `Content-Encoding` is gzip or deflate.

    Parameters
    ----------
    request : Request
        A request whose body has not been read.
    max_bytes : int
        The limit on the body's size, both before and after decompression.
    hint : str
        Appended to the error message if the body exceeds `max_bytes`.
    """
    body = await _limit_body_size(request, max_bytes, hint).body()
    encoding = request.headers.get("content-encoding")
    if encoding not in ("gzip", "deflate"):
        return body
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Detects a gzip or a zlib header.
    try:
        body = await asyncio.to_thread(decompressor.decompress, body, max_bytes + 1)
    except zlib.error:
        body = b""
    if len(body) > max_bytes:
        raise PayloadTooLarge(max_bytes, hint)
    if not decompressor.eof or decompressor.unused_data:
        raise InputError(
            f"Content-Encoding is {encoding}, but the body is not one complete {encoding} stream."
        )
    return body


def validate_document(schema: type[SchemaT], document: Any) -> SchemaT:
    """Return `document` as an instance of `schema`, or raise InputError for its first error."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        raise build_validation_error(first_error["loc"], first_error["msg"]) from None


def is_multipart(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


@asynccontextmanager
async def receive_upload(
    request: Request, max_bytes: int, name: str | None = None, body: bytes | None = None
) -> AsyncIterator[Upload]:
    """Stream the file in `request` to a temporary file, which is deleted on exit.

    Parameters
    ----------
    request : Request
        Its body is the file, or a multipart form with the single part `file`.
    max_bytes : int
        The limit on the body's size.
    name : str, optional
        Overrides the file name in a multipart form.
    body : bytes, optional
        The request body, if it has already been read.
    """
    request = _limit_body_size(request, max_bytes, _UPLOAD_SIZE_HINT)
    with ExitStack() as stack:

        @cache
        def open_file() -> IO[bytes]:
            """Called at the first write, so an upload that stalls early holds no descriptor."""
            # A TMPDIR cleaner may have removed this process's directory while it was empty.
            Path(tempfile.gettempdir()).mkdir(mode=0o700, exist_ok=True)
            return stack.enter_context(tempfile.NamedTemporaryFile(prefix="kernmill-"))

        if body is not None:
            await asyncio.to_thread(open_file().write, body)
        elif is_multipart(request):
            async with request.form(max_files=1, max_fields=16) as form:
                part = form.get("file")
                if not isinstance(part, UploadFile) or len(form) > 1:
                    raise InputError(
                        "The form must have one part: a file named `file`, as from "
                        "curl -F file=@FILENAME. Options go in the query string.",
                        field="file",
                    )
                name = name or "".join(filter(str.isprintable, part.filename or ""))[-255:]
                await asyncio.to_thread(shutil.copyfileobj, part.file, open_file(), MIB)
        else:
            buffer = bytearray()
            async for chunk in request.stream():
                buffer += chunk
                if len(buffer) >= MIB:  # A large write can block, so it runs on a thread.
                    await asyncio.to_thread(open_file().write, buffer)
                    buffer.clear()
            open_file().write(buffer)
        open_file().flush()
        yield Upload(Path(open_file().name), name or DEFAULT_UPLOAD_NAME)
