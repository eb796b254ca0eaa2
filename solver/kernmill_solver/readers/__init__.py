"""Readers that turn files, arrays, data frames and JSON rows into a `Table`."""

from kernmill_solver.readers.files import read_table
from kernmill_solver.readers.memory import apply_schema, read_array, read_columns, read_dataframe
from kernmill_solver.readers.options import ReadOptions
from kernmill_solver.readers.rows import read_json_rows

__all__ = [
    "ReadOptions",
    "apply_schema",
    "read_array",
    "read_columns",
    "read_dataframe",
    "read_json_rows",
    "read_table",
]
