"""Drift against distributions whose total variation distance is known, and metrics on new rows."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import kernmill
from kernmill_solver.evaluation.drift import _compare_numbers
from kernmill_solver.model.explanation_data import ExplanationData
from tests.solver.local_jobs import SINGLE_FIT, LocalJobs

WORDS = np.array([f"word{index}" for index in range(3000)])
WORD_RATES = 1 / np.arange(1, 3001) / (1 / np.arange(1, 3001)).sum()
LINEAR = {"kernels": [{"type": "linear"}], "C": 0.1}


def make_rows(seed, row_count=1000):
    rng = np.random.default_rng(seed)
    amount = rng.normal(size=row_count)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, row_count), "D")
    columns = {
        "amount": amount,
        "refund": np.where(rng.random(row_count) < 0.7, 0.123, rng.lognormal(0, 2, row_count)),
        "sparse": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
        "version": np.full(row_count, 2023),
        "plan": rng.choice(["basic", "pro", "team"], row_count, p=[0.6, 0.3, 0.1]),
        "shop": [f"shop-{index}" for index in rng.integers(0, 100, row_count)],
        "day": days.strftime("%Y-%m-%d"),
        "note": list(map(" ".join, rng.choice(WORDS, (row_count, 8), p=WORD_RATES))),
        "y": np.where(amount + rng.normal(size=row_count) > 0, "yes", "no"),
    }
    return pd.DataFrame(columns)


def train_local_model(directory, data, suffix="csv", **fields):
    jobs, file = LocalJobs(directory), io.BytesIO()
    jobs.add_dataset("main", data, suffix)
    jobs.train_model(**fields).save(file)
    file.seek(0)
    return kernmill.load(file)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    search = {"metric": "roc_auc", "folds": 2}
    options = {"scale": "robust", "search": search, "probability": False, "importance": False}
    return train_local_model(tmp_path_factory.mktemp("drift"), make_rows(0), **LINEAR, **options)


def get_distances(result):
    return {item["column"]: item["distance"] for item in result["drift"]}


@pytest.mark.parametrize("row_count", [100, 3000])
def test_fresh_rows_have_no_drift(model, row_count):
    result = model.evaluate(make_rows(4, row_count))
    assert get_distances(result) == dict.fromkeys(model.columns, 0)
    assert result["change"]["verdict"] == "inconclusive"


def test_distance_is_the_total_variation_for_every_column_type(model):
    rows, rng = make_rows(2, 2000).drop(columns="y"), np.random.default_rng(0)
    is_changed = rng.random(len(rows)) < 0.4
    rows["amount"] += 1
    rows.loc[is_changed, "version"] = 2024
    rows.loc[is_changed, "plan"] = "enterprise"
    rows.loc[is_changed, "shop"] = "new shop"
    rows.loc[is_changed, "day"] = "2025-06-01"
    rows.loc[is_changed, "note"] = "ganz andere Sprache hier"
    rows.loc[is_changed, "sparse"] = np.nan
    expected = dict.fromkeys(["version", "plan", "shop", "day", "note"], 0.4)
    expected |= {"amount": 2 * norm.cdf(0.5) - 1, "sparse": 0.4 * 0.9, "refund": 0}
    result = model.evaluate(rows)
    distances = get_distances(result)
    assert distances == pytest.approx(expected, abs=0.06)
    assert list(distances.values()) == sorted(distances.values(), reverse=True)
    assert (result["metrics"], result["change"]) == (None, None)
    (item,) = (item for item in result["drift"] if item["column"] == "sparse")
    assert item["missing_rate"] == rows["sparse"].isna().mean()
    assert item["training_missing_rate"] == pytest.approx(0.1, abs=0.03)
    assert not any(
        cell in json.dumps(result["drift"]) for cell in ("basic", "shop-", "word", "2023")
    )


@pytest.mark.parametrize("frequent_value", [-1, 1, 3])
def test_frequent_value_between_two_grid_points_is_not_drift(frequent_value):
    rng = np.random.default_rng(0)
    training_values, values = np.where(
        rng.random((2, 1000)) < 0.8, frequent_value, rng.integers(0, 40, (2, 1000))
    )
    assert _compare_numbers(2 * np.rint(training_values / 2), values).shrink(3) == 0


def test_metrics_use_the_labeled_rows_and_show_a_loss(model):
    rows = make_rows(3, 400)
    rows.loc[:149, "y"] = rows["y"][:150].sample(frac=1, random_state=0).to_numpy()
    rows.loc[300:, "y"] = None
    result = model.evaluate(rows)
    labeled = rows[:300]
    expected = roc_auc_score(labeled["y"] == "yes", model.predict(labeled).scores)
    assert (result["rows"], result["metrics"]["rows"]) == (400, 300)
    assert result["metrics"]["value"] == pytest.approx(expected)
    assert result["change"]["verdict"] == "worse"
    training_value = result["training_metrics"]["value"]
    assert result["change"]["difference"] == pytest.approx(expected - training_value)


def test_training_rows_cause_a_warning(model):
    assert "trained on 100% of these rows" in " ".join(model.evaluate(make_rows(0))["warnings"])


def test_missing_sample_and_few_rows_are_explained(model, monkeypatch):
    result = model.evaluate(make_rows(1, 5))
    assert not result["drift"] and "at least 20 new rows" in result["warnings"][0]
    monkeypatch.setattr(model, "explanation_data", ExplanationData())
    result = model.evaluate(make_rows(1, 50))
    assert not result["drift"] and "no sample of its training rows" in result["warnings"][0]
    assert result["metrics"]["rows"] == 50


def test_sparse_columns_are_measured_if_either_sample_uses_them(tmp_path):
    def format_libsvm(seed, suffix=""):
        rng = np.random.default_rng(seed)
        return "".join(
            f"{row % 2} 1:{rng.normal():.3f} {rng.integers(2, 5000)}:1{suffix * (row % 2)}\n"
            for row in range(400)
        )

    data = format_libsvm(0) + "0 5000:1\n"
    model = train_local_model(
        tmp_path, data, "libsvm", target=None, scale="none", **LINEAR, **SINGLE_FIT
    )
    (tmp_path / "new.libsvm").write_text(format_libsvm(1, " 5000:1"))
    distances = get_distances(model.evaluate(tmp_path / "new.libsvm"))
    assert distances == pytest.approx({"5000": 0.5, "1": 0}, abs=0.05)


@pytest.mark.parametrize("metric", ["roc_auc", "balanced_accuracy", "mape"])
def test_change_is_null_for_one_class_or_an_undefined_metric(tmp_path, metric):
    rows = make_rows(0, 80)[["amount", "y"]]
    if metric == "mape":
        rows["y"] = rows["amount"] + 10
    options = {"search": {"metric": metric, "folds": 2}, "probability": False, "importance": False}
    model = train_local_model(tmp_path, rows, **LINEAR, **options)
    assert model.evaluate(rows)["change"]["metric"] == metric
    result = model.evaluate(rows.assign(y=np.arange(80) if metric == "mape" else "no"))
    assert result["metrics"] is not None
    assert result["change"] is None
