import asyncio
import io
import lzma

import numpy as np
import onnxruntime
import pytest

from kernmill_app.core.settings import Settings
from kernmill_app.ingest import model_files
from kernmill_app.serving.model_cache import ModelCache
from kernmill_app.store.db.engine import open_database
from kernmill_solver.model.model import Model
from tests.examples import expect_problem
from tests.servers import expect_status, wait_until
from tests.solver.model.test_exported_data import FORMAT_2_FILE

ROWS = [[0.1, 1, "clay"], [None, 2, "sand"]]


def test_kernels_are_paginated_by_descending_weight(service, stock):
    route = f"/v1/models/{stock.flowers_model}/kernels"
    first = expect_status(service.http.get(route, params={"limit": 2}))
    second_page = expect_status(service.http.get(route, params={"cursor": first["next"]}))
    kernels = first["items"] + second_page["items"]
    assert (len(kernels), second_page["next"], kernels[0]["columns"]) == (3, None, ["height"])
    assert sum(kernel["share"] for kernel in kernels) == pytest.approx(1)
    assert kernels == sorted(kernels, key=lambda kernel: -kernel["weight"])


def test_out_of_fold_predictions_give_the_reported_accuracy(server, local_stock):
    route = f"/v1/models/{local_stock.flowers_model}"
    out_of_fold = expect_status(server.http.get(f"{route}/out-of-fold"))
    is_correct = [
        a == b for a, b in zip(out_of_fold["actual"], out_of_fold["predicted"], strict=True)
    ]
    scores = expect_status(server.http.get(route))["metrics"]["scores"]
    assert sum(is_correct) / len(is_correct) == pytest.approx(scores["accuracy"]["value"])
    lines = server.http.get(f"{route}/out-of-fold", params={"format": "csv"}).text.splitlines()
    assert len(lines) == len(is_correct) + 1
    unevaluated = server.http.get(f"/v1/models/{local_stock.rings_model}/out-of-fold")
    expect_problem(unevaluated, 409, "not_evaluated")


def test_export_of_model_from_earlier_release_omits_unused_levels(server):
    stored_content = lzma.decompress(FORMAT_2_FILE.read_bytes())
    assert b"infrequent-7" in stored_content
    model_id = expect_status(server.http.post("/v1/models", content=stored_content), 201)["id"]

    exported_content = server.http.get(f"/v1/models/{model_id}/export").content

    assert b"infrequent-" not in exported_content
    assert b"common-7" in exported_content


def test_exported_model_predicts_identically_in_process_and_after_import(
    service, server, local_stock
):
    file = server.http.get(f"/v1/models/{local_stock.flowers_model}/export").content
    expected = server.predict(local_stock.flowers_model, ROWS)
    in_process = Model.load(io.BytesIO(file)).predict_rows(ROWS)
    assert in_process.probabilities.tolist() == expected["probabilities"]
    imported = expect_status(service.http.post("/v1/models", content=file), 201)["id"]
    assert service.predict(imported, ROWS) == {**expected, "model": imported}
    for corrupt_file in (file[: len(file) // 2], b"", b"not a model"):
        expect_problem(service.http.post("/v1/models", content=corrupt_file), 422)


def test_large_model_file_is_imported_unchanged(server, local_stock):
    file = server.http.get(f"/v1/models/{local_stock.flowers_model}/export").content
    with np.load(io.BytesIO(file)) as arrays:
        hashes = np.arange(model_files.MAX_IN_PROCESS_BYTES // 8, dtype=np.uint64)
        np.savez(large := io.BytesIO(), **{**arrays, "id_hashes": hashes})
    model = expect_status(server.http.post("/v1/models", content=large.getvalue()), 201)["id"]
    assert server.http.get(f"/v1/models/{model}/export").content == large.getvalue()
    expected = server.predict(local_stock.flowers_model, ROWS)
    assert server.predict(model, ROWS) == {**expected, "model": model}
    expect_status(server.http.delete(f"/v1/models/{model}"), 204)


def test_onnxruntime_matches_the_api(server, local_stock):
    model = local_stock.flowers_model
    file = server.http.get(f"/v1/models/{model}/export", params={"format": "onnx"}).content
    session = onnxruntime.InferenceSession(file)
    columns = {"height": [0.1, np.nan], "leaves": [1.0, 2.0], "soil": ["clay", "sand"]}
    feed = {name: np.array(values)[:, None] for name, values in columns.items()}
    labels, probabilities = session.run(["predictions", "probabilities"], feed)
    expected = server.predict(model, ROWS)
    assert labels.tolist() == expected["predictions"]
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)


def test_deleted_model_returns_404_in_every_process(service, stock):
    model = service.train(stock.rings_spec)
    clients = [service.client(service.key) for _ in range(6)]

    def collect_statuses():
        route = f"/v1/models/{model}/predict"
        return {client.post(route, json={"rows": [[1, 2, 3]]}).status_code for client in clients}

    assert collect_statuses() == {200}
    expect_status(service.http.delete(f"/v1/models/{model}"), 204)
    wait_until(lambda: collect_statuses() == {404})


def test_model_cache_respects_its_capacity_and_loads_once(server, local_stock):
    engine = open_database(Settings(data_dir=server.data_dir, database_url=None))
    first, second = local_stock.rings_model, local_stock.flowers_model

    async def check_cache():
        warm = asyncio.Event()
        warm.set()
        model_cache = ModelCache(engine, 1, warm)
        loaded, concurrently_loaded = await asyncio.gather(
            model_cache.get_or_load(first), model_cache.get_or_load(first)
        )
        assert loaded is concurrently_loaded is model_cache.get_if_cached(first)
        await model_cache.get_or_load(second)
        assert model_cache.get_if_cached(first) is None
        assert model_cache.get_if_cached(second).id == second

        model_cache = ModelCache(
            engine, loaded.size_bytes + model_cache.get_if_cached(second).size_bytes, warm
        )
        _, explained = await model_cache.get_or_load(first), await model_cache.get_or_load(second)
        assert model_cache.get_if_cached(first)
        explained.explainer.compute_curves()
        model_cache.update_size(explained)
        assert model_cache.get_if_cached(first) is None

    asyncio.run(check_cache())
    engine.dispose()
