"""The metrics by name, and the default metric of each task."""

from functools import partial

from kernmill_solver.metrics.influence import (
    compute_accuracy,
    compute_average_precision,
    compute_class_ratio,
    compute_log_loss,
    compute_mae,
    compute_mape,
    compute_r2,
    compute_rmse,
    compute_roc_auc,
    compute_smooth_accuracy,
)
from kernmill_solver.metrics.metric import Metric
from kernmill_solver.spec import MetricName
from kernmill_solver.targets.targets import Targets

# A class is rare if its weight is below this fraction of the mean: 15% of the rows for two classes.
_RARE_CLASS_RATIO = 0.3

_compute_f1 = partial(compute_class_ratio, true_factor=1, pred_factor=1)
_compute_precision = partial(compute_class_ratio, true_factor=0, pred_factor=1)
_compute_recall = partial(compute_class_ratio, true_factor=1, pred_factor=0)

# Reports list metrics in this order, and fall back to the first one that is defined.
METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in [
        Metric("accuracy", "classification", compute_accuracy),
        Metric("balanced_accuracy", "classification", partial(_compute_recall, balanced=True)),
        Metric("f1", "classification", _compute_f1, needs_distinct_targets=True),
        Metric("precision", "classification", _compute_precision, needs_distinct_targets=True),
        Metric("recall", "classification", _compute_recall, needs_distinct_targets=True),
        Metric(
            "roc_auc",
            "classification",
            compute_roc_auc,
            needs_distinct_targets=True,
            uses_probabilities=True,
        ),
        Metric(
            "average_precision",
            "classification",
            compute_average_precision,
            needs_distinct_targets=True,
            uses_probabilities=True,
        ),
        Metric(
            "log_loss",
            "classification",
            compute_log_loss,
            sign=-1,
            is_proportion=False,
            uses_probabilities=True,
            needs_probabilities=True,
        ),
        Metric("rmse", "regression", compute_rmse, sign=-1, is_proportion=False),
        Metric("mae", "regression", compute_mae, sign=-1, is_proportion=False),
        Metric(
            "mape",
            "regression",
            compute_mape,
            sign=-1,
            is_proportion=False,
            needs_nonzero_targets=True,
        ),
        Metric("r2", "regression", compute_r2, is_proportion=False, needs_distinct_targets=True),
        Metric("inlier_rate", "one_class", compute_accuracy),
    ]
}


def make_smooth_accuracy(balanced: bool) -> Metric:
    """Return the continuous surrogate of accuracy that the search uses to rank close candidates."""
    function = partial(compute_smooth_accuracy, balanced=balanced)
    return Metric("smooth_accuracy", "classification", function, is_proportion=False)


def select_default_metric(targets: Targets, balanced: bool) -> MetricName | None:
    """Return the default metric, or None for one-class. `balanced` is that of `class_weight`."""
    if targets.task != "classification":
        return "rmse" if targets.task == "regression" else None
    return "balanced_accuracy" if balanced or has_rare_class(targets) else "accuracy"


def has_rare_class(targets: Targets) -> bool:
    """Return whether a class has so little weight that plain accuracy hardly depends on it."""
    totals = targets.sum_weights_by_class()
    return bool(totals.min() < _RARE_CLASS_RATIO * totals.mean())
