"""The promotion gate: decide on a holdout whether a new model may replace the current one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernmill_solver.common.types import Matrix
from kernmill_solver.evaluation.baselines import predict_constant
from kernmill_solver.evaluation.leakage import (
    find_leaked_rows,
    find_shared_ids,
    find_target_leakage_warning,
    format_row_numbers,
    has_rounded_copies,
)
from kernmill_solver.kernels.cpu.fingerprints import hash_rows
from kernmill_solver.metrics.metric import CONFIDENCE_LEVEL, Metric
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.metrics.report import compute_metric_scores
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.model.model import Model
from kernmill_solver.spec import BoundedThreshold
from kernmill_solver.tables import Table
from kernmill_solver.targets.labeled_table import LabeledTable, read_holdout_targets, read_row_ids
from kernmill_solver.targets.labels import find_label_indices
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.targets.targets import Targets
from kernmill_solver.targets.time_order import find_later_rows
from kernmill_solver.training_data.views import TableLoader, align_holdout

_HOLDOUT_FIELD = "promote.dataset"
_MIN_ROWS_AFTER_EXCLUSION = 10
# A constant prediction can score well on these, so its comparison uses balanced accuracy.
_SINGLE_CLASS_METRICS = ("precision", "recall", "f1")


@dataclass(frozen=True)
class GateResult:
    """The gate's decision, and the measurements behind it.

    Attributes
    ----------
    verdict : {"first", "better", "worse", "inconclusive"}
        The result of the paired test against the current model.
    rejection_reason : str or None
        The first requirement that the new model fails, or None if it passes.
    metric : str
        The name of the metric of `new_value`, `current_value` and `difference`.
    row_count, excluded_row_count : int
        The numbers of holdout rows that were scored, and that were excluded as leaked.
    margin, min_value : float
        As given to `evaluate_gate`.
    warnings : list of str
    new_value, current_value : float or None
        The metric's value for each model.
    difference : float or None
        Positive in the new model's favor, also for an error metric.
    interval : list of float or None
        The confidence interval of `difference`.
    baseline : dict or None
        The paired test against a constant prediction, which is run if `min_value` is None.
    scores : dict or None
        Every metric of the new model on the holdout, with its interval.
    positive_class : label or None
        The class that precision, recall and F1 refer to, for both models.
    detectable_margin : float or None
        The smallest difference that this holdout can show: the half-width of `interval`, or with
        no current model, of the new model's own interval.
    """

    verdict: str
    rejection_reason: str | None
    metric: str
    row_count: int
    excluded_row_count: int
    margin: float
    min_value: float | None
    warnings: list[str]
    new_value: float | None = None
    current_value: float | None = None
    difference: float | None = None
    interval: list[float] | None = None
    baseline: dict[str, Any] | None = None
    scores: dict[str, Any] | None = None
    positive_class: Any = None
    detectable_margin: float | None = None

    @property
    def passes(self) -> bool:
        return self.rejection_reason is None

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "passes": self.passes,
            "reason": self.rejection_reason,
            "metric": self.metric,
            "rows": self.row_count,
            "excluded_rows": self.excluded_row_count,
            "margin": self.margin,
            "min_value": self.min_value,
            "warnings": self.warnings,
            "new": self.new_value,
            "current": self.current_value,
            "difference": self.difference,
            "interval": self.interval,
            "confidence": CONFIDENCE_LEVEL,
            "baseline": self.baseline,
            "scores": self.scores,
            "positive_class": self.positive_class,
            "detectable_margin": self.detectable_margin,
        }


def evaluate_gate(
    new_model: Model,
    current_model: Model | None,
    holdout_table: Table,
    metric_name: str | None = None,
    margin: float = 0.0,
    load_table: TableLoader | None = None,
    min_value: float | None = None,
) -> GateResult:
    """Score both models on the holdout rows that neither was trained on, and apply the gate.

    Parameters
    ----------
    new_model : Model
    current_model : Model or None
        The model that the alias serves, or None for a first promotion.
    holdout_table : Table
    metric_name : str, optional
        By default, the new model's search metric.
    margin : float
        The new model must be shown to be less than `margin` worse than the current model.
    load_table : callable, optional
        Loads the datasets of the models' joined views by id.
    min_value : float, optional
        The worst acceptable value of the metric. By default, the new model must instead be shown
        to beat a constant prediction.

    Returns
    -------
    GateResult

    Raises
    ------
    InputError
        If the models cannot be compared on `holdout_table`.
    """
    _check_comparable(new_model, current_model)
    models = {"new": new_model} | ({} if current_model is None else {"current": current_model})
    metric = METRICS[metric_name or str(new_model.spec.search.metric)]
    aligned = {
        role: align_holdout(holdout_table, model.spec, model.schema, load_table, _HOLDOUT_FIELD)
        for role, model in models.items()
    }
    labels = _merge_class_labels(new_model, current_model)
    holdout = read_holdout_targets(aligned["new"].table, new_model.spec, labels, _HOLDOUT_FIELD)

    outcomes, warnings = {}, list(holdout.warnings)
    is_leaked = np.zeros(len(holdout.targets), bool)
    for role, model in models.items():
        table, _, view_warnings = aligned[role]
        outcomes[role], leak_mask, leak_warnings = _predict(model, role, table, holdout)
        is_leaked |= leak_mask
        warnings += [f"For the {role} model: {warning}" for warning in view_warnings]
        warnings += leak_warnings
    scored_indices = np.flatnonzero(~is_leaked)
    result = GateResult(
        verdict="inconclusive",
        rejection_reason=None,
        metric=metric.name,
        row_count=len(scored_indices),
        excluded_row_count=int(is_leaked.sum()),
        margin=margin,
        min_value=min_value,
        warnings=warnings,
        positive_class=new_model.positive_class if len(labels) == 2 else None,
    )
    y_true = holdout.targets.take(scored_indices)
    has_probabilities = all(model.spec.probability for model in models.values())
    metric.check_defined(holdout.targets, has_probabilities, "promote.metric")
    if is_leaked.any() and (
        len(y_true) < _MIN_ROWS_AFTER_EXCLUSION or metric.find_undefined_reason(y_true)
    ):
        reason = (
            f"{result.excluded_row_count:,} of the {len(is_leaked):,} holdout rows are training "
            f"rows, and the rest are too few to measure {metric.name}. Hold out rows that neither "
            "model was trained on."
        )
        return replace(result, rejection_reason=reason)
    if current_model is not None:
        # Missing features lower the current model's score, which would let a worse model pass.
        is_incomplete = aligned["current"].missing_view_counts > aligned["new"].missing_view_counts
        if incomplete_count := is_incomplete[holdout.row_numbers[scored_indices] - 1].sum():
            reason = (
                f"A view of the current model has no row for {incomplete_count:,} of the "
                f"{len(y_true):,} scored holdout rows, so the comparison would favor the new "
                "model. Add the view's columns to the holdout, or set the alias directly."
            )
            return replace(result, rejection_reason=reason)

    outcomes = {role: _select_rows(outcome, scored_indices) for role, outcome in outcomes.items()}
    new_estimate = metric.compute_estimate(y_true, outcomes["new"])
    scores = compute_metric_scores(y_true, outcomes["new"])
    result = replace(result, verdict="first", new_value=new_estimate.value, scores=scores)
    if min_value is None:
        result = replace(result, baseline=_compare_with_baseline(metric, y_true, outcomes["new"]))
    if current_model is not None:
        current_estimate = metric.compute_estimate(y_true, outcomes["current"])
        comparison = new_estimate.compare_with(current_estimate)
        result = replace(
            result,
            verdict=comparison.verdict,
            current_value=current_estimate.value,
            difference=comparison.difference,
            interval=comparison.interval,
        )
    low, high = result.interval or new_estimate.compute_interval()
    result = replace(result, detectable_margin=(high - low) / 2)
    predicts_one_class = (
        y_true.task == "classification" and len(np.unique(outcomes["new"].predicted)) == 1
    )
    return replace(
        result, rejection_reason=_find_rejection_reason(result, new_model, predicts_one_class)
    )


def _find_rejection_reason(
    result: GateResult, new_model: Model, predicts_one_class: bool
) -> str | None:
    """Each condition is written so that a NaN fails it."""
    leakage_warning = find_target_leakage_warning(new_model.metadata.warnings)
    if leakage_warning is not None:
        return (
            f"The new model has a target-leakage warning: {leakage_warning} To serve this model "
            "regardless, set the alias directly."
        )
    # The inequality is strict, so that at margin 0 only the verdict `better` passes.
    if result.interval is not None and not result.interval[0] > -result.margin:
        return "The new model was not shown to be better, or to be within the margin."
    if result.min_value is not None and result.new_value is not None:
        sign = METRICS[result.metric].sign
        if not sign * result.new_value >= sign * result.min_value:
            return (
                f"The new model's {result.metric} is {result.new_value:.6g}, and `min_value` "
                f"requires at {'least' if sign > 0 else 'most'} {result.min_value:g}."
            )
    if reason := _find_missed_threshold_bound(result, new_model):
        return reason
    if result.baseline is not None and result.baseline["verdict"] != "better":
        return (
            "The new model was not shown to beat the baseline, a constant prediction whose "
            f"{result.baseline['metric']} is {result.baseline['value']:.4g}. Improve the model, "
            "hold out more rows, or set `promote.min_value`."
        )
    # A ranking metric can beat the baseline although the labels are those of the baseline.
    if result.min_value is None and predicts_one_class:
        return (
            "The new model predicts the same class for every holdout row. Improve the model, or "
            "set `promote.min_value` if only its scores are used."
        )
    return None


def _find_missed_threshold_bound(result: GateResult, new_model: Model) -> str | None:
    """Describe a minimum of `decision_threshold` that the holdout shows the model to miss."""
    rule = new_model.spec.decision_threshold
    if not isinstance(rule, BoundedThreshold) or result.positive_class is None:
        return None
    score = (result.scores or {}).get(rule.metric)
    if score is None or score["interval"][1] >= rule.minimum:
        return None
    return (
        f"The new model's {rule.metric} is {score['value']:.3g}, which is significantly below the "
        f"{rule.minimum:g} that its `decision_threshold` requires."
    )


def _compare_with_baseline(
    metric: Metric, y_true: Targets, outcome: EncodedPrediction
) -> dict[str, Any]:
    """Run the paired test against the constant prediction that is best on `y_true`."""
    if metric.name in _SINGLE_CLASS_METRICS:
        metric = METRICS["balanced_accuracy"]
    if metric.name in ("mae", "mape"):
        weights = y_true.weights / (np.abs(y_true.values) if metric.name == "mape" else 1)
        median = np.quantile(y_true.values, 0.5, weights=weights, method="inverted_cdf")
        y_pred = np.full(len(y_true), median)
        baseline_outcome = EncodedPrediction(y_pred, y_pred)
    else:
        baseline_outcome = predict_constant(y_true, len(y_true))
    baseline_estimate = metric.compute_estimate(y_true, baseline_outcome)
    comparison = metric.compute_estimate(y_true, outcome).compare_with(baseline_estimate)
    return {"metric": metric.name, "value": baseline_estimate.value, **comparison.to_json()}


def _check_comparable(new_model: Model, current_model: Model | None) -> None:
    if new_model.task == "one_class":
        raise make_spec_error(
            "promote", "one_class has no labels to gate on. Set the alias directly."
        )
    if current_model is None:
        return
    if (current_model.task, current_model.spec.target) != (new_model.task, new_model.spec.target):
        raise make_spec_error(
            "promote.alias",
            f'its model is for {current_model.task} of "{current_model.spec.target}", and the new '
            f'one for {new_model.task} of "{new_model.spec.target}". Use another alias.',
        )


def _merge_class_labels(new_model: Model, current_model: Model | None) -> list[Any]:
    """Return the new model's classes, followed by those that only the current model has."""
    new_labels = new_model.classes or []
    current_labels = (current_model and current_model.classes) or []
    indexed_labels = zip(
        current_labels, find_label_indices(current_labels, new_labels), strict=True
    )
    return new_labels + [label for label, index in indexed_labels if index == len(new_labels)]


