"""Routes that submit training jobs, and read, cancel and delete jobs of any kind."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import RowMapping

from kernmill_app.api.dependencies.access import TRAIN, TrainCaller, is_key_revoked
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.disconnects import cancel_on_disconnect
from kernmill_app.api.dependencies.filters import TagFilters, parse_label_filters
from kernmill_app.api.dependencies.idempotency import IdempotencyKey
from kernmill_app.api.dependencies.job_waiting import wait_for_job, watch_job
from kernmill_app.api.dependencies.json_body import JsonBodyRoute, defer_validation, describe_body
from kernmill_app.api.dependencies.listings import build_list_response
from kernmill_app.api.dependencies.pagination import PageRequestDep
from kernmill_app.api.schemas.common import Listing
from kernmill_app.api.schemas.jobs import DryRun, Job
from kernmill_app.jobs import lifecycle, submission
from kernmill_app.jobs.lifecycle import ACTIVE_STATUSES, JobKind, JobStatus
from kernmill_app.serving.json_codec import encode_json
from kernmill_app.store.db import schema
from kernmill_app.store.repositories.queries import select_by_labels
from kernmill_solver.spec import JobSpec

router = APIRouter(
    prefix="/v1/jobs", tags=["jobs"], dependencies=[TRAIN], route_class=JsonBodyRoute
)

MAX_WAIT_SECONDS = 3600

_MINIMAL_SPEC = {"dataset": "DATASET_ID", "target": "churn"}
_EXAMPLE_SPECS = {
    "automatic": _MINIMAL_SPEC,
    "one fit": {
        **_MINIMAL_SPEC,
        "kernels": [{"type": "gaussian", "gamma": 0.5}],
        "C": 10,
        "evaluate": "none",
        "probability": False,
    },
    "multiple kernels": {
        **_MINIMAL_SPEC,
        "kernels": [{"type": "stump", "columns": "each"}, {"type": "gaussian", "gamma": [0.1, 1]}],
        "p": 1.33,
        "tags": {"commit": "1f3a9c2"},
    },
}


@router.post(
    "",
    operation_id="submit_job",
    status_code=202,
    response_model=Job,
    responses={200: {"model": DryRun, "description": "A dry run"}},
)
async def submit_job(
    request: Request,
    response: Response,
    state: AppStateDep,
    caller: TrainCaller,
    document: Annotated[Any, defer_validation(JobSpec), describe_body(_EXAMPLE_SPECS)],
    idempotency_key: IdempotencyKey = None,
    dry_run: Annotated[
        bool, Query(description="Only return the resolved spec and a memory estimate.")
    ] = False,
) -> Any:
    """Queue a training job. A spec that is invalid for its data gets a 422, and creates no job."""
    if dry_run:
        validation = state.validation_pool.run(
            submission.build_dry_run_report,
            state.engine,
            state.table_cache,
            state.settings,
            document,
        )
        report = await cancel_on_disconnect(request, validation)
        return Response(encode_json(report), media_type="application/json")
    resources = (state.engine, state.queue, state.table_cache, state.settings)
    call = state.validation_pool.run(
        submission.submit_job, *resources, document, caller, idempotency_key or None
    )
    job = await cancel_on_disconnect(request, call)
    response.headers["Location"] = f"/v1/jobs/{job['id']}"
    return Job.from_row(job)


@router.get("", operation_id="list_jobs", response_model=Listing[Job])
def list_jobs(
    state: AppStateDep,
    page_request: PageRequestDep,
    kind: JobKind = "training",
    status: JobStatus | None = None,
    dataset: str | None = None,
    tag: TagFilters = None,
) -> Any:
    """List the jobs of one kind, newest first."""
    labels = parse_label_filters(tag, dataset=dataset)
    query = select_by_labels(schema.jobs, labels).where(schema.jobs.c.kind == kind)
    if status is not None:
        query = query.where(schema.jobs.c.status == status)
    # A result has an item for each column of a model, so a page of them would be unbounded.
    columns = [column for column in schema.jobs.c if column.name != "result"]
    query = query.with_only_columns(*columns)
    return build_list_response(state.engine, query, schema.jobs.c.id, page_request, _serialize_job)


def _serialize_job(row: RowMapping) -> bytes:
    return Job.from_row(row).model_dump_json().encode()


@router.get("/{id}", operation_id="get_job", response_model=Job)
async def get_job(
    id: str,
    request: Request,
    state: AppStateDep,
    wait: Annotated[
        float, Query(ge=0, allow_inf_nan=False, description="Seconds to wait for the job to end.")
    ] = 0,
) -> Any:
    """Get a job. With `wait`, the response is sent when the job ends or that time has passed."""
    return Job.from_row(await wait_for_job(request, state, id, min(wait, MAX_WAIT_SECONDS)))


@router.get(
    "/{id}/events",
    operation_id="job_events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def stream_job_events(id: str, request: Request, state: AppStateDep) -> Response:
    """Stream the job as server-sent events: `progress` at each change, then `done`."""
    await asyncio.to_thread(lifecycle.get_job, state.engine, id)  # Raises 404 before the stream.

    async def generate_events() -> AsyncIterator[str]:
        sent_revision = None
        async with aclosing(watch_job(state, id)) as updates:
            async for job in updates:
                if await is_key_revoked(request):
                    return
                event_type = "progress" if job["status"] in ACTIVE_STATUSES else "done"
                if job["revision"] == sent_revision:
                    yield ": no change\n\n"
                else:
                    yield f"event: {event_type}\ndata: {Job.from_row(job).model_dump_json()}\n\n"
                sent_revision = job["revision"]

    # StreamingResponse cancels the generator when the client disconnects.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(generate_events(), headers=headers, media_type="text/event-stream")


@router.post("/{id}/cancel", operation_id="cancel_job", response_model=Job)
def cancel_job(id: str, state: AppStateDep) -> Any:
    """Cancel a job. A job that has already ended is returned unchanged."""
    return Job.from_row(lifecycle.cancel_job(state.engine, id))


@router.delete("/{id}", operation_id="delete_job", status_code=204)
def delete_job(id: str, state: AppStateDep) -> None:
    """Delete the record of a job that has ended. Its model is kept."""
    lifecycle.delete_job(state.engine, id)
