"""The memory that a list takes does not grow with the number of large items on the page."""

import asyncio
import json
import tracemalloc
from types import SimpleNamespace

import pytest

from kernmill_app.api.routes.datasets import list_datasets
from kernmill_app.api.routes.jobs import list_jobs
from kernmill_app.api.routes.models import list_models
from kernmill_app.api.schemas.models import StoredModel
from kernmill_app.jobs import lifecycle
from kernmill_app.store.db import schema
from kernmill_app.store.repositories.queries import PageRequest
from tests.servers import expect_status

MIB = 1 << 20


def measure_route(route, engine):
    """Return the peak bytes allocated while the route responds, and the size of its body."""

    async def read_body_size():
        response = route(SimpleNamespace(engine=engine), PageRequest(100, None))
        return sum([len(chunk) async for chunk in response.body_iterator])

    tracemalloc.start()
    try:
        body_size = asyncio.run(read_body_size())
        return tracemalloc.get_traced_memory()[1], body_size
    finally:
        tracemalloc.stop()


def insert_copies(engine, table, row, count):
    with engine.begin() as connection:
        for index in range(count):
            connection.execute(table.insert(), {"id": str(index), "size": 1, "created_at": 0} | row)


def build_model_row(columns, classes=None):
    """The fields in the order that every release has stored them."""
    solution = {"objective": 1.0, "duality_gap": 0.0, "converged": True, "support_vectors": 1}
    summary = {"task": "classification", "classes": classes, "threshold": None, "columns": columns}
    summary |= {"spec": {"kernels": [{"type": "linear", "columns": ["other"]}]}}
    summary |= {"solution": solution, "metrics": None, "warnings": []}
    lineage = {"dataset": "", "sha256": "", "datasets": {}, "seed": 0, "version": "", "tags": {}}
    return {"job": None, "lineage": lineage, "summary": summary}


@pytest.mark.parametrize("empty_settings", ["sqlite"], indirect=True)
def test_model_names_may_contain_json_syntax(engine):
    names = ['"]', "\\", ',"columns":["a"]', "columns", "", "名\n😀", '],"spec":{']
    row = build_model_row(names, classes=names)
    insert_copies(engine, schema.models, row, 1)
    response = list_models(SimpleNamespace(engine=engine), PageRequest(100, None))
    expected = StoredModel(
        id="0", size=1, created_at=0, job=None, lineage=row["lineage"], **row["summary"]
    )
    assert json.loads(response.body)["items"] == [expected.model_dump(mode="json")]


def test_listing_wide_models_takes_less_memory_than_parsing_one(engine):
    insert_copies(engine, schema.models, build_model_row(list(map(str, range(2**20)))), 5)
    peak_bytes, body_size = measure_route(list_models, engine)
    assert body_size > 5 * 8 * MIB
    assert peak_bytes < 45 * MIB


@pytest.mark.parametrize("empty_settings", ["sqlite"], indirect=True)
def test_listing_wide_datasets_parses_one_at_a_time(engine):
    columns = [{"name": f"{index:01000}", "type": "text", "missing": 0} for index in range(1000)]
    summary = {"format": "csv", "rows": 1, "n_columns": 1000, "columns": columns, "warnings": []}
    insert_copies(engine, schema.datasets, {"name": "", "sha256": "", "summary": summary}, 30)
    peak_bytes, body_size = measure_route(list_datasets, engine)
    assert peak_bytes < body_size * 2 / 3


@pytest.mark.parametrize("empty_settings", ["sqlite"], indirect=True)
def test_listing_jobs_parses_large_specs_in_batches(engine):
    spec = {"ignore": [f"{index:01000}" for index in range(1000)]}
    insert_copies(engine, schema.datasets, {"name": "", "sha256": "", "summary": {}}, 1)
    for _ in range(30):
        lifecycle.create_job(engine, ["0"], {}, spec=spec, key_id="", key_name="", time_limit=1)
    peak_bytes, body_size = measure_route(list_jobs, engine)
    assert peak_bytes < body_size * 2 / 3


def test_streamed_pages_hold_the_same_items_as_single_reads(service):
    # Two summaries of this width exceed one batch.
    dataset_ids = [service.upload("1 1:1 30000:1\n") for _ in range(3)]
    expected = [
        expect_status(service.http.get(f"/v1/datasets/{id}")) for id in reversed(dataset_ids)
    ]
    first_response = service.http.get("/v1/datasets", params={"limit": 2})
    assert first_response.headers["transfer-encoding"] == "chunked"
    first_page = expect_status(first_response)
    parameters = {"limit": 1, "cursor": first_page["next"]}
    second_page = expect_status(service.http.get("/v1/datasets", params=parameters))
    assert first_page["items"] + second_page["items"] == expected
    for dataset_id in dataset_ids:
        expect_status(service.http.delete(f"/v1/datasets/{dataset_id}"), 204)