def _predict(
    model: Model, role: str, table: Table, holdout: LabeledTable
) -> tuple[EncodedPrediction, np.ndarray, list[str]]:
    """Return predictions for `holdout`, a mask of its rows that `model` trained on, and warnings.

    `table` is the whole holdout in the model's schema, including the rows that have no target.
    """
    row_indices = holdout.row_numbers - 1
    X, _ = model.predictor.features.transform(table.take(row_indices))
    is_later = find_later_rows(table, model.spec, model.metadata.last_time)[row_indices]
    X_earlier = X[np.flatnonzero(~is_later)] if is_later.any() else X
    if not is_later.all() and _has_rounded_support_vectors(model, X_earlier):
        raise make_spec_error(
            _HOLDOUT_FIELD,
            f"it has training rows of the {role} model with rounded values, which cannot all be "
            "identified and excluded. Hold out rows that neither model was trained on.",
        )
    ids = read_row_ids(table, model.spec.id)
    is_leaked = find_leaked_rows(X, model.row_hashes)
    is_leaked |= np.isin(row_indices, find_shared_ids(ids, model.id_hashes))
    is_leaked &= ~is_later
    warnings = []
    if is_leaked.any():
        warnings.append(
            f"{is_leaked.sum():,} of {len(is_leaked):,} holdout rows repeat a row that the {role} "
            "model trained on, and were excluded: rows "
            f"{format_row_numbers(holdout.row_numbers[is_leaked])}."
        )
    if model.spec.id is not None and not ids:
        warnings.append(f"The holdout has no ids to check against those of the {role} model.")
    return (
        _align_classes(model.predictor.predict_encoded(X), model, holdout.labels),
        is_leaked,
        warnings,
    )


