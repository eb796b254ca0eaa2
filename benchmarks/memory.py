"""Compare a job's memory estimate with the measured peak of the process that trains it.

python -m benchmarks.memory [CASE ...] [--threads 2] [--seconds 60]
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

import kernmill_worker.trainer.main  # noqa: F401  (load the same modules as a real training process)
from kernmill_solver.common.threads import set_thread_count
from kernmill_solver.pipeline.memory_estimate import estimate_memory
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.spec import parse_spec
from kernmill_solver.tables import Schema, Table
from kernmill_solver.tables.names import make_positional_names
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.training_data.resolved_job import resolve_job
from kernmill_solver.warmup import warm_up

SINGLE_FIT: dict[str, Any] = {"C": 1, "evaluate": "none", "probability": False}
GAUSSIAN = {"kernels": [{"type": "gaussian"}]}
LINEAR = {"kernels": [{"type": "linear"}]}
STUMP = {"kernels": [{"type": "stump"}]}
BANK = {
    "kernels": [{"type": "gaussian", "columns": "each", "gamma": [2.0**k for k in range(-9, 1)]}]
}
FAMILIES = {"kernels": [{"type": name} for name in ("gaussian", "laplacian", "stump", "linear")]}


def build_table(matrix: Any, column_types: dict | None = None, levels: dict | None = None) -> Table:
    """Return a table whose first column is the target, `y`."""
    names = ["y", *make_positional_names(matrix.shape[1] - 1)]
    return Table(Schema(names, column_types or {}), matrix, levels or {})


def make_dense_table(n_rows: int, n_features: int, n_classes: int = 2) -> Table:
    """The classes are well separated, so that large cases converge quickly."""
    matrix = np.random.default_rng(0).normal(size=(n_rows, n_features + 1))
    matrix[:, 0] = np.arange(n_rows) % n_classes
    for bit in range(min(n_features, 8)):
        matrix[:, 1 + bit :: 8] += 4 * ((matrix[:, :1].astype(int) >> bit) & 1)
    return build_table(matrix)


def make_sparse_table(n_rows: int, n_features: int) -> Table:
    X = sparse.random_array((n_rows, n_features), density=60 / n_features, rng=0)
    y = (np.arange(n_rows) % 2.0)[:, None]
    return build_table(sparse.hstack([sparse.csr_array(np.hstack([y, y])), X], format="csr"))


def make_categorical_table(n_rows: int, n_features: int) -> Table:
    matrix = np.random.default_rng(0).integers(0, 50, (n_rows, n_features + 1)).astype(float)
    matrix[:, 0] = matrix[:, 1] % 2
    names = make_positional_names(n_features)
    return build_table(
        matrix,
        dict.fromkeys(names, ColumnType("category")),
        dict.fromkeys(names, make_positional_names(50)),
    )


# By name: the table factory, its arguments, and the spec's fields.
CASES: dict[str, tuple[Callable[..., Table], tuple[int, ...], dict[str, Any]]] = {
    "automatic": (make_dense_table, (3_000, 20), {}),
    "automatic-long": (make_dense_table, (100_000, 40), {}),
    "automatic-exact": (make_dense_table, (11_000, 20), {"task": "regression"}),
    "automatic-centers": (make_dense_table, (500_000, 20), {}),
    "automatic-wide": (make_dense_table, (400, 20_000), {}),
    "gaussian": (make_dense_table, (200_000, 100), GAUSSIAN | SINGLE_FIT),
    "gaussian-cv": (make_dense_table, (200_000, 100), GAUSSIAN | {"C": 1}),
    "stump": (make_dense_table, (1_000_000, 10), STUMP | SINGLE_FIT),
    "families": (make_dense_table, (50_000, 200), FAMILIES | SINGLE_FIT),
    "bank": (make_dense_table, (500, 5_000), BANK | SINGLE_FIT),
    "smo-mkl": (make_dense_table, (2_000, 200), BANK | SINGLE_FIT | {"solver": "smo"}),
    "classes": (
        make_dense_table,
        (10_000, 16, 128),
        GAUSSIAN | SINGLE_FIT | {"task": "classification"},
    ),
    "sparse": (make_sparse_table, (100_000, 200_000), LINEAR | SINGLE_FIT),
    "categories": (make_categorical_table, (50_000, 20), LINEAR | SINGLE_FIT),
}


def read_peak_bytes() -> int:
    # Importing `benchmarks.timing` for this would add the peer libraries to the measured memory.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def measure_case(name: str, thread_count: int, time_limit_seconds: float) -> str:
    """Train in this process, which must be new, and return a table row."""
    set_thread_count(thread_count)
    warm_up()
    make_table, sizes, fields = CASES[name]
    table = make_table(*sizes)
    spec = parse_spec({"dataset": "data", "target": "y", "time_limit": time_limit_seconds} | fields)
    estimated_bytes = estimate_memory(
        resolve_job(spec, lambda _: table), table.nbytes, thread_count
    )
    model = train_model(spec, lambda _: table)
    timed_out = any("time limit" in warning for warning in model.metadata.warnings)
    peak_bytes = read_peak_bytes()
    shape = " × ".join(f"{size:,}" for size in sizes)
    return (
        f"| {name} | {shape} | {estimated_bytes / 2**20:,.0f} | {peak_bytes / 2**20:,.0f} | "
        f"{estimated_bytes / peak_bytes:.2f} |{' timed out' if timed_out else ''}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=60, help="each job's time limit")
    arguments = parser.parse_args()
    print("| Job | Data | Estimate, MiB | Peak, MiB | Ratio |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        for name in arguments.cases:
            future = executor.submit(measure_case, name, arguments.threads, arguments.seconds)
            print(future.result(), flush=True)


if __name__ == "__main__":
    main()
