"""Strategies are selected as documented, can be forced, and are reported after any fallback."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from kernmill_solver.optimize.problem import DualProblem
from kernmill_solver.optimize.solution import SolverSettings, Strategy
from kernmill_solver.optimize.solve import solve
from kernmill_solver.optimize.svm.cpu.backend import CpuBackend
from tests.solver.reference import (
    assert_converged,
    compute_gram,
    iter_class_pairs,
    make_kernels,
    make_rows,
    make_signs,
    solve_classification,
)


@pytest.mark.parametrize(
    ("name", "row_count", "expected"),
    [
        ("gaussian", 448, "batched_smo"),
        ("gaussian", 449, "decomposition"),
        ("stump", 10_000, "decomposition"),
        ("stump", 10_001, "augmented_lagrangian"),
    ],
)
def test_problem_size_selects_strategy(name, row_count, expected):
    rows = make_rows("narrow", row_count)
    solution = solve_classification(make_kernels(rows, name), make_signs(rows), 0.1)
    assert solution.converged and solution.strategy == expected
    assert replace(solution, strategy=expected).strategy is Strategy(expected)


@pytest.mark.parametrize(
    "strategy", ["batched_mkl", "augmented_lagrangian", "surrogate", "alternating_mkl", "smo_mkl"]
)
def test_unsupported_strategy_is_rejected(strategy):
    rows = make_rows("narrow", 20)
    problem = DualProblem.build_classification(np.arange(20), make_signs(rows), 1.0)
    with pytest.raises(ValueError, match=f"strategy={strategy}"):
        solve(make_kernels(rows, "gaussian"), [problem], strategy=Strategy(strategy))


def test_stalled_batched_solver_falls_back_to_decomposition():
    rows = np.random.default_rng(0).normal(size=(300, 4))
    kernels = make_kernels(rows, "linear")
    problem = DualProblem.build_classification(np.arange(300), make_signs(rows), 1e4)
    solution = solve(kernels, [problem], strategy=Strategy.BATCHED_SMO)
    assert solution.strategy == "decomposition"
    assert_converged(compute_gram("linear", rows), kernels, solution)


@pytest.mark.parametrize(("spread", "expected"), [(0.05, "batched_smo"), (3.0, "decomposition")])
def test_larger_problems_are_batched_only_with_few_support_vectors(spread, expected):
    rng, labels = np.random.default_rng(0), np.arange(1750) % 7
    rows = rng.normal(size=(7, 3))[labels] + spread * rng.normal(size=(1750, 3))
    kernels = make_kernels(rows, "gaussian")
    solution = solve(
        kernels, [DualProblem.build_classification(*pair, 3.0) for pair in iter_class_pairs(labels)]
    )
    assert solution.strategy == expected
    assert_converged(rbf_kernel(rows, gamma=0.5), kernels, solution)


@pytest.mark.parametrize(
    ("kind", "name", "caches_gram"),
    [("narrow", "gaussian", False), ("wide", "gaussian", True), ("wide", "stump", True)],
)
def test_batched_smo_matches_decomposition(kind, name, caches_gram):
    rows, all_rows, cached_kernels = make_rows(kind, 300), np.arange(300), []
    pairs = [pair for pair in iter_class_pairs(all_rows % 12) if 0 not in pair[0]]  # omits rows
    problems = [DualProblem.build_classification(*pair, 3.0) for pair in pairs]
    kernels, settings = make_kernels(rows, name), SolverSettings(tolerance=1e-8)
    decomposed = solve(kernels, problems, settings, strategy=Strategy.DECOMPOSITION)
    assert decomposed.strategy == "decomposition"
    expected = decomposed.compute_decision_values(kernels, all_rows)

    class RecordingBackend(CpuBackend):
        def with_kernels(self, kernels):
            cached_kernels.append(kernels)
            return super().with_kernels(kernels)

    low_c_problems = [DualProblem.build_classification(*pair, 0.5) for pair in pairs]
    warm_start = solve(kernels, low_c_problems, backend_type=RecordingBackend)
    assert bool(cached_kernels) == caches_gram
    for start in (None, warm_start):
        solution = solve(kernels, problems, settings, start)
        assert solution.strategy == "batched_smo"
        assert_converged(compute_gram(name, rows), kernels, solution, 1e-8)
        assert solution.compute_decision_values(kernels, all_rows) == pytest.approx(
            expected, abs=1e-3
        )
