"""The Open Inference Protocol (V2) over REST. A model's version is its id."""

from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Header, Request, Response

from kernmill_app.api import openapi
from kernmill_app.api.dependencies.access import OPEN, PREDICT
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.disconnects import run_while_connected
from kernmill_app.api.dependencies.raw_body import read_body, validate_document
from kernmill_app.api.dependencies.readiness import check_ready_to_predict
from kernmill_app.api.dependencies.responses import (
    BINARY_MEDIA_TYPE,
    JSON_MEDIA_TYPE,
    MODEL_HEADER,
    build_spooled_response,
)
from kernmill_app.core.errors import NotFound
from kernmill_app.serving import json_codec, tensors
from kernmill_app.serving.batches import PredictionBatches, is_short_request
from kernmill_app.serving.model_cache import LoadedModel
from kernmill_app.serving.tensors import InferenceRequest
from kernmill_app.state import AppState
from kernmill_solver import __version__
from kernmill_solver.common.errors import InputError
from kernmill_solver.model.model import Model
from kernmill_solver.readers import read_array, read_columns
from kernmill_solver.tables import Table
from kernmill_solver.tables.names import exclude_names

router = APIRouter(prefix="/v2", tags=["open inference protocol"])

_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_JsonLength = Annotated[
    int | None,
    Header(
        alias=_JSON_LENGTH_HEADER,
        ge=0,
        description="The length of the JSON that precedes binary tensors.",
    ),
]


@router.get("/health/live", operation_id="v2_live", dependencies=[OPEN])
async def check_server_live() -> dict[str, bool]:
    """Check that the API process is running."""
    return {"live": True}


@router.get("/health/ready", operation_id="v2_ready", dependencies=[OPEN])
async def check_server_ready(state: AppStateDep) -> dict[str, bool]:
    """Check that the server can predict. The status is 503 if it cannot."""
    await check_ready_to_predict(state)
    return {"live": True, "ready": True}  # The specification says `live`; KServe reads `ready`.


@router.get("", operation_id="v2_server", dependencies=[PREDICT])
async def get_server_metadata() -> dict[str, Any]:
    """Get the server's name, version and protocol extensions."""
    return {"name": "kernmill", "version": __version__, "extensions": ["binary_tensor_data"]}


async def _load_model(request: Request, state: AppState, model: str) -> LoadedModel:
    """Return `model`, whose id must equal the `version` in the path if there is one."""
    version = request.path_params.get("version")
    loaded = await state.model_cache.get_or_load(model)
    if version not in (None, loaded.id):
        raise NotFound("version", f"{model}/{version}")
    return loaded


@router.get("/models/{model}/ready", operation_id="v2_model_ready", dependencies=[PREDICT])
@router.get(
    "/models/{model}/versions/{version}/ready", operation_id="v2_ready_at", dependencies=[PREDICT]
)
async def check_model_ready(
    model: str, state: AppStateDep, request: Request
) -> dict[str, str | bool]:
    """Check that the model exists and can be loaded."""
    await _load_model(request, state, model)
    return {"name": model, "ready": True}


@router.get("/models/{model}", operation_id="v2_model", dependencies=[PREDICT])
@router.get(
    "/models/{model}/versions/{version}", operation_id="v2_model_at", dependencies=[PREDICT]
)
async def get_model_metadata(model: str, state: AppStateDep, request: Request) -> dict[str, Any]:
    """Get the names, datatypes and shapes of the model's input and output tensors."""
    loaded = await _load_model(request, state, model)
    return {
        "name": model,
        "versions": [loaded.id],
        "platform": "kernmill",
        "inputs": _describe_inputs(loaded.model),
        "outputs": _describe_outputs(loaded.model),
    }


def _describe_tensor(name: str, datatype: str, *row_shape: int) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": [-1, *row_shape]}


