"""Record a release's databases, model files and responses, for later versions to load.

    python -m tests.upgrades.make_fixtures [CHECKOUT]

Run it once for each release, after the version is set, and commit the new directory. It runs the
code in CHECKOUT (by default this one) in both set-ups, and requires Postgres, pg_dump and Redis.
All data is generated.
"""

import io
import json
import lzma
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from tests.examples import SINGLE_FIT_SPEC, cancel_job, format_csv, make_rings, wait_until_running
from tests.servers import (
    REPOSITORY_ROOT,
    KernmillServer,
    build_python_path,
    expect_status,
    run_postgres_server,
    run_redis_server,
)

FIXTURES_DIRECTORY = Path(__file__).parent
COLUMNS = ["customer", "age", "spend", "member", "joined", "plan", "zip", "note", "shop", "size"]
TARGETS = ["churn", "tier", "value"]
TIERS = ["größer", "basic", "=SUM(A1)"]


def iter_customer_rows(n_rows, seed):
    """Yield rows with every column type, missing values, and a target for each task."""
    rng = np.random.default_rng(seed)
    for i in range(n_rows):
        age, spend = int(rng.integers(18, 80)), round(rng.uniform(5, 95), 2)
        yield [
            f"c{seed}x{i:03}",
            None if i % 13 == 5 else age,
            spend,
            "true" if rng.random() < 0.4 else "false",
            date(2021, 1, 1) + timedelta(int(rng.integers(0, 1100))),
            None if i % 17 == 3 else rng.choice(["free", "pro", "família"]),
            rng.choice(["02139", "10001", "94103"]),
            f"called on day {seed * 1000 + i} about the bill and asked for a written answer",
            i // 3,
            1 + i % 2,
            "yes" if spend + rng.normal(0, 6) > 60 else "no",
            TIERS[int(spend // 34)],
            round(np.sin(spend / 15) + age / 40, 3),
        ]


def iter_libsvm_lines(n_rows, seed):
    rng = np.random.default_rng(seed)
    for i in range(n_rows):
        indices = sorted({1 + i % 2, *rng.integers(3, 80, 4)})
        yield f"{i % 2 * 2 - 1} " + " ".join(f"{j}:{rng.random():.2f}" for j in indices) + "\n"


def upload_datasets(server):
    """Return the dataset ids and the prediction inputs, each by name."""
    X, y = make_rings(48)
    gram = np.exp(-0.3 * ((X[:, None] - X[:40]) ** 2).sum(2)).round(9)
    training_rows, new_rows = list(iter_customer_rows(60, 1)), list(iter_customer_rows(8, 3))
    new_rows[0][5] = "unheard of"
    bits = np.random.default_rng(4).integers(0, 2, (48, 20))
    scans = [[row[0], round(row[2] / 9, 1), i % 7] for i, row in enumerate(training_rows)]
    gram_columns = [f"k{j}" for j in range(40)]
    files = {
        "customers": format_csv(COLUMNS + TARGETS, training_rows),
        "holdout": format_csv(COLUMNS + TARGETS, iter_customer_rows(60, 2)),
        "scans": format_csv(["customer", "depth", "slice"], reversed(scans)),
        "rings": format_csv(
            ["a", "b", "c", "y"], ([*x, k] for x, k in zip(X[:40], y, strict=False))
        ),
        "bits": format_csv([f"b{j}" for j in range(20)], bits[:40]),
        "words": "".join(iter_libsvm_lines(40, 5)),
        "gram": format_csv(
            [*gram_columns, "y"], ([*k, label] for k, label in zip(gram[:40], y, strict=False))
        ),
    }
    inputs = {
        "customers": format_csv(COLUMNS + TARGETS, new_rows),
        "joined": format_csv(
            [*COLUMNS, *TARGETS, "depth", "slice"], ([*row, 4.5, 2] for row in new_rows)
        ),
        "rings": format_csv(["a", "b", "c"], X[40:]),
        "bits": format_csv([f"b{j}" for j in range(20)], bits[40:]),
        "words": "".join(iter_libsvm_lines(8, 6)),
        "gram": format_csv(gram_columns, gram[40:]),
    }
    return {name: server.upload(text.encode(), name) for name, text in files.items()}, inputs


def build_specs(dataset_ids):
    """Return each model's prediction input name and spec, by model name."""

    def build_case(dataset, target, *kernels, **fields):
        spec = {"dataset": dataset_ids[dataset], "target": target, "kernels": list(kernels) or None}
        if dataset == "customers":
            spec |= {"id": "customer", "ignore": [name for name in TARGETS if name != target]}
        return dataset, {key: value for key, value in (spec | fields).items() if value is not None}

    stumps, gaussian = {"type": "stump", "columns": "each"}, {"type": "gaussian"}
    kernel_types = ["perceptron", "laplacian", "generalized_laplacian", "exponential", "chi2"]
    kernel_types += ["histogram_intersection", "linear", "polynomial", "stump"]
    all_kernels = [{"type": kernel_type} for kernel_type in kernel_types]
    views = {"money": ["spend", "plan"], "scan": {"dataset": dataset_ids["scans"]}}
    view_kernels = [{"type": "stump", "columns": "money"}, {**gaussian, "columns": "scan"}]
    return {
        "automatic": build_case(
            "customers", "churn", tags={"commit": "1f3a"}, compare=["adaboost"]
        ),
        "weighted": build_case(
            "customers", "churn", gaussian, class_weight="balanced", weight="size", group="shop"
        ),
        "multiclass": build_case("customers", "tier", stumps, C=1, p=1, scale="quantile"),
        "regression": build_case("customers", "value", stumps, gaussian, C=1, scale="minmax"),
        "views": ("joined", build_case("customers", "churn", *view_kernels, views=views, C=1)[1]),
        "one-class": build_case("rings", None, task="one_class", ignore=["y"], nu=0.2),
        "stump": build_case("rings", "y", {"type": "stump"}, scale="none", **SINGLE_FIT_SPEC),
        "linear": build_case("rings", "y", {"type": "linear"}, scale="standard", **SINGLE_FIT_SPEC),
        "smo-mkl": build_case(
            "rings", "y", {**gaussian, "gamma": [0.1, 1]}, solver="smo", rho=1, **SINGLE_FIT_SPEC
        ),
        "every-kernel": build_case("bits", "b0", *all_kernels, gaussian, p=2, **SINGLE_FIT_SPEC),
        "sparse": build_case(
            "words", "label", gaussian, {"type": "chi2"}, {"type": "linear"}, **SINGLE_FIT_SPEC
        ),
        "precomputed": build_case("gram", "y", {"type": "precomputed"}, **SINGLE_FIT_SPEC),
    }


def populate_server(server):
    """Create models, aliases, keys and jobs, and return a record of them for the tests."""
    http = server.http
    dataset_ids, inputs = upload_datasets(server)
    cases = {}
    for name, (input_name, spec) in build_specs(dataset_ids).items():
        model_id, content = server.train(spec), inputs[input_name]
        cases[name] = {"model": model_id, "input": content}
        for case_key, route in (("reply", "predict"), ("explained", "explain")):
            response = http.post(
                f"/v1/models/{model_id}/{route}?name=new", content=content.encode()
            )
            cases[name][case_key] = expect_status(response)

    good_spec = build_specs(dataset_ids)["weighted"][1]
    poor_spec = good_spec | {"kernels": [{"type": "linear", "columns": ["age"]}], "C": 1}
    expect_status(http.put("/v1/aliases/live", json={"model": server.train(poor_spec)}))
    gated_spec = good_spec | {"promote": {"alias": "live", "dataset": dataset_ids["holdout"]}}
    assert server.wait_for_job(server.submit(gated_spec))["gate"]["promoted"]
    expect_status(http.put("/v1/aliases/live", json={"model": cases["automatic"]["model"]}))
    expect_status(http.post("/v1/aliases/live/rollback"))
    exported = http.get(f"/v1/models/{cases['stump']['model']}/export").content
    expect_status(http.post("/v1/models", content=exported), 201)

    key = expect_status(http.post("/v1/keys", json={"name": "pipeline", "role": "train"}), 201)[
        "key"
    ]
    quick_spec = build_specs(dataset_ids)["linear"][1]
    with server.client(key) as client:
        job = expect_status(
            client.post("/v1/jobs", json=quick_spec, headers={"Idempotency-Key": "once"}), 202
        )
    server.wait_for_job(job["id"])
    return {
        "cases": cases,
        "key": key,
        "gated": gated_spec,
        "poor": poor_spec,
        "replayed": job["id"],
    }


def create_unfinished_jobs(server, record):
    """Cancel one job and leave one queued, while a long job occupies the worker until it stops."""
    table = np.random.default_rng(2).normal(size=(20_000, 4)).round(4)
    noise = io.StringIO()
    np.savetxt(noise, np.column_stack([table, np.arange(20_000) % 2]), "%g", ",")
    dataset, quick_spec = server.upload(noise.getvalue()), record["poor"]
    long_running_fields = {
        "kernels": [{"type": "gaussian"}],
        **SINGLE_FIT_SPEC,
        "C": 1e8,
        "tolerance": 1e-12,
    }
    running_job_id = server.submit({"dataset": dataset, "target": "5", **long_running_fields})
    wait_until_running(server, running_job_id)
    cancel_job(server, server.submit(quick_spec))
    record["queued"] = server.submit(quick_spec)
    record["replies"] = record_responses(server, {dataset, running_job_id, record["queued"]})
    server.stop()
    server.api = server.launch("serve", "--port", "0", "--workers", "0")
    url = server.wait_for_log(r"(?s)Kernmill is at .*Kernmill is at (http://[\d.:]+)")[1]
    server.url, server.worker = url, None
    server.http = server.client(server.key)
    cancel_job(server, running_job_id)
    for path in (f"jobs/{running_job_id}", f"datasets/{dataset}"):
        expect_status(server.http.delete(f"/v1/{path}"), 204)


def record_responses(server, excluded_ids):
    """Return the JSON of each GET route by path, except for the resources in `excluded_ids`."""
    paths = ["/v1/aliases/live", "/v1/aliases/live/history", "/v1/models?tag=commit=1f3a"]
    for kind in ("datasets", "jobs", "models", "keys"):
        for item in expect_status(server.http.get(f"/v1/{kind}"))["items"]:
            if item["id"] in excluded_ids:
                continue
            suffixes = [""]
            if kind == "models":
                suffixes += ["/kernels", "/out-of-fold"] if item["metrics"] else ["/kernels"]
                capabilities = expect_status(server.http.get(f"/v1/models/{item['id']}/explain"))
                suffixes += ["/importance"] if capabilities["importance"] == "permutation" else []
            paths += [f"/v1/{kind}/{item['id']}{suffix}" for suffix in suffixes]
    return {path: expect_status(server.http.get(path)) for path in paths}


def record_setup(working_directory, checkout, setup, **settings):
    """Populate a server, save its responses, and return the release's fixture directory."""
    server = KernmillServer(working_directory, **settings)
    server.env["PYTHONPATH"] = build_python_path(checkout)
    with server:
        release_directory = FIXTURES_DIRECTORY / expect_status(server.http.get("/v2"))["version"]
        assert "dev" not in release_directory.name, (
            "Set `__version__` to the release's version first."
        )
        # SQLite is recorded first, so this refuses to overwrite a release's fixtures.
        release_directory.mkdir(exist_ok=setup != "sqlite")
        record = populate_server(server)
        if setup == "sqlite":
            (release_directory / "models").mkdir()
            for name, case in record["cases"].items():
                content = server.http.get(f"/v1/models/{case['model']}/export").content
                write_xz(release_directory / "models" / f"{name}.kernmill.xz", content)
        create_unfinished_jobs(server, record)
    write_xz(release_directory / f"{setup}.json.xz", json.dumps(record, indent=1).encode())
    return release_directory


def write_xz(path, content):
    path.write_bytes(lzma.compress(content))


def main(checkout=REPOSITORY_ROOT):
    checkout = Path(checkout).resolve()
    with tempfile.TemporaryDirectory() as working_directory:
        release_directory = record_setup(working_directory, checkout, "sqlite")
        database = Path(working_directory, "kernmill-data", "kernmill.db")
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        write_xz(release_directory / "sqlite.db.xz", database.read_bytes())
    with (
        tempfile.TemporaryDirectory() as working_directory,
        run_postgres_server() as postgres,
        run_redis_server() as redis,
    ):
        url = postgres.create_empty_database()
        record_setup(working_directory, checkout, "postgres", database_url=url, redis_url=redis.url)
        write_xz(
            release_directory / "postgres.sql.xz",
            subprocess.check_output(["pg_dump", "--no-owner", url]),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
