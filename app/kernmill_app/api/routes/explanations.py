"""Routes that explain a model: contributions, curves, stumps, importance and support vectors."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Request, Response

from kernmill_app.api import openapi
from kernmill_app.api.dependencies.access import PREDICT, TRAIN, TrainCaller
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.disconnects import (
    Result,
    cancel_on_disconnect,
    run_while_connected,
)
from kernmill_app.api.dependencies.job_waiting import collect_job_result, is_async_preferred
from kernmill_app.api.dependencies.json_body import JsonBodyRoute, describe_body
from kernmill_app.api.dependencies.pagination import compute_next_cursor, paginate_by_offset
from kernmill_app.api.dependencies.responses import (
    BINARY_MEDIA_TYPE,
    JSON_MEDIA_TYPE,
    MODEL_HEADER,
    build_file_response,
    build_json_response,
)
from kernmill_app.api.dependencies.table_body import read_rows_or_file
from kernmill_app.api.schemas import explanations as schemas
from kernmill_app.api.schemas.jobs import Job
from kernmill_app.core.cancellation import raise_if_cancelled
from kernmill_app.core.errors import Conflict
from kernmill_app.ingest.uploads import read_entire_table
from kernmill_app.jobs.importance import validate_importance_inputs
from kernmill_app.jobs.submission import enqueue_job
from kernmill_app.serving import csv_writer, explanation_writer, json_codec
from kernmill_app.serving.json_rows import read_rows
from kernmill_app.serving.model_cache import LoadedModel
from kernmill_app.serving.passthrough_columns import (
    extract_passthrough_columns,
    use_passthrough_schema,
)
from kernmill_app.state import AppState
from kernmill_solver.common.errors import InputError
from kernmill_solver.explain.explainer import Explainer, UnsupportedExplanationError
from kernmill_solver.tables import Table

router = APIRouter(prefix="/v1/models/{model}", tags=["explain"], route_class=JsonBodyRoute)

MAX_EXPLANATION_VALUES = 2**24

_PositiveClass = Annotated[str | None, Query(alias="class", description=schemas.CLASS_DESCRIPTION)]
_ReferenceClass = Annotated[
    str | None,
    Query(description="The class to compare with. By default, the mean of the other classes."),
]


async def _run_explainer(
    request: Request, state: AppState, loaded: LoadedModel, function: Callable[[Explainer], Result]
) -> Result:
    """Call `function` with the model's explainer, in a pool that prediction does not use."""

    def call_with_explainer() -> Result:
        return function(loaded.explainer)

    try:
        return await run_while_connected(request, state.explanation_pool.run, call_with_explainer)
    except UnsupportedExplanationError as error:
        raise Conflict(str(error), error.code) from None
    finally:
        state.model_cache.update_size(loaded)


async def _build_page_response(
    request: Request,
    state: AppState,
    model: str,
    page_slice: slice,
    compute_page: Callable[[Explainer], dict[str, Any]],
) -> Response:
    loaded = await state.model_cache.get_or_load(model)

    def build_response(explainer: Explainer) -> Response:
        page = compute_page(explainer)
        next_cursor = compute_next_cursor(page_slice, page["total"])
        document = {"model": loaded.id, **page, "next": next_cursor}
        return build_json_response(loaded.id, json_codec.iter_json_chunks(document))

    return await _run_explainer(request, state, loaded, build_response)


@router.get(
    "/explain",
    operation_id="explanations_offered",
    response_model=schemas.Offers,
    dependencies=[PREDICT],
)
async def get_explanation_capabilities(model: str, request: Request, state: AppStateDep) -> Any:
    """Get the kinds of explanation that this model supports."""
    loaded = await state.model_cache.get_or_load(model)

    def build_document(explainer: Explainer) -> dict[str, Any]:
        return {"model": loaded.id, **explainer.get_capabilities()}

    return await _run_explainer(request, state, loaded, build_document)


@router.post(
    "/explain",
    operation_id="explain",
    dependencies=[PREDICT],
    responses={
        200: {"model": schemas.Explanations, "content": {"text/csv": {}, BINARY_MEDIA_TYPE: {}}}
    },
    openapi_extra=openapi.ROWS_OR_FILE_BODY,
)
async def explain_rows(
    model: str,
    request: Request,
    state: AppStateDep,
    query: Annotated[schemas.ExplainQuery, Query()],
) -> Response:
    """Split each row's score into exact contributions. The body is the same as for `predict`."""
    as_csv = query.is_csv_requested(request.headers.get("accept", ""))
    if query.support_vectors:
        await TRAIN.dependency(request)  # Support vectors are training rows.
        if as_csv or query.format == "npz":
            raise InputError("support_vectors: requires a JSON response.", field="support_vectors")
    loaded = await state.model_cache.get_or_load(model)

    def build_response(rows: bytes | Table, explainer: Explainer) -> Response:
        table = read_rows(rows, schema) if isinstance(rows, bytes) else rows
        explanation = explainer.explain(
            table,
            query.by,
            query.top,
            query.label,
            query.support_vectors,
            MAX_EXPLANATION_VALUES,
            raise_if_cancelled,
        )
        if as_csv:
            output_names = explanation_writer.list_csv_columns(explanation)
            passthrough = extract_passthrough_columns(table, query.keep, output_names)
            chunks = explanation_writer.iter_csv_chunks(explanation, passthrough)
            return build_file_response(loaded.id, chunks, explanation.warnings)
        if query.format == "npz":
            content = explanation_writer.encode_npz(loaded.id, explanation)
            return Response(content, 200, {MODEL_HEADER: loaded.id}, BINARY_MEDIA_TYPE)
        support_value_count = query.support_vectors * len(schema.names)
        chunks = explanation_writer.iter_json_chunks(loaded.id, explanation, support_value_count)
        return build_json_response(loaded.id, chunks)

    with use_passthrough_schema(loaded.model.schema, query.keep) as schema:
        rows = await read_rows_or_file(
            request,
            state,
            query,
            lambda file: read_entire_table(file, schema, state.settings.max_body_bytes),
        )
        return await _run_explainer(request, state, loaded, partial(build_response, rows))


