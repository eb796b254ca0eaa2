"""Compare a fit through HTTP with the same fit in process.

python -m benchmarks.overhead [--data DIRECTORY] [--setup embedded|production] [--only TEXT]

It times quick fits and default jobs on generated tables, and with `--data` the solver's workloads.
A job is timed from submission to the `succeeded` response. The first job on a dataset also loads
the table. The fit in process starts from the same table, already parsed. Times are medians.
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks import workloads
from benchmarks.sweep.context import make_dataset
from kernmill.client.payloads import open_payload
from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.pipeline.train import train_resolved_job
from kernmill_solver.readers import read_table
from kernmill_solver.spec import parse_spec
from kernmill_solver.tables import Table
from kernmill_solver.training_data.resolved_job import resolve_job
from kernmill_solver.warmup import warm_up
from tests.servers import KernmillServer, run_kernmill_server

SINGLE_FIT = {"target": "label", "C": 1, "evaluate": "none", "probability": False}
DEFAULT_JOB = {"C": None, "evaluate": "cv", "probability": True}
# After a response, idle threads still spin and SQLite may checkpoint its WAL.
COOLDOWN_SECONDS = 0.3
# A case whose rounds take longer than this on average gets fewer rounds.
ROUND_BUDGET_SECONDS = 10
WORKLOAD_SECTIONS = ("One kernel", "Many kernels", "Scale")


def serialize_npz(**arrays: Any) -> bytes:
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def make_dense_file(n_rows: int, n_features: int) -> bytes:
    X, y = make_dataset(n_rows, n_features)
    return serialize_npz(X=X, label=y)


def make_gram_file() -> bytes:
    X, y = make_dataset(1_000)
    return serialize_npz(X=rbf_kernel(X, gamma=0.5), label=y)


def make_sparse_file() -> bytes:
    rng = np.random.default_rng(0)
    X = sparse.random_array((3_000, 200_000), density=5e-4, format="csr", rng=rng)
    file = io.BytesIO()
    dump_svmlight_file(X, rng.integers(0, 2, 3_000), file, zero_based=False)
    return file.getvalue()


def make_categorical_file() -> bytes:
    codes = np.random.default_rng(0).integers(0, 8, (200, 2_000))
    columns = {f"c{j}": np.array(list("abcdefgh"))[column] for j, column in enumerate(codes)}
    return serialize_npz(label=codes[0] > codes[1], **columns)


def make_workload_file(workload: workloads.Workload, data_directory: Path) -> bytes:
    with open_payload(*workload.data.load(data_directory, workload.is_regression)) as payload:
        payload.file.seek(0)
        return payload.file.read()


# By name: the file factory and the kernel type.
GENERATED_CASES: dict[str, tuple[Callable[[], bytes], str]] = {
    "300 × 20": (partial(make_dense_file, 300, 20), "gaussian"),
    "100 × 20,000": (partial(make_dense_file, 100, 20_000), "gaussian"),
    "200,000 × 20": (partial(make_dense_file, 200_000, 20), "linear"),
    "500,000 × 20": (partial(make_dense_file, 500_000, 20), "linear"),
    "1,000 × 1,000": (make_gram_file, "precomputed"),
    "3,000 × 200,000, sparse": (make_sparse_file, "linear"),
    "2,000 × 200 categories": (make_categorical_file, "gaussian"),
}


def time_call(function: Callable[..., object], *args: Any) -> float:
    time.sleep(COOLDOWN_SECONDS)
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def fit_in_process(spec: dict[str, Any], table: Table) -> None:
    """Fit as the estimators do, with no leakage check and no row hashes for the gate."""
    job = resolve_job(parse_spec(spec), lambda _: table)
    train_resolved_job(job, ExecutionContext.create_root(None, None), check_leakage=False)


def measure_case(
    server: KernmillServer, content: bytes, fields: dict[str, Any], max_rounds: int
) -> list[float]:
    """Return the median seconds in process, for a dataset's first job, and for its second."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        table = read_table(file.name)
    rounds: list[list[float]] = []
    while len(rounds) < max_rounds and np.sum(rounds) < max_rounds * ROUND_BUDGET_SECONDS:
        spec = SINGLE_FIT | fields | {"dataset": server.upload(content, "data")}
        in_process_seconds = time_call(fit_in_process, spec, table)
        job_seconds = [time_call(server.train, spec) for _ in range(2)]
        rounds.append([in_process_seconds, *job_seconds])
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def iter_cases(
    data_directory: Path | None,
) -> Iterator[tuple[str, Callable[[], bytes], dict[str, Any]]]:
    """Yield each case's name, file factory and spec fields."""
    if data_directory is not None:
        suite = workloads.build_full_suite()
        for section in WORKLOAD_SECTIONS:
            for workload in suite[section]:
                if workload.name.startswith("stump, ten"):  # The same fit as the previous row.
                    continue
                task = "regression" if workload.is_regression else "classification"
                fields = workload.spec | {"task": task, "scale": "none"}
                yield workload.name, partial(make_workload_file, workload, data_directory), fields
    for name, (make_file, kernel_type) in GENERATED_CASES.items():
        yield f"{name}, {kernel_type}", make_file, {"kernels": [{"type": kernel_type}]}
    for n_rows in (300, 5_000):
        yield f"{n_rows:,} × 20, the default job", partial(make_dense_file, n_rows, 20), DEFAULT_JOB


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of NAME.libsvm.gz files")
    parser.add_argument("--setup", choices=["embedded", "production"], default="embedded")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--rounds", type=int, default=3, help="use more on a busy machine")
    arguments = parser.parse_args()
    warm_up()
    print("| Fit | In process, ms | First job | Later job |")
    print("|---|--:|--:|--:|")
    with run_kernmill_server(arguments.setup) as server:
        for name, make_file, fields in iter_cases(arguments.data):
            if arguments.only in name:
                medians = measure_case(server, make_file(), fields, arguments.rounds)
                cells = [f"{1000 * seconds:,.0f}" for seconds in medians]
                print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
