"""Routes that upload, list and delete datasets."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import RowMapping

from kernmill_app.api import openapi
from kernmill_app.api.dependencies.access import TRAIN
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.listings import build_list_response
from kernmill_app.api.dependencies.pagination import PageRequestDep
from kernmill_app.api.dependencies.raw_body import DEFAULT_UPLOAD_NAME, Upload, receive_upload
from kernmill_app.api.dependencies.table_body import build_table_file
from kernmill_app.api.schemas.common import Listing
from kernmill_app.api.schemas.datasets import (
    SHA256_PATTERN,
    Dataset,
    FileQuery,
    ReuseQuery,
    UploadQuery,
)
from kernmill_app.core.memory import release_unused_memory
from kernmill_app.ingest import uploads
from kernmill_app.state import AppState
from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.db import schema
from kernmill_app.store.repositories import dataset_reuse, datasets
from kernmill_solver.tables import Table

router = APIRouter(prefix="/v1/datasets", tags=["datasets"], dependencies=[TRAIN])

_MaxColumns = Annotated[int | None, Query(ge=0, description="List at most this many columns.")]


def _describe_dataset(row: RowMapping, max_columns: int | None = None) -> dict[str, Any]:
    return {**row, **row["summary"], "columns": row["summary"]["columns"][:max_columns]}


def _ingest_upload(state: AppState, upload: Upload, query: FileQuery) -> RowMapping:
    """Parse and store an uploaded table, and return its row of the `datasets` table."""
    file = build_table_file(state, upload, query)
    with ExitStack() as stack, ThreadPoolExecutor(1) as executor:
        sha256_future = executor.submit(file.compute_sha256)
        table_future = None
        table = file.read_if_small()
        if table:
            content, summary = FileContent.from_writer(table.save), uploads.describe_table(table)
        else:
            stack.callback(release_unused_memory)
            path, summary, table_bytes = stack.enter_context(uploads.convert_in_subprocess(file))
            content = FileContent.from_file(stack.enter_context(path.open("rb")))
            if max(content.size, table_bytes) <= datasets.MAX_IN_PROCESS_BYTES:
                table_future = executor.submit(Table.load, path)
        row = datasets.create_dataset(
            state.engine, file.name, sha256_future.result(), content, summary
        )
    if table_future and not table_future.exception():
        table = table_future.result()
    if table:
        state.table_cache.add(row["id"], table)  # A job on this dataset usually follows.
    return row


@router.post(
    "",
    operation_id="upload_dataset",
    status_code=201,
    response_model=Dataset,
    openapi_extra=openapi.TABLE_FILE_BODY,
)
async def upload_dataset(
    request: Request, response: Response, state: AppStateDep, query: Annotated[UploadQuery, Query()]
) -> Any:
    """Upload a table, as the raw body or as the multipart part `file`. It may be compressed."""
    async with receive_upload(request, state.settings.max_upload_bytes, query.name) as upload:
        row = await state.upload_pool.run(_ingest_upload, state, upload, query)
    if query.reusable:
        await asyncio.to_thread(
            dataset_reuse.mark_reusable, state.engine, row, query.to_read_options()
        )
    response.headers["Location"] = f"/v1/datasets/{row['id']}"
    return _describe_dataset(row)


@router.get("", operation_id="list_datasets", response_model=Listing[Dataset])
def list_datasets(
    state: AppStateDep,
    page_request: PageRequestDep,
    sha256: Annotated[str | None, Query(pattern=SHA256_PATTERN)] = None,
    columns: _MaxColumns = None,
) -> Any:
    """List the datasets, newest first."""
    query = schema.datasets.select()
    if sha256 is not None:
        query = query.where(schema.datasets.c.sha256 == sha256)

    def serialize_dataset(row: RowMapping) -> bytes:
        return Dataset.model_validate(_describe_dataset(row, columns)).model_dump_json().encode()

    return build_list_response(
        state.engine, query, schema.datasets.c.id, page_request, serialize_dataset
    )


@router.get("/reusable", operation_id="list_reusable", response_model=Listing[Dataset])
def list_reusable_datasets(state: AppStateDep, query: Annotated[ReuseQuery, Query()]) -> Any:
    """Find the reusable dataset that has this file hash, file name and read options, if any."""
    row = dataset_reuse.find_reusable(
        state.engine, query.sha256, query.name or DEFAULT_UPLOAD_NAME, query.to_read_options()
    )
    return {"items": [_describe_dataset(row)] if row else [], "next": None}


@router.get("/{id}", operation_id="get_dataset", response_model=Dataset)
def get_dataset(id: str, state: AppStateDep, columns: _MaxColumns = None) -> Any:
    """Get a dataset's metadata and columns."""
    return _describe_dataset(datasets.get_dataset(state.engine, id), columns)


@router.delete("/{id}", operation_id="delete_dataset", status_code=204)
def delete_dataset(id: str, state: AppStateDep) -> None:
    """Delete a dataset that no unfinished job needs. Models trained on it keep working."""
    datasets.delete_dataset(state.engine, id)
