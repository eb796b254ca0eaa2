"""Curves and histograms of held-out predictions, downsampled for plotting."""

from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix_at_thresholds

from kernmill_solver.metrics.influence import select_class_scores
from kernmill_solver.model.model import Model

MAX_CURVE_POINTS = 200
MAX_SCATTER_POINTS = 2000
N_CALIBRATION_BINS = 10
N_HISTOGRAM_BINS = 30


def compute_diagnostics(model: Model) -> dict[str, Any]:
    """Compute plot data from a model's stored held-out predictions. Row weights are ignored.

    Parameters
    ----------
    model : Model
        A model that was trained with evaluation.

    Returns
    -------
    dict
        A JSON document. A section that does not apply to the model's task is None.
    """
    predictions = model.held_out_predictions
    return {
        "rows": len(predictions["row"]),
        "classes": _compute_class_curves(model) if model.classes else None,
        "regression": _compute_residual_plots(predictions) if model.task == "regression" else None,
        "scores": _compute_histogram(predictions["score"]) if model.task == "one_class" else None,
    }


def _compute_class_curves(model: Model) -> list[dict[str, Any]]:
    """Return one-vs-rest curves, for the positive class or else for each class that has any."""
    predictions, labels = model.held_out_predictions, model.metadata.labels
    probabilities = predictions.get("probabilities")
    y_score = predictions["score"] if probabilities is None else probabilities
    entries = []
    for index in [model.positive_index] if len(labels) == 2 else range(len(labels)):
        is_positive = predictions["actual"] == index
        if not is_positive.any() or is_positive.all():
            continue
        scores = select_class_scores(y_score, index)
        calibration = None
        if probabilities is not None:
            calibration = _compute_calibration_curve(is_positive, scores)
        entries.append(
            {
                "label": labels[index],
                "rows": int(is_positive.sum()),
                **_compute_ranking_curves(is_positive, scores),
                "calibration": calibration,
            }
        )
    return entries


def _compute_ranking_curves(is_positive: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    _, false_positives, _, true_positives, _ = confusion_matrix_at_thresholds(is_positive, scores)
    # Both curves are straight over a run of thresholds that adds no true positive.
    adds_positive = np.diff(true_positives, prepend=0) > 0
    is_corner = adds_positive | np.append(adds_positive[1:], True)
    false_positives, true_positives = false_positives[is_corner], true_positives[is_corner]
    false_positive_rate = np.append(0, false_positives / false_positives[-1])
    recall = np.append(0, true_positives / true_positives[-1])
    precision = np.append(1, true_positives / (true_positives + false_positives))
    roc = {"false_positive_rate": false_positive_rate, "true_positive_rate": recall}
    precision_recall = {"recall": recall, "precision": precision}
    return {
        "roc_auc": float(np.trapezoid(recall, false_positive_rate)),
        "average_precision": float(np.diff(recall) @ precision[1:]),
        "roc": _sample_points(roc, MAX_CURVE_POINTS),
        "precision_recall": _sample_points(precision_recall, MAX_CURVE_POINTS),
    }


def _compute_calibration_curve(
    is_positive: np.ndarray, probabilities: np.ndarray
) -> dict[str, list[float]]:
    # scikit-learn's `calibration_curve` does not return the row count of each bin.
    bins = np.minimum(probabilities * N_CALIBRATION_BINS, N_CALIBRATION_BINS - 1).astype(np.intp)
    counts = np.bincount(bins)
    is_nonempty = counts > 0
    counts = counts[is_nonempty]
    return {
        "predicted": (np.bincount(bins, probabilities)[is_nonempty] / counts).tolist(),
        "observed": (np.bincount(bins, is_positive)[is_nonempty] / counts).tolist(),
        "rows": counts.tolist(),
    }


def _compute_residual_plots(predictions: dict[str, np.ndarray]) -> dict[str, Any]:
    points = {name: predictions[name] for name in ("row", "actual", "predicted")}
    return {
        "points": _sample_points(points, MAX_SCATTER_POINTS),
        "residuals": _compute_histogram(points["actual"] - points["predicted"]),
    }


def _compute_histogram(values: np.ndarray) -> dict[str, list[float]]:
    # With a bin count in place of edges, NumPy raises for an extremely narrow or wide range.
    values = np.clip(values.astype(float), -1e300, 1e300)
    low, high = values.min(), values.max()
    padding = 0.5 * (low == high)
    edges = np.linspace(low - padding, high + padding, N_HISTOGRAM_BINS + 1)
    counts, _ = np.histogram(values, edges)
    return {"edges": edges.tolist(), "rows": counts.tolist()}


def _sample_points(columns: dict[str, np.ndarray], max_points: int) -> dict[str, list[float]]:
    """Return evenly spaced entries of equal-length columns, including the first and the last."""
    length = len(next(iter(columns.values())))
    indices = np.linspace(0, length - 1, min(max_points, length)).round().astype(np.intp)
    return {name: values[indices].tolist() for name, values in columns.items()}
