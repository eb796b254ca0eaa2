"""A job spec resolved against its data: the task, the metric, the rows and the column roles."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kernmill_solver.common.limits import MAX_JOB_LIMITS, JobLimits
from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.metrics.registry import select_default_metric
from kernmill_solver.spec import JobSpec, KernelSpec, check_size
from kernmill_solver.tables import Schema, Table
from kernmill_solver.tables.names import filter_names
from kernmill_solver.targets.labeled_table import LabeledTable, infer_task, read_training_targets
from kernmill_solver.targets.labels import find_label_indices
from kernmill_solver.targets.regression import resolve_target_transform
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.targets.time_order import resolve_time
from kernmill_solver.training_data.column_ranges import expand_column_ranges
from kernmill_solver.training_data.config import DEFAULT_TRAINING_CONFIG, TrainingConfig
from kernmill_solver.training_data.decision_settings import resolve_decision_settings
from kernmill_solver.training_data.feature_columns import select_feature_columns
from kernmill_solver.training_data.loss_selection import resolve_loss
from kernmill_solver.training_data.precomputed import join_gram_matrices
from kernmill_solver.training_data.unparsed_cells import (
    check_target_is_not_numeric,
    describe_unparsed_cells,
)
from kernmill_solver.training_data.views import TableLoader, join_views, require_columns

_REMAINING_VIEW = "(other columns)"
_COLUMN_ROLES = ("target", "id", "weight", "group")
_UNSCALED_SEARCH_FIELDS = ("kernels", "views", "C", "p", "rho", "normalize", "solver")
_TASKS_BY_PARAMETER = {
    "C": ("classification", "regression"),
    "epsilon": ("regression",),
    "nu": ("one_class",),
    "target_transform": ("regression",),
    "target_offset": ("regression",),
    "intervals": ("regression",),
}


@dataclass(frozen=True)
class ResolvedJob:
    """The result of `resolve_job`. Nothing in it is fitted to the feature values.

    Parameters
    ----------
    spec : JobSpec
        With the defaults that depend on the data set, and column ranges expanded.
    data : LabeledTable
        The training rows, with the joined views and Gram matrices.
    feature_names : list of str
        The columns to encode.
    views : dict
        The columns of each view.
    gram_columns : dict
        For each precomputed dataset, the name of the column that corresponds to each row.
    class_weights : ndarray of shape (n_classes,) or None
        Set if `spec.class_weight` is a map.
    warnings : list of str
    config : TrainingConfig
    has_default_metric : bool
        Whether the job as submitted had no `search.metric`.
    """

    spec: JobSpec
    data: LabeledTable
    feature_names: list[str]
    views: dict[str, list[str]]
    gram_columns: dict[str, list[str]]
    class_weights: np.ndarray | None
    warnings: list[str]
    config: TrainingConfig
    has_default_metric: bool

    def learns_kernels(self, spec: JobSpec) -> bool:
        """Return whether the search for `spec`, which is this job's or a variant, learns kernels.

        It does not if `spec` sets a field that has a meaning only for kernels without scales.
        """
        is_wide_sparse = (
            self.data.table.is_sparse
            and len(self.feature_names) > self.config.max_learned_sparse_columns
        )
        has_defaults = all(
            getattr(spec, name) == JobSpec.model_fields[name].default
            for name in _UNSCALED_SEARCH_FIELDS
        )
        has_grid = spec.search.has_grid or spec.search.p
        return has_defaults and not (has_grid or is_wide_sparse or spec.task == "one_class")

    @property
    def screening_rows(self) -> int:
        """The sample size of the screening stage."""
        config = self.config
        return (
            config.default_screening_rows
            if self.learns_kernels(self.spec)
            else config.screening_rows
        )

    @cached_property
    def view_groups(self) -> dict[str, list[str]]:
        """The features of each view and those in no view, if that makes two groups or more."""
        if not self.views:
            return {}
        features = set(self.feature_names)  # A view that no kernel reads has none.
        groups = self.views | {_REMAINING_VIEW: self._list_columns_in_no_view()}
        groups = {view: filter_names(names, features) for view, names in groups.items()}
        groups = {view: names for view, names in groups.items() if names}
        return groups if len(groups) > 1 else {}

    def _list_columns_in_no_view(self) -> list[str]:
        in_views = {name for names in self.views.values() for name in names}
        return [name for name in self.feature_names if name not in in_views]

    def count_kernels(self, kernels: list[KernelSpec]) -> int:
        """Return the number of kernels after parameter lists and "each" are expanded."""
        n_features = len(self.feature_names)
        return sum(
            kernel.variant_count * (n_features if kernel.columns == "each" else 1)
            for kernel in kernels
        )

    def build_prediction_schema(self) -> Schema:
        """Return the schema with which the model reads rows to predict."""
        gram_names = [name for names in self.gram_columns.values() for name in names]
        schema = self.data.table.schema
        target = self.spec.target if self.spec.target in schema else None
        return schema.to_prediction_schema(target, self.feature_names + gram_names)

    def list_kernel_options(self) -> list[list[KernelSpec]]:
        """Return the kernel lists that the search chooses among, fastest first."""
        if self.spec.kernels:
            return [self.spec.kernels]
        selectors: list[Any] = ["all"]
        if self.views:
            remaining = self._list_columns_in_no_view()
            selectors = [*self.views, remaining] if remaining else [*self.views]

        def make_kernels(*families: Any) -> list[KernelSpec]:
            return [
                KernelSpec.model_construct(type=family, columns=selector)
                for selector in selectors
                for family in families
            ]

        if self.spec.task == "one_class":
            return [make_kernels("gaussian")]
        families = self.config.kernel_families
        return [*map(make_kernels, families), make_kernels(*families, "linear")]


def resolve_job(
    spec: JobSpec,
    load_table: TableLoader,
    role_table: Table | None = None,
    limits: JobLimits = MAX_JOB_LIMITS,
    config: TrainingConfig = DEFAULT_TRAINING_CONFIG,
) -> ResolvedJob:
    """Load and join a job's datasets, and fill in the defaults that depend on them.

    Parameters
    ----------
    spec : JobSpec
    load_table : callable
        Maps a dataset id to its table.
    role_table : Table, optional
        Holds the target, weight and group columns, if the main dataset does not.
    limits : JobLimits
    config : TrainingConfig

    Returns
    -------
    ResolvedJob

    Raises
    ------
    InputError
        If `spec` does not match the data. The error names the spec field.
    """
    main_table = load_table(spec.dataset)
    spec, warnings = _resolve_task(spec, role_table or main_table)
    spec = expand_column_ranges(spec, load_table)
    data = read_training_targets(main_table, spec, role_table or main_table, limits.max_classes)
    spec = resolve_target_transform(data.targets, spec)
    table, joined_views, join_warnings = join_views(data.table, spec, load_table)
    warnings += join_warnings
    table, gram_columns, reserved_columns = join_gram_matrices(
        table, main_table, data.row_numbers - 1, spec, load_table
    )
    spec, targets = resolve_decision_settings(data, spec)
    data = replace(data, table=table, targets=targets)
    spec, targets = resolve_time(data, spec)
    data = replace(data, targets=targets)

    require_columns(table, spec.ignore, "ignore")
    excluded = reserved_columns | set(spec.ignore)
    if role_table is None:
        excluded |= {getattr(spec, role) for role in _COLUMN_ROLES}
    feature_names, views, column_warnings = select_feature_columns(
        table, spec, joined_views, excluded
    )
    if not feature_names and {kernel.type for kernel in spec.kernels or []} != {"precomputed"}:
        message = " ".join(["no column is left to learn from.", *column_warnings])
        raise make_spec_error("dataset", message)
    if main_table.format == "precomputed" and spec.dataset not in gram_columns:
        warnings.append(
            'The file holds kernel values. To use them as a kernel, set `kernels` to "precomputed".'
        )

    metric = spec.search.metric
    has_default_metric = metric is None
    if has_default_metric:
        metric = select_default_metric(data.targets, spec.class_weight == "balanced")
        if metric == "balanced_accuracy" and not (spec.class_weight or spec.decision_threshold):
            warnings.append(
                'A class is rare. To raise its recall, set `class_weight` to "balanced".'
            )
    spec = spec.model_copy(update={"search": spec.search.model_copy(update={"metric": metric})})
    class_weights = _resolve_class_weights(spec, data.labels)
    warnings += describe_unparsed_cells(table.schema, [*feature_names, spec.target or ""])
    warnings = data.warnings + column_warnings + warnings
    job = ResolvedJob(
        spec,
        data,
        feature_names,
        views,
        gram_columns,
        class_weights,
        warnings,
        config,
        has_default_metric,
    )
    check_size(spec, limits, job.count_kernels(spec.kernels or []))
    return job


def _resolve_task(spec: JobSpec, table: Table) -> tuple[JobSpec, list[str]]:
    """Set the target, the task and the scale, and clear parameters that the task does not use."""
    if spec.target is None and table.schema.absent_is_zero and "label" in table.schema:
        spec = spec.model_copy(update={"target": "label"})
    _check_column_roles(spec, table)
    if spec.target is None and spec.task != "one_class":
        message = f"name the column to predict, among {quote_values(table.names)}."
        raise make_spec_error("target", message)
    if spec.task is None:
        check_target_is_not_numeric(table, str(spec.target))
    task = spec.task or infer_task(table, str(spec.target))
    _check_task_parameters(spec, task)
    unused = [
        name
        for name, tasks in _TASKS_BY_PARAMETER.items()
        if task not in tasks and getattr(spec, name) is not None
    ]
    warnings = [f"`{name}` does not apply to {task}, and was ignored." for name in unused]
    updates: dict[str, Any] = dict.fromkeys(unused)
    updates |= {"task": task, "probability": spec.probability and task == "classification"}
    if spec.scale == "auto" and not spec.kernels and task != "one_class":
        updates["scale"] = "robust"
    if task == "one_class":
        updates["nu"] = spec.nu or 0.1
        if spec.scale != "none" and any(kernel.type == "linear" for kernel in spec.kernels or []):
            warnings.append(
                "A linear one-class model separates the rows from the origin, and scaling may put "
                'the origin among them. Set `scale` to "none", or use the Gaussian kernel.'
            )
    return resolve_loss(spec.model_copy(update=updates)), warnings


def _check_column_roles(spec: JobSpec, table: Table) -> None:
    if spec.time and spec.time == spec.target:
        raise make_spec_error("time", f"{quote_value(spec.time)} is already the target.")
    role_by_column: dict[str, str] = {}
    for role in _COLUMN_ROLES:
        column = getattr(spec, role)
        if column is None:
            continue
        require_columns(table, [column], role)
        first_role = role_by_column.setdefault(column, role)
        if first_role != role and (first_role, role) != ("id", "group"):
            raise make_spec_error(role, f"{quote_value(column)} is already the {first_role}.")


def _check_task_parameters(spec: JobSpec, task: str) -> None:
    for field in ("class_weight", "compare"):
        if getattr(spec, field) and task != "classification":
            raise make_spec_error(field, f"it is for classification, and the task is {task}.")
    search = spec.search
    if task == "one_class":
        if search.C or search.gamma or search.p or search.metric:
            message = "one_class has no labels to select hyperparameters by. Set them in the spec."
            raise make_spec_error("search", message)
        if spec.promote:
            message = "one_class has no labels to gate on. Move the alias yourself."
            raise make_spec_error("promote", message)
    elif spec.normalize == "trace" and not spec.kernels:
        message = 'the search tries the stump kernel, which has zero trace. Use "variance".'
        raise make_spec_error("normalize", message)


def _resolve_class_weights(spec: JobSpec, labels: list[Any]) -> np.ndarray | None:
    if not isinstance(spec.class_weight, dict):
        return None
    weights = np.ones(len(labels))
    indices = find_label_indices(list(spec.class_weight), labels)
    for (label, weight), index in zip(spec.class_weight.items(), indices, strict=True):
        if index == len(labels):
            message = f"{quote_value(label)} is not among {quote_values(labels)}."
            raise make_spec_error("class_weight", message)
        weights[index] = weight
    return weights
