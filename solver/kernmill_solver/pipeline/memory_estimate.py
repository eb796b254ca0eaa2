"""An estimate of a job's peak memory, from its spec and the sizes of its data.

The factors count the copies that exist at the same time. `python -m benchmarks.memory` compares the
estimate with measured peaks: run it after any change to how rows are stored.
"""

import math
from dataclasses import replace

from kernmill_solver.kernels.gram_matrix import MAX_GRAM_CELLS
from kernmill_solver.model_selection.centers import select_center_count
from kernmill_solver.model_selection.gram_cache import MAX_PAIRWISE_CELLS
from kernmill_solver.model_selection.hyperparameters import has_fixed_hyperparameters
from kernmill_solver.model_selection.learned_kernels import MAX_POOL_CELLS
from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.mkl.smo_mkl import KERNEL_ROW_CACHE_BYTES
from kernmill_solver.optimize.nystrom.schedule import estimate_fit_bytes
from kernmill_solver.optimize.smooth.matrices import MAX_STORED_GRAM_BYTES
from kernmill_solver.optimize.smooth.preconditioner import compute_max_rank
from kernmill_solver.optimize.svm.active_set_schedule import MAX_ACTIVE_GRAM_BYTES
from kernmill_solver.optimize.svm.decomposition import MAX_WORKING_SET_BYTES
from kernmill_solver.preprocessing.documents import estimate_word_count, list_document_features
from kernmill_solver.preprocessing.one_hot import MAX_LEVELS
from kernmill_solver.preprocessing.sparsity import can_densify
from kernmill_solver.spec import LEARNED_SCALE_FAMILIES, KernelSpec, as_list
from kernmill_solver.tables.names import filter_names
from kernmill_solver.training_data.loss_selection import SMOOTH_LOSS_BY_TASK
from kernmill_solver.training_data.resolved_job import ResolvedJob

IDLE_BYTES = 330 << 20
"""The size of a training process with its libraries and compiled code loaded."""

_FRAGMENTATION_BYTES = 48 << 20
_BYTES_PER_ROW = 450
_BYTES_PER_ROW_AND_EXTRA_CLASS = 100
_BYTES_PER_SORTED_ROW = 200  # The vectors of the augmented Lagrangian solver.
_BYTES_PER_NEWTON_ROW = 2_000  # The vectors of conjugate gradients, and one round of pivots.
_BYTES_PER_GROUPED_ROW = 60  # For each problem that contains the row.
_BYTES_PER_CLASS_PAIR = 2_000
_BYTES_PER_KERNEL = 7_000
_BYTES_PER_COLUMN = 400
_BYTES_PER_POOL_CELL = 32  # The copies of the rows from which column scales are learned.
_MIN_COLUMNS_FOR_GRAM_CACHE = 100
# Kernels store a one-hot category by its non-zero indices, at the cost of this many dense columns.
_MAX_ONE_HOT_WIDTH = 8
_EXTRA_COLUMNS_PER_DATE = 6
# A word of free text stores two sparse entries of 12 bytes.
_COLUMNS_PER_WORD = 3


def estimate_memory(job: ResolvedJob, loaded_bytes: int, n_threads: int) -> int:
    """Estimate the peak memory of the process that trains a job.

    Parameters
    ----------
    job : ResolvedJob
    loaded_bytes : int
        The total size of the job's loaded tables.
    n_threads : int

    Returns
    -------
    int
        Bytes.
    """
    spec, table = job.spec, job.data.table
    extra_columns = _count_extra_columns(job)
    n_gram_columns = sum(map(len, job.gram_columns.values()))
    n_columns = len(job.feature_names) + sum(extra_columns.values()) + n_gram_columns
    column_bytes: float = 8 * table.n_rows
    can_stay_sparse = table.is_sparse and spec.scale in ("auto", "robust", "none")
    if can_stay_sparse and not can_densify(table.matrix, n_columns):
        column_bytes = 16 * table.matrix.size / len(table.names)
    encoded_bytes = column_bytes * n_columns
    data_bytes = loaded_bytes + 2 * encoded_bytes + _BYTES_PER_COLUMN * n_columns
    if spec.evaluate == "cv":  # A fold has its own copy of the rows, and the final model is kept.
        data_bytes += table.nbytes + encoded_bytes
    fit_bytes = 0.0
    for variant in _list_job_variants(job):
        options = variant.list_kernel_options()
        kernel_bytes = _estimate_kernel_bytes(
            variant, options, extra_columns, n_columns, column_bytes
        )
        fit_bytes = max(
            fit_bytes, kernel_bytes + _estimate_solver_bytes(variant, options, n_threads)
        )
    if job.learns_kernels(spec) or any(kernel.scales == "learned" for kernel in spec.kernels or []):
        fit_bytes += _BYTES_PER_POOL_CELL * min(table.n_rows * n_columns, MAX_POOL_CELLS)
    return int(IDLE_BYTES + _FRAGMENTATION_BYTES + data_bytes + fit_bytes)


