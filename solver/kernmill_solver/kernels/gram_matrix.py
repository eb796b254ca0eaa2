"""Cached Gram matrices, for rows that many problems share."""

import numpy as np

from kernmill_solver.kernels.cpu.kernel_set import KernelSet, build_kernel_set
from kernmill_solver.kernels.cpu.symmetry import compute_square_block
from kernmill_solver.kernels.definitions import KernelTable, PairwiseMetric, PairwiseTerm
from kernmill_solver.kernels.operator import CancellationCheck

MAX_GRAM_CELLS = 20_000_000
_MAX_CACHED_KERNELS = 32


def should_cache_gram(
    kernels: KernelSet, row_count: int, *, min_cost: float = 0.0, max_cells: float = MAX_GRAM_CELLS
) -> bool:
    """Decide whether to cache the Gram matrices of `kernels` on `row_count` rows.

    Parameters
    ----------
    min_cost : float
        The mean cost of a float64 kernel value, in CPU cycles, above which the caller's reuse of
        the values makes caching faster.
    max_cells : float
        The caller's budget for all the matrices together, which `MAX_GRAM_CELLS` caps.
    """
    kernel_count = len(kernels)
    if kernel_count > _MAX_CACHED_KERNELS:
        return False
    if kernel_count * row_count**2 > min(max_cells, MAX_GRAM_CELLS):
        return False
    return not min_cost or kernels.get_planner(np.float64).kernel_sum.cost > min_cost * kernel_count


def cache_gram_matrices(
    kernels: KernelSet, rows: np.ndarray, check_cancelled: CancellationCheck
) -> KernelSet:
    """Return `kernels` as precomputed float64 kernels, whose row i is `rows[i]`."""
    planner = kernels.get_planner(np.float64)
    blocks = (
        compute_square_block(planner.combine_kernels(unit_weights), rows, check_cancelled)
        for unit_weights in np.eye(len(kernels))
    )
    if len(kernels) == 1:
        matrix = next(blocks)
    else:
        matrix = np.hstack([block[:, : len(rows)] for block in blocks])
    return wrap_gram_matrices(matrix, kernels.table.is_active)


def wrap_gram_matrices(matrix: np.ndarray, weights: np.ndarray) -> KernelSet:
    """Return the kernels with `weights` whose Gram matrices are concatenated in `matrix`."""
    column_sets = np.arange(len(weights) * len(matrix)).reshape(len(weights), -1)
    pairwise_terms = [PairwiseTerm(PairwiseMetric.PRECOMPUTED, columns) for columns in column_sets]
    return build_kernel_set(matrix, KernelTable.from_pairwise_terms(pairwise_terms, weights))
