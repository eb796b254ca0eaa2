import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.svm import SVC

from tests.examples import (
    cancel_job,
    expect_problem,
    fetch_job,
    make_rings,
    make_unique_name,
    wait_until_running,
)
from tests.servers import expect_status, wait_until


def test_trained_model_matches_scikit_learn(service, stock):
    job = service.wait_for_job(service.submit({**stock.rings_spec, "tolerance": 1e-8}))
    assert (job["status"], job["attempts"], job["error"]) == ("succeeded", 1, None)
    assert job["progress"]["fraction"] == 1
    assert 0 < job["timings"]["train"] <= job["timings"]["total"] + 0.002
    X, _ = make_rings(50, seed=9)
    reference = SVC(gamma=0.3, tol=1e-8).fit(*make_rings(200))
    result = service.predict(job["model"], X.tolist())
    assert result["predictions"] == reference.predict(X).tolist()
    np.testing.assert_allclose(result["scores"], reference.decision_function(X), atol=2e-3)


def test_resolved_spec_reproduces_the_model(server, local_stock):
    first = expect_status(server.http.get(f"/v1/models/{local_stock.flowers_model}"))
    second = expect_status(server.http.get(f"/v1/models/{server.train(first['spec'])}"))
    assert second["solution"]["objective"] == pytest.approx(first["solution"]["objective"])


@pytest.mark.parametrize(
    ("overrides", "expected_detail"),
    [
        ({"C": -1}, "C"),
        ({"target": "z"}, "z"),
        ({"kernel": []}, "kernel"),
        ({"kernels": [{"type": "chi2"}]}, "negative"),
        ({"dataset": "ds_none"}, "ds_none"),
    ],
)
def test_invalid_spec_is_rejected_and_creates_no_job(service, stock, overrides, expected_detail):
    tag = make_unique_name("bad")
    response = service.http.post(
        "/v1/jobs", json={**stock.rings_spec, **overrides, "tags": {"t": tag}}
    )
    assert expected_detail in expect_problem(response, 422)
    assert expect_status(service.http.get("/v1/jobs", params={"tag": f"t={tag}"}))["items"] == []


@pytest.mark.parametrize(
    "body", [b'{"C": NaN}', b'{"C": 1e999}', b'{"dataset": "\\ud800"}', b"[" * 9999, b"\xff", b"[]"]
)
def test_malformed_body_gets_a_short_error(server, body):
    assert len(expect_problem(server.http.post("/v1/jobs", content=body), 422)) < 300


def test_listed_jobs_equal_single_reads(service, stock):
    tags = {"batch": make_unique_name("listed")}
    search_job = service.submit({**stock.rings_spec, "C": None, "tags": tags})
    assert service.wait_for_job(search_job)["progress"]["leaderboard"]
    cancelled_job = cancel_job(service, service.submit({**stock.long_running_spec, "tags": tags}))[
        "id"
    ]
    listed = expect_status(service.http.get("/v1/jobs", params={"tag": f"batch={tags['batch']}"}))
    assert listed == {
        "items": [fetch_job(service, cancelled_job), fetch_job(service, search_job)],
        "next": None,
    }


def test_time_limit_is_capped_by_the_server(server, local_stock):
    job = server.wait_for_job(server.submit({**local_stock.rings_spec, "time_limit": 1e7}))
    assert job["time_limit"] == 3600


def test_concurrent_posts_with_one_idempotency_key_create_one_job(service, stock):
    spec, headers = stock.rings_spec, {"Idempotency-Key": make_unique_name("once")}

    def post_job(spec):
        return service.http.post("/v1/jobs", json=spec, headers=headers)

    with ThreadPoolExecutor(6) as pool:
        assert (
            len({expect_status(response, 202)["id"] for response in pool.map(post_job, [spec] * 6)})
            == 1
        )
    expect_problem(post_job({**spec, "C": 2}), 409, "idempotency_key_reused")


def test_cancelling_frees_the_worker_for_the_next_job(service, stock):
    running_job, queued_job = (
        service.submit(stock.long_running_spec),
        service.submit(stock.long_running_spec),
    )
    try:
        wait_until_running(service, running_job)
        wait_until(lambda: fetch_job(service, running_job)["progress"]["stage"] != "running")
        job_after_wait = expect_status(
            service.http.get(f"/v1/jobs/{running_job}", params={"wait": 0.1})
        )
        delete_response = service.http.delete(f"/v1/jobs/{running_job}")
    finally:
        final_jobs = [cancel_job(service, queued_job), cancel_job(service, running_job)]
    assert job_after_wait["status"] == "running"
    expect_problem(delete_response, 409, "job_active")
    assert [(job["status"], job["attempts"]) for job in final_jobs] == [
        ("cancelled", 0),
        ("cancelled", 1),
    ]
    service.train(stock.rings_spec)
    assert fetch_job(service, running_job)["model"] is None
    expect_status(service.http.delete(f"/v1/jobs/{running_job}"), 204)
    expect_problem(service.http.get(f"/v1/jobs/{running_job}"), 404, "job_not_found")


def test_event_stream_ends_when_the_job_reaches_its_time_limit(service, stock):
    job = service.submit({**stock.long_running_spec, "time_limit": 1})
    response = service.http.get(f"/v1/jobs/{job}/events")
    assert response.headers["content-type"].startswith("text/event-stream")
    events = [
        block.split("\n") for block in response.text.split("\n\n") if block.startswith("event")
    ]
    assert [kind for kind, _ in events] == ["event: progress"] * (len(events) - 1) + ["event: done"]
    final_job = json.loads(events[-1][1].removeprefix("data: "))
    assert final_job == fetch_job(service, job)
    model = expect_status(service.http.get(f"/v1/models/{final_job['model']}"))
    assert model["solution"]["converged"] is False


def test_lists_filter_by_lineage(service, stock):
    tags = {"commit": make_unique_name("c"), "note": "a=b 'c'"}
    job = service.wait_for_job(service.submit({**stock.rings_spec, "tags": tags, "seed": 7}))
    lineage = expect_status(service.http.get(f"/v1/models/{job['model']}"))["lineage"]
    dataset = expect_status(service.http.get(f"/v1/datasets/{stock.rings_spec['dataset']}"))
    assert (lineage["sha256"], lineage["seed"], lineage["tags"]) == (dataset["sha256"], 7, tags)

    def list_ids(resource, **query):
        query["tag"] = [f"{name}={value}" for name, value in tags.items()]
        return [
            i["id"]
            for i in expect_status(service.http.get(f"/v1/{resource}", params=query))["items"]
        ]

    lineage_filters = {name: lineage[name] for name in ("dataset", "sha256", "seed", "version")}
    assert list_ids("models", task="classification", **lineage_filters) == [job["model"]]
    assert list_ids("models", seed=8) == []
    assert list_ids("jobs", status="succeeded", dataset=dataset["id"]) == [job["id"]]
    assert list_ids("jobs", status="failed") == []
