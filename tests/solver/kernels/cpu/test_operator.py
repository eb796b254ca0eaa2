"""Every storage format, precision and structured product matches the NumPy reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel

from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.cpu.metrics import BINARY, INVERTED_INDEX
from kernmill_solver.kernels.cpu.operator import CpuKernelOperator
from kernmill_solver.kernels.cpu.tiles import LEVEL_SUMS, LEVEL_TABLE, SPLINE_SUMS
from kernmill_solver.kernels.operator import KernelOperator
from tests.solver.reference import (
    DATA_KINDS,
    KERNEL_TYPES,
    compute_bank_matrices,
    compute_kernel,
    make_rows,
    make_scales,
    to_dense,
)

PRECISION = {np.float32: 3e-6, np.float64: 1e-10}


def create_operator(rows, requests, dtype, zero_sum=True):
    bank = build_bank(rows, requests)
    return bank, CpuKernelOperator(KernelSet(rows, bank), dtype, zero_sum)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("name", KERNEL_TYPES)
def test_block_and_diagonal_match_reference(name, kind):
    rows = make_rows(kind, 530)
    positions = np.arange(3, 530, 2)
    expected = compute_kernel(name, rows[positions], rows[positions], 0.3)
    for dtype, precision in PRECISION.items():
        _, operator = create_operator(rows, [KernelRequest(name, gamma=[0.3])], dtype, False)
        max_error = precision * np.abs(expected).max()
        assert np.abs(operator.compute_block(positions) - expected).max() < max_error
        diagonal = operator.select_rows(positions).compute_diagonal()
        assert np.abs(diagonal - expected.diagonal()).max() < max_error


@pytest.mark.parametrize("kind", ["narrow", "mixed", "text"])
@pytest.mark.parametrize("operator_type", [CpuKernelOperator, KernelOperator])
def test_cross_block_matches_reference(operator_type, kind):
    rows, rng = make_rows(kind, 530), np.random.default_rng(0)
    _, operator = create_operator(rows, [KernelRequest("laplacian", gamma=[0.3])], np.float32)
    subset = rng.permutation(530)[:400]
    operator = operator.select_rows(subset)
    for shape in ((70, 5), (3, 4100), (0, 2), (2, 0)):
        targets, sources = (rng.integers(400, size=count) for count in shape)
        expected = compute_kernel("laplacian", rows[subset[targets]], rows[subset[sources]], 0.3)
        block = operator_type.compute_cross_block(operator, targets, sources)
        assert block.dtype == np.float32
        np.testing.assert_allclose(block, expected, atol=3e-6)
        out = np.empty(shape, order="F")
        assert operator_type.compute_cross_block(operator, targets, sources, out) is out
        np.testing.assert_allclose(out, expected, atol=3e-6)


@pytest.mark.parametrize(
    ("kind", "sparse_format", "dense_columns"),
    [("narrow", 0, 3), ("binary", BINARY, 0), ("mixed", BINARY, 3), ("text", INVERTED_INDEX, 3)],
)
def test_data_selects_storage(kind, sparse_format, dense_columns):
    for rows in (to_dense(make_rows(kind, 600)), sparse.csr_array(make_rows(kind, 600))):
        _, operator = create_operator(rows, [KernelRequest("gaussian")], np.float32)
        (group,) = operator.planner.groups
        assert (group["sparse_format"], group["stop"] - group["start"]) == (
            sparse_format,
            dense_columns,
        )


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    kind=st.sampled_from(DATA_KINDS),
    names=st.lists(st.sampled_from(KERNEL_TYPES), min_size=1, max_size=3),
    row_count=st.sampled_from([2, 5, 63, 65, 257, 515]),
    gamma_count=st.integers(1, 6),
    split=st.booleans(),
    is_scaled=st.booleans(),
    dtype=st.sampled_from(list(PRECISION)),
    seed=st.integers(0, 1000),
)
def test_products_match_reference(
    kind, names, row_count, gamma_count, split, is_scaled, dtype, seed
):
    rng = np.random.default_rng(seed)
    rows = make_rows(kind, row_count, seed)
    if seed % 2 and not {"chi2", "generalized_laplacian"} & set(names) and kind != "binary":
        rows = rows * rng.choice([-1.0, 1.0], rows.shape[1])
        rows = rows.tocsr() if sparse.issparse(rows) else rows
    column_sets = np.array_split(rng.permutation(rows.shape[1]), 2) if split else None
    gamma = list(np.geomspace(0.01, 2, gamma_count))
    scales = [make_scales(rows.shape[1], seed + k) if is_scaled else None for k in range(3)]
    requests = [
        KernelRequest(name, column_sets, gamma, degree=[2], scales=scales[k])
        for k, name in enumerate(names)
    ]
    bank, operator = create_operator(rows, requests, dtype, zero_sum=False)
    targets = rng.permutation(row_count)[:24]
    beta = rng.normal(size=row_count)
    beta -= beta.mean()
    is_active = bank.table.terms["weight"] != 0
    matrices = compute_bank_matrices(bank, rows[targets], rows) * is_active[:, None, None]
    expected = (matrices @ beta).T
    max_errors = (
        PRECISION[dtype] * (np.abs(matrices).max(axis=(1, 2)) + 1e-3) * np.linalg.norm(beta) * 4
    )

    weights = rng.random(len(bank))
    products = operator.basis.to_kernel_products(operator.multiply_basis(beta)[targets])
    assert np.all(np.abs(products - expected) <= max_errors)
    combined = operator.with_weights(weights).multiply(beta)[targets]
    assert np.all(np.abs(combined - expected @ weights) <= max_errors @ weights)


@pytest.mark.parametrize(
    ("kind", "name", "mode"),
    [
        ("binary", "gaussian", LEVEL_SUMS),
        ("narrow", "gaussian", SPLINE_SUMS),
        ("mixed", "exponential", SPLINE_SUMS),
        ("text", "laplacian", SPLINE_SUMS),
    ],
)
def test_kernel_bank_shares_one_lookup_table(kind, name, mode):
    rows = make_rows(kind, 600)
    request = KernelRequest(name, gamma=list(np.geomspace(0.001, 9, 30)))
    bank, operator = create_operator(rows, [request], np.float32)
    basis, beta = operator.basis, np.random.default_rng(1).normal(size=600)
    assert basis.kernel.plan.groups["mode"].tolist() == [mode]
    products = basis.to_kernel_products(operator.multiply_basis(beta, targets=np.arange(7)))
    assert products == pytest.approx(
        (compute_bank_matrices(bank, rows[:7], rows) @ beta).T, abs=3e-5
    )


@pytest.mark.parametrize("dtype", PRECISION)
def test_binary_features_match_reference_at_every_distance(dtype):
    rng = np.random.default_rng(0)
    rows = (rng.random((600, 200)) < np.linspace(0, 0.45, 600)[:, None]).astype(float)
    _, operator = create_operator(rows, [KernelRequest("gaussian", gamma=[0.01])], dtype)
    beta = rng.normal(size=600)
    assert operator.kernel.plan.groups["mode"].tolist() == [LEVEL_TABLE]
    expected, precision = rbf_kernel(rows, gamma=0.01), PRECISION[dtype]
    assert np.abs(operator.compute_block(np.arange(600)) - expected).max() < precision
    products = operator.multiply(beta)
    assert np.abs(products - expected @ beta).max() < 4 * precision * np.linalg.norm(beta)


@pytest.mark.parametrize("name", ["stump", "histogram_intersection"])
def test_additive_products_match_reference_on_row_subsets(name):
    rows = np.round(make_rows("narrow", 1500), 2)
    _, operator = create_operator(rows, [KernelRequest(name)], np.float64, zero_sum=False)
    beta = np.cos(np.arange(1500))
    for positions in (np.arange(1500), np.arange(1, 1500, 2)):
        operator = operator.select_rows(positions)
        products = operator.multiply(beta[positions])
        assert operator.has_sorted_columns
        assert products == pytest.approx(
            compute_kernel(name, rows[positions], rows[positions]) @ beta[positions], abs=1e-9
        )


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(
    gamma=st.floats(1e-4, 30),
    offset=st.sampled_from([0, 5, 1000]),
    dtype=st.sampled_from(list(PRECISION)),
    seed=st.integers(0, 1000),
)
def test_series_products_match_reference(gamma, offset, dtype, seed):
    rng = np.random.default_rng(seed)
    rows = rng.random((401, 4)) * [1, 2, 0.01, 1e3] + offset  # the last is too wide for a series
    rows = rows.astype(dtype).astype(float)
    column_sets = list(np.arange(4)[:, None])
    requests = [
        KernelRequest("gaussian", column_sets, [gamma, gamma / 50, gamma / 1e4]),
        KernelRequest("polynomial", column_sets, [0.5], degree=[1, 4], coef0=[0.0, 2.0]),
    ]
    bank, operator = create_operator(rows, requests, dtype, zero_sum=False)
    beta = rng.normal(size=401)
    assert {family.is_gaussian for family in operator.planner.series_families} == {True, False}
    beta -= beta.mean()
    matrices = compute_bank_matrices(bank, rows[::9], rows)
    max_errors = 4 * PRECISION[dtype] * np.abs(matrices).max(axis=(1, 2)) * np.linalg.norm(beta)
    max_errors[9:12] *= 1e3  # a narrow Gaussian amplifies the rounding of the wide column
    products = operator.basis.to_kernel_products(operator.multiply_basis(beta))
    assert np.all(np.abs(products[::9] - (matrices @ beta).T) <= max_errors)
    weights = rng.random(len(bank)) / max_errors
    combined = operator.with_weights(weights).multiply(beta)[::9]
    assert np.all(np.abs(combined - weights @ (matrices @ beta)) <= weights @ max_errors)


@pytest.mark.parametrize("dtype", PRECISION)
def test_symmetric_products_match_reference(dtype):
    rng = np.random.default_rng(0)
    rows = rng.random((4000, 60)) / 3
    _, operator = create_operator(rows, [KernelRequest("gaussian", gamma=[0.5])], dtype)
    sources, targets = rng.permutation(4000)[:3800], rng.permutation(4000)[:3700]
    beta = rng.normal(size=3800)
    products = operator.multiply_basis(beta, sources, targets, out=np.ones((3700, 1)))[:, 0] - 1
    expected = rbf_kernel(rows[targets], rows[sources], 0.5) @ beta
    assert np.abs(products - expected).max() < 4 * PRECISION[dtype] * np.linalg.norm(beta)


@pytest.mark.parametrize("columns", [6, 60])
def test_rows_sorted_by_class_keep_float32_precision(columns):
    rng = np.random.default_rng(0)
    rows = rng.random((8000, columns)) / np.sqrt(columns)
    _, operator = create_operator(rows, [KernelRequest("gaussian", gamma=[0.5])], np.float32)
    beta = np.repeat([1.0, -1.0], 4000)
    products = operator.multiply(beta)[:500]
    errors = products - rbf_kernel(rows[:500], rows, 0.5) @ beta
    assert errors.std() < 3e-5


def test_quadratic_forms_match_reference():
    rows, beta = make_rows("mixed", 90), np.random.default_rng(0).normal(size=90)
    beta[::3] = 0
    requests = [KernelRequest(name) for name in KERNEL_TYPES]
    bank, operator = create_operator(rows, requests, np.float64, zero_sum=False)
    expected = compute_bank_matrices(bank, rows, rows) @ beta @ beta
    assert operator.compute_quadratic_forms(beta) == pytest.approx(expected)
