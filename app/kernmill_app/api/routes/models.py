"""Routes that list, describe, import, export and delete models."""

import asyncio
import io
import re
from functools import partial
from typing import Annotated, Any, Literal

import orjson
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import RowMapping

from kernmill_app.api import openapi
from kernmill_app.api.dependencies.access import PREDICT, TRAIN
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.filters import TagFilters, parse_label_filters
from kernmill_app.api.dependencies.listings import build_list_response
from kernmill_app.api.dependencies.pagination import (
    PageRequestDep,
    compute_next_cursor,
    paginate_by_offset,
)
from kernmill_app.api.dependencies.raw_body import receive_upload
from kernmill_app.api.dependencies.responses import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE, MODEL_HEADER
from kernmill_app.api.schemas.common import Listing
from kernmill_app.api.schemas.models import KernelWeight, StoredModel
from kernmill_app.core.errors import Conflict
from kernmill_app.ingest import model_files
from kernmill_app.serving import csv_writer, json_codec
from kernmill_app.store.db import schema
from kernmill_app.store.repositories import models
from kernmill_app.store.repositories.queries import select_by_labels
from kernmill_solver.common.errors import InputError
from kernmill_solver.model.model import Model
from kernmill_solver.spec import Task

router = APIRouter(prefix="/v1/models", tags=["models"])

# Files stored by these releases hold unneeded training values, which saving them again removes.
_UNREDACTED_VERSIONS = ("0.1.", "0.2.", "0.3.", "0.4.")
# In the summaries of every release, only scalars and class labels come before this member.
_COLUMNS_MEMBER = re.compile(rb',"columns":\[(?:"(?:[^"\\]++|\\.)*+",?)*+\]')


def _serialize_model(row: RowMapping) -> bytes:
    """Return the JSON of a `StoredModel`, for a row with `models.UNPARSED_COLUMNS`.

    The summary's `columns` are copied as text: parsed, they take ten times their stored size.
    """
    summary_json = memoryview(row["summary"].encode())
    match = _COLUMNS_MEMBER.search(summary_json)
    start, stop = match.span() if match else (0, 0)
    summary = orjson.loads(b"".join([summary_json[:start], summary_json[stop:]]))
    metadata = {name: value for name, value in row.items() if name != "summary"}
    model_json = StoredModel.model_validate(summary | metadata).model_dump_json().encode()
    return b"".join([model_json.removesuffix(b"}"), summary_json[start:stop], b"}"])


@router.get(
    "", operation_id="list_models", response_model=Listing[StoredModel], dependencies=[PREDICT]
)
def list_models(
    state: AppStateDep,
    page_request: PageRequestDep,
    dataset: str | None = None,
    sha256: Annotated[str | None, Query(description="The SHA-256 of a training file.")] = None,
    task: Task | None = None,
    seed: int | None = None,
    version: Annotated[
        str | None, Query(description="The Kernmill version that trained it.")
    ] = None,
    tag: TagFilters = None,
) -> Any:
    """List the models, newest first."""
    labels = parse_label_filters(
        tag, dataset=dataset, sha256=sha256, task=task, seed=seed, version=version
    )
    query = select_by_labels(schema.models, labels).with_only_columns(*models.UNPARSED_COLUMNS)
    return build_list_response(
        state.engine, query, schema.models.c.id, page_request, _serialize_model
    )


@router.post(
    "",
    operation_id="import_model",
    status_code=201,
    response_model=StoredModel,
    dependencies=[TRAIN],
    openapi_extra=openapi.BINARY_FILE_BODY,
)
async def import_model(request: Request, state: AppStateDep) -> Any:
    """Store a model file that a server has exported. It gets a new id."""
    async with receive_upload(request, state.settings.max_upload_bytes) as upload:
        model_id = await state.upload_pool.run(model_files.import_model, state.engine, upload.path)
    row = await asyncio.to_thread(models.get_unparsed, state.engine, model_id)
    headers = {"Location": f"/v1/models/{model_id}"}
    return Response(_serialize_model(row), 201, headers, JSON_MEDIA_TYPE)


