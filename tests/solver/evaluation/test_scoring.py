import json

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from tests.solver.local_jobs import has_warning, make_binary_blobs, make_frame

FIXED = {"kernels": [{"type": "gaussian", "gamma": 0.2}], "C": 1}


def test_out_of_fold_scores_match_scikit_learn_pipeline(jobs):
    X, y = make_binary_blobs()
    X[0, 0] = 40  # If scaling were fitted outside the folds, this outlier would affect all of them.
    jobs.add_dataset("main", make_frame(X, y))
    model = jobs.train_model(tolerance=1e-7, **FIXED)
    pipeline = make_pipeline(StandardScaler(), SVC(gamma=0.2, tol=1e-7))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    expected = cross_val_predict(pipeline, X, y, cv=folds, method="decision_function")
    predictions, metrics = model.out_of_fold(), model.describe()["metrics"]
    assert predictions["row"] == list(range(1, 151))
    assert predictions["actual"] == y.tolist()
    assert predictions["score"] == pytest.approx(expected, abs=5e-3)
    assert metrics["confusion_matrix"] == confusion_matrix(y, predictions["predicted"]).tolist()
    assert metrics["value"] == pytest.approx(np.mean(y == predictions["predicted"]))
    assert metrics["interval"][0] < metrics["value"] < metrics["interval"][1]
    assert metrics["baseline"]["value"] == pytest.approx(0.5)
    json.dumps(model.describe(), allow_nan=False)


def test_nested_cv_removes_selection_bias_on_pure_noise(jobs):
    reported_scores, search_scores = [], []
    for seed in range(2):
        X = np.random.default_rng(seed).normal(size=(60, 2_000))
        jobs.add_dataset("main", make_frame(X, np.arange(60) % 2))
        model = jobs.train_model(probability=False, search={"folds": 3})
        reported_scores.append(model.describe()["metrics"]["value"])
        leaderboard = model.describe()["leaderboard"]
        search_scores.append(
            next(row["score"] for row in leaderboard if row["metric"] == "accuracy")
        )
    assert model.describe()["metrics"]["method"] == "nested_cv"
    assert np.mean(reported_scores) < min(0.6, np.mean(search_scores))
    assert has_warning(model, "not shown to beat")


def test_grouped_splits_prevent_leakage_between_near_duplicates(jobs):
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(30), 3)
    X = rng.normal(size=(30, 10))[subjects] + rng.normal(0, 0.01, (90, 10))
    y = rng.permutation(np.arange(30) % 2)[subjects]
    jobs.add_dataset("main", make_frame(X, y, subject=[f"s{subject}" for subject in subjects]))
    kernels = [{"type": "gaussian"}]
    assert (
        jobs.train_model(ignore=["subject"], kernels=kernels).describe()["metrics"]["value"] > 0.9
    )
    model = jobs.train_model(group="subject", kernels=kernels)
    folds = np.reshape(model.out_of_fold()["fold"], (30, 3))
    assert (folds == folds[:, :1]).all()
    assert model.describe()["metrics"]["value"] < 0.72
    assert model.describe()["leaderboard"][0]["score"] < 0.8
    assert model.predict_array(np.pad(X, ((0, 0), (0, 1)))).probabilities.max() < 0.95


def test_row_number_column_is_excluded_from_features(jobs):
    X = np.random.default_rng(0).normal(size=(200, 3))
    jobs.add_dataset("main", make_frame(X, np.repeat(["a", "b"], 100), n=np.arange(1, 201)))
    model = jobs.train_model(kernels=[{"type": "stump"}])
    assert has_warning(model, "'n'", "left out")
    assert model.describe()["metrics"]["value"] < 0.62


@pytest.mark.parametrize("kind", ["label", "code", "amount"])
def test_target_leakage_warning_names_column(jobs, kind):
    X, y = make_binary_blobs()
    amount = np.exp(X[:, 0] * X[:, 1] / 4)
    leak = {"label": y, "code": 3 * (y == "yes"), "amount": amount * 100 + 7}[kind]
    jobs.add_dataset("main", make_frame(X, amount if kind == "amount" else y, leak=leak))
    model = jobs.train_model(evaluate="none", **FIXED)
    assert has_warning(model, "'leak'", "target")
    assert not has_warning(model, "'x0'")


