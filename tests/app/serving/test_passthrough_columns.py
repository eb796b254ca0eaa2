import io

import pandas as pd
import pytest

from tests.examples import SINGLE_FIT_SPEC, expect_problem, format_csv

LINEAR_SPEC = {"kernels": [{"type": "linear"}], **SINGLE_FIT_SPEC}
INPUT_COLUMNS = {
    "id": [2**60 + 1, 5],
    "score": [-1.5, None],
    "day": ["2024-02-03", None],
    "y": [1, 0],
}


def build_request(input_format, frame, json_rows):
    """Return the keyword arguments of `post` that send the rows as `input_format`."""
    if input_format == "rows":
        return {"json": {"rows": json_rows}}
    content = frame.to_csv(index=False) if input_format == "csv" else frame.to_parquet()
    return {"files": {"file": content}}


@pytest.fixture(scope="module")
def predict_path(server):
    rows = [[100 + i, i % 7 - 3.5, f"2024-01-{1 + i % 9:02}", i % 2] for i in range(40)]
    spec = {
        "dataset": server.upload(format_csv(INPUT_COLUMNS, rows)),
        "target": "y",
        "id": "id",
        **LINEAR_SPEC,
    }
    return f"/v1/models/{server.train(spec)}/predict"


@pytest.mark.parametrize("input_format", ["csv", "parquet", "rows"])
def test_passthrough_columns_are_unchanged_and_do_not_affect_scores(
    server, predict_path, input_format
):
    frame = pd.DataFrame(INPUT_COLUMNS)
    json_rows = [
        dict(zip(INPUT_COLUMNS, row, strict=True))
        for row in zip(*INPUT_COLUMNS.values(), strict=True)
    ]
    request = build_request(input_format, frame, json_rows)
    csv_with_keep, csv_without_keep = (
        server.http.post(predict_path, params={"format": "csv", "keep": keep}, **request).text
        for keep in ([*INPUT_COLUMNS], [])
    )
    table = pd.read_csv(io.StringIO(csv_with_keep))
    assert table.iloc[:, :4].equals(frame.rename(columns={"score": "input_score"}))
    assert table.iloc[:, 4:].equals(pd.read_csv(io.StringIO(csv_without_keep)))


@pytest.mark.parametrize("input_format", ["csv", "parquet", "rows"])
def test_passthrough_id_is_not_normalized_or_parsed_as_missing(server, predict_path, input_format):
    ids = ["007", "NA", "null", "N/A", "?", "", " x ", "x", "e\u0301", "a\xa0b", "007"]
    frame = pd.DataFrame({"id": ids, "score": 1, "day": "2024-01-01"})
    request = build_request(input_format, frame, frame.to_dict("records"))
    response = server.http.post(f"{predict_path}?format=csv&keep=id", **request)
    assert pd.read_csv(io.StringIO(response.text), dtype=str, na_filter=False)["id"].tolist() == ids


def test_libsvm_input_can_pass_through_only_existing_columns(server):
    lines = "".join(f"{i % 2 * 2 - 1} {1 + i % 2}:1 {3 + i}:0.5\n" for i in range(30))
    predict_path = (
        f"/v1/models/{server.train({'dataset': server.upload(lines), **LINEAR_SPEC})}/predict"
    )
    response = server.http.post(f"{predict_path}?name=new&format=csv&keep=label", content=lines)
    table = pd.read_csv(io.StringIO(response.text))
    assert table["label"].tolist() == table["prediction"].tolist() == [-1, 1] * 15
    expect_problem(
        server.http.post(f"{predict_path}?format=csv&keep=id", content=lines), 422, "invalid_input"
    )


def test_keep_rejects_missing_columns_and_json_responses(server, predict_path):
    rows = {"rows": [{"score": 1, "day": None}]}
    response = server.http.post(f"{predict_path}?format=csv&keep=id", json=rows)
    assert expect_problem(response, 422, "missing_column") == "keep: the input lacks 'id'."
    headerless_path = f"{predict_path}?format=csv&keep=other&header=false"
    assert "no header" in expect_problem(
        server.http.post(headerless_path, content="1,2,2024-01-01,0\n"), 422
    )
    expect_problem(server.http.post(f"{predict_path}?keep=score", json=rows), 422, "invalid_input")
