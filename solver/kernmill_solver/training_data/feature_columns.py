"""Selection of the table columns that a job uses as features."""

import numpy as np

from kernmill_solver.common.messages import quote_values
from kernmill_solver.preprocessing.documents import list_document_features
from kernmill_solver.preprocessing.one_hot import MAX_LEVELS
from kernmill_solver.spec import JobSpec
from kernmill_solver.tables import Table
from kernmill_solver.tables.names import exclude_names, filter_names
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.training_data.views import require_columns

# Columns of these types are features only if the spec lists them by name, or `scale` encodes them.
_SKIPPED_TYPES = {"id": "ids or row numbers", "text": "free text"}
_MAX_DISTINCT_LEVEL_FRACTION = 0.9


def select_feature_columns(
    table: Table, spec: JobSpec, joined_views: dict[str, list[str]], excluded: set[str]
) -> tuple[list[str], dict[str, list[str]], list[str]]:
    """Select the columns to encode.

    Parameters
    ----------
    table : Table
        The main dataset with all joined columns.
    spec : JobSpec
    joined_views : dict
        The columns of each view that has its own dataset.
    excluded : set of str
        Columns that are ignored or have another role.

    Returns
    -------
    feature_names : list of str
    views : dict
        The feature columns of each view.
    warnings : list of str
        One for each type of column that was skipped, and one for levels that are dropped.
    """
    explicit = _collect_explicit_columns(table, spec, joined_views, excluded)
    skipped = {
        name: style.display_type
        for name, style in table.schema.column_types.items()
        if style.display_type in _SKIPPED_TYPES and name not in explicit and name not in excluded
    }
    if skipped:
        has_other_features = bool(exclude_names(table.names, excluded | set(skipped)))
        for name in _find_usable_text_columns(table, spec, list(skipped), has_other_features):
            del skipped[name]
    excluded = excluded | set(skipped)
    views = {}
    for view_name, view in spec.views.items():
        columns = joined_views.get(view_name, view.columns or [])
        views[view_name] = [name for name in dict.fromkeys(columns) if name not in excluded]
        if not views[view_name]:
            raise make_spec_error(f"views.{view_name}", "it has no column to learn from.")
    feature_names = exclude_names(table.names, excluded)
    selectors = [kernel.columns for kernel in spec.kernels or [] if kernel.type != "precomputed"]
    if spec.kernels and not any(selector in ("all", "each") for selector in selectors):
        used: set[str] = set()
        for selector in selectors:
            used.update(views[selector] if isinstance(selector, str) else selector)
        feature_names = filter_names(feature_names, used)
        skipped = {}
    warnings = _describe_dropped_levels(table, spec, feature_names)
    for column_type, description in _SKIPPED_TYPES.items():
        names = [name for name in skipped if skipped[name] == column_type]
        if names:
            verb = "is" if len(names) == 1 else "are"
            warnings.append(f"{quote_values(names)} {verb} left out, as {description}.")
    return feature_names, views, warnings


def _find_usable_text_columns(
    table: Table, spec: JobSpec, names: list[str], has_other_features: bool
) -> list[str]:
    """Return the free text among `names`, and under `robust` the labels that several rows share."""
    if spec.scale != "robust" and has_other_features:
        return []
    documents = list_document_features(table, names, spec.scale)
    if not spec.uses_target_encoding:
        return documents
    return documents + [
        name
        for name in exclude_names(names, set(documents))
        if table.schema.get_type_name(name) == "text" and _has_repeated_levels(table, name)
    ]


def _has_repeated_levels(table: Table, name: str) -> bool:
    codes = table.get_column(name)
    codes = codes[~np.isnan(codes)]
    return len(np.unique(codes)) < _MAX_DISTINCT_LEVEL_FRACTION * len(codes)


def _describe_dropped_levels(table: Table, spec: JobSpec, feature_names: list[str]) -> list[str]:
    large = {name for name, levels in table.levels.items() if len(levels) > MAX_LEVELS}
    names = filter_names(feature_names, large)
    names = exclude_names(names, set(list_document_features(table, names, spec.scale)))
    if not names or spec.uses_target_encoding:
        return []
    is_fixable = spec.scale != "robust" and spec.task != "one_class"
    hint = ' To use every level, set `scale` to "robust".' if is_fixable else ""
    return [f"Only the {MAX_LEVELS} most frequent levels of {quote_values(names)} are used.{hint}"]


def _collect_explicit_columns(
    table: Table, spec: JobSpec, joined_views: dict[str, list[str]], excluded: set[str]
) -> set[str]:
    """Validate and return the columns that kernels and views list by name."""
    names_by_field = {
        f"kernels[{index}].columns": kernel.columns
        for index, kernel in enumerate(spec.kernels or [])
        if isinstance(kernel.columns, list)
    }
    explicit: set[str] = set()
    for view_name, view in spec.views.items():
        if view_name not in joined_views:
            names_by_field[f"views.{view_name}"] = view.columns or []
        elif view.columns:
            explicit.update(joined_views[view_name])
    for field, names in names_by_field.items():
        require_columns(table, names, field)
        conflicts = [name for name in names if name in excluded]
        if conflicts:
            message = f"{quote_values(conflicts)} is ignored or has another role in the spec."
            raise make_spec_error(field, message)
        explicit.update(names)
    return explicit
