"""A spec's column scales and kernel weights reach the saved model."""

import io

import numpy as np
import pandas as pd
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.model.model import Model
from kernmill_solver.readers import read_dataframe
from tests.solver.local_jobs import SINGLE_FIT, LocalJobs
from tests.solver.model.helpers import serialize_model
from tests.solver.reference import compute_kernel

KERNELS = [
    {"type": "laplacian", "gamma": 1.0, "scales": {"a": 0.2, "color": 3.0}, "weight": 2.0},
    {"type": "gaussian", "gamma": 1.0, "scales": {"b": 0.0, "color": 0.1}, "weight": 0.5},
    {"type": "stump", "scales": {"a": 0.01, "b": 0.3, "color": 0.0}, "weight": 1.0},
    {"type": "linear", "scales": {"a": 4.0}, "weight": 0.1},
]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 60)).round(3)
    color = rng.choice(["red", "green", "blue"], 60)
    return pd.DataFrame({"a": a, "b": b, "color": color, "y": np.sin(4 * a) + b * (color == "red")})


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, frame):
    jobs = LocalJobs(tmp_path_factory.mktemp("data"))
    jobs.add_dataset("main", frame[:50])
    return jobs


@pytest.fixture(scope="module")
def model(jobs):
    trained = jobs.train_model(kernels=KERNELS, C=5, scale="none", normalize="none", **SINGLE_FIT)
    return Model.load(io.BytesIO(serialize_model(trained)))


@pytest.fixture(scope="module")
def matrices(frame):
    """The unweighted kernels between all rows and the training rows."""
    X = pd.get_dummies(frame.drop(columns="y")).to_numpy(float)
    features = ["a", "b", "color", "color", "color"]
    scales = np.array([[kernel["scales"].get(name, 1) for name in features] for kernel in KERNELS])
    return np.array(
        [
            compute_kernel(each["type"], X, X[:50], scales=scales[k])
            for k, each in enumerate(KERNELS)
        ]
    )


def test_saved_model_predicts_by_formula(model, frame, matrices):
    kernel = np.tensordot(model.catalog.arrays["weight"], matrices, 1)
    machine = model.predictor.machine
    is_same_row = (machine.support[:, None, :2] == frame[["a", "b"]].to_numpy()).all(axis=2)
    expected = kernel[:, is_same_row.argmax(axis=1)] @ machine.coefficients.toarray()[0]
    scores = model.predict(read_dataframe(frame.drop(columns="y"))).scores.ravel()
    assert np.ptp(scores) > 1
    assert scores - scores[0] == pytest.approx(expected - expected[0], abs=1e-9)


def test_shares_are_fractions_of_weighted_variance(model, matrices):
    variances = [gram.diagonal().mean() - gram.mean() for gram in matrices[:, :50]]
    expected = model.catalog.arrays["weight"] * variances
    assert model.catalog.shares == pytest.approx(expected / expected.sum())
    listed = [model.catalog.describe_kernel(index) for index in range(4)]
    assert [kernel["scales"] for kernel in listed] == [kernel["scales"] for kernel in KERNELS]
    assert listed[2]["name"] == "stump"


@pytest.mark.parametrize(
    ("scales", "message"), [({"colour": 0}, "colour"), ({"y": 2}, "is not a feature")]
)
def test_scale_of_unknown_column_is_rejected(jobs, scales, message):
    with pytest.raises(InputError, match=message) as error:
        jobs.check_job(kernels=[{"type": "stump"}, {"type": "rbf", "scales": scales}])
    assert error.value.field == "kernels[1].scales"
