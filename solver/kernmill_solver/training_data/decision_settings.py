"""The defaults of `positive_class`, `decision_threshold` and `intervals`."""

from dataclasses import replace
from typing import Any

from kernmill_solver.metrics.registry import has_rare_class
from kernmill_solver.spec import THRESHOLD_METRICS, JobSpec, MetricThreshold
from kernmill_solver.targets.labeled_table import LabeledTable
from kernmill_solver.targets.positive_class import select_positive_index
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.targets.targets import Targets


def resolve_decision_settings(data: LabeledTable, spec: JobSpec) -> tuple[JobSpec, Targets]:
    """Return `spec` with the defaults for `data`, and its targets with their positive class.

    `spec.search.metric` must be as submitted.
    """
    targets = data.targets
    updates: dict[str, Any] = {}
    if targets.n_classes == 2:
        index = select_positive_index(targets, data.labels, spec)
        targets = replace(targets, positive_index=index)
        updates["positive_class"] = data.labels[index]
        updates["decision_threshold"] = spec.decision_threshold or _select_threshold(targets, spec)
    else:
        for field in ("positive_class", "decision_threshold"):
            if getattr(spec, field) is not None:
                actual = f"there are {targets.n_classes}" if targets.n_classes else None
                message = f"it is for two classes, and {actual or f'the task is {spec.task}'}."
                raise make_spec_error(field, message)
    if spec.task == "regression" and spec.intervals is None:
        # A job that is one fit would take up to twice as long.
        updates["intervals"] = not (spec.kernels and spec.C and spec.evaluate == "none")
    return spec.model_copy(update=updates), targets


def _select_threshold(targets: Targets, spec: JobSpec) -> MetricThreshold | None:
    """Tune for a rare class, unless `class_weight` already states the cost of its errors.

    The default metric is F1. Balanced accuracy is optimal where the probability exceeds the class's
    frequency, and for a rare class most such predictions are wrong. If the positive class is the
    common one, the default is balanced accuracy, since F1 would hardly depend on the rare class.
    """
    if spec.has_explicit_model or spec.class_weight or not spec.probability:
        return None
    is_positive_rare = targets.sum_weights_by_class().argmin() == targets.positive_index
    default = "f1" if is_positive_rare else "balanced_accuracy"
    metric: Any = spec.search.metric if spec.search.metric in THRESHOLD_METRICS else default
    return MetricThreshold(metric=metric) if has_rare_class(targets) else None
