"""The `metrics` document of a model, computed from held-out predictions."""

from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from kernmill_solver.metrics.metric import MetricEstimate
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.targets.targets import Targets

_RESIDUAL_QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)


def build_metrics_report(
    y_true: Targets,
    y_pred: EncodedPrediction,
    baseline_predictions: dict[str, EncodedPrediction],
    metric_name: str | None,
    labels: list[Any],
) -> tuple[dict[str, Any], list[str]]:
    """Compute every applicable metric, and compare the model with its baselines.

    Parameters
    ----------
    y_true : Targets
    y_pred : EncodedPrediction
    baseline_predictions : dict
        Predictions of other models on the same rows, by name. "baseline" is the constant predictor.
    metric_name : str or None
        The primary metric. If it is None or undefined, the first defined metric replaces it.
    labels : list
        The class labels.

    Returns
    -------
    report : dict
        A JSON document.
    warnings : list of str
    """
    estimates = _estimate_all_metrics(y_true, y_pred)
    warnings = []
    if metric_name not in estimates:
        fallback = next(iter(estimates))
        if metric_name is not None:
            warnings.append(
                f"{metric_name} is undefined on the scored rows, so {fallback} is reported."
            )
        metric_name = fallback
    primary = estimates[metric_name]
    report: dict[str, Any] = {
        "metric": metric_name,
        **primary.to_json(),
        "scores": _serialize_estimates(estimates),
    }
    comparisons = {}
    for name, predictions in baseline_predictions.items():
        estimate = primary.metric.compute_estimate(y_true, predictions)
        comparisons[name] = {"value": estimate.value, **primary.compare_with(estimate).to_json()}
    constant = comparisons.pop("baseline", None)
    if constant:
        name = "the mean" if y_true.task == "regression" else "the commonest class"
        scores = compute_metric_scores(y_true, baseline_predictions["baseline"])
        report["baseline"] = {"name": name, **constant, "scores": scores}
        if constant["verdict"] != "better":
            warnings.append(
                f"The model is not shown to beat always predicting {name} ({metric_name})."
            )
    report["comparisons"] = comparisons
    if y_true.task == "classification":
        report |= _summarize_classes(y_true, y_pred, labels)
    if y_true.task == "regression":
        report["residuals"] = _summarize_residuals(y_true.values - y_pred.predicted)
    return report, warnings


def compute_metric_scores(y_true: Targets, y_pred: EncodedPrediction) -> dict[str, Any]:
    """Return `{value, interval}` for each metric that is defined on `y_true`, by name."""
    return _serialize_estimates(_estimate_all_metrics(y_true, y_pred))


def _estimate_all_metrics(y_true: Targets, y_pred: EncodedPrediction) -> dict[str, MetricEstimate]:
    has_probabilities = y_pred.probabilities is not None
    return {
        metric.name: metric.compute_estimate(y_true, y_pred)
        for metric in METRICS.values()
        if not metric.find_undefined_reason(y_true, has_probabilities)
    }


def _serialize_estimates(estimates: dict[str, MetricEstimate]) -> dict[str, Any]:
    return {name: estimate.to_json() for name, estimate in estimates.items()}


def _summarize_classes(
    y_true: Targets, y_pred: EncodedPrediction, labels: list[Any]
) -> dict[str, Any]:
    classes = np.arange(y_true.n_classes)
    counts = confusion_matrix(y_true.values, y_pred.predicted, labels=classes)
    precision, recall, f1, _ = precision_recall_fscore_support(
        y_true.values,
        y_pred.predicted,
        labels=classes,
        sample_weight=y_true.weights,
        zero_division=0,
    )
    row_counts = counts.sum(axis=1)
    per_class = [
        {
            "label": label,
            "rows": int(row_counts[index]),
            "precision": float(precision[index]),
            "recall": float(recall[index]),
            "f1": float(f1[index]),
        }
        for index, label in enumerate(labels)
    ]
    return {
        "positive_class": labels[y_true.positive_index] if len(labels) == 2 else None,
        "confusion_matrix": counts.tolist(),
        "per_class": per_class,
    }


def _summarize_residuals(residuals: np.ndarray) -> dict[str, Any]:
    quantiles = np.quantile(residuals, _RESIDUAL_QUANTILES).tolist()
    return {
        "mean": float(residuals.mean()),
        "deviation": float(residuals.std()),
        "quantiles": dict(zip(map(str, _RESIDUAL_QUANTILES), quantiles, strict=True)),
    }
