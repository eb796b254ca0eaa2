"""The reader for the rows of a JSON prediction request. This is the serving hot path."""

import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, compress, repeat, starmap
from typing import Any

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_value
from kernmill_solver.common.types import Matrix
from kernmill_solver.parsing.cells import parse_cell, parse_level, parse_vector
from kernmill_solver.parsing.errors import CellError
from kernmill_solver.parsing.missing import describe_na_values
from kernmill_solver.parsing.numbers import MAX_MAGNITUDE
from kernmill_solver.tables.matrix import select_storage
from kernmill_solver.tables.names import describe_ignored_columns, filter_names
from kernmill_solver.tables.schema import NUMBER, TEXT_TYPES, Schema
from kernmill_solver.tables.table import Table

_NUMBER_OR_NULL_TYPES = {float, int, type(None)}
_MAX_SCALAR_ROWS = 8
"""A numeric column with more rows than this is converted in one NumPy call."""
_MAX_UNPACKED_CELLS = 500
"""A numeric matrix with more cells than this is converted with `struct`."""
_MAX_DENSE_CELLS = 1 << 20
_MAX_DENSE_COLUMNS = 2000


def read_json_rows(
    rows: Sequence[Any], schema: Schema, row_offset: int = 0, mark_invalid: bool = False
) -> Table:
    """Convert decoded JSON rows to a table with the columns and types of `schema.inputs`.

    Parameters
    ----------
    rows : list
        Each row is a list of the input columns in order, or a dict by column name.
    schema : Schema
        The model's schema.
    row_offset : int
        The index of `rows[0]` in the request, for error messages.
    mark_invalid : bool
        Whether an invalid row is reported in `Table.errors`, and does not raise.

    Returns
    -------
    Table
    """
    if not isinstance(rows, list | tuple) or not rows:
        raise InputError("`rows` must be a list of at least one row.", field="rows")
    reader = _RowReader(schema, row_offset, [None] * len(rows) if mark_invalid else None)
    inputs = schema.inputs
    is_sparse = inputs.absent_is_zero and _is_sparse_input(rows, len(inputs.names))
    matrix = reader.read_sparse(rows) if is_sparse else reader.read_dense(rows)
    warnings = reader.warnings
    if reader.unknown_names:
        warnings += describe_ignored_columns(list(reader.unknown_names))
    return Table(inputs, matrix, reader.levels, warnings, reader.errors)


