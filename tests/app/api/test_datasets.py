import gzip
import hashlib
import json

import pytest

from tests.examples import (
    GAUSSIAN_FIT_SPEC,
    cancel_job,
    expect_problem,
    make_rings_csv,
    make_unique_name,
)
from tests.servers import expect_status

CSV = b"zip,age,y\n10115,31,a\n20095,,b\n10115,47,a\n"


def post_dataset(service, **request):
    return service.http.post("/v1/datasets", **request)


def list_newest_dataset(service):
    return expect_status(service.http.get("/v1/datasets", params={"limit": 1}))["items"]


def test_raw_multipart_chunked_and_gzip_uploads_are_equivalent(service):
    raw = expect_status(post_dataset(service, params={"name": "people.csv"}, content=CSV), 201)
    assert (raw["name"], raw["rows"], raw["n_columns"]) == ("people.csv", 3, 3)
    assert raw["columns"][1] == {"name": "age", "type": "number", "missing": 1}
    assert raw["sha256"] == hashlib.sha256(CSV).hexdigest()
    for request in (
        {"files": {"file": ("people.csv", CSV)}},
        {"files": {"file": ("people.csv.gz", gzip.compress(CSV))}},
        {"content": iter([CSV[:7], CSV[7:]])},
        {"content": gzip.compress(CSV), "headers": {"Content-Encoding": "gzip"}},
    ):
        assert expect_status(post_dataset(service, **request), 201)["columns"] == raw["columns"]
    assert expect_status(service.http.get(f"/v1/datasets/{raw['id']}")) == raw


def test_reading_options_are_query_parameters(server):
    options = {"types": json.dumps({"zip": "category"}), "encoding": "shift_jis"}
    content = CSV.decode().replace("age", "年齢").encode("shift_jis")
    columns = expect_status(post_dataset(server, params=options, content=content), 201)["columns"]
    assert (columns[0]["type"], columns[1]["name"]) == ("category", "年齢")


@pytest.mark.parametrize(
    ("request_options", "expected_detail"),
    [
        ({"params": {"name": "a.libsvm"}, "content": b"1 1:2\n1 1:0.5 4:. 8.-2\n"}, "ine 2"),
        ({"content": b""}, "empty"),
        ({"content": gzip.compress(CSV)[:-9]}, "cut short"),
        ({"files": {"data": ("a.csv", CSV)}}, "`file`"),
        ({"params": {"delimeter": ";"}, "content": CSV}, "delimeter"),
        ({"params": {"types": "{"}, "content": CSV}, "types"),
        ({"params": {"name": "a\0.csv"}, "content": CSV}, "name"),
    ],
)
def test_invalid_upload_is_rejected_and_not_stored(service, request_options, expected_detail):
    before = list_newest_dataset(service)
    assert expected_detail in expect_problem(post_dataset(service, **request_options), 422)
    assert list_newest_dataset(service) == before


def test_upload_size_limit_applies_to_every_encoding(server):
    limit = server.settings["max_upload_bytes"]
    line = b"1,2\n" * (1 << 18)
    chunks = [line] * (limit // len(line) + 1)
    for content in (b"".join(chunks), iter(chunks), gzip.compress(b"".join(chunks), 1)):
        assert f"{limit:,}" in expect_problem(
            post_dataset(server, content=content), 413, "too_large"
        )


def test_pagination_lists_every_dataset_once_newest_first(service):
    content = make_rings_csv(7, seed=77)
    created_ids = [service.upload(content) for _ in range(5)]
    query = {"limit": 2, "sha256": hashlib.sha256(content.encode()).hexdigest()}
    listed_ids, cursor = [], ""
    while cursor is not None:
        page = expect_status(service.http.get("/v1/datasets", params={**query, "cursor": cursor}))
        listed_ids, cursor = listed_ids + [item["id"] for item in page["items"]], page["next"]
    assert listed_ids == created_ids[::-1]


def test_dataset_is_deletable_after_its_job_and_its_model_still_predicts(service, stock):
    dataset = service.upload(make_rings_csv(200))
    blocking_job = service.submit(stock.long_running_spec)
    job = service.submit({**stock.rings_spec, "dataset": dataset})
    delete_response = service.http.delete(f"/v1/datasets/{dataset}")
    cancel_job(service, blocking_job)
    assert job in expect_problem(delete_response, 409, "dataset_in_use")
    model = service.wait_for_job(job)["model"]
    expect_status(service.http.delete(f"/v1/datasets/{dataset}"), 204)
    expect_problem(service.http.get(f"/v1/datasets/{dataset}"), 404, "dataset_not_found")
    assert service.predict(model, [[3, 3, 0], [0, 0, 0]])["predictions"] == [1, -1]
    submit_response = service.http.post("/v1/jobs", json={**stock.rings_spec, "dataset": dataset})
    expect_problem(submit_response, 422, "dataset_not_found")


def test_upload_is_reusable_after_a_job_has_used_it(service):
    content, parameters = make_rings_csv(40), {"name": make_unique_name("rings"), "decimal": "."}
    dataset = service.upload(content, reusable=True, **parameters)
    parameters["sha256"] = hashlib.sha256(content.encode()).hexdigest()

    def find_reusable_ids(**overrides):
        response = service.http.get("/v1/datasets/reusable", params=parameters | overrides)
        return [item["id"] for item in expect_status(response)["items"]]

    assert find_reusable_ids() == []
    service.train({"dataset": dataset, "target": "y", **GAUSSIAN_FIT_SPEC})
    assert find_reusable_ids() == [dataset]
    assert (
        find_reusable_ids(decimal=",")
        == find_reusable_ids(name="other")
        == find_reusable_ids(sha256="0" * 64)
        == []
    )
