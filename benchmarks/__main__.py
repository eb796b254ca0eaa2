"""Compare Kernmill with other solvers: time, peak memory, objective and float64 duality gap.

python -m benchmarks --quick
python -m benchmarks --data DIRECTORY [--only TEXT] [--limit SECONDS] [--plots DIRECTORY]
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

from scipy import sparse

from benchmarks import workloads
from benchmarks.duality_gap import verify_solutions
from benchmarks.timing import PREDICTION_ROW_COUNT, TimingResult, measure_solver
from benchmarks.workloads import Workload

LONG_TIMEOUT_SECONDS = 600
MAX_DENSE_CELLS = 2e8
GEOMETRIC_MEAN_TARGET = 10
# A faster fit is mostly fixed overhead, so no target applies to it.
MIN_TARGET_SECONDS = 0.02


def _verify_results(workload: Workload, X: Any, y: Any, results: list[TimingResult]) -> None:
    """Replace each result's dual solution with its recomputed objective and duality gap."""
    duals = [result.dual for result in results if result.dual is not None]
    if not duals:
        return
    verified = verify_solutions(workload.spec, X, y, duals)
    results_with_dual = [result for result in results if result.dual is not None]
    for result, (objective, gap) in zip(results_with_dual, verified, strict=True):
        result.objective, result.gap, result.dual = objective, gap, None


def _measure_baselines(
    workload: Workload, X: Any, y: Any, data_directory: Path | None, timeout_seconds: float
) -> list[TimingResult]:
    if workload.reference is not None:
        reference = workload.reference
        X, y = reference.data.load(data_directory, is_regression=False)
        result = measure_solver("Kernmill", reference.spec, X, y, False, LONG_TIMEOUT_SECONDS)
        result.solver_name = reference.name
        return [result]
    peers = list(workload.peers)
    if "oneDAL" in peers and sparse.issparse(X) and math.prod(X.shape) < MAX_DENSE_CELLS:
        peers.insert(1, "oneDAL, dense")
    results: list[TimingResult] = []
    for peer in peers:
        # The first peer is expected to be the fastest, so it must be allowed to finish.
        timeout = timeout_seconds if results else LONG_TIMEOUT_SECONDS
        results.append(measure_solver(peer, workload.spec, X, y, workload.time_prediction, timeout))
    return results


def run_workload(
    workload: Workload, data_directory: Path | None, timeout_seconds: float
) -> tuple[list[TimingResult], list[TimingResult]]:
    """Return Kernmill's results and the baselines' results.

    Kernmill's `tolerance` is the duality gap that the fastest peer reached.
    """
    X, y = workload.data.load(data_directory, workload.is_regression)
    spec = workload.spec
    baselines = _measure_baselines(workload, X, y, data_directory, timeout_seconds)
    has_peer_dual = workload.reference is None and any(result.dual for result in baselines)
    if has_peer_dual:
        _verify_results(workload, X, y, baselines)
        fastest_gap = _select_fastest(baselines).gap
        assert fastest_gap is not None
        spec = spec | {"tolerance": max(fastest_gap, 1e-9)}
    solver_names = ["Kernmill", "Kernmill, smo"] if workload.time_smo else ["Kernmill"]
    results = [
        measure_solver(name, spec, X, y, workload.time_prediction, LONG_TIMEOUT_SECONDS)
        for name in solver_names
    ]
    if has_peer_dual:
        _verify_results(workload, X, y, results)
    return results, baselines


def _select_fastest(results: list[TimingResult]) -> TimingResult:
    return min(results, key=lambda result: (result.timed_out, result.seconds))


def _format_row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def _print_details(workload: Workload, results: list[TimingResult]) -> None:
    for result in results:
        seconds = f">{result.seconds:g}" if result.timed_out else f"{result.seconds:.3g}"
        columns = (
            (result.peak_megabytes, ".0f"),
            (result.objective, ".7g"),
            (result.gap, ".1e"),
            (result.support_vector_count, "d"),
            (result.predict_seconds, ".3g"),
        )
        cells = ["" if value is None else format(value, spec) for value, spec in columns]
        print(_format_row(workload.name, result.solver_name, seconds, *cells), flush=True)


def _format_target(speedup: float, target: float | None) -> tuple[str, str]:
    if target is None:
        return "", ""
    return f"{target}×", "met" if speedup >= target else "**missed**"


