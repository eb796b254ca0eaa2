"""A broken or misconfigured worker fails no queued job, and the condition is reported."""

import psycopg
import pytest

from kernmill_app.jobs import dispatch, lifecycle, reconciler
from kernmill_app.store.db import schema
from tests.app.api.test_observability import read_metric
from tests.app.jobs.job_states import claim_next_job, create_empty_job, finish_attempt
from tests.examples import GAUSSIAN_FIT_SPEC, expect_problem, fetch_job, make_rings_csv
from tests.servers import KernmillServer, expect_status, wait_until


def test_job_stays_queued_however_often_its_queue_entry_is_lost(engine, empty_settings, redis):
    queue = dispatch.open_queue(f"{redis.url}/1")
    job_id = create_empty_job(engine)
    for _ in range(30):
        queue.empty()
        with engine.begin() as connection:
            connection.execute(schema.jobs.update().values(due_at=0))
        for _ in range(2):
            reconciler.reconcile_jobs(engine, queue, empty_settings)
    assert lifecycle.get_job(engine, job_id)["status"] == "queued"
    assert [list(entry.args) for entry in queue.jobs] == [[job_id]]
    queue.empty()


def test_worker_leaves_the_retry_of_its_lost_job_to_a_busy_worker(engine):
    create_empty_job(engine)
    job_id = create_empty_job(engine)
    other_attempt, lost_attempt = claim_next_job(engine), claim_next_job(engine)
    lifecycle.record_loss(engine, lost_attempt, 3, "its process ended")
    for requested_id in (job_id, None):
        assert lifecycle.claim_job(engine, 600, requested_id, [lost_attempt]) is None
    later_id = create_empty_job(engine)
    later_job = lifecycle.claim_job(engine, 600, None, [lost_attempt])
    assert later_job["id"] == later_id

    finish_attempt(engine, other_attempt)
    finish_attempt(engine, lifecycle.Attempt.from_job(later_job))
    assert (
        lifecycle.claim_job(engine, 600, None, [lost_attempt])["id"] == job_id
    )  # No other worker.


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, postgres, redis):
    """A production server with a short lease, whose worker has its own database role."""
    database_url = postgres.create_empty_database()
    with psycopg.connect(database_url, autocommit=True) as admin:
        admin.execute("CREATE ROLE breakable SUPERUSER LOGIN")

        class Deployment(KernmillServer):
            def launch(self, command, *args):
                role = "breakable" if command == "worker" else "kernmill"
                self.env["KERNMILL_DATABASE_URL"] = database_url.replace("kernmill@", f"{role}@")
                return super().launch(command, *args)

        settings = {"redis_url": f"{redis.url}/3", "lease_seconds": 2}
        with Deployment(tmp_path_factory.mktemp("broken"), **settings) as server:
            server.admin = admin
            server.spec = {
                "dataset": server.upload(make_rings_csv(60)),
                "target": "y",
                **GAUSSIAN_FIT_SPEC,
            }
            server.model_id = server.train(server.spec)
            yield server


def test_job_waits_while_the_worker_cannot_reach_postgres(deployment):
    deployment.admin.execute("ALTER ROLE breakable NOLOGIN")
    try:
        deployment.admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'breakable'"
        )
        wait_until(lambda: read_metric(deployment.http, "workers") == 0, 20)
        job_id = deployment.submit(deployment.spec)
        assert "No worker" in wait_until(lambda: fetch_job(deployment, job_id)["warning"])
        assert read_metric(deployment.http, "stalled_jobs") == 1
        deployment.wait_for_log("No worker has started")

        route = f"/v1/models/{deployment.model_id}/importance"
        request = {"dataset": deployment.upload(make_rings_csv(60, seed=1))}
        expect_problem(deployment.http.post(route, json=request), 503, "no_worker")
    finally:
        deployment.admin.execute("ALTER ROLE breakable LOGIN")
    job = deployment.wait_for_job(job_id)
    assert (job["status"], job["attempts"], job["warning"]) == ("succeeded", 1, None)
    assert read_metric(deployment.http, "stalled_jobs") == 0
    wait_until(lambda: read_metric(deployment.http, "workers") == 1)


def test_worker_starts_a_job_that_has_no_queue_entry(deployment):
    """A worker with another database consumes entries, and an API without Redis adds none."""
    finished_id = deployment.wait_for_job(deployment.submit(deployment.spec))["id"]
    deployment.admin.execute(
        "UPDATE jobs SET status = 'queued', finished_at = NULL, due_at = 1e12 WHERE id = %s",
        [finished_id],
    )
    job = expect_status(deployment.http.get(f"/v1/jobs/{finished_id}", params={"wait": 20}))
    assert (job["status"], job["attempts"]) == ("succeeded", 2)


def test_killed_worker_is_not_counted(deployment):
    wait_until(lambda: read_metric(deployment.http, "workers") == 1)
    deployment.worker.kill()
    wait_until(lambda: read_metric(deployment.http, "workers") == 0, 20)
