"""Expansion of `FIRST..LAST` and of vectors in a spec's column lists."""

from kernmill_solver.common.messages import quote_value
from kernmill_solver.spec import MAX_LIST, JobSpec
from kernmill_solver.tables import Schema
from kernmill_solver.targets.spec_errors import make_spec_error, wrap_input_errors
from kernmill_solver.training_data.views import TableLoader

MAX_EXPANDED_NAMES = 10 * MAX_LIST


def expand_column_ranges(
    spec: JobSpec, load_table: TableLoader, max_names: int = MAX_EXPANDED_NAMES
) -> JobSpec:
    """Return `spec` with each column range or vector replaced by its columns, up to `max_names`.

    A range in a view or a kernel skips id and text columns, and columns with another role.
    """
    n_names = 0

    def expand_list(names: list[str], dataset: str, field: str, excluded: set | None) -> list[str]:
        nonlocal n_names
        schema = load_table(dataset).schema
        if not any(".." in name or name in schema.vectors for name in names):
            return names
        expanded: list[str] = []
        for name in names:
            columns = _expand_range(name, schema, field)
            n_names += len(columns)
            if excluded is not None and columns != [name]:
                columns = _filter_feature_columns(columns, schema, excluded)
            expanded += columns
            if n_names > max_names or len(expanded) > MAX_LIST:
                raise make_spec_error(
                    field,
                    "its ranges expand to too many columns. "
                    f"The limits are {MAX_LIST:,} in a list, and {max_names:,} in a spec.",
                )
        if not expanded:
            raise make_spec_error(field, "it has no column to learn from.")
        return expanded

    ignore = expand_list(spec.ignore, spec.dataset, "ignore", None)
    non_features = {spec.target, spec.id, spec.weight, spec.group, *ignore}
    views = dict(spec.views)
    for name, view in spec.views.items():
        if view.columns:
            dataset = view.dataset or spec.dataset
            excluded = set() if view.dataset else non_features
            columns = expand_list(view.columns, dataset, f"views.{name}", excluded)
            views[name] = view.model_copy(update={"columns": columns})
    kernels = list(spec.kernels or [])
    for index, kernel in enumerate(kernels):
        if isinstance(kernel.scales, dict):
            vectors = load_table(spec.dataset).schema.vectors
            scales = {
                element: scale
                for name, scale in kernel.scales.items()
                for element in vectors.get(name, [name])
            }
            kernel = kernels[index] = kernel.model_copy(update={"scales": scales})
        if isinstance(kernel.columns, list):
            field = f"kernels[{index}].columns"
            columns = expand_list(kernel.columns, spec.dataset, field, non_features)
            if columns is not kernel.columns:
                kernels[index] = kernel.model_copy(update={"columns": columns})
    return spec.model_copy(update={"ignore": ignore, "views": views, "kernels": kernels or None})


def _expand_range(name: str, schema: Schema, field: str) -> list[str]:
    """Expand one entry. Column names may contain "..", as those that R writes often do."""
    if name in schema:
        return [name]
    if name in schema.vectors:
        return schema.vectors[name]
    separators = (index for index in range(len(name)) if name.startswith("..", index))
    bounds = [(name[:index], name[index + 2 :]) for index in separators if name[:index] in schema]
    if not bounds:  # It may be a column of a joined view. Unknown names are rejected later.
        return [name]
    first, last = next((pair for pair in bounds if pair[1] in schema), bounds[0])
    with wrap_input_errors(field):
        start, stop = schema.get_column_index(first), schema.get_column_index(last)
    if stop < start:
        raise make_spec_error(
            field, f"{quote_value(last)} comes before {quote_value(first)}. Swap them."
        )
    return list(schema.names[start : stop + 1])


def _filter_feature_columns(names: list[str], schema: Schema, excluded: set) -> list[str]:
    return [
        name
        for name in names
        if name not in excluded and schema.get_column_type(name).display_type not in ("id", "text")
    ]
