import numpy as np
import pytest
from sklearn.metrics import root_mean_squared_error

from kernmill_solver.common.errors import InputError
from kernmill_solver.evaluation.permutation_importance import compute_permutation_importance
from kernmill_solver.explain.explainer import Explainer, UnsupportedExplanationError
from tests.solver.explain.helpers import make_sparse_counts
from tests.solver.local_jobs import SINGLE_FIT, make_frame

GAUSSIAN = {"kernels": [{"type": "gaussian"}], "C": 10}
POLYNOMIAL = {"kernels": [{"type": "polynomial"}], "C": 10}  # It has no contributions by column.


def make_interaction_data(n_rows, seed=0):
    """Return four columns, and the product of the first two, which no additive model can fit."""
    X = np.random.default_rng(seed).normal(size=(n_rows, 4))
    return X, X[:, 0] * X[:, 1]


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_cross_validation_measures_importance(jobs, n_classes):
    X, y = make_interaction_data(300)
    if n_classes:
        y = np.digitize(y, [0] if n_classes == 2 else [-0.2, 0.2])
    jobs.add_dataset("main", make_frame(X, y, shade=np.resize(["dark", "light"], 300)))
    importance = Explainer(jobs.train_model(**GAUSSIAN)).rank_features()
    assert (importance["method"], importance["rows"]) == ("permutation", 300)
    assert importance["metric"] == ("accuracy" if n_classes else "rmse")
    assert {item["column"] for item in importance["items"][:2]} == {"x0", "x1"}
    assert all(item["interval"][0] > 0.1 for item in importance["items"][:2])
    assert all(abs(item["importance"]) < 0.08 for item in importance["items"][2:])


def test_overfitted_noise_has_no_held_out_importance(jobs):
    X, _ = make_interaction_data(300)
    table = jobs.add_dataset("main", make_frame(X, np.random.default_rng(1).integers(0, 2, 300)))
    model = jobs.train_model(kernels=[{"type": "gaussian", "gamma": 5}], C=100, probability=False)
    explainer = Explainer(model)
    assert all(item["interval"][0] < 0 for item in explainer.rank_features()["items"])
    training_importance = explainer.rank_features(compute_permutation_importance(model, table))
    assert all(item["importance"] > 0.2 for item in training_importance["items"])


def test_importance_matches_explicit_permutation(jobs):
    jobs.add_dataset("main", make_frame(*make_interaction_data(200)))
    model = jobs.train_model(**GAUSSIAN, **SINGLE_FIT)
    X, y = make_interaction_data(1000, seed=1)
    table = jobs.add_dataset("test", make_frame(X, y))
    importance = compute_permutation_importance(model, table, repeats=5)
    rng, reference_scores = np.random.default_rng(2), model.predict_array(X).scores
    reference_rmse = root_mean_squared_error(y, reference_scores)
    for column, (drop, low, high, score_change) in enumerate(importance.values):
        permuted = np.tile(X, (5, 1))
        permuted[:, column] = rng.permutation(permuted[:, column])
        scores = model.predict_array(permuted).scores
        expected_drop = root_mean_squared_error(np.tile(y, 5), scores) - reference_rmse
        assert low < expected_drop < high and low < drop < high < low + 0.3
        expected_change = np.abs(scores - np.tile(reference_scores, 5)).mean()
        assert score_change == pytest.approx(expected_change, rel=0.15)
    with pytest.raises(InputError, match="metric"):
        compute_permutation_importance(model, table, "accuracy")


def test_monitor_cancels_importance_by_raising(jobs):
    def cancel_importance(progress):
        raise TimeoutError

    table = jobs.add_dataset("main", make_frame(*make_interaction_data(60)))
    model = jobs.train_model(**GAUSSIAN, **SINGLE_FIT)
    with pytest.raises(TimeoutError):
        compute_permutation_importance(model, table, monitor=cancel_importance)


def test_importance_over_budget_is_skipped_unless_requested(jobs):
    jobs.add_dataset("main", make_sparse_counts(150, 400)[2], "libsvm")
    fields = {"target": "label", "probability": False, **POLYNOMIAL}
    with pytest.raises(UnsupportedExplanationError, match='"importance": true'):
        Explainer(jobs.train_model(**fields)).rank_features()
    importance = Explainer(jobs.train_model(**fields, importance=True)).rank_features()
    assert (importance["items"][0]["column"], importance["total"]) == ("1", 400)
    with pytest.raises(InputError, match="importance"):
        jobs.build_spec(importance=True, evaluate="none")


@pytest.mark.parametrize(
    ("fields", "expected_method"),
    [
        ({"kernels": [{"type": "stump"}]}, "contributions"),
        ({"kernels": [{"type": "stump"}], "importance": True}, "permutation"),
        ({"importance": False}, "contributions"),
        ({"importance": False, **POLYNOMIAL}, None),
        ({"evaluate": {"dataset": "test"}}, "permutation"),
        ({"task": "one_class"}, "permutation"),
    ],
)
def test_importance_method_depends_on_kernel_and_spec(jobs, fields, expected_method):
    jobs.add_dataset("main", make_frame(*make_interaction_data(60)))
    jobs.add_dataset("test", make_frame(*make_interaction_data(40, seed=1)))
    assert (
        Explainer(jobs.train_model(**GAUSSIAN | fields)).get_capabilities()["importance"]
        == expected_method
    )
