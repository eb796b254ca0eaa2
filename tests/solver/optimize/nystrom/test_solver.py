"""Nyström fits, against SciPy on explicit features and against the exact fit."""

import itertools
import threading
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import linalg, optimize
from scipy.special import expit

from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.fingerprints import hash_rows
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.optimize import monitor
from kernmill_solver.optimize.nystrom.schedule import estimate_fit_bytes
from kernmill_solver.optimize.problem import DualProblem
from kernmill_solver.optimize.solution import SolverSettings, Strategy
from kernmill_solver.optimize.solve import solve
from tests.solver.reference import (
    compute_kernel,
    iter_class_pairs,
    make_kernels,
    make_rows,
    make_signs,
)

LOSSES = ["squared", "logistic"]


def build_problem(loss, rows, C=3.0):
    signs, rng = make_signs(rows), np.random.default_rng(1)
    indices, costs = np.arange(len(signs)), C * rng.uniform(0.5, 2, len(signs))
    if loss == "logistic":
        return DualProblem.build_logistic(indices, signs, costs)
    return DualProblem.build_least_squares(indices, 5 + signs + rng.normal(size=len(signs)), costs)


def solve_with_centers(kernels, problems, centers, callback=None, **settings):
    settings = SolverSettings(**{"p": np.inf, "centers": centers} | settings)
    return solve(kernels, problems, settings, monitor=callback)


def compute_loss(problem, scores):
    """Return the weighted loss and its gradient with respect to `scores`."""
    targets, costs = problem.targets, problem.costs
    if problem.loss == "squared":
        return costs @ (scores - targets) ** 2 / 2, costs * (scores - targets)
    return costs @ np.logaddexp(0, -targets * scores), -costs * targets * expit(-targets * scores)


def minimize_on_features(problem, cross_matrix, center_matrix):
    """Return the optimal objective, from SciPy on whitened features of the zero-sum subspace."""
    null_space = linalg.null_space(np.ones((1, len(center_matrix))))
    values, vectors = linalg.eigh(null_space.T @ center_matrix @ null_space)
    is_kept = values > 1e-11 * values.max()
    features = cross_matrix @ null_space @ (vectors[:, is_kept] / np.sqrt(values[is_kept]))

    def evaluate(parameters):
        weights = parameters[1:]
        value, slopes = compute_loss(problem, features @ weights + parameters[0])
        return value + weights @ weights / 2, np.r_[slopes.sum(), slopes @ features + weights]

    options = {"ftol": 1e-14, "gtol": 1e-9, "maxcor": 30}
    start = np.zeros(1 + is_kept.sum())
    return optimize.minimize(evaluate, start, jac=True, method="L-BFGS-B", options=options).fun


def assert_gap_is_valid(name, rows, kernels, solution, tolerance):
    """Check that the reported dual and primal objectives enclose SciPy's optimum."""
    primal = optimum = 0.0
    for index, (problem, beta) in enumerate(
        zip(solution.problems, solution.coefficients, strict=True)
    ):
        support = beta.nonzero()[0]
        assert abs(beta.sum()) <= 1e-12 * np.abs(beta).sum()
        matrix = compute_kernel(name, rows[problem.rows], rows[problem.rows[support]], 0.5)
        scores = solution.compute_decision_values(kernels, problem.rows)[:, index]
        primal += (
            compute_loss(problem, scores)[0] + beta[support] @ matrix[support] @ beta[support] / 2
        )
        optimum += minimize_on_features(problem, matrix, matrix[support])
    rounding = tolerance / 10
    assert solution.strategy is Strategy.NYSTROM
    assert solution.converged and solution.duality_gap <= tolerance
    assert solution.objective <= optimum * (1 + rounding) <= primal * (1 + 2 * rounding)
    assert primal == pytest.approx(solution.objective / (1 - solution.duality_gap), rel=rounding)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("name", "kind", "row_count", "centers", "tolerance"),
    [
        ("laplacian", "narrow", 6000, 20, 1e-4),  # warm start on a sample of the rows
        ("laplacian", "mixed", 1500, 270, 1e-2),  # two sets of centers
        ("stump", "narrow", 1500, 25, 1e-4),  # conditionally positive definite
        ("linear", "narrow", 1500, 25, 1e-4),  # singular
        ("gaussian", "text", 600, 25, 1e-8),  # float64
    ],
)
def test_gap_encloses_optimum_on_explicit_features(loss, name, kind, row_count, centers, tolerance):
    rows = make_rows(kind, row_count)
    kernels = make_kernels(rows, name)
    solution = solve_with_centers(
        kernels, [build_problem(loss, rows)], centers, tolerance=tolerance
    )
    assert len(solution.support) == centers
    assert_gap_is_valid(name, rows, kernels, solution, tolerance)


