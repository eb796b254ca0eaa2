"""Parses the plain numeric columns of a block of rows, so that their text need not be retained.

A column is plain if each cell is missing or a float literal that does not depend on other cells.
Any other column is left to `ColumnParser`.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernmill_solver.parsing.missing import MISSING_NUMBER
from kernmill_solver.parsing.numbers import cast_floats, is_float_literal
from kernmill_solver.parsing.strings import get_offsets, is_in

_ZERO, _COMMA, _POINT = b"0,."
_SWAPPED_SEPARATORS = np.arange(256, dtype=np.uint8)
_SWAPPED_SEPARATORS[[_COMMA, _POINT]] = _POINT, _COMMA


def parse_plain_columns(
    cells: pa.LargeStringArray, is_candidate: np.ndarray, decimal: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Parse the columns of a block that hold only plain numbers.

    Parameters
    ----------
    cells : LargeStringArray of length n_rows * n_columns
        Trimmed cells, in row-major order. One array keeps the call count independent of the width.
    is_candidate : bool ndarray of shape (n_columns,)
        The columns to try.
    decimal : {".", ","} or None
        The decimal separator. If None, a cell with a point is not plain.

    Returns
    -------
    values : ndarray of shape (n_rows, n_columns)
        Meaningful only in plain columns.
    is_plain : bool ndarray of shape (n_columns,)
    """
    n_columns = len(is_candidate)
    n_rows = len(cells) // n_columns
    # A failing cast is slow, so text columns are first excluded by their first cell.
    is_plain = is_candidate & is_float_literal(_normalize_cells(cells[:n_columns], decimal))
    values = np.zeros((n_rows, n_columns))
    if not is_plain.any():
        return values, is_plain
    if not is_plain.all():
        cells = cells.filter(np.tile(is_plain, n_rows))
    cells = _normalize_cells(cells, decimal)
    numbers, is_valid = cast_floats(cells)
    is_valid &= ~(_has_leading_zero(cells) | (numbers >= 1e15))  # These may be codes.
    if decimal is None:
        # Only the whole column determines whether the point in 1.234 groups thousands.
        is_valid &= ~np.asarray(pc.match_substring(cells, ".").fill_null(False))
    indices = np.flatnonzero(is_plain)
    values[:, indices] = numbers.reshape(n_rows, -1)
    is_plain[indices[np.flatnonzero(~is_valid) % len(indices)]] = False
    return values, is_plain


def _normalize_cells(cells: pa.LargeStringArray, decimal: str | None) -> pa.LargeStringArray:
    """Make missing values null, and the decimal separator a point."""
    offsets, data = get_offsets(cells), _get_data(cells)
    # No missing-value token ends in a digit, which spares most cells the set lookup.
    is_present = (offsets[1:] > offsets[:-1]) & _is_digit(_take_bytes(data, offsets[1:] - 1))
    indices = np.flatnonzero(~is_present)
    is_present[indices] = ~is_in(cells.take(indices), MISSING_NUMBER)
    validity = np.packbits(is_present, bitorder="little")
    if decimal == ",":
        # The swap also turns a grouped 1.234 into 1,234, which is not a float literal.
        data = _SWAPPED_SEPARATORS.take(data)
    buffers = map(pa.py_buffer, (offsets, data, validity))
    return pa.LargeStringArray.from_buffers(len(cells), *buffers)


def _has_leading_zero(cells: pa.LargeStringArray) -> np.ndarray:
    offsets, data = get_offsets(cells), _get_data(cells)
    starts = offsets[:-1]
    starts_with_zero = (_take_bytes(data, starts) == _ZERO) & (np.diff(offsets) > 1)
    return starts_with_zero & _is_digit(_take_bytes(data, starts + 1))


def _is_digit(characters: np.ndarray) -> np.ndarray:
    return characters - _ZERO < 10  # The uint8 subtraction wraps around below "0".


def _take_bytes(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return `data[offsets]`, with an arbitrary byte for an offset that is out of range."""
    return data.take(offsets, mode="clip") if len(data) else np.zeros(len(offsets), np.uint8)


def _get_data(cells: pa.LargeStringArray) -> np.ndarray:
    return np.frombuffer(cells.buffers()[2] or b"", np.uint8, get_offsets(cells)[-1])
