"""Measure what large files cost a server: time, memory, and the latency of small predictions.

python -m benchmarks.ingest [--megabytes 10 100 1000] [--kind csv] [--setup embedded]

Each file is uploaded, validated for a job with a dry run, and sent for prediction. Memory is the
largest sampled resident size of the API process, and of the subprocess that reads a large input.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from tests.servers import KernmillServer, expect_status, run_kernmill_server

FEATURE_COUNT = 20
SINGLE_FIT = {"kernels": [{"type": "linear"}], "C": 1, "evaluate": "none"}
SINGLE_ROW = [[0] * FEATURE_COUNT]


@dataclass
class ServerUsage:
    """Peak resident sizes, and the latencies of concurrent one-row predictions."""

    api_bytes: int
    subprocess_bytes: int = 0
    latencies_seconds: list[float] = field(default_factory=list)


def make_frame(n_rows: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    features = {str(j + 1): rng.normal(size=n_rows).round(6) for j in range(FEATURE_COUNT)}
    return pd.DataFrame({"label": np.where(features["1"] > 0, "yes", "no")} | features)


def format_libsvm(frame: pd.DataFrame) -> str:
    entries = [f" {name}:" + frame[name].astype(str) for name in frame.columns[1:]]
    return "\n".join(sum(entries, frame["label"])) + "\n"


def write_file(path: Path, kind: str, min_bytes: int) -> None:
    """Repeat a block of 5,000 rows. The kind "ids" is CSV with a column of unique strings."""
    frame = make_frame(5_000, 0)
    if kind == "jsonl":
        header, block = "", frame.to_json(orient="records", lines=True)
    elif kind == "libsvm":
        header, block = "", format_libsvm(frame)
    else:
        header, block = ",".join(frame.columns) + "\n", frame.to_csv(header=False, index=False)
    if kind == "ids":
        header = f"key,{header}"
        block = "".join(f"c@-{i},{line}" for i, line in enumerate(block.splitlines(True)))
    with path.open("w") as file:
        file.write(header)
        while file.tell() < min_bytes:
            file.write(block.replace("@", f"{file.tell():x}"))


def iter_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 20), b"")


@contextmanager
def record_usage(server: KernmillServer, model_id: str) -> Iterator[ServerUsage]:
    """Yield a `ServerUsage` that background threads update until the block ends."""
    api_process, stop_event = psutil.Process(server.api.pid), threading.Event()
    usage = ServerUsage(api_process.memory_info().rss)

    def sample_memory() -> None:
        while not stop_event.wait(0.05):
            with suppress(psutil.Error):
                usage.api_bytes = max(usage.api_bytes, api_process.memory_info().rss)
                for process in api_process.children():
                    if "forkserver" in process.cmdline()[-1]:
                        for child in process.children():
                            resident_bytes = child.memory_info().rss
                            usage.subprocess_bytes = max(usage.subprocess_bytes, resident_bytes)

    def sample_latency() -> None:
        with server.client(server.key) as http:
            while not stop_event.wait(0.01):
                start = time.perf_counter()
                expect_status(
                    http.post(f"/v1/models/{model_id}/predict", json={"rows": SINGLE_ROW})
                )
                usage.latencies_seconds.append(time.perf_counter() - start)

    threads = [threading.Thread(target=target) for target in (sample_memory, sample_latency)]
    for thread in threads:
        thread.start()
    try:
        yield usage
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def measure_file(server: KernmillServer, model_id: str, path: Path) -> None:
    """Print a table row for each step."""
    megabytes = path.stat().st_size / 1e6

    @contextmanager
    def measure_step(name: str) -> Iterator[None]:
        with record_usage(server, model_id) as usage:
            start = time.perf_counter()
            yield
            seconds = time.perf_counter() - start
        p50, p99 = np.percentile(usage.latencies_seconds or [np.nan], [50, 99]) * 1000
        print(
            f"| {megabytes:,.0f} | {name} | {seconds:.2f} | {seconds / megabytes * 1000:.1f} | "
            f"{usage.api_bytes / 1e6:,.0f} | {usage.subprocess_bytes / 1e6:,.0f} | "
            f"{p50:.1f} / {p99:.1f} |",
            flush=True,
        )

    with measure_step("upload"):
        dataset_id = server.upload(iter_chunks(path), path.name)
    with measure_step("dry run"):
        spec = {"dataset": dataset_id, "target": "label", **SINGLE_FIT}
        expect_status(server.http.post("/v1/jobs?dry_run=true", json=spec))
    with measure_step("predict"):
        route = f"/v1/models/{model_id}/predict?name={path.name}&format=csv"
        with server.http.stream("POST", route, content=iter_chunks(path)) as response:
            chunks = response.raise_for_status().iter_bytes()
            line_count = sum(chunk.count(b"\n") for chunk in chunks)
        assert (
            line_count - 1 == expect_status(server.http.get(f"/v1/datasets/{dataset_id}"))["rows"]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--kind", choices=["csv", "ids", "libsvm", "jsonl"], default="csv")
    parser.add_argument("--setup", choices=["embedded", "production"], default="embedded")
    arguments = parser.parse_args()
    with run_kernmill_server(arguments.setup) as server, tempfile.TemporaryDirectory() as directory:
        dataset_id = server.upload(make_frame(500, 1).to_csv(index=False))
        model_id = server.train({"dataset": dataset_id, "target": "label", **SINGLE_FIT})
        server.predict(model_id, SINGLE_ROW)
        print(f"Idle API: {psutil.Process(server.api.pid).memory_info().rss / 1e6:.0f} MB")
        print("| MB | Step | Seconds | ms per MB | API, MB | Child, MB | One row, ms: p50 / p99 |")
        print("|---|---|---|---|---|---|---|")
        path = Path(directory, "data")
        for megabytes in arguments.megabytes:
            write_file(path, arguments.kind, megabytes * 10**6)
            measure_file(server, model_id, path)


if __name__ == "__main__":
    main()