def _format_summary(
    workload: Workload, results: list[TimingResult], baselines: list[TimingResult]
) -> list[str]:
    """Return a summary row for the fit, and for the SMO fit and prediction if they were timed."""

    def format_comparison(
        name: str, seconds: float, baseline: str, baseline_seconds: float, target: float | None
    ) -> str:
        speedup = baseline_seconds / seconds
        is_cost_ratio = workload.reference is not None or baseline == "boosted trees"
        ratio = f"{1 / speedup:.1f}× the time" if is_cost_ratio else f"{speedup:.1f}×"
        target_cells = _format_target(speedup, target if seconds > MIN_TARGET_SECONDS else None)
        cells = (name, f"{seconds:.3g}", baseline, f"{baseline_seconds:.3g}", ratio)
        return _format_row(*cells, *target_cells)

    fastest = _select_fastest(baselines)
    fit_baseline = (fastest.solver_name, fastest.seconds)
    rows = [
        format_comparison(workload.name, results[0].seconds, *fit_baseline, workload.target_speedup)
    ]
    if workload.time_smo:
        name = f"{workload.name}, `smo`"
        rows.append(format_comparison(name, results[1].seconds, *fit_baseline, None))
    fastest = min(baselines, key=lambda result: result.predict_seconds or math.inf)
    if results[0].predict_seconds and fastest.predict_seconds:
        name = f"{workload.name}, predict {PREDICTION_ROW_COUNT:,}"
        predict_baseline = (fastest.solver_name, fastest.predict_seconds)
        rows.append(format_comparison(name, results[0].predict_seconds, *predict_baseline, None))
    return rows


def _format_geometric_mean(speedups: list[float]) -> str:
    mean = statistics.geometric_mean(speedups)
    name = f"Geometric mean of these fits of over {1000 * MIN_TARGET_SECONDS:.0f} ms"
    target_cells = _format_target(mean, GEOMETRIC_MEAN_TARGET)
    return _format_row(name, "", "", "", f"{mean:.1f}×", *target_cells)


def _plot_scaling(data_directory: Path, timeout_seconds: float, output_directory: Path) -> None:
    import matplotlib.pyplot as plt

    titles = {"rows": "cod-rna, one Gaussian", "kernels": "Sonar, 166 rows, p = 1.33"}
    for axis_name, series in workloads.build_scaling_series().items():
        points_by_solver: dict[str, list[tuple[int, float]]] = {}
        for size, workload in series:
            results, baselines = run_workload(workload, data_directory, timeout_seconds)
            _print_details(workload, results + baselines)
            for result in results + baselines:
                if not result.timed_out:
                    points = points_by_solver.setdefault(result.solver_name, [])
                    points.append((size, result.seconds))
        figure, axes = plt.subplots(figsize=(5.2, 3.6), layout="constrained")
        for solver_name, points in points_by_solver.items():
            axes.loglog(*zip(*points, strict=True), marker="o", label=solver_name)
        axes.set(xlabel=axis_name, ylabel="seconds", title=titles[axis_name])
        axes.set_xticks([size for size, _ in series], [f"{size:,}" for size, _ in series])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(output_directory / f"time-by-{axis_name}.png", dpi=130)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__.splitlines()[0]
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="a directory of NAME.libsvm.gz files")
    source.add_argument("--quick", action="store_true", help="about a minute, on generated data")
    parser.add_argument(
        "--only", action="append", help="run the workloads or sections whose name contains this"
    )
    parser.add_argument(
        "--limit", type=float, default=8, help="timeout in seconds for each peer after the first"
    )
    parser.add_argument(
        "--plots", type=Path, help="instead, plot time against rows and kernels in this directory"
    )
    return parser.parse_args()


def main() -> None:
    arguments = _parse_arguments()
    print("| Workload | Solver | Seconds | Peak MB | Objective | Gap | Vectors | Predict, s |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    if arguments.plots and arguments.data:
        _plot_scaling(arguments.data, arguments.limit, arguments.plots)
        return
    suite = workloads.build_quick_suite() if arguments.quick else workloads.build_full_suite()
    summary_rows: list[str] = []
    for section, section_workloads in suite.items():
        rows: list[str] = []
        speedups: list[float] = []
        for workload in section_workloads:
            if not any(text in f"{section} {workload.name}" for text in arguments.only or [""]):
                continue
            results, baselines = run_workload(workload, arguments.data, arguments.limit)
            _print_details(workload, results + baselines)
            rows += _format_summary(workload, results, baselines)
            if results[0].seconds > MIN_TARGET_SECONDS:
                speedups.append(_select_fastest(baselines).seconds / results[0].seconds)
        if section == "One kernel" and speedups:
            rows.append(_format_geometric_mean(speedups))
        if rows:
            summary_rows += [f"| **{section}** | | | | | | |", *rows]
    print("\n| Workload | Ours, s | Against | Theirs, s | Ratio | Target | |")
    print("|---|--:|---|--:|--:|--:|---|")
    print("\n".join(summary_rows))


if __name__ == "__main__":
    main()
