import io

import numpy as np
import pandas as pd
import pytest

from tests.examples import (
    FLOWER_LABELS,
    SINGLE_FIT_SPEC,
    expect_problem,
    format_csv,
    make_rings,
    make_rings_csv,
)
from tests.servers import expect_status
from tests.solver.explain.helpers import assert_close, evaluate_ensemble

ROWS = [[0.1, 1, "clay"], [None, 2, "sand"], [2.2, 4, "peat"]]
COLUMNS = ["height", "leaves", "soil"]


def post_explanation(server, model, rows, **params):
    route = f"/v1/models/{model}/explain"
    return server.http.post(route, json={"rows": rows}, params=params)


def test_contributions_sum_to_the_score_for_rows_and_files(service, stock):
    model = stock.flowers_model
    expected, document = (
        service.predict(model, ROWS),
        expect_status(post_explanation(service, model, ROWS)),
    )
    assert (document["model"], document["by"]) == (model, "column")
    assert document["warnings"] == expected["warnings"] != []
    for explanation, scores, label in zip(
        document["explanations"], expected["scores"], expected["predictions"], strict=True
    ):
        assert list(explanation["contributions"]) == COLUMNS
        assert explanation["prediction"] == explanation["class"] == label != explanation["against"]
        assert explanation["base"] + sum(explanation["contributions"].values()) == pytest.approx(
            max(scores)
        )
        assert explanation["score"] == pytest.approx(max(scores))
    file_response = service.http.post(
        f"/v1/models/{model}/explain", content=format_csv(COLUMNS, ROWS)
    )
    assert expect_status(file_response) == document


def test_streamed_response_is_one_json_document(server, local_stock):
    rows = make_rings(5000, seed=1)[0].tolist()
    explanations = expect_status(post_explanation(server, local_stock.rings_model, rows))[
        "explanations"
    ]
    assert_close(
        [item["score"] for item in explanations],
        server.predict(local_stock.rings_model, rows)["scores"],
    )


def test_ensemble_pages_and_csv_reproduce_the_score(server, local_stock):
    model, (first, second, third) = local_stock.flowers_model, sorted(FLOWER_LABELS)
    route, margins = f"/v1/models/{model}/ensemble", []
    for reference_class in (second, third):
        params, items = {"class": first, "against": reference_class, "limit": 7, "cursor": 0}, []
        while params["cursor"] is not None:
            page = expect_status(server.http.get(route, params=params))
            items, params["cursor"] = items + page["items"], page["next"]
        assert len(items) == page["total"] > 7
        margins.append(
            evaluate_ensemble(page | {"items": items}, pd.DataFrame(ROWS, columns=COLUMNS))
        )
    assert_close(np.min(margins, axis=0), np.array(server.predict(model, ROWS)["scores"])[:, 0])
    text = server.http.get(route, params={"class": first, "against": third, "format": "csv"}).text
    table = pd.read_csv(io.StringIO(text))
    assert table.feature[0] == "bias"
    assert_close(
        table.direction * table.weight,
        [page["bias"], *(item["direction"] * item["weight"] for item in items)],
    )


def test_curves_and_importance_agree_on_the_top_column(server, local_stock):
    route = f"/v1/models/{local_stock.flowers_model}"
    capabilities = expect_status(server.http.get(f"{route}/explain"))
    assert (capabilities["additive"], capabilities["ensemble"]) == (True, True)
    ranking = expect_status(server.http.get(f"{route}/importance"))
    curves = expect_status(
        server.http.get(f"{route}/curves", params={"limit": 1, "class": "setosa"})
    )
    assert ranking["method"] == capabilities["importance"] == "contributions"
    assert ranking["items"][0]["column"] == curves["items"][0]["column"] == "height"
    assert (curves["class"], curves["total"], curves["next"]) == ("setosa", 3, "1")
    (soil,) = expect_status(server.http.get(f"{route}/curves?column=soil"))["items"]
    assert sorted(soil["x"]) == ["clay", "sand"]
    assert "'sol'" in expect_problem(server.http.get(f"{route}/curves?column=sol"), 422)
    assert "not among" in expect_problem(server.http.get(f"{route}/curves?class=rose"), 422)


def test_non_additive_model_supports_only_its_listed_explanations(server, local_stock):
    model = local_stock.rings_model
    route = f"/v1/models/{model}"
    capabilities = {
        "additive": False,
        "by": "column",
        "ensemble": False,
        "importance": "contributions",
    }
    assert expect_status(server.http.get(f"{route}/explain")) == {"model": model, **capabilities}
    document = expect_status(post_explanation(server, model, [[1, 2, 3]]))
    assert (document["by"], document["units"]) == ("column", "score")
    assert document["background"] == {"rows": 128, "of": "training rows", "columns": "independent"}
    (explanation,) = document["explanations"]
    assert_close(
        [explanation["base"] + sum(explanation["contributions"].values())],
        server.predict(model, [[1, 2, 3]])["scores"],
    )
    expect_problem(server.http.get(f"{route}/curves"), 409, "not_additive")
    expect_problem(server.http.get(f"{route}/ensemble"), 409, "no_ensemble")
    assert expect_status(server.http.get(f"{route}/importance"))["items"][-1]["column"] == "c"

    def post_importance(dataset):
        return server.http.post(f"{route}/importance", json={"dataset": dataset})

    importance = expect_status(post_importance(server.upload(make_rings_csv(300, seed=4))))
    assert (importance["method"], importance["rows"]) == ("permutation", 300)
    assert importance["items"][-1]["column"] == "c"
    expect_problem(post_importance(server.upload(make_rings_csv(200))), 422, "holdout_leak")
    expect_problem(post_importance("nothing"), 404, "dataset_not_found")

    X, y = make_rings(200)
    for vector in expect_status(server.http.get(f"{route}/support-vectors"))["items"]:
        assert list(vector["values"].values()) == X[vector["row"] - 1].tolist()
        assert vector["label"] == y[vector["row"] - 1]


def test_predict_role_cannot_list_support_vectors(server, local_stock):
    key = expect_status(server.http.post("/v1/keys", json={"name": "app", "role": "predict"}), 201)
    route, body = f"/v1/models/{local_stock.rings_model}/explain", {"rows": [[1, 2, 3]]}
    with server.client(key["key"]) as client:
        assert (
            "support_vectors" not in expect_status(client.post(route, json=body))["explanations"][0]
        )
        expect_problem(client.post(f"{route}?support_vectors=2", json=body), 403, "role_too_low")
    (explanation,) = expect_status(server.http.post(f"{route}?support_vectors=2", json=body))[
        "explanations"
    ]
    assert len(explanation["support_vectors"]) == 2


def test_ensemble_csv_escapes_formulas_in_column_names(server):
    dataset = server.upload(make_rings_csv(40).replace("a,b", "=A1,b", 1))
    model = server.train(
        {"dataset": dataset, "target": "y", "kernels": [{"type": "stump"}], **SINGLE_FIT_SPEC}
    )
    text = server.http.get(f"/v1/models/{model}/ensemble?format=csv").text
    assert set(pd.read_csv(io.StringIO(text)).column.dropna()) == {"'=A1", "b", "c"}
