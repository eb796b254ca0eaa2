"""The positive class, thresholds, time and intervals, through each user interface."""

import io
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from typer.testing import CliRunner

import kernmill
from kernmill.cli import cli

STUMP_SPEC = {"kernels": [{"type": "stump"}], "C": 1}


def run_cli(command_line, code=0):
    result = CliRunner().invoke(cli, command_line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def test_gated_summary_leads_with_holdout_and_names_decision(client, customers):
    for seed, name in enumerate(["train.csv", "holdout.csv"]):
        customers(seed).assign(week=np.arange(150) // 3 + 50 * seed).to_csv(name, index=False)
    Path("spec.json").write_text(json.dumps(STUMP_SPEC))
    train = "train train.csv --target churn --spec spec.json --ignore week"
    summary = run_cli(
        f"{train} --time week --positive-class no --threshold costs=1,3"
        " --promote decided --holdout holdout.csv"
    )
    assert (
        summary.index("Holdout recall")
        < summary.index("Detectable margin")
        < summary.index("Model")
    )
    assert re.search(r"Positive class +no, predicted above", summary)
    assert "forwards by week" in summary
    costs = {"false_positive": 1, "false_negative": 3}
    assert client.model("decided")["spec"]["decision_threshold"] == {"costs": costs}
    for text, rule in [
        ("0.3", 0.3),
        ("f1", {"metric": "f1"}),
        ("min_recall=0.8", {"min_recall": 0.8}),
    ]:
        plan = json.loads(run_cli(f"{train} --shuffle --threshold {text} --dry-run --json"))
        assert (plan["spec"]["decision_threshold"], plan["spec"]["time"]) == (rule, False)
    run_cli(f"{train} --threshold costs=1", code=2)
    with pytest.raises(kernmill.KernmillError, match="intervals are for regression"):
        client.predict("decided", "holdout.csv", coverage=0.9)


def test_intervals_are_equal_in_every_output(client, customers):
    frame = customers(0)[["tenure", "spend"]]
    model_id = client.train(frame, target="spend", **STUMP_SPEC)["id"]
    rows = [[3], [20], [55]]
    Path("new.csv").write_text("tenure\n3\n20\n55\n")
    response = client.predict(model_id, rows, coverage=0.8)
    expected = np.array(response["intervals"])
    assert (expected[:, 0] < response["predictions"]).all()
    assert "intervals" not in client.predict(model_id, rows)
    marked = client.predict(model_id, [["x"], [3]], coverage=0.8, mark_invalid=True)
    assert marked["intervals"] == [None, pytest.approx(expected[0])]
    table = pd.read_csv(io.StringIO(run_cli(f"predict {model_id} new.csv --coverage 0.8")))
    client.export(model_id, "model.kernmill")
    run_cli(f"models export {model_id} model.onnx --coverage 0.8")
    estimator = kernmill.KernelRegressor(**STUMP_SPEC, intervals=True)
    estimator.fit(frame[["tenure"]], frame["spend"])
    for actual in (
        table[["lower", "upper"]],
        kernmill.load("model.kernmill").predict(rows, coverage=0.8).intervals,
        onnxruntime.InferenceSession("model.onnx").run(["intervals"], {"input": np.double(rows)})[
            0
        ],
        estimator.predict_interval(pd.read_csv("new.csv"), 0.8),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
    for coverage in (90, 0.999):
        with pytest.raises(kernmill.KernmillError, match="coverage"):
            client.predict(model_id, rows, coverage=coverage)


def test_classifier_predicts_positive_class_above_threshold(customers):
    frame = customers(0)
    X, y = frame[["tenure", "spend"]], frame["churn"]
    estimator = kernmill.KernelClassifier(
        "gaussian", C=1, positive_class="no", decision_threshold=0.05, time="tenure"
    ).fit(X, y)
    assert (estimator.positive_class_, estimator.spec_["time"]) == ("no", "tenure")
    assert estimator.decision_threshold_ == pytest.approx(0.05)
    is_flagged = estimator.predict(X) == "no"
    assert np.array_equal(is_flagged, estimator.predict_proba(X)[:, 0] > 0.05)
    assert is_flagged.sum() > (estimator.decision_function(X) < 0).sum()
