import csv as csv_module
import gzip
import io
import json

import numpy as np
import pytest

from tests.examples import FLOWER_LABELS, expect_problem, format_csv, make_rings
from tests.servers import expect_status

COLUMN_NAMES = ["height", "leaves", "soil"]
ROWS = [[0.1, 1, "clay"], [1, 1.0, "sand"], [2.1, 4, "clay"], [None, 0, "sand"]]


def post_prediction(service, model, **request):
    return service.http.post(f"/v1/models/{model}/predict", **request)


def test_every_request_format_gives_the_same_response(service, stock):
    model = stock.flowers_model
    expected = service.predict(model, ROWS)
    assert (expected["model"], expected["predictions"][:3]) == (model, FLOWER_LABELS)
    np.testing.assert_allclose(np.sum(expected["probabilities"], axis=1), 1)
    text, file = json.dumps({"rows": ROWS}).encode(), format_csv(COLUMN_NAMES, ROWS).encode()
    objects = [dict(zip(COLUMN_NAMES[::-1], row[::-1], strict=True)) for row in ROWS]
    form_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    for request in (
        {"json": {"rows": ROWS}},
        {"json": {"rows": objects}},
        {"content": text, "headers": form_headers},
        {"content": iter([text[:9], text[9:]]), "headers": {"Content-Type": "application/json"}},
        {"content": gzip.compress(text), "headers": {"Content-Encoding": "gzip"}},
        {"content": file, "headers": form_headers},
        {"content": file, "headers": {"Content-Type": "text/csv"}},
        {"content": format_csv(COLUMN_NAMES[::-1], [row[::-1] for row in ROWS])},
        {"content": gzip.compress(file), "params": {"name": "rows.csv.gz"}},
        {"files": {"file": ("rows.csv", file)}},
        {"json": objects, "params": {"name": "rows.json"}},
    ):
        response = post_prediction(service, model, **request)
        assert expect_status(response) == expected, request
        assert response.headers["Kernmill-Model"] == model


def test_extra_column_warns_and_missing_column_is_rejected(server, local_stock):
    model, row = local_stock.rings_model, {"a": 1, "b": 2, "c": 3}
    result = server.predict(model, [{**row, "colour": "red"}])
    assert result["scores"] == server.predict(model, [row])["scores"]
    assert "colour" in result["warnings"][0]
    assert "'b'" in expect_problem(
        post_prediction(server, model, json={"rows": [{"a": 1, "c": 3}]}), 422
    )


@pytest.mark.parametrize(
    "body",
    [
        b'{"rows": [[1, 2]]}',
        b'{"rows": [[1, 2, true]]}',
        b'{"rows": [[1, 2, NaN]]}',
        b'{"rows": [[1, 2, 1e999]]}',
        b'{"rows": [[1, 2, "\\ud800"]]}',
        b'{"rows": [1, 2, 3]}',
        b'{"rows": []}',
        b'{"row": [[1, 2, 3]]}',
        b"[[1, 2, 3]]",
        b"",
    ],
)
def test_invalid_rows_get_a_short_error(server, local_stock, body):
    server.predict(local_stock.rings_model, [[1, 2, 3]])  # Caches the model for the fast path.
    headers = {"Content-Type": "application/json"}
    assert (
        len(
            expect_problem(
                post_prediction(server, local_stock.rings_model, content=body, headers=headers), 422
            )
        )
        < 300
    )


def test_oversized_body_is_rejected_with_or_without_compression(server, local_stock):
    body = b" " * (server.settings["max_body_bytes"] + 1)
    compressed = {"content": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}}
    for request in ({"content": body}, compressed):
        expect_problem(
            post_prediction(server, local_stock.rings_model, **request), 413, "too_large"
        )


def test_csv_matches_json_and_escapes_formulas(server, local_stock):
    model = local_stock.flowers_model
    expected = server.predict(model, ROWS)
    classes = expect_status(server.http.get(f"/v1/models/{model}"))["classes"]
    for request in ({"params": {"format": "csv"}}, {"headers": {"Accept": "text/csv"}}):
        response = post_prediction(server, model, json={"rows": ROWS}, **request)
        table = list(csv_module.DictReader(io.StringIO(response.text)))
        assert [row["prediction"] for row in table[:3]] == ["größer", "setosa", "'=SUM(A1)"]
        probabilities = [[float(row[f"probability_{label}"]) for label in classes] for row in table]
        assert probabilities == expected["probabilities"]


def test_large_batch_matches_small_batch_in_every_format(server, local_stock):
    model, rows = local_stock.rings_model, make_rings(70_000, seed=5)[0].tolist()
    batch_result = server.predict(model, rows)
    np.testing.assert_allclose(
        batch_result["scores"][-3:], server.predict(model, rows[-3:])["scores"], atol=1e-4
    )
    file = {
        "content": format_csv(["a", "b", "c"], rows),
        "params": {"name": "big.csv", "format": "csv"},
    }
    table = np.loadtxt(
        io.StringIO(post_prediction(server, model, **file).text), delimiter=",", skiprows=1
    )
    np.testing.assert_allclose(
        table, np.transpose([batch_result["predictions"], batch_result["scores"]])
    )
    rows[69_000][1] = "two"
    assert "rows[69000]" in expect_problem(post_prediction(server, model, json={"rows": rows}), 422)
