"""Multiple kernel learning matches cvxpy, and a float64 duality gap."""

import time

import cvxpy as cp
import numpy as np
import pytest

from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.optimize.problem import DualProblem
from kernmill_solver.optimize.solution import SolverSettings
from kernmill_solver.optimize.solve import solve
from kernmill_solver.optimize.strategy import StrategyThresholds
from kernmill_solver.optimize.svm.cpu.backend import CpuBackend
from tests.solver.reference import (
    compute_bank_matrices,
    compute_certificate,
    iter_class_pairs,
    make_rows,
    make_signs,
)

MIXED_REQUESTS = [
    KernelRequest("stump"),
    KernelRequest("perceptron"),
    KernelRequest("linear"),
    KernelRequest("gaussian", gamma=[0.5, 8.0]),
]


def make_problems(task, rows):
    all_rows, signs = np.arange(rows.shape[0]), make_signs(rows)
    if task == "binary":
        return [DualProblem.build_classification(all_rows, signs, 2.0)]
    if task == "regression":
        return [DualProblem.build_regression(all_rows, signs + np.sin(5 * rows[:, 0]), 2.0, 0.1)]
    if task == "one_class":
        return [DualProblem.build_one_class(all_rows, 0.1, 0.3)]
    labels = (signs > 0) * (1 + (rows[:, 1] > 0.5))
    return [DualProblem.build_classification(*pair, 2.0) for pair in iter_class_pairs(labels)]


def solve_with_cvxpy(matrices, problems, p, rho):
    linear, forms, constraints = 0, [0] * len(matrices), []
    for problem in problems:
        beta = cp.Variable(len(problem.rows))
        constraints += [beta >= problem.lower, beta <= problem.upper, cp.sum(beta) == problem.total]
        linear += problem.targets @ beta - problem.epsilon * cp.norm1(beta)
        for k, matrix in enumerate(matrices[:, problem.rows][:, :, problem.rows]):
            if not problem.total:
                matrix = matrix - matrix.mean(axis=0) - matrix.mean(axis=1)[:, None] + matrix.mean()
            values, vectors = np.linalg.eigh(matrix)
            forms[k] += cp.sum_squares((vectors * np.sqrt(np.maximum(values, 0))).T @ beta)
    bounds = cp.Variable(len(matrices), nonneg=True)
    norm = cp.max(bounds) if p == 1 else cp.pnorm(bounds, p / (p - 1))
    penalty = norm / 2 if rho is None else cp.square(norm) / (8 * rho)
    constraints.append(bounds >= cp.hstack(forms))
    return cp.Problem(cp.Maximize(linear - penalty), constraints).solve(solver="CLARABEL")


def solve_and_verify(rows, requests, problems, solve_options=None, **settings):
    bank = build_bank(rows, requests, "variance")
    kernels = KernelSet(rows, bank)
    solution = solve(kernels, problems, SolverSettings(**settings), **(solve_options or {}))
    matrices = compute_bank_matrices(bank, rows, rows)
    dual, gap = compute_certificate(matrices, kernels, solution, settings["p"], settings.get("rho"))
    assert solution.converged and gap <= 1e-4
    assert solution.objective == pytest.approx(dual, rel=2e-6)
    assert solution.duality_gap == pytest.approx(gap, abs=2e-7)
    return solution, matrices


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rho", [None, 1.0])
@pytest.mark.parametrize(
    ("task", "p"),
    [
        *(("binary", p) for p in (1, 1.01, 1.25, 2, 4)),
        *((task, p) for task in ("regression", "one_class", "multiclass") for p in (1, 1.5)),
    ],
)
def test_optimum_matches_cvxpy(task, p, rho):
    rows = make_rows("narrow", 40)
    problems, requests = make_problems(task, rows), MIXED_REQUESTS[2 * (task == "one_class") :]
    expected = None
    for method in ("auto", "smo")[: 1 + (p > 1)]:
        solution, matrices = solve_and_verify(rows, requests, problems, p=p, rho=rho, method=method)
        assert solution.strategy == {"auto": "alternating_mkl", "smo": "smo_mkl"}[method]
        expected = expected or solve_with_cvxpy(matrices, problems, p, rho)
        assert solution.objective == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method", ["auto", "smo"])
def test_one_kernel_with_rho_learns_its_scale(method):
    rows = make_rows("narrow", 60)
    solution, _ = solve_and_verify(
        rows, MIXED_REQUESTS[:1], make_problems("binary", rows), p=2, rho=0.1, method=method
    )
    assert solution.weights[0] > 2


@pytest.mark.parametrize("method", ["auto", "smo"])
@pytest.mark.parametrize(("kind", "row_count"), [("binary", 600), ("narrow", 2100), ("text", 300)])
def test_gaussian_bank_converges(kind, row_count, method):
    rows, gamma = make_rows(kind, row_count), list(np.geomspace(0.01, 4, 8))
    problems = make_problems("binary", rows)
    solve_and_verify(
        rows, [KernelRequest("gaussian", gamma=gamma)], problems, p=1.33, method=method
    )


@pytest.mark.parametrize("method", ["auto", "smo"])
def test_solve_without_caches(method):
    thresholds = StrategyThresholds(max_cached_products=0, kernel_row_cache_bytes=0)
    rows = make_rows("narrow", 300)
    solve_and_verify(
        rows,
        MIXED_REQUESTS,
        make_problems("binary", rows),
        {"thresholds": thresholds},
        p=1.33,
        method=method,
    )


