"""Install Kernmill as a user does, with no lock file, and take a CSV file to a prediction.

The package goes into a new virtual environment and runs outside the checkout. This script needs
only the standard library: `python tests/deployment/check_install.py --help`.
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
START_TIMEOUT_SECONDS = 600
# The first job compiles the solver.
COMMAND_TIMEOUT_SECONDS = 1800
GENERATED_TARGET = "label"
STATIC_PATHS = (
    "/",
    "/docs",
    "/openapi.json",
    "/dashboard/main.js",
    "/dashboard/vendor/swagger-ui/swagger-ui-bundle.js",
)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument(
        "--git-url", help="install from this URL, such as file:///PATH@BRANCH, and build no wheel"
    )
    parser.add_argument("--csv", type=Path, help="the file to train on; by default, generated")
    parser.add_argument("--target", help="the column of --csv to predict")
    arguments = parser.parse_args()
    if (arguments.csv is None) != (arguments.target is None):
        parser.error("--csv and --target must be given together")
    return arguments


def build_environment(directory):
    """Return the environment without settings that point at the checkout or another server."""
    excluded = ("KERNMILL_", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(excluded)}
    return environment | {"XDG_STATE_HOME": str(directory / "state")}


def run_command(directory, *command):
    print("+", *command, flush=True)
    environment = build_environment(directory)
    subprocess.run(
        command, cwd=directory, env=environment, check=True, timeout=COMMAND_TIMEOUT_SECONDS
    )


def install_package(directory, python, git_url):
    """Return the path of the installed `kernmill` command."""
    run_command(directory, python, "-m", "venv", directory / "venv")
    pip = (directory / "venv/bin/python", "-m", "pip", "--disable-pip-version-check")
    if git_url:
        requirement = f"git+{git_url.removeprefix('git+')}"
    else:
        run_command(directory, *pip, "wheel", "-q", "--no-deps", "-w", "dist", REPOSITORY_ROOT)
        (requirement,) = directory.glob("dist/*.whl")
    run_command(directory, *pip, "install", "-q", "--no-compile", requirement)
    run_command(directory, *pip, "check")
    return directory / "venv/bin/kernmill"


def generate_csv(path):
    """Write 150 rows whose label is the sign of `x`, with a margin."""
    generator = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["x", "noise", "color", GENERATED_TARGET])
        for _ in range(150):
            x = generator.choice([-1, 1]) * generator.uniform(1, 3)
            color = generator.choice(["red", "blue"])
            writer.writerow([x, generator.random(), color, "high" if x > 0 else "low"])
    return path


def read_column(path, name):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [row[name] for row in csv.DictReader(file)]


@contextmanager
def run_server(directory, kernmill):
    """Yield the URL of `kernmill serve`. Print its log if the block fails."""
    log_path = directory / "serve.log"
    with log_path.open("w") as log:
        command, environment = [kernmill, "serve", "--port", "0"], build_environment(directory)
        server = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while "Ready to predict" not in (output := log_path.read_text()):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit("kernmill serve did not become ready.")
            time.sleep(0.2)
        yield re.search(r"Kernmill is at (http://[\d.:]+)", output)[1]
    except BaseException:
        print(log_path.read_text(), file=sys.stderr)
        raise
    finally:
        server.terminate()
        try:
            server.wait(60)
        finally:
            server.kill()
    if server.returncode != 0:
        sys.exit(f"kernmill serve exited with status {server.returncode}.")


def main():
    arguments = parse_arguments()
    python = os.path.abspath(arguments.python) if os.sep in arguments.python else arguments.python
    with tempfile.TemporaryDirectory(prefix="kernmill-install-") as name:
        directory = Path(name)
        data_path = (arguments.csv or generate_csv(directory / "data.csv")).resolve()
        target = arguments.target or GENERATED_TARGET
        kernmill = install_package(directory, python, arguments.git_url)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with run_server(directory, kernmill) as url:
            for path in STATIC_PATHS:
                opener.open(url + path, timeout=60).close()
            run_command(directory, kernmill, "train", data_path, "--target", target, "--alias", "m")
            run_command(directory, kernmill, "predict", "m", data_path, "--output", "output.csv")
        expected = read_column(data_path, target)
        predicted = read_column(directory / "output.csv", "prediction")
    if len(predicted) != len(expected):
        sys.exit(f"There are {len(predicted)} predictions for {len(expected)} rows.")
    match_count = sum(map(str.__eq__, predicted, expected))
    print(json.dumps({"rows": len(expected), "predictions_equal_to_target": match_count}))
    if arguments.csv is None and match_count != len(expected):
        sys.exit("The model misclassifies rows of the separable generated data.")


if __name__ == "__main__":
    main()
