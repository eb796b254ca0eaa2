"""Time one solver on one workload, in a subprocess so that its peak memory is isolated."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.duality_gap import DualVariables
from benchmarks.solvers import SOLVERS

PREDICTION_ROW_COUNT = 10_000
TIME_BUDGET_SECONDS = 2
MIN_RUN_COUNT = 3
MAX_RUN_COUNT = 200


@dataclass
class TimingResult:
    """One solver's measurements. If `timed_out`, `seconds` is the timeout and the rest is None."""

    solver_name: str
    seconds: float
    timed_out: bool = False
    peak_megabytes: float | None = None
    objective: float | None = None
    gap: float | None = None
    support_vector_count: int | None = None
    predict_seconds: float | None = None
    dual: DualVariables | None = None


def _needs_another_run(durations: list[float]) -> bool:
    if len(durations) < MIN_RUN_COUNT:
        return not durations or durations[0] < TIME_BUDGET_SECONDS
    return sum(durations) < TIME_BUDGET_SECONDS and len(durations) < MAX_RUN_COUNT


def _measure_median_seconds(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the median duration of repeated calls, and the last call's result."""
    durations: list[float] = []
    while _needs_another_run(durations):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations), result


def read_peak_megabytes(pid: int | str = "self") -> float | None:
    """Return a process's peak resident memory, or None where there is no /proc."""
    status_path = Path(f"/proc/{pid}/status")
    if not status_path.exists():
        return None
    return int(status_path.read_text().split("VmHWM:")[1].split()[0]) / 1024


def _run_solver(connection: Connection, solver_name: str) -> None:
    spec, X, y, time_prediction = connection.recv()
    prepare_fit = SOLVERS[solver_name]
    if solver_name.startswith("Kernmill"):
        from kernmill_solver.warmup import warm_up

        warm_up()
    else:
        sample = np.arange(0, len(y), max(1, len(y) // 100))
        prepare_fit(spec, X[sample], y[sample])()
    fit = prepare_fit(spec, X, y)
    connection.send("started")
    fit()  # On a virtual machine, the first page faults of a peer's large cache can take seconds.
    connection.send("fitted")
    seconds, output = _measure_median_seconds(fit)
    result = TimingResult(
        solver_name, seconds, peak_megabytes=read_peak_megabytes(), **(output.reported_fields or {})
    )
    if time_prediction and output.prepare_prediction:
        predict = output.prepare_prediction(X[:PREDICTION_ROW_COUNT])
        result.predict_seconds = _measure_median_seconds(predict)[0]
    if output.extract_dual:
        result.dual = output.extract_dual()
    connection.send(result)


def measure_solver(
    solver_name: str,
    spec: dict[str, Any],
    X: Any,
    y: Any,
    time_prediction: bool,
    timeout_seconds: float,
) -> TimingResult:
    """Time `SOLVERS[solver_name]`. `timeout_seconds` applies to the first fit, a warm-up."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    connection, child_connection = context.Pipe()
    process = context.Process(target=_run_solver, args=(child_connection, solver_name))
    process.start()
    child_connection.close()
    try:
        connection.send((spec, X, y, time_prediction))
        connection.recv()  # "started"
        if not connection.poll(timeout_seconds):
            return TimingResult(solver_name, timeout_seconds, timed_out=True)
        connection.recv()  # "fitted"
        return connection.recv()
    finally:
        process.kill()
        process.join()
