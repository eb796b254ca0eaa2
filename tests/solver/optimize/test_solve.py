"""Single-kernel solutions match LIBSVM, through scikit-learn, and a float64 duality gap."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.svm import SVC, SVR, OneClassSVM

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.threads import count_available_cpus, set_thread_count
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.optimize import monitor
from kernmill_solver.optimize.problem import DualProblem
from kernmill_solver.optimize.solution import SolverSettings
from kernmill_solver.optimize.solve import solve
from tests.solver.reference import (
    DATA_KINDS,
    KERNEL_TYPES,
    assert_converged,
    compute_certificate,
    compute_gram,
    compute_kernel,
    make_kernels,
    make_rows,
    make_signs,
    solve_classification,
)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("name", KERNEL_TYPES)
def test_decision_values_match_libsvm(name, kind):
    rows, new_rows = make_rows(kind, 120), make_rows(kind, 30, seed=1)
    signs, kernels = make_signs(rows), make_kernels(rows, name)
    solution = solve_classification(kernels, signs, 2.0, tolerance=1e-9)
    reference = SVC(kernel="precomputed", C=2.0, tol=1e-9).fit(compute_gram(name, rows), signs)
    scores = KernelMachine.from_solution(kernels, solution).compute_outputs(new_rows)[:, 0]
    assert scores == pytest.approx(
        reference.decision_function(compute_kernel(name, new_rows, rows, 0.5)), abs=2e-3
    )


@pytest.mark.parametrize("C", [1e-5, 1e-3, 1e3])
def test_default_tolerance_predicts_like_libsvm_at_extreme_c(C):
    rows = make_rows("narrow", 500)
    signs = np.where(make_signs(rows, noise=0.1) > 0, 1.0, -1.0)
    signs[np.flatnonzero(signs == np.sign(signs.sum()))[: int(abs(signs.sum())) // 2]] *= -1
    kernels = make_kernels(rows, "gaussian", 5.0)
    expected = SVC(C=C, gamma=5.0, tol=1e-9).fit(rows, signs).decision_function(rows)
    scores = solve_classification(kernels, signs, C).compute_decision_values(
        kernels, np.arange(500)
    )[:, 0]
    assert np.abs(scores - expected).max() < 0.02 * expected.std()


@pytest.mark.parametrize(
    ("kind", "name", "C"),
    [
        ("narrow", "gaussian", 10.0),
        ("narrow", "stump", 1.0),
        ("narrow", "perceptron", 10.0),
        ("binary", "gaussian", 100.0),
        ("mixed", "linear", 1.0),
        ("mixed", "histogram_intersection", 1.0),
        ("text", "laplacian", 5.0),
    ],
)
def test_reported_gap_holds_in_float64_with_many_working_sets(kind, name, C):
    rows = make_rows(kind, 2200 if kind == "text" else 3000)
    signs = make_signs(rows)
    weights = np.random.default_rng(0).choice([0.5, 1.0, 2.0], len(signs))
    kernels = make_kernels(rows, name)
    assert_converged(
        compute_gram(name, rows), kernels, solve_classification(kernels, signs, C * weights)
    )


@pytest.mark.parametrize("row_count", [150, 2500])
def test_regression_matches_libsvm(row_count):
    rows = make_rows("narrow", row_count)
    targets = 1e6 + np.sin(6 * rows[:, 0]) + np.random.default_rng(0).normal(0, 0.2, row_count)
    kernels, all_rows = make_kernels(rows, "gaussian", 3.0), np.arange(row_count)
    solution = solve(
        kernels,
        [DualProblem.build_regression(all_rows, targets, 3.0, 0.1)],
        SolverSettings(tolerance=1e-6),
    )
    reference = SVR(C=3.0, gamma=3.0, epsilon=0.1, tol=1e-6).fit(rows, targets - 1e6)
    assert solution.compute_decision_values(kernels, all_rows)[:, 0] - 1e6 == pytest.approx(
        reference.predict(rows), abs=2e-3
    )


@pytest.mark.parametrize(
    ("name", "row_count"), [("gaussian", 200), ("gaussian", 2500), ("stump", 200), ("linear", 200)]
)
def test_one_class_matches_libsvm(name, row_count):
    rows = make_rows("narrow", row_count)
    kernels = make_kernels(rows, name, 3.0)
    solution = solve(
        kernels,
        [DualProblem.build_one_class(np.arange(row_count), 1.0, 0.2)],
        SolverSettings(tolerance=1e-9),
    )
    matrix = compute_gram(name, rows, 3.0)
    expected = (
        OneClassSVM(kernel="precomputed", nu=0.2, tol=1e-9).fit(matrix).decision_function(matrix)
    )
    assert solution.objective < 0
    assert KernelMachine.from_solution(kernels, solution).compute_outputs(rows)[
        :, 0
    ] == pytest.approx(expected, abs=2e-3)


def make_ill_conditioned_problem(case):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(700, 4))
    signs = make_signs(rows)
    if case == "large C":
        return rows, signs, "gaussian", 1e-3, 1e5
    if case == "large C, linear":
        return rows, signs, "linear", 1.0, 1e4
    if case == "timestamps":
        rows[:, 0] = 1.7e9 + 100 * rows[:, 0]
        return rows, signs, "gaussian", 1e-3, 1e5
    if case == "duplicates":
        return np.repeat(rows[:70], 10, axis=0), signs, "perceptron", 1.0, 100.0
    if case == "1% positives":
        return rows, np.where(np.arange(700) < 7, 1.0, -1.0), "gaussian", 0.05, 10.0
    return rows * [1, 30, 1000, 0.01], signs, "linear", 1.0, 1.0


@pytest.mark.parametrize(
    "case", ["large C", "large C, linear", "timestamps", "duplicates", "1% positives", "unscaled"]
)
def test_ill_conditioned_problems_converge(case):
    rows, signs, name, gamma, C = make_ill_conditioned_problem(case)
    kernels = make_kernels(rows, name, gamma)
    assert_converged(
        compute_gram(name, rows, gamma), kernels, solve_classification(kernels, signs, C)
    )


def test_overflow_raises_input_error():
    rows = make_rows("narrow", 600) * 1e80
    with pytest.raises(InputError, match="overflow"):
        solve_classification(
            make_kernels(rows, "polynomial", 1.0, degree=[5]), make_signs(rows / 1e80), 1.0
        )


def test_constant_kernel_predicts_majority_class():
    kernels = make_kernels(np.ones((9, 2)), "gaussian")
    solution = solve_classification(kernels, np.array([1.0] * 6 + [-1.0] * 3), 1.0)
    assert (solution.objective, solution.weights.tolist()) == (6, [0])
    assert KernelMachine.from_solution(kernels, solution).compute_outputs(
        np.zeros((1, 2))
    ) == pytest.approx(1)


def test_warm_start_reaches_the_optimum():
    rows = make_rows("narrow", 600)
    signs, kernels, solution = make_signs(rows), make_kernels(rows, "laplacian"), None
    for C in (0.1, 0.3, 30.0, 2.0):
        problem = DualProblem.build_classification(np.arange(600), signs, C)
        solution = solve(kernels, [problem], start=solution)
        assert_converged(compute_gram("laplacian", rows), kernels, solution)


def test_monitor_receives_progress_and_can_cancel():
    rows, reports = make_rows("narrow", 6000), []

    def record_progress(progress):
        reports.append(progress)
        if progress.fraction > 0.1:
            raise KeyboardInterrupt

    problem = DualProblem.build_classification(np.arange(6000), make_signs(rows), 10.0)
    with pytest.raises(KeyboardInterrupt):
        solve(make_kernels(rows, "gaussian", 5.0), [problem], monitor=record_progress)
    gaps = [progress.duality_gap for progress in reports if progress.duality_gap]
    assert gaps[-1] < gaps[0]


@pytest.mark.parametrize("name", ["gaussian", "stump"])
def test_result_is_independent_of_thread_count(name):
    rows, results = make_rows("narrow", 5000), []
    try:
        for threads in (1, 3):
            set_thread_count(threads)
            results.append(
                solve_classification(make_kernels(rows, name, 5.0), make_signs(rows), 1.0)
            )
    finally:
        set_thread_count(count_available_cpus())
    assert results[0].coefficients[0] == pytest.approx(results[1].coefficients[0], abs=1e-9)


def test_duplicate_rows_share_coefficients_in_proportion_to_bounds():
    rows = np.tile(make_rows("narrow", 900), (3, 1))
    signs, kernels = make_signs(rows), make_kernels(rows, "gaussian", 5.0)
    solution = solve_classification(kernels, signs, np.repeat([1.0, 2.0, 4.0], 900))
    assert_converged(compute_gram("gaussian", rows, 5.0), kernels, solution)
    first, second, _ = np.split(solution.coefficients[0], 3)
    has_same_label = signs[:900] == signs[900:1800]
    assert second[has_same_label] == pytest.approx(2 * first[has_same_label])


def test_solve_terminates_at_the_optimum_on_ill_conditioned_kernel():
    """The kernel values are near 1e20, and the curvature is in their last six digits."""
    offset = 99_999
    kernels = make_kernels(np.array([[1.0, offset], [2, offset]]), "polynomial", 1.0, degree=[2])
    solution = solve_classification(kernels, np.array([-1, 1]), 1.0)
    # With two rows, the optimal coefficient and objective are both 2 / (K₁₁ + K₂₂ − 2K₁₂).
    optimum = 2 / ((offset**2 + 2) ** 2 + (offset**2 + 5) ** 2 - 2 * (offset**2 + 3) ** 2)
    assert solution.converged
    assert solution.beta == pytest.approx([-optimum, optimum], rel=1e-4, abs=0)
    assert solution.objective == pytest.approx(optimum, rel=1e-4, abs=0)


@pytest.mark.parametrize("row_count", [300, 3000])
def test_expired_deadline_reports_the_true_gap(row_count):
    rows = make_rows("narrow", row_count)
    kernels, signs = make_kernels(rows, "gaussian"), make_signs(rows)
    # A warm start makes the coefficients non-zero, so that the gap is not trivially 1.
    start = solve_classification(kernels, signs, 1.0)
    problem = DualProblem.build_classification(np.arange(row_count), signs, 10.0)
    solution = solve(kernels, [problem], SolverSettings(deadline=time.monotonic()), start)
    dual, gap = compute_certificate(compute_gram("gaussian", rows)[None], kernels, solution)
    assert not solution.converged and gap > 0.01 and dual != 0
    assert solution.objective == pytest.approx(dual, rel=1e-3)
    assert solution.duality_gap == pytest.approx(gap, rel=1e-3)


def test_deadline_after_the_subsample_keeps_an_accurate_model(monkeypatch):
    rows, all_rows = make_rows("narrow", 9000), np.arange(9000)
    signs, kernels = make_signs(rows), make_kernels(rows, "gaussian", 5.0)
    expected = solve_classification(kernels, signs, 10.0).compute_decision_values(kernels, all_rows)
    objectives = set()

    def record_objective(progress):  # subsamples report no objective
        if progress.objective is not None:
            objectives.add(progress.objective)

    # The clock passes the deadline at the second distinct report.
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: len(objectives)))
    problem = DualProblem.build_classification(all_rows, signs, 10.0)
    solution = solve(kernels, [problem], SolverSettings(deadline=1.5), monitor=record_objective)
    assert not solution.converged
    assert np.mean(solution.compute_decision_values(kernels, all_rows) * expected > 0) > 0.95
