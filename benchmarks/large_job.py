"""Measure large jobs through the API: peak memory, cancel latency and time limits.

python -m benchmarks.large_job DIRECTORY [--rows 1000000]
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.accuracy import make_interaction_data
from benchmarks.timing import read_peak_megabytes
from benchmarks.workloads import make_gaussian_bank, make_kernel_spec, make_mkl_spec
from tests.servers import KernmillServer, expect_status, run_kernmill_server

SINGLE_FIT = {"evaluate": "none", "probability": False}


def measure_peak_memory(server: KernmillServer, data_directory: Path) -> None:
    dataset_id = server.upload((data_directory / "a9a.libsvm.gz").read_bytes(), "a9a.libsvm.gz")
    spec = {"dataset": dataset_id, **make_mkl_spec(make_gaussian_bank(50)), **SINGLE_FIT}
    start = time.perf_counter()
    model_id = server.train(spec)
    seconds = time.perf_counter() - start
    solution = expect_status(server.http.get(f"/v1/models/{model_id}"))["solution"]
    print(f"a9a, 50 Gaussians: {seconds:.1f} s, {solution}")
    api_process = psutil.Process(server.api.pid)
    processes = [api_process, *api_process.children(recursive=True)]
    peaks = [read_peak_megabytes(process.pid) for process in processes]
    megabytes = [round(peak) for peak in peaks if peak is not None]
    print(f"Peak MB of the API process and each descendant: {megabytes}, {sum(megabytes)} in total")


def measure_cancel_latency(
    server: KernmillServer, large_spec: dict, delays: tuple[int, ...]
) -> None:
    """The worker counts as free when it claims a small job queued behind the cancelled one."""
    small_id = server.upload(b"x,y\n0,a\n1,b\n2,a\n3,b\n")
    small_spec = {"dataset": small_id, "target": "y", **make_kernel_spec("linear", 1), **SINGLE_FIT}
    for delay_seconds in delays:
        server.train(small_spec)
        job_id, next_job_id = server.submit(large_spec), server.submit(small_spec)
        time.sleep(delay_seconds)
        start = time.perf_counter()
        status = expect_status(server.http.post(f"/v1/jobs/{job_id}/cancel"))["status"]
        response_seconds = time.perf_counter() - start
        while expect_status(server.http.get(f"/v1/jobs/{next_job_id}"))["status"] == "queued":
            time.sleep(0.02)
        print(
            f"Cancelled after {delay_seconds} s: {status} in "
            f"{response_seconds:.2f} s, next job claimed in {time.perf_counter() - start:.2f} s"
        )


def measure_default_job(server: KernmillServer, n_rows: int) -> None:
    """Cancel a default job at several points, then run it with several time limits."""
    file = io.BytesIO()
    make_interaction_data(n_rows, np.random.default_rng(0)).astype(np.float32).to_parquet(file)
    spec = {"dataset": server.upload(file.getvalue(), "generated.parquet"), "target": "y"}
    measure_cancel_latency(server, spec, (2, 8, 20))
    for time_limit in (5, 20):
        start = time.perf_counter()
        model_id = server.train(spec | {"time_limit": time_limit})
        seconds = time.perf_counter() - start
        solution = expect_status(server.http.get(f"/v1/models/{model_id}"))["solution"]
        print(f"time_limit {time_limit}: a model after {seconds:.1f} s, {solution}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="the directory of a9a.libsvm.gz")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the default job")
    arguments = parser.parse_args()
    with run_kernmill_server("embedded") as server:
        measure_peak_memory(server, arguments.directory)
        measure_default_job(server, arguments.rows)


if __name__ == "__main__":
    main()
