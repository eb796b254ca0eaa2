"""Builds a `Table` from a `RawTable`, with inferred types or with those of a model's schema."""

from dataclasses import replace
from itertools import repeat

import numpy as np
from scipy.sparse import csr_array

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_value
from kernmill_solver.common.types import Matrix
from kernmill_solver.parsing.column_parser import ColumnParser, ParsedColumn, encode_passthrough
from kernmill_solver.parsing.dates import select_first_year
from kernmill_solver.parsing.errors import CellError, UnitError
from kernmill_solver.parsing.ids import find_id_columns
from kernmill_solver.parsing.matching import find_columns_with_zeros, match_columns
from kernmill_solver.parsing.numbers import MAX_MAGNITUDE, NOT_FINITE
from kernmill_solver.parsing.raw_table import ParseOptions, RawTable
from kernmill_solver.parsing.units import convert_unit
from kernmill_solver.parsing.vectors import expand_vectors
from kernmill_solver.tables.errors import EmptyFileError
from kernmill_solver.tables.matrix import (
    replace_columns,
    stack_columns,
    take_columns,
    to_dense,
)
from kernmill_solver.tables.names import describe_ignored_columns
from kernmill_solver.tables.schema import (
    INDEXED_FORMATS,
    NUMBER,
    TEXT_TYPES,
    ColumnType,
    PassthroughType,
    Schema,
)
from kernmill_solver.tables.spill import SpillBuffer, iter_chunks, map_chunks, release_pages
from kernmill_solver.tables.table import Table

_FORMATS_WITHOUT_IDS = (*INDEXED_FORMATS, "npz", "array")
_DEFAULT_OPTIONS = ParseOptions()


def build_table(
    raw: RawTable, schema: Schema | None = None, options: ParseOptions = _DEFAULT_OPTIONS
) -> Table:
    """Parse the text columns of `raw`, and validate all values.

    Parameters
    ----------
    raw : RawTable
        It is consumed: its matrix may be modified in place.
    schema : Schema, optional
        The columns and types of the result. Without it, types are inferred.
    options : ParseOptions
        `options.types` applies only without a `schema`.

    Returns
    -------
    Table
    """
    if raw.matrix.shape[0] == 0 or not raw.names:
        raise EmptyFileError
    raw.decimal = options.decimal or raw.decimal
    expand_vectors(raw, schema, options)
    table = _infer_types(raw, options) if schema is None else _apply_types(raw, schema, options)
    check_finite(table, raw)
    if raw.errors is not None:
        table.errors = list(map(raw.errors.get, range(table.n_rows)))
    return table


def check_finite(table: Table, raw: RawTable) -> None:
    """Reject each value whose magnitude exceeds `MAX_MAGNITUDE`, unless its column is optional."""
    row_offset = 0
    for chunk in iter_chunks(table.matrix):
        values = chunk if isinstance(chunk, np.ndarray) else chunk.data
        maximum = np.fmax.reduce(values, axis=None, initial=0)
        minimum = np.fmin.reduce(values, axis=None, initial=0)
        if maximum > MAX_MAGNITUDE or minimum < -MAX_MAGNITUDE:
            for row, column in zip(*(abs(chunk) > MAX_MAGNITUDE).nonzero(), strict=True):
                name, value = table.names[column], float(chunk[row, column])
                if name not in table.schema.optional:
                    raw.reject_cell(row_offset + int(row), name, value, CellError(NOT_FINITE))
                elif name == table.schema.target:
                    chunk[row, column] = np.nan
        row_offset += chunk.shape[0]


class _ColumnCollector:
    """Buffers parsed columns, so that the matrix is updated in a single pass."""

    def __init__(self, schema: Schema) -> None:
        self.column_types: dict[str, ColumnType] = {}
        self.levels: dict[str, list[str]] = {}
        self._schema = schema
        self._values = SpillBuffer()

    def add_column(self, name: str, column: ParsedColumn) -> None:
        self.column_types[name] = column.column_type
        if column.levels is not None:
            self.levels[name] = column.levels
        self._values.append(column.values)
        release_pages()

    def merge_into(self, matrix: Matrix) -> Matrix:
        columns = self._values.to_array().reshape(len(self.column_types), matrix.shape[0]).T
        indices = list(map(self._schema.get_column_index, self.column_types))
        return replace_columns(matrix, indices, columns)


def _infer_types(raw: RawTable, options: ParseOptions) -> Table:
    column_types: dict[str, ColumnType] = {}
    schema = Schema(raw.names, column_types, raw.format, raw.has_header, raw.decimal)
    schema.get_column_indices(list(options.types))  # Raises for an unknown name.
    overrides = {
        name: ColumnType(type_name)
        for name, type_name in options.types.items()
        if type_name != "id"
        and (name in raw.text_columns or type_name != raw.get_declared_type(name).type)
    }
    raw.ensure_text(list(overrides))
    collector = _ColumnCollector(schema)
    for name in sorted(raw.text_columns, key=schema.get_column_index):
        parser, declared = ColumnParser(raw, name, options), raw.get_declared_type(name)
        if name in overrides or declared.type != "number":
            column = parser.infer_format_and_parse(overrides.get(name, declared))
        else:
            column = parser.infer_and_parse()
        collector.add_column(
            name, column._replace(column_type=replace(column.column_type, is_id=declared.is_id))
        )
    matrix = collector.merge_into(raw.matrix)
    for name, column_type in (raw.declared_types | collector.column_types).items():
        if column_type.type == "date" and column_type.first_year == NUMBER.first_year:
            days = _get_column(matrix, schema.get_column_index(name))
            if len(days := days[~np.isnan(days)]):
                column_type = replace(column_type, first_year=select_first_year(days, True))
        if column_type != NUMBER:
            column_types[name] = column_type
    may_have_ids = options.detects_ids and raw.format not in _FORMATS_WITHOUT_IDS
    if may_have_ids and isinstance(matrix, np.ndarray):
        column_types.update(find_id_columns(schema, matrix, collector.levels))
    for name, type_name in options.types.items():
        column_types[name] = replace(schema.get_column_type(name), is_id=type_name == "id")
    schema = replace(schema, columns_with_zeros=find_columns_with_zeros(raw.names, matrix))
    return Table(schema, matrix, collector.levels, raw.warnings)


