"""Objective and duality gap of any solver's coefficients, in float64 and with no solver code."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import euclidean_distances, linear_kernel

BATCH_ROW_COUNT = 512


class DualVariables(NamedTuple):
    """A solution in a layout that is common to all solvers.

    Attributes
    ----------
    coefficients : ndarray of shape (n_rows, n_problems)
        Signed coefficients, with problems in the order of `iter_problems`.
    kernel_weights : ndarray of shape (n_kernels,)
    """

    coefficients: np.ndarray
    kernel_weights: np.ndarray


def iter_problems(y: np.ndarray, is_regression: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the row indices and targets of the regression problem, or of each class pair."""
    if is_regression:
        yield np.arange(len(y)), y
        return
    for negative_class, positive_class in itertools.combinations(np.unique(y), 2):
        rows = np.flatnonzero((y == negative_class) | (y == positive_class))
        yield rows, np.where(y[rows] == positive_class, 1.0, -1.0)


def iter_kernel_matrices(spec: dict[str, Any], X: Any, X_train: Any) -> Iterator[np.ndarray]:
    """Yield each kernel's matrix, of shape (len(X), len(X_train)), in the dtype of `X_train`."""
    normalize_trace = spec.get("normalize") == "trace"
    for kernel in spec["kernels"]:
        if kernel.get("columns") == "each":
            column_sets = [(X[:, [j]], X_train[:, [j]]) for j in range(X.shape[1])]
        else:
            column_sets = [(X, X_train)]
        for x, z in column_sets:
            if kernel["type"] == "gaussian":
                squared_distances = euclidean_distances(x, z, squared=True)
                for gamma in np.atleast_1d(kernel["gamma"]).tolist():
                    values = np.exp(squared_distances * -gamma)
                    yield values / z.shape[0] if normalize_trace else values
            elif kernel["type"] == "polynomial":
                base, diagonal = linear_kernel(x, z) + 1, (z * z).sum(axis=1) + 1
                for degree in kernel["degree"]:
                    yield base**degree / (diagonal**degree).sum()
            elif kernel["type"] == "perceptron":
                yield -euclidean_distances(x, z)
            else:
                yield linear_kernel(x, z)


def _compute_min_loss(targets: np.ndarray, values: np.ndarray, spec: dict[str, Any]) -> float:
    """Return the loss at the optimal bias, which is a quantile of the residuals."""
    residuals = targets - values
    if "epsilon" in spec:
        bias = np.median(np.concatenate((residuals - spec["epsilon"], residuals + spec["epsilon"])))
        return spec["C"] * np.maximum(np.abs(residuals - bias) - spec["epsilon"], 0).sum()
    positive_count = np.count_nonzero(targets > 0)
    bias = np.partition(residuals, positive_count)[positive_count]
    return spec["C"] * np.maximum(targets * (residuals - bias), 0).sum()


def compute_objective_and_gap(
    spec: dict[str, Any],
    y: np.ndarray,
    dual: DualVariables,
    quadratic_forms: np.ndarray,
    decision_values: np.ndarray,
) -> tuple[float, float]:
    """Return the dual objective and the relative duality gap.

    `quadratic_forms` holds βᵀKₖβ for each kernel. `decision_values` has shape
    (n_rows, n_problems) and excludes the bias.
    """
    linear_term = loss = 0.0
    for index, (rows, targets) in enumerate(iter_problems(y, "epsilon" in spec)):
        beta = dual.coefficients[rows, index]
        linear_term += targets @ beta - spec.get("epsilon", 0) * np.abs(beta).sum()
        loss += _compute_min_loss(targets, decision_values[rows, index], spec)
    primal_objective = dual.kernel_weights @ quadratic_forms / 2 + loss
    penalty = quadratic_forms.sum() / 2
    if "rho" in spec:
        p, rho, scale = spec["p"], spec["rho"], quadratic_forms.max()
        primal_objective += rho / 2 * np.linalg.norm(dual.kernel_weights, p) ** 2
        penalty = (scale * np.linalg.norm(quadratic_forms / scale, p / (p - 1))) ** 2 / (8 * rho)
    dual_objective = linear_term - penalty
    absolute_gap = primal_objective - linear_term + penalty
    return dual_objective, absolute_gap / max(abs(primal_objective), abs(dual_objective))


def verify_solutions(
    spec: dict[str, Any], X: Any, y: np.ndarray, duals: list[DualVariables]
) -> list[tuple[float, float]]:
    """Return the objective and gap of each of `duals`, computing each kernel value only once."""
    coefficients = np.hstack([dual.coefficients for dual in duals])
    support = np.flatnonzero(coefficients.any(axis=1))
    all_products = np.zeros((len(duals[0].kernel_weights), *coefficients.shape))
    for start in range(0, len(support), BATCH_ROW_COUNT):
        batch = support[start : start + BATCH_ROW_COUNT]
        beta = sparse.csr_array(coefficients[batch].T)
        for k, matrix in enumerate(iter_kernel_matrices(spec, X[batch], X)):
            all_products[k] += (beta @ matrix).T
    results = []
    for dual, products in zip(duals, np.split(all_products, len(duals), axis=2), strict=True):
        quadratic_forms = np.einsum("kij,ij->k", products, dual.coefficients)
        decision_values = np.tensordot(dual.kernel_weights, products, 1)
        results.append(compute_objective_and_gap(spec, y, dual, quadratic_forms, decision_values))
    return results
