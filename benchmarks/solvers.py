"""Adapters for Kernmill and its peers, each with its fastest input format and settings.

Each `prepare_*` function converts the data, which is not timed, and returns the timed fit.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn import svm

from benchmarks.duality_gap import (
    DualVariables,
    compute_objective_and_gap,
    iter_kernel_matrices,
    iter_problems,
)

CACHE_MEGABYTES = 2000


class SolverOutput(NamedTuple):
    """The result of a timed fit.

    Attributes
    ----------
    extract_dual : callable or None
        Returns the solution. It is not timed.
    prepare_prediction : callable or None
        Converts rows, which is not timed, and returns the timed prediction for them.
    reported_fields : dict or None
        Fields of `TimingResult` that the solver itself reports.
    """

    extract_dual: Callable[[], DualVariables] | None = None
    prepare_prediction: Callable[[Any], Callable[[], Any]] | None = None
    reported_fields: dict[str, Any] | None = None


TimedFit = Callable[[], SolverOutput]


def _record_solutions() -> list[Any]:
    """Patch this process's solver so that it appends each solution to the returned list.

    A fitted estimator has support vectors but not their row indices, which the gap needs.
    """
    from kernmill_solver.model_selection import fitting

    solve_batch = fitting.solve_batch
    solutions: list[Any] = []

    def solve_and_record(*args: Any, **kwargs: Any) -> Any:
        solutions.append(solve_batch(*args, **kwargs))
        return solutions[-1]

    fitting.solve_batch = solve_and_record
    return solutions


def prepare_kernmill(spec: dict[str, Any], X: Any, y: np.ndarray) -> TimedFit:
    from kernmill import KernelClassifier, KernelRegressor

    solutions = _record_solutions()

    def extract_dual() -> DualVariables:
        solution = solutions[-1]
        coefficients = np.zeros((len(y), len(solution.problems)))
        for index, (rows, targets) in enumerate(iter_problems(y, "epsilon" in spec)):
            problem = solution.problems[index]
            assert np.array_equal(problem.rows, rows)
            sign = np.sign(problem.targets @ targets)
            coefficients[rows, index] = sign * solution.coefficients[index]
        return DualVariables(coefficients, solution.weights)

    def fit() -> SolverOutput:
        solutions.clear()
        model: Any
        if "epsilon" in spec:
            model = KernelRegressor(**spec, scale="none").fit(X, y)
        else:
            model = KernelClassifier(**spec, scale="none", probability=False).fit(X, y)
        reported_fields = {
            "objective": model.objective_,
            "gap": model.duality_gap_,
            "support_vector_count": model.n_support_,
        }
        return SolverOutput(
            extract_dual, lambda X_test: partial(model.predict, X_test), reported_fields
        )

    return fit


def _convert_libsvm_dual(
    y: np.ndarray, is_regression: bool, support: Any, dual_coef: Any, class_order: Any
) -> DualVariables:
    """Convert from LIBSVM's layout, where a support vector has one row for each other class."""
    dual_coef = dual_coef.toarray() if sparse.issparse(dual_coef) else np.asarray(dual_coef)
    if is_regression:
        coefficients = np.zeros((len(y), 1))
        coefficients[support, 0] = dual_coef[0]
        return DualVariables(coefficients, np.ones(1))
    class_pairs = list(itertools.combinations(np.unique(y), 2))
    coefficients = np.zeros((len(y), len(class_pairs)))
    class_indices = {label: index for index, label in enumerate(class_order)}
    for pair_index, (negative, positive) in enumerate(class_pairs):
        for sign, label, other_label in ((-1, negative, positive), (1, positive, negative)):
            row = class_indices[other_label] - (class_indices[other_label] > class_indices[label])
            in_class = y[support] == label
            coefficients[support[in_class], pair_index] = sign * np.abs(dual_coef[row, in_class])
    return DualVariables(coefficients, np.ones(1))


def _prepare_estimator(
    svm_module: Any, spec: dict[str, Any], convert_input: Callable[[Any], Any], X: Any, y: Any
) -> TimedFit:
    """Prepare the `SVC` or `SVR` of `svm_module`, which has scikit-learn's interface."""
    (kernel,) = spec["kernels"]
    is_regression = "epsilon" in spec
    X = convert_input(X)
    kernel_name = {"gaussian": "rbf", "linear": "linear"}.get(kernel["type"], "precomputed")
    parameters = {
        "kernel": kernel_name,
        "C": spec["C"],
        "gamma": kernel.get("gamma", 1),
        "cache_size": CACHE_MEGABYTES,
    }

    def fit() -> SolverOutput:
        if is_regression:
            model = svm_module.SVR(epsilon=spec["epsilon"], **parameters)
        else:
            model = svm_module.SVC(**parameters)
        model.fit(next(iter_kernel_matrices(spec, X, X)) if kernel_name == "precomputed" else X, y)

        def extract_dual() -> DualVariables:
            support = np.asarray(model.support_, int)
            return _convert_libsvm_dual(y, is_regression, support, model.dual_coef_, np.unique(y))

        return SolverOutput(
            extract_dual, lambda X_test: partial(model.predict, convert_input(X_test))
        )

    return fit


