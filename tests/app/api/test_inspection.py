import numpy as np
import pytest
from scipy.stats import mannwhitneyu
from sklearn.metrics import average_precision_score

from tests.examples import (
    FLOWER_LABELS,
    GAUSSIAN_FIT_SPEC,
    SINGLE_FIT_SPEC,
    expect_problem,
    format_csv,
    make_rings_csv,
)
from tests.servers import expect_status


def train_and_evaluate(server, content, **spec):
    """Train a model, and return its diagnostics and its held-out predictions."""
    spec = {"dataset": server.upload(content), **GAUSSIAN_FIT_SPEC, "evaluate": "cv", **spec}
    route = f"/v1/models/{server.train(spec)}"
    return [
        expect_status(server.http.get(f"{route}/{part}")) for part in ("diagnostics", "out-of-fold")
    ]


def test_inputs_list_required_columns_with_valid_typical_values(server):
    rows = [
        [
            f"row-{i}",
            f"2024-03-{1 + i % 21:02}",
            ["yes", "no", "yes"][i % 3],
            (i % 5) ** 2,
            "ab"[i % 2 or i == 0],
            i % 2,
        ]
        for i in range(105)
    ]
    types = '{"who": "id", "member": "boolean"}'
    dataset = server.upload(
        format_csv(["who", "day", "member", "size", "kind", "y"], rows), types=types
    )
    spec = {"dataset": dataset, "target": "y", "kernels": [{"type": "linear"}], **SINGLE_FIT_SPEC}
    model = server.train(spec)
    first_page = expect_status(server.http.get(f"/v1/models/{model}/inputs?limit=3"))
    second_page = expect_status(
        server.http.get(f"/v1/models/{model}/inputs?cursor={first_page['next']}")
    )
    inputs = first_page["items"] + second_page["items"]
    assert second_page["next"] is None
    assert [(i["name"], i["type"], i["typical"], i["categories"]) for i in inputs] == [
        ("day", "date", "2024-03-11", None),
        ("member", "boolean", True, None),
        ("size", "number", 4, None),
        ("kind", "category", "b", ["a", "b"]),
    ]
    row = {i["name"]: i["typical"] for i in inputs}
    assert server.predict(model, [row])["predictions"] == [1]


def test_inputs_are_redacted_for_the_predict_role(server):
    rows = [[1000 + 37 * i, "Ada Lovelace" if i < 4 else "ab"[i % 3 > 0], i % 2] for i in range(41)]
    dataset = server.upload(format_csv(["salary", "who", "y"], rows), types='{"who": "category"}')
    spec = {"dataset": dataset, "target": "y", "kernels": [{"type": "linear"}], **SINGLE_FIT_SPEC}
    route = f"/v1/models/{server.train(spec)}/inputs"
    key = expect_status(server.http.post("/v1/keys", json={"name": "form", "role": "predict"}), 201)
    with server.client(key["key"]) as predict_client:
        listings = [
            expect_status(client.get(route))["items"] for client in (server.http, predict_client)
        ]
    assert [
        [(i["typical"], sorted(i["categories"] or [])) for i in items] for items in listings
    ] == [
        [(1740, []), ("b", ["Ada Lovelace", "a", "b"])],
        [(None, []), ("b", ["a", "b"])],
    ]


def test_binary_curves_match_the_held_out_predictions(server):
    noisy_csv = make_rings_csv(3000).replace(",-1\n", ",1\n", 400)
    plots, held_out = train_and_evaluate(server, noisy_csv, target="y", probability=True)
    (curves,) = plots["classes"]
    is_positive, probabilities = (
        np.array(held_out["actual"]) == 1,
        np.array(held_out["probabilities"])[:, 1],
    )
    expected_auc = (
        mannwhitneyu(probabilities[is_positive], probabilities[~is_positive]).statistic
        / is_positive.sum()
        / (~is_positive).sum()
    )
    assert (curves["label"], curves["rows"], plots["rows"]) == (1, is_positive.sum(), 3000)
    assert curves["roc_auc"] == pytest.approx(expected_auc)
    x, y = curves["roc"]["false_positive_rate"], curves["roc"]["true_positive_rate"]
    assert (len(x), x[0], y[0], x[-1], y[-1]) == (200, 0, 0, 1, 1)
    assert np.trapezoid(y, x) == pytest.approx(expected_auc, abs=2e-3)
    assert curves["average_precision"] == pytest.approx(
        average_precision_score(is_positive, probabilities)
    )
    assert curves["precision_recall"]["precision"][-1] == pytest.approx(is_positive.mean())
    bins, in_top_bin = curves["calibration"], probabilities >= 0.9
    assert sum(bins["rows"]) == 3000
    assert bins["observed"][-1] == pytest.approx(is_positive[in_top_bin].mean())
    assert bins["predicted"][-1] == pytest.approx(probabilities[in_top_bin].mean())


def test_diagnostics_depend_on_the_task(server, local_stock):
    route = f"/v1/models/{local_stock.flowers_model}/diagnostics"
    assert [c["label"] for c in expect_status(server.http.get(route))["classes"]] == sorted(
        FLOWER_LABELS
    )
    plots, held_out = train_and_evaluate(server, make_rings_csv(60), target="a")
    assert plots["regression"]["points"]["predicted"] == held_out["predicted"]
    residuals = np.subtract(held_out["actual"], held_out["predicted"])
    assert plots["regression"]["residuals"]["edges"][0] == residuals.min()
    plots, _ = train_and_evaluate(server, make_rings_csv(60), task="one_class", C=None)
    assert (sum(plots["scores"]["rows"]), plots["classes"]) == (60, None)
    route = f"/v1/models/{local_stock.rings_model}/diagnostics"
    expect_problem(server.http.get(route), 409, "not_evaluated")
