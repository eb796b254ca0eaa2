"""Jobs whose subtasks are distributed over two workers."""

from kernmill_app.store.db.schema import assistants, parts
from tests.examples import fetch_job
from tests.faults import faults
from tests.servers import wait_until


def test_two_workers_produce_same_model_as_one_process(cluster, reference_jobs):
    job = cluster.wait_for_job(cluster.submit(reference_jobs.large_spec))
    reference_jobs.assert_succeeded(job)
    wait_until(
        lambda: len(set(cluster.find_logging_pids(f"Job {job['id']} read .* stored [1-9]"))) == 2
    )
    wait_until(
        lambda: not cluster.fetch_rows(parts.select()) + cluster.fetch_rows(assistants.select())
    )


def test_stored_subtask_results_survive_coordinator_loss(cluster, reference_jobs):
    job_id = cluster.submit(reference_jobs.large_spec)
    results_query = parts.select().where(parts.c.holder == "1", parts.c.result.is_not(None))
    wait_until(lambda: cluster.fetch_rows(results_query.where(parts.c.job == job_id)))
    with faults.kill_worker_and_trainer(cluster, cluster.wait_for_coordinator(job_id)):
        cluster.restart_dead_processes()
    reference_jobs.assert_succeeded(cluster.wait_for_job(job_id))
    wait_until(lambda: cluster.find_logging_pids(f'Job {job_id} read [1-9].*"attempt": 2'))


def test_helper_loss_does_not_increase_attempts(cluster, reference_jobs):
    job_id = cluster.submit(reference_jobs.large_spec)
    helper = cluster.wait_for_helper(job_id)
    wait_until(lambda: cluster.fetch_rows(parts.select().where(parts.c.holder.like("assistant%"))))
    with faults.suspend_worker_and_trainer(cluster, helper):
        job = cluster.wait_for_job(job_id)
    reference_jobs.assert_succeeded(job)
    assert job["attempts"] == 1


def test_small_job_preempts_large_jobs_that_occupy_all_workers(cluster, reference_jobs):
    # Twenty searches of twenty folds: short subtasks, and far more of them than the test waits for.
    spec = reference_jobs.large_spec | {
        "search": reference_jobs.large_spec["search"] | {"folds": 20}
    }
    large_job_ids = [cluster.submit(spec) for _ in range(2)]

    def fetch_jobs_if_running():
        jobs = [fetch_job(cluster, job_id) for job_id in large_job_ids]
        return {job["status"] for job in jobs} == {"running"} and jobs

    wait_until(fetch_jobs_if_running)
    reference_jobs.assert_succeeded(cluster.wait_for_job(cluster.submit(reference_jobs.small_spec)))
    assert [job["attempts"] for job in wait_until(fetch_jobs_if_running)] == [1, 1]
