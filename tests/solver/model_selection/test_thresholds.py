"""The positive class and the decision threshold, checked on fresh rows of known distributions."""

import io

import numpy as np
import onnxruntime
import pytest
from scipy.stats import norm

from kernmill_solver.common.errors import InputError
from kernmill_solver.evaluation.gate import evaluate_gate
from kernmill_solver.metrics.diagnostics import compute_diagnostics
from kernmill_solver.model.model import Model
from kernmill_solver.model_selection.calibration import fit_class_decision
from kernmill_solver.onnx_export.export import export_to_onnx
from kernmill_solver.spec import parse_spec
from kernmill_solver.targets.targets import Targets
from kernmill_solver.training_data.resolved_job import resolve_job
from tests.solver.local_jobs import LocalJobs, has_warning, make_binary_blobs, make_frame
from tests.solver.model.helpers import serialize_model

LINEAR = {"kernels": [{"type": "linear"}], "C": 1, "loss": "logistic"}
PREVALENCE, SEPARATION = 0.05, 2.5


def simulate_threshold(rule, seed, positive_index=1, n_rows=3000):
    """Select a threshold on normal scores, and return its exact true and false positive rates."""
    rng, sign = np.random.default_rng(seed), 1 if positive_index else -1
    is_positive = rng.random(n_rows) < PREVALENCE
    scores = sign * (rng.normal(size=n_rows) + SEPARATION * is_positive - 3)
    labels = np.where(is_positive, positive_index, 1 - positive_index)
    y_true = Targets("classification", labels, 2, np.ones(n_rows), positive_index=positive_index)
    threshold = parse_spec({"dataset": "main", "decision_threshold": rule}).decision_threshold
    decision, warnings = fit_class_decision(scores, y_true, threshold)
    assert not warnings
    return compute_rates(sign * decision.cutoff + 3)


def compute_rates(cutoff):
    return PREVALENCE * norm.sf(cutoff - SEPARATION), (1 - PREVALENCE) * norm.sf(cutoff)


@pytest.mark.parametrize("name", ["precision", "recall"])
def test_minimum_holds_on_fresh_rows_with_little_excess(name):
    hits, false_alarms = np.transpose(
        [simulate_threshold({f"min_{name}": 0.7}, seed, seed % 2) for seed in range(30)]
    )
    values = hits / (hits + false_alarms if name == "precision" else PREVALENCE)
    assert np.mean(values >= 0.7) >= 0.8
    assert 0.7 < values.mean() < 0.78


@pytest.mark.parametrize(
    ("rule", "compute_loss"),
    [
        ({"metric": "f1"}, lambda tp, fp: 1 - 2 * tp / (PREVALENCE + tp + fp)),
        ({"metric": "accuracy"}, lambda tp, fp: PREVALENCE - tp + fp),
        ({"metric": "balanced_accuracy"}, lambda tp, fp: 1 - tp / PREVALENCE + fp / 0.95),
        (
            {"costs": {"false_positive": 2, "false_negative": 16}},
            lambda tp, fp: 16 * (PREVALENCE - tp) + 2 * fp,
        ),
        (1 / 9, lambda tp, fp: 16 * (PREVALENCE - tp) + 2 * fp),
    ],
)
def test_optimized_threshold_is_near_bayes_optimum(rule, compute_loss):
    optimum = compute_loss(*compute_rates(np.linspace(0, 4, 400))).min()
    losses = [compute_loss(*simulate_threshold(rule, seed, seed % 2)) for seed in range(6)]
    assert np.mean(losses) < 1.04 * optimum


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["fraud", "legit"], "fraud"),
        (["stays", "leaves"], "stays"),
        ([0, 1], 1),
        ([-1, 1], 1),
        ([1, 2], 1),
        ([False, True], True),
        (["N", "Y"], "Y"),
    ],
)
def test_default_positive_class_is_affirmative_or_rarer_label(jobs, labels, expected):
    jobs.add_dataset("main", {"x": np.sqrt(np.arange(9)), "y": labels[:1] * 3 + labels[1:] * 6})
    assert resolve_job(jobs.build_spec(), jobs.load_table).spec.positive_class == expected


