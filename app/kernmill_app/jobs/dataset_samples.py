"""Stored datasets that are mapped from disk, and bounded samples of their rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sqlalchemy import Engine

from kernmill_app.store.repositories import datasets
from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.normalization import sample_row_indices
from kernmill_solver.tables import Table
from kernmill_solver.tables.spill import iter_row_slices, stack_chunks

# Importance measures at most 5,000 rows. The others replace rows that have no target.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 400, 20_000
MAX_SAMPLE_CELLS = 1 << 23


def map_table(engine: Engine, dataset_id: str) -> Table:
    return datasets.load_table(engine, dataset_id, memory_mapped=True)


@contextmanager
def open_sample(engine: Engine, dataset_id: str, max_cells: int) -> Iterator[Table]:
    """Yield the dataset, or a sample of its rows. An `InputError` then mentions the sample."""
    table = map_table(engine, dataset_id)
    max_rows = max(MIN_SAMPLE_ROWS, max_cells * table.n_rows // max(1, table.matrix.size))
    if max_rows >= table.n_rows:
        yield table
        return
    row_count = min(MAX_SAMPLE_ROWS, max_rows)
    table = _sample_table(table, row_count)
    try:
        yield table
    except InputError as error:
        note = f"Row numbers and counts refer to a sample of {row_count:,} rows."
        raise InputError(f"{error} {note}", error.code, error.field) from None


def _sample_table(table: Table, row_count: int) -> Table:
    """Read chunk by chunk, because a row of a mapped file also loads the pages around it."""
    rows = sample_row_indices(table.n_rows, row_count)
    chunks = iter_row_slices(table.n_rows, 8 * table.matrix.size)
    samples = (table.matrix[rows[(rows >= chunk.start) & (rows < chunk.stop)]] for chunk in chunks)
    return replace(table, matrix=stack_chunks(samples))