def _describe_inputs(model: Model) -> list[dict[str, Any]]:
    inputs = model.schema.inputs
    datatypes = {
        name: "BYTES"
        if entry.is_duration
        else {"number": "FP64", "boolean": "BOOL"}.get(entry.type, "BYTES")
        for name, entry in inputs.column_types.items()
    }
    if set(datatypes.values()) <= {"FP64"}:
        return [_describe_tensor("input", "FP64", len(inputs.names))]
    shapes = {name: [len(elements)] for name, elements in inputs.vectors.items()}
    return [
        _describe_tensor(name, datatypes.get(name, "FP64"), *shapes.get(name, []))
        for name in inputs.nest_names(exclude_names(inputs.names, inputs.optional))
    ]


def _describe_outputs(model: Model) -> list[dict[str, Any]]:
    n_classes = len(model.classes or [])
    label_datatype = "FP64" if model.task == "regression" else tensors.get_datatype(model.labels)
    outputs = [
        _describe_tensor("predictions", label_datatype),
        _describe_tensor("scores", "FP64", n_classes)
        if n_classes > 2
        else _describe_tensor("scores", "FP64"),
    ]
    if model.spec.probability:
        outputs.append(_describe_tensor("probabilities", "FP64", n_classes))
    return outputs


@router.post(
    "/models/{model}/infer",
    operation_id="v2_infer",
    dependencies=[PREDICT],
    openapi_extra=openapi.INFERENCE_BODY,
)
@router.post(
    "/models/{model}/versions/{version}/infer",
    operation_id="v2_infer_at",
    dependencies=[PREDICT],
    openapi_extra=openapi.INFERENCE_BODY,
)
async def predict_tensors(
    model: str, state: AppStateDep, request: Request, json_length: _JsonLength = None
) -> Response:
    """Predict for one tensor of shape [rows, features], or for one tensor per column."""
    loaded = await _load_model(request, state, model)
    body = await read_body(request, state.settings.max_body_bytes, "Send fewer rows.")
    if len(body) > json_codec.MAX_INLINE_BODY_BYTES:
        return await run_while_connected(
            request,
            state.batch_pool.run,
            lambda: _run_inference(model, loaded, *_decode_request(body, json_length)),
        )
    inference, arrays = _decode_request(body, json_length)
    row_count = max(map(len, arrays.values()))
    run_in_pool = partial(state.run_small_request, loaded, row_count)
    if is_short_request(loaded, row_count):
        return await run_in_pool(_run_inference, model, loaded, inference, arrays)
    return await run_while_connected(
        request, run_in_pool, _run_inference, model, loaded, inference, arrays
    )


def _decode_request(
    body: bytes, json_length: int | None
) -> tuple[InferenceRequest, dict[str, np.ndarray]]:
    document, binary_data = tensors.split_body(body, json_length)
    inference = validate_document(InferenceRequest, document)
    return inference, tensors.decode_inputs(inference, binary_data)


def _build_table(model: Model, arrays: dict[str, np.ndarray]) -> Table:
    name, array = next(iter(arrays.items()))
    is_column = name in model.schema.vectors or (name in model.schema and array.size == len(array))
    if len(arrays) > 1 or is_column:
        return read_columns(arrays, model.schema)
    if array.ndim == 2:
        return read_array(array, model.schema)
    raise InputError(
        f"Input {name!r:.80} is not a column of the model, so it must have the shape "
        f"[rows, {len(model.columns)}].",
        "invalid_tensor",
    )


def _run_inference(
    model_name: str, loaded: LoadedModel, inference: InferenceRequest, arrays: dict[str, np.ndarray]
) -> Response:
    batches = PredictionBatches(loaded, [_build_table(loaded.model, arrays)])
    response_fields = {"model_name": model_name, "model_version": loaded.id}
    body, json_length = tensors.encode_response(inference, batches, response_fields)
    headers = {MODEL_HEADER: loaded.id}
    if json_length == body.size:
        return build_spooled_response(body, headers, JSON_MEDIA_TYPE)
    headers[_JSON_LENGTH_HEADER] = str(json_length)
    return build_spooled_response(body, headers, BINARY_MEDIA_TYPE)
