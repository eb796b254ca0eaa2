import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.evaluation.gate import evaluate_gate
from kernmill_solver.preprocessing.encoder import Encoder, build_fit_context
from kernmill_solver.readers import read_array
from tests.solver.local_jobs import (
    SINGLE_FIT,
    LocalJobs,
    has_warning,
    make_binary_blobs,
    make_frame,
)
from tests.solver.preprocessing.helpers import build_training_set, train_and_reload


def make_salaries():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"salary": rng.normal(60_000, 15_000, 60).round(2), "y": rng.normal(size=60)}
    )


def locate_kinks(model):
    """Return the inputs at which the slope of the predictions changes, from a grid of step 5."""
    grid = np.arange(0.5, 120_000, 5)
    curvatures = np.diff(model.predict_array(grid[:, None]).scores, 2)
    is_kink = np.abs(curvatures) > 1e-9
    starts = np.flatnonzero(is_kink[:-1] & is_kink[1:])
    # A kink between two grid points splits its curvature between them, in proportion.
    left, right = curvatures[starts], curvatures[starts + 1]
    return grid[starts + 1] + 5 * right / (left + right)


@pytest.mark.parametrize(
    ("scale", "is_private"), [("standard", False), ("auto", True), ("robust", True)]
)
def test_predictions_on_fine_grid_reveal_cells_only_without_rounding(scale, is_private):
    frame = make_salaries()
    kinks = locate_kinks(train_and_reload(frame, "stump", scale=scale))
    errors = np.abs(frame.salary.to_numpy()[:, None] - kinks).min(axis=1)
    assert len(kinks) > 30
    assert (errors < 0.01).sum() == 0 if is_private else (errors < 0.01).sum() > 45


@pytest.mark.parametrize("scale", ["auto", "robust"])
def test_support_vectors_list_the_rounded_values(scale):
    frame = make_salaries()
    for item in train_and_reload(frame, "laplacian", scale=scale).support_vectors(None)["items"]:
        assert item["values"]["salary"] % 50 == 0
        assert abs(item["values"]["salary"] - frame.salary[item["row"] - 1]) <= 250


def test_smooth_kernels_keep_exact_values():
    frame = make_salaries()
    training_set = build_training_set(frame, kernels=[{"type": "gaussian"}, {"type": "linear"}])
    restored = training_set.features.encoder.inverse_transform(training_set.X, "salary")
    np.testing.assert_allclose(restored, frame.salary, rtol=1e-14)


def test_discrete_columns_are_unchanged():
    rng = np.random.default_rng(0)
    columns = {
        "age": rng.integers(18, 90, 200),
        "dose": rng.choice([125, 251, 1003], 200),
        "share": rng.choice([1 / 3, 2 / 3, np.nan], 200),
        "flag": rng.random(200) < 0.02,
    }
    training_set = build_training_set(pd.DataFrame(columns).assign(y=rng.random(200)))
    np.testing.assert_array_equal(training_set.X, training_set.transform_rows())


def test_phases_of_timestamps_are_rounded():
    seconds = np.random.default_rng(0).integers(0, 10**8, 200)
    frame = pd.DataFrame({"time": pd.to_datetime(seconds, unit="s"), "y": seconds % 2})
    training_set = build_training_set(frame)
    errors = np.abs(training_set.X - training_set.transform_rows())
    assert errors.shape[1] == 7 and errors.max() < 0.03
    assert (np.median(errors, axis=0) > 5e-4).all()


def test_sparse_values_and_maxima_are_rounded():
    X = sparse.random_array((100, 300), density=0.02, rng=0, format="csr")
    table = read_array(X)
    context = build_fit_context(table, table.names, "auto", False, is_private=True)
    encoder = Encoder.from_context(context)
    encoded = encoder.transform_training(context)
    restored = encoder.inverse_scale(encoded.indices, encoded.data)
    np.testing.assert_allclose(restored, X.data, rtol=0.005)
    assert not np.isin(X.data, [*restored, *encoder.scaler.divisor]).any()


def test_repeated_rows_are_found_although_the_model_holds_rounded_ones(tmp_path):
    jobs, (X, y) = LocalJobs(tmp_path), make_binary_blobs(200, separation=1)
    X_fresh, y_fresh = make_binary_blobs(100, separation=1, seed=1)
    jobs.add_dataset("main", make_frame(X, y))
    holdout = jobs.add_dataset("test", make_frame(np.r_[X[:40], X_fresh], np.r_[y[:40], y_fresh]))
    fields = {"kernels": [{"type": "laplacian"}], "C": 1, "scale": "robust"}
    model = jobs.train_model(**fields, **SINGLE_FIT | {"evaluate": {"dataset": "test"}})
    assert has_warning(model, "40 of 140 scored rows repeat")
    assert any("40 of 140 holdout" in text for text in evaluate_gate(model, None, holdout).warnings)
    rounded = jobs.add_dataset("rounded", make_frame(X[:100].round(6), y[:100]))
    with pytest.raises(InputError, match="with rounded values"):
        evaluate_gate(model, None, rounded)
