"""Compare the default job's test error and time with CatBoost's and LightGBM's at their defaults.

    python -m benchmarks.accuracy DIRECTORY [--only NAME ...] [--large] [--evaluate] [--no-peers]
    python -m benchmarks.accuracy --generate 1000000

DIRECTORY holds suite.tsv, and NAME.train.csv.gz and NAME.test.csv.gz for each of its rows. The
error is RMSE for regression, 1 − ROC AUC for two classes, and log loss for more. Every learner
uses all cores. The output is Markdown.
"""

import argparse
import csv
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

from benchmarks.papers import print_header, print_row
from benchmarks.timing import read_peak_megabytes
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.readers import read_table
from kernmill_solver.spec import parse_spec
from kernmill_solver.warmup import warm_up

METRIC_BY_TASK = {"regression": "rmse", "binary": "roc_auc", "multiclass": "log_loss"}
GENERATED_TEST_ROWS = 50_000
RECORDED_FIELDS = ("catboost_error", "catboost_cpu_seconds", "lightgbm_error")


@dataclass(frozen=True)
class SuiteTable:
    """A table's files, and CatBoost's figures as suite.tsv records them."""

    name: str
    target: str
    task: str
    train_path: Path
    test_path: Path
    recorded: dict[str, str]

    def read_frames(self) -> list[pd.DataFrame]:
        read_frame = pd.read_parquet if self.train_path.suffix == ".parquet" else pd.read_csv
        return [read_frame(path) for path in (self.train_path, self.test_path)]

    def compute_error(self, y_true: pd.Series, outputs: np.ndarray, labels: list[Any]) -> float:
        """Score predicted values, or the probabilities of `labels`."""
        if self.task == "regression":
            return float(root_mean_squared_error(y_true, outputs))
        indices = [labels.index(label) for label in y_true]
        if self.task == "binary":
            return 1 - float(roc_auc_score(indices, outputs[:, 1]))
        return float(log_loss(indices, outputs, labels=range(len(labels))))


@dataclass
class Measurement:
    error: float = np.nan
    seconds: float = np.nan
    cpu_seconds: float = np.nan

    @contextmanager
    def measure_time(self) -> Iterator[None]:
        start, cpu_start = time.perf_counter(), time.process_time()
        yield
        self.seconds, self.cpu_seconds = (
            time.perf_counter() - start,
            time.process_time() - cpu_start,
        )


def measure_kernmill(table: SuiteTable, evaluate: str) -> tuple[Measurement, dict[str, Any]]:
    """Train the default job, and also return the model's description."""
    data, result = read_table(table.train_path, name=table.train_path.name), Measurement()
    task = "regression" if table.task == "regression" else "classification"
    spec = {"dataset": "train", "target": table.target, "task": task, "evaluate": evaluate}
    with result.measure_time():
        model = train_model(parse_spec(spec), lambda _: data)
    test = read_table(table.test_path, name=table.test_path.name, schema=model.schema)
    prediction = model.predict(test)
    outputs = prediction.predictions if task == "regression" else prediction.probabilities
    y_true = table.read_frames()[1][table.target]
    result.error = table.compute_error(y_true, outputs, model.metadata.labels)
    return result, model.describe()


def create_catboost(task: str, categorical: list[str]) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    learner_class = CatBoostRegressor if task == "regression" else CatBoostClassifier
    return learner_class(verbose=0, allow_writing_files=False, cat_features=categorical)


def create_lightgbm(task: str, categorical: list[str]) -> Any:
    from lightgbm import LGBMClassifier, LGBMRegressor

    return (LGBMRegressor if task == "regression" else LGBMClassifier)(verbose=-1)


