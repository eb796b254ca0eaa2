"""Time a single fit for each kernel and task, and the default job.

HTTP trains on a stored dataset. The client uploads an array first, and the CLI a CSV file.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import pairwise
from sklearn.model_selection import GridSearchCV, cross_val_score

from benchmarks.sweep.context import (
    CLI,
    CLIENT,
    HTTP,
    IN_PROCESS,
    Operation,
    SweepCase,
    SweepContext,
    make_dataset,
)
from kernmill import KernelClassifier, KernelOneClass, KernelRegressor

GAMMA = 0.5
ROW_COUNTS = (300, 5_000)
SINGLE_FIT: dict[str, Any] = {"C": 1, "scale": "none", "evaluate": "none", "probability": False}
GAUSSIAN_SPEC = {"kernels": [{"type": "gaussian", "gamma": GAMMA}], **SINGLE_FIT}
ESTIMATORS: dict[str, Any] = {
    "classification": KernelClassifier,
    "regression": KernelRegressor,
    "one_class": KernelOneClass,
}


def _compute_distances(X: np.ndarray, metric: str) -> np.ndarray:
    return squareform(pdist(X, metric))


def _compute_intersection_gram(X: np.ndarray) -> np.ndarray:
    return (X.sum(1) + X.sum(1)[:, None] - _compute_distances(X, "cityblock")) / 2


# By kernel type: SVC's name for the kernel, or a function that computes its Gram matrix.
KERNELS: dict[str, str | Callable[[np.ndarray], np.ndarray]] = {
    "gaussian": "rbf",
    "linear": "linear",
    "polynomial": "poly",
    "stump": lambda X: -_compute_distances(X, "cityblock"),
    "perceptron": lambda X: -pairwise.euclidean_distances(X),
    "histogram_intersection": _compute_intersection_gram,
    "laplacian": lambda X: np.exp(-GAMMA * _compute_distances(X, "cityblock")),
    "generalized_laplacian": lambda X: np.exp(-GAMMA * _compute_distances(np.sqrt(X), "cityblock")),
    "exponential": lambda X: np.exp(-GAMMA * pairwise.euclidean_distances(X)),
    "chi2": lambda X: pairwise.chi2_kernel(X, gamma=GAMMA),
}
_KERNELS_WITHOUT_GAMMA = ("linear", "stump", "perceptron", "histogram_intersection")


def _fit_svc(kernel: str, X: np.ndarray, y: np.ndarray) -> None:
    svc_kernel = KERNELS[kernel]
    if isinstance(svc_kernel, str):
        svm.SVC(kernel=svc_kernel, gamma=GAMMA, coef0=1, cache_size=1000).fit(X, y)
    else:
        svm.SVC(kernel="precomputed").fit(svc_kernel(X), y)


def _build_operations(
    context: SweepContext, X: Any, y: Any, spec: dict[str, Any], task: str = "classification"
) -> dict[str, Operation]:
    estimator = ESTIMATORS[task]()
    parameter_names = estimator.get_params()
    parameters = {name: value for name, value in spec.items() if name in parameter_names}
    estimator.set_params(**{"evaluate": "cv"} | parameters)
    spec = spec | {"task": task} | ({} if y is None else {"target": "label"})
    (context.directory / "spec.json").write_text(json.dumps(spec))
    return {
        IN_PROCESS: partial(estimator.fit, X, y),
        HTTP: partial(context.server.train, spec | {"dataset": context.client.upload(X, y)["id"]}),
        CLIENT: partial(context.client.train, X, y, **spec),
        CLI: partial(context.run_cli, "train", context.write_csv(X, y), "--spec", "spec.json"),
    }


def iter_fit_cases(context: SweepContext) -> Iterator[SweepCase]:
    for kernel in KERNELS:
        for n_rows in ROW_COUNTS:
            name = f"{kernel}, {n_rows:,} rows"
            if context.is_selected(name):
                X, y = make_dataset(n_rows)
                parameters = {} if kernel in _KERNELS_WITHOUT_GAMMA else {"gamma": GAMMA}
                spec = {"kernels": [{"type": kernel, **parameters}], **SINGLE_FIT}
                operations = _build_operations(context, X, y, spec)
                if kernel != "gaussian":  # Their overhead does not depend on the kernel.
                    del operations[CLIENT], operations[CLI]
                yield SweepCase(name, "SVC", partial(_fit_svc, kernel, X, y), operations)
    name = "precomputed, 1,000 rows"
    if context.is_selected(name):
        X, y = make_dataset(1_000)
        gram = pairwise.rbf_kernel(X, gamma=GAMMA)
        operations = _build_operations(
            context, gram, y, {"kernels": [{"type": "precomputed"}], **SINGLE_FIT}
        )
        yield SweepCase(
            name, "SVC", partial(svm.SVC(kernel="precomputed").fit, gram, y), operations
        )
    yield from _iter_task_cases(context)


def _iter_task_cases(context: SweepContext) -> Iterator[SweepCase]:
    svc = svm.SVC(gamma=GAMMA)
    calibrated = CalibratedClassifierCV(svc, ensemble=False)
    for label, n_classes, peer, task, fields in (
        ("regression", 0, svm.SVR(gamma=GAMMA), "regression", {"epsilon": 0.1}),
        ("one-class", None, svm.OneClassSVM(gamma=GAMMA, nu=0.1), "one_class", {}),
        ("probabilities", 2, calibrated, "classification", {"probability": True}),
        ("10 classes", 10, svc, "classification", {}),
        ("100 classes", 100, svc, "classification", {}),
    ):
        for n_rows in ROW_COUNTS:
            name = f"{label}, {n_rows:,} rows"
            if context.is_selected(name):
                X, y = make_dataset(n_rows, n_classes=n_classes or 0)
                y = None if n_classes is None else y
                operations = _build_operations(context, X, y, GAUSSIAN_SPEC | fields, task)
                yield SweepCase(name, type(peer).__name__, partial(peer.fit, X, y), operations)
    name = "20,000 columns, 100 rows"
    if context.is_selected(name):
        X, y = make_dataset(100, 20_000)
        spec = GAUSSIAN_SPEC | {"kernels": [{"type": "gaussian"}]}
        yield SweepCase(
            name, "SVC", partial(svm.SVC().fit, X, y), _build_operations(context, X, y, spec)
        )


def _cross_validate_and_fit(estimator: Any, X: np.ndarray, y: np.ndarray) -> None:
    cross_val_score(estimator, X, y)
    estimator.fit(X, y)


def iter_default_job_cases(context: SweepContext) -> Iterator[SweepCase]:
    """The default job searches five kernel families inside five folds. Its peers do far less.

    The longest jobs run only through the CLI, whose time includes that of the other interfaces.
    """
    grid = GridSearchCV(svm.SVC(), {"C": [0.25, 4, 64], "gamma": ["scale", "auto"]})
    nested = "6 SVCs, nested", partial(_cross_validate_and_fit, grid)
    unnested = "6 SVCs, not nested", grid.fit
    boosted = (
        "Boosted trees, 5 folds",
        partial(_cross_validate_and_fit, HistGradientBoostingClassifier()),
    )
    for name, shape, (peer_name, fit_peer), interfaces in (
        ("300 rows", (300,), nested, (IN_PROCESS, HTTP, CLIENT, CLI)),
        ("5,000 rows", (5_000,), unnested, (IN_PROCESS, CLI)),
        ("100,000 rows", (100_000,), boosted, (CLI,)),
        ("100 classes, 1,500 rows", (1_500, 20, 100), unnested, (CLI,)),
        ("20,000 columns, 100 rows", (100, 20_000), nested, (IN_PROCESS, CLI)),
    ):
        if context.is_selected(name):
            X, y = make_dataset(*shape)
            operations = _build_operations(context, X, y, {})
            operations = {interface: operations[interface] for interface in interfaces}
            yield SweepCase(name, peer_name, partial(fit_peer, X, y), operations)
