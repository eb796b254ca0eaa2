"""Responses that carry a model's output, streamed if they are large."""

import json
from collections.abc import Iterator
from itertools import chain

from fastapi import Response
from fastapi.responses import StreamingResponse

from kernmill_app.serving import json_codec
from kernmill_app.serving.spooled_body import SpooledBody

JSON_MEDIA_TYPE = "application/json"
BINARY_MEDIA_TYPE = "application/octet-stream"
PARQUET_MEDIA_TYPE = "application/vnd.apache.parquet"
MODEL_HEADER = "Kernmill-Model"

_MAX_UNSTREAMED_BYTES = 1 << 20


def build_file_response(
    model_id: str, chunks: Iterator[bytes], warnings: list[str], media_type: str = "text/csv"
) -> Response:
    """Stream a file's `chunks`, with the first `warnings` in the `Kernmill-Warnings` header."""
    headers = {MODEL_HEADER: model_id}
    if warnings:
        headers["Kernmill-Warnings"] = json.dumps([warning[:200] for warning in warnings[:5]])
    return StreamingResponse(chunks, 200, headers, media_type)


def build_json_response(model_id: str, chunks: Iterator[bytes]) -> Response:
    """Join JSON `chunks`, or stream them if they are large. Call it off the event loop."""
    headers = {MODEL_HEADER: model_id}
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        # Each streamed chunk costs a thread switch, so a small body is sent in one write.
        if len(buffer) > json_codec.JSON_CHUNK_BYTES:
            return StreamingResponse(chain([bytes(buffer)], chunks), 200, headers, JSON_MEDIA_TYPE)
    return Response(bytes(buffer), 200, headers, JSON_MEDIA_TYPE)


def build_spooled_response(body: SpooledBody, headers: dict[str, str], media_type: str) -> Response:
    """Send a complete `body`, streamed if it is large."""
    size = body.size
    if size <= _MAX_UNSTREAMED_BYTES:
        return Response(b"".join(body.iter_blocks()), 200, headers, media_type)
    headers = headers | {"Content-Length": str(size)}
    return StreamingResponse(body.iter_blocks(), 200, headers, media_type)
