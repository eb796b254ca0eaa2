"""Checks for training cells that are not numbers, in columns that otherwise hold numbers."""

from collections.abc import Sequence

from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.parsing.numbers import parse_plain_number
from kernmill_solver.tables import Schema, Table
from kernmill_solver.tables.names import filter_names
from kernmill_solver.targets.spec_errors import make_spec_error

_MIN_FRACTIONAL_LEVELS = 11


def describe_unparsed_cells(schema: Schema, names: Sequence[str]) -> list[str]:
    """Return a warning for each of the columns `names` in which text was read as missing."""
    warnings = []
    for name in filter_names(names, schema.column_types):
        column_type = schema.column_types[name]
        if column_type.na_values:
            # A model's warnings are not private, so they quote only bounds such as `>1000`.
            bounds = [token for token in column_type.na_values if token.startswith(tuple("<>≤≥"))]
            warnings.append(
                f"Column {quote_value(name)} has cells that are not {column_type.type}s, which are "
                f"read as missing{': ' if bounds else ''}{quote_values(bounds)}."
            )
    return warnings


def check_target_is_not_numeric(table: Table, target: str) -> None:
    """Raise `InputError` if the levels of `target` are mostly fractional numbers."""
    levels = table.levels.get(target, [])
    words = [level for level in levels if parse_plain_number(level) is None]
    fraction_count = sum("." in level for level in set(levels).difference(words))
    if words and fraction_count >= max(_MIN_FRACTIONAL_LEVELS, len(levels) / 2):
        raise make_spec_error(
            "target",
            f"{quote_value(target)} holds numbers, and also {quote_values(words)}. Replace those "
            'with numbers or empty cells, or set `task` to "classification".',
        )
