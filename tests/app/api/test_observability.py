"""Metrics, the log and readiness."""

import json
import logging
import shutil
import threading
from collections import namedtuple
from contextlib import closing

import psycopg
import pytest

from kernmill_app.api.dependencies import readiness
from kernmill_app.core import logs
from kernmill_app.core.settings import Settings
from kernmill_app.state import AppState
from kernmill_app.store.repositories import keys, sign_in
from tests.app.api.clients import InProcessClient, connect_to_each_process, read_metric
from tests.examples import expect_problem
from tests.servers import expect_status, find_free_port, wait_until

PREDICT_LABELS = {"method": "POST", "route": "/v1/models/{model}/predict"}


def find_log_records(server, **fields):
    text = server.log.read_text().rpartition("\n")[0]
    records = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    return [record for record in records if fields.items() <= record.items()]


def test_each_process_reports_the_requests_of_all_processes(service, stock):
    route = f"/v1/models/{stock.rings_model}/predict"
    clients = connect_to_each_process(service)

    def count_requests(client):
        return [
            read_metric(client, "request_seconds_count", status=s, **PREDICT_LABELS)
            for s in ("200", "422")
        ]

    success_count, error_count = count_requests(service.http)
    for client in clients:
        for _ in range(5):  # All but the first take the fast path.
            expect_status(client.post(route, json={"rows": [[1, 2, 3]]}))
        expect_status(client.post(route, json={"rows": [[1, 2]]}), 422)
    expected_counts = [success_count + 5 * len(clients), error_count + len(clients)]
    for client in clients:
        with closing(client):
            wait_until(lambda client=client: count_requests(client) == expected_counts)


def test_metrics_count_jobs_and_storage(service, stock):
    spec = stock.rings_spec
    names = [("jobs", "status", "succeeded"), ("stored_bytes", "kind", "model")]
    before = [read_metric(service.http, name, **{label: value}) for name, label, value in names]
    model = expect_status(service.http.get(f"/v1/models/{service.train(spec)}"))
    after = [read_metric(service.http, name, **{label: value}) for name, label, value in names]
    assert after == [before[0] + 1, before[1] + model["size"]]
    assert read_metric(service.http, "recent_job_seconds", status="succeeded") > 0
    assert read_metric(service.http, "workers") == (1 if service.worker else 0)
    assert read_metric(service.http, "store_up") == (2 if service.worker else 1)


def test_client_text_creates_no_metric_series(server):
    server.http.get("/v1/models/made-up")
    server.http.get("/made-up")
    server.http.request("PURGE", "/v1/jobs")
    text = server.http.get("/metrics").text
    assert 'route="/v1/models/{model}"' in text
    assert "made-up" not in text and "PURGE" not in text


def test_log_links_the_request_id_to_the_job_and_the_model(service, stock):
    response = service.http.post("/v1/jobs", json=stock.rings_spec)
    job = service.wait_for_job(expect_status(response, 202)["id"])
    (record,) = wait_until(
        lambda: find_log_records(service, request=response.headers["X-Request-Id"])
    )
    assert (record["job"], record["status"], record["key"]) == (job["id"], 202, "admin")
    (final_record,) = wait_until(
        lambda: find_log_records(service, job=job["id"], model=job["model"])
    )
    assert final_record["logger"].startswith("kernmill_worker")


def test_valid_client_request_id_is_preserved(server, local_stock):
    route = f"/v1/models/{local_stock.rings_model}/predict"
    for index, rows in enumerate(([[1, 2, 3]], [[1, 2, 3]], [[1]])):
        request_id = f"from-proxy-{index}"
        response = server.http.post(
            route, json={"rows": rows}, headers={"X-Request-Id": request_id}
        )
        assert response.headers.get_list("X-Request-Id") == [request_id]
    (record,) = wait_until(lambda: find_log_records(server, request=request_id))
    assert (record["status"], record["code"]) == (422, response.json()["code"])
    invalid_id_response = server.http.get("/healthz", headers={"X-Request-Id": 'a "b"'})
    assert '"' not in invalid_id_response.headers["X-Request-Id"]


