"""The one place where the solution method is selected."""

import math
from dataclasses import dataclass

import numpy as np

from kernmill_solver.kernels.gram_matrix import MAX_GRAM_CELLS, should_cache_gram
from kernmill_solver.optimize.mkl.smo_mkl import KERNEL_ROW_CACHE_BYTES
from kernmill_solver.optimize.mkl.weight_updates import NEWTON_MAX_P
from kernmill_solver.optimize.monitor import SolverMonitor
from kernmill_solver.optimize.problem import ProblemBatch
from kernmill_solver.optimize.smooth.matrices import MAX_STORED_GRAM_BYTES
from kernmill_solver.optimize.solution import SolverSettings, Strategy
from kernmill_solver.optimize.svm.active_set_schedule import MAX_ACTIVE_GRAM_BYTES
from kernmill_solver.optimize.svm.backend import Backend
from kernmill_solver.optimize.svm.decomposition import MAX_WORKING_SET_BYTES, MAX_WORKING_SET_SIZE
from kernmill_solver.optimize.svm.problem_state import DecompositionOptions


@dataclass(frozen=True)
class StrategyThresholds:
    """The measured sizes and costs (in CPU cycles per kernel value) at which the method changes."""

    batched_max_rows: int = 448
    """The rows per problem up to which Python overhead would dominate a decomposition."""
    batched_sharing_min_problems: int = 6
    """The number of problems from which they share cached Gram matrices, even of cheap kernels."""
    batched_mkl_max_cells_per_problem: int = 25_000
    """The Gram matrix size beyond which BATCHED_MKL costs more than the Python that it saves."""
    probe_min_problems: int = 20
    """The number of larger problems from which one is solved as a trial for BATCHED_SMO."""
    probe_max_kernel_cost: float = 10.0
    probe_max_support_fraction: float = 0.25
    additive_min_rows: int = 10_000
    """The rows above which additive kernels use the augmented Lagrangian method."""
    max_cached_products: int = 2**25
    """The number of per-kernel products that MKL stores. Beyond it, they are recomputed."""
    kernel_row_cache_bytes: int = KERNEL_ROW_CACHE_BYTES
    """The size of SMO_MKL's cache of kernel rows."""
    max_stored_gram_bytes: int = MAX_STORED_GRAM_BYTES
    """The memory for NEWTON_CG's Gram matrices."""
    max_active_gram_bytes: int = MAX_ACTIVE_GRAM_BYTES
    """The memory for the Gram matrix of an active set on which DECOMPOSITION converges slowly."""


def select_strategy(
    backend: Backend,
    problems: ProblemBatch,
    settings: SolverSettings,
    monitor: SolverMonitor,
    thresholds: StrategyThresholds,
    *,
    allow_batched: bool = True,
) -> Strategy:
    """Return the first strategy that `supports_strategy` and whose condition holds.

    ====================  ======================================================================
    NYSTROM               `settings.centers` is set.
    NEWTON_CG             A smooth loss, and each problem's float32 Gram matrix can be stored.
    MATRIX_FREE_NEWTON_CG Any other smooth loss.
    BATCHED_SMO           Every problem is small, or a trial of one has few support vectors.
    BATCHED_MKL           There are many small problems, and the Gram matrices can be cached.
    SMO_MKL               `settings.method` is "smo".
    ALTERNATING_MKL       Always, if weights are learned.
    AUGMENTED_LAGRANGIAN  A problem has more than `thresholds.additive_min_rows` rows.
    SURROGATE             A problem does not fit in one working set.
    DECOMPOSITION         Always.
    ====================  ======================================================================

    `solve` passes `allow_batched=False` to continue from a batched method that did not converge.
    """

    def is_supported(strategy: Strategy) -> bool:
        return supports_strategy(strategy, backend, problems, settings)

    if is_supported(Strategy.NYSTROM):
        return Strategy.NYSTROM
    max_rows = int(problems.sizes.max())
    if problems.stacked.loss is not None:
        if is_supported(Strategy.NEWTON_CG) and 4 * max_rows**2 <= thresholds.max_stored_gram_bytes:
            return Strategy.NEWTON_CG
        return Strategy.MATRIX_FREE_NEWTON_CG
    if allow_batched:
        is_small = max_rows <= thresholds.batched_max_rows
        if is_supported(Strategy.BATCHED_SMO) and (
            is_small or _has_few_support_vectors(backend, problems, settings, monitor, thresholds)
        ):
            return Strategy.BATCHED_SMO
        if (
            is_small
            and settings.method == "auto"
            and is_supported(Strategy.BATCHED_MKL)
            and _can_share_gram_matrices(backend, problems, thresholds)
        ):
            return Strategy.BATCHED_MKL
    if settings.method == "smo" and is_supported(Strategy.SMO_MKL):
        return Strategy.SMO_MKL
    if is_supported(Strategy.ALTERNATING_MKL):
        return Strategy.ALTERNATING_MKL
    if max_rows > thresholds.additive_min_rows and is_supported(Strategy.AUGMENTED_LAGRANGIAN):
        return Strategy.AUGMENTED_LAGRANGIAN
    if max_rows > MAX_WORKING_SET_SIZE and is_supported(Strategy.SURROGATE):
        return Strategy.SURROGATE
    return Strategy.DECOMPOSITION


