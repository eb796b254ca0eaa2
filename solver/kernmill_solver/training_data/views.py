"""Joins of additional datasets to the rows of a job's main dataset."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.readers import apply_schema
from kernmill_solver.spec import JobSpec
from kernmill_solver.tables import Schema, Table
from kernmill_solver.targets.labeled_table import read_row_ids
from kernmill_solver.targets.spec_errors import make_spec_error, wrap_input_errors

TableLoader = Callable[[str], Table]
"""Maps a dataset id to its table."""


class AlignedTable(NamedTuple):
    """A held-out table in a model's schema, and the rows that the model's views lack.

    Attributes
    ----------
    table : Table
    missing_view_counts : ndarray of int of shape (n_rows,)
        The number of joined views that have no row for each row's id.
    view_warnings : list of str
        One for each view that lacks an id.
    """

    table: Table
    missing_view_counts: np.ndarray
    view_warnings: list[str]


def require_columns(table: Table, names: list[str], field: str) -> None:
    """Raise an `InputError` for the spec field `field` if `table` lacks any of `names`."""
    missing = [name for name in names if name not in table.schema]
    if missing:
        with wrap_input_errors(field):
            table.schema.get_column_index(missing[0])  # Raises, and suggests a similar name.


def get_gram_prefixes(spec: JobSpec) -> dict[str, str]:
    """Map each Gram matrix dataset, other than the main dataset, to its column name prefix."""
    datasets = dict.fromkeys(kernel.dataset for kernel in spec.kernels or [])
    additional = [dataset for dataset in datasets if dataset and dataset != spec.dataset]
    return {dataset: f"gram{number}" for number, dataset in enumerate(additional, 1)}


def find_rows_by_id(
    ids: list[str | None], table: Table, id_column: str, field: str, allow_missing: bool = False
) -> np.ndarray:
    """Return the index of the row of `table` that has each of `ids` in `id_column`.

    With `allow_missing`, an id that `table` lacks gets -1, unless it lacks all of them.
    """
    require_columns(table, [id_column], field)
    if not ids or None in ids:
        raise make_spec_error("id", "a row has no id, so it cannot be joined. Give each row an id.")
    row_by_id: dict[str | None, int] = {}
    for row, row_id in enumerate(table.get_strings(id_column)):
        if row_by_id.setdefault(row_id, row) != row and row_id is not None:
            message = (
                f"the id {quote_value(row_id)} appears more than once. Remove the duplicate rows."
            )
            raise make_spec_error(field, message)
    missing = [str(row_id) for row_id in ids if row_id not in row_by_id]
    if missing and not (allow_missing and len(missing) < len(ids)):
        message = f"it has no row for {len(missing):,} of the ids: {quote_values(missing)}."
        raise make_spec_error(field, message)
    return np.fromiter((row_by_id.get(row_id, -1) for row_id in ids), np.intp, len(ids))


def _take_view_rows(view: Table, rows: np.ndarray, name: str, warnings: list[str]) -> Table:
    """Return the `rows` of `view`. The index -1 gives missing values, or zeros if it is sparse."""
    table, is_missing = view.take(rows), rows < 0
    if not is_missing.any():
        return table
    if table.is_sparse:
        matrix = sparse.csr_array(table.matrix * ~is_missing[:, None])
        matrix.eliminate_zeros()
    else:
        matrix = np.where(is_missing[:, None], np.nan, table.matrix)
    warnings.append(
        f"The view {quote_value(name)} has no row for {is_missing.sum():,} of the {len(rows):,} "
        f"ids, so its columns are {'zero' if table.is_sparse else 'missing'} for them."
    )
    return replace(table, matrix=matrix)


def append_columns(table: Table, columns: Table, prefix: str) -> tuple[Table, dict[str, str]]:
    """Append `columns` to `table`, and also return a map from their old names to their new ones.

    If any name is already in `table`, all of them get `prefix`.
    """
    has_conflict = any(name in table.schema for name in columns.names)
    new_names = {name: f"{prefix}.{name}" if has_conflict else name for name in columns.names}
    return Table.concatenate_columns([table, columns.rename(new_names)]), new_names


def join_views(
    table: Table, spec: JobSpec, load_table: TableLoader
) -> tuple[Table, dict[str, list[str]], list[str]]:
    """Join the views' datasets to `table` by id. Also return each one's columns, and warnings."""
    warnings: list[str] = []
    view_columns: dict[str, list[str]] = {}
    has_joins = any(view.dataset for view in spec.views.values())
    ids = read_row_ids(table, spec.id) if has_joins else []
    for view_name, view in spec.views.items():
        if view.dataset is None or spec.id is None:
            continue
        source, field = load_table(view.dataset), f"views.{view_name}"
        rows = find_rows_by_id(ids, source, spec.id, field, allow_missing=True)
        require_columns(source, view.columns or [], field)
        excluded: set[str | None] = {spec.id}
        # In a file with no header, generated names match those of the main dataset by coincidence.
        if source.schema.has_header or source.schema.absent_is_zero:
            excluded |= {spec.target, spec.weight, spec.group}
        requested = dict.fromkeys(view.columns or source.names)
        names = [name for name in requested if name not in excluded]
        columns = _take_view_rows(source.select(names), rows, view_name, warnings)
        with wrap_input_errors(field):
            table, new_names = append_columns(table, columns, view_name)
        view_columns[view_name] = list(new_names.values())
    return table, view_columns, warnings


def align_to_training_schema(
    table: Table, spec: JobSpec, schema: Schema, load_table: TableLoader | None, field: str
) -> Table:
    """Return the table of `align_holdout`, with the views' warnings added to its `warnings`."""
    table, _, warnings = align_holdout(table, spec, schema, load_table, field)
    return replace(table, warnings=table.warnings + warnings) if warnings else table


def align_holdout(
    table: Table, spec: JobSpec, schema: Schema, load_table: TableLoader | None, field: str
) -> AlignedTable:
    """Convert a held-out table to a model's columns and types.

    Parameters
    ----------
    table : Table
    spec : JobSpec
    schema : Schema
        The model's schema.
    load_table : callable or None
        Loads the views and Gram matrices, from which missing columns are joined by id.
    field : str
        The spec field that errors name.

    Returns
    -------
    AlignedTable
    """
    datasets = {name: view.dataset for name, view in spec.views.items() if view.dataset}
    datasets |= {prefix: dataset for dataset, prefix in get_gram_prefixes(spec).items()}
    ids = read_row_ids(table, spec.id) if datasets else []
    warnings: list[str] = []
    missing_view_counts = np.zeros(table.n_rows, np.intp)
    for prefix, dataset in datasets.items():
        missing = {name for name in schema.names if name not in table.schema} - schema.optional
        if not (missing and ids and load_table and spec.id):
            break
        source = load_table(dataset)
        prefixed = {name: f"{prefix}.{name}" for name in source.names}
        new_names = {name: new_name for name, new_name in prefixed.items() if new_name in missing}
        new_names = new_names or {name: name for name in source.names if name in missing}
        if new_names:
            is_view = prefix in spec.views
            source_field = f"views.{prefix}" if is_view else field
            rows = find_rows_by_id(ids, source, spec.id, source_field, allow_missing=is_view)
            missing_view_counts += rows < 0
            columns = _take_view_rows(source.select(list(new_names)), rows, prefix, warnings)
            table = Table.concatenate_columns([table, columns.rename(new_names)])
    with wrap_input_errors(field):
        return AlignedTable(apply_schema(table, schema), missing_view_counts, warnings)
