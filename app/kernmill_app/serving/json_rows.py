"""Tables from a large body of JSON rows, decoded in chunks to limit memory and GIL hold time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
from scipy import sparse

from kernmill_app.serving.json_codec import JSON_CHUNK_BYTES, iter_row_chunks
from kernmill_solver.model.model import MAX_WARNINGS
from kernmill_solver.readers import read_json_rows
from kernmill_solver.tables import Schema, Table
from kernmill_solver.tables.matrix import select_storage


def merge_warnings(warnings: Iterable[str]) -> list[str]:
    """Return the first `MAX_WARNINGS` distinct warnings, in order."""
    return list(dict.fromkeys(warnings))[:MAX_WARNINGS]


def iter_tables(
    body: bytes, schema: Schema, chunk_bytes: int = JSON_CHUNK_BYTES, mark_invalid: bool = False
) -> Iterator[Table]:
    """Yield a table for each chunk of rows. Errors count rows from the start of `body`."""
    row_count = 0
    for rows in iter_row_chunks(body, chunk_bytes):
        yield read_json_rows(rows, schema, row_count, mark_invalid)
        row_count += len(rows)


def read_rows(body: bytes, schema: Schema, chunk_bytes: int = JSON_CHUNK_BYTES) -> Table:
    """Return one table, with the values and levels that `read_json_rows` gives for all rows."""
    if schema.absent_is_zero and schema.inputs.column_types:
        # Chunks could differ in storage, and only dense ones have their levels encoded.
        return read_json_rows([*chain.from_iterable(iter_row_chunks(body, chunk_bytes))], schema)
    chunks = iter_tables(body, schema, chunk_bytes)
    if schema.absent_is_zero:  # A short chunk is dense, and the zeros of many would add up.
        tables = [replace(table, matrix=sparse.csr_array(table.matrix)) for table in chunks]
        matrix = sparse.vstack([table.matrix for table in tables], format="csr")
        combined = replace(tables[0], matrix=select_storage(matrix))
    else:
        tables = list(chunks)
        combined = _concatenate_dense(tables) if len(tables) > 1 else tables[0]
    warnings = merge_warnings(chain.from_iterable(table.warnings for table in tables))
    return replace(combined, warnings=warnings)


def _concatenate_dense(tables: list[Table]) -> Table:
    """Stack `tables`, re-encoding in place the categories that each has encoded independently."""
    codes_by_column: dict[str, dict[str, int]] = {name: {} for name in tables[0].levels}
    for table in tables:
        for name, codes in codes_by_column.items():
            new_codes = [codes.setdefault(level, len(codes)) for level in table.levels[name]]
            column = table.matrix[:, table.schema.get_column_index(name)]
            is_present = ~np.isnan(column)
            column[is_present] = np.array(new_codes)[column[is_present].astype(np.intp)]
    matrix = np.concatenate([table.matrix for table in tables])
    levels = {name: list(codes) for name, codes in codes_by_column.items()}
    return replace(tables[0], matrix=matrix, levels=levels)