def test_flat_kernel_with_large_costs_is_refined_in_float64():
    rows = make_rows("narrow", 300)
    kernels, problem = make_kernels(rows, "gaussian"), build_problem("squared", rows, C=1e5)
    solution = solve_with_centers(kernels, [problem], 30)
    assert_gap_is_valid("gaussian", rows, kernels, solution, 1e-4)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("centers", [120, 1000])
def test_all_rows_as_centers_match_exact_fit(loss, centers):
    rows = make_rows("narrow", 120)
    requests = [KernelRequest(name) for name in ("laplacian", "gaussian", "stump", "linear")]
    kernels, problems = KernelSet(rows, build_bank(rows, requests)), [build_problem(loss, rows)]
    solutions = [
        solve_with_centers(kernels, problems, count, tolerance=1e-10) for count in (centers, None)
    ]
    actual, expected = (item.compute_decision_values(kernels, np.arange(120)) for item in solutions)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert solutions[0].objective == pytest.approx(solutions[1].objective, rel=1e-8)


def test_class_pairs_share_centers_that_include_rare_class():
    rows = make_rows("narrow", 900)
    labels = (4 * rows[:, 0]).astype(int)
    labels[:2] = 4
    problems = [DualProblem.build_logistic(*pair, 2.0) for pair in iter_class_pairs(labels)]
    kernels = make_kernels(rows, "laplacian")
    solution = solve_with_centers(kernels, problems, 24)
    assert len(solution.support) == 24 and set(labels[solution.support]) == set(range(5))
    assert_gap_is_valid("laplacian", rows, kernels, solution, 1e-4)
    np.testing.assert_array_equal(solve_with_centers(kernels, problems, 24).beta, solution.beta)
    with pytest.raises(InputError, match=r"at least the number of classes \(5\)") as error:
        solve_with_centers(kernels, problems, 4)
    assert error.value.field == "centers"


@pytest.mark.parametrize("loss", LOSSES)
def test_duplicate_rows_give_distinct_centers(loss):
    rows = np.round(2 * make_rows("narrow", 3000))
    kernels = make_kernels(rows, "laplacian")
    solution = solve_with_centers(kernels, [build_problem(loss, rows)], 100)
    assert len(np.unique(rows[solution.support], axis=0)) == len(solution.support) == 27
    assert_gap_is_valid("laplacian", rows, kernels, solution, 1e-4)


def test_one_center_or_constant_target_gives_constant_model():
    rows = make_rows("narrow", 50)
    kernels, problem = make_kernels(rows, "laplacian"), build_problem("squared", rows)
    for centers, targets in ((1, problem.targets), (10, np.full(50, 2.0))):
        solution = solve_with_centers(kernels, [problem._replace(targets=targets)], centers)
        assert solution.converged
        np.testing.assert_allclose(solution.beta, 0, atol=1e-9)
        assert solution.biases[0] == pytest.approx(np.average(targets, weights=problem.costs))


def test_missing_classes_and_zero_costs_match_exact_fit():
    rows = make_rows("narrow", 60)
    kernels, problem = make_kernels(rows, "laplacian"), build_problem("logistic", rows)
    problem.lower[:5] = problem.upper[:5] = 0
    one_class = problem.select_rows(problem.targets < 0)
    for problems in ([problem.select_rows(slice(0)), problem, one_class], [one_class]):
        actual, expected = (
            solve_with_centers(kernels, problems, count, tolerance=1e-10) for count in (60, None)
        )
        assert actual.converged
        np.testing.assert_allclose(actual.beta, expected.beta, atol=1e-2)
        np.testing.assert_allclose(actual.biases, expected.biases, atol=1e-3)


