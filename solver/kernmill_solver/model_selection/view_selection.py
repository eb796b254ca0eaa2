"""Removal of the views that do not predict the target on held-out rows.

Multiple kernel learning weights a view by how well it fits the training rows, and many columns of
noise fit them well. So each view is validated alone before the kernels are searched.
"""

from typing import Any

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.metrics.metric import MetricEstimate
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.model_selection.parameter_grid import build_parameter_grid
from kernmill_solver.model_selection.splits import make_job_splits
from kernmill_solver.model_selection.successive_halving import SuccessiveHalving
from kernmill_solver.spec import KernelSpec
from kernmill_solver.training_data.training_set import TrainingSet

# By task: a metric, its value for a constant prediction, and the standard errors by which a view
# must exceed that. R² is quadratic in the correlation, so one of its errors is two of the latter's.
_TESTS = {"classification": ("roc_auc", 0.5, 2.5), "regression": ("r2", 0.0, 1.25)}
# The views that fail alone are kept if they improve the others by this many standard errors.
_JOINT_THRESHOLD = 2.0


def drop_uninformative_views(
    sample: TrainingSet, kernel_options: list[list[KernelSpec]], context: ExecutionContext
) -> list[list[KernelSpec]]:
    """Return `kernel_options` without the views that help neither alone nor with the others.

    The best view is always kept, and all are if the deadline passes or no row can be held out.
    """
    views = [kernel.columns for kernel in kernel_options[0]]
    metric_name, null_value, threshold = _TESTS[sample.targets.task]
    metric, splits = METRICS[metric_name], make_job_splits(sample.targets, sample.spec)
    context = context.with_scope("views")

    def validate_views(selected: list[Any]) -> MetricEstimate | None:
        # The perceptron kernel is universal, and has no parameter to search.
        kernels = [KernelSpec.model_construct(type="perceptron", columns=view) for view in selected]
        halving = SuccessiveHalving(sample, splits, metric)
        halving.evaluate_paths(build_parameter_grid(sample, kernels).paths, context)
        best = halving.best_candidate
        if halving.timed_out or best is None or best.value is None:
            return None
        return MetricEstimate(metric, best.value, best.round_scores[-1].influence)

    estimates = []
    for view in views:
        if (estimate := validate_views([view])) is None:
            return kernel_options
        estimates.append(estimate)
    best_value = max(estimate.value for estimate in estimates)
    constant = MetricEstimate(metric, null_value, np.zeros_like(estimates[0].influence))
    kept = [
        view
        for view, estimate in zip(views, estimates, strict=True)
        if estimate.value == best_value or _is_better(estimate, constant, threshold)
    ]
    if len(kept) == len(views):
        return kernel_options
    full = validate_views(views)
    reduced = validate_views(kept) if len(kept) > 1 else estimates[views.index(kept[0])]
    if full is None or reduced is None or _is_better(full, reduced, _JOINT_THRESHOLD):
        return kernel_options
    return [[kernel for kernel in kernels if kernel.columns in kept] for kernels in kernel_options]


def _is_better(estimate: MetricEstimate, reference: MetricEstimate, n_errors: float) -> bool:
    difference, standard_error = estimate.compute_difference(reference)
    return difference > n_errors * standard_error
