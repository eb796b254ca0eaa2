"""Sparse text, where a linear surrogate of the kernel proposes the steps."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics.pairwise import linear_kernel, manhattan_distances, rbf_kernel
from sklearn.preprocessing import normalize

from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.optimize.problem import DualProblem
from kernmill_solver.optimize.solution import Strategy
from kernmill_solver.optimize.solve import solve
from kernmill_solver.optimize.svm.cpu.backend import CpuBackend
from tests.solver.reference import compute_certificate, make_rows, make_signs

ROW_COUNT = 2600


def make_texts():
    """Return sparse rows of about unit norm, including near-duplicates, and their targets."""
    rng = np.random.default_rng(0)
    rows = sparse.random_array((ROW_COUNT, 3000), density=0.015, format="lil", rng=rng)
    rows[:60] = rows[60:120]
    rows[:60, 0] = 0.05
    rows = sparse.csr_array(normalize(rows.tocsr()).multiply(rng.uniform(0.9, 1, (ROW_COUNT, 1))))
    return rows, rows @ rng.normal(size=3000) + 0.3 * rng.normal(size=ROW_COUNT)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("gaussian", "classification"),
        ("gaussian", "regression"),
        ("gaussian", "one_class"),
        ("linear", "classification"),
        ("stump", "classification"),
    ],
)
def test_surrogate_steps_reach_the_exact_optimum(name, task):
    (rows, scores), all_rows = make_texts(), np.arange(ROW_COUNT)
    problem = {
        "classification": DualProblem.build_classification(all_rows, np.sign(scores), 2.0),
        "regression": DualProblem.build_regression(all_rows, scores, 1.0, 0.1),
        "one_class": DualProblem.build_one_class(all_rows, 1.0, 0.3),
    }[task]
    if task == "one_class":  # unequal lengths would put nearly every row at a bound
        rows = sparse.csr_array(normalize(rows))
    kernels = KernelSet(rows, build_bank(rows, [KernelRequest(name, gamma=[0.7])]))
    solution = solve(kernels, [problem])
    assert solution.strategy == "surrogate"
    matrix = {
        "gaussian": lambda: rbf_kernel(rows, gamma=0.7),
        "linear": lambda: linear_kernel(rows),
        "stump": lambda: -manhattan_distances(rows),
    }[name]()
    dual, gap = compute_certificate(matrix[None], kernels, solution)
    assert solution.converged and gap <= 1.05e-4
    assert solution.objective == pytest.approx(dual, rel=1e-5)
    assert solution.duality_gap == pytest.approx(gap, rel=0.05, abs=1e-7)


def test_overlapping_rows_fall_back_to_decomposition():
    rows = make_rows("text", ROW_COUNT) * 2
    kernels = KernelSet(rows, build_bank(rows, [KernelRequest("gaussian", gamma=[0.1])]))
    backend = CpuBackend(kernels)
    assert backend.fit_surrogate(backend.create_operator(np.float32)) is None
    problem = DualProblem.build_classification(np.arange(ROW_COUNT), make_signs(rows), 1.0)
    solution = solve(kernels, [problem], strategy=Strategy.SURROGATE)
    assert solution.converged and solution.strategy == "decomposition"
