import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.examples import (
    cancel_job,
    expect_problem,
    format_csv,
    make_rings,
    make_rings_csv,
    make_unique_name,
)
from tests.servers import expect_status, wait_until


@pytest.fixture
def name():
    return make_unique_name("live")


def put_alias(service, name, model, **fields):
    return service.http.put(f"/v1/aliases/{name}", json={"model": model, **fields})


def get_alias_target(service, name):
    return expect_status(service.http.get(f"/v1/aliases/{name}"))["model"]


def test_rollback_reverses_moves_and_history_records_the_caller(service, stock, name):
    a, _, c, d = (service.train(stock.rings_spec) for _ in range(4))
    key = expect_status(
        service.http.post("/v1/keys", json={"name": "pipeline", "role": "train"}), 201
    )
    for model in (a, c, c, d):
        expect_status(put_alias(service, name, model))
    with service.client(key["key"]) as client:
        route = f"/v1/aliases/{name}/rollback"
        expect_problem(client.post(route, json={"expected": c}), 409, "alias_moved")
        assert [expect_status(client.post(route))["model"] for _ in range(2)] == [c, a]
        expect_problem(client.post(route), 409, "nothing_to_roll_back")
    wait_until(lambda: service.predict(name, [[1, 2, 3]])["model"] == a)
    history = expect_status(service.http.get(f"/v1/aliases/{name}/history"))["items"]
    assert [(move["action"], move["previous"], move["model"], move["by"]) for move in history] == [
        ("rollback", c, a, "pipeline"),
        ("rollback", d, c, "pipeline"),
        ("set", c, d, "admin"),
        ("set", a, c, "admin"),
        ("set", None, a, "admin"),
    ]
    assert history[0]["created_at"] >= history[-1]["created_at"]


def test_exactly_one_concurrent_conditional_move_succeeds(service, stock, name):
    initial_model, *candidates = (service.train(stock.rings_spec) for _ in range(5))
    expect_status(put_alias(service, name, initial_model, expected=""))
    expect_problem(put_alias(service, name, initial_model, expected=""), 409, "alias_moved")
    with ThreadPoolExecutor(4) as pool:
        responses = list(
            pool.map(
                lambda model: put_alias(service, name, model, expected=initial_model), candidates
            )
        )
    statuses = [response.status_code for response in responses]
    assert sorted(statuses) == [200, 409, 409, 409]
    assert get_alias_target(service, name) == candidates[statuses.index(200)]


def test_aliased_model_cannot_be_deleted(service, stock, name):
    old, new = service.train(stock.rings_spec), service.train(stock.rings_spec)
    expect_status(put_alias(service, name, old))
    assert name in expect_problem(service.http.delete(f"/v1/models/{old}"), 409, "model_in_use")
    expect_status(put_alias(service, name, new))
    expect_status(service.http.delete(f"/v1/models/{old}"), 204)
    assert "deleted" in expect_problem(service.http.post(f"/v1/aliases/{name}/rollback"), 409)
    expect_status(service.http.delete(f"/v1/aliases/{name}"), 204)
    expect_status(service.http.delete(f"/v1/models/{new}"), 204)
    expect_problem(put_alias(service, name, new), 404, "model_not_found")
    expect_problem(put_alias(service, stock.rings_model, stock.rings_model), 422, "invalid_alias")


def test_predictions_stay_consistent_while_an_alias_moves(service, stock, name):
    rows = [[0.5, 1, 0]]
    models = [stock.rings_model, service.train({**stock.rings_spec, "C": 50})]
    scores = {model: service.predict(model, rows)["scores"] for model in models}
    assert scores[models[0]] != pytest.approx(scores[models[1]])
    expect_status(put_alias(service, name, models[0]))
    stop_event, latest_models = threading.Event(), {}

    def send_predictions(thread_index):
        with service.client(service.key) as client:
            while not stop_event.is_set():
                response = expect_status(
                    client.post(f"/v1/models/{name}/predict", json={"rows": rows})
                )
                assert response["scores"] == pytest.approx(scores[response["model"]], rel=1e-9)
                latest_models[thread_index] = response["model"]

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(send_predictions, index) for index in range(4)]
        try:
            for model in models * 4:
                expect_status(put_alias(service, name, model))
                wait_until(lambda model=model: list(latest_models.values()) == [model] * 4)
        finally:
            stop_event.set()
            for future in futures:
                future.result()


