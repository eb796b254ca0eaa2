"""The scripts in examples/, run with the `kernmill` command that the wheel installs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from hatchling.builders.wheel import WheelBuilder

import kernmill
from tests.servers import list_package_directories

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    build_directory = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(build_directory), versions=["standard"])
    pip_arguments = [
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-compile",
        "--target",
        build_directory / "lib",
    ]
    subprocess.run([sys.executable, "-m", "pip", *pip_arguments, wheel], check=True)
    return build_directory / "lib"


def list_package_files(packages):
    return {
        path.relative_to(package.parent)
        for package in packages
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_wheel_contains_every_package_file(install_directory):
    installed = list_package_files(list_installed_packages(install_directory))
    assert installed == list_package_files(list_package_directories(ROOT))


def test_wheel_installs_only_kernmill_names(install_directory):
    names = {package.name for package in list_installed_packages(install_directory)}
    suffixes = ("", "_app", "_migrations", "_solver", "_worker")
    assert names == {f"kernmill{suffix}" for suffix in suffixes}


def list_installed_packages(install_directory):
    paths = install_directory.iterdir()
    return [path for path in paths if path.name != "bin" and path.suffix != ".dist-info"]


@pytest.fixture
def run_example(install_directory, client_environment):
    path = os.pathsep.join(
        [str(install_directory / "bin"), os.path.dirname(sys.executable), os.defpath]
    )

    def run_script(name):
        env = os.environ | {"PATH": path, "PYTHONPATH": str(install_directory)}
        process = subprocess.run(
            [ROOT / "examples" / name], env=env, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_script


def test_analyst_script_serves_explainable_model(run_example):
    stdout = run_example("analyst.sh")
    assert re.search(r"column +importance\nUmsatz .*\nMonate ", stdout)
    predictions, contributions = pd.read_csv("predictions.csv"), pd.read_csv("reasons.csv")
    assert len(predictions) == 400
    assert contributions.groupby("row")["value"].sum().tolist() == pytest.approx(
        predictions["score"]
    )

    row = {"Monate": 30, "Umsatz": 98.5, "Tarif": "pro", "PLZ": "01067", "Zuletzt": "2024-06-03"}
    with kernmill.Client(key=re.search(r"km_\S+", stdout)[0]) as application:
        (explanation,) = application.explain("analyst", [row], top=1)["explanations"]
    assert (explanation["prediction"], list(explanation["contributions"])) == ("ja", ["Umsatz"])


def test_researcher_script_ranks_informative_views_first(run_example):
    stdout = run_example("researcher.sh")
    views = re.findall(r"gaussian\(.*\) on (\w+) .* \d\.\d+ to \d\.\d+\n", stdout)
    assert len(views) == 6
    assert views[0] == "fou" and set(views[-2:]) == {"zer", "mor"}
    metrics = json.loads(Path("model.json").read_text())["metrics"]
    assert metrics["method"] == "nested_cv" and "nested" in stdout
    assert set(metrics["comparisons"]) == {"uniform_weights", "best_single_view"}
    assert len(pd.read_csv("held-out.csv")) == metrics["rows"]


def test_pipeline_script_promotes_rejects_and_rolls_back(run_example, client):
    run_example("pipeline.sh")
    assert re.findall(r"\| Gate \| (\w+)", Path("summary.md").read_text()) == ["better", "worse"]
    rolled_back, promoted, first = client.history("pipeline")
    assert [move["action"] for move in (first, promoted, rolled_back)] == [
        "set",
        "promote",
        "rollback",
    ]
    assert rolled_back["model"] == first["model"] != promoted["model"]


def test_fraud_script_gates_a_rare_event_model_and_finds_the_new_channel(run_example, client):
    stdout = run_example("fraud.sh")
    model = client.model("fraud")
    assert [move["action"] for move in client.history("fraud")] == ["promote"]
    assert (model["positive_class"], model["metrics"]["time"]) == ("fraud", "date")
    assert model["decision_threshold"] < 0.5
    holdout = pd.read_csv("june.csv")
    is_flagged = pd.Series(client.predict("fraud", "june.csv")["predictions"]) == "fraud"
    assert is_flagged[holdout["outcome"] == "fraud"].mean() > 0.6 > 0.15 > is_flagged.mean()
    assert pd.read_csv("decisions.csv")["payment"].equals(pd.read_csv("july.csv")["payment"])
    drifted_columns = re.findall(r"(?m)^(\w+) +(?:number|category) +(0\.\d)", stdout)
    assert drifted_columns in ([("channel", "0.4")], [("channel", "0.5")])
