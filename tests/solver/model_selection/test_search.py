import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_moons
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.svm import SVC

from kernmill_solver.common.threads import count_available_cpus, set_thread_count
from kernmill_solver.training_data.config import TrainingConfig
from tests.solver.local_jobs import SINGLE_FIT, make_binary_blobs, make_frame

GRID = {"C": [0.01, 0.1, 1, 10, 100], "gamma": [0.001, 0.03, 1, 30, 1000]}
GAUSSIAN = {"kernels": [{"type": "gaussian"}], "scale": "none", **SINGLE_FIT}


def test_grid_search_matches_grid_search_cv_with_fewer_fits(jobs):
    X, y = make_moons(400, noise=0.25, random_state=0)
    jobs.add_dataset("main", make_frame(X, y))
    description = jobs.train_model(search=GRID, **GAUSSIAN).describe()
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    reference = GridSearchCV(SVC(), GRID, cv=folds).fit(X, y)
    candidates = [(params["C"], params["gamma"]) for params in reference.cv_results_["params"]]
    expected = dict(zip(candidates, reference.cv_results_["mean_test_score"], strict=True))
    leaderboard = description["leaderboard"]
    assert sorted((row["C"], row["gamma"]) for row in leaderboard) == sorted(candidates)
    for row in leaderboard:
        if row["status"] == "complete":
            assert row["score"] == pytest.approx(expected[row["C"], row["gamma"]], abs=0.011)
    best = (description["spec"]["C"], description["spec"]["kernels"][0]["gamma"])
    assert best == (leaderboard[0]["C"], leaderboard[0]["gamma"])
    assert expected[best] > reference.best_score_ - 0.011
    assert sum(row["folds"] for row in leaderboard) < 0.6 * 5 * len(leaderboard)


def test_default_search_tries_every_kernel_family(jobs):
    jobs.add_dataset("main", make_frame(*make_moons(300, noise=0.15, random_state=0)))
    leaderboard = jobs.train_model(**SINGLE_FIT).describe()["leaderboard"]
    families = {row["kernels"] for row in leaderboard}
    assert {"stump", "perceptron", "laplacian", "gaussian"} < families
    assert next(row["score"] for row in leaderboard if row["metric"] == "accuracy") > 0.96
    assert leaderboard[0]["metric"] == "log_loss" and leaderboard[0]["score"] < 0.1
    assert {row["loss"] for row in leaderboard if row["scales"]} == {"logistic"}


def test_leaderboard_rows_have_documented_fields(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    row = jobs.train_model(**GAUSSIAN).describe()["leaderboard"][0]
    assert " ".join(row) == "kernels scales loss C gamma p metric score merit folds rows status"


def test_automatic_grid_is_invariant_to_feature_and_target_scale(jobs):
    X = np.random.default_rng(0).uniform(-3, 3, (200, 2))
    y = np.sin(X[:, 0]) * X[:, 1]
    scores = []
    for X_scale, y_scale in [(1, 1), (1e4, 1e6), (1e-3, 1e-5)]:
        jobs.add_dataset("main", make_frame(X * X_scale, y * y_scale))
        scores.append(jobs.train_model(**GAUSSIAN).describe()["leaderboard"][0]["score"] / y_scale)
    assert scores == pytest.approx([scores[0]] * 3, rel=0.1)
    assert scores[0] < 0.15 * y.std()


def test_search_over_p_selects_sparse_norm_for_noisy_features(jobs):
    X = np.random.default_rng(0).normal(size=(120, 30))
    jobs.add_dataset("main", make_frame(X, np.sin(2 * X[:, 0])))
    kernels = [{"type": "gaussian", "columns": "each"}]
    model = jobs.train_model(kernels=kernels, C=3, search={"p": [1, 8]}, **SINGLE_FIT)
    assert model.spec.p == 1
    assert model.kernel_weights(0, 1)[0]["columns"] == ["x0"]


@pytest.mark.parametrize("metric", ["f1", "roc_auc", "log_loss", "precision"])
def test_search_metric_supports_string_labels(jobs, metric):
    jobs.add_dataset("main", make_frame(*make_binary_blobs(positive_fraction=0.3)))
    description = jobs.train_model(
        kernels=[{"type": "perceptron"}], search={"metric": metric}
    ).describe()
    assert description["metrics"]["metric"] == description["leaderboard"][0]["metric"] == metric
    assert description["metrics"]["baseline"]["verdict"] == "better"


def test_large_dataset_is_screened_and_refined_on_samples(jobs):
    jobs.add_dataset("main", make_frame(*make_moons(1_000, noise=0.2, random_state=0)))
    config = TrainingConfig(screening_rows=200, refinement_rows=600)
    # With `normalize` set, the refinement replaces the comparison with learned kernels.
    model = jobs.train_model(config=config, normalize="variance", **SINGLE_FIT)
    leaderboard = model.describe()["leaderboard"]
    assert (leaderboard[0]["rows"], leaderboard[-1]["rows"]) == (600, 200)
    assert leaderboard[0]["score"] > 0.93


def test_screening_uses_class_subset_and_refinement_uses_all_classes(jobs):
    X, y = make_blobs(250, 8, centers=5, random_state=0)
    jobs.add_dataset("main", make_frame(X, y))
    fields = {"kernels": [{"type": "stump"}], "class_weight": {"4": 2}, **SINGLE_FIT}
    model = jobs.train_model(config=TrainingConfig(screening_classes=3), **fields)
    leaderboard = model.describe()["leaderboard"]
    assert (leaderboard[0]["rows"], leaderboard[-1]["rows"]) == (250, 150)
    assert np.mean(model.predict_array(X).predictions == y) > 0.98


def test_leaderboard_is_independent_of_thread_count(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    leaderboards = []
    try:
        for n_threads in (1, 3):
            set_thread_count(n_threads)
            leaderboards.append(jobs.train_model(**GAUSSIAN).describe()["leaderboard"])
    finally:
        set_thread_count(count_available_cpus())
    assert leaderboards[0] == leaderboards[1]