@router.get(
    "/curves",
    operation_id="list_curves",
    dependencies=[TRAIN],  # The points are values from training rows.
    responses={200: {"model": schemas.Curves}},
)
async def list_curves(
    model: str,
    request: Request,
    state: AppStateDep,
    page_slice: Annotated[slice, paginate_by_offset(20, 200)],
    column: Annotated[
        list[str] | None, Query(max_length=200, description="A column to list. Repeatable.")
    ] = None,
    label: _PositiveClass = None,
    against: _ReferenceClass = None,
    points: Annotated[
        int, Query(ge=4, le=2000, description="The maximum number of points on a curve.")
    ] = 200,
) -> Response:
    """List each column's contribution curve in an additive model, most important first."""

    def compute_page(explainer: Explainer) -> dict[str, Any]:
        return explainer.compute_curves(column, label, against, points, page_slice)

    return await _build_page_response(request, state, model, page_slice, compute_page)


@router.get(
    "/ensemble",
    operation_id="get_ensemble",
    dependencies=[TRAIN],  # The thresholds are values from training rows.
    responses={200: {"model": schemas.Ensemble, "content": {"text/csv": {}}}},
)
async def get_ensemble(
    model: str,
    request: Request,
    state: AppStateDep,
    page_slice: Annotated[slice, paginate_by_offset(10_000, 100_000)],
    label: _PositiveClass = None,
    against: _ReferenceClass = None,
    format: Annotated[Literal["json", "csv"], Query(description="CSV is not paginated.")] = "json",
) -> Response:
    """Get a stump or histogram-intersection model as a weighted sum of decision stumps."""

    def compute_page(explainer: Explainer) -> dict[str, Any]:
        return explainer.describe_ensemble(label, against, page_slice)

    if format == "json":
        return await _build_page_response(request, state, model, page_slice, compute_page)
    loaded = await state.model_cache.get_or_load(model)

    def build_response(explainer: Explainer) -> Response:
        tables = explainer.build_ensemble(label, against).iter_tables_with_bias(
            json_codec.VALUES_PER_CHUNK // 8
        )
        chunks = chain.from_iterable(
            csv_writer.iter_csv_chunks(table, with_header=index == 0)
            for index, table in enumerate(tables)
        )
        return build_file_response(loaded.id, chunks, [])

    return await _run_explainer(request, state, loaded, build_response)


@router.get(
    "/importance",
    operation_id="list_importance",
    dependencies=[PREDICT],
    responses={200: {"model": schemas.Importances}},
)
async def list_importance(
    model: str,
    request: Request,
    state: AppStateDep,
    page_slice: Annotated[slice, paginate_by_offset(100, 100_000)],
) -> Response:
    """List the columns, most important first, by contribution or by held-out permutation."""

    def compute_page(explainer: Explainer) -> dict[str, Any]:
        return explainer.rank_features(span=page_slice)

    return await _build_page_response(request, state, model, page_slice, compute_page)


@router.post(
    "/importance",
    operation_id="measure_importance",
    responses={
        200: {"model": schemas.Importances},
        202: {"model": Job, "description": "With `Prefer: respond-async`"},
    },
)
async def measure_importance(
    model: str,
    request: Request,
    state: AppStateDep,
    caller: TrainCaller,
    body: Annotated[schemas.ImportanceRequest, describe_body({})],
    prefer: Annotated[str, Header(description="`respond-async` returns the job at once.")] = "",
) -> Response:
    """Run a job that measures every column's permutation importance on a held-out dataset."""
    loaded = await state.model_cache.get_or_load(model)
    validation = state.validation_pool.run(
        validate_importance_inputs, state.engine, loaded.id, loaded.model, body.dataset, body.metric
    )
    await cancel_on_disconnect(request, validation)
    spec = {"model": loaded.id, **body.model_dump()}
    resources = (state.engine, state.queue, state.settings)
    job = await asyncio.to_thread(
        enqueue_job, *resources, caller, "importance", spec, [body.dataset]
    )
    if is_async_preferred(prefer):
        headers = {"Location": f"/v1/jobs/{job['id']}", "Preference-Applied": "respond-async"}
        return Response(Job.from_row(job).model_dump_json(), 202, headers, JSON_MEDIA_TYPE)
    result = await collect_job_result(request, state, job["id"])
    chunks = json_codec.iter_json_chunks(result)
    return await asyncio.to_thread(build_json_response, loaded.id, chunks)


@router.get(
    "/support-vectors",
    operation_id="list_support_vectors",
    dependencies=[TRAIN],
    responses={200: {"model": schemas.SupportVectors}},
)
async def list_support_vectors(
    model: str,
    request: Request,
    state: AppStateDep,
    page_slice: Annotated[slice, paginate_by_offset(20, 1000)],
) -> Response:
    """List the training rows that are support vectors, most influential first."""

    def compute_page(explainer: Explainer) -> dict[str, Any]:
        return explainer.list_support_vectors(page_slice)

    return await _build_page_response(request, state, model, page_slice, compute_page)
