import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, root_mean_squared_error

from kernmill_solver.common.errors import InputError
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.spec import parse_spec
from kernmill_solver.training_data.config import TrainingConfig
from tests.solver.local_jobs import SINGLE_FIT, make_frame

NO_EVALUATION = {"evaluate": "none"}


def make_sparse_regression(n_rows, seed):
    """Only the first two of 12 columns matter, and only together."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n_rows, 12))
    return X, np.sin(2 * X[:, 0]) * X[:, 1] + 0.1 * rng.normal(size=n_rows)


@pytest.mark.parametrize("unit", [1, 1e-14])
def test_default_job_learns_relevant_columns_and_its_spec_reproduces_it(jobs, unit):
    (X, y), (X_test, y_test) = make_sparse_regression(300, 0), make_sparse_regression(500, 1)
    jobs.add_dataset("main", make_frame(X, y * unit))
    model = jobs.train_model(task="regression", **NO_EVALUATION)
    spec, predictions = model.describe()["spec"], model.predict_array(X_test).predictions
    assert root_mean_squared_error(y_test, predictions / unit) < 0.2  # The targets' is 0.8.
    assert (spec["loss"], spec["centers"], spec["scale"]) == ("squared", "all", "robust")
    scales = next(kernel["scales"] for kernel in spec["kernels"] if kernel["type"] == "gaussian")
    assert set(sorted(scales, key=scales.get)[-2:]) == {"x0", "x1"}
    repeated = train_model(parse_spec(spec), jobs.load_table)
    np.testing.assert_array_equal(repeated.predict_array(X_test).predictions, predictions)


@pytest.mark.parametrize("loss", ["squared", "epsilon_insensitive"])
def test_learned_scales_of_named_kernel_beat_uniform_scales(jobs, loss):
    (X, y), (X_test, y_test) = make_sparse_regression(250, 0), make_sparse_regression(500, 1)
    jobs.add_dataset("main", make_frame(100 * X, y))
    errors = {}
    for scales in (None, "learned"):
        kernel = {"type": "laplacian", "columns": ["x0", "x1", "x2", "x3", "x4"], "scales": scales}
        model = jobs.train_model(kernels=[kernel], loss=loss, C=30, scale="none", **SINGLE_FIT)
        errors[scales] = root_mean_squared_error(y_test, model.predict_array(100 * X_test)[0])
    assert errors["learned"] < 0.5 * errors[None]
    assert list(model.spec.kernels[0].scales) == kernel["columns"]


def test_rare_class_is_ranked_by_its_probability(jobs):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 6))
    logits = 1.2 * X[:, 0] - 4
    y = logits + rng.logistic(size=len(X)) > 0
    jobs.add_dataset("main", make_frame(X[:1100], y[:1100].astype(int)))
    scores = jobs.train_model(**NO_EVALUATION).predict_array(X[1100:]).scores
    assert roc_auc_score(y[1100:], scores) > roc_auc_score(y[1100:], logits[1100:]) - 0.03


def test_column_that_varies_only_in_latest_period_is_used(jobs):
    X = np.random.default_rng(0).normal(size=(250, 2))
    X[:215, 1] = 0
    jobs.add_dataset("main", make_frame(X, X.sum(axis=1), day=np.arange(len(X))))
    model = jobs.train_model(time="day", ignore=["day"], **NO_EVALUATION)
    predictions = model.predict_rows([{"x0": 0, "x1": -1}, {"x0": 0, "x1": 1}]).predictions
    np.testing.assert_allclose(predictions, [-1, 1], atol=0.1)


def test_reported_score_is_near_chance_on_wide_noise(jobs):
    rng = np.random.default_rng(0)
    jobs.add_dataset("main", make_frame(rng.normal(size=(60, 2000)), np.arange(60) % 2))
    metrics = jobs.train_model(search={"folds": 3}, importance=False).describe()["metrics"]
    assert metrics["method"] == "nested_cv" and metrics["interval"][0] < 0.5


def test_large_job_refines_scales_and_fits_on_centers(jobs):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 6))
    logits = 3 * X[:, 0] * X[:, 1] + 2 * X[:, 2] * np.tanh(X[:, 3])
    y = logits + rng.logistic(size=len(X)) > 0
    jobs.add_dataset("main", make_frame(X[:3000], y[:3000].astype(int)))
    limits = {"max_screened_rows": 2000, "max_exact_rows": 2000, "comparison_rows": 400}
    config = TrainingConfig(max_centers=300, min_centers=300, default_screening_rows=200, **limits)
    model = jobs.train_model(config=config, **NO_EVALUATION)
    solution, scores = model.describe()["solution"], model.predict_array(X[3000:]).scores
    assert (solution["strategy"], solution["centers"]) == ("nystrom", 300)
    assert solution["converged"] and solution["duality_gap"] <= model.spec.tolerance == 0.01
    assert roc_auc_score(y[3000:], scores) > roc_auc_score(y[3000:], logits[3000:]) - 0.04


def test_expired_time_limit_still_gives_model(jobs):
    X, y = make_sparse_regression(1500, 0)
    jobs.add_dataset("main", make_frame(X, y))
    model = jobs.train_model(time_limit=1e-6)
    assert root_mean_squared_error(y, model.predict_array(X).predictions) < 0.97 * y.std()
    assert any("time limit" in warning for warning in model.metadata.warnings)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"loss": "logistic"}, "loss"),
        ({"loss": "squared", "epsilon": 0.1}, "epsilon"),
        ({"loss": "squared", "solver": "smo"}, "solver"),
        ({"loss": "epsilon_insensitive", "centers": 10}, "centers"),
        ({"task": "one_class", "target": None, "centers": 10}, "centers"),
    ],
)
def test_loss_that_contradicts_spec_is_rejected(jobs, fields, field):
    jobs.add_dataset("main", make_frame(*make_sparse_regression(30, 0)))
    with pytest.raises(InputError) as error:
        jobs.check_job(**fields)
    assert error.value.field == field
