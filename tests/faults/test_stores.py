"""A store crashes or fills up, or an upload is truncated."""

import time

import pytest

from kernmill_app.store.db.schema import chunks, datasets
from tests.examples import expect_problem
from tests.faults import faults
from tests.faults.cluster import SHORT_TIMEOUT_SETTINGS
from tests.servers import expect_status, wait_until

production_only = pytest.mark.parametrize("cluster", ["production"], indirect=True)


def count_stored_rows(cluster):
    tables = datasets.select().with_only_columns(datasets.c.id), chunks.select()
    return [len(cluster.fetch_rows(table)) for table in tables]


@pytest.fixture
def disk(cluster):
    if cluster.disk is None:
        pytest.skip("A small file system can be mounted only by root")


@production_only
def test_model_is_stored_after_postgres_recovers_without_retraining(cluster, reference_jobs):
    job_id = cluster.submit(reference_jobs.large_spec)
    cluster.wait_for_helper(job_id)
    with faults.stop_postgres(cluster):
        start_time = time.monotonic()
        expect_problem(cluster.http.get("/v1/jobs"), 503, "database_unavailable")
        wait_until(lambda: cluster.find_logging_pids(f"Job {job_id} waits for the store"))
        wait_until(lambda: time.monotonic() - start_time > SHORT_TIMEOUT_SETTINGS["lease_seconds"])
    job = cluster.wait_for_job(job_id)
    reference_jobs.assert_succeeded(job)
    assert job["attempts"] == 1


@production_only
def test_distributed_job_finishes_during_redis_outage(cluster, reference_jobs):
    job_id = cluster.submit(reference_jobs.large_spec)
    cluster.wait_for_helper(job_id)
    with faults.stop_redis(cluster):
        undispatched_id = cluster.submit(reference_jobs.small_spec)
        job = cluster.wait_for_job(job_id)
        reference_jobs.assert_succeeded(job)
        assert cluster.predict(job["model"], [[3, 3, 0]])["predictions"] == [1]
    reference_jobs.assert_succeeded(cluster.wait_for_job(undispatched_id))


@pytest.mark.usefixtures("disk")
def test_full_disk_rejects_uploads_and_loses_no_job(cluster, reference_jobs):
    model, initial_counts = cluster.train(reference_jobs.small_spec), count_stored_rows(cluster)
    expected = cluster.predict(model, [[0, 0, 0]])
    job_id = cluster.submit(reference_jobs.large_spec)
    cluster.wait_for_coordinator(job_id)
    with faults.fill_disk(cluster):
        upload = b"x,y\n" + b"1,a\n2,b\n" * 500_000
        expect_problem(cluster.http.post("/v1/datasets", content=upload), 507, "disk_full")
        assert cluster.predict(model, [[0, 0, 0]]) == expected
        # Postgres may have free space in its files, or may stop because it cannot write its WAL.
        wait_until(
            lambda: cluster.find_logging_pids(f"Job {job_id} (?:waits for the store|succeeded)")
        )
    cluster.wait_until_ready()
    reference_jobs.assert_succeeded(cluster.wait_for_job(job_id))
    assert count_stored_rows(cluster) == [initial_counts[0], initial_counts[1] + 1]


@pytest.mark.usefixtures("disk")
@pytest.mark.parametrize("cluster", ["embedded"], indirect=True)
def test_upload_reserves_disk_space_for_sqlite_deletes(cluster):
    dataset_id, initial_counts = cluster.upload("x,y\n1,a\n2,b\n"), count_stored_rows(cluster)
    with faults.fill_disk(cluster, free_bytes=8 << 20):
        expect_problem(
            cluster.http.post("/v1/datasets", content=b"x,y\n1,a\n2,b\n"), 507, "disk_full"
        )
        assert count_stored_rows(cluster) == initial_counts
        expect_status(cluster.http.delete(f"/v1/datasets/{dataset_id}"), 204)


def test_truncated_upload_leaves_no_rows_or_files(cluster):
    def list_temporary_files():
        return [file for file in cluster.temp_directory.glob("*/kernmill-*") if file.is_file()]

    initial_counts = count_stored_rows(cluster)
    with faults.truncate_upload(cluster):
        wait_until(list_temporary_files)
    wait_until(lambda: not list_temporary_files())
    assert count_stored_rows(cluster) == initial_counts
