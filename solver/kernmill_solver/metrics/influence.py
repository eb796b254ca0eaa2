"""Metric functions that also return each row's empirical influence.

scikit-learn gives a metric's value but not its sampling error, and the bootstrap is too slow for a
search. Each function here returns `(value, influence)`, where `influence`, of shape (n_rows,), is
each row's term in the first-order expansion of the error [1]. Influences add within a group of rows
and subtract between two models, so one formula gives intervals and paired tests for all metrics.

References
----------
[1] F. Hampel, "The influence curve and its role in robust estimation", JASA 69, 1974.
[2] E. DeLong, D. DeLong and D. Clarke-Pearson, "Comparing the areas under two or more correlated
    receiver operating characteristic curves: a nonparametric approach", Biometrics 44, 1988.
"""

import numpy as np
from scipy.special import expit
from sklearn.metrics import r2_score

from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.targets.targets import Targets

ValueAndInfluence = tuple[float, np.ndarray]


def compute_accuracy(y_true: Targets, y_pred: EncodedPrediction) -> ValueAndInfluence:
    return _compute_mean(y_pred.predicted == y_true.values, y_true.weights)


def compute_smooth_accuracy(
    y_true: Targets, y_pred: EncodedPrediction, *, balanced: bool
) -> ValueAndInfluence:
    """Compute accuracy with the 0-1 step replaced by a sigmoid of the margin."""
    scores = y_pred.scores
    if scores.ndim == 1:
        margins = np.where(y_true.values == 1, scores, -scores)
    else:
        margins = scores[np.arange(len(scores)), y_true.values]
    width = 0.25 * float(np.abs(margins).mean()) or 1.0
    weights = (
        y_true.weights / y_true.sum_weights_by_class()[y_true.values]
        if balanced
        else y_true.weights
    )
    return _compute_mean(expit(margins / width), weights)


def compute_class_ratio(
    y_true: Targets,
    y_pred: EncodedPrediction,
    *,
    true_factor: int,
    pred_factor: int,
    balanced: bool = False,
) -> ValueAndInfluence:
    """Compute recall, precision or F1: (a + b)·TP / (a·n_true + b·n_predicted).

    (a, b) = (`true_factor`, `pred_factor`) is (1, 0) for recall, (0, 1) for precision and (1, 1)
    for F1. With two classes it is that of the positive class, and otherwise the macro average.
    `balanced` always averages, over the classes in `y_true`, as balanced accuracy does.
    """
    labels, predicted, weights = y_true.values, y_pred.predicted, y_true.weights
    n_bins = y_true.n_classes + 1  # The last bin is for labels that the model does not have.
    hits = (true_factor + pred_factor) * (labels == predicted)
    true_totals = np.bincount(labels, weights, n_bins)
    pred_totals = np.bincount(predicted, weights, n_bins)
    denominators = true_factor * true_totals + pred_factor * pred_totals
    if balanced:
        is_averaged = true_totals > 0
    elif y_true.n_classes == 2:
        is_averaged = np.arange(n_bins) == y_true.positive_index
    else:
        is_averaged = true_totals + pred_totals > 0
    is_defined = denominators > 0
    class_shares = is_averaged / is_averaged.sum()
    scale = np.divide(class_shares, denominators, out=np.zeros(n_bins), where=is_defined)
    terms = np.bincount(labels, weights * hits, n_bins) * scale
    slopes = np.divide(terms, denominators, out=np.zeros(n_bins), where=is_defined)
    influence = (
        hits * scale[labels] - true_factor * slopes[labels] - pred_factor * slopes[predicted]
    )
    return float(terms.sum()), weights * influence


def compute_roc_auc(y_true: Targets, y_pred: EncodedPrediction) -> ValueAndInfluence:
    """Compute the one-vs-rest macro average, with DeLong's influences [2]."""
    rankings = _list_rankings(y_true, y_pred, 1)
    value, influence, weights = 0.0, np.zeros(len(y_true)), y_true.weights
    for is_positive, scores in rankings:
        for mask, sign in ((is_positive, 1), (~is_positive, -1)):
            placements = _compute_placements(scores[mask], scores[~mask], weights[~mask])
            mean, mean_influence = _compute_mean(placements, weights[mask])
            value += mean if sign > 0 else 0
            influence[mask] += sign * mean_influence
    return value / len(rankings), influence / len(rankings)