def test_weights_are_learned_by_exact_fit():
    rows = make_rows("narrow", 200)
    requests = [KernelRequest("gaussian", gamma=[0.01, 3.0])]
    kernels, problems = (
        KernelSet(rows, build_bank(rows, requests)),
        [build_problem("squared", rows)],
    )
    actual, expected = (solve_with_centers(kernels, problems, count, p=2.0) for count in (20, None))
    assert len(actual.support) == 20
    np.testing.assert_allclose(actual.weights, expected.weights, atol=0.02)


def test_deadline_at_any_time_gives_usable_model(monkeypatch):
    rows = make_rows("narrow", 2500)
    kernels, problem = make_kernels(rows, "laplacian"), build_problem("logistic", rows)
    constant_loss = compute_loss(problem, np.zeros(len(rows)))[0]
    clock = itertools.count()  # advances with each check of the deadline
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    solve_with_centers(kernels, [problem], 260, deadline=np.inf)
    check_count, gaps = next(clock), []
    for fraction in (0, 0.3, 0.5, 0.8):
        solution = solve_with_centers(
            kernels, [problem], 260, deadline=next(clock) + fraction * check_count
        )
        scores = solution.compute_decision_values(kernels, problem.rows)[:, 0]
        assert compute_loss(problem, scores)[0] < 0.6 * constant_loss
        gaps.append(solution.duality_gap)
    assert gaps[0] == 1 and 1e-4 < gaps[-1] < 1


def test_expired_deadline_is_respected_with_few_centers():
    rows = make_rows("narrow", 20_000)
    kernels, problem = make_kernels(rows, "laplacian"), build_problem("squared", rows)
    solution = solve_with_centers(kernels, [problem], 200, deadline=time.monotonic() - 1)
    assert solution.beta.any() and not solution.converged


def test_progress_increases_and_callback_cancels(monkeypatch):
    monkeypatch.setattr(monitor, "_MIN_REPEAT_SECONDS", 0)
    rows, reports = make_rows("narrow", 3000), []
    kernels, problems = make_kernels(rows, "laplacian"), [build_problem("squared", rows)]
    solution = solve_with_centers(kernels, problems, 260, reports.append)
    fractions = [report.fraction for report in reports]
    assert fractions == sorted(fractions) and len(set(fractions)) > 5 and fractions[-1] == 1
    assert reports[-1].duality_gap == solution.duality_gap

    def cancel_when_half_done(progress):
        if progress.fraction > 0.5:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        solve_with_centers(kernels, problems, 260, cancel_when_half_done)


def test_callback_cancels_during_preparation():
    rows, is_released = make_rows("narrow", 60), threading.Event()
    bank = build_bank(rows, [KernelRequest("laplacian")])

    def hash_when_released(matrix):
        is_released.wait(60)
        return hash_rows(matrix)

    def cancel(progress):
        raise InterruptedError

    kernels = KernelSet(rows, bank, hash_when_released)
    with pytest.raises(InterruptedError):
        solve_with_centers(kernels, [build_problem("squared", rows)], 10, cancel)
    assert "fingerprints" not in vars(kernels)
    is_released.set()


def test_memory_estimate_bounds_peak_allocation():
    rows = make_rows("narrow", 4000)
    kernels, problems = make_kernels(rows, "laplacian"), [build_problem("squared", rows)]
    tracemalloc.start()
    try:
        solve_with_centers(kernels, problems, 1200, tolerance=1e-2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < estimate_fit_bytes(4000, 1200) < 3 * peak_bytes


def test_unsupported_loss_and_overflow_raise_input_error():
    rows = make_rows("narrow", 60)
    problem = DualProblem.build_classification(np.arange(60), make_signs(rows), 1.0)
    with pytest.raises(InputError, match='"loss"') as error:
        solve_with_centers(make_kernels(rows, "gaussian"), [problem], 10)
    assert error.value.field == "centers"
    kernels = make_kernels(1e80 * rows, "polynomial")
    with pytest.raises(InputError, match="overflow"):
        solve_with_centers(kernels, [build_problem("squared", rows)], 10)
