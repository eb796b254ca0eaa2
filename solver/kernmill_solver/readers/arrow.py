"""Converts typed columns to a `RawTable`, for the readers of JSON, Parquet, npz and data frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_value
from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.parsing.units import DAYS
from kernmill_solver.tables.formatting import format_number
from kernmill_solver.tables.names import make_unique_names
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.tables.spill import SpillBuffer, map_chunks, release_pages

MAX_EXACT_INTEGER = 2**53
"""Larger integers would merge as float64, so they are treated as codes."""
_TICKS_PER_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


def to_arrow_column(values: Any) -> pa.Array:
    """Convert a sequence to Arrow. Mixed types become `large_binary` text, parsed as in CSV."""
    try:
        array = pa.array(values, from_pandas=True)
        # pandas' intervals and periods are labels, which are identified by their text.
        if isinstance(_get_value_type(array), pa.BaseExtensionType):
            is_categorical = hasattr(values, "cat")
            return _to_untyped_text(values.cat.rename_categories(str) if is_categorical else values)
        # In a list of floats, Arrow converts True to 1.0.
        is_float_list = isinstance(values, list | tuple) and pa.types.is_floating(array.type)
        if not (is_float_list and bool in set(map(type, values))):
            return array
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
        pass
    return _to_untyped_text(values)


def convert_named_columns(columns: Mapping[str, Any], format_name: str) -> RawTable:
    """Convert lists or arrays by column name. Each row of a wider array is a vector."""
    arrays = []
    for name, values in columns.items():
        if isinstance(values, np.ndarray) and values.ndim != 1:
            if values.ndim != 2:
                raise InputError(
                    f"Column {quote_value(name)} has shape {list(values.shape)}; "
                    "it must have one value or one vector for each row."
                )
            values = values[:, 0] if values.shape[1] == 1 else list(values)
        arrays.append(to_arrow_column(values))
        if len(arrays[-1]) != len(arrays[0]):
            raise InputError(
                f"Column {quote_value(name)} has {len(arrays[-1]):,} values, and the first column "
                f"has {len(arrays[0]):,}. All columns must have the same length."
            )
    return convert_arrow_columns(list(columns), arrays, format_name)


def convert_arrow_columns(names: list[str], columns: Sequence[Any], format_name: str) -> RawTable:
    """Convert columns, each of which is an Arrow array or a NumPy array of float64."""
    n_rows = len(columns[0]) if columns else 0
    raw = RawTable(format_name, [], np.empty(0))
    raw.names = make_unique_names(names, raw.warnings)
    buffer = SpillBuffer()
    for name, column in zip(raw.names, columns, strict=True):
        values = column if isinstance(column, np.ndarray) else _convert_column(raw, name, column)
        buffer.append(np.zeros(n_rows) if values is None else values)
        release_pages()
    column_major = buffer.to_array().reshape(len(columns), n_rows).T
    raw.matrix = map_chunks(np.ascontiguousarray, column_major)
    return raw


def _convert_column(raw: RawTable, name: str, column: pa.Array) -> np.ndarray | None:
    """Declare the type of `column` in `raw`. Return its values, or add it to `text_columns`."""
    value_type = _get_value_type(column)
    if pa.types.is_nested(value_type) or isinstance(value_type, pa.BaseExtensionType):
        raw.text_columns[name], raw.declared_types[name] = column, ColumnType("text")
        return None
    is_categorical = pa.types.is_dictionary(column.type)
    column = column.cast(value_type) if is_categorical else column
    is_code = is_categorical and pa.types.is_integer(value_type)
    values = None if is_code else _to_floats(column)
    if values is None:
        raw.text_columns[name] = _to_strings(column, name)
        if is_categorical:
            raw.declared_types[name] = ColumnType(
                "category", label_type="integer" if is_code else None
            )
        elif column.type != pa.large_binary():
            raw.string_columns.add(name)
    elif pa.types.is_boolean(value_type):
        raw.declared_types[name] = ColumnType("boolean")
    elif pa.types.is_timestamp(value_type) or pa.types.is_date(value_type):
        raw.declared_types[name] = ColumnType("date")
    elif pa.types.is_duration(value_type):
        raw.declared_types[name] = ColumnType(unit=DAYS, is_duration=True)
    return values


def _get_value_type(column: pa.Array) -> pa.DataType:
    return column.type.value_type if pa.types.is_dictionary(column.type) else column.type


def _to_untyped_text(values: Sequence[Any]) -> pa.Array:
    def encode_value(value: Any) -> bytes | None:
        if value is None or isinstance(value, bytes):
            return value
        # `format_number` makes 1.0 and 1 the same level.
        text = format_number(value) if type(value) is float else str(value)
        if type(value) is float and text[-4:-3] == ".":
            text += "0"  # Beside strings with decimal commas, 1.234 would be read as 1234.
        return text.encode(errors="replace")

    return pa.array(list(map(encode_value, values)), pa.large_binary())


def _to_strings(column: pa.Array, name: str) -> pa.Array:
    try:
        strings = column.cast(pa.large_string())
        strings.validate(full=True)
    except pa.ArrowException:
        raise InputError(
            f"Column {quote_value(name)} holds neither numbers nor UTF-8 text. Remove it."
        ) from None
    return strings


def _to_floats(column: pa.Array) -> np.ndarray | None:
    """Return the column as `Table.matrix` stores it, or None if it must be parsed as text."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    data_type = column.type
    if pa.types.is_timestamp(data_type) or pa.types.is_duration(data_type):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        return np.asarray(ticks) / _TICKS_PER_DAY[data_type.unit]
    if pa.types.is_integer(data_type):
        if abs(pc.max(column).as_py() or 0) > MAX_EXACT_INTEGER:
            return None
    elif pa.types.is_decimal(data_type):
        column = column.cast(pa.string())
    elif not (pa.types.is_floating(data_type) or data_type in (pa.bool_(), pa.null())):
        return None
    if data_type != pa.float64():
        column = column.cast(pa.float64(), safe=False)
    return np.asarray(column)
