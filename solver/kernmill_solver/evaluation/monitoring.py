"""Evaluation of a trained model on new rows, with or without labels."""

from typing import Any

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.evaluation.drift import measure_drift
from kernmill_solver.evaluation.leakage import find_leaked_rows
from kernmill_solver.kernels.normalization import sample_row_indices
from kernmill_solver.kernels.operator import CancellationCheck, skip_cancellation_check
from kernmill_solver.metrics.metric import PairedComparison
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.metrics.report import build_metrics_report
from kernmill_solver.model.model import MAX_BATCH_CELLS, Model
from kernmill_solver.tables import Table
from kernmill_solver.targets.labeled_table import LabeledTable, read_holdout_targets

_MIN_DRIFT_ROWS, _MAX_DRIFT_ROWS = 400, 10_000
# With fewer rows, the normal approximation that separates drift from noise does not hold.
_MIN_COMPARED_ROWS = 20


def evaluate_model(
    model: Model, table: Table, check_cancelled: CancellationCheck = skip_cancellation_check
) -> dict[str, Any]:
    """Score `model` on the rows of `table` that have a target, and measure each column's drift.

    Parameters
    ----------
    model : Model
    table : Table
        Rows with the model's schema.
    check_cancelled : callable, optional
        Called between steps. It cancels by raising.

    Returns
    -------
    dict
        `rows`, `metrics`, `training_metrics`, `change`, `drift` and `warnings`, as
        docs/monitoring.md describes them.
    """
    data = read_labeled_rows(model, table)
    drift, warnings = compare_with_training_rows(model, table, check_cancelled)
    metrics = change = None
    if data is not None:
        y_pred, prediction_warnings = model.predict_encoded(data.table)
        report, report_warnings = build_metrics_report(
            data.targets, y_pred, {}, model.spec.search.metric, data.labels
        )
        metrics = {"method": "holdout", "rows": len(data.targets), "folds": 1} | report
        warnings += data.warnings + prediction_warnings + report_warnings
        if model.task == "classification" and np.ptp(data.targets.values) == 0:
            warnings.append("The change is not measured, because the rows have only one class.")
        elif model.spec.search.metric in (None, report["metric"]):
            change = _compare_metrics(metrics, model.metadata.metrics)
    return {
        "rows": table.n_rows,
        "metrics": metrics,
        "training_metrics": model.metadata.metrics,
        "change": change,
        "drift": drift,
        "warnings": list(dict.fromkeys(warnings)),
    }


def read_labeled_rows(model: Model, table: Table) -> LabeledTable | None:
    """Return the rows that can be scored, or None if the model needs a target and none has one."""
    if not table.n_rows:
        raise InputError("There are no rows to evaluate.")
    target = str(model.schema.target)
    has_targets = target in table.schema and not np.isnan(table.get_column(target)).all()
    if model.task != "one_class" and not has_targets:
        return None
    return read_holdout_targets(table, model.spec, model.metadata.labels, "dataset")


def compare_with_training_rows(
    model: Model, table: Table, check_cancelled: CancellationCheck = skip_cancellation_check
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the drift of each column in a sample of `table`, and warnings about those rows."""
    features, training_sample = model.predictor.features, model.explanation_data.sample
    encoder = features.encoder
    if encoder is None:
        return [], ["Drift is not measured, because the model reads only precomputed kernels."]
    width = table.matrix.size // max(1, table.n_rows) if encoder.is_sparse else features.width
    max_rows = int(np.clip(MAX_BATCH_CELLS // max(1, width), _MIN_DRIFT_ROWS, _MAX_DRIFT_ROWS))
    table = table.take(sample_row_indices(table.n_rows, max_rows))
    X, encoding_warnings = features.transform(table)
    warnings = table.warnings + encoding_warnings
    if len(model.row_hashes) and (is_leaked := find_leaked_rows(X, model.row_hashes)).any():
        warnings.append(
            f"The model was trained on {100 * is_leaked.mean():.3g}% of these rows, so the metrics "
            "are optimistic and drift is understated."
        )
    if training_sample is None:
        reason = "the model file has no sample of its training rows. Train the model again"
    elif min(table.n_rows, training_sample.shape[0]) < _MIN_COMPARED_ROWS:
        reason = f"it needs at least {_MIN_COMPARED_ROWS} new rows and as many training rows"
    else:
        return measure_drift(encoder, training_sample, table, X, check_cancelled), warnings
    return [], [f"Drift is not measured, because {reason}.", *warnings]


def _compare_metrics(
    metrics: dict[str, Any], training_metrics: dict[str, Any] | None
) -> dict[str, Any] | None:
    """Compare the primary metric on two independent samples, by Newcombe's method."""
    name, value, (low, high) = metrics["metric"], metrics["value"], metrics["interval"]
    try:  # A model file's metrics are not validated.
        training = (training_metrics or {})["scores"][name]
        training_value, training_low, training_high = map(
            float, (training["value"], *training["interval"])
        )
    except (LookupError, TypeError, ValueError):
        return None
    rise, sign = value - training_value, METRICS[name].sign
    bounds = (
        rise - float(np.hypot(value - low, training_high - training_value)),
        rise + float(np.hypot(high - value, training_value - training_low)),
    )
    comparison = PairedComparison(sign * rise, sorted(sign * bound for bound in bounds))
    return {"metric": name, **comparison.to_json()}
