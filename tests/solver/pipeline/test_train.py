import json

import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_iris, load_wine
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale
from sklearn.svm import SVC, SVR, OneClassSVM

from kernmill_solver.model_selection import fitting, successive_halving
from tests.solver.local_jobs import SINGLE_FIT, has_warning, make_binary_blobs, make_frame
from tests.solver.training_doubles import make_time_skipping_monitor, record_calls

GAUSSIAN = {"kernels": [{"type": "gaussian", "gamma": 0.2}], "tolerance": 1e-7, **SINGLE_FIT}
LIBSVM_PARAMS = {"gamma": 0.2, "tol": 1e-7}


def test_fixed_hyperparameters_need_exactly_one_solve(jobs, monkeypatch):
    fits = record_calls(monkeypatch, fitting, "solve_batch")
    search_fits = record_calls(monkeypatch, successive_halving, "solve_batch")
    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    description = jobs.train_model(kernels=[{"type": "gaussian"}], C=1, **SINGLE_FIT).describe()
    assert (len(fits), len(search_fits)) == (1, 0)
    assert (description["metrics"], description["threshold"]) == (None, None)
    assert description["classes"] == ["no", "yes"]


def test_class_and_row_weights_match_libsvm(jobs):
    X, y = make_binary_blobs(positive_fraction=0.25)
    weights = np.random.default_rng(0).uniform(0.2, 3, len(y))
    table = jobs.add_dataset("main", make_frame(X, y, w=weights))
    model = jobs.train_model(C=2, weight="w", class_weight={"yes": 4}, **GAUSSIAN)
    reference = SVC(C=2, class_weight={"yes": 4}, **LIBSVM_PARAMS).fit(scale(X), y, weights)
    expected = reference.decision_function(scale(X))
    assert model.predict(table).scores == pytest.approx(expected, abs=5e-3)


def test_balanced_weights_match_libsvm(jobs):
    X, y = make_binary_blobs(positive_fraction=0.2)
    jobs.add_dataset("main", make_frame(X, y))
    scores = jobs.train_model(C=1, class_weight="balanced", **GAUSSIAN).predict_array(X).scores
    reference = SVC(class_weight="balanced", **LIBSVM_PARAMS).fit(scale(X), y)
    assert scores == pytest.approx(reference.decision_function(scale(X)), abs=5e-3)


def test_multiclass_scores_are_minimum_of_libsvm_pairwise_margins(jobs):
    X, y = load_wine(return_X_y=True)
    jobs.add_dataset("main", make_frame(X, y))
    prediction = jobs.train_model(C=1, **GAUSSIAN).predict_array(X)
    reference = SVC(decision_function_shape="ovo", **LIBSVM_PARAMS).fit(scale(X), y)
    ab, ac, bc = reference.decision_function(scale(X)).T
    expected = np.stack([np.minimum(ab, ac), np.minimum(-ab, bc), np.minimum(-ac, -bc)], axis=1)
    assert prediction.scores == pytest.approx(expected, abs=5e-3)
    expected_labels = reference.predict(scale(X)).tolist()
    assert json.dumps(prediction.predictions.tolist()) == json.dumps(expected_labels)


def test_regression_matches_libsvm_in_target_units(jobs):
    X, y = load_diabetes(return_X_y=True)
    jobs.add_dataset("main", make_frame(X, y))
    model = jobs.train_model(C=50, **GAUSSIAN)
    assert model.spec.epsilon == pytest.approx(0.1 * y.std())
    expected = SVR(C=50, epsilon=0.1 * y.std(), **LIBSVM_PARAMS).fit(scale(X), y).predict(scale(X))
    assert model.predict_array(X).predictions == pytest.approx(expected, abs=0.2)


def test_one_class_matches_libsvm_without_target(jobs):
    X, _ = make_binary_blobs(300)
    jobs.add_dataset("main", make_frame(X))
    model = jobs.train_model(target=None, task="one_class", **GAUSSIAN)
    expected = OneClassSVM(nu=0.1, **LIBSVM_PARAMS).fit(scale(X)).decision_function(scale(X))
    assert model.predict_array(X).scores == pytest.approx(expected, abs=0.01)
    default_model = jobs.train_model(target=None, task="one_class")
    assert default_model.predict_rows([[0.5] * 4, [9] * 4]).predictions.tolist() == [1, -1]
    assert 0.8 < default_model.describe()["metrics"]["value"] < 0.95


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_resolved_spec_reproduces_model(jobs, task):
    X, y = make_binary_blobs(120)
    jobs.add_dataset(
        "main", make_frame(X, y if task == "classification" else np.sin(X[:, 0]) + X[:, 1])
    )
    original = jobs.train_model(evaluate="none", tags={"commit": "abc"})
    spec = json.loads(json.dumps(original.describe()["spec"], allow_nan=False))
    assert None not in (spec["task"], spec["kernels"], spec["C"], spec["normalize"])
    retrained = jobs.train_model(**spec)
    assert retrained.describe()["spec"] == spec
    expected, actual = original.predict_array(X), retrained.predict_array(X)
    assert actual.scores == pytest.approx(expected.scores, abs=1e-9)
    if task == "classification":
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-6)


