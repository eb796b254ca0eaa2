"""Detection of columns that identify rows, and so must not be used as features."""

import re
from dataclasses import replace

import numpy as np

from kernmill_solver.tables.matrix import take_columns
from kernmill_solver.tables.schema import TEXT_TYPES, ColumnType, Schema

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|idx|key|row[\W_]?(names?|num|number|no)?"
    r"|unnamed: 0|__index_level_0__|(customer|user|client|patient|order|sample)id)|.*[a-z](Id|ID)"
)
_MIN_ROWS = 20
_SAMPLE_ROWS = 5000
_MIN_UNIQUE_FRACTION = 0.9


def find_id_columns(
    schema: Schema, matrix: np.ndarray, levels: dict[str, list[str]]
) -> dict[str, ColumnType]:
    """Return the types of the id columns by name, with `is_id` set."""
    if len(matrix) <= 2:
        return {}
    sample = np.sort(matrix[:_MIN_ROWS], axis=0)
    is_integer = (sample == np.rint(sample)).all(axis=0)
    is_varied = (np.diff(sample, axis=0) != 0).sum(axis=0) >= 0.7 * (len(sample) - 1)
    id_types = {}
    for index in np.flatnonzero(is_integer & is_varied).tolist():
        name = schema.names[index]
        column_type = schema.get_column_type(name)
        if column_type.type in TEXT_TYPES:
            is_id = _is_text_id(schema, name, levels[name], len(matrix))
        else:
            is_id = column_type.type == "number" and _is_numeric_id(schema, name, matrix, index)
        if is_id:
            id_types[name] = replace(column_type, is_id=True)
    return id_types


def _has_id_name(schema: Schema, name: str) -> bool:
    has_blank_first_header = schema.has_header and name == schema.names[0] == "1"
    return bool(_ID_NAME.fullmatch(name[-100:])) or (has_blank_first_header and "2" not in schema)


def _is_text_id(schema: Schema, name: str, levels: list[str], n_rows: int) -> bool:
    if len(levels) < _MIN_UNIQUE_FRACTION * n_rows:
        return False
    has_spaces = any(" " in level for level in levels[:1000])
    return _has_id_name(schema, name) or (n_rows >= _MIN_ROWS and not has_spaces)


def _is_numeric_id(schema: Schema, name: str, matrix: np.ndarray, index: int) -> bool:
    n_rows = len(matrix)
    has_id_name = _has_id_name(schema, name)
    is_first_unnamed = not schema.has_header and name == "1"
    if not (has_id_name or is_first_unnamed):
        # Only row numbers qualify, which a sample usually rules out without a full pass.
        sample = matrix[:_SAMPLE_ROWS, index]
        if np.ptp(sample) >= n_rows or len(np.unique(sample)) < len(sample):
            return False
    values = take_columns(matrix, [index])[:, 0]
    if not (values == np.rint(values)).all():
        return False
    minimum = values.min()
    is_serial_number = is_first_unnamed and minimum >= 10_000 and n_rows >= _MIN_ROWS
    if has_id_name or is_serial_number:
        return len(np.unique(values)) >= _MIN_UNIQUE_FRACTION * n_rows
    if n_rows < _MIN_ROWS or values.max() - minimum != n_rows - 1:
        return False
    is_sequential = (np.abs(np.diff(values)) == 1).all()
    return bool(is_sequential or minimum in (0, 1)) and len(np.unique(values)) == n_rows
