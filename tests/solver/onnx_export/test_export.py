import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.definitions import KERNEL_DEFINITIONS
from kernmill_solver.onnx_export.export import export_to_onnx
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.readers import read_array, read_dataframe
from kernmill_solver.spec import parse_spec
from kernmill_solver.tables import Table
from tests.solver.reference import make_scales

KERNELS = [name for name in KERNEL_DEFINITIONS if name != "precomputed"]
TASKS = ["binary", "multiclass", "regression", "one_class"]


def train_on_table(table, task, kernels, **options):
    spec = {"dataset": "d", "kernels": kernels, "evaluate": "none"}
    if task == "one_class":
        spec |= {"task": task, "nu": 0.3}
    else:
        spec |= {"target": "y", "C": 2}
    return train_model(parse_spec(spec | options), lambda _: table)


def make_table(X, task):
    if task == "one_class":
        return read_array(X)
    signal = X @ np.sin(np.arange(1, X.shape[1] + 1))
    terciles = np.argsort(np.argsort(signal)) * 3 // len(signal)
    y = {"binary": np.array(["setosa", "größer"])[terciles // 2], "multiclass": terciles * 5}
    return Table.concatenate_columns([read_array(X), read_dataframe({"y": y.get(task, signal)})])


def assert_onnx_matches(model, inputs, expected):
    file = export_to_onnx(model)
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    actual = dict(zip(names, session.run(None, inputs), strict=True))
    assert np.ptp(expected.scores) > 1e-3
    np.testing.assert_allclose(actual["scores"], expected.scores, rtol=1e-6, atol=1e-6)
    if model.task == "regression":
        np.testing.assert_array_equal(actual["predictions"], actual["scores"])
    else:
        assert actual["predictions"].tolist() == expected.predictions.tolist()
    assert ("probabilities" in actual) == (expected.probabilities is not None)
    if "probabilities" in actual:
        np.testing.assert_allclose(actual["probabilities"], expected.probabilities, atol=1e-6)
    return session


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_and_task_matches(kernel, task):
    rng = np.random.default_rng(0)
    # No hyperplane separates centered rows from the origin, so those scores would all be 0.
    scale = "none" if task == "one_class" and kernel in ("linear", "polynomial") else "auto"
    model = train_on_table(
        make_table(rng.random((60, 4)) + 1, task), task, [{"type": kernel}], scale=scale
    )
    # New rows go beyond the training range, and below zero.
    X = rng.normal(1.5, 1, (20, 4))
    X[0, 1] = np.nan
    if kernel in ("stump", "perceptron") and task != "one_class":
        X[1, 2] = 9.99e37  # A sentinel, at which these kernels' scores have converged.
    assert_onnx_matches(model, {"input": X}, model.predict_array(X))


@pytest.mark.parametrize("kernel", KERNELS)
def test_sparse_models_match_and_stay_small(kernel):
    X = sparse.random_array((140, 400), density=0.03, rng=0, format="csr")
    model = train_on_table(
        make_table(X[:120], "binary"), "binary", [{"type": kernel}], probability=False
    )
    assert_onnx_matches(model, {"input": X[120:].toarray()}, model.predict_array(X[120:]))
    assert len(export_to_onnx(model)) < 8 * 400 * model.predictor.machine.n_support / 2


@pytest.mark.parametrize("density", [1.0, 0.05])
def test_column_scales_match(density):
    X = sparse.random_array((80, 40), density=density, rng=0, format="csr")
    kernels = [
        {
            "type": name,
            "weight": 1 + seed,
            "scales": {str(j + 1): scale for j, scale in enumerate(make_scales(40, seed).tolist())},
        }
        for seed, name in enumerate(KERNELS)
    ]
    model = train_on_table(make_table(X[:60], "regression"), "regression", kernels, scale="none")
    assert_onnx_matches(model, {"input": X[60:].toarray()}, model.predict_array(X[60:]))


@pytest.mark.parametrize("scale", ["none", "standard", "minmax", "quantile", "robust"])
def test_weighted_bank_matches_for_every_scale(scale):
    X = np.random.default_rng(0).normal(size=(80, 3)).round(1)
    kernels = [
        {"type": "stump", "columns": "each"},
        {"type": "gaussian", "gamma": [0.1, 1]},
        {"type": "polynomial", "degree": [1, 2], "columns": ["1", "3"]},
        {"type": "perceptron"},
    ]
    model = train_on_table(make_table(X[:60], "multiclass"), "multiclass", kernels, scale=scale)
    assert_onnx_matches(model, {"input": X[60:] * 2}, model.predict_array(X[60:] * 2))


def test_categories_missing_values_and_dates_match():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "row_id": np.arange(60),
            "size": np.where(rng.random(60) < 0.2, np.nan, rng.random(60)),
            "grade": rng.choice(["1", "2", "größer", None], 60),
            "scores": rng.choice(["NA", "US"], 60),
            "joined": pd.to_datetime(rng.integers(18_000, 19_000, 60), unit="D"),
            "y": rng.random(60) < 0.5,
        }
    )
    model = train_on_table(read_dataframe(frame), "binary", [{"type": "gaussian"}])
    rows = [
        [0, 0.5, "größer", "NA", "2020-01-01"],
        [0, None, None, "US", None],
        [0, 1, 1, "unseen", "2020-01-03"],
    ]
    inputs = {
        "size": np.array([[0.5], [np.nan], [1.0]]),
        "grade": np.array([["größer"], [""], ["1.0"]], dtype=object),
        "scores.input": np.array([["NA"], ["US"], ["unseen"]], dtype=object),
        "joined": np.array([[18_262], [np.nan], [18_264]]),
    }
    metadata = assert_onnx_matches(model, inputs, model.predict_rows(rows)).get_modelmeta()
    assert json.loads(metadata.custom_metadata_map["classes"]) == [False, True]


def test_precomputed_kernel_is_rejected():
    X = np.random.default_rng(0).normal(size=(30, 3))
    model = train_on_table(make_table(X @ X.T, "binary"), "binary", [{"type": "precomputed"}])
    with pytest.raises(InputError, match="precomputed"):
        export_to_onnx(model)


@pytest.mark.parametrize("kernel", ["stump", "perceptron"])
def test_sentinel_value_matches(kernel):
    X = np.random.default_rng(0).normal(size=(80, 4))
    model = train_on_table(make_table(X, "binary"), "binary", [{"type": kernel}])
    X[::2, -1] = -9.99e37
    assert_onnx_matches(model, {"input": X}, model.predict_array(X))
