"""Evaluation of a stored model on new rows, and the Prometheus metrics of its predictions."""

import numpy as np
import pytest

from kernmill_app.serving import prediction_metrics
from kernmill_app.serving.model_cache import LoadedModel
from kernmill_solver.model.model import Prediction
from tests.app.api.clients import read_metric
from tests.examples import expect_problem, format_csv, make_rings, make_unique_name
from tests.servers import expect_status


def post_evaluation(server, model_id, dataset_id, **options):
    path = f"/v1/models/{model_id}/evaluations"
    return server.http.post(path, json={"dataset": dataset_id}, **options)


def test_result_has_metrics_only_with_labels_and_ranks_the_shifted_column_first(service, stock):
    X, y = make_rings(300, seed=4)
    X[:, 2] += 10
    results = []
    for csv in (format_csv("abcy", np.column_stack([X, y])), format_csv("abc", X)):
        response = post_evaluation(service, stock.rings_model, service.upload(csv))
        job = service.wait_for_job(expect_status(response, 202)["id"])
        assert response.headers["Location"] == f"/v1/jobs/{job['id']}"
        assert (job["kind"], job["status"], job["model"]) == ("evaluation", "succeeded", None)
        results.append(job["result"])
    labeled, unlabeled = results
    path = f"/v1/models/{stock.rings_model}"
    predictions = expect_status(service.http.post(f"{path}/predict", json={"rows": X.tolist()}))
    accuracy = np.mean(predictions["predictions"] == y)
    assert labeled["metrics"]["scores"]["accuracy"]["value"] == pytest.approx(accuracy)
    assert labeled["training_metrics"] == expect_status(service.http.get(path))["metrics"]
    assert unlabeled["metrics"] is None and unlabeled["drift"] == labeled["drift"]
    distances = [(item["column"], round(item["distance"], 1)) for item in labeled["drift"]]
    assert distances == [("c", 1), ("a", 0), ("b", 0)]
    query = {"kind": "evaluation", "tag": f"model={stock.rings_model}"}
    assert expect_status(service.http.get("/v1/jobs", params=query))["items"][0]["id"] == job["id"]


def test_invalid_dataset_creates_no_job_and_a_repeated_key_creates_one(server, local_stock):
    model_id = local_stock.rings_model
    cases = [
        ("unknown", 404, "unknown"),
        (server.upload("a,b,y\n1,2,1\n2,1,-1\n"), 422, "'c'"),
        (server.upload("a,b,c,y\n1,2,3,7\n2,1,3,8\n"), 422, "not among"),
    ]
    for dataset_id, status, cause in cases:
        assert cause in expect_problem(post_evaluation(server, model_id, dataset_id), status, None)
    dataset_id, headers = (
        server.upload("a,b,c\n1,2,3\n"),
        {"Idempotency-Key": make_unique_name("evaluated")},
    )
    first, second = (post_evaluation(server, model_id, dataset_id, headers=headers) for _ in "ab")
    assert expect_status(first, 202)["id"] == expect_status(second, 202)["id"]


def test_every_prediction_path_is_counted_by_alias(service, stock):
    alias, rows = make_unique_name("evaluated"), make_rings(9, seed=6)[0]
    expect_status(service.http.put(f"/v1/aliases/{alias}", json={"model": stock.rings_model}))
    path = f"/v1/models/{alias}/predict"
    responses = [service.http.post(path, json={"rows": [row]}) for row in rows[:4].tolist()]
    responses.append(service.http.post(path, json={"rows": rows[4:6].tolist()}))
    responses.append(service.http.post(path, content=format_csv("abc", rows[6:])))
    labels, scores = (
        np.concatenate([expect_status(response)[name] for response in responses])
        for name in ("predictions", "scores")
    )
    for label in (-1, 1):
        count = read_metric(service.http, "predictions_total", alias=alias, **{"class": str(label)})
        assert count == np.sum(labels == label) > 0
    for bound in ("-0.5", "0.0", "1.0", "+Inf"):
        count = read_metric(service.http, "prediction_score_bucket", alias=alias, le=bound)
        assert count == np.sum(scores <= float(bound))


def test_label_cardinality_is_bounded(monkeypatch):
    class Model:
        labels = ("a", "b")

    for name, value in {"MAX_ALIASES": 2, "MAX_CLASS_LABELS": 3, "_series": {}}.items():
        monkeypatch.setattr(prediction_metrics, name, value)
    monkeypatch.setattr(prediction_metrics, "_aliases", {"(id)"})
    monkeypatch.setattr(prediction_metrics, "_class_labels", set())
    for index in range(50):
        loaded = LoadedModel("model_1", Model(), 0, 0, None, f"bounded-{index}")
        labels = np.array([f"class-{index}-{row}" for row in range(2)])
        prediction_metrics.record_predictions(loaded, Prediction(labels, np.zeros(2), None, []))
    (rows,) = prediction_metrics.PREDICTED_ROWS.collect()
    predictions, _ = prediction_metrics.build_prediction_metrics(rows)
    counts = {tuple(sample.labels.values()): sample.value for sample in predictions.samples}
    assert counts[("bounded-1", "(other)")] == 1 and counts[("(other)", "")] == 96
    assert {alias for alias, _ in counts if "bounded" in alias} == {"bounded-0", "bounded-1"}
