"""The candidates of a search, and their validation scores."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kernmill_solver.distributed.serialization import register_serializable
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.metrics.metric import Metric, MetricEstimate
from kernmill_solver.metrics.registry import make_smooth_accuracy
from kernmill_solver.model.decision import DecisionRule
from kernmill_solver.model_selection.calibration import fit_calibration
from kernmill_solver.model_selection.hyperparameters import Hyperparameters
from kernmill_solver.targets.targets import Targets
from kernmill_solver.training_data.training_set import TrainingSet

SortKey = tuple[float, float]
"""The ranking value, signed so that greater is better, and a tie-breaker."""


@register_serializable
@dataclass(frozen=True, eq=False)
class ValidationScore:
    """A candidate's score on all folds up to one round.

    Parameters
    ----------
    value : float
        The metric.
    influence : ndarray of shape (n_units,)
    merit : float
        The value to rank by, which is finite or −inf, and is signed so that greater is better.
    smooth_accuracy : float
        Breaks ties in `merit`. It is 0 for regression.
    blended_value : float, optional
        The mean of `value` and `smooth_accuracy`, where that replaces `value` in `merit`.
    blended_influence : ndarray of shape (n_units,), optional
    """

    value: float
    influence: np.ndarray
    merit: float
    smooth_accuracy: float
    blended_value: float | None = None
    blended_influence: np.ndarray | None = None

    @property
    def sort_key(self) -> SortKey:
        return self.merit, self.smooth_accuracy


def select_scored_targets(training_set: TrainingSet) -> Targets:
    """Return the targets to rank by. A map of class weights states costs, so it weights them."""
    has_costs = isinstance(training_set.spec.class_weight, dict)
    return training_set.weighted_targets if has_costs else training_set.targets


class CandidateScorer:
    """Scores decision values, and runs paired tests between the scores. It has no mutable state.

    Parameters
    ----------
    metric : Metric
    decision : DecisionRule
        The uncalibrated map from decision values to predictions.
    blend : bool
        Whether to rank by the mean of `metric` and smooth accuracy.
    """

    def __init__(self, metric: Metric, decision: DecisionRule, blend: bool) -> None:
        self.metric = metric
        self.blend = blend
        self._decision = decision
        self._smooth_metric = make_smooth_accuracy(metric.name == "balanced_accuracy")

    def compute_score(self, y_true: Targets, fold_scores: list[np.ndarray]) -> ValidationScore:
        """Score the decision values of consecutive folds, whose pooled targets are `y_true`."""
        scores = np.concatenate(fold_scores)
        decision = self._decision.with_mean_correction(scores, y_true)
        if self.metric.needs_probabilities:
            decision = fit_calibration(scores, y_true)
        y_pred = decision.predict_from_scores(scores)
        estimate = self.metric.compute_estimate(y_true, y_pred)
        smooth_accuracy, blended_value, blended_influence = 0.0, None, None
        if y_true.task == "classification":
            smooth = self._smooth_metric.compute_estimate(y_true, y_pred)
            smooth_accuracy = smooth.value
            if self.blend:
                blended_value = (estimate.value + smooth.value) / 2
                blended_influence = (estimate.influence + smooth.influence) / 2
        ranked = estimate.value if blended_value is None else blended_value
        # Rounding to 12 significant digits lets the tie-breaker decide between equal scores.
        merit = float(f"{self.metric.sign * ranked:.12g}") if math.isfinite(ranked) else -math.inf
        return ValidationScore(
            estimate.value,
            estimate.influence,
            merit,
            smooth_accuracy,
            blended_value,
            blended_influence,
        )

    def is_worse(self, score: ValidationScore, best: ValidationScore, n_errors: float) -> bool:
        """Return whether the metric is over `n_errors` standard errors below that of `best`."""
        if best.merit <= score.merit:
            return False
        reference = MetricEstimate(self.metric, best.value, best.influence)
        estimate = MetricEstimate(self.metric, score.value, score.influence)
        difference, standard_error = reference.compute_difference(estimate)
        return difference > n_errors * standard_error

    def is_blend_worse(
        self, score: ValidationScore, best: ValidationScore, n_errors: float
    ) -> bool:
        """Run the test of `is_worse` on the blended values."""
        reference = self._to_blended_estimate(best)
        difference, standard_error = reference.compute_difference(self._to_blended_estimate(score))
        return difference > n_errors * standard_error

    def _to_blended_estimate(self, score: ValidationScore) -> MetricEstimate:
        assert score.blended_value is not None and score.blended_influence is not None
        return MetricEstimate(self._smooth_metric, score.blended_value, score.blended_influence)


@dataclass(eq=False)
class Candidate:
    """One set of hyperparameters, and its results in the rounds that it has completed.

    Attributes
    ----------
    hyperparameters : Hyperparameters
    fold_scores : list of ndarray
        The held-out decision values of each fold.
    round_scores : list of ValidationScore
    sort_keys : list of SortKey
        One for each round. Unlike the two lists above, it outlives `release_arrays`.
    value : float or None
        The metric in the last round, if it is finite.
    n_folds : int
    fit_seconds : float
        The duration of the last round's fits.
    """

    hyperparameters: Hyperparameters
    fold_scores: list[np.ndarray] = field(default_factory=list)
    round_scores: list[ValidationScore] = field(default_factory=list)
    sort_keys: list[SortKey] = field(default_factory=list)
    value: float | None = None
    n_folds: int = 0
    fit_seconds: float = 0.0

    @property
    def rank(self) -> tuple[int, SortKey]:
        """Greater is better. A candidate that completed more folds ranks higher."""
        return self.n_folds, self.sort_keys[-1] if self.sort_keys else (0.0, 0.0)

    def record_round(
        self, fold_scores: list[np.ndarray], score: ValidationScore, fit_seconds: float
    ) -> None:
        """Record a round. `fold_scores` covers all folds so far."""
        self.fold_scores = fold_scores
        self.round_scores.append(score)
        self.sort_keys.append(score.sort_key)
        self.value = score.value if math.isfinite(score.merit) else None
        self.n_folds = len(fold_scores)
        self.fit_seconds = fit_seconds

    def release_arrays(self) -> None:
        """Free the per-row arrays of a candidate that no further test needs."""
        self.fold_scores, self.round_scores = [], []

    def to_json(self, metric: Metric, n_rows: int, total_folds: int) -> dict[str, Any]:
        """Return the candidate's leaderboard row."""
        if self.n_folds == total_folds:
            status = "complete"
        else:
            status = "dropped" if self.n_folds else "skipped"
        return self.hyperparameters.to_json() | {
            "metric": metric.name,
            "score": self.value,
            "merit": None if self.value is None else metric.sign * self.sort_keys[-1][0],
            "folds": self.n_folds,
            "rows": n_rows,
            "status": status,
        }


@dataclass(eq=False)
class RegularizationPath:
    """Candidates that share their kernels, in increasing order of `C`."""

    kernels: KernelSet
    candidates: list[Candidate]

    @staticmethod
    def from_grid(
        kernels: KernelSet, hyperparameters: Hyperparameters, Cs: list[float]
    ) -> "RegularizationPath":
        candidates = [Candidate(replace(hyperparameters, C=C)) for C in sorted(set(Cs))]
        return RegularizationPath(kernels, candidates)
