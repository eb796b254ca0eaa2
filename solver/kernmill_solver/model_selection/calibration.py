"""Probability calibration by monotonic maps, so that probabilities agree with predicted labels.

References
----------
[1] J. Platt, "Probabilistic outputs for support vector machines and comparisons to regularized
    likelihood methods", Advances in Large Margin Classifiers, 1999.
[2] C. Guo, G. Pleiss, Y. Sun and K. Weinberger, "On calibration of modern neural networks",
    ICML 2017.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, softmax

from kernmill_solver.model.decision import DecisionRule, EncodedPrediction
from kernmill_solver.model_selection.thresholds import fit_threshold
from kernmill_solver.spec import DecisionThreshold
from kernmill_solver.targets.targets import Targets

# For scores with unit root mean square. Uninformative scores get the lower bound, which is positive
# so that the probability still lies on the predicted side of the threshold.
_SLOPE_BOUNDS = (1e-3, 1e3)
_INTERCEPT_BOUNDS = (-2e3, 2e3)
# With a larger intercept, the threshold would round to 0 or 1.
_MAX_ACCEPTED_INTERCEPT = 30


def fit_calibration(scores: np.ndarray, y_true: Targets) -> DecisionRule:
    """Fit Platt scaling [1] for two classes, or temperature scaling [2] for more.

    Both maximize the likelihood of smoothed targets, so separable scores give a finite slope.

    Parameters
    ----------
    scores : ndarray of shape (n_rows,) or (n_rows, n_classes)
        Decision values of held-out rows.
    y_true : Targets

    Returns
    -------
    DecisionRule
    """
    scale = float(np.sqrt(np.mean(scores**2))) or 1.0
    weights = y_true.weights / y_true.weights.mean()
    if scores.ndim == 1:
        slope, intercept = _fit_platt_sigmoid(scores / scale, y_true.values, weights)
    else:
        slope, intercept = _fit_inverse_temperature(scores / scale, y_true.values, weights), 0.0
    return DecisionRule("classification", y_true.n_classes, slope / scale, intercept)


def fit_class_decision(
    scores: np.ndarray, y_true: Targets, threshold: DecisionThreshold | None
) -> tuple[DecisionRule, list[str]]:
    """Run `fit_calibration`, and apply a spec's `threshold` if any. Also return warnings."""
    decision = fit_calibration(scores, y_true)
    if threshold is None:
        return decision, []
    return fit_threshold(decision, scores, y_true, threshold)


def split_for_cross_calibration(
    y_true: Targets, min_rows: int, min_minority_rows: int, seed: int
) -> np.ndarray | None:
    """Return a mask of a random half of the rows or groups, or None if a half is too small.

    Each half needs `min_rows` rows, of which `min_minority_rows` are outside its largest class.
    """
    units = np.arange(len(y_true)) if y_true.groups is None else y_true.groups
    distinct_units, unit_indices = np.unique(units, return_inverse=True)
    first_half = np.random.default_rng(seed).permutation(len(distinct_units))[unit_indices] % 2 == 0
    for half in (first_half, ~first_half):
        counts = np.bincount(y_true.values[half], minlength=1)
        if counts.sum() < min_rows or counts.sum() - counts.max() < min_minority_rows:
            return None
    return first_half


def predict_cross_calibrated(
    scores: np.ndarray,
    y_true: Targets,
    first_half: np.ndarray,
    threshold: DecisionThreshold | None = None,
) -> EncodedPrediction:
    """Predict each half with a calibration and a threshold that are fitted on the other half."""
    predicted = np.empty(len(y_true), np.intp)
    probabilities = np.empty((len(y_true), y_true.n_classes))
    for half in (first_half, ~first_half):
        other_targets = y_true.take(np.flatnonzero(~half))
        decision, _ = fit_class_decision(scores[~half], other_targets, threshold)
        y_pred = decision.predict_from_scores(scores[half])
        predicted[half], probabilities[half] = y_pred.predicted, y_pred.probabilities
    return EncodedPrediction(predicted, scores, probabilities)


def _find_minimum(derivative: Callable[[float], float], low: float, high: float) -> float:
    """Return the minimizer in [low, high] of a unimodal function, given its derivative."""
    if derivative(low) >= 0:
        return low
    if derivative(high) <= 0:
        return high
    return float(brentq(derivative, low, high, xtol=1e-6))


def _find_slope(derivative: Callable[[float], float]) -> float:
    log_slope = _find_minimum(lambda log: derivative(np.exp(log)), *np.log(_SLOPE_BOUNDS))
    return float(np.exp(log_slope))


def _fit_platt_sigmoid(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Return the slope and the intercept, which is 0 unless BIC favors fitting it.

    The threshold is therefore 0.5 unless the scores are biased, as they are with class weights.
    """
    n_negative, n_positive = np.bincount(labels, minlength=2)
    soft_targets = np.where(labels == 1, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))

    def compute_residuals(slope: float, intercept: float) -> np.ndarray:
        return weights * (expit(slope * scores + intercept) - soft_targets)

    def fit_intercept(slope: float) -> float:
        return _find_minimum(lambda b: compute_residuals(slope, b).sum(), *_INTERCEPT_BOUNDS)

    def compute_loss(slope: float, intercept: float) -> float:
        logits = slope * scores + intercept
        return float((weights * (np.logaddexp(0, logits) - soft_targets * logits)).sum())

    centered_slope = _find_slope(lambda a: (compute_residuals(a, 0) * scores).sum())
    slope = _find_slope(lambda a: (compute_residuals(a, fit_intercept(a)) * scores).sum())
    intercept = fit_intercept(slope)
    improvement = compute_loss(centered_slope, 0) - compute_loss(slope, intercept)
    if improvement > np.log(len(scores)) / 2 and abs(intercept) < _MAX_ACCEPTED_INTERCEPT:
        return slope, intercept
    return centered_slope, 0.0


def _fit_inverse_temperature(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    smoothing = 1 / (len(scores) + 2)
    true_class_scores = scores[np.arange(len(scores)), labels]
    target_scores = (1 - smoothing) * true_class_scores + smoothing * scores.mean(axis=1)

    def compute_derivative(slope: float) -> float:
        expected_scores = (softmax(slope * scores, axis=1) * scores).sum(axis=1)
        return float((weights * (expected_scores - target_scores)).sum())

    return _find_slope(compute_derivative)
