import numpy as np
import pytest
from scipy import sparse

from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.gram_matrix import cache_gram_matrices
from kernmill_solver.kernels.operator import skip_cancellation_check
from kernmill_solver.model_selection import gram_cache
from kernmill_solver.training_data.config import TrainingConfig
from tests.solver.local_jobs import SINGLE_FIT, make_binary_blobs, make_frame
from tests.solver.training_doubles import record_calls


@pytest.mark.parametrize(
    "families",
    [["gaussian"], ["stump", "laplacian", "linear"], ["chi2", "polynomial", "exponential"]],
)
def test_cached_and_uncached_searches_have_same_score(jobs, monkeypatch, families):
    X = np.abs(make_binary_blobs(80, 300)[0])
    jobs.add_dataset("main", make_frame(X, X[:, :50].sum(axis=1)))
    kernels = [{"type": family} for family in families]
    fields = {"kernels": kernels, "search": {"C": [1, 10]}, **SINGLE_FIT}
    calls = record_calls(monkeypatch, gram_cache, cache_gram_matrices.__name__)
    uncached = jobs.train_model(
        config=TrainingConfig(cache_gram_matrices=False), **fields
    ).describe()
    assert not calls
    cached = jobs.train_model(**fields).describe()
    assert calls
    expected = uncached["leaderboard"][0]["score"]
    assert cached["leaderboard"][0]["score"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_each_pairwise_metric_is_computed_once(monkeypatch, is_sparse):
    X = sparse.random_array((40, 3_000), density=0.3, format="csr", rng=0)
    X = X[[0, *range(40)]] if is_sparse else X.toarray()
    families = ["stump", "laplacian", "perceptron", "gaussian", "generalized_laplacian", "linear"]
    kernel_sets = [
        KernelSet(X, build_bank(X, [KernelRequest(family, gamma=[1e-3, 4e-3])]))
        for family in families
    ]
    rows = np.arange(X.shape[0])
    calls = record_calls(monkeypatch, gram_cache, cache_gram_matrices.__name__)
    wrapped = gram_cache.SearchGramCache().wrap_kernels(kernel_sets, n_fits=2)
    for kernels, lazy_kernels in zip(kernel_sets, wrapped, strict=True):
        expected = cache_gram_matrices(kernels, rows, skip_cancellation_check).matrix[
            :, : len(kernels) * len(rows)
        ]
        actual = lazy_kernels.get_kernels(skip_cancellation_check).matrix
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-5)
    assert [kernels.matrix.shape[1] for kernels, *_ in calls].count(3_000) == 4