@pytest.mark.parametrize("p", [1, 1.01, 1.1])
def test_near_identical_kernels_converge(p):
    rows = make_rows("narrow", 200)
    requests = [
        KernelRequest("gaussian", gamma=list(3 + 1e-3 * np.arange(6))),
        *MIXED_REQUESTS[:1] * 2,
    ]
    solve_and_verify(rows, requests, make_problems("binary", rows), p=p)


@pytest.mark.parametrize("name", ["stump", "linear"])
def test_p_of_one_drops_noise_columns(name):
    rows = np.random.default_rng(0).normal(size=(400, 12))
    problem = DualProblem.build_classification(
        np.arange(400), np.sign(rows[:, 0] + rows[:, 1]), 0.05
    )
    request = KernelRequest(name, [np.array([column]) for column in range(12)])
    solution, _ = solve_and_verify(rows, [request], [problem], p=1)
    assert solution.weights[:2].sum() > 0.99
    assert np.count_nonzero(solution.weights) < 6


def test_infinite_p_uses_the_unweighted_sum():
    rows = make_rows("narrow", 60)
    bank = build_bank(rows, MIXED_REQUESTS, "variance")
    solution = solve(KernelSet(rows, bank), make_problems("binary", rows), SolverSettings(p=np.inf))
    beta, summed = solution.coefficients[0], compute_bank_matrices(bank, rows, rows).sum(axis=0)
    assert solution.converged and solution.weights.tolist() == [1] * 5
    assert solution.objective == pytest.approx(np.abs(beta).sum() - beta @ summed @ beta / 2)


@pytest.mark.parametrize("p", [1, 1.1])
def test_rank_one_kernels_converge(p):
    rows = make_rows("binary", 300)
    request = KernelRequest("stump", [np.array([column]) for column in range(20)])
    solve_and_verify(rows, [request], make_problems("binary", rows), p=p)


@pytest.mark.parametrize("p", [1, 1.33])
def test_additive_solver_is_warm_started_after_weight_updates(p):
    rows, is_cold_start = make_rows("narrow", 2400), []

    class RecordingBackend(CpuBackend):
        def solve_additive(self, *arguments):
            is_cold_start.append(arguments[-1] is None)
            return super().solve_additive(*arguments)

    options = {
        "backend_type": RecordingBackend,
        "thresholds": StrategyThresholds(additive_min_rows=2000),
    }
    request = KernelRequest("stump", list(np.arange(3)[:, None]))
    problem = DualProblem.build_classification(np.arange(2400), make_signs(rows), 0.05)
    solve_and_verify(rows, [request], [problem], options, p=p)
    assert sum(is_cold_start) == 1 < len(is_cold_start)


@pytest.mark.parametrize("method", ["auto", "smo"])
def test_per_column_bank_converges(method):
    rows, column_sets = np.random.default_rng(0).normal(size=(200, 5)), list(np.arange(5)[:, None])
    requests = [
        KernelRequest("gaussian", column_sets, [2.0, 0.5, 0.01]),
        KernelRequest("polynomial", column_sets, [1.0], degree=[1, 2, 3]),
    ]
    solve_and_verify(rows, requests, make_problems("binary", rows), p=1.33, method=method)


@pytest.mark.parametrize("p", [1.06, 1.33, 4])
@pytest.mark.parametrize("kind", ["narrow", "text"])
def test_batched_mkl_converges_without_fallback(kind, p):
    rows = make_rows(kind, 130)
    problems = [
        DualProblem.build_classification(*pair, 2.0)
        for pair in iter_class_pairs(np.arange(130) % 7)
    ][3:]
    requests = [*MIXED_REQUESTS, KernelRequest("gaussian", gamma=[0.0])]  # the last is constant
    solution, _ = solve_and_verify(rows, requests, problems, p=p)
    assert solution.strategy == "batched_mkl"
    assert solution.weights[-1] == 0


def test_batched_mkl_with_fixed_weights_and_warm_start():
    rows = make_rows("narrow", 130)
    bank = build_bank(rows, MIXED_REQUESTS, "variance")
    kernels = KernelSet(rows, bank)
    pairs = list(iter_class_pairs(np.arange(130) % 7))
    equal = solve(
        kernels,
        [DualProblem.build_classification(*pair, 0.5) for pair in pairs],
        SolverSettings(np.inf),
    )
    matrices = compute_bank_matrices(bank, rows, rows)
    assert equal.weights.tolist() == [1] * 5
    assert compute_certificate(matrices, kernels, equal, np.inf)[1] <= 1e-4
    learned = solve(
        kernels, [DualProblem.build_classification(*pair, 5.0) for pair in pairs], start=equal
    )
    assert compute_certificate(matrices, kernels, learned, 1.33)[1] <= 1e-4


def test_batched_mkl_reports_the_true_gap_at_an_expired_deadline():
    rows = make_rows("narrow", 130)
    bank = build_bank(rows, MIXED_REQUESTS, "variance")
    kernels, pairs = KernelSet(rows, bank), list(iter_class_pairs(np.arange(130) % 7))
    start = solve(kernels, [DualProblem.build_classification(*pair, 0.5) for pair in pairs])
    problems = [DualProblem.build_classification(*pair, 5.0) for pair in pairs]
    solution = solve(kernels, problems, SolverSettings(deadline=time.monotonic()), start)
    dual, gap = compute_certificate(
        compute_bank_matrices(bank, rows, rows), kernels, solution, 1.33
    )
    assert not solution.converged and solution.strategy == "batched_mkl"
    assert (solution.objective, solution.duality_gap) == pytest.approx((dual, gap))
