import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from kernmill_solver.optimize.problem import DualPoint, DualProblem
from kernmill_solver.optimize.solution import Strategy
from kernmill_solver.optimize.solve import solve
from kernmill_solver.optimize.svm.backend import StoppingCriteria
from kernmill_solver.optimize.svm.cpu.backend import CpuBackend
from tests.solver.reference import (
    assert_converged,
    compute_gram,
    make_kernels,
    make_rows,
    make_signs,
)


class SingleWorkingSetBackend(CpuBackend):
    """Fails if the decomposition selects a working set smaller than the active set."""

    def create_working_set(self, operator, positions, *, lazy):
        assert positions is None
        return super().create_working_set(operator, positions, lazy=lazy)


@pytest.mark.parametrize("name", ["stump", "histogram_intersection"])
@pytest.mark.parametrize("task", ["classification", "regression", "one_class"])
def test_augmented_lagrangian_converges_without_working_sets(task, name):
    rows = make_rows("narrow", 3000)
    rows[:, 2] = np.round(rows[:, 2] * 4)  # ties
    all_rows, signs, kernels = np.arange(3000), make_signs(rows), make_kernels(rows, name)
    problem = {
        "classification": DualProblem.build_classification(all_rows, signs, 0.5),
        "regression": DualProblem.build_regression(all_rows, signs * rows[:, 0], 0.5, 0.1),
        "one_class": DualProblem.build_one_class(all_rows, 1.0, 0.3),
    }[task]
    expected = solve(kernels, [problem], strategy=Strategy.DECOMPOSITION)
    solution = solve(
        kernels,
        [problem],
        strategy=Strategy.AUGMENTED_LAGRANGIAN,
        backend_type=SingleWorkingSetBackend,
    )
    assert solution.converged and solution.strategy == "augmented_lagrangian"
    assert solution.objective == pytest.approx(expected.objective, rel=1e-4)
    if task != "one_class":
        assert_converged(compute_gram(name, rows), kernels, solution)


@pytest.mark.parametrize(("row_count", "column_count"), [(90, 1500), (2400, 70)])
def test_precomputed_gram_matrix_reaches_the_optimum(row_count, column_count):
    rows = np.random.default_rng(0).normal(size=(row_count, column_count))
    kernels = make_kernels(rows, "gaussian", 1 / column_count)
    problem = DualProblem.build_classification(np.arange(row_count), make_signs(rows), 10.0)
    solution = solve(kernels, [problem], backend_type=SingleWorkingSetBackend)
    assert_converged(rbf_kernel(rows, gamma=1 / column_count), kernels, solution)


@pytest.mark.parametrize(("row_count", "expected_counts"), [(2, [2]), (5, [4, 5]), (70, [4, 8])])
def test_smo_step_prefetches_correct_kernel_rows_on_wide_data(row_count, expected_counts):
    rows, all_rows = make_rows("wide", row_count), np.arange(row_count)
    backend = CpuBackend(make_kernels(rows, "gaussian"))
    problem = DualProblem.build_classification(all_rows, all_rows % 2 * 2 - 1, 1.0)
    working_set = backend.create_working_set(backend.create_operator(np.float64), None, lazy=True)
    point = DualPoint(
        np.zeros(row_count), problem.targets.copy(), problem.lower, problem.upper, 0.0
    )
    _, step_count = backend.solve_working_set(
        working_set, point, StoppingCriteria(0.0, 0.0, 0.0, 1)
    )
    is_computed, expected = working_set.is_computed, rbf_kernel(rows, gamma=0.5)
    assert step_count == 1 and is_computed.sum() in expected_counts
    assert working_set.gram[is_computed, :row_count] == pytest.approx(
        expected[is_computed], abs=1e-10
    )
    assert point.gradient == pytest.approx(problem.targets - expected @ point.beta, abs=1e-10)
