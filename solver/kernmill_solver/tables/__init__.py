"""The typed table that every input becomes, its schema, and its stored form."""

from kernmill_solver.tables.errors import InvalidFileError
from kernmill_solver.tables.schema import ColumnType, PassthroughType, Schema
from kernmill_solver.tables.table import Table

__all__ = ["ColumnType", "InvalidFileError", "PassthroughType", "Schema", "Table"]
