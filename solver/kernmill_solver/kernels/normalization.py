"""Statistics of kernels over the training rows, for normalization and for `gamma="scale"`."""

import math

import numpy as np

from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.cpu.layout import extract_dense_columns
from kernmill_solver.kernels.cpu.operator import CpuKernelOperator
from kernmill_solver.kernels.cpu.planner import KernelPlanner
from kernmill_solver.kernels.definitions import IDENTITY, SQRT, Matrix, PairwiseMetric, PairwiseTerm

_MAX_CHUNK_VALUES = 2**22


def sample_row_indices(row_count: int, max_rows: int) -> np.ndarray:
    """Return all row indices, or a sorted, reproducible sample of `max_rows` of them."""
    if row_count <= max_rows:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, max_rows, replace=False))


def compute_mean_diagonals(planner: KernelPlanner, rows: np.ndarray) -> np.ndarray:
    """Return the mean of k(x, x) over `rows`, of shape (n_kernels,)."""
    if planner.is_radial:
        rows = rows[:1]
    totals = np.zeros(planner.kernel_count)
    chunk_size = max(64, _MAX_CHUNK_VALUES // planner.kernel_count)
    for start in range(0, len(rows), chunk_size):
        chunk = rows[start : start + chunk_size]
        totals += planner.compute_diagonals(planner.separate_kernels, chunk)[:, : len(chunk)].sum(
            axis=1
        )
    return totals / len(rows)


def compute_mean_entries(
    kernels: KernelSet, rows: np.ndarray, dtype: type = np.float64
) -> np.ndarray:
    """Return the mean of k(x, z) over all pairs of `rows`, of shape (n_kernels,)."""
    operator = CpuKernelOperator(kernels, dtype).select_rows(rows)
    return operator.compute_quadratic_forms(np.ones(len(rows))) / len(rows) ** 2


def compute_variances(kernels: KernelSet, rows: np.ndarray) -> np.ndarray:
    """Return each kernel's mean diagonal minus its mean entry, or 0 within rounding error."""
    diagonals = compute_mean_diagonals(kernels.get_planner(np.float64), rows)
    if len(rows) > 1000 and kernels.get_planner(np.float32).fits_float32:
        entries = compute_mean_entries(kernels, rows, np.float32)
        is_imprecise = ~(diagonals - entries > 1e-3 * np.abs(diagonals)) | np.isinf(entries)
        imprecise = np.flatnonzero(is_imprecise & kernels.table.is_active)
        if len(imprecise):
            entries[imprecise] = compute_mean_entries(kernels.select_kernels(imprecise), rows)
    else:
        entries = compute_mean_entries(kernels, rows)
    variances = diagonals - entries
    return np.where(variances <= 1e-13 * np.abs(diagonals), 0.0, variances)


def compute_ensemble_constants(kernels: KernelSet, rows: np.ndarray) -> np.ndarray:
    """Return the constant Δ that makes each stump or perceptron kernel positive definite.

    Δ matters only if the coefficients do not sum to zero. See Lin and Li, "Support Vector
    Machinery for Infinite Ensemble Learning", JMLR 9, 2008.
    """
    pairwise_terms, terms = kernels.table
    matrix, constants = kernels.matrix[rows], np.zeros(len(kernels))
    for index in np.flatnonzero(terms["weight"] < 0):
        pairwise: PairwiseTerm = pairwise_terms[terms["source"][index]]
        data, profile = pairwise.scale_values(matrix[:, pairwise.columns]), terms["profile"][index]
        if pairwise.metric is PairwiseMetric.MANHATTAN and profile == IDENTITY:
            constants[index] = (data.max(axis=0) - data.min(axis=0)).sum() / 2
        elif pairwise.metric is PairwiseMetric.SQUARED_EUCLIDEAN and profile == SQRT:
            dimension = len(pairwise.columns)
            ratio = math.exp(math.lgamma((dimension + 1) / 2) - math.lgamma(dimension / 2))
            constants[index] = math.sqrt(math.pi * compute_squared_radii(data).max()) * ratio
    return constants * -terms["weight"]


def compute_squared_radii(data: Matrix) -> np.ndarray:
    """Return each row's squared distance from the mean row."""
    center = data.mean(axis=0)
    if isinstance(data, np.ndarray):
        data = data - center
        return np.einsum("ij,ij->i", data, data)
    # Expanding the square cancels in columns with a large mean, which must be mostly non-zero.
    is_dense = np.bincount(data.indices, minlength=data.shape[1]) > data.shape[0] / 2
    sparse_part, center = data[:, np.flatnonzero(~is_dense)], center[~is_dense]
    radii = sparse_part.power(2).sum(axis=1) - 2 * (sparse_part @ center) + center @ center
    dense_part = extract_dense_columns(data, np.flatnonzero(is_dense))
    return np.maximum(radii, 0) + compute_squared_radii(dense_part)
