"""Logistic and squared losses reach the optimum of general-purpose solvers, with a valid gap."""

import operator
import time

import cvxpy as cp
import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression, Ridge

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.threads import count_free_threads, set_thread_count
from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.gram_matrix import wrap_gram_matrices
from kernmill_solver.optimize.problem import DualProblem
from kernmill_solver.optimize.solution import SolverSettings, Strategy
from kernmill_solver.optimize.solve import solve
from kernmill_solver.optimize.strategy import StrategyThresholds
from tests.solver.reference import (
    DATA_KINDS,
    compute_bank_matrices,
    compute_gram,
    iter_class_pairs,
    make_kernels,
    make_rows,
    make_signs,
    to_dense,
)

LOSSES = ("logistic", "squared")
BUILDERS = {"logistic": DualProblem.build_logistic, "squared": DualProblem.build_least_squares}


def make_problem(loss, rows, C):
    targets = make_signs(rows)
    if loss == "squared":
        targets = targets + to_dense(rows)[:, 0]
    return BUILDERS[loss](np.arange(len(targets)), targets, C)


def make_kernel_sum(rows, names=("laplacian", "gaussian", "stump", "linear")):
    bank = build_bank(rows, [KernelRequest(name, gamma=[2.0]) for name in names])
    return KernelSet(rows, bank), compute_bank_matrices(bank, rows, rows)


def compute_loss(problem, scores):
    y, costs = problem.targets, problem.costs
    if problem.loss == "squared":
        return costs @ (scores - y) ** 2 / 2
    return costs @ np.logaddexp(0, -y * scores)


def assert_certified(matrices, kernels, solution, tolerance=1e-4, p=np.inf, rho=None):
    """Recompute the primal and dual objectives from the full Gram matrices."""
    weights, forms, separable, loss = solution.weights, 0.0, 0.0, 0.0
    decision_values = solution.compute_decision_values(kernels, np.arange(matrices.shape[1]))
    for index, (problem, beta) in enumerate(
        zip(solution.problems, solution.coefficients, strict=True)
    ):
        assert abs(beta.sum()) <= 1e-9 * np.abs(beta).sum()
        products = matrices[:, problem.rows][:, :, problem.rows] @ beta
        forms, scores = forms + products @ beta, weights @ products
        # The solver centers linear kernels, so the uncentered bias is derived from one score.
        scores += decision_values[problem.rows[0], index] - scores[0]
        loss += compute_loss(problem, scores)
        fractions = np.divide(beta, problem.costs, out=np.zeros(len(beta)), where=beta != 0)
        if problem.loss == "squared":
            separable += beta @ (problem.targets - problem.targets.mean() - fractions / 2)
        else:
            fractions *= problem.targets
            separable += problem.costs @ (special.entr(fractions) + special.entr(1 - fractions))
    primal = weights @ forms / 2 + loss
    norm = np.linalg.norm(forms / forms.max(), np.inf if p == 1 else 1 / (1 - 1 / p)) * forms.max()
    if rho is None:
        assert np.linalg.norm(weights, p) <= 1 + 1e-12
        dual = separable - norm / 2
    else:
        dual = separable - norm**2 / (8 * rho)
        primal += rho / 2 * np.linalg.norm(weights, p) ** 2
    assert solution.converged and (primal - dual) / primal <= tolerance
    assert solution.objective == pytest.approx(dual, rel=tolerance / 10, abs=0)
    assert solution.duality_gap == pytest.approx((primal - dual) / primal, abs=tolerance / 10)


