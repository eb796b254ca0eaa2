"""Helper leases, subtask claims and the result store, on SQLite and Postgres."""

import numpy as np
import pytest
from sqlalchemy import text

from kernmill_app.jobs import dispatch, helper_workers, lifecycle, reconciler
from kernmill_app.jobs.lifecycle import Attempt
from kernmill_app.jobs.subtasks import SubtaskRepository
from kernmill_app.store.db import schema
from kernmill_solver.distributed.result_store import Subtask
from kernmill_worker.trainer.result_store import DatabaseResultStore
from tests.app.jobs.job_states import claim_next_job, create_empty_job

SUBTASK_A, SUBTASK_B, SUBTASK_C = (Subtask(name, "path", nested=False) for name in "abc")
CLAIMED, NOT_CLAIMED = (None, True), (None, False)


@pytest.fixture
def attempt(engine):
    """The coordinator's claim on a job that accepts helpers."""
    create_empty_job(engine)
    attempt = claim_next_job(engine)
    helper_workers.open_to_helpers(engine, attempt, 600)
    return attempt


@pytest.fixture
def add_helper(engine, empty_settings):
    def add_helper(**overrides):
        acquired = helper_workers.acquire_lease(engine, empty_settings.model_copy(update=overrides))
        return acquired and acquired[0]

    return add_helper


def test_subtask_has_one_holder_and_keeps_first_result(engine, attempt, add_helper):
    coordinator = SubtaskRepository(engine, attempt)
    helper = SubtaskRepository(engine, add_helper())
    assert coordinator.try_claim("a") == CLAIMED
    assert [helper.try_claim("a"), helper.try_claim("b")] == [NOT_CLAIMED, CLAIMED]
    helper.release_claim("a")
    helper.release_claim("b")
    assert [helper.try_claim("a"), coordinator.try_claim("b")] == [NOT_CLAIMED, CLAIMED]
    assert helper.put_result("a", b"first", 3) is True
    assert coordinator.put_result("a", b"second", 4) is False
    assert coordinator.try_claim("a") == (b"first", False)
    assert (coordinator.get_result("a"), coordinator.get_elapsed_seconds()) == (b"first", 3)


def test_expired_lease_holds_no_claim_and_stores_no_result(engine, attempt, add_helper):
    expired_lease, other_lease = add_helper(), add_helper()
    SubtaskRepository(engine, expired_lease).try_claim("a")
    helper_workers.expire_lease(engine, expired_lease)
    assert not helper_workers.renew_lease(engine, expired_lease, 600)
    assert not SubtaskRepository(engine, expired_lease).put_result("a", b"stale", 1)
    assert SubtaskRepository(engine, attempt).try_claim("a") == CLAIMED
    assert helper_workers.renew_lease(engine, other_lease, 600)

    lifecycle.release_job(engine, attempt)
    next_attempt = claim_next_job(engine)
    assert not helper_workers.is_current(engine, other_lease)
    for lease in (attempt, other_lease):
        assert not SubtaskRepository(engine, lease).put_result("a", b"stale", 1)
    assert SubtaskRepository(engine, next_attempt).try_claim("a") == CLAIMED


def test_helper_count_and_loss_count_are_bounded(engine, attempt, add_helper):
    first_lease = add_helper(workers_per_job=2)
    assert add_helper(workers_per_job=2) is None
    helper_workers.release_lease(engine, first_lease)
    for _ in range(3):
        helper_workers.expire_lease(engine, add_helper(workers_per_job=2, max_attempts=3))
    assert add_helper(max_attempts=3) is None
    helper_workers.close_to_helpers(engine, attempt)
    assert add_helper(max_attempts=9) is None


def test_newest_helper_yields_first_and_coordinator_last(engine, attempt, add_helper):
    leases = [attempt, add_helper(), add_helper()]
    for expected in ([0, 0, 0], [0, 0, 1], [0, 1, 1], [1, 1, 1]):
        job_ids = [helper_workers.find_preempting_job(engine, lease) for lease in leases]
        assert list(map(bool, job_ids)) == expected
        create_empty_job(engine)


def test_coordinator_yields_to_paused_job_only_if_it_is_older(engine, attempt):
    newer_id = create_empty_job(engine)
    lifecycle.pause_job(engine, attempt)
    newer_attempt = Attempt.from_job(lifecycle.claim_job(engine, 600, newer_id))
    assert helper_workers.find_preempting_job(engine, newer_attempt) == attempt.job_id
    lifecycle.pause_job(engine, newer_attempt)
    older_attempt = Attempt.from_job(lifecycle.claim_job(engine, 600, attempt.job_id))
    assert helper_workers.find_preempting_job(engine, older_attempt) is None


def test_reconciler_keeps_one_helper_request_and_deletes_stale_subtasks(
    engine, empty_settings, attempt, redis
):
    queue = dispatch.open_queue(f"{redis.url}/2")
    helper_queue, repository = dispatch.open_helper_queue(queue), SubtaskRepository(engine, attempt)
    repository.put_result("a", b"result", 1)
    for _ in range(2):
        reconciler.reconcile_jobs(engine, queue, empty_settings)
    assert [list(entry.args) for entry in helper_queue.jobs] == [[attempt.job_id]]
    helper_queue.empty()
    assert repository.get_result("a") == b"result"
    lifecycle.cancel_job(engine, attempt.job_id)
    reconciler.reconcile_jobs(engine, queue, empty_settings)
    assert repository.get_result("a") is None


def open_result_store(engine, attempt, delay_seconds=0) -> DatabaseResultStore:
    return DatabaseResultStore(SubtaskRepository(engine, attempt), 0, delay_seconds, lambda: False)


def read_completion_flags(engine):
    """Return whether each stored subtask has a result, by name."""
    with engine.connect() as connection:
        rows = connection.execute(schema.parts.select())
        return {row.name: row.result is not None for row in rows}


def compute_subtask(result_store: DatabaseResultStore, subtask, seconds=1.0):
    assert result_store.try_claim(subtask) == CLAIMED
    result_store.put_result(subtask, np.arange(3), seconds)
    result_store.release_claim(subtask)


def test_short_job_and_short_subtasks_are_not_stored(engine, attempt):
    compute_subtask(open_result_store(engine, attempt, delay_seconds=600), SUBTASK_A)
    assert read_completion_flags(engine) == {}
    result_store = open_result_store(engine, attempt)
    for subtask in (SUBTASK_A, SUBTASK_B, SUBTASK_C):
        compute_subtask(result_store, subtask, seconds=0.001)
    # The first of its kind is stored, because its duration was unknown when it was claimed.
    assert read_completion_flags(engine) == {"a": True}


def test_results_are_buffered_during_database_outage(engine, attempt, monkeypatch):
    def rename_table(old_name, new_name):
        with engine.begin() as connection:
            connection.execute(text(f"ALTER TABLE {old_name} RENAME TO {new_name}"))

    monkeypatch.setattr("kernmill_worker.trainer.result_store.RETRY_INTERVAL_SECONDS", 0)
    result_store = open_result_store(engine, attempt)
    rename_table("parts", "unavailable")
    compute_subtask(result_store, SUBTASK_A)
    assert result_store.try_claim(SUBTASK_B) == CLAIMED
    rename_table("unavailable", "parts")
    assert result_store.get_result(SUBTASK_A).tolist() == [0, 1, 2]
    assert read_completion_flags(engine) == {"a": True, "b": False}