def _apply_types(raw: RawTable, schema: Schema, options: ParseOptions) -> Table:
    is_indexed = raw.format in INDEXED_FORMATS
    raw_indices, unknown_names = match_columns(raw, schema, options.first_index)
    if schema.target not in raw_indices:
        schema = schema.inputs
    if raw.read_text is None:  # The format's own numbers say nothing about those in its strings.
        raw.decimal = schema.decimal or "."
    # Plain numbers that arrive as numbers need no conversion, and wide tables hold little else.
    typed_names = raw.text_columns.keys() | raw.declared_types.keys()
    names = {name for name, index in raw_indices.items() if raw.names[index] in typed_names}
    names.update(schema.column_types)
    if not is_indexed:
        names.update(schema.column_indices.keys() - raw_indices.keys())
    raw_names = {name: raw.names[raw_indices[name]] for name in names & raw_indices.keys()}
    raw.ensure_text(
        [
            raw_names[name]
            for name in raw_names
            if _needs_text(raw, raw_names[name], schema.get_column_type(name))
        ]
    )
    collector = _ColumnCollector(schema)
    for name in sorted(names, key=schema.get_column_index):
        column_type = schema.get_column_type(name)
        if name in raw_names:
            column = _convert_column(raw, raw_indices[name], schema, name, options)
            if column is not None:
                collector.add_column(name, column)
        elif not is_indexed or column_type.type in TEXT_TYPES:
            levels: list[str] | None = [] if column_type.type in TEXT_TYPES else None
            missing_values = np.full(raw.matrix.shape[0], np.nan)
            collector.add_column(name, ParsedColumn(missing_values, column_type, levels))
    order = list(map(raw_indices.get, schema.names, repeat(len(raw.names))))
    matrix = collector.merge_into(_reorder_columns(raw.matrix, order))
    warnings = raw.warnings + describe_ignored_columns(unknown_names)
    return Table(schema, matrix, collector.levels, warnings)


def _needs_text(raw: RawTable, raw_name: str, column_type: ColumnType) -> bool:
    """Return whether a column must be converted to `column_type` by way of its text."""
    declared = raw.get_declared_type(raw_name)
    # A numeric tensor gives a date as days since 1970, and a duration as days.
    if raw.format == "array" and declared.type == "number" and column_type.type == "date":
        return False
    if column_type.is_duration and not declared.unit and raw.format != "array":
        return True
    return declared.type != column_type.type and (declared.type, column_type.type) != (
        "boolean",
        "number",
    )


def _convert_column(
    raw: RawTable, index: int, schema: Schema, name: str, options: ParseOptions
) -> ParsedColumn | None:
    """Convert column `index` of `raw` to the column `name`, or return None if it is unchanged."""
    raw_name, column_type = raw.names[index], schema.get_column_type(name)
    if isinstance(column_type, PassthroughType):
        return encode_passthrough(raw.text_columns[raw_name], column_type)
    declared, is_required = raw.get_declared_type(raw_name), name not in schema.optional
    unit = declared.unit if column_type.type == "number" else ""
    if (
        declared.is_duration
        and not column_type.unit
        and schema.format in ("parquet", "rows", "npz")
    ):
        unit = ""  # Release 0.4.0 stored the durations of these formats as days, with no unit.
    if raw_name in raw.text_columns:
        if raw.read_text is None:  # Only a delimited file or a workbook has its own separator.
            decimal = options.decimal or column_type.decimal or raw.decimal
            options = replace(options, decimal=decimal)
        cell_type = replace(
            column_type,
            unit=unit or column_type.unit,
            date_order=declared.date_order or column_type.date_order,
            date_format=declared.date_format or column_type.date_format,
        )
        column = ColumnParser(raw, raw_name, options).parse_as(cell_type, is_required)
    elif unit and unit != column_type.unit:
        column = ParsedColumn(_get_column(raw.matrix, index), column_type)
    else:
        return None
    try:
        return column._replace(values=convert_unit(column.values, unit, column_type.unit))
    except UnitError as error:
        if is_required:
            raise InputError(f"The input's {quote_value(raw_name)} {error}") from None
        return column._replace(values=np.full_like(column.values, np.nan))


def _get_column(matrix: Matrix, index: int) -> np.ndarray:
    return to_dense(take_columns(matrix, [index]))[:, 0]


def _reorder_columns(matrix: Matrix, order: list[int]) -> Matrix:
    """Take the columns at `order`, in which the index `n_columns` denotes a column of zeros."""
    n_rows, n_columns = matrix.shape
    if order == list(range(n_columns)):
        return matrix
    # LIBSVM rows can be dense in their own columns, yet very sparse in the training columns.
    is_large = len(order) > 1000 or n_rows * len(order) > 1 << 20
    is_sparse = is_large and len(order) > 4 * (n_columns + 1)

    def reorder_chunk(chunk: Matrix) -> Matrix:
        if n_columns in order:
            chunk = stack_columns([chunk, np.zeros((chunk.shape[0], 1))])
        return take_columns(csr_array(chunk) if is_sparse else chunk, order)

    return map_chunks(reorder_chunk, matrix)
