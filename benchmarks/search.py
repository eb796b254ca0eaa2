"""Compare grid searches with scikit-learn's GridSearchCV, and the kernels with each other.

    python benchmarks/search.py DIRECTORY [--data cod-rna] [--rows 300 5000] [--runs 3]

DIRECTORY contains data/NAME.libsvm.gz. The grids are Lin and Li's, with 5 folds and a final fit.
Kernmill prunes candidates early, so the test error of each selected model is also shown.
"""

import argparse
import statistics
import timeit
from functools import partial
from pathlib import Path

from papers import C_GAMMA_GRID, C_GRID, load_datasets, print_header, print_row
from sklearn.model_selection import GridSearchCV, StratifiedKFold, train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from kernmill.estimators import KernelClassifier
from kernmill_solver.common.threads import set_thread_count
from kernmill_solver.warmup import warm_up

MAX_TEST_ROWS = 20_000


def make_kernmill_search(kernel_type: str, grid: dict[str, list[float]]) -> KernelClassifier:
    search = grid | {"metric": "accuracy"}
    return KernelClassifier(kernel_type, search=search, scale="none", probability=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--data", default="cod-rna")
    parser.add_argument("--rows", type=int, nargs="+", default=[300, 5_000])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    set_thread_count(arguments.threads)
    warm_up()
    X_all, y_all = load_datasets(arguments.directory, arguments.data)
    X_all = StandardScaler().fit_transform(X_all)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    searches = {
        "GridSearchCV, Gaussian": GridSearchCV(
            SVC(), C_GAMMA_GRID, cv=folds, n_jobs=arguments.threads
        ),
        "Kernmill, Gaussian": make_kernmill_search("gaussian", C_GAMMA_GRID),
        "Kernmill, stump": make_kernmill_search("stump", C_GRID),
        "Kernmill, perceptron": make_kernmill_search("perceptron", C_GRID),
    }
    # An untimed fit starts GridSearchCV's processes and Kernmill's threads.
    X, _, y, _ = train_test_split(X_all, y_all, train_size=50, stratify=y_all, random_state=1)
    for search in searches.values():
        search.fit(X, y)
    print_header(["Rows", "Search", "Seconds", "× GridSearchCV", "× our Gaussian", "Test error, %"])
    for n_rows in arguments.rows:
        X, X_test, y, y_test = train_test_split(X_all, y_all, train_size=n_rows, random_state=0)
        medians = []
        for search in searches.values():
            timer = timeit.Timer(partial(search.fit, X, y), setup="gc.enable()")
            medians.append(statistics.median(timer.repeat(arguments.runs, number=1)))
        for (name, search), seconds in zip(searches.items(), medians, strict=True):
            error = 100 * (1 - search.score(X_test[:MAX_TEST_ROWS], y_test[:MAX_TEST_ROWS]))
            speedups = [f"{baseline_seconds / seconds:.1f}" for baseline_seconds in medians[:2]]
            print_row([f"{n_rows:,}", name, f"{seconds:.3f}", *speedups, f"{error:.2f}"])


if __name__ == "__main__":
    main()