def test_holdout_is_scored_and_duplicate_rows_are_reported(jobs):
    X, y = make_binary_blobs()
    X_test, y_test = make_binary_blobs(100, seed=1)
    X_test[[4, 9]], y_test[[4, 9]] = X[:2], y[:2]
    jobs.add_dataset("main", make_frame(X, y))
    jobs.add_dataset("test", make_frame(X_test, y_test).iloc[:, ::-1])
    model = jobs.train_model(evaluate={"dataset": "test"}, **FIXED)
    metrics = model.describe()["metrics"]
    assert (metrics["method"], metrics["rows"]) == ("holdout", 100)
    accuracy = np.mean(model.predict_array(X_test).predictions == y_test)
    assert metrics["value"] == pytest.approx(accuracy)
    assert has_warning(model, "repeat", "5, 10")


def test_unseen_holdout_label_counts_as_error(jobs):
    X, y = make_binary_blobs(separation=12)
    jobs.add_dataset("main", make_frame(X, y))
    jobs.add_dataset("test", make_frame(X[:20] + 0.01, ["maybe"] * 5 + list(y[5:20])))
    model = jobs.train_model(evaluate={"dataset": "test"}, **FIXED)
    assert model.describe()["metrics"]["value"] == pytest.approx(0.75)
    assert has_warning(model, "maybe")


def test_missing_targets_and_singleton_class_are_reported(jobs):
    X, y = make_binary_blobs()
    y = y.astype(object)
    y[:3], y[3] = None, "odd"
    jobs.add_dataset("main", make_frame(X, y))
    model = jobs.train_model(**FIXED)
    assert model.classes == ["no", "odd", "yes"]
    assert has_warning(model, "3 rows", "no target")
    assert has_warning(model, "never held out")
    assert model.out_of_fold()["row"][0] == 5


def test_mkl_ranks_informative_view_first_and_is_compared_with_baselines(jobs):
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, (150, 5))
    jobs.add_dataset("main", make_frame(X, np.sin(X[:, 0]) + rng.normal(0, 0.1, 150)))
    views = {"noise": ["x1", "x2"], "signal": ["x0"], "static": ["x3", "x4"]}
    kernels = [{"type": "gaussian", "columns": name} for name in views]
    model = jobs.train_model(views=views, kernels=kernels, p=1.1)
    top_kernel, metrics = model.kernel_weights()[0], model.describe()["metrics"]
    assert top_kernel["columns"] == "signal"
    assert 0.6 < top_kernel["share_over_folds"]["min"] < top_kernel["share_over_folds"]["max"]
    assert set(metrics["comparisons"]) == {"uniform_weights", "best_single_view"}
    assert metrics["comparisons"]["best_single_view"]["value"] < 0.15
    assert metrics["comparisons"]["best_single_view"]["verdict"] != "better"
    assert metrics["comparisons"]["uniform_weights"]["difference"] > 0
    assert abs(metrics["residuals"]["quantiles"]["0.5"]) < 0.05


def test_adaboost_is_compared_on_request(jobs):
    X = np.random.default_rng(0).normal(size=(200, 2))
    jobs.add_dataset("main", make_frame(X, X[:, 0] * X[:, 1] > 0))
    metrics = jobs.train_model(compare=["adaboost"], search={"folds": 2}, **FIXED).describe()[
        "metrics"
    ]
    assert metrics["comparisons"]["adaboost"]["verdict"] == "better"


@pytest.mark.parametrize("evaluate", ["cv", {"dataset": "test"}])
def test_chance_repeats_give_no_evaluation_warning(jobs, evaluate):
    X = np.random.default_rng(0).integers(3, size=(400, 3))
    data = make_frame(X, np.where(X.sum(axis=1) > 3, "yes", "no"))
    jobs.add_dataset("main", data[:300])
    jobs.add_dataset("test", data[300:])
    model = jobs.train_model(kernels=[{"type": "linear"}], C=1, evaluate=evaluate)
    assert not [warning for warning in model.metadata.warnings if "repeat" in warning]
