"""Decodes JSON text with orjson. A top-level array and JSON Lines are decoded block by block."""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from kernmill_solver.common.json_depth import iter_bracket_depths, mask_escapes
from kernmill_solver.tables.errors import InvalidFileError

_ROW_SEPARATOR = re.compile(rb"[\]}][ \t\r\n]*,(?=[ \t\r\n]*[\[{])")


def decode_document(text: bytes, first_line: int = 1) -> Any:
    """Decode one JSON value, which starts on line `first_line` of the file."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise _make_syntax_error(error, first_line) from None


def iter_array_blocks(text: bytes, block_size: int) -> Iterator[list[Any]]:
    """Yield the elements of the JSON array `text`, decoding about `block_size` bytes at a time."""
    start = 0
    for end in _iter_split_offsets(text, block_size):
        yield _decode_slice(text, start, end)
        start = end
    yield _decode_slice(text, start, len(text))


def replace_nan(text: bytes) -> bytes:
    """Replace each `NaN` outside strings, as Python writes a missing number, with `null`."""
    if b"NaN" not in text:
        return text
    masked = mask_escapes(text)
    result = bytearray()
    start, quote_count = 0, 0
    while (end := masked.find(b"NaN", start)) >= 0:
        quote_count += masked.count(b'"', start, end)
        result += text[start:end]
        result += b"NaN" if quote_count % 2 else b"null"
        start = end + len(b"NaN")
    result += memoryview(text)[start:]
    return bytes(result)


def _iter_split_offsets(text: bytes, block_size: int) -> Iterator[int]:
    """Yield the offsets of commas between top-level rows, at least `block_size` bytes apart."""
    if len(text) <= block_size:
        return
    min_offset = block_size
    for offsets, depths in iter_bracket_depths(text):
        for offset in offsets[depths == 1].tolist():
            if offset >= min_offset and (match := _ROW_SEPARATOR.match(text, offset)):
                yield match.end() - 1
                min_offset = offset + block_size


def _decode_slice(text: bytes, start: int, end: int) -> list[Any]:
    """Decode `text[start:end]`, with brackets in place of the commas at `start` and `end`."""
    opening = b"[" if start else b""
    closing = b"]" if end < len(text) else b""
    try:
        return orjson.loads(opening + text[start + len(opening) : end] + closing)
    except orjson.JSONDecodeError as error:
        line_start = text.rfind(b"\n", 0, start) + 1
        column_offset = len(text[line_start:start].decode())
        raise _make_syntax_error(error, 1 + text.count(b"\n", 0, start), column_offset) from None


def _make_syntax_error(
    error: orjson.JSONDecodeError, first_line: int, column_offset: int = 0
) -> InvalidFileError:
    line_number = first_line + min(error.lineno - 1, error.doc.rstrip().count("\n"))
    column_number = error.colno + (column_offset if error.lineno == 1 else 0)
    return InvalidFileError(
        f"Line {line_number}, character {column_number} is not valid JSON: {error.msg}."
    )
