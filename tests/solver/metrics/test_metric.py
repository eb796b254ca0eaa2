from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics

from kernmill_solver.metrics.registry import METRICS, select_default_metric
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.targets.targets import Targets


def make_classification_predictions(rng, n_rows, n_classes, weighted=False):
    labels = rng.choice(n_classes, n_rows, p=softmax(np.linspace(1, 0, n_classes)))
    scores = rng.normal(size=(n_rows, n_classes)) + 1.5 * np.eye(n_classes)[labels]
    weights = rng.uniform(0.5, 2, n_rows) if weighted else np.ones(n_rows)
    y_true = Targets("classification", labels, n_classes, weights)
    return y_true, EncodedPrediction(scores.argmax(axis=1), scores, softmax(scores, axis=1))


def make_regression_predictions(rng, n_rows):
    values = rng.normal(10, size=n_rows)
    predicted = 3 + 0.7 * values + rng.normal(0, 0.5, n_rows)
    weights = rng.uniform(0.5, 2, n_rows)
    return Targets("regression", values, 0, weights), EncodedPrediction(predicted, predicted)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_classification_metrics_match_scikit_learn(n_classes):
    rng = np.random.default_rng(0)
    y_true, y_pred = make_classification_predictions(rng, 300, n_classes, weighted=True)
    y, predicted, probabilities = y_true.values, y_pred.predicted, y_pred.probabilities
    weighted = {"sample_weight": y_true.weights}
    averaged = weighted | {"average": "binary" if n_classes == 2 else "macro"}
    y_score = probabilities[:, 1] if n_classes == 2 else probabilities
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(y, predicted, **weighted),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(y, predicted, **weighted),
        "f1": sklearn_metrics.f1_score(y, predicted, **averaged),
        "precision": sklearn_metrics.precision_score(y, predicted, **averaged),
        "recall": sklearn_metrics.recall_score(y, predicted, **averaged),
        "roc_auc": sklearn_metrics.roc_auc_score(y, y_score, multi_class="ovr", **weighted),
        "average_precision": sklearn_metrics.average_precision_score(y, y_score, **weighted),
        "log_loss": sklearn_metrics.log_loss(y, probabilities, **weighted),
    }
    actual = {name: METRICS[name].compute_estimate(y_true, y_pred).value for name in expected}
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("name", ["f1", "precision", "recall", "average_precision"])
def test_binary_metrics_refer_to_positive_class(name):
    y_true, y_pred = make_classification_predictions(np.random.default_rng(0), 300, 2)
    scores = (y_pred.scores[:, 1] - y_pred.scores[:, 0]).round(1)  # Rounding makes ties.
    estimate = METRICS[name].compute_estimate(
        replace(y_true, positive_index=0), EncodedPrediction(y_pred.predicted, scores)
    )
    outputs = -scores if name == "average_precision" else y_pred.predicted
    reference = getattr(sklearn_metrics, f"{name}_score")
    assert estimate.value == pytest.approx(reference(y_true.values, outputs, pos_label=0))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("rmse", sklearn_metrics.root_mean_squared_error),
        ("mae", sklearn_metrics.mean_absolute_error),
        ("mape", sklearn_metrics.mean_absolute_percentage_error),
    ],
)
def test_regression_metrics_match_scikit_learn(name, reference):
    y_true, y_pred = make_regression_predictions(np.random.default_rng(0), 300)
    expected = reference(y_true.values, y_pred.predicted, sample_weight=y_true.weights)
    assert METRICS[name].compute_estimate(y_true, y_pred).value == pytest.approx(expected)


@pytest.mark.parametrize("name", [name for name in METRICS if name != "inlier_rate"])
def test_confidence_intervals_have_nominal_coverage(name):
    rng, metric = np.random.default_rng(1), METRICS[name]

    def estimate_on_sample(n_rows):
        if metric.task == "regression":
            return metric.compute_estimate(*make_regression_predictions(rng, n_rows))
        return metric.compute_estimate(
            *make_classification_predictions(rng, n_rows, 3, weighted=True)
        )

    true_value = estimate_on_sample(100_000).value
    intervals = np.array([estimate_on_sample(300).compute_interval() for _ in range(250)])
    coverage = np.mean((intervals[:, 0] <= true_value) & (true_value <= intervals[:, 1]))
    assert 0.90 <= coverage <= 0.99


def test_duplicate_rows_within_group_do_not_narrow_interval():
    y_true, y_pred = make_classification_predictions(np.random.default_rng(2), 100, 2)
    rows = np.repeat(np.arange(100), 5)
    repeated_true = Targets("classification", y_true.values[rows], 2, np.ones(500), groups=rows)
    repeated_pred = EncodedPrediction(y_pred.predicted[rows], y_pred.scores[rows])
    accuracy = METRICS["accuracy"]
    expected = accuracy.compute_estimate(y_true, y_pred).compute_interval()
    assert accuracy.compute_estimate(
        repeated_true, repeated_pred
    ).compute_interval() == pytest.approx(expected)


def test_perfect_accuracy_on_few_rows_has_wide_interval():
    labels = np.arange(10) % 2
    y_true = Targets("classification", labels, 2, np.ones(10))
    low, high = (
        METRICS["accuracy"]
        .compute_estimate(y_true, EncodedPrediction(labels, labels - 0.5))
        .compute_interval()
    )
    assert low < 0.75
    assert high == pytest.approx(1)


@pytest.mark.parametrize(("n_positive", "expected"), [(40, "accuracy"), (10, "balanced_accuracy")])
def test_default_metric_depends_on_class_balance(n_positive, expected):
    labels = (np.arange(100) < n_positive).astype(int)
    targets = Targets("classification", labels, 2, np.ones(100))
    assert select_default_metric(targets, balanced=False) == expected