def format_record(as_json, message, error=None):
    record = logging.LogRecord("app", logging.ERROR, "", 0, message, (), error)
    return logs.RedactingFormatter(as_json, "the admin's own key").format(record)


@pytest.mark.parametrize("as_json", [True, False])
def test_log_redacts_secrets_and_escapes_control_characters(as_json, engine):
    code = sign_in.create_code(engine, "someone", "train")
    for secret, text in (
        *(
            (key, f"/v1/keys/{key}")
            for key in (keys.generate_secret(), code, "the admin's own key")
        ),
        ("hunter2", "postgresql://kernmill:hunter2@db/kernmill"),
        ("hunter2", "redis://:hunter2@cache"),
    ):
        with logs.bind_log_fields(request=text):
            line = format_record(as_json, text, (ValueError, ValueError(text), None))
        assert secret not in line
        assert line.count("[secret]") == 3
    with logs.bind_log_fields(key_name="a\nb"):
        assert format_record(as_json, "GET /\nERROR forged\x1b[2J").isprintable()


@pytest.fixture
def create_client(empty_settings, engine):
    """A function that returns an `AppState`, with no background threads, and a client for it."""

    states = []

    def create_state_and_client(**settings):
        state = AppState(Settings(**empty_settings.model_dump() | settings))
        state.warm.set()
        states.append(state)
        return state, InProcessClient(state)

    yield create_state_and_client
    for state in states:
        state.engine.dispose()


def test_not_ready_until_the_solver_is_loaded(create_client):
    state, client = create_client()
    expect_status(client.get("/readyz"))
    state.warm.clear()
    expect_problem(client.get("/readyz"), 503, "starting")
    expect_status(client.get("/v2/health/ready"), 503)
    expect_status(client.get("/healthz"))


def test_only_prediction_is_ready_without_redis(create_client):
    _, client = create_client(redis_url=f"redis://127.0.0.1:{find_free_port()}")
    expect_problem(client.get("/readyz"), 503, "redis_unavailable")
    expect_status(client.get("/v2/health/ready"))
    assert read_metric(client, "store_up", store="database") == read_metric(client, "store_up") == 1


def test_not_ready_when_the_database_is_not_writable(create_client, empty_settings, monkeypatch):
    if url := empty_settings.database_url:
        with psycopg.connect(url, autocommit=True) as connection:
            name = url.rpartition("/")[2]
            connection.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(4096))
    _, client = create_client()
    expect_problem(client.get("/readyz"), 503, "database_read_only" if url else "disk_full")
    expect_status(client.get("/v2/health/ready"))


def test_not_ready_when_the_database_is_unreachable_or_unresponsive(create_client, monkeypatch):
    _, client = create_client(
        database_url=f"postgresql://kernmill@127.0.0.1:{find_free_port()}/gone"
    )
    expect_problem(client.get("/readyz"), 503, "database_unavailable")
    assert 'kernmill_store_up{store="database"} 0' in client.get("/metrics").text

    release_event = threading.Event()
    monkeypatch.setattr(readiness, "PROBE_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(readiness, "_check_database", lambda _: release_event.wait(60))
    assert "did not respond" in expect_problem(client.get("/readyz"), 503, "database_unavailable")
    release_event.set()


def test_unhandled_exception_is_logged_with_its_traceback_and_counted(
    create_client, monkeypatch, caplog
):
    _, client = create_client()
    monkeypatch.setattr(keys, keys.get_key.__name__, lambda *_: 1 / 0)
    caplog.handler.setFormatter(logs.RedactingFormatter(as_json=True))
    response = client.get("/v1/keys/any")
    expect_problem(response, 500, "internal_error")
    trace, request = map(json.loads, caplog.text.splitlines()[-2:])
    assert "ZeroDivisionError" in trace["exception"]
    assert trace["request"] == request["request"] == response.headers["X-Request-Id"]
    assert read_metric(client, "request_seconds_count", route="/v1/keys/{id}", status="500") >= 1
