import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.bank import KernelRequest, build_bank
from tests.solver.reference import (
    DATA_KINDS,
    KERNEL_TYPES,
    compute_bank_matrices,
    compute_kernel,
    make_rows,
    to_dense,
)


def test_kernels_are_ordered_by_request_then_columns_then_parameters():
    column_sets = [np.array([0]), np.array([1, 2])]
    bank = build_bank(
        make_rows("narrow", 20),
        [
            KernelRequest("stump"),
            KernelRequest("generalized_laplacian", column_sets, [1, 2], power=[1, 3]),
        ],
    )
    assert bank.types == ["stump"] + ["generalized_laplacian"] * 8
    assert bank.column_set.tolist() == [0, 0, 0, 0, 0, 1, 1, 1, 1]
    assert bank.gamma[1:].tolist() == [1, 1, 2, 2] * 2
    assert bank.power[1:].tolist() == [1, 3] * 4
    assert np.isnan([bank.gamma[0], *bank.degree]).all()


def test_consecutive_single_kernel_requests_match_separate_banks():
    rows, columns = make_rows("narrow", 20), [np.array([0]), np.array([1, 2])]
    requests = [
        KernelRequest(name, [columns[index % 2]], [gamma], [index + 1], [index / 2])
        for name in ("gaussian", "polynomial", "stump")
        for index, gamma in enumerate([2.0, None, 0.5])
    ]
    combined = build_bank(rows, requests, "variance")
    separate = [build_bank(rows, [request], "variance") for request in requests]
    assert (combined.request.tolist(), combined.column_set.any()) == (list(range(9)), False)
    for name in ("gamma", "degree", "coef0", "divisor"):
        np.testing.assert_allclose(getattr(combined, name), [getattr(b, name)[0] for b in separate])


@pytest.mark.parametrize("kind", DATA_KINDS)
def test_gamma_scale_is_inverse_mean_distance(kind):
    rows = make_rows(kind, 90)
    names = ["gaussian", "exponential", "laplacian", "generalized_laplacian", "chi2", "polynomial"]
    X = to_dense(rows)
    expected = [
        cdist(X, X, "sqeuclidean").mean(),
        cdist(X, X).mean(),
        cdist(X, X, "cityblock").mean(),
        cdist(X**0.5, X**0.5, "cityblock").mean(),
        -np.log(compute_kernel("chi2", X, X)).mean(),
        (X**2).sum(axis=1).mean(),
    ]
    assert 1 / build_bank(rows, [KernelRequest(n) for n in names]).gamma == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "row_count"), [*((kind, 80) for kind in DATA_KINDS), ("narrow", 1100)]
)
def test_normalized_kernels_have_unit_variance_or_trace(kind, row_count):
    rows, gamma = make_rows(kind, row_count), [1e-5, 0.1, 1.0]
    names = KERNEL_TYPES if row_count < 1000 else ("stump", "gaussian", "polynomial")
    bank = build_bank(rows, [KernelRequest(n, gamma=gamma) for n in names], "variance")
    for matrix in compute_bank_matrices(bank, rows, rows):
        assert matrix.diagonal().mean() - matrix.mean() == pytest.approx(1, rel=1e-5)
    names = [n for n in names if n not in ("stump", "perceptron")]
    bank = build_bank(rows, [KernelRequest(n, gamma=gamma) for n in names], "trace")
    assert np.trace(compute_bank_matrices(bank, rows, rows), axis1=1, axis2=2) == pytest.approx(1)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("normalize", ["none", "trace", "variance"])
def test_constant_kernels_get_zero_weight(convert, normalize):
    rows = np.column_stack((np.zeros(50), np.full(50, 3.0), np.arange(50) == 49))
    column_sets = [np.array([column]) for column in range(3)]
    bank = build_bank(convert(rows), [KernelRequest("gaussian", column_sets)], normalize)
    assert (bank.table.terms["weight"] != 0).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("kernel_request", "normalize", "code"),
    [
        (KernelRequest("chi2"), "none", "negative_input"),
        (KernelRequest("generalized_laplacian"), "none", "negative_input"),
        (KernelRequest("perceptron"), "trace", "zero_trace"),
        (KernelRequest("polynomial", gamma=[1e100], degree=[9]), "variance", "overflow"),
    ],
)
def test_input_errors_name_the_kernel(kernel_request, normalize, code):
    with pytest.raises(InputError) as error:
        build_bank(
            make_rows("narrow", 9) - 0.5, [KernelRequest("linear"), kernel_request], normalize
        )
    assert (error.value.code, error.value.field) == (code, "kernels[1]")


def test_kernel_without_columns_is_constant():
    bank = build_bank(
        make_rows("narrow", 9), [KernelRequest("stump", [np.arange(3), np.arange(0)])]
    )
    assert (bank.table.terms["weight"] != 0).tolist() == [True, False]
