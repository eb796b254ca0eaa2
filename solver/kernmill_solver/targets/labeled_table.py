"""Extraction of targets, weights and groups from a table."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.spec import JobSpec, Task
from kernmill_solver.tables import Table
from kernmill_solver.tables.formatting import format_number
from kernmill_solver.targets.labels import find_label_indices
from kernmill_solver.targets.positive_class import find_positive_index
from kernmill_solver.targets.regression import clip_target_outliers
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.targets.targets import Targets

# An integer target whose number of distinct values lies between these has an ambiguous task.
_MAX_DISTINCT_FOR_CLASSIFICATION = 10
_MIN_DISTINCT_FOR_REGRESSION = 101
_MAX_LISTED_ROWS = 10
_INTEGER = re.compile("-?[0-9]{1,18}")


@dataclass(frozen=True)
class LabeledTable:
    """The rows of a table that have a target and a positive weight.

    Parameters
    ----------
    table : Table
    targets : Targets
    labels : list
        The class labels that `targets.values` index: [-1, 1] for one-class, empty for regression.
    row_numbers : ndarray of shape (n_rows,)
        One-based row numbers in the uploaded table.
    warnings : list of str
    """

    table: Table
    targets: Targets
    labels: list[Any]
    row_numbers: np.ndarray
    warnings: list[str]


def infer_task(table: Table, target: str) -> Task:
    """Infer the task from the column `target`. Raise `InputError` if it is ambiguous."""
    column_type = table.schema.get_column_type(target)
    if column_type.type != "number" or column_type.label_type == "string":
        return "classification"
    distinct = np.unique(table.decode_column(target))
    distinct = distinct[~np.isnan(distinct)]
    if len(distinct) >= _MIN_DISTINCT_FOR_REGRESSION or (distinct != np.rint(distinct)).any():
        return "regression"
    if len(distinct) <= _MAX_DISTINCT_FOR_CLASSIFICATION:
        return "classification"
    raise make_spec_error(
        "task",
        f"{quote_value(target)} has {len(distinct)} distinct integer values, which could be "
        'classes or amounts. Set `task` to "classification" or "regression".',
    )


def read_training_targets(
    table: Table, spec: JobSpec, role_table: Table, max_classes: int
) -> LabeledTable:
    """Encode the targets of training data, and drop the rows with no target or with weight 0.

    Parameters
    ----------
    table : Table
    spec : JobSpec
        Its `task` must be resolved.
    role_table : Table
        Holds the target, weight and group columns. It is usually `table` itself.
    max_classes : int

    Returns
    -------
    LabeledTable
    """
    weights = _read_weights(role_table, spec.weight, "weight")
    rows, raw_values, warnings = _find_rows_with_target(role_table, spec, "target")
    if spec.weight is not None:
        n_zero_weights = np.count_nonzero(weights[rows] == 0)
        if n_zero_weights:
            warnings.append(f"{n_zero_weights:,} rows have weight 0, and were left out.")
            rows = rows[weights[rows] > 0]
    if not len(rows):
        raise make_spec_error("weight", "every row has weight 0.")
    values, labels = _encode_targets(role_table, spec, raw_values[rows], "target")
    if spec.task == "classification" and len(labels) < 2:
        message = f"{quote_value(spec.target)} has only one class, {quote_values(labels)}."
        raise make_spec_error("target", message)
    if spec.task == "classification" and len(labels) > max_classes:
        raise make_spec_error(
            "target",
            f"{quote_value(spec.target)} has {len(labels):,} classes, and the limit is "
            f"{max_classes:,}. Check that it is not an id column, or a numeric column that was "
            "parsed as text.",
        )
    if spec.task == "regression" and spec.target_transform == "log":
        _check_log_domain(values, rows, spec)
    data = _build_labeled_table(table, role_table, spec, rows, values, labels, weights, warnings)
    data.warnings.extend(_describe_clipped_targets(data, spec))
    return data


def _check_log_domain(values: np.ndarray, rows: np.ndarray, spec: JobSpec) -> None:
    is_invalid = values + (spec.target_offset or 0) <= 0
    if is_invalid.any():
        index = is_invalid.argmax()
        raise make_spec_error(
            "target_transform",
            f'"log" needs target + `target_offset` to be positive, and {quote_value(spec.target)} '
            f'is {values[index]:g} in row {rows[index] + 1}. Raise `target_offset`, or use "none".',
        )


def _describe_clipped_targets(data: LabeledTable, spec: JobSpec) -> list[str]:
    values = data.targets.values
    (indices,) = (clip_target_outliers(data.targets, spec).values != values).nonzero()
    if not len(indices):
        return []
    # The values are not quoted, because the model stores and shows its warnings.
    listed = indices[:_MAX_LISTED_ROWS]
    cells = ", ".join(f"row {data.row_numbers[index]}" for index in listed)
    others = f" and {len(indices) - len(listed):,} more" if len(indices) > len(listed) else ""
    return [
        f"The target {quote_value(spec.target)} is far outside the range of all other rows in "
        f"{cells}{others}. Fitting clips it to that range, and the metrics use it as it is."
    ]


def read_holdout_targets(
    table: Table, spec: JobSpec, labels: list[Any], field: str
) -> LabeledTable:
    """Encode the targets of held-out data as indices into a model's class labels.

    Parameters
    ----------
    table : Table
        Its weight and group columns are optional.
    spec : JobSpec
    labels : list
        The model's class labels.
    field : str
        The spec field that errors name.

    Returns
    -------
    LabeledTable
    """
    if spec.task != "one_class" and spec.target not in table.schema:
        raise make_spec_error(
            field, f"it has no column {quote_value(spec.target)} to score against."
        )
    absent_roles = [
        role for role in ("weight", "group") if not _has_values(table, getattr(spec, role))
    ]
    spec = spec.model_copy(update=dict.fromkeys(absent_roles))
    weights = _read_weights(table, spec.weight, field)
    rows, raw_values, warnings = _find_rows_with_target(table, spec, field)
    rows = rows[weights[rows] > 0]
    if not len(rows):
        raise make_spec_error(field, "every row has weight 0.")
    values, table_labels = _encode_targets(table, spec, raw_values[rows], field)
    if spec.task == "classification":
        indices = find_label_indices(table_labels, labels)
        unseen = [table_labels[index] for index in np.flatnonzero(indices == len(labels))]
        if len(unseen) == len(table_labels):
            message = (
                f"its labels, {quote_values(table_labels)}, are not among {quote_values(labels)}."
            )
            raise make_spec_error(field, message)
        if unseen:
            warnings.append(
                f"Held-out labels that are not in the training data count as errors: "
                f"{quote_values(unseen)}."
            )
        values, table_labels = indices[values], labels
    data = _build_labeled_table(table, table, spec, rows, values, table_labels, weights, warnings)
    positive_index = find_positive_index(spec, labels)
    return replace(data, targets=replace(data.targets, positive_index=positive_index))


def read_row_ids(table: Table, id_column: str | None) -> list[str | None]:
    """Return each row's id as a string, or an empty list if `id_column` is absent or empty."""
    if id_column is None or not _has_values(table, id_column):
        return []
    return table.get_strings(id_column)


