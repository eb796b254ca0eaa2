"""Cancellation, restarts and outages. Each test leaves the shared servers with an idle worker."""

from contextlib import closing

import psutil
import psycopg
import pytest
import rq

from kernmill_app.core.settings import Settings
from kernmill_app.jobs.dispatch import open_queue
from kernmill_worker import supervisor
from tests.examples import (
    cancel_job,
    expect_problem,
    get_trainer_process,
    has_exited,
    wait_until_running,
)
from tests.servers import expect_status, wait_until


@pytest.fixture
def running_job_id(service, stock):
    job_id = service.submit(stock.long_running_spec)
    wait_until_running(service, job_id)
    yield job_id
    cancel_job(service, job_id)


def test_trainer_that_ignores_cancel_is_killed(server, local_stock):
    job_id = server.submit(local_stock.long_running_spec)
    wait_until_running(server, job_id)
    trainer = get_trainer_process(server)
    trainer.suspend()
    cancel_job(server, job_id)
    wait_until(lambda: has_exited(trainer))


def test_restart_keeps_models_and_requeues_running_job(service, stock, request):
    def fetch_model_states():
        return [
            (
                expect_status(service.http.get(f"/v1/models/{model_id}")),
                service.predict(model_id, [row]),
            )
            for model_id, row in (
                (stock.rings_model, [1, 0, 2]),
                (stock.flowers_model, [1, 2, "clay"]),
            )
        ]

    expected, key = fetch_model_states(), service.key
    job_id = request.getfixturevalue("running_job_id")
    children = psutil.Process(service.api.pid).children(recursive=True)
    service.stop()
    wait_until(lambda: all(map(has_exited, children)))
    service.start()
    assert (fetch_model_states(), service.key) == (expected, key)
    wait_until_running(service, job_id, attempt=2)


@pytest.mark.parametrize("service", ["production"], indirect=True)
def test_jobs_and_predictions_survive_redis_data_loss(service, stock, redis):
    spec, model_id = stock.rings_spec, stock.rings_model
    blocking_id = service.submit(stock.long_running_spec)
    wait_until_running(service, blocking_id)
    lost_entry_id = service.submit(spec)
    redis.stop()
    try:
        cancel_job(service, blocking_id)
        undispatched_id = service.submit(spec)
        expect_problem(service.http.get("/readyz"), 503, "redis_unavailable")
        assert service.predict(model_id, [[0, 0, 0]])["predictions"] == [-1]
    finally:
        redis.start()
    for job_id in (lost_entry_id, undispatched_id):
        assert service.wait_for_job(job_id)["status"] == "succeeded"
    # Compose's health check reads this list. A worker registers again within a quarter of a lease.
    connection = open_queue(redis.url).connection
    workers = wait_until(lambda: rq.Worker.all(connection))
    assert [worker.pid for worker in workers] == [service.worker.pid]


@pytest.mark.parametrize("service", ["production"], indirect=True)
def test_cached_models_are_served_during_postgres_outage_and_jobs_resume(service, stock):
    spec, route = stock.rings_spec, f"/v1/models/{stock.rings_model}/predict"
    base_url, database_name = service.settings["database_url"].rsplit("/", 1)
    # One connection, so one API process.
    with service.client(service.key) as client, psycopg.connect(f"{base_url}/postgres") as admin:
        expected = expect_status(client.post(route, json={"rows": [[0, 0, 0]]}))
        admin.autocommit = True
        admin.execute(f"ALTER DATABASE {database_name} ALLOW_CONNECTIONS false")
        try:
            statement = (
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
            )
            admin.execute(statement, [database_name])
            assert expect_status(client.post(route, json={"rows": [[0, 0, 0]]})) == expected
            for path in ("/readyz", "/v1/jobs"):
                expect_problem(client.get(path), 503, "database_unavailable")
        finally:
            admin.execute(f"ALTER DATABASE {database_name} ALLOW_CONNECTIONS true")
    assert service.wait_for_job(service.submit(spec))["status"] == "succeeded"


def test_job_is_killed_after_kill_timeout(server, local_stock, monkeypatch):
    monkeypatch.setattr(supervisor, "compute_kill_timeout", lambda _: 0.2)
    blocking_id = server.submit(local_stock.long_running_spec)  # Occupies the server's worker.
    wait_until_running(server, blocking_id)
    job_id = server.submit(local_stock.long_running_spec)
    settings = Settings(data_dir=server.data_dir, database_url=None)
    try:
        with closing(supervisor.Supervisor(settings)) as local_supervisor:
            assert local_supervisor.run_job(job_id)
    finally:
        job = cancel_job(server, job_id)
        cancel_job(server, blocking_id)
    assert (job["status"], job["error"]["code"]) == ("failed", "time_limit")
