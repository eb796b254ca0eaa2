"""Marking invalid rows, Parquet output and kept ids, through the API, the client and the CLI."""

import io

import pandas as pd
import pytest
from typer.testing import CliRunner

from kernmill import Client
from kernmill.cli import cli
from kernmill.client import KernmillError
from kernmill_app.ingest import uploads
from tests.examples import expect_problem

HEADER = "name,height,leaves,soil\n"
LINES = ["-Andy,0.1,1,clay", "b,tall,1,sand", "c,1,1", ",,,", "e,inf,4,clay", "f,2.1,4,clay"]


@pytest.fixture
def client(server):
    with Client(server.url, server.key) as client:
        yield client


@pytest.fixture
def model(local_stock):
    return local_stock.flowers_model


@pytest.mark.parametrize("padding", [0, uploads.MAX_SMALL_FILE_BYTES], ids=["small", "subprocess"])
def test_invalid_lines_are_marked_and_others_are_scored(server, client, model, padding):
    content = (HEADER + "\n".join(LINES) + " " * padding).encode()
    expected = server.predict(model, [[0.1, 1, "clay"], [None] * 3, [2.1, 4, "clay"]])
    file = io.BytesIO()
    client.predict_parquet(model, io.BytesIO(content), file, mark_invalid=True, keep=["name"])
    table = pd.read_parquet(file)
    assert table["name"].tolist() == ["-Andy", "b", "c", None, "e", "f"]
    assert set(table["model"]) == {model}
    assert table["prediction"].dropna().tolist() == expected["predictions"]
    assert table["error"].notna().tolist() == table["prediction"].isna().tolist()
    errors = table["error"].dropna()
    fragments = [
        "Line 3, column 'height': 'tall'",
        "Line 4 has 3 values",
        "Line 6, column 'height'",
    ]
    assert all(map(str.startswith, errors, fragments)) and len(errors) == 3


def test_invalid_json_rows_are_marked(client, model):
    rows = [[float("inf"), 1, "clay"], [0.1, 1, "clay"], [1], {"height": 1}]
    with pytest.raises(KernmillError, match="'inf' is not a finite number"):
        client.predict(model, rows[:2])
    result, expected = (
        client.predict(model, rows, mark_invalid=True),
        client.predict(model, rows[1:2]),
    )
    for name in ("predictions", "scores", "probabilities"):
        assert result[name] == [None, *expected[name], None, None]
    assert [error and error[:7] for error in result["errors"]] == [
        "rows[0]",
        None,
        "rows[2]",
        "rows[3]",
    ]
    assert "invalid" in result["warnings"][0]
    assert "errors" not in expected


@pytest.mark.parametrize("output_format", ["csv", "parquet"])
def test_file_of_only_invalid_rows_has_every_output_column(server, model, output_format):
    def predict_columns(line):
        params = {"format": output_format, "mark_invalid": True}
        response = server.http.post(
            f"/v1/models/{model}/predict", params=params, content=HEADER + line
        )
        return getattr(pd, f"read_{output_format}")(io.BytesIO(response.content)).columns.tolist()

    assert predict_columns(LINES[1]) == predict_columns(LINES[0])
    expect_problem(server.http.post(f"/v1/models/{model}/predict", content=HEADER + LINES[1]), 422)


def test_kept_integers_and_categoricals_survive_the_client(client, model):
    frame = pd.DataFrame({"key": [2**60 + 1, 5], "height": 1.0, "leaves": 2, "soil": "clay"})
    file = io.BytesIO()
    client.predict_parquet(model, frame, file, keep=["key"])
    assert pd.read_parquet(file)["key"].equals(frame["key"])
    dataset = client.upload(frame.astype({"leaves": "category"}))
    assert dataset["columns"][2]["type"] == "category"
    client.delete_dataset(dataset["id"])


def test_cli_writes_the_format_that_the_output_name_has(server, model, tmp_path):
    path = tmp_path / "input.csv"
    path.write_text(HEADER + "\n".join(LINES[:2]))

    def run_predict(output_name, *options):
        arguments = [
            "predict",
            model,
            path,
            "--mark-invalid",
            "-o",
            tmp_path / output_name,
            *options,
        ]
        environment = {"KERNMILL_URL": server.url, "KERNMILL_API_KEY": server.key}
        return CliRunner().invoke(cli, list(map(str, arguments)), env=environment).exit_code

    assert run_predict("out.parquet", "--keep", "name") == 0
    assert run_predict("out.csv", "--keep", "name", "--no-escape-formulas", "--include-model") == 0
    table = pd.read_csv(tmp_path / "out.csv")
    assert (table["name"].tolist(), set(table["model"])) == (["-Andy", "b"], {model})
    assert table.columns.equals(pd.read_parquet(tmp_path / "out.parquet").columns)
    assert run_predict("out.xlsx") == 2
