"""Warnings about the views that a model dropped, or would be better without."""

import numpy as np

from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.evaluation.scoring import EvaluationResult
from kernmill_solver.model.catalog import KernelCatalog
from kernmill_solver.training_data.resolved_job import ResolvedJob

# A view with this share of the kernel weight looks important.
_MIN_MISLEADING_SHARE = 0.25


def describe_unhelpful_views(
    job: ResolvedJob, catalog: KernelCatalog, evaluation: EvaluationResult
) -> list[str]:
    """Return the warnings about the views of `job`, whose final model has `catalog`."""
    views, warnings = job.view_groups, []
    if not views:
        return []
    kernel_shares = np.bincount(catalog.arrays["request"], catalog.shares)
    shares: dict[str, float] = {}
    for kernel, share in zip(catalog.kernels, kernel_shares, strict=True):
        for name, columns in views.items():
            if kernel.columns in (name, columns):
                shares[name] = shares.get(name, 0.0) + share
    dropped = [name for name in views if name not in shares]
    if dropped and not job.spec.kernels:
        warnings.append(
            f"The search dropped views that did not help on held-out rows: {quote_values(dropped)}."
        )
    metrics, importance = evaluation.metrics, evaluation.view_importance
    if not metrics or len(shares) < 2:
        return warnings
    single_view = metrics["comparisons"].get("best_single_view")
    if single_view and single_view["difference"] < 0:
        warnings.append(
            f"The best single view has a better {metrics['metric']} than the model: "
            f"{single_view['value']:.4g} against {metrics['value']:.4g}."
        )
    significance = importance.is_significant if importance else np.empty(0)
    return warnings + [
        f"The view {quote_value(name)} has {shares[name]:.0%} of the kernel weight, but is not "
        "shown to help on held-out rows."
        for name, is_significant in zip(views, significance, strict=False)
        if not is_significant and shares.get(name, 0) >= _MIN_MISLEADING_SHARE
    ]
