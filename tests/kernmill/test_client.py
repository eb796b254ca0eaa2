import io
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse
from sklearn.svm import SVC

import kernmill

SINGLE_FIT_SPEC = {
    "kernels": [{"type": "gaussian", "gamma": 0.5}],
    "C": 3,
    "evaluate": "none",
    "probability": False,
}
X = np.random.default_rng(0).normal(size=(80, 3))
Y = np.where(X[:, 0] * X[:, 1] > 0, "same", "opposite").astype(object)


@pytest.mark.parametrize(
    "convert", [np.asarray, sparse.csr_matrix, pd.DataFrame, np.ndarray.tolist]
)
def test_arrays_frames_and_lists_train_the_same_model_as_scikit_learn(client, convert):
    model = client.train(convert(X), Y, scale="none", tolerance=1e-9, **SINGLE_FIT_SPEC)
    reference = SVC(gamma=0.5, C=3, tol=1e-8).fit(X, Y)
    response = client.predict(model["id"], convert(X[:9] + 0.1))
    assert response["predictions"] == reference.predict(X[:9] + 0.1).tolist()
    np.testing.assert_allclose(
        response["scores"], reference.decision_function(X[:9] + 0.1), atol=1e-3
    )


def test_rows_files_and_the_exported_model_agree(client, customers):
    progress_updates = []
    model = client.train(
        customers(0), target="churn", on_progress=progress_updates.append, **SINGLE_FIT_SPEC
    )["id"]
    assert progress_updates[-1]["status"] == "succeeded"
    new_rows = customers(1, 6).drop(columns="churn").astype({"tenure": "Int64"})
    new_rows.loc[0, "tenure"] = new_rows.loc[1, "plan"] = None
    new_rows.to_csv("new.csv", index=False, sep=";", decimal=",", float_format="%.4f")
    expected = client.predict(model, new_rows)["scores"]

    assert client.export(model, "model.kernmill") == model
    local_model, imported_id = (
        kernmill.load("model.kernmill"),
        client.import_model("model.kernmill")["id"],
    )
    for data in (
        "new.csv",
        Path("new.csv"),
        new_rows[["plan", "spend", "tenure"]],
        new_rows.to_dict("list"),
    ):
        assert client.predict(imported_id, data)["scores"] == pytest.approx(expected)
        assert local_model.predict(data).scores == pytest.approx(expected)
    for rows in (
        new_rows.to_dict("records"),
        new_rows.to_numpy(),
        new_rows.to_numpy().tolist() * 200,
    ):
        assert client.predict(model, rows)["scores"][:6] == pytest.approx(expected)

    csv_buffer = io.BytesIO()
    assert client.predict_csv(model, "new.csv", csv_buffer)["model"] == model
    assert pd.read_csv(io.BytesIO(csv_buffer.getvalue()))["score"].tolist() == pytest.approx(
        expected
    )

    client.export(model, "model.onnx", "onnx")
    onnx_inputs = {
        name: new_rows[[name]].to_numpy(float, na_value=np.nan) for name in ("tenure", "spend")
    }
    onnx_inputs["plan"] = new_rows[["plan"]].fillna("").to_numpy(object)
    scores = onnxruntime.InferenceSession("model.onnx").run(["scores"], onnx_inputs)[0]
    assert scores == pytest.approx(expected, abs=1e-6)


def test_small_and_large_arrays_give_equal_predictions(client):
    model = client.train(X, X[:, 0], **SINGLE_FIT_SPEC)["id"]
    with_missing_values = np.where(X > 1, np.nan, X).astype(np.float32)
    for rows in (
        with_missing_values,
        X.astype(int),
        np.asfortranarray(X),
    ):
        expected = client.predict(model, np.tile(rows, (9, 1)))["scores"][:80]
        assert client.predict(model, rows)["scores"] == pytest.approx(expected, abs=1e-12)
    with pytest.raises(kernmill.KernmillError, match="4 values, and the model takes 3"):
        client.predict(model, np.column_stack([X, X[:, 0]]))
    with pytest.raises(kernmill.KernmillError, match="not a finite number"):
        client.predict(model, np.array([[0, np.inf, 0]]))
    for rows in (X, X.tolist(), np.tile(X, (9, 1))):
        with pytest.raises(kernmill.KernmillError, match="tpo"):
            client.explain(model, rows, tpo=1)


def test_masked_value_is_treated_as_missing(client):
    model = client.train(X, X[:, 0], **SINGLE_FIT_SPEC)["id"]
    client.export(model, "model.kernmill")
    masked = np.ma.masked_greater(X, 1)
    expected = pytest.approx(client.predict(model, np.where(X > 1, np.nan, X))["scores"])
    assert client.predict(model, masked)["scores"] == expected
    assert kernmill.load("model.kernmill").predict(masked).scores == expected


def test_rejected_spec_names_field_and_deletes_uploaded_dataset(client, customers):
    initial_ids = {dataset["id"] for dataset in client.datasets()}
    with pytest.raises(kernmill.KernmillError, match="chrun") as exc_info:
        client.train(customers(0), target="chrun")
    assert (exc_info.value.status, exc_info.value.field) == (422, "target")
    assert {dataset["id"] for dataset in client.datasets()} == initial_ids


def test_list_methods_fetch_every_page(client):
    kernels = [{"type": "gaussian", "gamma": np.linspace(0.1, 2, 1100)}]
    model = client.train(X[:20], Y[:20], **SINGLE_FIT_SPEC | {"kernels": kernels})
    shares = [kernel["share"] for kernel in client.kernels(model["id"])]
    assert (len(shares), sum(shares)) == (1100, pytest.approx(1))


@pytest.mark.parametrize("name", ["..", "", "a/../../keys"])
def test_path_traversal_in_name_is_rejected(client, name):
    with pytest.raises(kernmill.KernmillError) as exc_info:
        client.alias(name)
    assert exc_info.value.code == "invalid_name"


def test_local_server_is_discovered_without_configuration(server, monkeypatch):
    monkeypatch.delenv("KERNMILL_URL", raising=False)
    monkeypatch.delenv("KERNMILL_API_KEY", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", server.env["XDG_STATE_HOME"])
    with kernmill.Client() as client:
        assert client.create_key("found", "predict")["role"] == "predict"
    with pytest.raises(kernmill.KernmillError, match="no API key"):
        kernmill.Client(server.url + "/elsewhere")
