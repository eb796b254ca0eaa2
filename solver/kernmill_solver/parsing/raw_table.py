"""The interface between readers and parsing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any

import pyarrow as pa

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.limits import FileLimits
from kernmill_solver.common.messages import quote_value
from kernmill_solver.common.types import Matrix
from kernmill_solver.parsing.errors import CellError
from kernmill_solver.tables.formatting import format_column
from kernmill_solver.tables.matrix import take_columns, to_dense
from kernmill_solver.tables.schema import NUMBER, ColumnType


@dataclass(frozen=True)
class ParseOptions:
    """The fields of `ReadOptions` that apply to cells, and what the caller adds to them."""

    decimal: str | None = None
    date_order: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    first_index: int | None = None
    limits: FileLimits = field(default_factory=FileLimits)
    detects_ids: bool = True


@dataclass
class RawTable:
    """What a reader returns: columns of numbers, and columns of text that is not yet parsed.

    Attributes
    ----------
    format : str
        The name of the input format.
    names : list of str
        Unique column names.
    matrix : ndarray or csr_array of shape (n_rows, n_columns)
        The values of each column that is not in `text_columns`. It may be spilled.
    text_columns : dict of str to Arrow array
        Unparsed strings or lists, by column name. The arrays may be chunked and spilled.
    declared_types : dict of str to ColumnType
        The types that the format declares, by column name.
    string_columns : set of str
        The `text_columns` that the format declares to be strings and not numbers.
    derived_columns : set of str
        The columns for which `read_text` has no text, which are the elements of vectors.
    has_header : bool
        Whether the input names its columns.
    decimal : {".", ","} or None
        The decimal separator, if the format fixes it or the reader detected it.
    locate_row : callable
        Maps a row index to its location for messages, such as "Line 12".
    read_text : callable, optional
        Maps names of columns in `matrix` to their original text, if the format has any.
    warnings : list of str
        What the reader skipped or assumed.
    errors : dict of int to str, optional
        The first error of each invalid row. If None, an invalid row raises `InputError`.
    """

    format: str
    names: list[str]
    matrix: Matrix
    text_columns: dict[str, pa.Array] = field(default_factory=dict)
    declared_types: dict[str, ColumnType] = field(default_factory=dict)
    string_columns: set[str] = field(default_factory=set)
    derived_columns: set[str] = field(default_factory=set)
    has_header: bool = True
    decimal: str | None = "."
    locate_row: Callable[[int], str] = lambda row_index: f"Row {row_index + 1:,}"
    read_text: Callable[[list[str]], list[pa.Array]] | None = None
    warnings: list[str] = field(default_factory=list)
    errors: dict[int, str] | None = None

    def get_declared_type(self, name: str) -> ColumnType:
        return self.declared_types.get(name, NUMBER)

    def ensure_text(self, names: list[str]) -> None:
        """Add the columns `names` to `text_columns`, from the input or by formatting them."""
        names = [name for name in names if name not in self.text_columns]
        input_names = [name for name in names if name not in self.derived_columns]
        if input_names and self.read_text:
            self.text_columns.update(zip(input_names, self.read_text(input_names), strict=True))
        for name in filterfalse(self.text_columns.__contains__, names):
            values = to_dense(take_columns(self.matrix, [self.names.index(name)]))[:, 0]
            texts = format_column(values, self.get_declared_type(name).type)
            self.text_columns[name] = pa.array(texts, pa.large_string())

    def select_columns(self, names: list[str]) -> None:
        """Keep only the columns `names`, in that order."""
        if names == self.names:
            return
        indices = dict(zip(self.names, range(len(self.names)), strict=True))
        self.matrix = take_columns(self.matrix, list(map(indices.pop, names)))
        self.names = names
        for name in indices:
            self.text_columns.pop(name, None)
            self.declared_types.pop(name, None)

    def describe_cell(self, row_index: int, name: str, cell: Any) -> str:
        return f"{self.locate_row(row_index)}, column {quote_value(name)}: {quote_value(cell)}"

    def reject_cell(self, row_index: int, name: str, cell: Any, error: CellError) -> None:
        """Add the error of a cell to `errors`, or raise it."""
        message = f"{self.describe_cell(row_index, name, cell)} {error}"
        if self.errors is None:
            raise InputError(message, error.code) from None
        self.errors.setdefault(row_index, message)
