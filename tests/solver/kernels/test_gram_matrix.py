from kernmill_solver.kernels.gram_matrix import should_cache_gram
from tests.solver.reference import make_kernels, make_rows


def test_gram_matrix_is_cached_only_if_it_is_costly_and_fits():
    cheap = make_kernels(make_rows("narrow", 50), "gaussian")
    costly = make_kernels(make_rows("wide", 50), "gaussian")
    assert should_cache_gram(costly, 50, min_cost=28, max_cells=2500)
    assert not should_cache_gram(cheap, 50, min_cost=28, max_cells=2500)
    assert not should_cache_gram(costly, 50, min_cost=28, max_cells=2499)
    assert not should_cache_gram(costly, 5000, max_cells=10**9)
