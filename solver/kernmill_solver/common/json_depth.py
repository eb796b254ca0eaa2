"""The nesting depth of JSON text, computed without parsing or recursion."""

from collections.abc import Iterator

import numpy as np

from kernmill_solver.common.errors import InputError

_BLOCK_BYTES = 1 << 20
_QUOTE_CODE = 2
# The code of a bracket is the change in depth that it causes.
_CODES = np.zeros(256, np.int8)
_CODES[list(b'[{]}"')] = 1, 1, -1, -1, _QUOTE_CODE
_NON_STRUCTURAL_BYTES = bytes(np.flatnonzero(_CODES == 0).tolist())


def check_json_depth(text: bytes, max_depth: int) -> None:
    """Raise `InputError` if `text`, which need not be valid JSON, nests beyond `max_depth`."""
    # Adjacent quotes enclose no bracket, so removing them does not change any depth.
    structure = mask_escapes(text).translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    if len(structure) <= max_depth:
        return
    for _, depths in iter_bracket_depths(structure):
        if depths.max(initial=0) > max_depth:
            raise InputError(
                f"The JSON is nested more than {max_depth} levels deep. Flatten it.", "too_deep"
            )


def mask_escapes(text: bytes) -> bytes:
    """Overwrite escaped quotes and backslashes, so that every remaining quote delimits a string."""
    if b"\\" not in text:
        return text
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def iter_bracket_depths(text: bytes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, per block, the offset of each bracket outside strings and the depth after it."""
    text = mask_escapes(text)
    depth, starts_in_string = 0, False
    for start in range(0, len(text), _BLOCK_BYTES):
        block = text[start : start + _BLOCK_BYTES].translate(_CODES.tobytes())
        codes = np.frombuffer(block, np.int8)
        offsets = np.flatnonzero(codes != 0)
        codes = codes[offsets]
        is_quote = codes == _QUOTE_CODE
        is_in_string = np.logical_xor.accumulate(is_quote) ^ starts_in_string
        is_bracket = ~(is_quote | is_in_string)
        steps = codes[is_bracket]
        yield start + offsets[is_bracket], depth + np.cumsum(steps, dtype=np.int64)
        depth += int(steps.sum())
        starts_in_string ^= bool(np.count_nonzero(is_quote) % 2)
