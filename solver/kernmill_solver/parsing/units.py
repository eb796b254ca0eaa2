"""Conversion between the units of numbers."""

from typing import Any

from kernmill_solver.common.messages import quote_value
from kernmill_solver.parsing.errors import UnitError

DAYS = "days"
"""The unit in which durations are stored."""
FRACTION = "fraction"
"""The unit of a workbook's percentages, which it stores with 1 for 100%."""
_SECONDS = {
    "ms": 0.001,
    "s": 1,
    "sec": 1,
    "second": 1,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hr": 3600,
    "hour": 3600,
    "day": 86_400,
    "week": 604_800,
}
_PERCENTAGES = {"%": 1, FRACTION: 100}


def convert_unit(values: Any, unit: str, column_unit: str) -> Any:
    """Convert a float or an array to `column_unit`. With no `unit`, it is already in that one."""
    if not unit or unit == column_unit or (unit, column_unit) == (FRACTION, ""):
        return values
    source, target = _to_singular(unit), _to_singular(column_unit)
    for sizes in ({source: 1}, _SECONDS, _PERCENTAGES):
        if source in sizes and target in sizes:
            return values * sizes[source] / sizes[target]
    expected = f"the unit {quote_value(column_unit)}" if column_unit else "no unit"
    raise UnitError(f"has the unit {quote_value(unit)}, and the column has {expected}. Convert it.")


def is_time_unit(unit: str) -> bool:
    return _to_singular(unit) in _SECONDS


def _to_singular(unit: str) -> str:
    return unit.removesuffix("s") if len(unit) > 2 else unit
