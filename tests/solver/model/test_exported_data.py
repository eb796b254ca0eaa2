"""Model files and ONNX files hold only the training data that docs/export.md lists."""

import io
import lzma
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse

import kernmill
from tests.solver.local_jobs import SINGLE_FIT, LocalJobs
from tests.solver.model.helpers import serialize_model

ROW_COUNT = 600
COMMON_LEVELS = [f"common-{index}" for index in range(100)]
INFREQUENT_LEVELS = [f"infrequent-{index}" for index in range(100)]
FORMAT_2_FILE = Path(__file__).with_name("infrequent_levels_format_2.kernmill.xz")


def make_customers():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "customer_id": [f"id-{row}" for row in range(ROW_COUNT)],
            "spend": rng.normal(size=ROW_COUNT),
            "city": COMMON_LEVELS * 5 + INFREQUENT_LEVELS,
            "notes": [f"free text about customer number {row}" for row in range(ROW_COUNT)],
            "diagnosis": rng.choice(["ignored-a", "ignored-b"], ROW_COUNT),
            "salary": ["stray-word", *map(str, rng.integers(1000, 9000, ROW_COUNT - 1))],
        }
    )
    return data.assign(y=np.where(data.spend > 0, "yes", "no"))


def train_on_customers(directory):
    jobs = LocalJobs(directory)
    jobs.add_dataset("main", make_customers())
    options = {"id": "customer_id", "ignore": ["diagnosis", "salary"], "C": 1, **SINGLE_FIT}
    return jobs.train_model(kernels=[{"type": "linear"}], **options)


def reload_model(model):
    return kernmill.load(io.BytesIO(serialize_model(model)))


def collect_constants(graph):
    """Return every float constant of an ONNX graph and its subgraphs."""
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer]
    arrays = [array.ravel() for array in arrays if array.dtype == float]
    for node in graph.node:
        arrays += [collect_constants(item.g) for item in node.attribute if item.HasField("g")]
    return np.concatenate([[], *arrays])


@pytest.fixture(scope="module", params=["trained now", "saved by 0.4.0"])
def customer_model(request, tmp_path_factory):
    if request.param == "trained now":
        return reload_model(train_on_customers(tmp_path_factory.mktemp("customers")))
    content = lzma.decompress(FORMAT_2_FILE.read_bytes())
    assert b"infrequent-7" in content and b"stray-word" in content
    return kernmill.load(io.BytesIO(content))


@pytest.mark.parametrize(
    "text", ["infrequent-", "stray-word", "ignored-", "id-1", "about customer"]
)
def test_exports_omit_text_that_the_model_does_not_use(customer_model, text):
    for content in (serialize_model(customer_model), customer_model.to_onnx()):
        assert b"common-7" in content
        assert content.count(text.encode()) == 0


def test_only_levels_absent_from_training_cause_a_warning(customer_model, tmp_path):
    data = make_customers()
    data.to_csv(tmp_path / "training.csv", index=False)
    for model in (customer_model, reload_model(customer_model)):
        on_training = model.predict(tmp_path / "training.csv")
        assert on_training.warnings == []
        assert np.mean(on_training.predictions == data.y) > 0.95
        on_unknown = model.predict(data.tail(1).assign(city="elsewhere"))
        assert on_unknown.scores == pytest.approx(on_training.scores[-1:])
        assert len(on_unknown.warnings) == 1 and "'elsewhere'" in on_unknown.warnings[0]


