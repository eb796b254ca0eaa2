"""A worker, its trainer or the API is killed, suspended, terminated or out of memory."""

import psutil
import pytest
import rq.suspension

from kernmill_app.jobs import lifecycle
from kernmill_app.jobs.dispatch import open_queue
from tests.examples import has_exited, wait_until_running
from tests.faults import faults
from tests.faults.cluster import list_trainers
from tests.servers import expect_status, wait_until


def wait_for_attempt(cluster, job_id, attempt_number):
    wait_until(
        lambda: len(cluster.find_logging_pids(f"Job {job_id} started")) >= attempt_number, 300
    )
    wait_until_running(cluster, job_id, attempt_number)


def test_job_is_retried_until_max_attempts_losses(cluster, running_job_id):
    (trainer,) = list_trainers(cluster.wait_for_coordinator(running_job_id))
    with faults.kill_worker(cluster, cluster.wait_for_coordinator(running_job_id)):
        wait_until(lambda: has_exited(trainer))
    cluster.restart_dead_processes()
    wait_for_attempt(cluster, running_job_id, 2)
    with faults.suspend_trainer(cluster, cluster.wait_for_coordinator(running_job_id)):
        wait_for_attempt(cluster, running_job_id, 3)
    with faults.kill_trainer(cluster, cluster.wait_for_coordinator(running_job_id)):
        job = cluster.wait_for_job(running_job_id)
    assert (job["status"], job["error"]["code"]) == ("failed", "worker_lost")
    assert "memory" in job["error"]["detail"]


def test_worker_resumed_after_lease_expiry_stores_no_second_model(cluster, reference_jobs):
    job_id = cluster.submit(reference_jobs.large_spec)
    suspended_worker = cluster.wait_for_coordinator(job_id)
    (trainer,) = list_trainers(suspended_worker)
    with faults.suspend_worker_and_trainer(cluster, suspended_worker):
        job = cluster.wait_for_job(job_id)
    pattern = f"Job {job_id} is no longer assigned"
    wait_until(lambda: has_exited(trainer) or trainer.pid in cluster.find_logging_pids(pattern))
    assert job["attempts"] == 2
    assert cluster.wait_for_job(job_id) == job
    reference_jobs.assert_succeeded(job)


def test_sigterm_requeues_job_without_counting_loss(cluster, running_job_id):
    worker = cluster.wait_for_coordinator(running_job_id)
    with faults.terminate_worker_and_trainer(cluster, worker):
        wait_for_attempt(cluster, running_job_id, 2)
    wait_until(lambda: has_exited(worker))
    assert lifecycle.get_job(cluster.engine, running_job_id)["losses"] == 0


@pytest.mark.parametrize("cluster", ["production"], indirect=True)
def test_sigterm_ends_worker_during_rq_suspension_or_redis_hang(cluster):
    first_worker, second_worker = cluster.list_workers()
    with open_queue(cluster.redis.url).connection as connection:
        rq.suspension.suspend(connection)
        # A blocking read that began before the suspension lasts a second at most.
        wait_until(lambda: connection.info("clients")["blocked_clients"] == 0)
        first_worker.terminate()
        wait_until(lambda: has_exited(first_worker))
        rq.suspension.resume(connection)
    assert "Timeout (" not in cluster.log.read_text()
    cluster.restart_dead_processes()
    with faults.suspend_worker_and_trainer(cluster, psutil.Process(cluster.redis.process.pid)):
        second_worker.terminate()
        wait_until(lambda: has_exited(second_worker))
    assert "Timeout (" in cluster.log.read_text()  # With the stack of the blocked call.


def test_job_survives_api_crash(cluster, reference_jobs):
    def submit_job():
        response = cluster.http.post(
            "/v1/jobs", json=reference_jobs.large_spec, headers={"Idempotency-Key": "once"}
        )
        return expect_status(response, 202)["id"]

    job_id = submit_job()
    cluster.wait_for_coordinator(job_id)
    with faults.kill_api(cluster):
        if cluster.redis:  # Its workers continue, whereas local workers exit with the API.
            wait_until(lambda: lifecycle.get_job(cluster.engine, job_id)["model"])
    cluster.wait_until_ready()
    assert submit_job() == job_id
    reference_jobs.assert_succeeded(cluster.wait_for_job(job_id))


def test_out_of_memory_is_reported_and_next_job_succeeds(cluster, reference_jobs):
    spec = reference_jobs.memory_intensive_spec
    first_worker, second_worker = cluster.list_workers()
    with (
        faults.limit_trainer_memory(cluster, first_worker),
        faults.limit_trainer_memory(cluster, second_worker),
    ):
        job = cluster.wait_for_job(cluster.submit(spec))
    # If the allocation fails in the database driver, the job is first retried.
    assert job["error"]["code"] in ("out_of_memory", "worker_lost")
    assert "memory" in job["error"]["detail"]
    reference_jobs.assert_succeeded(cluster.wait_for_job(cluster.submit(reference_jobs.small_spec)))