def _list_job_variants(job: ResolvedJob) -> list[ResolvedJob]:
    """Return `job`, or the jobs with given kernels that its default search may amount to."""
    spec = job.spec
    if not job.learns_kernels(spec):
        return [job]
    loss = spec.loss or SMOOTH_LOSS_BY_TASK[str(spec.task)]
    kernels = [KernelSpec(type=family, scales={}) for family in LEARNED_SCALE_FAMILIES]
    updates = {
        "kernels": kernels,
        "C": 1.0,
        "loss": loss,
        "centers": select_center_count(job, loss),
    }
    learned = replace(job, spec=spec.model_copy(update=updates))
    return [learned, job] if len(job.data.targets) <= job.config.max_screened_rows else [learned]


def _estimate_kernel_bytes(
    job: ResolvedJob,
    options: list[list[KernelSpec]],
    extra_columns: dict[str, int],
    n_columns: int,
    column_bytes: float,
) -> float:
    spec, n_rows = job.spec, job.data.table.n_rows
    capped = {name: min(count, _MAX_ONE_HOT_WIDTH - 1) for name, count in extra_columns.items()}
    option_bytes = [column_bytes * _count_copied_columns(job, option, capped) for option in options]
    if has_fixed_hyperparameters(spec):
        return max(option_bytes)
    # A search holds all options at once, on a sample unless the spec has a grid.
    sample_fraction = 1 if spec.search.has_grid else min(1, job.config.screening_rows / n_rows)
    total = max(max(option_bytes), sample_fraction * sum(option_bytes))
    if n_columns >= _MIN_COLUMNS_FOR_GRAM_CACHE:
        total += 8 * min(MAX_GRAM_CELLS + MAX_PAIRWISE_CELLS, 11 * n_rows**2)
    return total


