"""Functions that move a job through its states without a worker."""

from kernmill_app.jobs import lifecycle
from kernmill_app.jobs.lifecycle import Attempt


def create_empty_job(engine):
    values = {"spec": {}, "key_id": "k", "key_name": "k", "time_limit": 1}
    return lifecycle.create_job(engine, [], {"source": "test"}, **values)["id"]


def claim_next_job(engine, lease_seconds=600):
    job = lifecycle.claim_job(engine, lease_seconds)
    return job and Attempt.from_job(job)


def finish_attempt(engine, attempt):
    with engine.begin() as connection:
        lifecycle.mark_succeeded(connection, attempt, model=f"of attempt {attempt.claim_number}")