@pytest.mark.parametrize("scale", ["auto", "minmax", "quantile"])
def test_onnx_omits_features_that_no_kernel_reads(tmp_path, scale):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"signal": rng.normal(size=80), "unread": 5000 + rng.random(80)})
    data["group"] = rng.choice(["unread-a", "unread-b"], 80)
    data.loc[::9, "unread"] = np.nan
    jobs = LocalJobs(tmp_path)
    jobs.add_dataset("main", data.assign(y=data.signal > 0))
    model = jobs.train_model(
        kernels=[{"type": "linear", "columns": "each"}], scale=scale, C=1, **SINGLE_FIT
    )
    # This is the state in which MKL leaves a kernel whose weight is zero.
    machine = model.predictor.machine
    machine.table = machine.table._replace(terms=machine.table.terms[:1])
    model = reload_model(model)

    content = model.to_onnx()
    constants = collect_constants(onnx.load_from_string(content).graph)
    assert constants[(constants >= 5000) & (constants <= 5001)].tolist() == []
    assert content.count(b"unread-") == 0
    inputs = {name: data[[name]].to_numpy() for name in data}
    (scores,) = onnxruntime.InferenceSession(content).run(["scores"], inputs)
    np.testing.assert_allclose(scores, model.predict(data).scores, atol=1e-6)


def test_onnx_of_a_constant_model_holds_no_training_value(tmp_path):
    values = 5000 + np.random.default_rng(0).random((40, 2))
    fitted = kernmill.KernelRegressor("stump", C=1, epsilon=1e6, scale="quantile")
    model = reload_model(fitted.fit(values, values[:, 0] - 5000).model_)
    content = model.to_onnx()
    assert np.count_nonzero(collect_constants(onnx.load_from_string(content).graph) >= 5000) == 0
    (scores,) = onnxruntime.InferenceSession(content).run(["scores"], {"input": values})
    np.testing.assert_allclose(scores, model.predict(values).scores)


@pytest.mark.parametrize("scale", ["none", "standard", "auto", "robust"])
def test_onnx_holds_only_the_median_from_rows_that_are_not_support_vectors(scale):
    X = np.random.default_rng(0).normal(size=(200, 3))
    y = X[:, 0] > 0
    X[::7, 1] = np.nan
    model = reload_model(kernmill.KernelClassifier("stump", C=1, scale=scale).fit(X, y).model_)
    support_rows = [item["row"] - 1 for item in model.support_vectors(None)["items"]]
    other_values = np.delete(X, support_rows, axis=0)
    constants = collect_constants(onnx.load_from_string(model.to_onnx()).graph)
    median = np.nanquantile(X[:, 1], 0.5, method="lower")
    assert len(other_values) > 100
    assert (median in constants) == (scale in ("none", "standard"))
    assert set(np.intersect1d(constants, other_values)) <= {median}


@pytest.mark.parametrize("kernel", ["linear", "stump"])
def test_onnx_of_additive_model_omits_levels_that_no_support_vector_has(kernel):
    data = pd.DataFrame({"x": np.linspace(-1, 1, 100), "city": ["common-a", "common-b"] * 50})
    data.loc[[0, 1], "city"] = "outlying"
    fitted = kernmill.KernelClassifier(["linear", kernel], C=1, normalize="none")
    model = reload_model(fitted.fit(data, data.x > 0).model_)
    cities = {item["values"]["city"] for item in model.support_vectors(None)["items"]}
    assert cities == {"common-a", "common-b"}
    content = model.to_onnx()
    assert content.count(b"outlying") == 0
    inputs = {name: data[[name]].to_numpy() for name in data}
    (scores,) = onnxruntime.InferenceSession(content).run(["scores"], inputs)
    np.testing.assert_allclose(scores, model.predict(data).scores, atol=1e-6)


def test_onnx_of_linear_model_omits_maxima_of_columns_that_no_support_vector_has():
    X = np.diag(np.random.default_rng(0).uniform(1, 2, 100))
    X[:, 0] = np.linspace(-1, 1, 100)
    fitted = kernmill.KernelClassifier("linear", C=10).fit(sparse.csr_array(X), X[:, 0] > 0)
    model = reload_model(fitted.model_)
    support_rows = [item["row"] - 1 for item in model.support_vectors(None)["items"]]
    other_values = np.delete(np.diag(X), [0, *support_rows])
    content = model.to_onnx()
    constants = collect_constants(onnx.load_from_string(content).graph)
    assert len(other_values) > 10
    assert np.intersect1d(constants, other_values).tolist() == []
    (scores,) = onnxruntime.InferenceSession(content).run(["scores"], {"input": X})
    np.testing.assert_allclose(scores, model.predict(X).scores, atol=1e-6)