class _RowReader:
    """Converts the rows of one request, and collects their levels, warnings and errors."""

    def __init__(self, schema: Schema, row_offset: int, errors: list[str | None] | None) -> None:
        self._schema, self._row_offset, self.errors = schema, row_offset, errors
        self.levels: dict[str, list[str]] = {}
        self.warnings: list[str] = []
        self.unknown_names: dict[str, None] = {}

    def read_dense(self, rows: Sequence[Any]) -> np.ndarray:
        inputs = self._schema.inputs
        if inputs.vectors:
            rows = [self._flatten_vectors(row, index) for index, row in enumerate(rows)]
        row_lists = self._to_row_lists(rows)
        if not inputs.column_types and (matrix := _to_numeric_matrix(row_lists)) is not None:
            return matrix
        columns = map(self._parse_column, inputs.names, zip(*row_lists, strict=True))
        return np.array(list(columns), dtype=np.float64).T

    def read_sparse(self, rows: Sequence[dict[Any, Any]]) -> Matrix:
        inputs = self._schema.inputs
        data, indices, indptr = [], [], [0]
        for row_index, row in enumerate(rows):
            for key, cell in row.items():
                name = str(key)
                if (column_index := inputs.column_indices.get(name)) is not None:
                    indices.append(column_index)
                    try:
                        data.append(parse_cell(cell, NUMBER, "."))
                    except CellError as error:
                        data.append(self._reject_cell(row_index, name, cell, error))
                elif name != self._schema.target:
                    self.unknown_names[name] = None
            indptr.append(len(data))
        shape = len(rows), len(inputs.names)
        return select_storage(sparse.csr_array((data, indices, indptr), shape, np.float64))

    def _parse_column(self, name: str, cells: Sequence[Any]) -> Sequence[float] | np.ndarray:
        column_type = self._schema.column_types.get(name, NUMBER)
        is_text = column_type.type in TEXT_TYPES
        if (
            len(cells) > _MAX_SCALAR_ROWS
            and column_type.type == "number"
            and not column_type.is_duration
            and (matrix := _to_numeric_matrix([cells])) is not None
        ):
            return matrix[0]
        decimal = column_type.decimal or self._schema.decimal or "."
        values: list[float] = []
        codes: dict[str, int] = {}
        for cell in cells:
            try:
                if is_text:
                    level = parse_level(cell, column_type)
                    values.append(
                        math.nan if level is None else codes.setdefault(level, len(codes))
                    )
                else:
                    values.append(parse_cell(cell, column_type, decimal))
            except CellError as error:
                values.append(self._reject_cell(len(values), name, cell, error))
        if is_text:
            self.levels[name] = list(codes)
        elif column_type.na_values and name not in self._schema.optional:
            tokens = {cell.strip() for cell in cells if isinstance(cell, str)}
            self.warnings += describe_na_values(name, filter_names(column_type.na_values, tokens))
        return values

    def _flatten_vectors(self, row: Any, row_index: int) -> Any:
        """Replace each vector in `row` with its elements."""
        inputs = self._schema.inputs
        if isinstance(row, list | tuple) and len(row) == len(inputs.nested_names):
            row = dict(zip(inputs.nested_names, row, strict=True))
        if not isinstance(row, dict):
            return row
        row = row.copy()
        for name, elements in inputs.vectors.items():
            if name in row and elements[0] not in row:
                cell, vector = row[name] if name in inputs else row.pop(name), None
                try:
                    vector = parse_vector(cell, len(elements))
                except CellError as error:
                    if elements[0] not in inputs.optional:
                        self._reject_cell(row_index, name, cell, error)
                row |= zip(
                    elements, repeat(None) if vector is None else vector.tolist(), strict=False
                )
        return row

    def _to_row_lists(self, rows: Sequence[Any]) -> Sequence[Sequence[Any]]:
        """Return each row as a list in the order of the inputs."""
        inputs = self._schema.inputs
        names = inputs.names
        absent_value = 0.0 if inputs.absent_is_zero else None
        previous_keys: Any = None
        column_keys: list[str | None] = []
        row_lists: list[Sequence[Any]] = []
        for row in rows:
            if isinstance(row, list | tuple) and len(row) == len(names):
                row_lists.append(row)
            elif not isinstance(row, dict):
                self._reject_shape(len(row_lists), row)
                row_lists.append([None] * len(names))
            elif row.keys() == inputs.column_indices.keys():
                row_lists.append([row[name] for name in names])
            else:
                if row.keys() != previous_keys:
                    column_keys, is_complete = self._match_keys(list(row), len(row_lists))
                    previous_keys = row.keys() if is_complete else None
                row_lists.append([absent_value if key is None else row[key] for key in column_keys])
        return row_lists

    def _match_keys(self, keys: list[Any], row_index: int) -> tuple[list[Any], bool]:
        """Return the key of each input or None, and whether each required input has a key."""
        schema, names, is_complete = self._schema, list(map(str, keys)), True
        try:
            indices, unmatched = schema.match_columns(names, schema.absent_is_zero)
        except InputError as error:
            self._reject_row(row_index, f": {error}", error.code)
            (indices, unmatched), is_complete = schema.match_columns(names, True), False
        self.unknown_names.update(dict.fromkeys(unmatched))
        return [
            keys[indices[name]] if name in indices else None for name in schema.inputs.names
        ], is_complete

    def _reject_shape(self, row_index: int, row: Any) -> None:
        if isinstance(row, list | tuple):
            self._reject_row(row_index, str(self._schema.make_width_error("", len(row))))
        else:
            self._reject_row(
                row_index, " must be a list or an object. Send one row as [[1, 2, 3]]."
            )

    def _reject_cell(self, row_index: int, name: str, cell: Any, error: CellError) -> float:
        """Reject the row unless the column `name` is optional, and return a missing value."""
        if name not in self._schema.optional:
            self._reject_row(
                row_index, f", column {quote_value(name)}: {quote_value(cell)} {error}"
            )
        return math.nan

    def _reject_row(self, row_index: int, reason: str, code: str = "invalid_input") -> None:
        location = f"rows[{self._row_offset + row_index}]"
        if self.errors is None:
            raise InputError(location + reason, code, location) from None
        self.errors[row_index] = self.errors[row_index] or location + reason


def _is_sparse_input(rows: Sequence[Any], n_columns: int) -> bool:
    """Return whether `rows` are dicts by LIBSVM index that are too large to expand."""
    is_wide = n_columns > _MAX_DENSE_COLUMNS
    cell_count = len(rows) * n_columns
    if not ((is_wide or cell_count > _MAX_DENSE_CELLS) and all(type(row) is dict for row in rows)):
        return False
    return is_wide or cell_count > 4 * sum(map(len, rows))


def _to_numeric_matrix(rows: Sequence[Sequence[Any]]) -> np.ndarray | None:
    """Return None unless every cell is a valid number or null. NumPy alone accepts True and "1"."""
    matrix, unchecked_rows = None, iter(rows)
    if len(rows) * len(rows[0]) > _MAX_UNPACKED_CELLS:
        # `struct` rejects all non-numbers but booleans, so only rows with 0 or 1 need a type check.
        with suppress(struct.error, TypeError):
            packed = bytearray().join(starmap(struct.Struct(f"{len(rows[0])}d").pack, rows))
            matrix = np.frombuffer(packed).reshape(len(rows), -1)
            unchecked_rows = compress(rows, ((matrix == 0) | (matrix == 1)).any(axis=1).tolist())
    if not _NUMBER_OR_NULL_TYPES.issuperset(map(type, chain.from_iterable(unchecked_rows))):
        return None
    try:
        matrix = np.array(rows, dtype=np.float64) if matrix is None else matrix
    except OverflowError:
        return None
    return None if np.count_nonzero(np.abs(matrix) > MAX_MAGNITUDE) else matrix