def _has_rounded_support_vectors(model: Model, X: Matrix) -> bool:
    encoder, support = model.predictor.features.encoder, model.predictor.machine.support
    if encoder is None or not model.spec.rounds_training_rows:
        return has_rounded_copies(X, support)
    # In the other generated columns, a support vector may differ from its own row's encoding.
    is_indicator = [output.is_indicator for output in encoder.generated_columns]
    columns = np.flatnonzero([True] * len(encoder.numeric_features) + is_indicator)
    rows = np.flatnonzero(~np.isin(hash_rows(X), model.row_hashes))
    return has_rounded_copies(X[rows][:, columns], support[:, columns], is_on_grid=True)


def _select_rows(outcome: EncodedPrediction, row_indices: np.ndarray) -> EncodedPrediction:
    probabilities = None if outcome.probabilities is None else outcome.probabilities[row_indices]
    return EncodedPrediction(
        outcome.predicted[row_indices], outcome.scores[row_indices], probabilities
    )


def _align_classes(
    outcome: EncodedPrediction, model: Model, labels: list[Any]
) -> EncodedPrediction:
    """Reindex `outcome` by `labels`, which may include classes that `model` does not have."""
    class_indices = find_label_indices(model.classes or [], labels)
    if np.array_equal(class_indices, np.arange(len(labels))):
        return outcome

    def expand_columns(columns: np.ndarray, fill_value: float) -> np.ndarray:
        expanded = np.full((len(columns), len(labels)), fill_value, np.float64)
        expanded[:, class_indices] = columns
        return expanded

    scores, probabilities = outcome.scores, outcome.probabilities
    if scores.ndim == 1:
        scores = np.stack([-scores, scores], axis=1)
    return EncodedPrediction(
        class_indices[outcome.predicted],
        expand_columns(scores, scores.min() - 1),
        None if probabilities is None else expand_columns(probabilities, 0),
    )
