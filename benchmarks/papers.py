"""Reproduce the error rates of Lin and Li (2008) and SMO-MKL, next to the published figures.

    python benchmarks/papers.py DIRECTORY [--repeats 100] [--table lin-li] [--methods stump default]

DIRECTORY contains data/NAME.libsvm.gz, reference/lin_li_tables.tsv and
reference/smo_mkl_table1.tsv. The output is Markdown. A * marks a difference of more than three
standard errors.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_svmlight_files
from sklearn.model_selection import KFold, train_test_split

from kernmill.estimators import KernelClassifier
from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.evaluation.adaboost import fit_predict_adaboost
from kernmill_solver.model_selection.splits import make_kfold_splits
from kernmill_solver.targets.targets import Targets

GENERATED_DATASETS = [
    f"{name}norm{noise}" for name in ("two", "three", "ring") for noise in ("", "-n")
]
RANDOM_SPLIT_DATASETS = ["australian", "breast", "heart", "ionosphere", "sonar", "votes84"]
FIXED_SPLIT_DATASETS = ["a1a", "splice", "svmguide1", "w1a"]
PUBLISHED_METHOD_NAMES = {
    "stump": "SVM-Stump",
    "perceptron": "SVM-Perc",
    "laplacian": "SVM-Dec",
    "gaussian": "SVM-Gauss",
    "adaboost": "AdaBoost-Stump",
}
METHODS = [*PUBLISHED_METHOD_NAMES, "default"]
C_GRID = {"C": [2.0**k for k in range(-17, 4, 2)]}
C_GAMMA_GRID = {
    "C": [2.0**k for k in range(-5, 16, 2)],
    "gamma": [2.0**k for k in range(-15, 4, 2)],
}

MKL_DATASETS = ["australian", "ionosphere", "liver", "sonar"]
MKL_NORMS = [1.1, 1.33, 1.66, 2.0, 2.33, 2.66, 3.0]
MKL_GAMMAS = [0.5 / bandwidth**2 for bandwidth in (0.5, 1, 2, 5, 7, 10, 12, 15, 17, 20)]
MKL_KERNELS: list[dict[str, Any]] = [
    {"type": "gaussian", "gamma": MKL_GAMMAS},
    {"type": "polynomial", "degree": [1, 2, 3], "gamma": 1, "coef0": 1},
]
MKL_PARAMETERS: dict[str, Any] = {
    "kernels": [
        kernel | {"columns": columns} for columns in ("all", "each") for kernel in MKL_KERNELS
    ],
    "C": 100,
    "rho": 1,
    "scale": "standard",
    "normalize": "trace",
    "probability": False,
}
# A kernel counts as selected if its weight exceeds this fraction of the largest weight.
SELECTION_THRESHOLD = 1e-3


def load_datasets(directory: Path, *names: str) -> list[np.ndarray]:
    """Return the dense `X` and the `y` of each named file, in one flat list."""
    paths = [str(directory / "data" / f"{name}.libsvm.gz") for name in names]
    arrays = load_svmlight_files(paths, zero_based=False)
    return [array if isinstance(array, np.ndarray) else array.toarray() for array in arrays]


def read_reference(directory: Path, file_name: str) -> list[dict[str, str]]:
    with (directory / "reference" / file_name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def make_breiman_data(
    name: str, n_rows: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Generate Breiman's twonorm, threenorm or ringnorm, with 20 features."""
    y = rng.choice([-1, 1], n_rows)
    noise = rng.normal(size=(n_rows, 20))
    is_positive, shift = y[:, None] > 0, 2 / np.sqrt(20)
    if name.startswith("two"):
        return noise + shift * y[:, None], y
    if name.startswith("three"):
        centers = np.where(is_positive, rng.choice([-1, 1], (n_rows, 1)), np.tile([1, -1], 10))
        return noise + shift * centers, y
    return np.where(is_positive, 2 * noise, noise + shift / 2), y