def compute_average_precision(y_true: Targets, y_pred: EncodedPrediction) -> ValueAndInfluence:
    """Compute the mean precision at the scores of the positive rows, or its macro average."""
    rankings = _list_rankings(y_true, y_pred, y_true.positive_index)
    value, influence, weights = 0.0, np.zeros(len(y_true)), y_true.weights
    for is_positive, scores in rankings:
        _, ranks = np.unique(-scores, return_inverse=True)
        hits, totals = (
            np.bincount(ranks, weights * is_positive),
            np.bincount(ranks, weights).cumsum(),
        )
        precisions, recall_steps = hits.cumsum() / totals, hits / hits.sum()
        mean = float(recall_steps @ precisions)
        # A row is part of the precision at its own score and at every lower one.
        slopes = recall_steps / totals
        gains, losses = (terms[::-1].cumsum()[::-1] for terms in (slopes, slopes * precisions))
        gains = gains + (precisions - mean) / hits.sum()
        value += mean
        influence += weights * (is_positive * gains[ranks] - losses[ranks])
    return value / len(rankings), influence / len(rankings)


def compute_log_loss(y_true: Targets, y_pred: EncodedPrediction) -> ValueAndInfluence:
    assert y_pred.probabilities is not None
    # The added column gives probability 0 to labels that the model does not have.
    padded = np.pad(y_pred.probabilities, ((0, 0), (0, 1)))
    likelihoods = padded[np.arange(len(y_true)), y_true.values]
    return _compute_mean(-np.log(np.maximum(likelihoods, np.finfo(float).eps)), y_true.weights)


def compute_rmse(y_true: Targets, y_pred: EncodedPrediction) -> ValueAndInfluence:
    mse, influence = _compute_mean((y_pred.predicted - y_true.values) ** 2, y_true.weights)
    return mse**0.5, influence / (2 * mse**0.5 or 1)


def compute_mae(y_true: Targets, y_pred: EncodedPrediction) -> ValueAndInfluence:
    return _compute_mean(np.abs(y_pred.predicted - y_true.values), y_true.weights)


def compute_mape(y_true: Targets, y_pred: EncodedPrediction) -> ValueAndInfluence:
    return _compute_mean(np.abs(y_pred.predicted / y_true.values - 1), y_true.weights)


def compute_r2(y_true: Targets, y_pred: EncodedPrediction) -> ValueAndInfluence:
    values, weights = y_true.values, y_true.weights
    r2 = float(r2_score(values, y_pred.predicted, sample_weight=weights))
    _, mse_influence = _compute_mean((y_pred.predicted - values) ** 2, weights)
    centered = values - np.average(values, weights=weights)
    variance, variance_influence = _compute_mean(centered**2, weights)
    return r2, ((1 - r2) * variance_influence - mse_influence) / variance


def _list_rankings(
    y_true: Targets, y_pred: EncodedPrediction, binary_class: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the row mask and the scores of `binary_class` of two, or of each class present."""
    present_classes = np.flatnonzero(y_true.sum_weights_by_class()[: y_true.n_classes])
    labels = [binary_class] if y_true.n_classes == 2 else present_classes.tolist()
    y_score = y_pred.scores if y_pred.probabilities is None else y_pred.probabilities
    return [(y_true.values == label, select_class_scores(y_score, label)) for label in labels]


def select_class_scores(y_score: np.ndarray, class_index: int) -> np.ndarray:
    """Return the values that rank rows for a class, given scores or probabilities."""
    if y_score.ndim == 2:
        return y_score[:, class_index]
    return y_score if class_index == 1 else -y_score


def _compute_mean(values: np.ndarray, weights: np.ndarray) -> ValueAndInfluence:
    normalized_weights = weights / weights.sum()
    mean = float((normalized_weights * values).sum())
    return mean, normalized_weights * (values - mean)


def _compute_placements(
    scores: np.ndarray, reference: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the weighted fraction of `reference` below each score. A tie counts as half."""
    order = np.argsort(reference)
    cumulative = np.concatenate([[0], np.cumsum(weights[order])]) / weights.sum()
    left = np.searchsorted(reference[order], scores, "left")
    right = np.searchsorted(reference[order], scores, "right")
    return (cumulative[left] + cumulative[right]) / 2
