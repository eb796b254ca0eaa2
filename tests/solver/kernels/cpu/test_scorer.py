"""Every prediction path matches the NumPy reference, and stored arrays are validated."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.cpu.piecewise_linear import PiecewiseLinearFunctions
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.optimize.problem import DualProblem
from kernmill_solver.optimize.solution import SolverSettings
from kernmill_solver.optimize.solve import solve
from tests.solver.reference import (
    DATA_KINDS,
    KERNEL_TYPES,
    compute_bank_matrices,
    compute_kernel,
    iter_class_pairs,
    make_rows,
    make_scales,
    make_signs,
    to_dense,
)


def train_machine(rows, requests, class_count=2):
    labels = (make_signs(rows) > 0) * (1 + np.arange(rows.shape[0]) % (class_count - 1))
    bank = build_bank(rows, requests, "variance")
    kernels = KernelSet(rows, bank)
    problems = [DualProblem.build_classification(*pair, 0.5) for pair in iter_class_pairs(labels)]
    solution = solve(kernels, problems, SolverSettings(p=2, tolerance=0.01))
    return bank, kernels, solution, KernelMachine.from_solution(kernels, solution)


@pytest.mark.parametrize(("class_count", "is_scaled"), [(2, False), (3, False), (2, True)])
@pytest.mark.parametrize("kind", DATA_KINDS)
def test_scores_match_reference(kind, class_count, is_scaled):
    rows, new_rows = make_rows(kind, 800), to_dense(make_rows(kind, 9, seed=1))
    new_rows[-1] = 0.4  # neither 0 nor 1, and not sparse
    requests = [KernelRequest(name) for name in KERNEL_TYPES if name != "laplacian"]
    requests.append(KernelRequest("gaussian", [np.arange(3)], gamma=[0.1, 0.3, 1, 3, 9]))
    if is_scaled:
        requests = [
            replace(request, scales=make_scales(rows.shape[1], seed))
            for seed, request in enumerate(requests)
        ]
    bank, kernels, solution, machine = train_machine(rows, requests, class_count)
    machine = KernelMachine.from_arrays(machine.to_arrays())
    scored_rows = np.vstack((to_dense(rows[:1]), new_rows))
    combined = np.tensordot(solution.weights, compute_bank_matrices(bank, scored_rows, rows), 1)
    pairs = zip(solution.problems, solution.coefficients, strict=True)
    unbiased = np.column_stack([combined[:, problem.rows] @ beta for problem, beta in pairs])
    # Centering the linear kernels shifts the bias, so it is derived from a training row.
    expected = unbiased[1:] - unbiased[0] + solution.compute_decision_values(kernels, np.arange(1))
    for span in (slice(0, 1), slice(0, 8), slice(0, 9)):
        for convert in (np.asarray, sparse.csr_array):
            assert machine.compute_outputs(convert(new_rows[span])) == pytest.approx(
                expected[span], abs=1e-8
            )


def test_piecewise_linear_functions_merge_equal_knots():
    rng = np.random.default_rng(0)
    support, beta = rng.integers(3, size=(40, 5)) * 1.0, rng.normal(size=40)
    weights = np.zeros((3, 5))
    weights[1, [1, 2, 4]] = 2.0
    functions = PiecewiseLinearFunctions.from_support_vectors(
        support, np.zeros(5), beta, weights, zero_sum=False
    )
    assert np.diff(functions.starts).tolist() == [0, 3, 3, 0, 3]
    X = np.repeat(np.arange(-1, 3, 0.5)[:, None], 5, axis=1)
    expected = weights[1] * (beta @ np.minimum(X[:, None], support))
    assert functions.sum_by_output(X, np.arange(5), 5) == pytest.approx(expected)


def test_precomputed_kernel_matches_computed_kernel():
    rows, new_rows = make_rows("narrow", 600), make_rows("narrow", 20, seed=1)
    matrix, new_matrix = (
        np.hstack((X, compute_kernel("gaussian", X, rows, 2.0))) for X in (rows, new_rows)
    )
    stump = KernelRequest("stump", [np.arange(3)])
    _, computed_kernels, computed_solution, _ = train_machine(
        matrix[:, :3], [stump, KernelRequest("gaussian", gamma=[2.0])]
    )
    kernels = KernelSet(
        matrix,
        build_bank(matrix, [stump, KernelRequest("precomputed", [3 + np.arange(600)])], "variance"),
    )
    solution = solve(kernels, computed_solution.problems, SolverSettings(p=2, tolerance=1e-8))
    expected = KernelMachine.from_solution(
        computed_kernels,
        solve(computed_kernels, computed_solution.problems, SolverSettings(p=2, tolerance=1e-8)),
    )
    machine = KernelMachine.from_arrays(KernelMachine.from_solution(kernels, solution).to_arrays())
    assert machine.compute_outputs(new_matrix) == pytest.approx(
        expected.compute_outputs(new_rows), abs=1e-3
    )
    assert machine.support.nnz == 3 * machine.n_support


def test_corrupt_arrays_are_rejected():
    requests = [KernelRequest("gaussian"), KernelRequest("chi2")]
    *_, machine = train_machine(make_rows("text", 60), requests)
    arrays = machine.to_arrays()
    for name, array in arrays.items():
        invalid_value = np.nan if array.dtype.kind == "f" else 10**6
        for corrupt in (np.full_like(array, invalid_value), array.astype(str), array[None], None):
            changed = {k: v for k, v in (arrays | {name: corrupt}).items() if v is not None}
            with pytest.raises(InputError, match=r"corrupt|damaged"):
                KernelMachine.from_arrays(changed)


@pytest.mark.parametrize(("kind", "row_count"), [("narrow", 20), ("narrow", 300), ("text", 600)])
@pytest.mark.parametrize("name", ["stump", "perceptron", "histogram_intersection"])
@pytest.mark.parametrize("sentinel", [9.99e37, -1e300])
def test_scores_are_constant_far_from_training_data(name, kind, row_count, sentinel):
    rows = make_rows(kind, row_count)
    kernels = KernelSet(rows, build_bank(rows, [KernelRequest(name)]))
    problem = DualProblem.build_classification(np.arange(row_count), make_signs(rows), 1.0)
    machine = KernelMachine.from_solution(kernels, solve(kernels, [problem]))
    far, farther = to_dense(rows[:5]).copy(), to_dense(rows[:5]).copy()
    far[:, -1], farther[:, -1] = np.copysign(1e5, sentinel), sentinel
    for convert in (np.asarray, sparse.csr_array):
        assert machine.compute_outputs(convert(farther)) == pytest.approx(
            machine.compute_outputs(far), abs=1e-3
        )