def _build_labeled_table(
    table: Table,
    role_table: Table,
    spec: JobSpec,
    rows: np.ndarray,
    values: np.ndarray,
    labels: list[Any],
    weights: np.ndarray,
    warnings: list[str],
) -> LabeledTable:
    assert spec.task is not None
    groups = None
    if spec.group is not None:
        # With `equal_nan=False`, each row with a missing group forms a separate group.
        raw_groups = role_table.get_column(spec.group)[rows]
        _, groups = np.unique(raw_groups, return_inverse=True, equal_nan=False)
    n_classes = len(labels) if spec.task == "classification" else 0
    targets = Targets(spec.task, values, n_classes, weights[rows], groups)
    selected = table if len(rows) == table.n_rows else table.take(rows)
    return LabeledTable(selected, targets, labels, rows + 1, warnings)


def _has_values(table: Table, column: str | None) -> bool:
    return (
        column is not None
        and column in table.schema
        and not np.isnan(table.get_column(column)).all()
    )


def _find_rows_with_target(
    table: Table, spec: JobSpec, field: str
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the indices of the rows with a target, the whole target column, and warnings."""
    if spec.task == "one_class" or spec.target is None:
        return np.arange(table.n_rows), np.ones(table.n_rows, np.intp), []
    raw_values = table.get_column(spec.target)
    (rows,) = (~np.isnan(raw_values)).nonzero()
    if not len(rows):
        raise make_spec_error(field, f"{quote_value(spec.target)} is empty in every row.")
    n_missing = table.n_rows - len(rows)
    if not n_missing:
        return rows, raw_values, []
    noun = "rows" if field == "target" else "held-out rows"
    return rows, raw_values, [f"{n_missing:,} {noun} have no target, and were left out."]


def _encode_targets(
    table: Table, spec: JobSpec, raw_values: np.ndarray, field: str
) -> tuple[np.ndarray, list[Any]]:
    """Return the values for `Targets`, and the sorted class labels that they index."""
    if spec.task == "one_class" or spec.target is None:
        return raw_values, [-1, 1]
    column_type = table.schema.get_column_type(spec.target).type
    is_numeric = column_type in ("number", "boolean")
    if column_type == "date" or (spec.task == "regression" and not is_numeric):
        expected = "numbers" if spec.task == "regression" else "numbers or labels"
        message = f"{quote_value(spec.target)} is a {column_type} column, and must hold {expected}."
        raise make_spec_error(field, message)
    if spec.task == "regression":
        return raw_values, []
    distinct = np.unique(raw_values)
    codes, classes = distinct.searchsorted(raw_values), distinct.tolist()
    label_type = table.schema.get_column_type(spec.target).label_type
    if spec.target in table.levels or label_type == "string":
        levels = table.levels.get(spec.target)
        names: list[Any] = [
            levels[int(code)] if levels else format_number(code) for code in classes
        ]
        if label_type == "integer" and all(map(_INTEGER.fullmatch, names)):
            names = list(map(int, names))
        ranks = np.argsort(sorted(range(len(names)), key=names.__getitem__))
        return ranks[codes], sorted(names)
    if column_type == "boolean":
        return codes, list(map(bool, classes))
    are_integers = all(map(float.is_integer, classes)) and max(-classes[0], classes[-1]) < 2**53
    return codes, list(map(int, classes)) if are_integers else classes


def _read_weights(table: Table, column: str | None, field: str) -> np.ndarray:
    if column is None:
        return np.ones(table.n_rows)
    if table.schema.get_column_type(column).type not in ("number", "boolean"):
        raise make_spec_error(field, f"the weights in {quote_value(column)} must be numbers.")
    weights = table.get_column(column)
    invalid_rows = np.flatnonzero(~(weights >= 0))
    if len(invalid_rows):
        location = f"row {invalid_rows[0] + 1:,} of {quote_value(column)}"
        raise make_spec_error(field, f"the weight in {location} is negative or missing.")
    return weights
