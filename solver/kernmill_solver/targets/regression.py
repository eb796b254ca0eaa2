"""Prepares a regression target for fitting: clips gross outliers, and selects its transform."""

import math
from dataclasses import replace

import numpy as np

from kernmill_solver.common.outliers import MIN_OUTLIER_RATIO, find_inlier_limit
from kernmill_solver.spec import JobSpec
from kernmill_solver.targets.targets import Targets

_MIN_SKEWNESS_FOR_LOG = 0.7
# Under the squared loss, even one misplaced decimal point can double the error.
_MIN_ROBUST_OUTLIER_RATIO = 5


def clip_target_outliers(targets: Targets, spec: JobSpec) -> Targets:
    """Return `targets` with gross outliers clipped to the others' range, if `spec.scale` adapts."""
    if targets.task != "regression" or spec.scale not in ("auto", "robust"):
        return targets
    deviations = np.abs(targets.values - np.median(targets.values))
    min_ratio = _MIN_ROBUST_OUTLIER_RATIO if spec.scale == "robust" else MIN_OUTLIER_RATIO
    limit = find_inlier_limit(deviations, 2 + math.isqrt(len(targets)) // 10, min_ratio)
    if limit == np.inf:
        return targets
    inliers = targets.values[deviations <= limit]
    return replace(targets, values=targets.values.clip(inliers.min(), inliers.max()))


def resolve_target_transform(targets: Targets, spec: JobSpec) -> JobSpec:
    """Return a regression `spec` with `target_transform` and `target_offset` set for `targets`."""
    if targets.task != "regression":
        return spec
    # The meaning of a given `C` depends on the units of the fitted target.
    has_model_fields = spec.kernels or spec.C or spec.search.C
    requested = spec.target_transform or ("none" if has_model_fields else "auto")
    offset = (spec.target_offset or 0.0) if requested == "log" else None
    # An `epsilon` that is given without "log" is in the target's units.
    if requested == "auto" and spec.epsilon is None:
        offset = _select_log_offset(clip_target_outliers(targets, spec).values)
    transform = "none" if offset is None else "log"
    return spec.model_copy(update={"target_transform": transform, "target_offset": offset})


def transform_targets(targets: Targets, spec: JobSpec) -> Targets:
    """Apply the `target_transform` of a resolved `spec`."""
    if spec.target_offset is None:
        return targets
    return replace(targets, values=np.log(targets.values + spec.target_offset))


def _select_log_offset(values: np.ndarray) -> float | None:
    """Return half the median of non-negative, skewed `values`, or None for other values.

    The offset keeps relative errors on the smallest targets from dominating the fit.
    """
    median = np.median(values)
    if values.min() < 0 or median == 0:
        return None
    skewness = np.mean(((values - values.mean()) / (values.std() or 1)) ** 3)
    return float(f"{median / 2:.2g}") if skewness > _MIN_SKEWNESS_FOR_LOG else None
