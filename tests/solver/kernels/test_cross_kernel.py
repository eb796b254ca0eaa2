import numpy as np
import pytest

from kernmill_solver.kernels import cross_kernel
from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu import cross_kernel as cpu_cross_kernel
from kernmill_solver.kernels.cpu import operator as cpu_operator
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.cpu.operator import CpuKernelOperator
from kernmill_solver.kernels.operator import KernelOperator, skip_cancellation_check
from tests.solver.reference import compute_kernel, make_kernels, make_rows


@pytest.mark.parametrize("operator_type", [CpuKernelOperator, KernelOperator])
@pytest.mark.parametrize("cache_bytes", [0, 2**19, 2**30])
def test_products_match_reference(operator_type, cache_bytes, monkeypatch):
    monkeypatch.setattr(cross_kernel, "_BLOCK_VALUES", 2**14)
    monkeypatch.setattr(cross_kernel, "_GRAM_BATCH_ROWS", 100)
    rows, rng = make_rows("narrow", 500), np.random.default_rng(0)
    subset, targets, sources = (rng.permutation(500)[:count] for count in (500, 450, 270))
    operator = CpuKernelOperator(make_kernels(rows, "laplacian")).select_rows(subset)
    actual = operator_type.create_cross_kernel(
        operator, targets, sources, skip_cancellation_check, cache_bytes
    )
    matrix = compute_kernel("laplacian", rows[subset[targets]], rows[subset[sources]], 0.5)
    weights = rng.random(450)
    for beta in rng.normal(size=(2, 270)):  # the second product reads the cache
        product = actual.multiply_chained(beta, lambda span, values: weights[span] * values**2)
        np.testing.assert_allclose(product, (weights * (matrix @ beta) ** 2) @ matrix)
    gram, sums = actual.compute_gram(weights)
    np.testing.assert_allclose(np.tril(gram), np.tril(matrix.T * weights @ matrix))
    np.testing.assert_allclose(sums, weights @ matrix)


@pytest.mark.parametrize("kind", ["narrow", "mixed", "text"])
def test_structured_terms_match_tiles(kind, monkeypatch):
    monkeypatch.setattr(cpu_cross_kernel, "CHUNK_ROWS", 700)
    monkeypatch.setattr(cpu_operator, "CHUNK_ROWS", 700)
    rows, rng = make_rows(kind, 1410), np.random.default_rng(0)
    scales = rng.random(rows.shape[1])
    requests = [KernelRequest(name, scales=scales) for name in ("laplacian", "stump", "linear")]
    operator = CpuKernelOperator(KernelSet(rows, build_bank(rows, requests)))
    operator = operator.with_weights(np.array([1, 0.3, 2])).select_rows(rng.permutation(1410))
    targets, sources = np.arange(1405), rng.permutation(1410)[:512]
    actual = operator.create_cross_kernel(targets, sources, skip_cancellation_check)
    assert isinstance(actual, cpu_cross_kernel.SplitCrossKernel)
    matrix, beta = operator.compute_cross_block(targets, sources), rng.normal(size=512)
    weights = rng.normal(size=1405)
    product = actual.multiply_chained(beta, lambda span, values: weights[span] * values)
    np.testing.assert_allclose(product, (weights * (matrix @ beta)) @ matrix)


def test_float32_gram_keeps_small_eigenvalues():
    kernels = make_kernels(make_rows("narrow", 1000), "laplacian", gamma=0.05)
    operator, targets, sources = (
        CpuKernelOperator(kernels, np.float32),
        np.arange(1000),
        np.arange(200),
    )
    actual = operator.create_cross_kernel(targets, sources, skip_cancellation_check)
    gram, _ = actual.compute_gram(np.ones(1000))
    matrix = operator.compute_cross_block(targets, sources).astype(np.float64)
    expected = np.linalg.svd(matrix, compute_uv=False)[::-1] ** 2
    assert expected[0] < 1e-9 * expected[-1]
    np.testing.assert_allclose(np.linalg.eigvalsh(gram), expected, rtol=0.01)
