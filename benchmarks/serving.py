"""Measure the service's overhead for prediction and for training.

    python -m benchmarks.serving [--quick] [--setup embedded|production]

Requires `wrk`, and Postgres and Redis for the production set-up. All data is generated.
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np

from benchmarks.serving_baseline import GAMMA, C, make_training_set
from kernmill_solver.model.model import Model
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.readers import read_table
from kernmill_solver.spec import parse_spec
from tests.servers import (
    REPOSITORY_ROOT,
    KernmillServer,
    expect_status,
    find_free_port,
    run_kernmill_server,
    wait_until,
)

SPEC = {
    "target": "y",
    "kernels": [{"type": "gaussian", "gamma": GAMMA}],
    "C": C,
    "scale": "none",
    "evaluate": "none",
    "probability": False,
}
SINGLE_ROW = make_training_set(1, seed=1)[0].tolist()

WRK_SCRIPT = """
wrk.method = "POST"
wrk.body = [==[%s]==]
wrk.headers["Content-Type"] = "application/json"
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout)
end
"""


def measure_median_ms(function: Callable[[], object], n_repeats: int) -> float:
    function()
    durations = []
    for _ in range(n_repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return 1e3 * statistics.median(durations)


def make_training_csv(n_rows: int) -> bytes:
    file = io.BytesIO()
    header = ",".join([*(f"x{j}" for j in range(60)), "y"])
    np.savetxt(
        file, np.column_stack(make_training_set(n_rows)), "%g", ",", header=header, comments=""
    )
    return file.getvalue()


def run_wrk(
    label: str, url: str, key: str, duration_seconds: int, rows: list = SINGLE_ROW
) -> float:
    """Send one-row requests on 16 connections, print the results, and return the request rate."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(WRK_SCRIPT % json.dumps({"rows": rows}), file=script, flush=True)
        options = ["-t1", "-c16", f"-d{duration_seconds}s", "-H", f"Authorization: Bearer {key}"]
        report = subprocess.check_output(["wrk", *options, "-s", script.name, url], text=True)
    rate, p50_ms, p99_ms, error_count = map(float, report.splitlines()[-1].split())
    if error_count:
        raise RuntimeError(f"{error_count:.0f} requests to {url} failed")
    print(f"  {label}: {rate:,.0f} requests/s, p50 {p50_ms:.2f} ms, p99 {p99_ms:.2f} ms")
    return rate


@contextmanager
def run_baseline_server(
    factory: str = "create_app", rows: list = SINGLE_ROW
) -> Iterator[tuple[str, dict]]:
    """Start the app that `factory` creates, and yield its URL and its response to `rows`."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/predict"
    command = ["uvicorn", "--factory", f"benchmarks.serving_baseline:{factory}", f"--port={port}"]
    quiet_options = [
        "--no-access-log",
        "--log-level=warning",
        "--no-proxy-headers",
        "--no-server-header",
    ]

    def fetch_response() -> dict | None:
        with suppress(httpx.ConnectError):
            return httpx.post(url, json={"rows": rows}, trust_env=False).json()
        return None

    with subprocess.Popen(
        [sys.executable, "-m", *command, *quiet_options], cwd=REPOSITORY_ROOT
    ) as process:
        try:
            yield url, wait_until(fetch_response)
        finally:
            process.terminate()


def measure_single_row(server: KernmillServer, model_id: str, duration_seconds: int) -> None:
    solution = expect_status(server.http.get(f"/v1/models/{model_id}"))["solution"]
    print(f"One row, 60 features, {solution['support_vectors']} support vectors, one process")
    with run_baseline_server() as (url, baseline_response):
        scores = server.predict(model_id, SINGLE_ROW)["scores"]
        np.testing.assert_allclose(scores, baseline_response["scores"], atol=0.01)
        baseline_rate = run_wrk("FastAPI and scikit-learn", url, server.key, duration_seconds)
    url = f"{server.url}/v1/models/{model_id}/predict"
    rate = run_wrk("Kernmill", url, server.key, duration_seconds)
    print(f"  ratio {rate / baseline_rate:.1f}")

    stop_event = threading.Event()
    batch_body = json.dumps({"rows": SINGLE_ROW * 50_000}).encode()

    def send_batches() -> None:
        while not stop_event.is_set():
            server.http.post(url, content=batch_body).raise_for_status()

    sender = threading.Thread(target=send_batches)
    sender.start()
    try:
        run_wrk(
            "Kernmill, beside a stream of 50,000-row JSON requests",
            url,
            server.key,
            duration_seconds,
        )
    finally:
        stop_event.set()
        sender.join()


def measure_binary_batch(server: KernmillServer, model_id: str, n_repeats: int) -> None:
    X = make_training_set(10_000, seed=2)[0]
    tensor = {"name": "input", "shape": X.shape, "datatype": "FP64"}
    request = {
        "inputs": [tensor | {"parameters": {"binary_data_size": X.nbytes}}],
        "parameters": {"binary_data_output": True},
    }
    json_header = json.dumps(request).encode()
    body = json_header + X.tobytes()
    headers = {"Inference-Header-Content-Length": str(len(json_header))}
    route = f"/v2/models/{model_id}/infer"
    local_model = Model.load(io.BytesIO(server.http.get(f"/v1/models/{model_id}/export").content))
    in_process_ms = measure_median_ms(lambda: local_model.predict_array(X), n_repeats)
    http_ms = measure_median_ms(
        lambda: server.http.post(route, content=body, headers=headers).raise_for_status(), n_repeats
    )
    print(
        f"10,000 rows as a binary tensor: {http_ms:.1f} ms, "
        f"against {in_process_ms:.1f} ms in process"
    )


def measure_job(server: KernmillServer, n_rows: int, n_repeats: int) -> None:
    content = make_training_csv(n_rows)
    spec = {"dataset": server.upload(content), **SPEC}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "data.csv").write_bytes(content)
        table = read_table(Path(directory, "data.csv"))
    in_process_ms = measure_median_ms(
        lambda: train_model(parse_spec(spec), lambda _: table), n_repeats
    )
    http_ms = measure_median_ms(lambda: server.train(spec), n_repeats)
    print(
        f"A fit of {n_rows:,} rows: {http_ms:.1f} ms from submit to succeeded, "
        f"against {in_process_ms:.1f} ms in process ({http_ms - in_process_ms:+.1f} ms)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="shorter runs, and a smaller fit")
    parser.add_argument("--setup", choices=["embedded", "production"], action="append")
    arguments = parser.parse_args()
    duration_seconds, n_repeats, n_rows = (1, 5, 2_000) if arguments.quick else (10, 31, 20_000)
    for setup in arguments.setup or ["embedded", "production"]:
        print(f"\n{setup}")
        with run_kernmill_server(setup) as server:
            model_id = server.train({"dataset": server.upload(make_training_csv(208)), **SPEC})
            measure_single_row(server, model_id, duration_seconds)
            measure_binary_batch(server, model_id, n_repeats)
            measure_job(server, 208, n_repeats)
            measure_job(server, n_rows, n_repeats // 5)


if __name__ == "__main__":
    main()