def _estimate_solver_bytes(
    job: ResolvedJob, options: list[list[KernelSpec]], n_threads: int
) -> int:
    spec, n_rows = job.spec, job.data.table.n_rows
    n_classes = max(2, job.data.targets.n_classes)
    n_kernels = max(job.count_kernels(option) for option in options)
    total = n_rows * (_BYTES_PER_ROW + _BYTES_PER_ROW_AND_EXTRA_CLASS * (n_classes - 2))
    n_centers = _get_center_count(job)
    if not n_centers and any(kernel.formula.is_additive for option in options for kernel in option):
        total += n_rows * _BYTES_PER_SORTED_ROW
    total += _BYTES_PER_CLASS_PAIR * n_classes * (n_classes - 1) // 2
    total += _BYTES_PER_KERNEL * n_kernels
    if n_centers or spec.loss in tuple(SmoothLoss):
        is_single_fit = has_fixed_hyperparameters(spec)
        if n_centers:
            fit_bytes = estimate_fit_bytes(n_rows, n_centers)
        else:
            fit_bytes = _estimate_newton_bytes(n_rows, n_classes)
        return total + fit_bytes * (1 if is_single_fit else n_threads)
    total += n_threads * min(12 * n_rows**2, MAX_WORKING_SET_BYTES)
    if n_classes == 2 and 4 * n_rows**2 > MAX_WORKING_SET_BYTES:  # A slow fit's active set.
        total += min(4 * n_rows**2, MAX_ACTIVE_GRAM_BYTES)
    if n_classes > 3 and n_rows**2 <= 2 * MAX_GRAM_CELLS:  # The class pairs share a Gram matrix.
        n_concurrent_fits = 1 if has_fixed_hyperparameters(spec) else n_threads
        total += 8 * min(n_rows**2, MAX_GRAM_CELLS) * n_concurrent_fits
    if spec.solver == "smo":
        total += 16 * n_rows * n_kernels + min(8 * n_rows**2 * n_kernels, KERNEL_ROW_CACHE_BYTES)
    elif n_kernels > 1:
        total += min(8 * n_rows * n_kernels, KERNEL_ROW_CACHE_BYTES // 2)
    return total


def _get_center_count(job: ResolvedJob) -> int | None:
    """Return the number of Nyström centers, or None for an exact fit."""
    return job.spec.centers if isinstance(job.spec.centers, int) else None


def _estimate_newton_bytes(n_rows: int, n_classes: int) -> int:
    """Return the memory of one exact fit with a smooth loss."""
    gram_bytes, rank = 4 * n_rows**2, compute_max_rank(n_rows)
    if gram_bytes <= MAX_STORED_GRAM_BYTES:
        rank = min(rank, n_rows, 16 * math.isqrt(n_rows))  # The initial rank, doubled twice.
        if n_classes > 2:  # The largest class pair may copy nearly all of the shared matrix.
            gram_bytes = min(2 * gram_bytes, MAX_STORED_GRAM_BYTES)
    else:  # Only class pairs can have stored matrices.
        gram_bytes = MAX_STORED_GRAM_BYTES if n_classes > 2 else 0
    row_bytes = 8 * rank + _BYTES_PER_NEWTON_ROW + _BYTES_PER_GROUPED_ROW * (n_classes - 1)
    return gram_bytes + n_rows * row_bytes + 40 * rank**2


def _count_extra_columns(job: ResolvedJob) -> dict[str, int]:
    """Return the number of encoded columns beyond the first, for each text and date."""
    table = job.data.table
    dates = [name for name, style in table.schema.column_types.items() if style.type == "date"]
    counts = dict.fromkeys(dates, _EXTRA_COLUMNS_PER_DATE)
    counts |= {name: min(len(levels), MAX_LEVELS) for name, levels in table.levels.items()}
    for name in list_document_features(table, job.feature_names, job.spec.scale):
        counts[name] = round(_COLUMNS_PER_WORD * estimate_word_count(table.levels[name]))
    return {name: counts[name] for name in filter_names(job.feature_names, counts)}


def _count_copied_columns(
    job: ResolvedJob, kernels: list[KernelSpec], extra_columns: dict[str, int]
) -> float:
    """Return the size of the kernels' copies of the data, in float64 columns.

    A copy exists in two precisions, and for some kernels also sorted. Kernels share one only if
    they have the same pairwise metric on the same columns, and no column scales.
    """
    n_all_columns = len(job.feature_names) + sum(extra_columns.values())
    copies = {}
    for index, kernel in enumerate(kernels):
        columns = kernel.columns if isinstance(kernel.columns, str) else tuple(kernel.columns)
        is_sorted = kernel.formula.is_additive and not _get_center_count(job)
        scales_key = None if kernel.scales is None else index
        key = (kernel.formula.metric, is_sorted, columns, kernel.dataset, scales_key)
        if key in copies:
            continue
        if kernel.type == "precomputed":
            n_columns = job.data.table.n_rows
        elif columns in ("all", "each"):
            n_columns = n_all_columns
        else:
            names = job.views[columns] if isinstance(columns, str) else columns
            n_extra = sum(extra_columns[name] for name in filter_names(names, extra_columns))
            n_columns = len(names) + n_extra
        copies[key] = n_columns * len(as_list(kernel.power)) * (4.5 if is_sorted else 1.5)
    return sum(copies.values())
