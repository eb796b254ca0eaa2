"""Every limit, on a server that sets each one low."""

import bz2
import gzip
import io
import json
import resource
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from kernmill import Client
from tests.examples import (
    GAUSSIAN_FIT_SPEC,
    cancel_job,
    expect_problem,
    format_csv,
    make_rings_csv,
    wait_until_running,
)
from tests.servers import expect_status
from tests.threaded_servers import ThreadedWorkerServer

LIMITS = {
    "max_upload_bytes": 1_000_000,
    "max_json_file_bytes": 10_000,
    "max_body_bytes": 50_000,
    "max_spec_bytes": 20_000,
    "max_json_depth": 10,
    "max_columns": 60,
    "max_sparse_columns": 500,
    "max_cells": 120_000,
    "max_classes": 300,
    "max_kernels": 100,
    "max_grid": 6,
    "max_queued_jobs": 2,
    "max_job_memory_bytes": "600MiB",
    "threads": 1,
}


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    with ThreadedWorkerServer(tmp_path_factory.mktemp("limits"), **LIMITS) as server:
        yield server


@pytest.fixture(scope="module")
def spec(limited_server):
    return {
        "dataset": limited_server.upload(make_rings_csv(50)),
        "target": "y",
        **GAUSSIAN_FIT_SPEC,
    }


