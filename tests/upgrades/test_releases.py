"""The current code loads every release's databases and model files, from `make_fixtures.py`."""

import io
import json
import lzma
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kernmill
from kernmill_solver.readers import read_table
from kernmill_solver.spec import parse_spec
from tests.servers import KernmillServer, expect_status
from tests.threaded_servers import ThreadedServer

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/models"))
MODEL_FILES = [
    model_path for release in RELEASES for model_path in sorted(release.glob("models/*"))
]


def read_xz(path):
    return lzma.decompress(path.read_bytes())


def format_model_file_id(model_path):
    return f"{model_path.parts[-3]}-{model_path.name}"


def assert_recorded_values_match(actual, recorded, path_prefix=""):
    """Assert that `actual` equals `recorded`, except that its objects may have more keys."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert name in actual, f"{path_prefix}.{name}"
            assert_recorded_values_match(actual[name], value, f"{path_prefix}.{name}")
    elif isinstance(recorded, list):
        assert len(actual) == len(recorded), path_prefix
        for index, pair in enumerate(zip(actual, recorded, strict=True)):
            assert_recorded_values_match(*pair, f"{path_prefix}[{index}]")
    elif isinstance(recorded, float):  # Sums round differently on another processor.
        assert actual == pytest.approx(recorded, rel=1e-5, abs=1e-5), path_prefix
    else:
        assert actual == recorded, path_prefix


@pytest.mark.parametrize("model_path", MODEL_FILES, ids=format_model_file_id)
def test_model_file_predictions_and_description_are_unchanged(model_path, tmp_path):
    record = json.loads(read_xz(model_path.parents[1] / "sqlite.json.xz"))
    case = record["cases"][model_path.name.split(".")[0]]
    (tmp_path / "new").write_text(case["input"], encoding="utf-8")
    resaved_file = io.BytesIO()
    loaded_model = kernmill.load(io.BytesIO(read_xz(model_path)))
    loaded_model.save(resaved_file)
    for model in (loaded_model, kernmill.load(resaved_file)):
        result = model.predict(tmp_path / "new")
        for name in ("predictions", "scores", "probabilities"):
            assert_recorded_values_match(
                np.asarray(getattr(result, name)).tolist(), case["reply"][name], name
            )
        route = f"/v1/models/{case['model']}"
        assert repr(model.classes) == repr(record["replies"][route]["classes"])  # 1 is not 1.0.
        described_keys = ("task", "classes", "threshold", "columns", "spec", "solution", "metrics")
        assert_recorded_values_match(
            model.describe(), {key: record["replies"][route][key] for key in described_keys}
        )
        assert_recorded_values_match(
            model.kernel_weights(), record["replies"][f"{route}/kernels"]["items"]
        )
        assert_recorded_values_match(
            model.out_of_fold(), record["replies"].get(f"{route}/out-of-fold")
        )


@pytest.mark.parametrize("model_path", MODEL_FILES, ids=format_model_file_id)
def test_model_file_measures_drift_or_says_why_not(model_path, tmp_path):
    record = json.loads(read_xz(model_path.parents[1] / "sqlite.json.xz"))
    text = record["cases"][model_path.name.split(".")[0]]["input"]
    model = kernmill.load(io.BytesIO(read_xz(model_path)))
    (tmp_path / "new").write_text(text, encoding="utf-8")
    table = read_table(tmp_path / "new", schema=model.schema)
    result = model.evaluate(table.take(np.zeros(100, int)))
    if not model.predictor.features.encoder:
        assert "only precomputed kernels" in result["warnings"][0]
    elif model_path.parts[-3] == "0.1.0":
        assert "no sample of its training rows" in result["warnings"][0]
    else:  # Copies of one row are far from any training sample.
        assert result["drift"][0]["distance"] > 0.5


@pytest.fixture(
    scope="module",
    params=[(release, database) for release in RELEASES for database in ("sqlite", "postgres")],
    ids=lambda param: f"{param[0].name}-{param[1]}",
)
def upgraded_server(request, tmp_path_factory):
    """A current server on a release's database, and the responses that the release recorded."""
    release, database = request.param
    directory = tmp_path_factory.mktemp("upgraded")
    if database == "sqlite":
        url = f"sqlite:///{directory}/old.db"
        (directory / "old.db").write_bytes(read_xz(release / "sqlite.db.xz"))
    else:
        url = request.getfixturevalue("postgres").create_empty_database()
        dump = read_xz(release / "postgres.sql.xz")
        subprocess.run(["psql", "-Xq", "-v", "ON_ERROR_STOP=1", url], input=dump, check=True)
    # The oldest database takes every migration, so `kernmill serve` itself starts on that one.
    server_class = KernmillServer if request.param == (RELEASES[0], "sqlite") else ThreadedServer
    with server_class(directory, database_url=url) as server:
        record = json.loads(read_xz(release / f"{database}.json.xz"))
        # Read the responses before any test modifies the database.
        record["current"] = {
            path: expect_status(server.http.get(path)) for path in record["replies"]
        }
        yield server, record


