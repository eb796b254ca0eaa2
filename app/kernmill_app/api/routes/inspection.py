"""Routes that describe a model's input columns and its held-out performance curves."""

from typing import Annotated, Any

from fastapi import APIRouter, Request

from kernmill_app.api.dependencies.access import TRAIN, PredictCaller
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.disconnects import cancel_on_disconnect
from kernmill_app.api.dependencies.pagination import compute_next_cursor, paginate_by_offset
from kernmill_app.api.schemas.common import Listing
from kernmill_app.api.schemas.inspection import Diagnostics, Input
from kernmill_app.core.errors import Conflict
from kernmill_solver.explain.inputs import describe_inputs
from kernmill_solver.metrics.diagnostics import compute_diagnostics

router = APIRouter(prefix="/v1/models", tags=["models"])


@router.get("/{model}/inputs", operation_id="list_inputs", response_model=Listing[Input])
async def list_inputs(
    model: str,
    request: Request,
    state: AppStateDep,
    caller: PredictCaller,
    page_slice: Annotated[slice, paginate_by_offset(1000, 100_000)],
) -> Any:
    """List the model's input columns, with their types and categories.

    The role `predict` gets no medians, and only categories that occur in five sampled rows.
    """
    loaded = await state.model_cache.get_or_load(model)
    is_redacted = caller.role == "predict"
    call = state.explanation_pool.run(describe_inputs, loaded.model, page_slice, is_redacted)
    items, item_count = await cancel_on_disconnect(request, call)
    return {"items": items, "next": compute_next_cursor(page_slice, item_count)}


@router.get(
    "/{model}/diagnostics",
    operation_id="get_diagnostics",
    response_model=Diagnostics,
    dependencies=[TRAIN],
)
async def get_diagnostics(model: str, request: Request, state: AppStateDep) -> Any:
    """Get ROC, precision-recall and calibration curves, or residuals, for the held-out rows."""
    loaded = await state.model_cache.get_or_load(model)
    if not loaded.model.held_out_predictions:
        raise Conflict(f"{loaded.id} has no held-out predictions.", "not_evaluated")
    call = state.explanation_pool.run(compute_diagnostics, loaded.model)
    return {"model": loaded.id, **await cancel_on_disconnect(request, call)}