def _to_csr(X: Any, dtype: type = np.float64) -> Any:
    """Return a CSR matrix with the int32 indices that the peers require."""
    X = sparse.csr_matrix(X, dtype=dtype)
    return sparse.csr_matrix(
        (X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape
    )


def prepare_scikit_learn(spec: dict[str, Any], X: Any, y: np.ndarray) -> TimedFit:
    is_sparse = sparse.issparse(X) or np.count_nonzero(X) < X.size / 4
    return _prepare_estimator(svm, spec, _to_csr if is_sparse else np.asarray, X, y)


def prepare_onedal(spec: dict[str, Any], X: Any, y: np.ndarray, densify: bool = False) -> TimedFit:
    from sklearnex import svm as onedal_svm

    def convert_input(matrix: Any) -> Any:
        if not sparse.issparse(matrix):
            return matrix.astype(np.float32)
        return matrix.astype(np.float32).toarray() if densify else _to_csr(matrix, np.float32)

    return _prepare_estimator(onedal_svm, spec, convert_input, X, y.astype(np.float32))


def prepare_libsvm(spec: dict[str, Any], X: Any, y: np.ndarray) -> TimedFit:
    from libsvm import svmutil

    (kernel,) = spec["kernels"]
    is_regression = "epsilon" in spec
    options = f"-q -m {CACHE_MEGABYTES} -c {spec['C']} "
    options += f"-t 2 -g {kernel['gamma']}" if "gamma" in kernel else "-t 0"
    options += f" -s 3 -p {spec['epsilon']}" if is_regression else ""
    problem, parameters = svmutil.svm_problem(y, _to_csr(X)), svmutil.svm_parameter(options)

    def fit() -> SolverOutput:
        model = svmutil.svm_train(problem, parameters)

        def prepare_prediction(X_test: Any) -> Callable[[], Any]:
            return partial(svmutil.svm_predict, [], _to_csr(X_test), model, "-q")

        def extract_dual() -> DualVariables:
            support = np.array(model.get_sv_indices()) - 1
            class_order = [] if is_regression else model.get_labels()
            dual_coef = np.array(model.get_sv_coef()).T
            return _convert_libsvm_dual(y, is_regression, support, dual_coef, class_order)

        return SolverOutput(extract_dual, prepare_prediction)

    return fit


def prepare_mkl_wrapper(spec: dict[str, Any], X: Any, y: np.ndarray) -> TimedFit:
    """Alternate closed-form kernel weights with scikit-learn's `SVC`, on float32 Gram matrices."""
    X = X.astype(np.float32)
    p, rho, n_rows = spec["p"], spec["rho"], len(y)
    n_kernels = sum(1 for _ in iter_kernel_matrices(spec, X[:1], X[:2]))

    def fit() -> SolverOutput:
        bank = np.empty((n_kernels, n_rows, n_rows), np.float32)
        for k, matrix in enumerate(iter_kernel_matrices(spec, X, X)):
            bank[k] = matrix
        weights = np.full(n_kernels, n_kernels ** (-1 / p))
        svm_tolerance, previous_gap = 1e-3, np.inf
        for _ in range(1000):
            combined_gram = np.tensordot(weights.astype(np.float32), bank, 1)
            model = svm.SVC(
                kernel="precomputed", C=spec["C"], tol=svm_tolerance, cache_size=CACHE_MEGABYTES
            ).fit(combined_gram, y)
            dual = _convert_libsvm_dual(y, False, model.support_, model.dual_coef_, model.classes_)
            dual = dual._replace(kernel_weights=weights)
            beta = dual.coefficients[:, 0]
            products = bank.reshape(-1, n_rows) @ beta.astype(np.float32)
            products = products.reshape(n_kernels, n_rows)
            quadratic_forms = np.maximum(products @ beta, 1e-30)
            decision_values = (weights @ products)[:, None]
            _, gap = compute_objective_and_gap(spec, y, dual, quadratic_forms, decision_values)
            if gap <= spec["tolerance"]:
                break
            if 0.9 * previous_gap < gap < 0.05:  # The SVM's tolerance now limits the gap.
                svm_tolerance /= 4
            previous_gap = gap
            squared_norms = np.maximum(weights**2 * quadratic_forms, 1e-300)
            weights = squared_norms ** (1 / (p + 1))
            weights /= np.linalg.norm(weights, p)
            weights *= ((squared_norms / weights).sum() / (2 * rho)) ** (1 / 3)
            weights[weights < 1e-20] = 0  # Subnormal products are slow.
        return SolverOutput(lambda: dual)

    return fit


def prepare_boosted_trees(spec: dict[str, Any], X: Any, y: np.ndarray) -> TimedFit:
    from sklearn.ensemble import HistGradientBoostingClassifier

    def fit() -> SolverOutput:
        HistGradientBoostingClassifier(random_state=0).fit(X, y)
        return SolverOutput()

    return fit


SOLVERS: dict[str, Callable[[dict[str, Any], Any, np.ndarray], TimedFit]] = {
    "Kernmill": prepare_kernmill,
    "Kernmill, smo": lambda spec, X, y: prepare_kernmill(spec | {"solver": "smo"}, X, y),
    "oneDAL": prepare_onedal,
    "oneDAL, dense": partial(prepare_onedal, densify=True),
    "scikit-learn": prepare_scikit_learn,
    "LIBSVM": prepare_libsvm,
    "wrapper": prepare_mkl_wrapper,
    "boosted trees": prepare_boosted_trees,
}