def test_stored_resources_are_listed_and_unchanged(upgraded_server):
    server, record = upgraded_server
    assert_recorded_values_match(record["current"], record["replies"])
    for kind in ("datasets", "jobs", "models", "keys", "aliases"):
        items = expect_status(server.http.get(f"/v1/{kind}"))["items"]
        listed = {f"/v1/{kind}/{item.get('id') or item['name']}": item for item in items}
        stored = {path for path in record["replies"] if path.rpartition("/")[0] == f"/v1/{kind}"}
        assert stored and stored <= set(listed)
        for path in stored if kind == "jobs" else ():
            assert listed[path] == record["current"][path]


def test_stored_models_give_recorded_predictions_with_stored_key(upgraded_server):
    server, record = upgraded_server
    with server.client(record["key"]) as client:
        for name, case in record["cases"].items():
            route = f"/v1/models/{case['model']}/predict?name=new"
            response = expect_status(client.post(route, content=case["input"].encode()))
            assert len(response.pop("warnings")) >= len(case["reply"].pop("warnings"))
            assert_recorded_values_match(response, case["reply"], name)


def test_stored_spec_retrains_to_recorded_objective(upgraded_server):
    server, record = upgraded_server
    for name, case in record["cases"].items():
        recorded = record["replies"][f"/v1/models/{case['model']}"]
        spec = recorded["spec"] | {"evaluate": "none", "compare": [], "tags": {}}
        actual = expect_status(server.http.get(f"/v1/models/{server.train(spec)}"))
        # Under `"scale": "auto"`, these releases did not yet round the training rows.
        tolerance = 1e-2 if parse_spec(spec).rounds_training_rows else 1e-3
        objective = pytest.approx(recorded["solution"]["objective"], rel=tolerance)
        assert actual["solution"]["objective"] == objective, name


def test_queued_job_runs_and_idempotency_key_is_preserved(upgraded_server):
    server, record = upgraded_server
    assert server.wait_for_job(record["queued"])["status"] == "succeeded"
    spec = record["replies"][f"/v1/jobs/{record['replayed']}"]["spec"]
    with server.client(record["key"]) as client:
        repeated_response = client.post("/v1/jobs", json=spec, headers={"Idempotency-Key": "once"})
    assert expect_status(repeated_response, 202)["id"] == record["replayed"]


def test_gate_and_rollback_work_with_stored_models(upgraded_server):
    server, record = upgraded_server
    moves = record["replies"]["/v1/aliases/live/history"]["items"]
    promote = record["gated"]["promote"]
    gate = server.wait_for_job(server.submit(record["poor"] | {"promote": promote}))["gate"]
    assert (gate["verdict"], gate["current_model"]) == ("worse", moves[0]["model"])

    # The stored model still has the ids of its training rows.
    leaked_dataset_id = server.upload(
        "customer,churn\n" + "".join(f"c1x{i:03},no\n" for i in range(30))
    )
    overrides = {
        "dataset": promote["dataset"],
        "promote": {"alias": "live", "dataset": leaked_dataset_id},
    }
    error = expect_status(server.http.post("/v1/jobs", json=record["poor"] | overrides), 422)
    assert moves[0]["model"] in error["detail"]

    assert (
        expect_status(server.http.post("/v1/aliases/live/rollback"))["model"] == moves[-1]["model"]
    )
