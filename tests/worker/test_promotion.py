"""Gated jobs and rollbacks through the API, on both set-ups."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from kernmill_solver.model.model import Model
from kernmill_solver.spec import View
from tests.examples import (
    cancel_job,
    expect_problem,
    format_csv,
    make_rings,
    make_rings_csv,
    make_unique_name,
)
from tests.servers import expect_status

# It separates the rings only roughly, but better than a constant does.
WEAK = {"kernels": [{"type": "gaussian", "gamma": 0.3, "columns": ["a"]}]}
CONSTANT = {"kernels": [{"type": "linear"}], "C": 1e-6}


class AliasDriver:
    """One alias of a server, with a holdout for the rings dataset."""

    def __init__(self, service, stock):
        self.service, self.stock, self.name = service, stock, make_unique_name("live")
        self.path = f"/v1/aliases/{self.name}"
        self.holdout = service.upload(make_rings_csv(400, seed=3))

    def build_spec(self, overrides=None, **promote):
        promote = {"alias": self.name, "dataset": self.holdout, **promote}
        return {**self.stock.rings_spec, **(overrides or {}), "promote": promote}

    def submit_job(self, overrides=None, **promote):
        return self.service.submit(self.build_spec(overrides, **promote))

    def run_job(self, overrides=None, **promote):
        return self.service.wait_for_job(self.submit_job(overrides, **promote))

    def train_models(self, count):
        return [self.service.train(self.stock.rings_spec) for _ in range(count)]

    def set_models(self, *models):
        for model in models:
            expect_status(self.service.http.put(self.path, json={"model": model}))

    def get_model(self):
        return expect_status(self.service.http.get(self.path))["model"]

    def roll_back(self, **body):
        return self.service.http.post(f"{self.path}/rollback", json=body)

    def create_key(self):
        return expect_status(
            self.service.http.post("/v1/keys", json={"name": "ci", "role": "train"}), 201
        )

    @contextmanager
    def hold_queue(self):
        """Occupy the only worker, so that jobs submitted in the block start after it."""
        blocking_job = self.service.submit(self.stock.long_running_spec)
        try:
            yield
        finally:
            cancel_job(self.service, blocking_job)


@pytest.fixture
def alias(service, stock):
    return AliasDriver(service, stock)


def test_leaked_holdout_does_not_promote_overfitted_model(service, alias):
    X, y = make_rings(600, seed=5)
    y = np.where(np.random.default_rng(0).random(600) < 0.2, -y, y)
    header, rows = ["a", "b", "c", "y"], np.column_stack([X, y]).tolist()
    overfitted = {
        "dataset": service.upload(format_csv(header, rows)),
        "kernels": [{"type": "gaussian", "gamma": 100}],
        "C": 1000,
    }
    alias.set_models(alias.stock.rings_model)
    job = alias.run_job(overfitted, dataset=service.upload(format_csv(header, rows[-400:])))
    assert (job["gate"]["verdict"], job["gate"]["promoted"]) == ("inconclusive", False)
    assert job["gate"]["excluded_rows"] == 400
    assert alias.get_model() == alias.stock.rings_model


@pytest.mark.parametrize("evaluate", ["none", "cv"])
def test_model_with_target_leakage_is_not_promoted(service, alias, evaluate):
    def upload_with_target_copy(seed):
        X, y = make_rings(200, seed=seed)
        return service.upload(
            format_csv(["a", "b", "c", "code", "y"], np.column_stack([X, 10 * y, y]))
        )

    overrides = {"dataset": upload_with_target_copy(6), "evaluate": evaluate}
    gate = alias.run_job(overrides, dataset=upload_with_target_copy(7))["gate"]
    assert not gate["promoted"]
    assert "target-leakage" in gate["reason"] and "code" in gate["reason"]
    expect_status(service.http.get(alias.path), 404)


def test_first_model_must_beat_baseline_or_meet_min_value(service, alias):
    gate = alias.run_job(CONSTANT)["gate"]
    assert (gate["verdict"], gate["promoted"]) == ("first", False)
    assert "baseline" in gate["reason"]
    assert "min_value" in alias.run_job(WEAK, min_value=0.95)["gate"]["reason"]
    expect_status(service.http.get(alias.path), 404)
    assert alias.run_job(CONSTANT, min_value=0.3)["gate"]["promoted"]
    response = service.http.post("/v1/jobs", json=alias.build_spec(min_value=90))
    assert "promote.min_value" in expect_problem(response, 422, "invalid_spec")


def test_newer_job_is_compared_with_promotion_of_older_job(service, alias):
    with alias.hold_queue():
        job_ids = [alias.submit_job(WEAK), alias.submit_job(), alias.submit_job(WEAK)]
    older, newer, newest = map(service.wait_for_job, job_ids)
    assert [job["gate"]["promoted"] for job in (older, newer, newest)] == [True, True, False]
    assert newer["gate"]["current_model"] == older["model"]
    assert newest["gate"]["verdict"] == "worse"
    assert alias.get_model() == newer["model"]


def test_model_is_stored_when_view_dataset_of_current_model_is_missing(service, alias):
    def upload_rows(start, stop):
        rows = [[f"k{index}", *X[index], y[index]] for index in range(start, stop)]
        return service.upload(format_csv(["key", "a", "b", "c", "y"], rows))

    X, y = make_rings(200)
    view = service.upload(
        format_csv(["key", "d"], [[f"k{index}", index % 7] for index in range(200)])
    )
    training = {"dataset": upload_rows(0, 100), "id": "key"}
    original_id = service.train({**alias.stock.rings_spec, **training, "views": {"extra": view}})
    # Simulate a model from another server, whose dataset ids do not exist on this one.
    model = Model.load(io.BytesIO(service.http.get(f"/v1/models/{original_id}/export").content))
    model.spec.views["extra"] = View(dataset="ds_missing")
    file = io.BytesIO()
    model.save(file)
    current_id = expect_status(service.http.post("/v1/models", content=file.getvalue()), 201)["id"]
    alias.set_models(current_id)

    job = alias.run_job(training, dataset=upload_rows(100, 200))
    assert job["status"] == "succeeded", job["error"]
    assert "ds_missing" in job["gate"]["reason"]
    assert len(service.predict(job["model"], [{"a": 0, "b": 0, "c": 0}])["predictions"]) == 1
    assert alias.get_model() == current_id


def test_revoked_key_moves_no_alias(service, alias):
    key = alias.create_key()
    with service.client(key["key"]) as client, alias.hold_queue():
        job_id = expect_status(client.post("/v1/jobs", json=alias.build_spec()), 202)["id"]
        expect_status(service.http.delete(f"/v1/keys/{key['id']}"), 204)
    job = service.wait_for_job(job_id)
    assert (job["status"], job["gate"]["promoted"]) == ("succeeded", False)
    assert "revoked" in job["gate"]["reason"]
    expect_status(service.http.get(alias.path), 404)


def test_revocation_stops_alias_moves_in_every_api_process_at_once(service, alias):
    key, body = alias.create_key(), {"model": alias.stock.rings_model}
    # Each client keeps its own connection, so together they reach every API process.
    clients = [service.client(key["key"]) for _ in range(12)]
    with ThreadPoolExecutor(len(clients)) as pool:
        assert set(pool.map(lambda client: client.get("/v1/caller").status_code, clients)) == {200}
        expect_status(service.http.delete(f"/v1/keys/{key['id']}"), 204)
        responses = list(pool.map(lambda client: client.put(alias.path, json=body), clients))
    for client in clients:
        client.close()
    assert {response.status_code for response in responses} == {401}
    expect_status(service.http.get(alias.path), 404)


def test_rollback_is_refused_when_its_target_has_changed(service, alias):
    a, b, c = alias.train_models(3)
    alias.set_models(a, b)
    assert expect_status(service.http.get(alias.path))["rollback_target"] == a
    alias.set_models(c, b)
    assert c in expect_problem(alias.roll_back(expected=b, expected_target=a), 409, "alias_moved")
    assert alias.get_model() == b


def test_concurrent_identical_rollbacks_go_back_once(service, alias):
    a, b, c = alias.train_models(3)
    alias.set_models(a, b, c)
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(lambda _: alias.roll_back(expected=c, expected_target=b), range(8))
        assert [expect_status(response)["model"] for response in responses] == [b] * 8
    moves = expect_status(service.http.get(f"{alias.path}/history"))["items"]
    assert [move["action"] for move in moves] == ["rollback", "set", "set", "set"]


def test_rollback_skips_deleted_models(service, alias):
    a, b, c = alias.train_models(3)
    alias.set_models(a, c, b, c)
    expect_status(service.http.delete(f"/v1/models/{b}"), 204)
    assert expect_status(alias.roll_back())["model"] == a
    expect_problem(alias.roll_back(), 409, "nothing_to_roll_back")
