import numpy as np
import pytest

from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.layout import select_storage
from kernmill_solver.kernels.cpu.support_vectors import PackedSupportVectors
from tests.solver.reference import compute_bank_matrices, make_rows


def test_products_and_kernel_values_match_reference():
    support, new_rows = make_rows("narrow", 4200), make_rows("narrow", 5, seed=1)  # two panels
    requests = [KernelRequest("gaussian", gamma=[0.1, 0.3, 1, 3]), KernelRequest("laplacian")]
    bank, beta = build_bank(support, requests), np.cos(np.arange(4200))
    matrices = compute_bank_matrices(bank, new_rows, support)
    expected = (matrices @ beta).T

    packed = PackedSupportVectors(bank.table, support, False, select_storage(support))
    planner, rows, padded_beta = (
        packed.planner,
        packed.pack_rows(new_rows),
        packed.pad_coefficients(beta),
    )
    values = packed.compute_kernel_values(planner.kernel_sum, rows)
    assert values == pytest.approx(matrices.sum(axis=0), abs=1e-9)
    products = packed.multiply(planner.separate_kernels, rows, padded_beta)
    assert products == pytest.approx(expected, abs=1e-8)
    split_kernel = planner.split_kernel_sum(np.array([1, 1, 1, 1, 0]), 2)
    expected = np.column_stack((expected[:, 4], expected[:, :4].sum(axis=1)))
    assert packed.multiply(split_kernel, rows, padded_beta) == pytest.approx(expected, abs=1e-8)