@router.get(
    "/{model}", operation_id="get_model", response_model=StoredModel, dependencies=[PREDICT]
)
def get_model(model: str, state: AppStateDep) -> Any:
    """Get a model's spec, solution, metrics and lineage, by its id or an alias."""
    row = models.get_unparsed(state.engine, model)
    return Response(_serialize_model(row), media_type=JSON_MEDIA_TYPE)


@router.get(
    "/{model}/kernels",
    operation_id="list_kernels",
    response_model=Listing[KernelWeight],
    dependencies=[PREDICT],
)
async def list_kernels(
    model: str, state: AppStateDep, page_slice: Annotated[slice, paginate_by_offset(1000, 10_000)]
) -> Any:
    """List the model's kernels by descending weight."""
    loaded_model = (await state.model_cache.get_or_load(model)).model
    start, stop, _ = page_slice.indices(loaded_model.n_kernels)
    items = await state.batch_pool.run(loaded_model.kernel_weights, start, stop)
    return {"items": items, "next": compute_next_cursor(page_slice, loaded_model.n_kernels)}


@router.get(
    "/{model}/out-of-fold",
    operation_id="out_of_fold",
    dependencies=[TRAIN],
    responses={200: {"content": {"text/csv": {}}}},
)
async def get_out_of_fold_predictions(
    model: str, state: AppStateDep, format: Literal["json", "csv"] = "json"
) -> Response:
    """Get the evaluation's prediction for each held-out row, as equal-length columns."""
    loaded = await state.model_cache.get_or_load(model)
    columns = await state.batch_pool.run(loaded.model.out_of_fold)
    if columns is None:
        raise Conflict(f'{loaded.id} was trained with "evaluate": "none".', "not_evaluated")
    if format == "csv":
        flat_columns = csv_writer.flatten_class_columns(columns, loaded.model.classes)
        return StreamingResponse(csv_writer.iter_csv_chunks(flat_columns), media_type="text/csv")
    return StreamingResponse(json_codec.iter_json_chunks(columns), media_type=JSON_MEDIA_TYPE)


def _export_model_file(model: Model) -> bytes:
    file = io.BytesIO()
    model.save(file)
    return file.getvalue()


def _export_onnx(model: Model, coverage: float | None) -> bytes:
    from kernmill_solver.onnx_export.export import (
        export_to_onnx,  # Slow to import, and rarely used.
    )

    return export_to_onnx(model, coverage)


@router.get(
    "/{model}/export",
    operation_id="export_model",
    dependencies=[TRAIN],  # A model file holds training rows: its support vectors.
    response_class=Response,
    responses={200: {"content": {BINARY_MEDIA_TYPE: {}}}},
)
async def export_model(
    model: str,
    state: AppStateDep,
    format: Literal["kernmill", "onnx"] = "kernmill",
    coverage: float | None = None,
) -> Response:
    """Download the model file, for `kernmill.load` or another server, or an ONNX graph.

    Both include the preprocessing. `coverage` adds prediction intervals to an ONNX graph.
    """
    if coverage is not None and format != "onnx":
        message = "coverage: it applies to format=onnx. A model file serves every coverage."
        raise InputError(message, "invalid_request", "coverage")
    row = await asyncio.to_thread(models.get_metadata, state.engine, model)
    headers = {
        "Content-Disposition": f'attachment; filename="{row["id"]}.{format}"',
        MODEL_HEADER: row["id"],
    }
    if format == "onnx" or row["lineage"]["version"].startswith(_UNREDACTED_VERSIONS):
        loaded = await state.model_cache.get_or_load(row["id"])
        export = (
            partial(_export_onnx, coverage=coverage) if format == "onnx" else _export_model_file
        )
        content = await state.batch_pool.run(export, loaded.model)
        return Response(content, 200, headers, BINARY_MEDIA_TYPE)
    headers["Content-Length"] = str(row["size"])
    return StreamingResponse(
        models.read_model_file(state.engine, row), 200, headers, BINARY_MEDIA_TYPE
    )


@router.delete("/{model}", operation_id="delete_model", status_code=204, dependencies=[TRAIN])
def delete_model(model: str, state: AppStateDep) -> None:
    """Delete a model that no alias points at."""
    models.delete_model(state.engine, model)
    state.invalidate_caches()