def supports_strategy(
    strategy: Strategy, backend: Backend, problems: ProblemBatch, settings: SolverSettings
) -> bool:
    """Return whether `strategy` can solve the problems, however slowly."""
    kernels = backend.kernels
    active_count = int(np.count_nonzero(kernels.table.is_active))
    is_smooth = problems.stacked.loss is not None
    if strategy is Strategy.NYSTROM or settings.centers is not None:
        return is_smooth and strategy is Strategy.NYSTROM and settings.centers is not None
    if strategy is Strategy.MATRIX_FREE_NEWTON_CG:  # needs only a `KernelOperator`
        return is_smooth
    if strategy not in backend.strategies:
        return False
    if is_smooth or strategy is Strategy.NEWTON_CG:
        return is_smooth and strategy is Strategy.NEWTON_CG
    if strategy.is_batched:
        if not active_count or settings.rho is not None or problems.stacked.total:
            return False
        if strategy is Strategy.BATCHED_SMO:
            return len(kernels) == 1
        return len(kernels) > 1 and settings.p >= NEWTON_MAX_P
    learns_weights = settings.can_learn_weights(active_count)
    if strategy is Strategy.ALTERNATING_MKL:
        return learns_weights
    if strategy is Strategy.SMO_MKL:
        return learns_weights and (settings.p > 1 or len(kernels) == 1)
    if learns_weights:
        return False
    if strategy is Strategy.AUGMENTED_LAGRANGIAN:
        return kernels.table.is_additive and kernels.is_continuous
    if strategy is Strategy.SURROGATE:
        return kernels.is_sparse_text
    return True


def select_decomposition_options(
    strategy: Strategy,
    backend: Backend,
    problems: ProblemBatch,
    settings: SolverSettings,
    thresholds: StrategyThresholds,
) -> DecompositionOptions:
    """Return the accelerations that `strategy` uses. ALTERNATING_MKL uses whichever applies."""
    is_alternating, kernels = strategy is Strategy.ALTERNATING_MKL, backend.kernels
    max_rows, additive_min_rows = int(problems.sizes.max()), math.inf
    if strategy is Strategy.AUGMENTED_LAGRANGIAN:
        additive_min_rows = min(thresholds.additive_min_rows, max_rows - 1)
    elif is_alternating and max_rows > thresholds.additive_min_rows and kernels.is_continuous:
        additive_min_rows = thresholds.additive_min_rows
    use_surrogate = strategy is Strategy.SURROGATE or (is_alternating and kernels.is_sparse_text)
    max_gram_bytes = None
    if strategy is Strategy.DECOMPOSITION and backend.supports_large_working_sets():
        max_gram_bytes = thresholds.max_active_gram_bytes
        if len(problems) > 1 or not settings.verify_in_float64:  # every thread may solve one
            max_gram_bytes = min(max_gram_bytes, MAX_WORKING_SET_BYTES)
    return DecompositionOptions(
        additive_min_rows, use_surrogate, thresholds.max_cached_products, max_gram_bytes
    )


def _has_few_support_vectors(
    backend: Backend,
    problems: ProblemBatch,
    settings: SolverSettings,
    monitor: SolverMonitor,
    thresholds: StrategyThresholds,
) -> bool:
    """Solve one of many problems. If it is sparse, float32 saves less than its Python costs."""
    if len(problems) < thresholds.probe_min_problems or problems.sizes.max() > MAX_WORKING_SET_SIZE:
        return False
    operator = backend.create_operator(np.float64)
    if operator.cost > thresholds.probe_max_kernel_cost:
        return False
    probe = ProblemBatch.from_problems([problems[len(problems) // 2]])
    beta = probe.stacked.create_initial_beta()
    if backend.solve_batch(operator, probe, beta, settings.tolerance, monitor).is_stalled:
        return False
    return bool(np.count_nonzero(beta) < thresholds.probe_max_support_fraction * len(beta))


def _can_share_gram_matrices(
    backend: Backend, problems: ProblemBatch, thresholds: StrategyThresholds
) -> bool:
    if len(problems) < thresholds.batched_sharing_min_problems:
        return False
    kernel_count = len(backend.kernels)
    # The weighted sum and the coefficients' outer products take two more matrices.
    max_cells = kernel_count * min(
        MAX_GRAM_CELLS / (kernel_count + 2),
        thresholds.batched_mkl_max_cells_per_problem * len(problems),
    )
    return should_cache_gram(backend.kernels, problems.count_distinct_rows(), max_cells=max_cells)
