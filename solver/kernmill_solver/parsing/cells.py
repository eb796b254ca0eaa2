"""The cell parser. A cell's value depends only on the cell and on the type of its column."""

import math
from contextlib import suppress
from typing import Any
from unicodedata import normalize

import numpy as np
import orjson

from kernmill_solver.parsing.dates import parse_date, parse_duration
from kernmill_solver.parsing.errors import CellError
from kernmill_solver.parsing.missing import MISSING_NUMBER, get_missing_tokens
from kernmill_solver.parsing.numbers import MAX_MAGNITUDE, NOT_FINITE, parse_quantity
from kernmill_solver.parsing.units import DAYS, convert_unit, is_time_unit
from kernmill_solver.tables.formatting import format_number
from kernmill_solver.tables.schema import ColumnType, PassthroughType

_BOOLEAN_VALUES = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "t", "y"), 1.0),
    **dict.fromkeys(("false", "0", "0.0", "no", "f", "n"), 0.0),
}


def parse_cell(cell: Any, column_type: ColumnType, decimal: str) -> float:
    """Return a number, boolean or date as a table stores it, or NaN if it is missing.

    Parameters
    ----------
    cell : object
        Text, or a value from JSON or Python.
    column_type : ColumnType
    decimal : {".", ","}
        The decimal separator of text that is a number with either.

    Raises
    ------
    CellError
        If `cell` is not of `column_type`.
    """
    if type(cell) in (float, int) and column_type.type == "number" and not column_type.is_duration:
        value = cell
    elif (text := format_cell(cell).strip()) in MISSING_NUMBER or text in column_type.na_values:
        return math.nan
    elif column_type.type == "number":
        value = _parse_number(text, column_type, decimal if isinstance(cell, str) else ".")
    elif column_type.type == "date":
        value = parse_date(text, column_type)
    else:
        value = _BOOLEAN_VALUES.get(text.lower())
    if value is None:
        raise CellError(f"is not a {column_type.type}. Correct it, or leave it empty or null.")
    if abs(value) > MAX_MAGNITUDE:
        raise CellError(NOT_FINITE)
    return float(value)


def parse_level(cell: Any, column_type: ColumnType) -> str | None:
    """Return the level of a category or text cell, or None if it is missing."""
    if isinstance(cell, list | tuple | dict):
        if isinstance(column_type, PassthroughType):
            with suppress(orjson.JSONEncodeError):
                return orjson.dumps(cell).decode()
        raise CellError(f"is not a string, which a {column_type.type} column requires.")
    if isinstance(column_type, PassthroughType):
        return format_cell(cell) or None
    level = normalize("NFC", format_cell(cell).strip()).replace("\xa0", " ")
    return None if level in get_missing_tokens(column_type) else level


def parse_vector(cell: Any, length: int | None = None) -> np.ndarray | None:
    """Parse a list of `length` numbers, or text such as `[0.1, 0.2]`. Return None if missing."""
    if not isinstance(cell, list | tuple | np.ndarray):
        text = format_cell(cell).strip().replace("null", "nan").replace("None", "nan")
        if text in MISSING_NUMBER:
            return None
        cell = text[1:-1].replace(",", " ").split() if text[0] + text[-1] == "[]" else text
    try:
        vector = np.array(cell, np.float64)
    except (OverflowError, TypeError, ValueError):
        vector = np.empty(())
    if vector.ndim != 1:
        raise CellError("is not a list of numbers.")
    if len(vector) and length not in (None, len(vector)):
        raise CellError(f"has length {len(vector):,}, and the column's vectors have {length:,}.")
    return vector if len(vector) else None


def format_cell(cell: Any) -> str:
    """Return the text that a CSV file would have for `cell`."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float | np.floating):
        return "" if math.isnan(cell) else format_number(float(cell))
    if isinstance(cell, list | dict):
        return "[...]"  # `str` has no bound on the recursion depth.
    return (
        ""
        if cell is None
        else str(cell).lower()
        if isinstance(cell, bool | np.bool_)
        else str(cell)
    )


def _parse_number(text: str, column_type: ColumnType, decimal: str) -> float | None:
    quantity = parse_quantity(text, decimal) or parse_quantity(text, ",."[decimal == ","])
    if quantity is None:
        days = parse_duration(text) if is_time_unit(column_type.unit) else None
        return None if days is None else convert_unit(days, DAYS, column_type.unit)
    value, unit = quantity
    if column_type.is_duration and not unit:
        raise CellError(
            "has no unit, and the column holds durations. Add one, as in '1500 ms', '90 seconds' "
            "or '2 days', or write '01:30:00' or 'PT1H30M'."
        )
    return convert_unit(value, unit, column_type.unit)
