"""Prediction from JSON rows or a file.

`PredictFastPathMiddleware` serves most small JSON requests before they reach this route.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from kernmill_app.api import openapi
from kernmill_app.api.dependencies.access import PREDICT
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.disconnects import run_while_connected
from kernmill_app.api.dependencies.responses import (
    JSON_MEDIA_TYPE,
    MODEL_HEADER,
    PARQUET_MEDIA_TYPE,
    build_file_response,
    build_spooled_response,
)
from kernmill_app.api.dependencies.table_body import read_rows_or_file
from kernmill_app.api.schemas.predictions import Predictions, PredictQuery
from kernmill_app.serving import json_codec
from kernmill_app.serving.batches import is_short_request
from kernmill_app.serving.prediction_metrics import record_predictions
from kernmill_app.serving.prediction_writer import predict_file, predict_json_rows

router = APIRouter(prefix="/v1/models", tags=["predict"], dependencies=[PREDICT])


@router.post(
    "/{model}/predict",
    operation_id="predict",
    responses={200: {"model": Predictions, "content": {"text/csv": {}, PARQUET_MEDIA_TYPE: {}}}},
    openapi_extra=openapi.ROWS_OR_FILE_BODY,
)
async def predict_rows(
    model: str, request: Request, state: AppStateDep, query: Annotated[PredictQuery, Query()]
) -> Response:
    """Predict for JSON rows, or for a file in any format that datasets support."""
    loaded = await state.model_cache.get_or_load(model)
    if query.coverage is not None:
        loaded.model.get_intervals(query.coverage)  # Raises before the body is read.
    options = query.to_output_options(request.headers.get("accept", ""))
    headers = {MODEL_HEADER: loaded.id}
    predict_upload = partial(predict_file, loaded, options)
    result = await read_rows_or_file(request, state, query, predict_upload)
    if isinstance(result, bytes):
        run_in_pool: Callable[..., Awaitable[Any]] = state.batch_pool.run
        is_plain_json = options.format == "json" and not (options.mark_invalid or options.coverage)
        if is_plain_json and len(result) <= json_codec.MAX_INLINE_BODY_BYTES:
            rows = json_codec.decode_rows(result)
            run_in_pool = partial(state.run_small_request, loaded, len(rows))
            if is_short_request(loaded, len(rows)):
                prediction = await run_in_pool(loaded.model.predict_rows, rows)
                record_predictions(loaded, prediction)
                document = json_codec.build_prediction_document(loaded, prediction)
                return Response(json_codec.encode_json(document), 200, headers, JSON_MEDIA_TYPE)
        result = await run_while_connected(
            request, run_in_pool, predict_json_rows, loaded, options, result
        )
    if options.format == "json":
        return build_spooled_response(result.body, headers, JSON_MEDIA_TYPE)
    media_type = PARQUET_MEDIA_TYPE if options.format == "parquet" else "text/csv"
    return build_file_response(loaded.id, result.body.iter_blocks(), result.warnings, media_type)
