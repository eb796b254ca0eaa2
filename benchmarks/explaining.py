"""Compare explanations with predictions for additive models, and with KernelSHAP for others.

python benchmarks/explaining.py [--cpu] [NAME...]

The name `shap` selects the comparison with KernelSHAP.
"""

import argparse
import io
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import shap
from scipy import sparse
from scipy.special import roots_legendre

from kernmill import KernelClassifier, KernelRegressor, LocalModel, load
from kernmill_solver.model.explanation_data import draw_sample
from kernmill_solver.warmup import warm_up

TEST_ROW_COUNT = 10_000
SHAP_ROW_COUNT = 2
LAPLACIAN_GAMMA, GAUSSIAN_GAMMA = 0.05, 0.03
# The default job's form of model.
KERNEL_SUM = [
    {"type": "laplacian", "gamma": LAPLACIAN_GAMMA, "weight": 1},
    {"type": "gaussian", "gamma": GAUSSIAN_GAMMA, "weight": 1},
    {"type": "stump", "weight": 0.05},
    {"type": "linear", "weight": 0.05},
]


def make_numeric_data(n_train_rows: int, n_features: int = 20) -> tuple[Any, np.ndarray]:
    """Return features and a continuous target, with `TEST_ROW_COUNT` more rows at the end."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_train_rows + TEST_ROW_COUNT, n_features))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] ** 2 + np.abs(X[:, 2]) + rng.normal(size=len(X))


def make_mixed_data(n_train_rows: int) -> tuple[Any, np.ndarray]:
    """Return ten numeric columns with missing values and five categorical ones of 12 levels."""
    X, y = make_numeric_data(n_train_rows, 15)
    frame = pd.DataFrame(np.where(X[:, ::-1] > 2, np.nan, X)[:, :10]).add_prefix("x")
    categories = {f"c{j}": pd.qcut(X[:, j], 12, list("abcdefghijkl")) for j in range(10, 15)}
    return frame.assign(**categories), y


def make_sparse_data(n_train_rows: int) -> tuple[Any, np.ndarray]:
    shape = (n_train_rows + TEST_ROW_COUNT, 20_000)
    X = sparse.random_array(shape, density=0.0025, rng=0, format="csr")
    return X, X @ np.random.default_rng(0).normal(size=X.shape[1])


def iter_cases() -> Iterator[tuple[str, Any, int, Callable[[], tuple[Any, np.ndarray]]]]:
    """Yield each case's name, kernels, class count (0 for regression) and data factory."""
    stumps = {"type": "stump", "columns": "each"}
    gaussians = {"type": "gaussian", "columns": "each", "gamma": [0.1, 0.5, 2, 8]}
    large_bank = {"type": "gaussian", "columns": "each", "gamma": np.geomspace(0.01, 10, 5000)}
    yield "stump, 20 columns", "stump", 2, partial(make_numeric_data, 10_000)
    yield "stump, regression", "stump", 0, partial(make_numeric_data, 5000)
    yield "stump, 10 classes", "stump", 10, partial(make_numeric_data, 3000)
    yield "stump, 100 classes", "stump", 100, partial(make_numeric_data, 1000, 10)
    yield "stump, categories and gaps", "stump", 2, partial(make_mixed_data, 3000)
    yield "a stump on each of 200 columns", stumps, 2, partial(make_numeric_data, 1000, 200)
    yield "linear, 20 columns", "linear", 2, partial(make_numeric_data, 2000)
    yield "linear, 10 classes", "linear", 10, partial(make_numeric_data, 2000)
    yield "linear, 26 classes", "linear", 26, partial(make_numeric_data, 2000)
    yield "linear, 20,000 sparse columns", "linear", 2, partial(make_sparse_data, 2000)
    yield "stump, 20,000 sparse columns", "stump", 2, partial(make_sparse_data, 1000)
    yield "4 Gaussians on each of 20 columns", gaussians, 2, partial(make_numeric_data, 1000)
    yield "the same, 5 classes", gaussians, 5, partial(make_numeric_data, 500)
    yield "100,000 Gaussians on single columns", large_bank, 2, partial(make_numeric_data, 150)


def fit_and_reload(kernels: Any, n_classes: int, X: Any, y: np.ndarray) -> LocalModel:
    """Fit a model, save it, and load it as a user loads a model file."""
    estimator: Any
    if n_classes:
        labels = pd.qcut(y, n_classes, labels=False)
        estimator = KernelClassifier(kernels, C=0.1, probability=False).fit(X, labels)
    else:
        estimator = KernelRegressor(kernels, C=0.1).fit(X, y)
    return reload_model(estimator)


def reload_model(estimator: Any) -> LocalModel:
    file = io.BytesIO()
    estimator.model_.save(file)
    return load(file)


