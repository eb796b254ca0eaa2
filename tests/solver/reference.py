"""NumPy reference implementations of the kernels and the duality gap, and test data."""

import itertools

import numpy as np
import pytest
from scipy import sparse

from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.optimize.problem import DualProblem
from kernmill_solver.optimize.solution import SolverSettings
from kernmill_solver.optimize.solve import solve


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix, float)


def compute_kernel(name, left, right, gamma=1.0, degree=3, coef0=1.0, power=0.5, scales=1.0):
    x, z = to_dense(left)[:, None, :], to_dense(right)[None, :, :]
    if name in ("linear", "polynomial"):
        dot = (scales * x * z).sum(axis=2)
        return dot if name == "linear" else (gamma * dot + coef0) ** degree
    if name == "histogram_intersection":
        return (scales * np.minimum(x, z)).sum(axis=2)
    if name == "chi2":
        terms = np.divide((x - z) ** 2, x + z, out=np.zeros((x + z).shape), where=x + z > 0)
        return np.exp(-gamma * (scales * terms).sum(axis=2))
    if name == "generalized_laplacian":
        return np.exp(-gamma * (scales * np.abs(x**power - z**power)).sum(axis=2))
    if name in ("stump", "laplacian"):
        distance = (scales * np.abs(x - z)).sum(axis=2)
    else:
        distance = (scales * (x - z) ** 2).sum(axis=2) ** (1 if name == "gaussian" else 0.5)
    return -distance if name in ("stump", "perceptron") else np.exp(-gamma * distance)


def compute_bank_matrices(bank, left, right):
    """Return the bank's normalized and weighted kernels, of shape (n_kernels, n_left, n_right)."""
    left, right, matrices = to_dense(left), to_dense(right), []
    for k, name in enumerate(bank.types):
        request = bank.requests[bank.request[k]]
        column_sets = request.column_sets
        columns = slice(None) if column_sets is None else column_sets[bank.column_set[k]]
        parameters = (bank.gamma[k], bank.degree[k], bank.coef0[k], bank.power[k])
        scales = 1.0 if request.scales is None else request.scales[columns]
        values = compute_kernel(name, left[:, columns], right[:, columns], *parameters, scales)
        matrices.append(request.weight * values / bank.divisor[k])
    return np.array(matrices)


def compute_certificate(matrices, kernels, solution, p=2.0, rho=None):
    """Return a solution's dual objective and relative gap, from the full Gram matrices."""
    weights, forms, linear, loss = solution.weights, 0.0, 0.0, 0.0
    for index, (problem, beta) in enumerate(
        zip(solution.problems, solution.coefficients, strict=True)
    ):
        assert np.all((problem.lower <= beta) & (beta <= problem.upper))
        assert abs(beta.sum() - problem.total) <= 1e-9 * max(1e-300, np.abs(beta).sum())
        products = matrices[:, problem.rows][:, :, problem.rows] @ beta
        forms = forms + products @ beta
        linear += problem.targets @ beta - problem.epsilon * np.abs(beta).sum()
        # The solver centers linear kernels, so the uncentered bias is derived from one score.
        bias = (
            solution.compute_decision_values(kernels, problem.rows[:1])[0, index]
            - weights @ products[:, 0]
        )
        residual = problem.targets - weights @ products - bias
        loss += problem.upper @ np.maximum(residual - problem.epsilon, 0)
        loss += -problem.lower @ np.maximum(-residual - problem.epsilon, 0) + bias * problem.total
    norm = np.linalg.norm(forms / forms.max(), np.inf if p == 1 else 1 / (1 - 1 / p)) * forms.max()
    primal = weights @ forms / 2 + loss
    assert np.all(weights >= 0)
    if rho is None:
        assert np.linalg.norm(weights, p) <= 1 + 1e-12
        dual = linear - norm / 2
    else:
        dual = linear - norm**2 / (8 * rho)
        primal += rho / 2 * np.linalg.norm(weights, p) ** 2
    return dual, (primal - dual) / max(abs(primal), abs(dual))


def make_rows(kind, row_count, seed=0):
    """Return non-negative rows that select the storage format for `kind`."""
    rng = np.random.default_rng(seed)
    binary = (rng.random((row_count, 20)) < 0.2).astype(float)
    if kind == "narrow":
        return rng.random((row_count, 3))
    if kind == "wide":
        return rng.random((row_count, 150)) / 5
    if kind == "binary":
        return sparse.csr_array(binary)
    if kind == "mixed":
        return np.hstack((binary[:, :9], rng.random((row_count, 3)), binary[:, 9:]))
    density = np.where(np.arange(120) < 3, 0.7, 0.04)
    return sparse.csr_array((rng.random((row_count, 120)) < density) * rng.random((row_count, 120)))


def make_scales(column_count, seed=0):
    """Return column scales that span two orders of magnitude, with zeros after the first three."""
    scales = 10 ** np.random.default_rng(seed).uniform(-1.5, 0.5, column_count)
    scales[4::7] = 0
    return scales


def make_signs(rows, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    score = to_dense(rows) @ rng.normal(size=rows.shape[1])
    score = np.sin(1.5 * (score - score.mean()) / score.std()) + noise * rng.normal(size=len(score))
    return np.where(score > 0, 1.0, -1.0)


def iter_class_pairs(labels):
    for low, high in itertools.combinations(np.unique(labels), 2):
        rows = np.flatnonzero((labels == low) | (labels == high))
        yield rows, np.where(labels[rows] == high, 1.0, -1.0)


def make_kernels(rows, name, gamma=0.5, **parameters):
    return KernelSet(rows, build_bank(rows, [KernelRequest(name, gamma=[gamma], **parameters)]))


def solve_classification(kernels, signs, C, **settings):
    problem = DualProblem.build_classification(np.arange(len(signs)), signs, C)
    return solve(kernels, [problem], SolverSettings(**settings))


def compute_gram(name, rows, gamma=0.5, **parameters):
    chunks = (rows[start : start + 200] for start in range(0, rows.shape[0], 200))
    return np.vstack([compute_kernel(name, chunk, rows, gamma, **parameters) for chunk in chunks])


def assert_converged(matrix, kernels, solution, tolerance=1e-4):
    """Check a single-kernel solution, and the figures that it reports, against `matrix`."""
    dual, gap = compute_certificate(matrix[None], kernels, solution)
    assert solution.converged and gap <= tolerance
    assert solution.objective == pytest.approx(dual, rel=1e-5)
    assert solution.duality_gap == pytest.approx(gap, abs=tolerance / 1000)


DATA_KINDS = ("narrow", "wide", "binary", "mixed", "text")
KERNEL_TYPES = (
    "stump",
    "perceptron",
    "histogram_intersection",
    "laplacian",
    "generalized_laplacian",
    "exponential",
    "gaussian",
    "chi2",
    "linear",
    "polynomial",
)
