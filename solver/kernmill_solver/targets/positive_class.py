"""The class of a binary target that precision, recall, F1 and thresholds refer to."""

from typing import Any

from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.spec import JobSpec
from kernmill_solver.targets.labels import find_label_indices, normalize_label
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.targets.targets import Targets

_NEGATIVES_BY_POSITIVE = {
    "1": ("0", "-1"),
    "true": ("false",),
    "t": ("f",),
    "yes": ("no",),
    "y": ("n",),
}


def select_positive_index(targets: Targets, labels: list[Any], spec: JobSpec) -> int:
    """Return the index in two `labels` of `spec.positive_class`, or of its default."""
    if spec.positive_class is not None:
        index = find_positive_index(spec, labels)
        if index == len(labels):
            message = (
                f"{quote_value(str(spec.positive_class))} is not among {quote_values(labels)}."
            )
            raise make_spec_error("positive_class", message)
        return index
    names = [normalize_label(label).lower() for label in labels]
    for index in (1, 0):
        if names[1 - index] in _NEGATIVES_BY_POSITIVE.get(names[index], ()):
            return index
    first_total, second_total = targets.sum_weights_by_class()
    return int(second_total <= first_total)


def find_positive_index(spec: JobSpec, labels: list[Any]) -> int:
    """Return the index in `labels` of a model's positive class: 1 if its `spec` names none."""
    if spec.positive_class is None:
        return 1
    return int(find_label_indices([spec.positive_class], labels)[0])