@pytest.fixture(scope="module")
def fraud_jobs(tmp_path_factory):
    jobs = LocalJobs(tmp_path_factory.mktemp("fraud"))
    for seed, (name, n_rows, separation) in enumerate(
        [("main", 1500, 2), ("fresh", 6000, 2), ("shifted", 2000, 1)]
    ):
        X, y = make_binary_blobs(n_rows, 3, separation, positive_fraction=0.08, seed=seed)
        jobs.add_dataset(name, make_frame(X, np.where(y == "yes", "fraud", "legit")))
    return jobs


def test_rare_class_is_tuned_for_and_named_in_reports(fraud_jobs):
    model, untuned = (fraud_jobs.train_model(**LINEAR, scale=name) for name in ("auto", "standard"))
    description, metrics = model.describe(), model.metadata.metrics
    assert description["spec"]["decision_threshold"] == {"metric": "f1"}
    assert untuned.spec.decision_threshold is None and untuned.predictor.decision.cutoff == 0
    assert description["positive_class"] == metrics["positive_class"] == "fraud"
    assert metrics["scores"]["recall"]["value"] == pytest.approx(metrics["per_class"][0]["recall"])
    (curve,) = compute_diagnostics(model)["classes"]
    assert curve["label"] == "fraud"
    expected = metrics["scores"]["average_precision"]["value"]
    assert curve["average_precision"] == pytest.approx(expected)
    gate = evaluate_gate(model, untuned, fraud_jobs.tables["fresh"], "recall").to_json()
    assert (gate["positive_class"], gate["verdict"]) == ("fraud", "better")
    assert gate["current"] < gate["new"] == gate["scores"]["recall"]["value"] < 0.8


def test_threshold_is_stored_exported_reproduced_and_gated(fraud_jobs):
    rule, fresh = {"min_recall": 0.8}, fraud_jobs.tables["fresh"]
    trained = fraud_jobs.train_model(**LINEAR, evaluate="none", decision_threshold=rule)
    model = Model.load(io.BytesIO(serialize_model(trained)))
    prediction = model.predict(fresh)
    is_flagged = prediction.predictions == "fraud"
    assert 0.8 <= is_flagged[fresh.decode_column("y") == "fraud"].mean() < 0.92
    assert np.array_equal(is_flagged, prediction.probabilities[:, 0] > model.decision_threshold)
    session = onnxruntime.InferenceSession(export_to_onnx(model))
    (exported,) = session.run(["predictions"], {"input": fresh.get_columns(model.columns)})
    assert exported.tolist() == prediction.predictions.tolist()
    assert fraud_jobs.train_model(**model.describe()["spec"]).threshold == model.threshold
    assert evaluate_gate(model, None, fresh).passes
    rejection = evaluate_gate(model, None, fraud_jobs.tables["shifted"]).rejection_reason
    assert "significantly below the 0.8" in rejection


def test_unreachable_minimum_gives_warning(fraud_jobs):
    model = fraud_jobs.train_model(
        **LINEAR, evaluate="none", decision_threshold={"min_precision": 1}
    )
    assert has_warning(model, "No threshold is shown to reach a precision of 1")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"positive_class": "Fraud"}, "positive_class: 'Fraud' is not among 'fraud', 'legit'"),
        ({"positive_class": 1, "target": "x0"}, "positive_class: it is for two classes"),
        ({"decision_threshold": 0.3, "probability": False}, "needs `probability`"),
        ({"decision_threshold": 30}, "decision_threshold: must be a probability"),
        ({"decision_threshold": {"metric": "recall"}}, "decision_threshold: must be"),
    ],
)
def test_invalid_settings_are_rejected(fraud_jobs, fields, message):
    with pytest.raises(InputError, match=message):
        fraud_jobs.check_job(**fields)


@pytest.mark.parametrize(
    ("positive_count", "search", "expected"),
    [(5, {}, "f1"), (95, {}, "balanced_accuracy"), (95, {"metric": "f1"}, "f1")],
)
def test_default_threshold_metric_is_f1_only_for_a_rare_positive_class(
    jobs, positive_count, search, expected
):
    x = np.arange(100)
    jobs.add_dataset("main", {"x": np.sin(x), "y": x < positive_count})
    job = resolve_job(jobs.build_spec(search=search), jobs.load_table)
    assert job.spec.decision_threshold.metric == expected
