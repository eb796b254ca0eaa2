"""Column scales and fixed kernel weights match their NumPy formulas."""

import numpy as np
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.cpu.metrics import INVERTED_INDEX, SCALED_BINARY
from kernmill_solver.kernels.cpu.operator import CpuKernelOperator
from kernmill_solver.kernels.normalization import compute_ensemble_constants
from kernmill_solver.model.machine import KernelMachine
from tests.solver.reference import (
    KERNEL_TYPES,
    compute_bank_matrices,
    compute_kernel,
    make_kernels,
    make_rows,
    make_scales,
    make_signs,
    solve_classification,
    to_dense,
)


def train_machine(rows, name, scales):
    kernels = make_kernels(rows, name, scales=scales)
    return KernelMachine.from_solution(kernels, solve_classification(kernels, make_signs(rows), 1))


@pytest.mark.parametrize(
    ("kind", "sparse_format"),
    [("narrow", 0), ("binary", SCALED_BINARY), ("mixed", SCALED_BINARY), ("text", INVERTED_INDEX)],
)
@pytest.mark.parametrize("name", KERNEL_TYPES)
def test_block_and_diagonal_match_reference(name, kind, sparse_format):
    rows = make_rows(kind, 530)
    scales, targets = make_scales(rows.shape[1]), np.arange(0, 530, 53)
    kernels = make_kernels(rows, name, 0.3, scales=scales, weight=2.5)
    expected = 2.5 * compute_kernel(name, rows[targets], rows, 0.3, scales=scales)
    for dtype, precision in ((np.float32, 1e-5), (np.float64, 1e-10)):
        operator = CpuKernelOperator(kernels, dtype, zero_sum=False)
        assert operator.planner.groups["sparse_format"].tolist() == [sparse_format]
        max_error = precision * np.abs(expected).max()
        block = operator.compute_cross_block(targets, np.arange(530))
        np.testing.assert_allclose(block, expected, atol=max_error)
        diagonal = operator.select_rows(targets).compute_diagonal()
        np.testing.assert_allclose(diagonal, expected[:, targets].diagonal(), atol=max_error)


def test_structured_products_match_reference():
    rows, beta = make_rows("mixed", 900), np.cos(np.arange(900))
    requests = [
        KernelRequest(name, scales=make_scales(23, seed), weight=1 + seed)
        for seed, name in enumerate(("stump", "stump", "histogram_intersection", "stump", "linear"))
    ]
    bank = build_bank(rows, requests)
    operator = CpuKernelOperator(KernelSet(rows, bank), zero_sum=False)
    matrices = compute_bank_matrices(bank, rows[:20], rows)
    assert operator.multiply(beta)[:20] == pytest.approx(matrices.sum(axis=0) @ beta)
    assert operator.has_sorted_columns

    additive = operator.with_weights(np.array([1.0, 1, 1, 1, 0]))
    block, centering = (
        additive.compute_block(np.arange(20), up_to_centering=True),
        np.eye(20) - 0.05,
    )
    expected = centering @ matrices[:4, :, :20].sum(axis=0) @ centering
    np.testing.assert_allclose(centering @ block @ centering, expected, atol=1e-10)


@pytest.mark.parametrize("kind", ["narrow", "text"])
def test_default_gamma_and_normalization_use_scales(kind):
    rows = make_rows(kind, 40)
    scales = make_scales(rows.shape[1])
    names = ("gaussian", "laplacian", "exponential", "polynomial")
    bank = build_bank(
        rows, [KernelRequest(name, scales=scales, weight=3) for name in names], "variance"
    )
    distances = -compute_kernel("perceptron", rows, rows, scales=scales)
    means = [
        np.mean(distances**2),
        -compute_kernel("stump", rows, rows, scales=scales).mean(),
        distances.mean(),
        np.mean(to_dense(rows) ** 2 @ scales),
    ]
    assert 1 / bank.gamma == pytest.approx(means)
    matrices = compute_bank_matrices(bank, rows, rows)
    variances = np.trace(matrices, axis1=1, axis2=2) / 40 - matrices.mean(axis=(1, 2))
    assert variances == pytest.approx([3] * 4)
    assert bank.variance / bank.divisor == pytest.approx(variances)


@pytest.mark.parametrize(("name", "exponent"), [("stump", 1), ("perceptron", 0.5)])
def test_ensemble_constants_equal_those_of_rescaled_rows(name, exponent):
    rows, scales, indices = make_rows("narrow", 30), make_scales(3), np.arange(30)
    expected = compute_ensemble_constants(make_kernels(rows * scales**exponent, name), indices)
    constants = compute_ensemble_constants(make_kernels(rows, name, scales=scales), indices)
    assert constants == pytest.approx(expected)


def test_zero_scale_removes_column():
    rows = make_rows("narrow", 30) - [0, 5, 0]  # chi2 would reject the negative column
    requests = [
        KernelRequest("chi2", scales=np.array([1.0, 0, 1])),
        KernelRequest("chi2", scales=np.zeros(3)),
    ]
    table = build_bank(rows, requests).table
    assert table.pairwise_terms[0].columns.tolist() == [0, 2]
    assert table.pairwise_terms[0].scales is None
    assert table.is_active.tolist() == [True, False]


def test_dropping_canceling_columns_keeps_scales_aligned():
    rows = make_rows("narrow", 60) * [0, 1, 1]
    machine, new_rows = train_machine(rows, "stump", make_scales(3)), make_rows("narrow", 5, 1)
    reduced = machine.drop_canceling_columns()
    assert reduced.find_used_columns().tolist() == [False, True, True]
    assert reduced.compute_outputs(new_rows) == pytest.approx(machine.compute_outputs(new_rows))


@pytest.mark.parametrize("name", ["laplacian", "gaussian", "perceptron"])
def test_clipping_does_not_change_outputs_for_small_scales(name):
    rows, scales = make_rows("narrow", 40), np.array([1, 1, 1e-9 if name == "laplacian" else 1e-18])
    requests = [KernelRequest(name, gamma=[1.0], scales=scales), KernelRequest("stump", [[0]])]
    kernels = KernelSet(rows, bank := build_bank(rows, requests))
    solution = solve_classification(kernels, make_signs(rows), 1, p=np.inf)
    new_rows = rows[:4] + np.array([0, 0, 1e9])
    expected = compute_bank_matrices(bank, new_rows, rows).sum(axis=0) @ solution.beta
    outputs = KernelMachine.from_solution(kernels, solution).compute_outputs(new_rows)
    assert outputs[:, 0] == pytest.approx(expected + solution.biases)


@pytest.mark.parametrize("scales", [[1.0, 0.0, 2.0], [1.0, -1.0, 2.0], [1.0, np.inf, 2.0], [2.0]])
def test_corrupt_stored_scales_are_rejected(scales):
    arrays = train_machine(make_rows("narrow", 20), "gaussian", make_scales(3)).to_arrays()
    with pytest.raises(InputError, match="source_scales"):
        KernelMachine.from_arrays(arrays | {"source_scales": np.array(scales)})
