"""Decodes JSON request bodies and encodes JSON responses, in chunks where they are large."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson

from kernmill_app.serving.model_cache import LoadedModel
from kernmill_solver.common.errors import InputError
from kernmill_solver.model.model import Prediction

# Up to these limits, a request is faster to handle inline, on the event loop, than in a thread.
MAX_INLINE_BODY_BYTES = 32 << 10
_MAX_INLINE_COST_BYTES = 8 << 20
# Single rows are predicted together on the event loop, which shares the reading of the model.
_MAX_INLINE_ROW_COST_BYTES = 96 << 20

# orjson holds the GIL, so large documents are read and written in chunks of about a millisecond.
JSON_CHUNK_BYTES = 256 << 10
VALUES_PER_CHUNK = 20_000

BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_ROWS_PREFIX_PATTERN = re.compile(rb'(?:%b)?\s*\{\s*"rows"\s*:\s*\[' % BYTE_ORDER_MARK)
_ROWS_SUFFIX_PATTERN = re.compile(rb"\]\s*\}\s*")


def can_predict_inline(loaded: LoadedModel, row_count: int) -> bool:
    """Return whether predicting `row_count` rows is cheap enough for the event loop."""
    max_cost_bytes = _MAX_INLINE_ROW_COST_BYTES if row_count == 1 else _MAX_INLINE_COST_BYTES
    return row_count * loaded.row_cost_bytes <= max_cost_bytes


def build_syntax_error(reason: str) -> InputError:
    return InputError(
        f"The body is not JSON: {reason}. Numbers must be finite, and a missing value is null.",
        "invalid_json",
    )


def _build_rows_error() -> InputError:
    return InputError(
        'The body must be {"rows": [...]} with no other field, and each row a list or an '
        "object keyed by column name. To send a JSON file instead, add ?name=FILENAME.",
        "invalid_rows",
        "rows",
    )


def decode_json(body: bytes) -> Any:
    try:
        return orjson.loads(body.removeprefix(BYTE_ORDER_MARK))
    except orjson.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        raise build_syntax_error(f"{error.msg} at {position}") from None


def decode_rows(body: bytes) -> list[Any]:
    document = decode_json(body)
    if type(document) is not dict or len(document) != 1 or type(document.get("rows")) is not list:
        raise _build_rows_error()
    return document["rows"]


def iter_row_chunks(body: bytes, chunk_bytes: int = JSON_CHUNK_BYTES) -> Iterator[list[Any]]:
    """Yield the rows of `{"rows": [...]}` in lists that each come from about `chunk_bytes`.

    A list is empty only if the body has no rows.
    """
    if len(body) <= chunk_bytes:
        yield decode_rows(body)
        return
    opening = _ROWS_PREFIX_PATTERN.match(body)
    if opening is None:
        raise _build_rows_error()
    start = opening.end()
    for stop in _find_chunk_ends(body, start, chunk_bytes):
        is_first = start == opening.end()
        rows = _decode_chunk(body, start, stop, is_first)
        if rows or is_first:
            yield rows
        start = stop
    if start == len(body):
        raise build_syntax_error("it ends inside the list of rows")
    if not _ROWS_SUFFIX_PATTERN.fullmatch(body, start):
        raise _build_rows_error()


def _find_chunk_ends(body: bytes, start: int, chunk_bytes: int) -> Iterator[int]:
    """Yield offsets that directly follow a row, then that of the bracket which closes the list.

    `start` follows the opening bracket. If the list is not closed, the last offset is `len(body)`.
    """
    if b"\\" in body:  # Blank out escapes, so that every remaining quote delimits a string.
        body = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    depth, in_string = 0, False
    for offset in range(start, len(body), chunk_bytes):
        block = np.frombuffer(body, np.uint8, min(chunk_bytes, len(body) - offset), offset)
        folded = block | 0x20  # Turns [ and ] into { and }.
        is_quote, is_opening = block == ord('"'), folded == ord("{")
        indices = np.flatnonzero(is_quote | is_opening | (folded == ord("}")))
        if not len(indices):
            continue
        is_quoted = np.logical_xor.accumulate(is_quote[indices]) ^ in_string
        in_string = is_quoted[-1]
        indices = indices[~(is_quoted | is_quote[indices])]
        depths = depth + np.cumsum(np.where(is_opening[indices], 1, -1))
        list_ends = indices[depths < 0]
        if len(list_ends):
            yield offset + int(list_ends[0])
            return
        row_ends = indices[depths == 0]
        if len(row_ends):
            yield offset + int(row_ends[-1]) + 1
        depth = depths[-1] if len(depths) else depth
    yield len(body)


def _decode_chunk(body: bytes, start: int, stop: int, is_first: bool) -> list[Any]:
    # A later chunk starts with a comma, so a placeholder row goes before it.
    prefix = b"[" if is_first else b"[[]"
    try:
        rows = orjson.loads(b"".join([prefix, memoryview(body)[start:stop], b"]"]))
    except orjson.JSONDecodeError as error:
        preceding = body[:start].decode("utf-8-sig", "replace") + error.doc[len(prefix) : error.pos]
        line, column = preceding.count("\n") + 1, len(preceding) - preceding.rfind("\n")
        raise build_syntax_error(f"{error.msg} at line {line}, column {column}") from None
    return rows if is_first else rows[1:]


def _convert_array(value: Any) -> Any:
    return value.tolist()  # orjson serializes only contiguous numeric arrays natively.


def encode_json(document: Any) -> bytes:
    return orjson.dumps(document, _convert_array, orjson.OPT_SERIALIZE_NUMPY)


def build_prediction_document(loaded: LoadedModel, prediction: Prediction) -> dict[str, Any]:
    return {
        "model": loaded.id,
        "predictions": prediction.predictions,
        "scores": prediction.scores,
        "probabilities": prediction.probabilities,
        "warnings": prediction.warnings,
    }


def iter_json_chunks(document: Mapping[str, Any]) -> Iterator[bytes]:
    """Yield the same bytes as `encode_json`, encoding each long member one chunk at a time."""
    separator = b"{"
    for name, value in document.items():
        yield b"%b%b:" % (separator, encode_json(name))
        separator = b","
        if not isinstance(value, np.ndarray | list) or not len(value):
            yield encode_json(value)
            continue
        for index, items in enumerate(encode_list_items(value)):
            yield (b"," if index else b"[") + items
        yield b"]"
    yield b"}"


def encode_list_items(values: Any) -> Iterator[bytes]:
    """Yield chunks of a JSON list's items, without the brackets or the commas between chunks."""
    items_per_chunk = max(1, VALUES_PER_CHUNK // np.size(values[0]))
    for start in range(0, len(values), items_per_chunk):
        yield encode_json(values[start : start + items_per_chunk])[1:-1]
