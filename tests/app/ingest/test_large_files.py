"""Files that are too large to read in the API process."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest

from kernmill_app.ingest.uploads import MAX_SMALL_FILE_BYTES
from tests.examples import GAUSSIAN_FIT_SPEC, expect_problem, make_flowers_csv
from tests.servers import expect_status


@pytest.fixture(scope="module")
def repeatable_csv():
    """The CSV header, its rows, and the repeat count that exceeds `MAX_SMALL_FILE_BYTES`."""
    header, rows = make_flowers_csv().encode().split(b"\n", 1)
    return header + b"\n", rows, MAX_SMALL_FILE_BYTES // len(rows) + 1


def test_large_file_is_stored_validated_and_trained_on(service):
    # A small upload that is 67 MB as a table, of which 40 rows have a target.
    rows = np.random.default_rng(0).integers(0, 2, (40, 200))
    lines = ["".join(f"{cell}," for cell in row) + f"{row[0]}\n" for row in rows]
    content = "".join(lines) + ("0," * 200 + "\n") * 42_000
    dataset = service.upload(gzip.compress(content.encode(), 1))
    description = expect_status(service.http.get(f"/v1/datasets/{dataset}"))
    assert (description["rows"], description["columns"][-1]["missing"]) == (42_040, 42_000)
    spec = {"dataset": dataset, "target": "201", **GAUSSIAN_FIT_SPEC, "C": 100}
    assert "'202'" in expect_problem(
        service.http.post("/v1/jobs", json=spec | {"target": "202"}), 422
    )
    assert expect_status(service.http.post("/v1/jobs?dry_run=true", json=spec))["rows"] == 40
    assert service.predict(service.train(spec), rows.tolist())["predictions"] == rows[:, 0].tolist()


def test_wide_dataset_describes_only_its_first_columns(server):
    description = expect_status(server.http.post("/v1/datasets", content="1 1:1 150000:1\n"), 201)
    assert (description["n_columns"], len(description["columns"])) == (150_001, 100_000)
    listing = expect_status(
        server.http.get(f"/v1/datasets?columns=2&sha256={description['sha256']}")
    )
    (listed,) = listing["items"]
    assert listed == description | {"columns": description["columns"][:2]}
    expect_status(server.http.delete(f"/v1/datasets/{description['id']}"), 204)


def test_large_file_predictions_match_those_of_its_rows(server, local_stock, repeatable_csv):
    header, rows, repeat_count = repeatable_csv
    route = f"/v1/models/{local_stock.flowers_model}/predict?name=a.csv"
    last_row = b"1,2,peat,setosa\n"
    small = expect_status(server.http.post(route, content=header + rows + last_row))
    response = server.http.post(route, content=header + rows * repeat_count + last_row)
    large = expect_status(response)
    assert (
        large["predictions"] == small["predictions"][:-1] * repeat_count + small["predictions"][-1:]
    )
    assert large["warnings"] == small["warnings"] != []
    for name in ("scores", "probabilities"):
        assert len(large[name]) == len(large["predictions"])
        np.testing.assert_allclose(large[name][-91:], small[name], atol=1e-12)


def test_chunked_csv_response_has_one_header(server, local_stock, repeatable_csv):
    header, rows, _ = repeatable_csv
    route = f"/v1/models/{local_stock.flowers_model}/predict?name=a.csv&format=csv"
    small, large = (
        pd.read_csv(
            io.BytesIO(server.http.post(route, content=header + rows * repeat_count).content)
        )
        for repeat_count in (1, 1500)
    )
    pd.testing.assert_frame_equal(large, pd.concat([small] * 1500, ignore_index=True))


def test_invalid_last_row_of_a_large_file_is_rejected(server, local_stock, repeatable_csv):
    header, rows, repeat_count = repeatable_csv
    content = header + rows * repeat_count + b"tall,2,clay,setosa\n"
    response = server.http.post(
        f"/v1/models/{local_stock.flowers_model}/predict?name=a", content=content
    )
    assert f"Line {90 * repeat_count + 2}, column 'height'" in expect_problem(
        response, 422, "invalid_input"
    )
