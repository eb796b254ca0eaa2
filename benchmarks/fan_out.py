"""Time large searches on one worker and on two, and measure the cost of their subtasks.

python -m benchmarks.fan_out [--rows 10000 4500 4000] [--in-process]

Workers have one thread each, and share only Postgres and Redis. A run in this process gives the
model that they must match, and the critical path: the longest chain of dependent subtasks, which
no number of workers can shorten.
"""

import argparse
import io
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np

from kernmill_solver.common.threads import set_thread_count
from kernmill_solver.distributed import subtasks
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.readers import read_table
from kernmill_solver.spec import parse_spec
from kernmill_solver.warmup import warm_up
from tests.servers import (
    START_TIMEOUT_SECONDS,
    KernmillServer,
    expect_status,
    run_kernmill_server,
    wait_until,
)

# Lin and Li's 110 candidates.
GRID = {"C": [2.0**k for k in range(-5, 16, 2)], "gamma": [2.0**k for k in range(-15, 4, 2)]}
SPECS: dict[str, dict[str, Any]] = {
    "Default job": {},
    "Grid search": {"kernels": [{"type": "gaussian"}], "search": GRID},
    "Grid search, not evaluated": {
        "kernels": [{"type": "gaussian"}],
        "search": GRID,
        "evaluate": "none",
    },
}
SINGLE_FIT = {"kernels": [{"type": "gaussian"}], "C": 1, "evaluate": "none", "probability": False}
# What each worker logs after the job's id when it leaves the job.
STORE_LOG_PATTERN = r" read \d+ \w+ and stored (\d+), of (\d+) bytes, in ([\d.]+) s"


def make_npz(n_rows: int) -> bytes:
    """Return an npz file with twelve features, of which four determine a noisy label."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 12))
    score = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.5 * X[:, 3] + rng.normal(0, 0.4, n_rows)
    file = io.BytesIO()
    np.savez(file, X=X, y=(score > 0).astype(int))
    return file.getvalue()


class CriticalPathProfiler:
    """Replaces `map_locally`, and records the CPU time that unlimited parallelism would save."""

    def __init__(self) -> None:
        self.subtask_seconds: list[float] = []
        self._saved_seconds = 0.0
        self._seconds_by_stage: dict[str, float] = defaultdict(float)  # Top-level maps only.
        self._depth = 0

    def _get_parallel_time(self) -> float:
        return time.process_time() - self._saved_seconds

    def map_and_profile(
        self, definition: subtasks.SubtaskDefinition, function: Callable, items: Sequence
    ) -> list:
        results, durations = [], []
        self._depth += 1
        for item in items:
            start = self._get_parallel_time()
            results.append(function(item))
            durations.append(self._get_parallel_time() - start)
        self._depth -= 1
        max_duration = max(durations, default=0)
        self._saved_seconds += sum(durations) - max_duration
        if not definition.nested:
            self.subtask_seconds += durations
        if self._depth == 0:
            self._seconds_by_stage[definition.kind.split()[0]] += max_duration
        return results

    def compute_critical_path_seconds(self, total_seconds: float) -> float:
        """The final fit overlaps calibration, and the outer folds overlap all other stages."""
        stages = self._seconds_by_stage
        serial_seconds = total_seconds - self._saved_seconds - sum(stages.values())
        search_seconds = stages["screening"] + stages["refinement"]
        training_seconds = search_seconds + max(stages["calibration"], stages["fit"])
        return serial_seconds + max(training_seconds, stages["outer_fold"])


def profile_in_process(name: str, content: bytes) -> dict[str, Any]:
    """Print the subtask profile of `SPECS[name]`, and return the model's description."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        table = read_table(Path(file.name), name="data.npz")
    spec = parse_spec({"dataset": "data", "target": "y", **SPECS[name]})
    profiler = CriticalPathProfiler()
    start = time.process_time()
    with patch.object(subtasks, "map_locally", profiler.map_and_profile):
        model = train_model(spec, lambda _: table)
    seconds = time.process_time() - start
    critical_path = profiler.compute_critical_path_seconds(seconds)
    durations = profiler.subtask_seconds
    print(
        f"{name}, {table.n_rows:,} rows: {seconds:.1f} s of CPU in {len(durations)} subtasks, "
        f"median {1000 * median(durations):.0f} ms, longest {max(durations):.2f} s; critical path "
        f"{critical_path:.2f} s, so at most {seconds / critical_path:.1f}× with more workers",
        flush=True,
    )
    return model.describe()


