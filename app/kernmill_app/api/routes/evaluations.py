"""The route that evaluates a stored model on new rows."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from kernmill_app.api.dependencies.access import TrainCaller
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.disconnects import cancel_on_disconnect
from kernmill_app.api.dependencies.idempotency import IdempotencyKey
from kernmill_app.api.dependencies.json_body import JsonBodyRoute, describe_body
from kernmill_app.api.schemas.evaluations import EvaluationRequest
from kernmill_app.api.schemas.jobs import Job
from kernmill_app.jobs.evaluation import validate_evaluation_inputs
from kernmill_app.jobs.submission import enqueue_job

router = APIRouter(prefix="/v1/models/{model}", tags=["models"], route_class=JsonBodyRoute)


@router.post("/evaluations", operation_id="evaluate_model", status_code=202, response_model=Job)
async def submit_evaluation(
    model: str,
    request: Request,
    response: Response,
    state: AppStateDep,
    caller: TrainCaller,
    body: Annotated[EvaluationRequest, describe_body({})],
    idempotency_key: IdempotencyKey = None,
) -> Any:
    """Queue a job whose `result` has the model's `metrics` on a dataset, and `drift` by column."""
    loaded = await state.model_cache.get_or_load(model)
    validation = state.validation_pool.run(
        validate_evaluation_inputs, state.engine, loaded.model, body.dataset
    )
    await cancel_on_disconnect(request, validation)
    job = await asyncio.to_thread(
        enqueue_job,
        state.engine,
        state.queue,
        state.settings,
        caller,
        "evaluation",
        {"model": loaded.id, "dataset": body.dataset},
        [body.dataset],
        tags={"model": loaded.id},
        idempotency_key=idempotency_key or None,
    )
    response.headers["Location"] = f"/v1/jobs/{job['id']}"
    return Job.from_row(job)
