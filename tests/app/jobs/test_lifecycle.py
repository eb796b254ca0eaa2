"""State transitions of a job, on SQLite and Postgres."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import RedisError
from sqlalchemy.exc import DBAPIError

from kernmill_app.jobs import dispatch, lifecycle, reconciler
from kernmill_app.jobs.lifecycle import SupersededError
from kernmill_app.store.db import schema
from kernmill_app.store.db.engine import open_database, set_idle_transaction_timeout
from tests.app.jobs.job_states import claim_next_job, create_empty_job, finish_attempt

EXPIRED_LEASE_SECONDS = -1


def test_concurrent_workers_claim_each_job_once(engine):
    job_ids = [create_empty_job(engine) for _ in range(30)]

    def claim_all_jobs(_):
        return [attempt.job_id for attempt in iter(lambda: claim_next_job(engine), None)]

    with ThreadPoolExecutor(4) as pool:
        claimed_ids = list(pool.map(claim_all_jobs, range(4)))
    assert sorted(job_id for batch in claimed_ids for job_id in batch) == job_ids


def test_concurrent_claims_of_one_job_id_start_it_once(engine):
    job_id = create_empty_job(engine)
    with ThreadPoolExecutor(4) as pool:
        claims = list(pool.map(lambda _: lifecycle.claim_job(engine, 600, job_id), range(4)))
    assert sum(claimed is not None for claimed in claims) == 1


def test_attempt_with_expired_lease_cannot_write(engine, empty_settings):
    job_id = create_empty_job(engine)
    expired_attempt = claim_next_job(engine, EXPIRED_LEASE_SECONDS)
    reconciler.reconcile_jobs(engine, None, empty_settings)
    next_attempt = claim_next_job(engine)
    assert not lifecycle.renew_lease(engine, expired_attempt, 600, {"stage": "stale"})
    lifecycle.mark_failed(engine, expired_attempt, "stale", "")
    with pytest.raises(SupersededError):
        finish_attempt(engine, expired_attempt)
    finish_attempt(engine, next_attempt)
    assert lifecycle.get_job(engine, job_id)["model"] == "of attempt 2"


def test_reconciler_does_not_expire_renewed_lease(engine, empty_settings):
    create_empty_job(engine)
    attempt = claim_next_job(engine, EXPIRED_LEASE_SECONDS)
    assert lifecycle.renew_lease(engine, attempt, 600)
    reconciler.reconcile_jobs(engine, None, empty_settings)
    assert lifecycle.is_current(engine, attempt)


def test_max_attempts_counts_losses_but_not_releases(engine, empty_settings):
    job_id = create_empty_job(engine)
    for _ in range(5):
        lifecycle.release_job(engine, claim_next_job(engine))
    for _ in range(empty_settings.max_attempts):
        assert lifecycle.get_job(engine, job_id)["status"] == "queued"
        claim_next_job(engine, EXPIRED_LEASE_SECONDS)
        reconciler.reconcile_jobs(engine, None, empty_settings)
    job = lifecycle.get_job(engine, job_id)
    assert (job["status"], job["error"]["code"]) == ("failed", "worker_lost")


def test_cancelled_job_cannot_succeed_and_succeeded_job_cannot_be_cancelled(engine):
    first_id, second_id = create_empty_job(engine), create_empty_job(engine)
    cancelled_attempt, finishing_attempt = claim_next_job(engine), claim_next_job(engine)
    lifecycle.cancel_job(engine, first_id)
    with pytest.raises(SupersededError):
        finish_attempt(engine, cancelled_attempt)
    finish_attempt(engine, finishing_attempt)
    assert lifecycle.cancel_job(engine, second_id)["status"] == "succeeded"


def test_job_is_dispatched_after_redis_rejected_writes(engine, empty_settings, redis):
    queue = dispatch.open_queue(f"{redis.url}/1")
    job_id = create_empty_job(engine)
    with engine.begin() as connection:
        connection.execute(schema.jobs.update().values(due_at=0))
    queue.connection.config_set("maxmemory", 1)
    try:
        with pytest.raises(RedisError):
            reconciler.reconcile_jobs(engine, queue, empty_settings)
    finally:
        queue.connection.config_set("maxmemory", 0)
    reconciler.reconcile_jobs(engine, queue, empty_settings)
    assert [list(entry.args) for entry in queue.jobs] == [[job_id]]
    queue.empty()


def test_paused_job_moves_to_end_of_queue_and_keeps_attempt_count(engine):
    first_id, second_id = create_empty_job(engine), create_empty_job(engine)
    paused_attempt = claim_next_job(engine)
    started_at = lifecycle.get_job(engine, first_id)["started_at"]
    time.sleep(0.002)  # SQLite's clock counts milliseconds.
    assert lifecycle.pause_job(engine, paused_attempt)["progress"]["stage"] == "paused"
    assert [claim_next_job(engine).job_id, claim_next_job(engine).job_id] == [second_id, first_id]
    job = lifecycle.get_job(engine, first_id)
    assert (job["attempts"], job["started_at"]) == (1, started_at)
    assert not lifecycle.is_current(engine, paused_attempt)


@pytest.mark.parametrize("empty_settings", ["postgres"], indirect=True)
def test_idle_transaction_of_suspended_worker_releases_its_lock(engine, empty_settings):
    job_id = create_empty_job(engine)
    attempt = claim_next_job(engine, EXPIRED_LEASE_SECONDS)
    worker_engine = set_idle_transaction_timeout(open_database(empty_settings), 0.3)
    with pytest.raises(DBAPIError), worker_engine.begin() as connection:
        lifecycle.mark_succeeded(connection, attempt, model="never committed")
        reconciler.reconcile_jobs(engine, None, empty_settings)
    worker_engine.dispose()
    assert lifecycle.get_job(engine, job_id)["status"] == "queued"
