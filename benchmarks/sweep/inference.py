"""Time prediction, explanation, export and import of a trained model."""

import io
import pickle
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import orjson
from sklearn.svm import SVC

import kernmill
from benchmarks.sweep.context import (
    CLI,
    CLIENT,
    HTTP,
    IN_PROCESS,
    V2,
    Operation,
    SweepCase,
    SweepContext,
    make_dataset,
)
from benchmarks.sweep.training import GAMMA, GAUSSIAN_SPEC

_JSON_HEADERS = {"Content-Type": "application/json"}
STUMP_SPEC = GAUSSIAN_SPEC | {"kernels": [{"type": "stump"}]}


def _train_and_load(
    context: SweepContext, n_rows: int, spec: dict[str, Any]
) -> tuple[str, kernmill.LocalModel]:
    model_id = context.client.train(*make_dataset(n_rows), **spec)["id"]
    context.client.export(model_id, context.directory / "model")
    return model_id, kernmill.load(context.directory / "model")


def _build_json_request(context: SweepContext, route: str, X: np.ndarray) -> Operation:
    body = orjson.dumps({"rows": X}, option=orjson.OPT_SERIALIZE_NUMPY)
    return partial(context.send_request, "POST", route, content=body, headers=_JSON_HEADERS)


def _build_tensor_request(context: SweepContext, model_id: str, X: np.ndarray) -> Operation:
    tensor: dict[str, Any] = {"name": "input", "shape": X.shape, "datatype": "FP64"}
    tensor["parameters"] = {"binary_data_size": X.nbytes}
    json_header = orjson.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    headers = {"Inference-Header-Content-Length": str(len(json_header))}
    route = f"/v2/models/{model_id}/infer"
    return partial(
        context.send_request, "POST", route, content=json_header + X.tobytes(), headers=headers
    )


def iter_predict_cases(context: SweepContext) -> Iterator[SweepCase]:
    operations: dict[str, Operation]
    for n_rows in (1, 1_000, 100_000):
        name = f"{n_rows:,} row{'s' * (n_rows > 1)}"
        if context.is_selected(name):
            model_id, local_model = _train_and_load(context, 2_000, GAUSSIAN_SPEC)
            X, peer = make_dataset(n_rows, seed=1)[0], SVC(gamma=GAMMA).fit(*make_dataset(2_000))
            operations = {
                IN_PROCESS: partial(local_model.predict, X),
                HTTP: _build_json_request(context, f"/v1/models/{model_id}/predict", X),
                V2: _build_tensor_request(context, model_id, X),
                CLIENT: partial(context.client.predict, model_id, X),
                CLI: partial(context.run_cli, "predict", model_id, context.write_csv(X, X[:, 0])),
            }
            yield SweepCase(name, "SVC", partial(peer.decision_function, X), operations)


def iter_explain_cases(context: SweepContext) -> Iterator[SweepCase]:
    """No other library explains these models exactly, so the peer is Kernmill's prediction."""
    operations: dict[str, Operation]
    for kernel, spec in (("stump", STUMP_SPEC), ("gaussian", GAUSSIAN_SPEC)):
        for n_rows in (1, 20_000):
            name = f"{kernel}, {n_rows:,} row{'s' * (n_rows > 1)}"
            if context.is_selected(name):
                model_id, local_model = _train_and_load(context, 2_000, spec)
                X = make_dataset(n_rows, seed=1)[0]
                operations = {
                    IN_PROCESS: partial(local_model.explain, X),
                    HTTP: _build_json_request(context, f"/v1/models/{model_id}/explain", X),
                    CLIENT: partial(context.client.explain, model_id, X),
                    CLI: partial(
                        context.run_cli, "explain", model_id, context.write_csv(X, X[:, 0])
                    ),
                }
                yield SweepCase(
                    name, "Predicting them", partial(local_model.predict, X), operations
                )
        name = f"{kernel}, 20,000 rows, as arrays"
        if context.is_selected(name):
            model_id, local_model = _train_and_load(context, 2_000, spec)
            X = make_dataset(20_000, seed=1)[0]
            file = io.BytesIO()
            np.save(file, X)
            route = f"/v1/models/{model_id}/explain?name=rows.npy&format=npz"
            operations = {
                IN_PROCESS: partial(local_model.explain, X),
                HTTP: partial(context.send_request, "POST", route, content=file.getvalue()),
                CLIENT: partial(context.client.explain_arrays, model_id, X),
            }
            yield SweepCase(name, "Predicting them", partial(local_model.predict, X), operations)


def iter_model_file_cases(context: SweepContext) -> Iterator[SweepCase]:
    """The peer pickles an array with the shape of the support vectors."""
    operations: dict[str, Operation]
    for n_rows in (300, 50_000):
        kinds = {"kernmill": "exported", "onnx": "exported as ONNX", "import": "imported"}
        names = {kind: f"{text}, {n_rows:,} training rows" for kind, text in kinds.items()}
        if not any(map(context.is_selected, names.values())):
            continue
        model_id, local_model = _train_and_load(context, n_rows, GAUSSIAN_SPEC)
        support_vectors = make_dataset(local_model.describe()["solution"]["support_vectors"])[0]
        for export_format, export_locally in (
            ("kernmill", _save_to_memory),
            ("onnx", kernmill.LocalModel.to_onnx),
        ):
            if context.is_selected(names[export_format]):
                route = f"/v1/models/{model_id}/export?format={export_format}"
                operations = {
                    IN_PROCESS: partial(export_locally, local_model),
                    HTTP: partial(context.send_request, "GET", route),
                    CLIENT: partial(
                        context.client.export, model_id, context.directory / "copy", export_format
                    ),
                    CLI: partial(
                        context.run_cli,
                        "models",
                        "export",
                        model_id,
                        "copy",
                        "--format",
                        export_format,
                    ),
                }
                yield SweepCase(
                    names[export_format],
                    "pickle",
                    partial(pickle.dumps, support_vectors),
                    operations,
                )
        if context.is_selected(names["import"]):
            file = context.directory / "model"
            operations = {
                IN_PROCESS: partial(kernmill.load, file),
                HTTP: partial(
                    context.send_request, "POST", "/v1/models", content=file.read_bytes()
                ),
                CLIENT: partial(context.client.import_model, file),
                CLI: partial(context.run_cli, "models", "import", file),
            }
            yield SweepCase(
                names["import"],
                "pickle",
                partial(pickle.loads, pickle.dumps(support_vectors)),
                operations,
            )


def _save_to_memory(local_model: kernmill.LocalModel) -> None:
    local_model.save(io.BytesIO())