def minimize_primal(matrices, problems, p, rho):
    """Return the optimum by a conic solver, on explicit features."""
    centering = np.eye(matrices.shape[1]) - 1 / matrices.shape[1]
    values, vectors = np.linalg.eigh(centering @ matrices @ centering)
    features = vectors * np.sqrt(np.maximum(values, 0))[:, None]
    blocks = [cp.Variable((len(centering), len(problems))) for _ in matrices]
    scores, biases = sum(map(operator.matmul, features, blocks)), cp.Variable(len(problems))
    d = cp.Variable(len(matrices), nonneg=True)
    total = sum(cp.quad_over_lin(block, d[k]) for k, block in enumerate(blocks)) / 2
    for index, problem in enumerate(problems):
        f, y = scores[problem.rows, index] + biases[index], problem.targets
        losses = (f - y) ** 2 / 2 if problem.loss == "squared" else cp.logistic(cp.multiply(-y, f))
        total += problem.costs @ losses
    if rho is None:
        return cp.Problem(cp.Minimize(total), [cp.norm(d, p) <= 1]).solve(cp.CLARABEL)
    return cp.Problem(cp.Minimize(total + rho / 2 * cp.norm(d, p) ** 2)).solve(cp.CLARABEL)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("p", "rho", "class_count"),
    [(np.inf, None, 2), (1.25, None, 2), (1, None, 2), (2, 0.1, 2), (1, 5.0, 3), (1.5, None, 4)],
)
def test_optimum_matches_general_purpose_solver(loss, p, rho, class_count):
    rows, costs = make_rows("narrow", 30), np.linspace(0.5, 4, 30)
    kernels, matrices = make_kernel_sum(rows, ("gaussian", "stump", "linear"))
    labels = (np.sin(5 * rows[:, 0]) + rows[:, 1]).argsort().argsort() * class_count // 30
    problems = [BUILDERS[loss](*pair, costs[pair[0]]) for pair in iter_class_pairs(labels)]
    solution = solve(kernels, problems, SolverSettings(p, rho, tolerance=1e-6))
    assert_certified(matrices, kernels, solution, 1e-6, p, rho)
    assert solution.objective == pytest.approx(
        minimize_primal(matrices, problems, p, rho), rel=2e-6
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_linear_kernel_matches_scikit_learn(loss):
    rows, weights = make_rows("narrow", 200), np.linspace(0, 2, 200)
    problem = make_problem(loss, rows, 3 * weights)
    bank = build_bank(rows, [KernelRequest("linear")])
    kernels, C = KernelSet(rows, bank), 3 / bank.divisor[0]
    solution = solve(kernels, [problem], SolverSettings(tolerance=1e-12))
    if loss == "squared":
        expected = Ridge(1 / C).fit(rows, problem.targets, weights).predict(rows)
    else:
        model = LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12)
        expected = model.fit(rows, problem.targets, weights).decision_function(rows)
    scores = solution.compute_decision_values(kernels, np.arange(200))[:, 0]
    assert scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("strategy", [Strategy.NEWTON_CG, Strategy.MATRIX_FREE_NEWTON_CG])
def test_float32_solves_are_certified_along_a_path(loss, strategy):
    rows = make_rows("narrow", 500)
    rows[400:] = rows[:100]  # duplicates, of which some have different targets
    (kernels, matrices), solution = make_kernel_sum(rows), None
    for C in (1e-4, 1.0, 100.0, 1e4, 1e6, 10.0):
        problems = [make_problem(loss, rows, C)]
        solution = solve(kernels, problems, SolverSettings(np.inf), solution, strategy=strategy)
        assert solution.strategy is strategy
        assert_certified(matrices, kernels, solution)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", DATA_KINDS)
def test_storage_formats(loss, kind):
    rows = make_rows(kind, 80)
    kernels, matrices = make_kernel_sum(rows)
    solution = solve(kernels, [make_problem(loss, rows, 10.0)], SolverSettings(p=2))
    assert solution.strategy == "newton_cg"
    assert_certified(matrices, kernels, solution, p=2)


@pytest.mark.parametrize("loss", LOSSES)
def test_precomputed_kernel_matches_its_formula(loss):
    rows = make_rows("narrow", 60)
    gram = compute_gram("laplacian", rows)
    kernels = wrap_gram_matrices(gram, np.ones(1))
    assert_certified(gram[None], kernels, solve(kernels, [make_problem(loss, rows, 10.0)]))


@pytest.mark.parametrize("loss", LOSSES)
def test_indefinite_kernel_terminates_with_finite_coefficients(loss):
    noise = np.random.default_rng(0).normal(size=(40, 40))
    kernels = wrap_gram_matrices(noise + noise.T + np.eye(40), np.ones(1))
    solution = solve(kernels, [make_problem(loss, make_rows("narrow", 40), 10.0)])
    assert np.isfinite(solution.beta).all() and np.isfinite(solution.biases).all()


@pytest.mark.parametrize("tolerance", [1e-2, 1e-6])
def test_logistic_loss_converges_on_a_kernel_of_large_amplitude(tolerance):
    rows = 30 * make_rows("narrow", 40)
    kernels, matrices = make_kernel_sum(rows, ("stump", "polynomial"))
    problem = DualProblem.build_logistic(np.arange(40), np.sign(rows[:, 0] - 12), 0.3)
    solution = solve(kernels, [problem], SolverSettings(np.inf, tolerance=tolerance))
    assert_certified(matrices, kernels, solution, tolerance)


@pytest.mark.parametrize("p", [np.inf, 1.33])
def test_many_class_pairs(p):
    rows = make_rows("narrow", 200)
    kernels, matrices = make_kernel_sum(rows)
    labels = (rows[:, 0] ** 2 * 14).astype(int)
    problems = [DualProblem.build_logistic(*pair, 20.0) for pair in iter_class_pairs(labels)]
    assert_certified(matrices, kernels, solve(kernels, problems, SolverSettings(p)), p=p)


@pytest.mark.parametrize(("scale", "offset"), [(1e-14, 0), (1e12, 0), (1e-60, 0), (1, 1e9)])
def test_predictions_follow_the_scale_and_offset_of_targets(scale, offset):
    rows = make_rows("narrow", 500)
    kernels, problem = make_kernels(rows, "laplacian"), make_problem("squared", rows, 5.0)
    gram = (
        compute_gram("laplacian", rows)
        / build_bank(rows, [KernelRequest("laplacian", gamma=[0.5])]).divisor[0]
    )
    system = np.block([[gram + np.eye(500) / 5, np.ones((500, 1))], [np.ones(500), 0]])
    *beta, bias = np.linalg.solve(system, np.append(problem.targets, 0))
    scaled = problem._replace(targets=problem.targets * scale + offset)
    solution = solve(kernels, [scaled], SolverSettings(tolerance=1e-8))
    scores = solution.compute_decision_values(kernels, problem.rows)[:, 0]
    assert solution.converged
    assert (scores - offset) / scale == pytest.approx(gram @ beta + bias, abs=1e-3)


