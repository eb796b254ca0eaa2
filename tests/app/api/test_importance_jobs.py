"""Permutation importance runs as a job of its own kind."""

from contextlib import contextmanager

import numpy as np
from sqlalchemy import text

from kernmill_app.core.settings import Settings
from kernmill_app.jobs import lifecycle
from kernmill_app.jobs.importance import compute_importance
from kernmill_app.store.db.engine import open_database
from kernmill_app.store.db.migration import acquire_migration_lock, migrate_database, upgrade_schema
from kernmill_app.store.repositories import models
from tests.examples import (
    cancel_job,
    expect_problem,
    format_csv,
    make_rings,
    make_rings_csv,
    wait_until_running,
)
from tests.servers import expect_status

ASYNC_HEADERS = {"Prefer": "wait=5, Respond-Async"}


def post_importance(server, model_id, dataset_id, headers=None, **options):
    body = {"dataset": dataset_id, **options}
    return server.http.post(f"/v1/models/{model_id}/importance", json=body, headers=headers)


def list_job_ids(server, **query):
    return [job["id"] for job in expect_status(server.http.get("/v1/jobs", params=query))["items"]]


@contextmanager
def occupy_worker(server, stock):
    job_id = server.submit(stock.long_running_spec)
    try:
        wait_until_running(server, job_id)
        yield
    finally:
        cancel_job(server, job_id)


def test_async_job_result_equals_the_synchronous_response(service, stock):
    model_id, dataset_id = stock.rings_model, service.upload(make_rings_csv(300, seed=4))
    synchronous = post_importance(service, model_id, dataset_id)
    assert synchronous.headers["Kernmill-Model"] == expect_status(synchronous)["model"] == model_id
    assert list_job_ids(service, kind="importance", dataset=dataset_id) == []

    response = post_importance(service, model_id, dataset_id, ASYNC_HEADERS)
    job = service.wait_for_job(expect_status(response, 202)["id"])
    assert response.headers["Location"] == f"/v1/jobs/{job['id']}"
    assert (job["kind"], job["status"], job["model"]) == ("importance", "succeeded", None)
    assert job["result"] == synchronous.json()
    assert job["result"]["items"][-1]["column"] == "c"  # The label depends only on a and b.
    assert list_job_ids(service, kind="importance", dataset=dataset_id) == [job["id"]]
    assert list_job_ids(service, dataset=dataset_id) == []


def test_input_errors_need_no_worker(server, local_stock):
    model_id = local_stock.rings_model
    valid_id = server.upload(make_rings_csv(50, seed=4))
    cases = [
        ("unknown", {}, 404, "dataset_not_found", "unknown"),
        (server.upload(make_rings_csv(200)), {}, 422, "holdout_leak", "same file"),
        (server.upload("a,b,y\n1,2,1\n2,1,-1\n"), {}, 422, None, "'c'"),
        (server.upload("a,b,c\n1,2,1\n2,1,-1\n"), {}, 422, None, "'y'"),
        (valid_id, {"metric": "rmse"}, 422, "invalid_spec", "rmse"),
        (valid_id, {"repeats": 0}, 422, "invalid_request", "repeats"),
    ]
    with occupy_worker(server, local_stock):
        for dataset_id, options, status, code, cause in cases:
            response = post_importance(server, model_id, dataset_id, ASYNC_HEADERS, **options)
            assert cause in expect_problem(response, status, code)
            assert list_job_ids(server, kind="importance", dataset=dataset_id) == []


def test_queued_job_holds_its_dataset_and_fails_if_its_model_is_deleted(server, local_stock):
    model_id = server.train(local_stock.rings_spec)
    dataset_id = server.upload(make_rings_csv(50, seed=4))
    with occupy_worker(server, local_stock):
        job = expect_status(post_importance(server, model_id, dataset_id, ASYNC_HEADERS), 202)
        expect_problem(server.http.delete(f"/v1/datasets/{dataset_id}"), 409, "dataset_in_use")
        expect_status(server.http.delete(f"/v1/models/{model_id}"), 204)
    assert server.wait_for_job(job["id"])["error"]["code"] == "model_not_found"


def test_input_error_found_by_the_worker_is_a_422(server, local_stock):
    """The dataset has both classes, but the 5,000 rows that the job draws from it have one."""
    labels = np.full(6000, -1)
    labels[np.random.default_rng(0).permutation(len(labels))[-1]] = 1
    dataset_id = server.upload(format_csv("abcy", ([0, 0, 0, label] for label in labels)))
    response = post_importance(server, local_stock.rings_model, dataset_id, metric="roc_auc")
    assert "roc_auc cannot be computed" in expect_problem(response, 422, "invalid_spec")
    assert len(list_job_ids(server, kind="importance", status="failed", dataset=dataset_id)) == 1


def test_large_dataset_is_sampled_from_all_of_its_rows(server, local_stock):
    engine = open_database(Settings(data_dir=server.data_dir, database_url=None))
    model = models.load_model(engine, models.get_model(engine, local_stock.rings_model))
    X, y = make_rings(4000, seed=5)
    sorted_by_class = server.upload(format_csv("abcy", np.column_stack([X, y])[np.argsort(y)]))
    permutations = compute_importance(engine, model, sorted_by_class, "roc_auc", 1, max_cells=2000)
    engine.dispose()
    a, b, c = permutations.values[:, 0]
    assert permutations.row_count == 500
    assert min(a, b) > 0.1 > abs(c)


def test_migration_marks_existing_jobs_as_training(empty_settings):
    engine = open_database(empty_settings)
    with acquire_migration_lock(engine) as connection:
        upgrade_schema(connection, "0003")
        statement = """
            INSERT INTO jobs (id, status, revision, attempts, losses, dispatches, due_at, key_id,
                              key_name, time_limit, created_at, spec)
            VALUES ('job_1', 'queued', 0, 0, 0, 1, 0, 'key', 'key', 60, 0, '{}')
        """
        connection.execute(text(statement))
    migrate_database(engine)
    job = lifecycle.claim_job(engine, 60)
    engine.dispose()
    assert (job["id"], job["kind"], job["result"]) == ("job_1", "training", None)