def write_to_bytes(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def write_workbook(file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("[Content_Types].xml", "")
        archive.writestr("xl/sharedStrings.xml", " " * 2_000_000)


REPEATED_TEXT = pa.table({"a": ["x" * 10_000] * 200})
FILES = {
    "gzip": (gzip.compress(b"1,2\n" * 300_000), "1,000,000"),
    "npz": (write_to_bytes(lambda f: np.savez_compressed(f, X=np.zeros((50_000, 3)))), "1,000,000"),
    "parquet": (write_to_bytes(lambda f: parquet.write_table(REPEATED_TEXT, f)), "1,000,000"),
    "xlsx": (write_to_bytes(write_workbook), "1,000,000"),
    "json": (json.dumps([[1, 2]] * 2000), "10,000"),
    "columns": ("1," * 60 + "1\n", "60"),
    "keys": ("".join(f'{{"k{j}": 1}}\n' for j in range(61)), "60"),
    "sparse columns": ("1 1:1 501:1\n", "500"),
    "cells": ("1,2,3\n" * 40_001, "120,000"),
}


@pytest.mark.parametrize("case", FILES)
def test_file_over_a_limit_is_rejected_with_the_limit(limited_server, case):
    content, formatted_limit = FILES[case]
    assert formatted_limit in expect_problem(
        limited_server.http.post("/v1/datasets", content=content), 413, "too_large"
    )


def test_decompression_bombs_are_rejected_under_a_memory_limit(limited_server):
    repeats = pa.DictionaryArray.from_arrays(np.zeros(40_000, np.int32), ["x" * 100_000])
    oversized_files = [
        (gzip.compress(b"1" * 10_000_000) * 95, "1,000,000"),
        (bz2.compress(b"1,2\n" * 200_000) * 4000, "1,000,000"),
        (
            write_to_bytes(lambda file: parquet.write_table(pa.table({"a": repeats}), file)),
            "1,000,000",
        ),
        ("1 1:1 2000000000:1\n", "500"),
    ]
    api = psutil.Process(limited_server.api.pid)
    for process in (api, *api.children(recursive=True)):
        max_address_space = process.memory_info().vms + (700 << 20)
        process.rlimit(resource.RLIMIT_AS, (max_address_space, resource.RLIM_INFINITY))
    try:
        for content, formatted_limit in oversized_files:
            assert len(content) < LIMITS["max_upload_bytes"]
            response = limited_server.http.post("/v1/datasets", content=content)
            assert formatted_limit in expect_problem(response, 413, "too_large")
    finally:
        for process in (api, *api.children(recursive=True)):
            process.rlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


def test_file_at_the_limits_is_accepted(limited_server):
    for content in (("1," * 59 + "1\n") * 2000, "1 1:1 500:1\n"):
        expect_status(limited_server.http.post("/v1/datasets", content=content), 201)


def test_body_limits_apply_before_and_after_decompression(limited_server, spec):
    model = limited_server.train(spec)
    for route, limit in (
        (f"/v1/models/{model}/predict", 50_000),
        (f"/v2/models/{model}/infer", 50_000),
        ("/v1/jobs", 20_000),
    ):
        body = b" " * limit + b"{}"
        compressed = {"content": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}}
        for request in ({"content": body}, {"content": iter([body])}, compressed):
            assert (
                f"{limit:,}"
                in expect_status(limited_server.http.post(route, **request), 413)["detail"]
            )


@pytest.mark.parametrize("depth", [11, 1000, 4000])
def test_deeply_nested_json_is_rejected(limited_server, spec, depth):
    nested = "[" * depth + "1" + "]" * depth
    line = f'{{"a": {nested}}}\n'
    for route, body in (("/v1/jobs", line), ("/v1/datasets", line), ("/v1/datasets", line * 2)):
        assert "10 levels" in expect_problem(
            limited_server.http.post(route, content=body), 422, "too_deep"
        )
    rows = f'{{"rows": [[1, 2, {nested}]]}}'
    expect_problem(
        limited_server.http.post(f"/v1/models/{limited_server.train(spec)}/predict", content=rows),
        422,
    )


def test_classes_kernels_and_grids_follow_the_settings(limited_server, spec):
    def build_classes_spec(count):
        rows = ([i % 7, f"c{i % count}"] for i in range(3 * count))
        return spec | {"dataset": limited_server.upload(format_csv(["a", "y"], rows))}

    def build_kernels_spec(count):
        gammas = list(range(1, count + 1))
        return spec | {"kernels": [{"type": "rbf", "columns": "each", "gamma": gammas}]}

    def build_grid_spec(count):
        return spec | {"C": None, "search": {"C": list(range(1, count + 1))}}

    for build_spec, max_count, limit in (
        (build_classes_spec, 300, 300),
        (build_kernels_spec, 33, 100),
        (build_grid_spec, 6, 6),
    ):
        expect_status(limited_server.http.post("/v1/jobs?dry_run=true", json=build_spec(max_count)))
        detail = expect_problem(
            limited_server.http.post("/v1/jobs", json=build_spec(max_count + 1)),
            422,
            "invalid_spec",
        )
        assert f"the limit is {limit}." in detail


def test_job_over_the_memory_limit_is_rejected_with_the_estimate(limited_server, server):
    # Each of 100 levels becomes a column, so a small file makes a large matrix.
    levels = np.random.default_rng(0).integers(0, 100, (4_000, 29))
    rows = ([*(f"v{level}" for level in row), "ab"[i % 2]] for i, row in enumerate(levels))
    content = format_csv([*(f"c{j}" for j in range(29)), "y"], rows)
    dry_run_report = Client(server.url, server.key).dry_run(
        {"dataset": server.upload(content), "target": "y"}
    )
    assert (
        600 << 20
        < dry_run_report["memory"]["estimate_bytes"]
        < dry_run_report["memory"]["limit_bytes"]
    )
    for route in ("/v1/jobs", "/v1/jobs?dry_run=true"):
        response = limited_server.http.post(
            route, json={"dataset": limited_server.upload(content), "target": "y"}
        )
        assert "MiB of memory, and the limit is 600 MiB" in expect_problem(
            response, 422, "too_much_memory"
        )


def test_dry_run_queues_nothing_and_its_spec_trains_the_same_model(limited_server):
    dataset = limited_server.upload(make_rings_csv(60) + "0,0,0,\n")
    partial_spec = {
        "dataset": dataset,
        "target": "y",
        "kernels": [{"type": "rbf", "columns": "each"}],
    }
    report = expect_status(
        limited_server.http.post("/v1/jobs?dry_run=true", json=partial_spec | {"C": 1})
    )
    assert (
        expect_status(limited_server.http.get("/v1/jobs", params={"dataset": dataset}))["items"]
        == []
    )
    assert [report[k] for k in ("rows", "features", "classes", "kernels")] == [60, 3, [-1, 1], 3]
    assert report["warnings"] == ["1 rows have no target, and were left out."]
    models = [
        expect_status(limited_server.http.get(f"/v1/models/{limited_server.train(spec)}"))
        for spec in (partial_spec | {"C": 1}, report["spec"])
    ]
    assert models[0]["spec"] == models[1]["spec"] == report["spec"]
    assert models[0]["solution"] == models[1]["solution"]


def test_queued_jobs_are_limited_per_key(limited_server, spec):
    noise = np.random.default_rng(0).random((20_000, 3)).round(4) * [1, 1, 2] // [1e-4, 1e-4, 1]
    long_running = {
        "dataset": limited_server.upload(format_csv("aby", noise.tolist())),
        "C": 1e8,
        "tolerance": 1e-12,
    }
    blocking_job = limited_server.submit(spec | long_running | {"scale": "auto"})
    wait_until_running(limited_server, blocking_job)

    def post_job(key):
        return limited_server.http.post("/v1/jobs", json=spec, headers={"Idempotency-Key": key})

    with ThreadPoolExecutor(6) as pool:
        responses = dict(zip("abcdef", pool.map(post_job, "abcdef"), strict=True))
    accepted_keys = [key for key, response in responses.items() if response.status_code == 202]
    rejected_key = next(key for key in responses if key not in accepted_keys)
    assert len(accepted_keys) == 2
    assert "2 jobs queued" in expect_problem(responses[rejected_key], 429, "too_many_jobs")
    assert responses[rejected_key].headers["retry-after"]
    assert (
        expect_status(post_job(accepted_keys[0]), 202)["id"]
        == responses[accepted_keys[0]].json()["id"]
    )
    other = expect_status(
        limited_server.http.post("/v1/keys", json={"name": "other", "role": "train"}), 201
    )
    expect_status(limited_server.client(other["key"]).post("/v1/jobs", json=spec), 202)
    cancel_job(limited_server, responses[accepted_keys[0]].json()["id"])
    expect_status(post_job(rejected_key), 202)
    cancel_job(limited_server, blocking_job)
