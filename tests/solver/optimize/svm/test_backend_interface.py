"""The generic solvers run on a NumPy backend that implements only the abstract methods."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.operator import KernelOperator, skip_cancellation_check
from kernmill_solver.optimize.duality_gap import compute_duality_gap, compute_slopes
from kernmill_solver.optimize.problem import DualProblem
from kernmill_solver.optimize.solution import SolverSettings
from kernmill_solver.optimize.solve import solve
from kernmill_solver.optimize.svm.backend import Backend
from tests.solver.reference import make_rows, make_signs


class DenseOperator(KernelOperator):
    dtype, cost, fits_float32 = np.float64, 1.0, False
    check_cancelled = staticmethod(skip_cancellation_check)

    def __init__(self, matrices, rows, weights):
        self.matrices, self.rows, self.weights = matrices, rows, weights

    def __len__(self):
        return len(self.rows)

    @property
    def basis(self):
        return SimpleNamespace(
            size=len(self.weights), project_weights=np.array, to_kernel_products=np.array
        )

    def with_weights(self, weights, *, use_tables=True):
        return DenseOperator(self.matrices, self.rows, weights)

    def with_kernel_of(self, other):
        return self.with_weights(other.weights)

    def select_rows(self, positions):
        return DenseOperator(self.matrices, self.rows[positions], self.weights)

    def get_blocks(self, targets, sources):
        targets = self.rows if targets is None else self.rows[targets]
        sources = self.rows if sources is None else self.rows[sources]
        return self.matrices[:, targets[:, None], sources]

    def compute_diagonal(self):
        return self.weights @ self.matrices[:, self.rows, self.rows]

    def compute_block(self, positions, *, up_to_centering=False):
        return np.tensordot(self.weights, self.get_blocks(positions, positions), 1)

    def multiply(self, beta, sources=None, targets=None):
        return self.multiply_basis(beta, sources, targets) @ self.weights

    def multiply_basis(self, beta, sources=None, targets=None, out=None):
        products = (self.get_blocks(targets, sources) @ beta).T
        return products if out is None else np.add(out, products, out=out)


class DenseBackend(Backend):
    """Supports classification with Gaussian kernels, by SMO on the maximal violating pair."""

    def create_operator(self, dtype, zero_sum=True):
        X, terms = self.kernels.matrix, self.kernels.table.terms
        matrices = np.array([term["weight"] * rbf_kernel(X, gamma=term["gamma"]) for term in terms])
        return DenseOperator(matrices, np.arange(len(X)), np.ones(len(terms)))

    def create_working_set(self, operator, positions, *, lazy):
        return operator.compute_block(positions)

    def solve_working_set(self, gram, point, criteria):
        beta, gradient, gain = point.beta, point.gradient, 0.0
        target_violation = criteria.violation_fraction * compute_duality_gap(point)[2]
        for step_count in range(criteria.max_steps):
            gap, _, violation = compute_duality_gap(point)
            if (
                gap <= criteria.tolerance * abs(criteria.objective + gain)
                or violation <= target_violation
            ):
                return gain, step_count
            up, down = compute_slopes(point)
            i, j = up.argmax(), down.argmin()
            curvature = gram[i, i] + gram[j, j] - 2 * gram[i, j]
            step = min(violation / curvature, point.upper[i] - beta[i], beta[j] - point.lower[j])
            beta[[i, j]] += step, -step
            gradient -= step * (gram[i] - gram[j])
            gain += step * (violation - step * curvature / 2)
        return gain, criteria.max_steps


@pytest.mark.parametrize(
    ("row_count", "gamma", "p", "expected_strategy"),
    [
        (2100, [5.0], 2, "decomposition"),
        (150, [0.5, 5.0, 50.0], 1.33, "alternating_mkl"),
        (150, [0.5, 5.0, 50.0], 1, "alternating_mkl"),
    ],
)
def test_minimal_backend_reaches_the_cpu_optimum(row_count, gamma, p, expected_strategy):
    rows = make_rows("narrow", row_count)
    kernels = KernelSet(
        rows, build_bank(rows, [KernelRequest("gaussian", gamma=gamma)], "variance")
    )
    problems = [DualProblem.build_classification(np.arange(row_count), make_signs(rows), 0.5)]
    expected = solve(kernels, problems, SolverSettings(p=p))
    solution = solve(kernels, problems, SolverSettings(p=p), backend_type=DenseBackend)
    assert solution.converged and solution.strategy == expected_strategy
    assert solution.objective == pytest.approx(expected.objective, rel=2e-4)
