import io

import numpy as np
import onnxruntime
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.model.intervals import ConformalIntervals
from kernmill_solver.model.model import Model
from kernmill_solver.onnx_export.export import export_to_onnx
from tests.solver.model.helpers import serialize_model

LINEAR = {"kernels": [{"type": "linear"}], "C": 10, "loss": "squared", "evaluate": "none"}


def make_prices(n_rows, seed):
    """Return rows whose noise is ten times as large at the highest prices as at the lowest."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 10, n_rows)
    return {"x": x, "y": 100 * x * rng.lognormal(0, 0.2, n_rows)}


@pytest.mark.parametrize(
    "fields",
    [{}, {"target_transform": "log", "target_offset": 50}, {"centers": 20}],
    ids=["plain", "log", "centers"],
)
def test_intervals_cover_fresh_rows_at_every_price(jobs, fields):
    jobs.add_dataset("main", make_prices(1000, 0))
    fresh = jobs.add_dataset("fresh", make_prices(4000, 1))
    kernels = {"kernels": [{"type": "gaussian"}]}
    trained = jobs.train_model(**LINEAR | kernels | fields, intervals=True)
    model = Model.load(io.BytesIO(serialize_model(trained)))
    y_true, y_pred = fresh.get_column("y"), model.predict(fresh).predictions
    for coverage in (0.5, 0.9):
        lower, upper = model.compute_intervals(y_pred, coverage).T
        is_covered = (lower <= y_true) & (y_true <= upper)
        assert is_covered.mean() == pytest.approx(coverage, abs=0.04)
    assert is_covered[np.argsort(y_pred)].reshape(5, -1).mean(axis=1).min() > 0.83
    session = onnxruntime.InferenceSession(export_to_onnx(model, 0.9))
    (exported,) = session.run(["intervals"], {"input": fresh.get_columns(["x"])[:100]})
    assert np.allclose(exported, np.column_stack([lower, upper])[:100], rtol=1e-4)


@pytest.mark.parametrize("n_rows", [19, 4999])
def test_bound_is_conformal_order_statistic(n_rows):
    residuals = np.random.default_rng(0).permutation(n_rows) + 1.0
    intervals = ConformalIntervals.from_predictions(residuals, np.zeros(n_rows), -np.inf, None)
    expected = 0.9 * (n_rows + 1)
    assert np.allclose(intervals.compute_bounds(np.zeros(1), 0.9), [[-expected, expected]])


def test_bounds_contain_prediction_and_are_non_negative_for_such_target():
    y_true = np.arange(20.0)
    intervals = ConformalIntervals.from_predictions(y_true, np.full(20, 5.0), 0.0, None)
    assert intervals.compute_bounds(np.array([1.0, -2.0]), 0.9)[:, 0].tolist() == [0, -2]
    exact = ConformalIntervals.from_predictions(y_true, y_true, 0.0, None)
    assert exact.compute_bounds(np.array([3.0]), 0.9).tolist() == [[3, 3]]


@pytest.mark.parametrize(
    ("n_rows", "fields", "coverage", "message"),
    [
        (30, {}, 0.9, "Train it again with `intervals`"),
        (30, {"C": None}, 0.99, "at most 0.9677"),
        (30, {"intervals": True}, float("nan"), "above 0"),
        (1, {"intervals": True, "task": "regression"}, 0.9, "too few rows"),
        (30, {"task": "one_class", "loss": None}, 0.9, "intervals are for regression"),
    ],
)
def test_unavailable_coverage_is_rejected(jobs, n_rows, fields, coverage, message):
    jobs.add_dataset("main", make_prices(n_rows, 0))
    with pytest.raises(InputError, match=f"coverage: .*{message}"):
        jobs.train_model(**LINEAR | fields).compute_intervals(np.ones(1), coverage)


@pytest.mark.parametrize(
    ("name", "values"),
    [("knots", [2.0, 1.0]), ("scales", [1.0, 0.0]), ("scales", [1.0]), ("ratios", [2.0, 1.0])],
)
def test_corrupt_arrays_are_rejected(name, values):
    arrays = ConformalIntervals(np.arange(2.0), np.ones(2), np.ones(3), 0.0, None).to_arrays()
    with pytest.raises(InputError, match=name):
        ConformalIntervals.from_arrays(arrays | {name: np.array(values)}, None)
