"""Matches the columns of an input to those of a model, by name, by position or by index."""

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.types import Matrix
from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.tables.matrix import find_nonzero_columns
from kernmill_solver.tables.schema import INDEXED_FORMATS, Schema
from kernmill_solver.tables.spill import iter_chunks


def match_columns(
    raw: RawTable, schema: Schema, first_index: int | None
) -> tuple[dict[str, int], list[str]]:
    """Apply `Schema.match_columns` to the names that the input has or implies."""
    names = raw.names
    is_indexed = raw.format in INDEXED_FORMATS
    if is_indexed and not schema.absent_is_zero:
        first_index = _infer_first_index(names, schema) if first_index is None else first_index
        mapping = {str(index): name for index, name in enumerate(schema.inputs.names, first_index)}
        mapping["label"] = schema.target or "label"
        names = [mapping.get(name, f"index {name}") for name in names]
    elif not is_indexed and not raw.has_header:
        # In a tensor or a list of rows, an extra column is more likely an error than the target.
        is_like_training = raw.format == schema.format != "array" and not schema.has_header
        names = schema.get_names_for_width(len(names), is_like_training or bool(raw.read_text))
    raw_indices, unknown_names = schema.match_columns(names, absent_is_zero=is_indexed)
    if is_indexed and unknown_names:
        nonzero_indices = np.flatnonzero(find_nonzero_columns(raw.matrix))
        unknown_names = [names[index] for index in nonzero_indices if names[index] not in schema]
    return raw_indices, unknown_names


def find_columns_with_zeros(names: list[str], matrix: Matrix) -> frozenset[str]:
    """Return which columns have a zero, of those that can be a model's first or last input."""
    indices = sorted({*range(len(names))[:2], *range(len(names))[-2:]})
    if isinstance(matrix, np.ndarray):
        are_nonzero = np.all([chunk[:, indices].all(axis=0) for chunk in iter_chunks(matrix)], 0)
        indices = np.compress(~are_nonzero, indices).tolist()
    return frozenset(names[index] for index in indices)


def _infer_first_index(names: list[str], schema: Schema) -> int:
    """Return the LIBSVM index of the first input of a model that was trained on another format."""
    inputs = schema.inputs.names
    if "0" in names or str(len(inputs)) in names or names == ["label"]:
        return int("0" not in names)
    # Either the first input or the last one is zero in every row, unless it may be absent.
    is_first_sparse, is_last_sparse = (inputs[i] in schema.columns_with_zeros for i in (0, -1))
    if is_first_sparse != is_last_sparse and schema.optional.isdisjoint((inputs[0], inputs[-1])):
        return int(is_last_sparse)
    raise InputError(
        f"No line has the index 0 or {len(inputs)}, so the model's first input could have the "
        "index 0 or 1. Set `first_index`.",
        field="first_index",
    )