def test_result_does_not_depend_on_the_thread_count():
    rows, results, original_count = make_rows("narrow", 1601), [], count_free_threads()
    kernels, problem = make_kernels(rows, "laplacian"), make_problem("logistic", rows, 10.0)
    try:
        for thread_count in (1, 3):
            set_thread_count(thread_count)
            results.append(solve(kernels, [problem]))
    finally:
        set_thread_count(original_count)
    assert results[0].converged and np.array_equal(results[0].beta, results[1].beta)


def test_degenerate_problems_give_constant_models():
    rows, indices = make_rows("narrow", 20), np.arange(20)
    kernels = make_kernels(rows, "gaussian")
    solution = solve(kernels, [DualProblem.build_least_squares(indices, np.full(20, 0.1), 1.0)])
    assert solution.converged and not solution.beta.any() and solution.biases == [0.1]
    signs = [make_signs(rows), np.ones(4), -np.ones(9), np.ones(0)]
    solution = solve(
        kernels, [DualProblem.build_logistic(indices[: len(y)], y, 1.0) for y in signs]
    )
    assert solution.converged and not solution.beta[20:].any()
    assert solution.biases[1:] == pytest.approx([np.log(5), -np.log(10), 0])
    signs = np.where(indices < 5, 1.0, -1.0)
    kernels = make_kernels(np.ones((20, 2)), "gaussian")
    solution = solve(kernels, [DualProblem.build_logistic(indices, signs, 1.0)])
    scores = solution.compute_decision_values(kernels, indices)
    assert solution.converged and special.expit(scores) == pytest.approx(0.25, abs=1e-3)


@pytest.mark.parametrize("loss", LOSSES)
def test_deadline_returns_a_model_no_worse_than_a_constant(loss, monkeypatch):
    rows = make_rows("narrow", 700)
    kernels, problem = make_kernels(rows, "laplacian"), make_problem(loss, rows, 100.0)
    optimum, losses = solve(kernels, [problem]).objective, []
    for deadline in (0, 6, 20):
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", iter(range(1, 1000)).__next__)
            solution = solve(kernels, [problem], SolverSettings(tolerance=1e-12, deadline=deadline))
        assert not solution.converged and solution.objective <= optimum * (1 + 1e-4)
        scores = solution.compute_decision_values(kernels, problem.rows)[:, 0]
        losses.append(compute_loss(problem, scores))
    assert losses[2] < losses[0] and losses[1] <= losses[0]


def test_progress_is_reported_and_cancels():
    rows, reports = make_rows("narrow", 300), []
    kernels, problem = make_kernels(rows, "laplacian"), make_problem("logistic", rows, 100.0)
    solve(kernels, [problem], monitor=reports.append)
    fractions = [report.fraction for report in reports]
    assert fractions == sorted(fractions) and len(set(fractions)) > 3 and fractions[-1] == 1

    def cancel(progress):
        if progress.fraction > 0.1:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        solve(kernels, [problem], monitor=cancel)


def test_invalid_requests_are_rejected():
    rows = make_rows("narrow", 20)
    kernels, problem = make_kernels(rows, "gaussian"), make_problem("logistic", rows, 1.0)
    with pytest.raises(InputError, match='"smo" does not support "loss": "logistic"'):
        solve(kernels, [problem], SolverSettings(method="smo"))
    with pytest.raises(ValueError, match="strategy=decomposition"):
        solve(kernels, [problem], strategy=Strategy.DECOMPOSITION)
    with pytest.raises(ValueError, match="strategy=newton_cg"):
        solve(kernels, [problem._replace(loss=None)], strategy=Strategy.NEWTON_CG)
    with pytest.raises(InputError, match="overflow"):
        solve(make_kernels(rows * 1e40, "polynomial", degree=[9]), [problem])


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("max_bytes", "expected"), [(8 * 90**2, "newton_cg"), (4 * 60**2 - 1, "matrix_free_newton_cg")]
)
def test_memory_budget_selects_strategy(class_count, max_bytes, expected):
    rows = make_rows("narrow", 90)
    kernels, matrices = make_kernel_sum(rows)
    labels = rows[:, 0].argsort().argsort() % class_count
    problems = [DualProblem.build_logistic(*pair, 5.0) for pair in iter_class_pairs(labels)]
    thresholds = StrategyThresholds(max_stored_gram_bytes=max_bytes)
    solution = solve(kernels, problems, SolverSettings(np.inf), thresholds=thresholds)
    assert solution.strategy == expected
    assert_certified(matrices, kernels, solution)
