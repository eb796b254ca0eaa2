"""Selects the score at which a binary classifier's label changes, from held-out scores."""

from dataclasses import replace

import numpy as np
from scipy.special import betaincinv, logit

from kernmill_solver.model.decision import DecisionRule
from kernmill_solver.spec import (
    BoundedThreshold,
    CostThreshold,
    DecisionThreshold,
    MetricThreshold,
)
from kernmill_solver.targets.targets import Targets

# The probability with which a minimum precision or recall should hold on new rows.
CONFIDENCE_LEVEL = 0.9
# The calibrated probabilities count as much as the labels do, with this many rows of the rarer
# class. With few such rows, the optimum of the counts alone is mostly noise.
_SMOOTHING_ROWS = 100
# The numbers of held-out rows of the rarer class to collect: for an optimum, at which the objective
# is flat, and for a bound, whose safety margin shrinks with their square root.
_OPTIMUM_MINORITY_ROWS = 30
_BOUND_MINORITY_ROWS = 1_000


def count_required_minority_rows(rule: DecisionThreshold | None) -> int:
    """Return the number of held-out rows of the rarer class that `rule` should be fitted on."""
    if isinstance(rule, BoundedThreshold):
        return _BOUND_MINORITY_ROWS
    return 0 if rule is None else _OPTIMUM_MINORITY_ROWS


def fit_threshold(
    decision: DecisionRule, scores: np.ndarray, y_true: Targets, rule: DecisionThreshold
) -> tuple[DecisionRule, list[str]]:
    """Set the `cutoff` of a calibrated binary `decision`.

    Parameters
    ----------
    decision : DecisionRule
    scores : ndarray of shape (n_rows,)
        Decision values of held-out rows.
    y_true : Targets
    rule : DecisionThreshold
        The spec's `decision_threshold`.

    Returns
    -------
    decision : DecisionRule
    warnings : list of str
    """
    sign = 1.0 if y_true.positive_index == 1 else -1.0
    assert decision.slope is not None
    if isinstance(rule, float):
        cutoff = (sign * logit(rule) - decision.intercept) / decision.slope
        return replace(decision, cutoff=float(cutoff)), []
    is_positive = y_true.values == y_true.positive_index
    n_minority_rows = int(np.bincount(is_positive, minlength=2).min())
    if not n_minority_rows:
        return decision, ["`decision_threshold` was not applied: the held-out rows have one class."]

    negated, ranks = np.unique(-sign * scores, return_inverse=True)
    # Candidate k predicts the positive class for the k greatest distinct values of sign·score.
    cutoffs = -sign * np.concatenate(
        ([negated[0] - 1], (negated[:-1] + negated[1:]) / 2, [negated[-1] + 1])
    )

    def accumulate_rows(values: np.ndarray) -> np.ndarray:
        return np.append(0, np.bincount(ranks, values).cumsum())

    weights = y_true.weights / y_true.weights.mean()
    warnings: list[str] = []
    if isinstance(rule, MetricThreshold | CostThreshold):
        probabilities = decision.predict_from_scores(scores).probabilities
        assert probabilities is not None
        smoothing = _SMOOTHING_ROWS / (_SMOOTHING_ROWS + n_minority_rows)
        labels = (1 - smoothing) * is_positive + smoothing * probabilities[:, y_true.positive_index]
        counts = accumulate_rows(weights * labels), accumulate_rows(weights * (1 - labels))
        index = int(_compute_objective(rule, *counts).argmax())
    else:
        # Kish's effective sample size makes the weights count as a number of independent rows.
        weights = weights / np.mean(weights**2)
        counts = accumulate_rows(weights * is_positive), accumulate_rows(weights * ~is_positive)
        index, warnings = _find_bounded_candidate(rule, *counts)
    return replace(decision, cutoff=float(cutoffs[index])), warnings


def _compute_objective(
    rule: MetricThreshold | CostThreshold, true_positives: np.ndarray, false_positives: np.ndarray
) -> np.ndarray:
    """Return a value for each candidate that increases with the metric, or falls with the cost."""
    n_positives, n_negatives = true_positives[-1], false_positives[-1]
    if isinstance(rule, CostThreshold):
        costs = rule.costs
        return costs.false_negative * true_positives - costs.false_positive * false_positives
    if rule.metric == "f1":
        return true_positives / (n_positives + true_positives + false_positives)
    if rule.metric == "balanced_accuracy":
        return true_positives / n_positives - false_positives / n_negatives
    return true_positives - false_positives


def _find_bounded_candidate(
    rule: BoundedThreshold,
    true_positives: np.ndarray,
    false_positives: np.ndarray,
) -> tuple[int, list[str]]:
    """Return the best candidate whose Clopper-Pearson lower bound reaches the rule's minimum.

    If there is none, return the one with the greatest bound, and a warning.
    """
    # A candidate that adds only negative rows has no more recall, and less precision.
    indices = np.flatnonzero(np.diff(true_positives) > 0) + 1
    hits = true_positives[indices]
    is_precision = rule.metric == "precision"
    misses = false_positives[indices] if is_precision else hits[-1] - hits
    bounds = betaincinv(hits, misses + 1, 1 - CONFIDENCE_LEVEL)
    feasible = indices[bounds >= rule.minimum]
    if len(feasible):
        return int(feasible[-1] if is_precision else feasible[0]), []
    best = bounds.argmax()
    warning = (
        f"No threshold is shown to reach a {rule.metric} of {rule.minimum:g}. The closest has "
        f"{hits[best] / (hits[best] + misses[best]):.3g} on held-out rows, and at least "
        f"{bounds[best]:.3g} with {CONFIDENCE_LEVEL:.0%} confidence."
    )
    return int(indices[best]), [warning]
