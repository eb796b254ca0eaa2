"""The table that every format is read into, and its stored form."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_values
from kernmill_solver.common.types import Matrix
from kernmill_solver.tables.errors import InvalidFileError
from kernmill_solver.tables.formatting import format_column
from kernmill_solver.tables.matrix import replace_columns, stack_columns, take_columns, to_dense
from kernmill_solver.tables.npz import (
    File,
    NpzError,
    load_npz,
    pack_json,
    translate_corruption_errors,
    unpack_json,
    write_npz,
)
from kernmill_solver.tables.schema import Schema
from kernmill_solver.tables.spill import is_spilled, iter_chunks, release_pages

STORED_VERSION = 1
_MAX_BATCH_CELLS = 1 << 19


@dataclass(eq=False)
class Table:
    """Rows of typed columns, stored as one float64 matrix.

    Tables share memory with each other, so they must not be modified in place.

    Attributes
    ----------
    schema : Schema
        The column names and types.
    matrix : ndarray or csr_array of shape (n_rows, n_columns)
        NaN is a missing value. A boolean is 0 or 1, a date is days since 1970 (UTC), and a
        category or text is an index into the column's `levels`.
    levels : dict of str to list of str
        The distinct values of each category or text column.
    warnings : list of str
        What the reader skipped or assumed.
    errors : list of (str or None), optional
        Why each row is invalid, if the reader was asked to mark invalid rows and not to raise.
    """

    schema: Schema
    matrix: Matrix
    levels: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    errors: list[str | None] | None = None

    @property
    def n_rows(self) -> int:
        return int(self.matrix.shape[0])

    @property
    def names(self) -> list[str]:
        return self.schema.names

    @property
    def format(self) -> str:
        return self.schema.format

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.matrix, np.ndarray)

    @property
    def nbytes(self) -> int:
        """An estimate of the memory used, at 64 bytes for each name and level."""
        matrix = self.matrix
        matrix_bytes = matrix.nbytes if isinstance(matrix, np.ndarray) else 12 * matrix.nnz
        return int(matrix_bytes) + 64 * (len(self.names) + sum(map(len, self.levels.values())))

    @cached_property
    def missing_counts(self) -> list[int]:
        """The number of missing values in each column."""
        counts = np.zeros(len(self.names), np.int64)
        for chunk in iter_chunks(self.matrix):
            if not isinstance(chunk, np.ndarray):
                np.add.at(counts, chunk.indices[np.isnan(chunk.data)], 1)
            elif (is_missing := np.isnan(chunk)).any():
                counts += is_missing.sum(axis=0)
        return counts.tolist()

    def get_columns(self, names: Sequence[str]) -> np.ndarray:
        """Return a dense copy of columns of the matrix, of shape (n_rows, len(names))."""
        return to_dense(take_columns(self.matrix, self.schema.get_column_indices(names)))

    def get_column(self, name: str) -> np.ndarray:
        """Return a copy of one column of the matrix, of shape (n_rows,)."""
        return self.get_columns([name]).ravel()

    def decode_column(self, name: str) -> np.ndarray:
        """Decode a column: floats with NaN for numbers and dates, else str or bool with None."""
        column = self.get_column(name)
        levels: Sequence[Any] | None = self.levels.get(name)
        if self.schema.get_column_type(name).type == "boolean":
            levels = [False, True]
        if levels is None:
            return column
        codes = np.nan_to_num(column, nan=len(levels)).astype(np.intp)
        return np.array([*levels, None], dtype=object)[codes]

    def get_strings(self, name: str) -> list[str | None]:
        """Return a column as canonical text, in which both 7.0 and 7 are "7"."""
        if name in self.levels:
            return list(self.decode_column(name))
        return format_column(self.get_column(name), self.schema.get_column_type(name).type)

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> "Table":
        """Return the table of the selected rows."""
        return Table(self.schema, self.matrix[rows], self.levels, self.warnings)

    def iter_batches(self, max_rows: int) -> Iterator["Table"]:
        """Yield consecutive batches of up to `max_rows` rows, each with only the levels it uses."""
        batch_size = max_rows
        if is_spilled(self.matrix):  # Each batch is loaded into memory.
            rows_within_cell_limit = self.n_rows * _MAX_BATCH_CELLS // max(1, self.matrix.size)
            batch_size = max(1, min(max_rows, rows_within_cell_limit))
        if batch_size >= self.n_rows:
            yield self
            return
        indices = [self.schema.get_column_index(name) for name in self.levels]
        for start in range(0, self.n_rows, batch_size):
            matrix = self.matrix[start : start + batch_size].copy()
            release_pages()
            codes = to_dense(take_columns(matrix, indices))
            batch_levels = {}
            for column, (name, levels) in zip(codes.T, self.levels.items(), strict=True):
                is_present = ~np.isnan(column)
                used_codes, column[is_present] = np.unique(column[is_present], return_inverse=True)
                batch_levels[name] = [levels[code] for code in used_codes.astype(np.intp).tolist()]
            matrix = replace_columns(matrix, indices, codes)
            errors = self.errors and self.errors[start : start + batch_size]
            yield Table(self.schema, matrix, batch_levels, self.warnings, errors)

    def select(self, names: Sequence[str]) -> "Table":
        """Return the table of the columns `names`, in that order."""
        schema = self.schema.select(names)
        matrix = take_columns(self.matrix, self.schema.get_column_indices(names))
        levels = {name: values for name, values in self.levels.items() if name in schema}
        return Table(schema, matrix, levels, self.warnings)

    def rename(self, new_names: Mapping[str, str]) -> "Table":
        """Return the table with each column that is a key of `new_names` renamed."""

        def rename_keys(mapping: dict[str, Any]) -> dict[str, Any]:
            return {new_names.get(name, name): value for name, value in mapping.items()}

        names = [new_names.get(name, name) for name in self.names]
        schema = self.schema.with_columns(names, rename_keys(self.schema.column_types))
        return Table(schema, self.matrix, rename_keys(self.levels), self.warnings)

    @staticmethod
    def concatenate_columns(tables: Sequence["Table"]) -> "Table":
        """Concatenate the columns of tables that have the same rows in the same order."""
        if len(tables) == 1:
            return tables[0]
        schema = tables[0].schema.with_columns(
            [name for table in tables for name in table.names],
            {name: entry for table in tables for name, entry in table.schema.column_types.items()},
        )
        duplicates = [
            name for i, name in enumerate(schema.names) if schema.column_indices[name] != i
        ]
        if duplicates:
            raise InputError(
                f"More than one dataset has the column {quote_values(duplicates)}. Rename it."
            )
        return Table(
            schema,
            stack_columns([table.matrix for table in tables]),
            {name: values for table in tables for name, values in table.levels.items()},
            [warning for table in tables for warning in table.warnings],
        )

    def save(self, file: File) -> None:
        """Write the stored form: an uncompressed npz of the matrix and a JSON header."""
        header = {
            "version": STORED_VERSION,
            "schema": self.schema.to_json(),
            "levels": self.levels,
            "warnings": self.warnings,
            **({"errors": self.errors} if self.errors else {}),
        }
        matrix = self.matrix
        if isinstance(matrix, np.ndarray):
            arrays = {"matrix": matrix}
        else:
            arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
        write_npz(file, {"header": pack_json(header), **arrays})

    @classmethod
    def load(cls, file: File, spill: bool = False) -> "Table":
        """Read the stored form. With `spill`, a large matrix is kept in a temporary file."""
        try:
            with translate_corruption_errors():
                return cls._from_arrays(load_npz(file, spill=spill))
        except NpzError as error:
            raise InvalidFileError("The stored dataset is corrupt. Upload it again.") from error

    @classmethod
    def _from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Table":
        header = unpack_json(arrays["header"])
        if header["version"] > STORED_VERSION:
            raise InvalidFileError("A newer Kernmill stored this dataset. Upgrade to read it.")
        schema = Schema.from_json(header["schema"], validate=False)
        matrix = arrays.get("matrix")
        if matrix is None:
            shape = (len(arrays["indptr"]) - 1, len(schema.names))
            matrix = sparse.csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), shape)
        return cls(schema, matrix, header["levels"], header["warnings"], header.get("errors"))
