"""Time every feature through every interface, and compare each with a peer.

python -m benchmarks.sweep [--only TEXT]... [--cpu] [--setup embedded|production]

A peer is a library call or the usual tool. The in-process time is compared with the peer's. Other
interfaces are compared with the in-process time, or else with the peer's. All data is generated.
"""

import argparse
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import psutil

from benchmarks.sweep import dashboard, files, inference, listing, training
from benchmarks.sweep.context import IN_PROCESS, INTERFACES, Operation, SweepCase, SweepContext
from kernmill_solver.warmup import warm_up
from tests.servers import run_kernmill_server

SECTIONS: dict[str, Callable[[SweepContext], Iterator[SweepCase]]] = {
    "read": files.iter_read_cases,
    "fit": training.iter_fit_cases,
    "default job": training.iter_default_job_cases,
    "predict": inference.iter_predict_cases,
    "explain": inference.iter_explain_cases,
    "model file": inference.iter_model_file_cases,
    "list": listing.iter_list_cases,
    "dashboard": dashboard.iter_page_cases,
}
# A shorter operation is mostly fixed overhead, so its ratio is left out of the ranking.
MIN_SIGNIFICANT_SECONDS = 0.25


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants, which include the server."""
    total = time.process_time() + sum(os.times()[2:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def measure_mean_seconds(operation: Operation, clock: Callable[[], float]) -> float:
    """Return the mean time by `clock` of the runs in 0.2 s of wall time.

    The first run also loads code and fills caches. It is discarded unless it takes over 0.5 s, in
    which case it is the only run.
    """
    start, wall_start = clock(), time.perf_counter()
    operation()
    if time.perf_counter() - wall_start > 0.5:
        return clock() - start
    start, deadline, run_count = clock(), time.perf_counter() + 0.2, 0
    while run_count == 0 or time.perf_counter() < deadline:
        operation()
        run_count += 1
    return (clock() - start) / run_count


def report_case(
    name: str, case: SweepCase, timer: Callable[[Operation], float]
) -> list[tuple[float, str]]:
    """Print a table row, and return the labeled ratios of its long operations."""
    peer_seconds = timer(case.peer_operation)
    seconds_by_interface = {
        interface: timer(operation) for interface, operation in case.operations.items()
    }
    cells, ratios = dict.fromkeys(INTERFACES, ""), []
    for interface, seconds in seconds_by_interface.items():
        baseline_seconds = (
            peer_seconds
            if interface == IN_PROCESS
            else seconds_by_interface.get(IN_PROCESS, peer_seconds)
        )
        cells[interface] = f"{seconds:.3g} ({seconds / baseline_seconds:.1f}×)"
        if max(baseline_seconds, seconds - 2 * MIN_SIGNIFICANT_SECONDS) >= MIN_SIGNIFICANT_SECONDS:
            ratios.append((seconds / baseline_seconds, f"{name}, {interface}"))
    row = [name, case.peer_name, f"{peer_seconds:.3g}", *cells.values()]
    print("|", " | ".join(row), "|", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument(
        "--only",
        action="append",
        help=f"run the cases whose name contains this, such as {', '.join(SECTIONS)}",
    )
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, on a busy machine")
    parser.add_argument("--setup", choices=["embedded", "production"], default="embedded")
    arguments = parser.parse_args()

    def is_selected(section: str, name: str) -> bool:
        return any(text.lower() in f"{section} {name}".lower() for text in arguments.only or [""])

    warnings.simplefilter("ignore")
    warm_up()
    clock = get_cpu_seconds if arguments.cpu else time.perf_counter
    timer = partial(measure_mean_seconds, clock=clock)
    ratios = []
    print("|", " | ".join(["Work", "Peer", "Its seconds", *INTERFACES]), "|")
    print("|---|---|" + "--:|" * (1 + len(INTERFACES)))
    with run_kernmill_server(arguments.setup) as server:
        for section, iter_cases in SECTIONS.items():
            for case in iter_cases(SweepContext(server, partial(is_selected, section))):
                ratios += report_case(f"{section.capitalize()} {case.name}", case, timer)
    print("\nThe largest ratios among long operations:\n")
    for ratio, name in sorted(ratios, reverse=True)[:12]:
        print(f"{ratio:6.1f}×  {name}")


if __name__ == "__main__":
    main()