def iter_splits(directory: Path, name: str, n_repeats: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield `X_train, X_test, y_train, y_test` according to Lin and Li's protocol."""
    if name in FIXED_SPLIT_DATASETS:
        X, y, X_test, y_test = load_datasets(directory, name, f"{name}.test")
        yield X, X_test, y, y_test
    elif name in RANDOM_SPLIT_DATASETS:
        X, y = load_datasets(directory, name)
        for seed in range(n_repeats):
            yield train_test_split(X, y, train_size=0.6, random_state=seed)
    else:
        for seed in range(n_repeats):
            rng = np.random.default_rng(seed)
            X, y = make_breiman_data(name, 300, rng)
            X_test, y_test = make_breiman_data(name, 3_000, rng)
            if name.endswith("-n"):  # Flip 10% of the training labels.
                y[rng.choice(len(y), len(y) // 10, replace=False)] *= -1
            yield X, X_test, y, y_test


def fit_predict(method: str, X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    if method == "adaboost":
        classes, codes = np.unique(y, return_inverse=True)
        targets = Targets("classification", codes, 2, np.ones(len(y)))
        folds = make_kfold_splits(targets, 5, seed=0)
        return classes[
            fit_predict_adaboost(X, targets, X_test, folds, 1_500, ExecutionContext()).predicted
        ]
    parameters: dict[str, Any] = {}
    if method != "default":
        grid = C_GAMMA_GRID if method in ("laplacian", "gaussian") else C_GRID
        parameters = {"kernels": method, "scale": "minmax", "search": grid | {"metric": "accuracy"}}
    return KernelClassifier(probability=False, **parameters).fit(X, y).predict(X_test)


def measure_test_error(
    directory: Path, name: str, method: str, n_repeats: int
) -> tuple[float, float, float]:
    """Return the mean error in percent, its standard error over repeats, and the binomial one."""
    errors = []
    for X, X_test, y, y_test in iter_splits(directory, name, n_repeats):
        errors.append(100 * np.mean(fit_predict(method, X, y, X_test) != y_test))
    mean = float(np.mean(errors))
    repeat_stderr = float(np.std(errors, ddof=1) / len(errors) ** 0.5) if len(errors) > 1 else 0.0
    binomial_stderr = (mean * (100 - mean) / len(y_test)) ** 0.5
    return mean, repeat_stderr, binomial_stderr


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(cells: list[str]) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))


def format_significance(difference: float, stderr: float) -> str:
    return " *" if abs(difference) > 3 * stderr else ""


def print_lin_li_table(
    directory: Path, names: list[str], methods: list[str], n_repeats: int
) -> None:
    published = {
        (row["dataset"], row["method"]): (float(row["test_error_pct"]), float(row["std_err"] or 0))
        for row in read_reference(directory, "lin_li_tables.tsv")
    }
    print(f"\nTest error in percent over {n_repeats} repeats: ours ± standard error (published)\n")
    print_header(["Data", *methods])
    errors_by_method: dict[str, list[float]] = {method: [] for method in methods}
    for name in names:
        cells = [name]
        for method in methods:
            mean, stderr, binomial_stderr = measure_test_error(directory, name, method, n_repeats)
            errors_by_method[method].append(mean)
            cell = f"{mean:.2f} ± {stderr:.2f}" if stderr else f"{mean:.2f}"
            if method in PUBLISHED_METHOD_NAMES:
                published_mean, published_stderr = published[name, PUBLISHED_METHOD_NAMES[method]]
                total_stderr = np.hypot(stderr, published_stderr) if stderr else binomial_stderr
                cell += f" ({published_mean:g})"
                cell += format_significance(mean - published_mean, total_stderr)
            cells.append(cell)
        print_row(cells)
    cells = ["Mean"]
    for method in methods:
        cell = f"{np.mean(errors_by_method[method]):.2f}"
        if method in PUBLISHED_METHOD_NAMES:
            published_errors = [
                published[name, PUBLISHED_METHOD_NAMES[method]][0] for name in names
            ]
            cell += f" ({np.mean(published_errors):.2f})"
        cells.append(cell)
    print_row(cells)


def evaluate_mkl(
    X: np.ndarray, y: np.ndarray, p: float, n_repeats: int, solver: str
) -> dict[str, list[float]]:
    """Return each fold's accuracy and selected kernel count, by the reference's column name."""
    results: dict[str, list[float]] = {"smo_acc": [], "smo_kernels": []}
    for seed in range(n_repeats):
        for train_rows, test_rows in KFold(shuffle=True, random_state=seed).split(X):
            model = KernelClassifier(p=p, solver=solver, **MKL_PARAMETERS)
            weights = model.fit(X[train_rows], y[train_rows]).kernel_weights_
            results["smo_acc"].append(100 * model.score(X[test_rows], y[test_rows]))
            results["smo_kernels"].append(np.sum(weights > SELECTION_THRESHOLD * weights.max()))
    return results


def print_smo_mkl_table(directory: Path, names: list[str], n_repeats: int, solver: str) -> None:
    published = {
        (row["dataset"], float(row["p"])): row
        for row in read_reference(directory, "smo_mkl_table1.tsv")
    }
    print(f"\nMean ± deviation over {n_repeats} × 5 folds: ours (published)\n")
    print_header(["Data", "p", "Accuracy, %", "Kernels selected"])
    for name in names:
        X, y = load_datasets(directory, name)
        for p in MKL_NORMS:
            cells = [name, f"{p:g}"]
            for column, values in evaluate_mkl(X, y, p, n_repeats, solver).items():
                mean, std = float(np.mean(values)), float(np.std(values))
                published_mean = float(published[name, p][column])
                published_std = float(published[name, p][f"{column}_sd"])
                stderr = np.hypot(std, published_std) / 5**0.5
                cells.append(
                    f"{mean:.1f} ± {std:.1f} ({published_mean:g} ± {published_std:g})"
                    + format_significance(mean - published_mean, stderr)
                )
            print_row(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--repeats", type=int, default=100, help="random splits for Lin and Li")
    parser.add_argument("--mkl-repeats", type=int, default=1, help="5-fold runs for SMO-MKL")
    parser.add_argument("--table", choices=["lin-li", "smo-mkl"], help="default: both")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--data", nargs="+", help="dataset names; default: all")
    parser.add_argument("--solver", choices=["smo", "auto"], default="smo")
    arguments = parser.parse_args()

    def select_datasets(names: list[str]) -> list[str]:
        return [name for name in names if not arguments.data or name in arguments.data]

    names = select_datasets(GENERATED_DATASETS + RANDOM_SPLIT_DATASETS + FIXED_SPLIT_DATASETS)
    if names and arguments.table != "smo-mkl":
        print_lin_li_table(arguments.directory, names, arguments.methods, arguments.repeats)
    names = select_datasets(MKL_DATASETS)
    if names and arguments.table != "lin-li":
        print_smo_mkl_table(arguments.directory, names, arguments.mkl_repeats, arguments.solver)


if __name__ == "__main__":
    main()