def time_job(
    server: KernmillServer, name: str, spec: dict[str, Any], expected_model: dict[str, Any]
) -> float:
    job = server.wait_for_job(server.submit(spec))
    model = expect_status(server.http.get(f"/v1/models/{job['model']}"))
    for key in ("solution", "metrics"):
        assert model[key] == expected_model[key], f"{name}: {key} differs from the in-process run"
    time.sleep(0.5)  # Workers log their result store statistics after the job succeeds.
    matches = re.findall(job["id"] + STORE_LOG_PATTERN, server.log.read_text())
    assert matches, f"No line of the server's log matches {STORE_LOG_PATTERN!r}"
    stored_count, stored_bytes, database_seconds = np.array(matches, float).sum(axis=0)
    print(
        f"  {name}: {job['timings']['total']:.2f} s; {stored_count:.0f} subtasks stored, each "
        f"{stored_bytes / stored_count / 1000:.0f} kB and "
        f"{1000 * database_seconds / stored_count:.1f} ms of database time",
        flush=True,
    )
    return job["timings"]["total"]


def time_small_job_behind_large(server: KernmillServer, large_spec: dict[str, Any]) -> None:
    small_spec = {"dataset": server.upload(make_npz(200), "small.npz"), "target": "y", **SINGLE_FIT}
    large_job_id = server.submit(large_spec)
    time.sleep(2)
    timings = server.wait_for_job(server.submit(small_spec))["timings"]
    status = expect_status(server.http.get(f"/v1/jobs/{large_job_id}"))["status"]
    print(f"  A small job, 2 s behind a large one ({status}), took {timings['total']:.2f} s")
    server.http.post(f"/v1/jobs/{large_job_id}/cancel")


def time_all_jobs(
    server: KernmillServer,
    specs: dict[str, dict[str, Any]],
    expected_models: dict[str, dict[str, Any]],
) -> dict[str, float]:
    seconds = {name: time_job(server, name, specs[name], expected_models[name]) for name in specs}
    time_small_job_behind_large(server, specs["Default job"])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--rows", type=int, nargs=3, default=[10_000, 4500, 4000], help="each job's row count"
    )
    parser.add_argument("--in-process", action="store_true", help="start no workers")
    arguments = parser.parse_args()
    set_thread_count(1)
    warm_up()
    files = dict(zip(SPECS, map(make_npz, arguments.rows), strict=True))
    expected_models = {name: profile_in_process(name, content) for name, content in files.items()}
    if arguments.in_process:
        return
    with run_kernmill_server("production", threads=1) as server:
        specs = {
            name: {"dataset": server.upload(content, "data.npz"), "target": "y", **SPECS[name]}
            for name, content in files.items()
        }
        print("One worker")
        one_worker_seconds = time_all_jobs(server, specs, expected_models)
        second_worker = server.launch("worker")
        try:
            wait_until(
                lambda: server.log.read_text().count("Worker ready") == 2, START_TIMEOUT_SECONDS
            )
            print("Two workers")
            two_worker_seconds = time_all_jobs(server, specs, expected_models)
        finally:
            second_worker.terminate()
            second_worker.wait()
    for name in specs:
        speedup = one_worker_seconds[name] / two_worker_seconds[name]
        print(f"{name}: two workers are {speedup:.2f}× faster, with the same model")


if __name__ == "__main__":
    main()