class PromotionPipeline:
    def __init__(self, service, stock, name):
        self.service, self.accurate_spec = service, stock.rings_spec
        self.promote = {"alias": name, "dataset": service.upload(make_rings_csv(400, seed=3))}

    def build_spec(self, underfit=False, **promote):
        kernels = {"kernels": [{"type": "gaussian", "columns": ["a"]}]} if underfit else {}
        return {**self.accurate_spec, **kernels, "promote": self.promote | promote}

    def run_job(self, **options):
        return self.service.wait_for_job(self.service.submit(self.build_spec(**options)))


@pytest.fixture
def pipeline(service, stock, name):
    return PromotionPipeline(service, stock, name)


def test_gate_verdict_and_margin_determine_promotion(service, pipeline, name):
    jobs = [
        pipeline.run_job(underfit=True),
        pipeline.run_job(),
        pipeline.run_job(underfit=True),
        pipeline.run_job(),
        pipeline.run_job(margin=0.02),
    ]
    assert [(job["gate"]["verdict"], job["gate"]["promoted"]) for job in jobs] == [
        ("first", True),
        ("better", True),
        ("worse", False),
        ("inconclusive", False),
        ("inconclusive", True),
    ]
    better_gate = jobs[1]["gate"]
    assert 0 < better_gate["interval"][0] < better_gate["difference"] < better_gate["interval"][1]
    assert better_gate["current_model"] == jobs[0]["model"]
    history = expect_status(service.http.get(f"/v1/aliases/{name}/history"))["items"]
    assert [move["job"] for move in history] == [jobs[i]["id"] for i in (4, 1, 0)]
    assert get_alias_target(service, name) == jobs[4]["model"]


def test_queued_job_does_not_overwrite_a_later_alias_move(service, stock, pipeline, name):
    linear_model = service.train({**stock.rings_spec, "kernels": [{"type": "linear"}]})
    blocking_job = service.submit(stock.long_running_spec)
    slow_job = service.submit(pipeline.build_spec())
    expect_status(put_alias(service, name, linear_model))
    cancel_job(service, blocking_job)
    gate = service.wait_for_job(slow_job)["gate"]
    assert (gate["verdict"], gate["promoted"]) == ("better", False)
    assert "after this job was submitted" in gate["reason"]
    assert get_alias_target(service, name) == linear_model


def test_gate_rejects_a_holdout_that_either_model_trained_on(service, pipeline, name):
    training_copy = service.upload(make_rings_csv(200))
    response = service.http.post("/v1/jobs", json=pipeline.build_spec(dataset=training_copy))
    assert "the new model" in expect_problem(response, 422, "holdout_leak")
    current = service.train({**pipeline.accurate_spec, "dataset": pipeline.promote["dataset"]})
    expect_status(put_alias(service, name, current))
    assert current in expect_problem(service.http.post("/v1/jobs", json=pipeline.build_spec()), 422)


def test_gate_rejects_ids_that_the_current_model_trained_on(server, local_stock, name):
    def upload_with_ids(first_id):
        X, y = make_rings(60, seed=first_id)
        rows = [[f"c{first_id + i}", *X[i], y[i]] for i in range(60)]
        return server.upload(format_csv(["key", "a", "b", "c", "y"], rows))

    spec = {**local_stock.rings_spec, "id": "key"}
    expect_status(put_alias(server, name, server.train({**spec, "dataset": upload_with_ids(0)})))
    gated_spec = {
        **spec,
        "dataset": upload_with_ids(500),
        "promote": {"alias": name, "dataset": upload_with_ids(59)},
    }
    assert "'c59'" in expect_problem(server.http.post("/v1/jobs", json=gated_spec), 422)


def test_gate_rejects_a_holdout_that_an_imported_model_trained_on(server, local_stock, name):
    pipeline = PromotionPipeline(server, local_stock, name)
    original = server.train({**pipeline.accurate_spec, "dataset": pipeline.promote["dataset"]})
    file = server.http.get(f"/v1/models/{original}/export").content
    imported = expect_status(server.http.post("/v1/models", content=file), 201)
    assert (
        imported["lineage"] == expect_status(server.http.get(f"/v1/models/{original}"))["lineage"]
    )
    expect_status(put_alias(server, name, imported["id"]))
    response = server.http.post("/v1/jobs", json=pipeline.build_spec())
    assert imported["id"] in expect_problem(response, 422, "holdout_leak")
