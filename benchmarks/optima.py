"""Check known optima through HTTP in both set-ups, and that a restart changes no prediction.

    python -m benchmarks.optima DIRECTORY

DIRECTORY contains reference/optima.json, a list of {data, spec, objective}, and those data files.
"""

import argparse
import json
import sys
from functools import cache
from pathlib import Path

from kernmill_solver.spec import JobSpec
from tests.servers import KernmillServer, expect_status, run_kernmill_server

# The reference objectives have seven significant figures.
ROUNDING_TOLERANCE = 1e-6


def list_solvers(spec: dict) -> list[str]:
    return ["auto", "smo"] if spec.get("p", JobSpec.model_fields["p"].default) > 1 else ["auto"]


def check_case(
    server: KernmillServer, dataset_id: str, case: dict, solver: str
) -> tuple[str | None, str]:
    """Return the model's id, or None if it missed the optimum, and a summary of the result."""
    spec = {"dataset": dataset_id, "evaluate": "none", "probability": False, "solver": solver}
    job = server.wait_for_job(server.submit(spec | case["spec"]))
    if job["status"] != "succeeded":
        return None, f"{job['status']}: {job['error']}"
    model = expect_status(server.http.get(f"/v1/models/{job['model']}"))
    solution, tolerance = model["solution"], model["spec"]["tolerance"]
    error = abs(solution["objective"] / case["objective"] - 1)
    is_optimal = solution["converged"] and error <= tolerance + ROUNDING_TOLERANCE
    summary = (
        f"{model['n_kernels']:4} kernels  objective {solution['objective']:<11.7g} "
        f"error {error:.1e}  gap {solution['duality_gap']:.1e}"
    )
    return model["id"] if is_optimal else None, summary


def predict_files(server: KernmillServer, paths_by_model_id: dict[str, Path]) -> list[dict]:
    results = []
    for model_id, path in paths_by_model_id.items():
        route = f"/v1/models/{model_id}/predict"
        response = server.http.post(route, params={"name": path.name}, content=path.read_bytes())
        results.append(expect_status(response))
    return results


def check_setup(setup: str, directory: Path) -> int:
    """Return the number of failures."""
    cases = json.loads((directory / "reference" / "optima.json").read_text())
    missed_count = 0
    paths_by_model_id = {}
    with run_kernmill_server(setup) as server:
        upload_once = cache(lambda path: server.upload(path.read_bytes(), path.name))
        for case_number, case in enumerate(cases, 1):
            path = directory / case["data"]
            for solver in list_solvers(case["spec"]):
                model_id, summary = check_case(server, upload_once(path), case, solver)
                status = "ok" if model_id else "FAILED"
                print(f"{setup:10} {case_number:2} {path.name:16} {solver:4} {summary}  {status}")
                if model_id:
                    paths_by_model_id[model_id] = path
                else:
                    missed_count += 1
        before = predict_files(server, paths_by_model_id)
        server.restart()
        after = predict_files(server, paths_by_model_id)
    changed_count = sum(old != new for old, new in zip(before, after, strict=True))
    print(
        f"{setup}: {missed_count} missed; "
        f"{changed_count} of {len(before)} models changed after a restart"
    )
    return missed_count + changed_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--setup", choices=["embedded", "production"], action="append")
    arguments = parser.parse_args()
    setups = arguments.setup or ["embedded", "production"]
    failure_counts = [check_setup(setup, arguments.directory) for setup in setups]
    sys.exit(any(failure_counts))


if __name__ == "__main__":
    main()