def measure_min_seconds(calls: list[Callable[[], Any]], timer: Callable[[], float]) -> np.ndarray:
    """Return each call's minimum time over interleaved rounds: at least three, and one second."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or np.sum(rounds) < 1:
        rounds.append([timeit.timeit(call, timer=timer, number=1) for call in calls])
    return np.min(rounds, axis=0)


def report_case(name: str, model: LocalModel, X_test: Any, timer: Callable[[], float]) -> None:
    predict_seconds, explain_seconds = measure_min_seconds(
        [lambda: model.predict(X_test), lambda: model.explain(X_test)], timer
    )
    explanation = model.explain(X_test)
    scores = model.predict(X_test).scores.reshape(TEST_ROW_COUNT, -1).max(axis=1)
    totals = explanation.base + explanation.contributions.sum(axis=1)
    relative_error = np.abs(totals - scores).max() / np.abs(scores).max()
    print(
        f"| {name} | {1000 * predict_seconds:.1f} | {1000 * explain_seconds:.1f} | "
        f"{explain_seconds / predict_seconds:.2f}× | {relative_error:.0e} |"
    )


def compute_reference_values(
    model: LocalModel, row: np.ndarray, background: np.ndarray
) -> np.ndarray:
    """Return the Shapley values of a `KERNEL_SUM` model for independent columns, in NumPy."""
    machine = model.predictor.machine
    support, beta = machine.support, machine.coefficients.toarray()[0]
    coefficients = np.outer(model.catalog.arrays["weight"], beta)

    def compute_terms(x: np.ndarray) -> np.ndarray:
        distances = np.abs(x - support)
        factors = np.exp([-LAPLACIAN_GAMMA * distances, -GAUSSIAN_GAMMA * distances**2])
        return np.array([*factors, -distances, x * support])

    means = sum(map(compute_terms, background)) / len(background)
    differences = compute_terms(row) - means
    values = np.tensordot(coefficients[2:], differences[2:])
    for node, weight in zip(*roots_legendre(len(row) // 2 + 1), strict=True):  # This rule is exact.
        factors = means[:2] + differences[:2] * (node + 1) / 2
        others = factors.prod(axis=2, keepdims=True) / factors
        values += weight / 2 * np.tensordot(coefficients[:2], differences[:2] * others)
    return values


def report_shap_comparison(timer: Callable[[], float]) -> None:
    """Print the time per row of each method, and its error for the background that it uses.

    KernelSHAP takes all absent columns from one background row, so its exact values are the mean
    of those for each row alone. Its calls to the model use Kernmill's prediction.
    """
    X, y = make_numeric_data(4000)
    X, X_test, y = X[:4000], X[4000:], y[:4000] + X[:4000, 3] * X[:4000, 4]
    estimator = KernelRegressor(KERNEL_SUM, C=1, epsilon=0, scale="none", normalize="none")
    model = reload_model(estimator.fit(X, y))
    rows = X_test[:SHAP_ROW_COUNT]
    first_seconds = timeit.timeit(lambda: model.explain(rows[:1]), timer=timer, number=1)
    row_seconds, batch_seconds = measure_min_seconds(
        [lambda: model.explain(rows[:1]), lambda: model.explain(X_test[:1000])], timer
    )
    explanation = model.explain(rows)
    background = draw_sample(model.explanation_data.sample, explanation.background["rows"])
    expected = [compute_reference_values(model, row, background) for row in rows]
    error = np.abs(explanation.contributions - expected).max()
    print(f"\n{model.predictor.machine.n_support:,} support vectors, {X.shape[1]} columns")
    print("| Method | ms a row | Ratio | Largest error |\n|---|---|---|---|")

    def print_result(method: str, seconds: float, error: float) -> None:
        print(f"| {method} | {1000 * seconds:,.1f} | {seconds / row_seconds:,.1f}× | {error:.0e} |")

    print_result("Kernmill, one row", row_seconds, error)
    print_result("Kernmill, the model's first row", first_seconds, error)
    print_result("Kernmill, 1,000 rows at once", batch_seconds / 1000, error)
    for size in (len(background), 10, 1):
        explainer = shap.KernelExplainer(lambda X: model.predict(X).scores, background[:size])
        start = timer()
        actual = explainer.shap_values(rows, l1_reg=False, silent=True)
        seconds = (timer() - start) / len(rows)
        expected = [
            np.mean([compute_reference_values(model, row, b[None]) for b in background[:size]], 0)
            for row in rows
        ]
        method = f"`shap.KernelExplainer`, background of {size}"
        print_result(method, seconds, np.abs(actual - expected).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the cases whose name contains one of these")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, on a busy machine")
    arguments = parser.parse_args()
    timer = time.process_time if arguments.cpu else time.perf_counter
    warm_up()
    print("| Model | Predict, ms | Explain, ms | Ratio | Relative error |\n|---|---|---|---|---|")
    for name, kernels, n_classes, make_data in iter_cases():
        if any(text in name for text in arguments.names or [""]):
            X, y = make_data()
            model = fit_and_reload(kernels, n_classes, X[:-TEST_ROW_COUNT], y[:-TEST_ROW_COUNT])
            report_case(name, model, X[-TEST_ROW_COUNT:], timer)
    if "shap" in (arguments.names or ["shap"]):
        report_shap_comparison(timer)


if __name__ == "__main__":
    main()
