"""Parsing uploaded files into tables: small files in process, large ones in a subprocess."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from kernmill_app.core.memory import release_unused_memory
from kernmill_app.core.subprocesses import run_in_subprocess
from kernmill_solver.common.limits import FileLimits
from kernmill_solver.readers import ReadOptions, read_table
from kernmill_solver.tables import Schema, Table

# A file that exceeds any of these is parsed in a subprocess.
MAX_SMALL_FILE_BYTES = 4 << 20
_MAX_SMALL_FILE_CELLS = 1 << 20
_MAX_SMALL_FILE_COLUMNS = 100_000
# One LIBSVM line can declare millions of columns, which every dataset listing would then include.
_MAX_DESCRIBED_COLUMNS = 100_000
_BYTES_PER_CELL = 8


class _LargeFileError(Exception):
    """The file must be parsed in a subprocess."""


class _SmallFileLimits(FileLimits):
    """Also aborts a reader as soon as the decompressed file exceeds a small-file threshold."""

    def check_bytes(self, size: int) -> None:
        super().check_bytes(size)
        if size > MAX_SMALL_FILE_BYTES:
            raise _LargeFileError

    def check_shape(self, rows: int, columns: int, sparse: bool = False) -> None:
        super().check_shape(rows, columns, sparse)
        has_too_many_cells = not sparse and rows * columns > _MAX_SMALL_FILE_CELLS
        if has_too_many_cells or columns > _MAX_SMALL_FILE_COLUMNS:
            raise _LargeFileError

    def prepare_unbounded_read(self) -> None:
        raise _LargeFileError


class TableFile(NamedTuple):
    """An uploaded file, and the arguments for parsing it.

    Attributes
    ----------
    path : Path
        The temporary file with the content.
    name : str
        The file name that the client provided.
    options : ReadOptions
        The parsing options.
    limits : FileLimits
        The limits on the size of the file and of its table.
    mark_invalid : bool
        Whether invalid rows are reported in `Table.errors`, and do not raise.
    """

    path: Path
    name: str
    options: ReadOptions
    limits: FileLimits
    mark_invalid: bool = False

    def compute_sha256(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def read(self, schema: Schema | None = None) -> Table:
        return read_table(
            self.path,
            name=self.name,
            options=self.options,
            schema=schema,
            limits=self.limits,
            mark_invalid=self.mark_invalid,
        )

    def read_if_small(self, schema: Schema | None = None) -> Table | None:
        """Parse the file in this process, or return None if it needs a subprocess."""
        try:
            return self._replace(limits=_SmallFileLimits(**vars(self.limits))).read(schema)
        except _LargeFileError:
            return None
        finally:
            if self.path.stat().st_size > MAX_SMALL_FILE_BYTES // 8:
                release_unused_memory()


def describe_table(table: Table) -> dict[str, Any]:
    """Return the summary that is stored with a dataset."""
    described_names = table.names[:_MAX_DESCRIBED_COLUMNS]
    return {
        "format": table.format,
        "rows": table.n_rows,
        "n_columns": len(table.names),
        "columns": [
            {
                "name": name,
                "type": table.schema.get_column_type(name).display_type,
                "missing": missing_count,
            }
            for name, missing_count in zip(described_names, table.missing_counts, strict=False)
        ],
        "warnings": list(table.warnings),
    }


class SavedTable(NamedTuple):
    """The `path` of a file from `Table.save`, and the table's `summary` and size in memory."""

    path: Path
    summary: dict[str, Any]
    nbytes: int


@contextmanager
def convert_in_subprocess(file: TableFile, schema: Schema | None = None) -> Iterator[SavedTable]:
    """Parse `file` in a subprocess, and save its table until the block exits."""
    with TemporaryDirectory(prefix="kernmill-") as directory:
        yield run_in_subprocess(_save_table, file, schema, Path(directory, "table"))


def _save_table(file: TableFile, schema: Schema | None, output_path: Path) -> SavedTable:
    table = file.read(schema)
    table.save(output_path)
    return SavedTable(output_path, describe_table(table), table.nbytes)


def read_entire_table(file: TableFile, schema: Schema, max_bytes: int) -> Table:
    """Return all rows as one table. `max_bytes` limits both the file and the table."""
    limits = replace(
        file.limits,
        max_bytes=min(file.limits.max_bytes, max_bytes),
        max_cells=min(file.limits.max_cells, max_bytes // _BYTES_PER_CELL),
    )
    file = file._replace(limits=limits)
    table = file.read_if_small(schema)
    if table is not None:
        return table
    with convert_in_subprocess(file, schema) as saved_table:
        return Table.load(saved_table.path)


def read_batches(file: TableFile, schema: Schema, batch_size: int) -> Generator[Table]:
    """Yield tables of up to `batch_size` rows. Of a large file, one is in memory at a time."""
    table = file.read_if_small(schema)
    if table is not None:
        yield from table.iter_batches(batch_size)
        return
    with TemporaryDirectory(prefix="kernmill-") as directory:
        for path in run_in_subprocess(_save_batches, file, schema, batch_size, Path(directory)):
            yield Table.load(path)
            path.unlink()
    release_unused_memory()


def _save_batches(
    file: TableFile, schema: Schema, batch_size: int, output_directory: Path
) -> list[Path]:
    paths = []
    for index, batch in enumerate(file.read(schema).iter_batches(batch_size)):
        path = output_directory / str(index)
        batch.save(path)
        paths.append(path)
    return paths
