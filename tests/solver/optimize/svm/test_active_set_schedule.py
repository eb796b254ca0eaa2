"""Slow decompositions unshrink early and store their active set, and reach the same optimum."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from kernmill_solver.optimize.problem import DualPoint, DualProblem
from kernmill_solver.optimize.solve import solve
from kernmill_solver.optimize.strategy import StrategyThresholds
from kernmill_solver.optimize.svm import newton
from kernmill_solver.optimize.svm.cpu.backend import CpuBackend
from kernmill_solver.optimize.svm.decomposition import MAX_WORKING_SET_SIZE, DecompositionSolver
from tests.solver.reference import assert_converged, make_kernels, make_signs


def solve_and_record(rows, gamma, problem, backend_type=CpuBackend, **thresholds):
    """Check the solution, and return the sizes of each working set's active set and its own."""
    sizes = []

    class RecordingBackend(backend_type):
        def create_working_set(self, operator, positions, *, lazy):
            sizes.append((len(operator), len(operator if positions is None else positions)))
            return super().create_working_set(operator, positions, lazy=lazy)

    kernels = make_kernels(rows, "gaussian", gamma)
    solution = solve(
        kernels,
        [problem],
        thresholds=StrategyThresholds(**thresholds),
        backend_type=RecordingBackend,
    )
    assert_converged(rbf_kernel(rows, gamma=gamma), kernels, solution)
    return np.array(sizes)


class LimitedBackend(CpuBackend):
    def supports_large_working_sets(self):
        return False


@pytest.mark.parametrize(
    ("options", "is_stored"),
    [
        ({}, True),
        ({"max_active_gram_bytes": 4 * MAX_WORKING_SET_SIZE**2}, False),
        ({"backend_type": LimitedBackend}, False),
    ],
)
def test_active_set_is_stored_within_the_limits(options, is_stored):
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(size=(2600, 12)), rng.normal(size=2600)
    problem = DualProblem.build_regression(np.arange(2600), targets, 100.0, 0.05)
    sizes = solve_and_record(rows, 0.2, problem, **options)
    assert (sizes[:, 1].max() > MAX_WORKING_SET_SIZE) == is_stored


def test_unshrinking_restores_a_consistent_gradient(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(3500, 6))
    problem = DualProblem.build_classification(np.arange(3500), make_signs(rows, noise=0.6), 300.0)
    unshrink, errors = DecompositionSolver._unshrink_active_set, []
    gram = rbf_kernel(rows, gamma=0.2)

    def unshrink_and_check(solver):
        unshrink(solver)
        point = solver._point
        if len(point.beta) == len(rows):  # not the subsample
            errors.append(np.ptp(point.gradient - problem.targets + gram @ point.beta))

    monkeypatch.setattr(DecompositionSolver, "_unshrink_active_set", unshrink_and_check)
    solve_and_record(rows, 0.2, problem)
    assert errors and max(errors) < 0.02


def test_single_working_set_converges_with_too_many_free_rows_for_newton(monkeypatch):
    monkeypatch.setattr(newton, "MAX_FREE_COUNT", 100)
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(size=(500, 6)), rng.normal(size=500)
    problem = DualProblem.build_regression(np.arange(500), targets, 1000.0, 0.05)
    assert len(solve_and_record(rows, 0.3, problem)) > 0


def test_newton_step_is_optimal_for_the_rows_that_remain_free():
    rng = np.random.default_rng(0)
    rows, targets, bounds = rng.normal(size=(128, 4)), rng.normal(size=128), np.ones(128)
    gram, beta = rbf_kernel(rows, gamma=0.5), np.resize([0.5, -0.5], 128)
    point = DualPoint(beta, targets - gram @ beta, -bounds, bounds, 0.0)
    operator = CpuBackend(make_kernels(rows, "gaussian")).create_operator(np.float64)
    assert newton.apply_newton_step(operator, point) > 0
    free = point.find_free()
    assert 2 < len(free) < 100  # most rows were fixed through the explicit inverse
    assert np.ptp((targets - gram @ point.beta)[free]) < 1e-8
    assert point.beta.sum() == pytest.approx(0, abs=1e-9)