def test_balanced_weights_keep_recall_and_calibration_for_rare_class(jobs):
    jobs.add_dataset(
        "main", make_frame(*make_binary_blobs(600, separation=2, positive_fraction=0.1))
    )
    model = jobs.train_model(class_weight="balanced", evaluate="none")
    X, y = make_binary_blobs(4_000, separation=2, positive_fraction=0.1, seed=1)
    prediction = model.predict_array(X)
    is_predicted_positive = prediction.predictions == "yes"
    assert np.array_equal(is_predicted_positive, prediction.probabilities[:, 1] > model.threshold)
    assert np.array_equal(is_predicted_positive, prediction.scores > 0)
    assert np.mean(is_predicted_positive[y == "yes"]) > 0.7
    assert prediction.probabilities[:, 1].mean() == pytest.approx(0.1, abs=0.025)


def test_multiclass_mkl_has_one_weight_vector(jobs):
    X, y = load_iris(return_X_y=True)
    jobs.add_dataset("main", make_frame(X, np.array(["setosa", "versicolor", "größer"])[y]))
    kernels = [{"type": family} for family in ("stump", "gaussian", "linear")]
    model = jobs.train_model(kernels=kernels, p=2, C=1)
    entries = model.kernel_weights()
    assert sorted(entry["type"] for entry in entries) == ["gaussian", "linear", "stump"]
    weights = [entry["weight"] for entry in entries]
    assert weights == sorted(weights, reverse=True)
    assert np.linalg.norm(weights) == pytest.approx(1)
    assert sum(entry["share"] for entry in entries) == pytest.approx(1)
    prediction = model.predict_array(X)
    assert model.classes == ["größer", "setosa", "versicolor"]
    argmax_labels = [model.classes[index] for index in prediction.probabilities.argmax(axis=1)]
    assert prediction.predictions.tolist() == argmax_labels
    assert model.describe()["metrics"]["value"] > 0.9


def test_ill_conditioned_problem_terminates_and_reports_convergence(jobs):
    jobs.add_dataset("main", "a,b,y\n1,99999,0\n2,99999,1\n")
    kernels = [{"type": "polynomial", "degree": 2, "gamma": 1}]
    model = jobs.train_model(kernels=kernels, C=1, scale="none")
    assert model.describe()["solution"]["converged"] != has_warning(model, "gap")
    assert has_warning(model, "too few rows")


def test_unscaled_timestamps_at_large_c_reach_float64_objective(jobs):
    X, y = make_binary_blobs(80)
    seconds = np.random.default_rng(0).uniform(0, 300, 80).round()
    jobs.add_dataset("main", make_frame(X, y, timestamp=1.7e9 + seconds))
    kernels = [{"type": "gaussian", "gamma": 1e-3}]
    solution = jobs.train_model(kernels=kernels, C=1e5, scale="none", **SINGLE_FIT).describe()[
        "solution"
    ]
    gram = rbf_kernel(np.column_stack([X, seconds]), gamma=1e-3)
    reference = SVC(C=1e5, kernel="precomputed", tol=1e-6).fit(gram, y)
    beta, support = reference.dual_coef_[0], reference.support_
    expected = np.abs(beta).sum() - beta @ gram[np.ix_(support, support)] @ beta / 2
    assert solution["objective"] == pytest.approx(expected, rel=1e-3)


def test_monitor_receives_stages_and_leaderboard(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    reports = []
    jobs.train_model(reports.append, kernels=[{"type": "stump"}])
    stages = list(dict.fromkeys(progress.stage for progress in reports))
    assert stages == ["prepare", "search", "calibrate", "fit", "evaluate"]
    assert 0.9 < reports[-1].fraction <= 1
    assert reports[-1].leaderboard[0]["kernels"] == "stump"


def test_monitor_cancels_job_by_raising(jobs):
    def cancel_evaluation(progress):
        if progress.stage == "evaluate":
            raise TimeoutError

    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    with pytest.raises(TimeoutError):
        jobs.train_model(cancel_evaluation, kernels=[{"type": "stump"}])


def test_time_limit_returns_best_candidate_so_far(jobs, monkeypatch):
    X, y = make_binary_blobs()
    jobs.add_dataset("main", make_frame(X, y))
    monitor = make_time_skipping_monitor(
        monkeypatch, lambda progress: progress.leaderboard, seconds=5_000
    )
    model = jobs.train_model(monitor, time_limit=6_000, evaluate="none")
    assert {row["kernels"] for row in model.describe()["leaderboard"]} == {"stump"}
    assert has_warning(model, "time limit")
    assert np.mean(model.predict_array(X).predictions == y) > 0.85


def test_expired_time_limit_still_gives_model(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    model = jobs.train_model(time_limit=1e-9)
    assert model.describe()["metrics"] is None
    assert np.isfinite(model.predict_rows([[0, 0, 0, 0]]).probabilities).all()
