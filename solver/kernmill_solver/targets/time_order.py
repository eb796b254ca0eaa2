"""The time of each row, and splits that train on earlier rows and validate on later ones."""

from dataclasses import replace
from itertools import pairwise
from typing import Literal

import numpy as np

from kernmill_solver.common.messages import quote_value
from kernmill_solver.spec import JobSpec
from kernmill_solver.tables import Table
from kernmill_solver.targets.labeled_table import LabeledTable
from kernmill_solver.targets.spec_errors import make_spec_error, wrap_input_errors
from kernmill_solver.targets.targets import Targets

_TIME_TYPES = ("date", "number")
# A date column is the default `time` only if its splits hold out this many rows, and this fraction.
_MIN_DETECTED_HELD_OUT_ROWS = 50
_MIN_DETECTED_HELD_OUT_FRACTION = 0.3


def make_forward_splits(targets: Targets, n_folds: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Divide the rows into `n_folds` + 1 periods, and validate each but the first on those before.

    Unlike in scikit-learn's `TimeSeriesSplit`, rows may be in any order, and equal times are never
    separated. A row is not held out if its group is among the training rows.

    Parameters
    ----------
    targets : Targets
        With `times`.
    n_folds : int

    Returns
    -------
    list of (training rows, held-out rows)
        The latest first. A split is omitted if its training rows lack a class.
    """
    times, groups = targets.times, targets.groups
    assert times is not None
    starts = np.sort(times)[np.arange(1, n_folds + 1) * len(times) // (n_folds + 1)]
    splits = []
    for start, stop in pairwise([*np.unique(starts), np.inf]):
        training_rows = np.flatnonzero(times < start)
        is_held_out = (start <= times) & (times < stop)
        if groups is not None:
            is_held_out &= ~np.isin(groups, groups[training_rows])
        n_distinct = len(np.unique(targets.values[training_rows]))
        if is_held_out.any() and n_distinct >= max(1, targets.n_classes):
            splits.append((training_rows, np.flatnonzero(is_held_out)))
    return splits[::-1]


def resolve_time(data: LabeledTable, spec: JobSpec) -> tuple[JobSpec, Targets]:
    """Return `spec` with `time` set to a column or to False, and the targets with their times."""
    column = spec.time
    if column is None:
        column = False if spec.has_explicit_model else _detect_time_column(data, spec.search.folds)
    spec = spec.model_copy(update={"time": column})
    if not isinstance(column, str):
        return spec, data.targets
    times = _read_times(data, column)
    if np.ptp(times) == 0:  # One snapshot has no order, but later ones can be held out.
        return spec, data.targets
    targets = replace(data.targets, times=times)
    if not make_forward_splits(targets, spec.search.folds):
        raise make_spec_error(
            "time",
            f"the rows cannot be split by {quote_value(column)}. The earlier rows must have every "
            "class, and with `group`, the later rows must have new groups. To shuffle the rows, "
            "set `time` to false.",
        )
    return spec, targets


def find_last_time(table: Table, spec: JobSpec) -> float | None:
    """Return the latest time of the training rows `table`, or None if `spec` has no time."""
    return float(table.get_column(spec.time).max()) if isinstance(spec.time, str) else None


def find_later_rows(table: Table, spec: JobSpec, last_time: float | None) -> np.ndarray:
    """Return a mask of the rows after `last_time`, which a model of `spec` cannot have seen."""
    column, schema = spec.time, table.schema
    has_times = column in schema and schema.get_column_type(str(column)).type in _TIME_TYPES
    if last_time is None or not has_times:
        return np.zeros(table.n_rows, bool)
    return table.get_column(str(column)) > last_time


def _read_times(data: LabeledTable, column: str) -> np.ndarray:
    with wrap_input_errors("time"):
        times = data.table.get_column(column)
    column_type = data.table.schema.get_column_type(column).type
    if column_type not in _TIME_TYPES:
        message = (
            f"{quote_value(column)} is a {column_type} column, and must hold dates or numbers."
        )
        raise make_spec_error("time", message)
    if np.isnan(times).any():
        row_number = data.row_numbers[np.isnan(times).argmax()]
        raise make_spec_error("time", f"{quote_value(column)} is empty in row {row_number:,}.")
    return times


def _detect_time_column(data: LabeledTable, n_folds: int) -> str | Literal[False]:
    """Return the first date column that sorts the rows and gives useful splits, or else False."""
    n_rows = len(data.targets)
    min_held_out_rows = max(_MIN_DETECTED_HELD_OUT_ROWS, _MIN_DETECTED_HELD_OUT_FRACTION * n_rows)
    for name, column_type in data.table.schema.column_types.items():
        if column_type.type != "date":
            continue
        times = data.table.get_column(name)
        steps = np.diff(times)
        if not ((steps >= 0).all() or (steps <= 0).all()):
            continue
        splits = make_forward_splits(replace(data.targets, times=times), n_folds)
        if sum(len(held_out) for _, held_out in splits) < min_held_out_rows:
            continue
        rows = np.concatenate([held_out for _, held_out in splits])
        if data.targets.task == "one_class" or np.ptp(data.targets.values[rows]) > 0:
            return name
    return False
