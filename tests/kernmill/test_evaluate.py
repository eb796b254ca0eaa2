"""Evaluation on new rows through the CLI, the client and an estimator."""

import json
import re

import pytest
from typer.testing import CliRunner

import kernmill
from kernmill.cli import cli

SPEC = {"kernels": [{"type": "stump"}], "C": 1}


def test_cli_prints_metrics_and_drift_and_exits_with_4_on_a_failed_check(client, customers):
    model_id = client.train(customers(0), target="churn", **SPEC)["id"]
    dataset_count, rows = len(list(client.datasets())), customers(1)
    rows.to_csv("same.csv", index=False)
    rows.assign(spend=rows["spend"] + 50).to_csv("shifted.csv", index=False)
    rows.drop(columns="churn").to_csv("unlabeled.csv", index=False)

    def run_checks(file, *options):
        checks = ["--max-drift", "0.2", "--fail-if-worse"]
        return CliRunner().invoke(cli, ["evaluate", model_id, file, *checks, *options])

    same, shifted = run_checks("same.csv", "--json"), run_checks("shifted.csv")
    assert (same.exit_code, json.loads(same.stdout)["metrics"]["rows"]) == (0, 150)
    assert shifted.exit_code == 4
    assert re.search(r"accuracy +0\.\d+ \(95%.*\) +(0\.9\d*|1) \(95%", shifted.stdout)
    assert re.search(r"\nspend +number +0\.[45]", shifted.stdout)
    assert "in spend" in shifted.stderr and "accuracy is worse" in shifted.stderr
    unlabeled = run_checks("unlabeled.csv")
    assert unlabeled.exit_code == 4 and "needs metrics" in unlabeled.stderr
    assert len(list(client.datasets())) == dataset_count


def test_estimator_measures_drift(customers):
    X = customers(0)
    estimator = kernmill.KernelClassifier(**SPEC).fit(X, X.pop("churn"))
    first, *others = estimator.measure_drift(customers(1).drop(columns="churn").assign(plan="pro"))
    assert (first["column"], first["distance"]) == ("plan", pytest.approx(0.5, abs=0.1))
    assert [item["distance"] for item in others] == [0, 0]