def encode_for_peers(features: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the features with text as categories, and the names of those."""
    X = features.copy()
    X.columns = [f"x{index}" for index in range(X.shape[1])]  # LightGBM rejects some characters.
    categorical = [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]
    X[categorical] = X[categorical].fillna("missing").astype(str).astype("category")
    return X, categorical


def measure_peer(table: SuiteTable, create_learner: Callable[[str, list[str]], Any]) -> Measurement:
    train, test = table.read_frames()
    X, categorical = encode_for_peers(pd.concat([train, test]).drop(columns=table.target))
    learner, result = create_learner(table.task, categorical), Measurement()
    with result.measure_time():
        learner.fit(X[: len(train)], train[table.target])
    predict = learner.predict if table.task == "regression" else learner.predict_proba
    labels = [] if table.task == "regression" else list(learner.classes_)
    result.error = table.compute_error(test[table.target], predict(X[len(train) :]), labels)
    return result


def read_suite(directory: Path) -> list[SuiteTable]:
    with (directory / "suite.tsv").open() as file:
        return [
            SuiteTable(
                row["name"],
                row["target"],
                row["task"],
                *(directory / f"{row['name']}.{part}.csv.gz" for part in ("train", "test")),
                recorded=row,
            )
            for row in csv.DictReader(file, delimiter="\t")
        ]


def make_interaction_data(n_rows: int, rng: np.random.Generator) -> pd.DataFrame:
    """Generate 20 normal columns, of which 10 determine the odds of a binary target `y`."""
    X = rng.normal(size=(n_rows, 20))
    x = X.T
    logits = x[0] * x[1] + np.sin(2 * x[2]) + (x[3] > 0.5) * x[4] + np.abs(x[5]) - 0.8
    logits += 0.5 * x[6] * np.tanh(x[7] + x[8]) + 0.3 * x[9]
    y = 2 * logits + rng.logistic(size=n_rows) > 0
    return pd.DataFrame(X).add_prefix("x").assign(y=y.astype(int))


def write_generated_table(n_rows: int, directory: Path) -> SuiteTable:
    rng, paths = np.random.default_rng(0), [directory / "train.parquet", directory / "test.parquet"]
    for path, size in zip(paths, (n_rows, GENERATED_TEST_ROWS), strict=True):
        make_interaction_data(size, rng).to_parquet(path)
    return SuiteTable(f"generated, {n_rows:,} × 20", "y", "binary", *paths, recorded={})


def describe_interval(table: SuiteTable, metrics: dict[str, Any], test_error: float) -> str:
    """Say whether the reported interval contains the test error, whose own noise it omits."""
    low, high = metrics["scores"][METRIC_BY_TASK[table.task]]["interval"]
    if table.task == "binary":
        low, high = 1 - high, 1 - low
    widening = np.sqrt(1 + metrics["rows"] / len(table.read_frames()[1]))
    distance = abs(test_error - (low + high) / 2) / ((high - low) / 2)
    verdict = "inside" if distance <= 1 else "outside"
    if 1 < distance <= widening:
        verdict = "within the test rows' noise"
    return f"{low:.4g} to {high:.4g}: {verdict}"


def print_comparison(tables: list[SuiteTable], evaluate: bool, run_peers: bool) -> None:
    header = ["Table", "Error", "÷ CatBoost's", "LightGBM ÷ CatBoost", "Seconds", "CatBoost's"]
    print_header([*header, "CPU time ÷ CatBoost's", "Model", *["Reported 95% interval"] * evaluate])
    ratios = []
    for table in tables:
        ours, model = measure_kernmill(table, "cv" if evaluate else "none")
        if table is tables[-1]:
            peak_megabytes = read_peak_megabytes()
        if run_peers:
            catboost = measure_peer(table, create_catboost)
            lightgbm = measure_peer(table, create_lightgbm)
        else:
            recorded = {name: float(table.recorded.get(name, "nan")) for name in RECORDED_FIELDS}
            catboost = Measurement(
                recorded["catboost_error"], np.nan, recorded["catboost_cpu_seconds"]
            )
            lightgbm = Measurement(recorded["lightgbm_error"])
        error_ratios = ours.error / catboost.error, lightgbm.error / catboost.error
        ratios.append((*error_ratios, ours.cpu_seconds / catboost.cpu_seconds))
        spec = model["spec"]
        kind = "learned scales" if spec["kernels"][0].get("scales") else "no scales"
        cells = [table.name, f"{ours.error:.5g}", *(f"{ratio:.3f}" for ratio in error_ratios)]
        cells += [f"{ours.seconds:.1f}", f"{catboost.seconds:.1f}", f"{ratios[-1][2]:.2f}"]
        cells.append(f"{spec['loss']}, {kind}, {spec['centers']} centers")
        if evaluate:
            cells.append(describe_interval(table, model["metrics"], ours.error))
        print_row(cells)
    means = [
        f"{np.exp(statistics.fmean(np.log(values))):.3f}" for values in zip(*ratios, strict=True)
    ]
    print_row(["Geometric mean", "", *means[:2], "", "", means[2], ""])
    print(f"\nPeak memory before the last table's peers ran: {peak_megabytes or np.nan:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--generate", type=int, metavar="ROWS", help="use a generated table")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--large", action="store_true", help="run the tables named *-large")
    parser.add_argument("--evaluate", action="store_true", help="include cross-validation")
    parser.add_argument("--no-peers", action="store_true", help="use the figures in suite.tsv")
    arguments = parser.parse_args()
    if (arguments.directory is None) == (arguments.generate is None):
        parser.error("provide either a directory or --generate")
    warm_up()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.generate:
            tables = [write_generated_table(arguments.generate, Path(directory))]
        else:
            tables = read_suite(arguments.directory)
            names = arguments.only or [
                table.name for table in tables if table.name.endswith("-large") == arguments.large
            ]
            tables = [table for table in tables if table.name in names]
        print_comparison(tables, arguments.evaluate, not arguments.no_peers)


if __name__ == "__main__":
    main()
