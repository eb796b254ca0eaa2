"""Metrics, their confidence intervals, and paired comparisons of two models.

References
----------
[1] E. Wilson, "Probable inference, the law of succession, and statistical inference", JASA 22,
    1927.
[2] D. Bonett and R. Price, "Adjusted Wald confidence interval for a difference of binomial
    proportions based on paired data", J. Educational and Behavioral Statistics 37, 2012.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from kernmill_solver.metrics.influence import ValueAndInfluence
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.spec import Task
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.targets.targets import Targets

CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class Metric:
    """A metric, and the conditions under which it is defined.

    Parameters
    ----------
    name : str
    task : {"classification", "regression", "one_class"}
    compute_influence : callable
        Maps `(y_true, y_pred)` to the value and the row influences. See `metrics.influence`.
    sign : {1, -1}
        1 if greater is better.
    is_proportion : bool
        Whether the value lies in [0, 1] and changes in discrete steps.
    needs_distinct_targets : bool
        Whether the metric is undefined when all rows have the same target.
    needs_nonzero_targets : bool
        Whether the metric is undefined when a target is 0.
    uses_probabilities : bool
        Whether the value depends on calibration.
    needs_probabilities : bool
        Whether the metric is undefined for an uncalibrated model.
    """

    name: str
    task: Task
    compute_influence: Callable[[Targets, EncodedPrediction], ValueAndInfluence]
    sign: int = 1
    is_proportion: bool = True
    needs_distinct_targets: bool = False
    needs_nonzero_targets: bool = False
    uses_probabilities: bool = False
    needs_probabilities: bool = False

    def find_undefined_reason(self, y_true: Targets, has_probabilities: bool = True) -> str | None:
        """Return the reason why the metric is undefined for `y_true`, or None if it is defined."""
        if y_true.task != self.task:
            return f"it is for {self.task}, and the task is {y_true.task}"
        if self.needs_probabilities and not has_probabilities:
            return "it needs probabilities"
        if self.needs_nonzero_targets and not y_true.values.all():
            return "a scored row has the target 0"
        if not self.needs_distinct_targets:
            return None
        if self.task == "regression":
            is_constant = np.ptp(y_true.values) == 0
            return "the scored rows all have the same target" if is_constant else None
        n_present = np.count_nonzero(y_true.sum_weights_by_class()[: y_true.n_classes])
        return "the scored rows have only one of the classes" if n_present < 2 else None

    def check_defined(self, y_true: Targets, has_probabilities: bool, field: str) -> None:
        """Raise an `InputError` for the spec field `field` if the metric is undefined."""
        reason = self.find_undefined_reason(y_true, has_probabilities)
        if reason:
            raise make_spec_error(field, f"{self.name} cannot be computed, because {reason}.")

    def compute_estimate(self, y_true: Targets, y_pred: EncodedPrediction) -> "MetricEstimate":
        """Compute the metric, and the influence of each row or, if there are groups, each group."""
        value, influence = self.compute_influence(y_true, y_pred)
        if y_true.groups is not None:
            _, group_indices = np.unique(y_true.groups, return_inverse=True)
            influence = np.bincount(group_indices, influence)
        return MetricEstimate(self, value, influence)


@dataclass(frozen=True)
class MetricEstimate:
    """The value of a metric on a sample.

    Parameters
    ----------
    metric : Metric
    value : float
    influence : ndarray of shape (n_units,)
        The influence of each independent unit, which is a row or a group.
    """

    metric: Metric
    value: float
    influence: np.ndarray

    def compute_interval(self) -> list[float]:
        """Return the confidence interval as [low, high]: Wilson's for a proportion, else a t."""
        n_units = len(self.influence)
        variance, quantile = _compute_variance(self.influence), _compute_t_quantile(n_units)
        if self.metric.is_proportion:
            return _compute_wilson_interval(self.value, variance, quantile, n_units)
        half_width = quantile * variance**0.5
        if self.metric.sign < 0:
            return [max(0.0, self.value - half_width), self.value + half_width]
        return [self.value - half_width, min(1.0, self.value + half_width)]

    def to_json(self) -> dict[str, object]:
        return {"value": self.value, "interval": self.compute_interval()}

    def compute_difference(self, other: "MetricEstimate") -> tuple[float, float]:
        """Return the improvement over `other` on the same rows, and its standard error."""
        variance = _compute_variance(self.influence - other.influence)
        if self.metric.is_proportion:
            # Add one discordant pair in each direction [2]. Otherwise the variance is near zero
            # when the models disagree on no rows, or on a few that all favor one model.
            max_influence = max(np.abs(self.influence).max(), np.abs(other.influence).max())
            variance += 2 * max(float(max_influence), 1 / len(self.influence)) ** 2
        return self.metric.sign * (self.value - other.value), variance**0.5

    def compare_with(self, other: "MetricEstimate") -> "PairedComparison":
        """Run a paired t-test against `other`, which was measured on the same rows."""
        difference, standard_error = self.compute_difference(other)
        half_width = _compute_t_quantile(len(self.influence)) * standard_error
        return PairedComparison(difference, [difference - half_width, difference + half_width])


@dataclass(frozen=True)
class PairedComparison:
    """The result of a paired test.

    Parameters
    ----------
    difference : float
        Positive if the first model is better, for metrics of either sign.
    interval : list of float
        The confidence interval of `difference`, as [low, high].
    """

    difference: float
    interval: list[float]

    @property
    def verdict(self) -> str:
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "inconclusive"

    def to_json(self) -> dict[str, object]:
        return {"verdict": self.verdict, "difference": self.difference, "interval": self.interval}


def _compute_wilson_interval(
    value: float, variance: float, quantile: float, n_units: int
) -> list[float]:
    """Return Wilson's interval [1] at the effective sample size. It has a width at 0 and 1 too."""
    p = min(max(value, 0.0), 1.0)
    inverse_size = variance / (p * (1 - p)) if 1e-9 < p < 1 - 1e-9 else 0
    shrinkage = quantile**2 * inverse_size
    if not shrinkage > 1e-12:
        shrinkage = quantile**2 / n_units
    half_width = (shrinkage * p * (1 - p) + shrinkage**2 / 4) ** 0.5
    low = (p + shrinkage / 2 - half_width) / (1 + shrinkage)
    high = (p + shrinkage / 2 + half_width) / (1 + shrinkage)
    return [max(0.0, min(low, value)), max(min(1.0, high), value)]


def _compute_variance(influence: np.ndarray) -> float:
    return float(np.square(influence).sum()) * len(influence) / max(len(influence) - 1, 1)


def _compute_t_quantile(n_units: int) -> float:
    return float(stdtrit(max(n_units - 1, 1), (1 + CONFIDENCE_LEVEL) / 2))
