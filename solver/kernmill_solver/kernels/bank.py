"""Expands requests such as "ten Gaussians on each column" into a table of normalized kernels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.cpu.kernel_set import build_kernel_set
from kernmill_solver.kernels.definitions import (
    IDENTITY,
    KERNEL_DEFINITIONS,
    SQRT,
    TERM_DTYPE,
    USES_SQRT,
    KernelTable,
    Matrix,
    PairwiseMetric,
    PairwiseTerm,
    Profile,
    as_matrix,
)
from kernmill_solver.kernels.normalization import (
    compute_mean_diagonals,
    compute_mean_entries,
    compute_squared_radii,
    compute_variances,
    sample_row_indices,
)

# Means over all pairs of rows are exact up to these row counts, and use a fixed sample beyond.
MAX_NORMALIZATION_ROWS = 10_000
MAX_GAMMA_SCALE_ROWS = 1_000
_PARAMETERS = ("gamma", "degree", "coef0", "power")

# Maps the key of each distinct pairwise term to its index and the term.
_PairwiseRegistry = dict[Any, tuple[int, PairwiseTerm]]


@dataclass(frozen=True)
class KernelRequest:
    """One kernel per column set and per combination of the parameters of its type.

    Attributes
    ----------
    type : str
        A key of `KERNEL_DEFINITIONS`.
    column_sets : sequence of ndarray, optional
        The default is one set of all columns. For "precomputed", the j-th column of a set holds
        each row's kernel value with training row j.
    gamma, degree, coef0, power : sequence
        A `gamma` of None means "scale". Parameters that the type lacks are ignored.
    scales : ndarray of shape (n_features,), optional
        A non-negative factor for the term of each matrix column in the pairwise metric. Columns
        with scale 0 are removed from the column sets.
    weight : float
        A factor for each kernel, which applies after normalization.
    """

    type: str
    column_sets: Sequence[np.ndarray] | None = None
    gamma: Sequence[float | None] = (None,)
    degree: Sequence[int] = (3,)
    coef0: Sequence[float] = (1.0,)
    power: Sequence[float] = (0.5,)
    scales: np.ndarray | None = None
    weight: float = 1.0


@dataclass
class KernelBank:
    """Resolved kernels, ordered by request, then column set, then parameters.

    Attributes
    ----------
    matrix : ndarray or csr_array of shape (n_rows, n_features)
    requests : sequence of KernelRequest
    table : KernelTable
    request, column_set : ndarray of shape (n_kernels,)
        Indices into `requests`, and into that request's `column_sets`.
    gamma, degree, coef0, power : ndarray of shape (n_kernels,)
        NaN where the kernel's type lacks the parameter.
    divisor : ndarray of shape (n_kernels,)
        The normalization divisor. Model files store these arrays under their attribute names.
    """

    matrix: Matrix
    requests: Sequence[KernelRequest]
    table: KernelTable
    request: np.ndarray
    column_set: np.ndarray
    gamma: np.ndarray
    degree: np.ndarray
    coef0: np.ndarray
    power: np.ndarray
    divisor: np.ndarray

    def __len__(self) -> int:
        return len(self.request)

    @cached_property
    def types(self) -> list[str]:
        return [self.requests[index].type for index in self.request.tolist()]

    @cached_property
    def weight(self) -> np.ndarray:
        """Each kernel's fixed weight, which `table` includes."""
        return np.array([request.weight for request in self.requests], np.float64)[self.request]

    @cached_property
    def variance(self) -> np.ndarray:
        """Each kernel's mean diagonal minus its mean entry, with `weight` but not `divisor`."""
        return estimate_variances(self, MAX_GAMMA_SCALE_ROWS) * self.divisor


def build_bank(
    matrix: Matrix, requests: Sequence[KernelRequest], normalize: str = "none"
) -> KernelBank:
    """Resolve and normalize kernels on the training rows. Constant kernels get weight 0.

    Parameters
    ----------
    matrix : ndarray or csr_array of shape (n_rows, n_features)
    requests : sequence of KernelRequest
    normalize : {"none", "trace", "variance"}

    Returns
    -------
    KernelBank
    """
    matrix = as_matrix(matrix)
    registry: _PairwiseRegistry = {}
    expansions = []
    runs = itertools.groupby(enumerate(requests), lambda pair: _get_single_kernel_type(pair[1]))
    for kernel_type, run in runs:
        indices, run_requests = zip(*run, strict=True)
        if kernel_type and len(run_requests) > 1:
            expansions.append(_expand_single_kernels(matrix, indices[0], run_requests, registry))
        else:
            expansions += [
                _expand_request(matrix, index, requests[index], registry) for index in indices
            ]
    if len(expansions) == 1:
        terms, metadata = expansions[0]
    else:
        terms, metadata = map(np.concatenate, zip(*expansions, strict=True))
    table = KernelTable([pairwise for _, pairwise in registry.values()], terms)
    request, column_set = metadata[:, :2].T.astype(np.intp)
    bank = KernelBank(matrix, requests, table, request, column_set, *metadata[:, 2:].T)
    _disable_constant_kernels(bank)
    _resolve_gamma_scale(bank)
    if normalize != "none":
        _normalize_kernels(bank, normalize)
    terms["weight"] *= bank.weight
    return bank


def _expand_request(
    matrix: Matrix, request_index: int, request: KernelRequest, registry: _PairwiseRegistry
) -> tuple[np.ndarray, np.ndarray]:
    """Return a request's terms, and its metadata with one column per array of `KernelBank`."""
    definition = KERNEL_DEFINITIONS[request.type]
    has_parameter = [name in definition.parameters for name in _PARAMETERS]
    value_lists = [
        getattr(request, name) if name in definition.parameters else [0] for name in _PARAMETERS
    ]
    grid = np.array(list(itertools.product(*value_lists)), np.float64)  # None becomes NaN
    column_sets = request.column_sets or [np.arange(matrix.shape[1])]
    column_sets = [np.asarray(columns, np.intp) for columns in column_sets]
    if request.scales is not None:
        if definition.metric is PairwiseMetric.PRECOMPUTED:
            raise ValueError("A precomputed kernel has no column scales.")
        column_sets = [columns[request.scales[columns] > 0] for columns in column_sets]
    powers: Sequence[float | None] = [None]
    if definition.requires_non_negative:
        _validate_non_negative(
            matrix, request_index, request.type, np.unique(np.concatenate(column_sets))
        )
        powers = [1.0]  # any power clips negative values at prediction time
    if "power" in definition.parameters:
        powers = request.power
    metric = definition.metric
    can_center = definition.profile is Profile.IDENTITY and metric.has_separable_translation
    pairwise_indices = []
    for columns, power in itertools.product(column_sets, powers):
        pairwise = PairwiseTerm(metric, columns, power, can_center)
        if request.scales is not None and (request.scales[columns] != 1).any():
            pairwise.scales = request.scales[columns].astype(np.float64)
        pairwise_indices.append(registry.setdefault(pairwise.key, (len(registry), pairwise))[0])
    shape = (len(column_sets), len(grid) // len(powers), len(powers))
    terms = np.zeros(shape, TERM_DTYPE)
    terms["source"] = np.array(pairwise_indices).reshape(shape[0], 1, -1)
    terms["profile"], terms["weight"] = int(definition.profile), definition.sign
    terms["gamma"], terms["degree"], terms["coef0"] = grid.T[:3].reshape(3, *shape[1:])
    metadata = np.empty((shape[0], len(grid), 7))
    metadata[..., 0] = request_index
    metadata[..., 1] = np.arange(shape[0])[:, None]
    metadata[..., 2:6] = np.where(has_parameter, grid, np.nan)
    metadata[..., 6] = 1.0
    return terms.ravel(), metadata.reshape(-1, 7)


def _get_single_kernel_type(request: KernelRequest) -> str | None:
    """Return the type if `request` is one unscaled kernel on explicit columns, of any sign."""
    if not request.column_sets or request.scales is not None:
        return None
    if KERNEL_DEFINITIONS[request.type].requires_non_negative:
        return None
    sizes = len(request.column_sets), len(request.gamma), len(request.degree), len(request.coef0)
    return request.type if sizes == (1, 1, 1, 1) else None


def _expand_single_kernels(
    matrix: Matrix, first_index: int, requests: Sequence[KernelRequest], registry: _PairwiseRegistry
) -> tuple[np.ndarray, np.ndarray]:
    """Expand consecutive single-kernel requests of one type in one vectorized call."""
    column_sets = [columns for request in requests for columns in request.column_sets or ()]
    merged_request = replace(requests[0], column_sets=column_sets)
    terms, metadata = _expand_request(matrix, first_index, merged_request, registry)
    metadata[:, 0] = first_index + metadata[:, 1]
    metadata[:, 1] = 0
    for name in KERNEL_DEFINITIONS[merged_request.type].parameters:
        values = np.array([getattr(request, name)[0] for request in requests], np.float64)
        terms[name] = metadata[:, 2 + _PARAMETERS.index(name)] = values
    return terms, metadata


def _validate_non_negative(
    matrix: Matrix, request_index: int, kernel_type: str, columns: np.ndarray
) -> None:
    min_value = matrix[:, columns].min() if len(columns) else 0
    if min_value < 0:
        raise InputError(
            f"The {kernel_type} kernel requires non-negative input, but the minimum after scaling "
            f'is {min_value:g}. Use "scale": "auto" or "none" on non-negative columns.',
            code="negative_input",
            field=f"kernels[{request_index}]",
        )


def _disable_constant_kernels(bank: KernelBank) -> None:
    matrix, (pairwise_terms, terms) = bank.matrix, bank.table
    if isinstance(matrix, np.ndarray):
        # A sample of 16 rows usually shows that the columns vary.
        is_varying = (matrix[:: max(1, len(matrix) // 16)] != matrix[0]).any(axis=0)
        if len(pairwise_terms) == 1 and is_varying[pairwise_terms[0].columns].any():
            is_varying[:] = True
        elif not is_varying.all():
            is_varying = (matrix != matrix[0]).any(axis=0)
    else:
        row_count, column_count = matrix.shape
        first_row = matrix[[0]].toarray()[0]
        has_zeros = np.bincount(matrix.indices, minlength=column_count) < row_count
        is_varying = (first_row != 0) & has_zeros
        is_varying[matrix.indices[matrix.data != first_row[matrix.indices]]] = True
    if not (is_varying.all() and all(len(pairwise.columns) for pairwise in pairwise_terms)):
        has_varying_column = [is_varying[pairwise.columns].any() for pairwise in pairwise_terms]
        terms["weight"] *= np.array(has_varying_column)[terms["source"]]
    terms["weight"][(bank.gamma == 0) | (bank.degree == 0)] = 0


def _resolve_gamma_scale(bank: KernelBank) -> None:
    """Set each missing gamma to the inverse of the mean distance, or of the mean squared norm."""
    pairwise_terms, terms = bank.table
    unresolved = np.isnan(terms["gamma"]).nonzero()[0]
    if len(unresolved) == 0:
        return
    # One mean is needed per distinct pair of (pairwise term, whether its square root is taken).
    keys = 2 * terms["source"][unresolved] + USES_SQRT[terms["profile"][unresolved]]
    keys, key_indices = np.unique(keys, return_inverse=True)
    sampled_terms = np.zeros(len(keys), TERM_DTYPE)
    sampled_terms["source"] = keys // 2
    sampled_terms["profile"] = np.where(keys % 2, SQRT, IDENTITY)
    means = np.zeros(len(keys))
    for index, key in enumerate(keys.tolist()):
        pairwise: PairwiseTerm = pairwise_terms[key // 2]
        if key % 2 == 0 and pairwise.metric.is_quadratic:
            uses_all_columns = np.array_equal(pairwise.columns, np.arange(bank.matrix.shape[1]))
            data = bank.matrix if uses_all_columns else bank.matrix[:, pairwise.columns]
            data = pairwise.scale_values(data)
            squares = 2 * compute_squared_radii(data) if pairwise.is_distance else data * data
            means[index] = squares.sum() / data.shape[0]
        else:
            sampled_terms["weight"][index] = 1
    if sampled_terms["weight"].any():
        rows = sample_row_indices(bank.matrix.shape[0], MAX_GAMMA_SCALE_ROWS)
        kernels = build_kernel_set(bank.matrix[rows], KernelTable(pairwise_terms, sampled_terms))
        means += compute_mean_entries(kernels, np.arange(len(rows)))
    _validate_finite(bank, unresolved, means[key_indices])
    gamma = 1 / np.where(means > 1e-300, means, 1.0)
    terms["gamma"][unresolved] = bank.gamma[unresolved] = gamma[key_indices]


def estimate_variances(bank: KernelBank, max_rows: int) -> np.ndarray:
    """Return the variance of each kernel in `bank.table`, from a sample of `max_rows` rows."""
    matrix, row_count = bank.matrix, bank.matrix.shape[0]
    rows = sample_row_indices(row_count, max_rows)
    is_sampled = len(rows) < row_count
    if is_sampled and all(
        pairwise.metric is not PairwiseMetric.PRECOMPUTED for pairwise in bank.table.pairwise_terms
    ):
        matrix, rows = matrix[rows], np.arange(len(rows))
    variances = compute_variances(build_kernel_set(matrix, bank.table), rows)
    constant_on_sample = np.flatnonzero((variances == 0) & bank.table.is_active)
    if is_sampled and len(constant_on_sample):
        kernels = build_kernel_set(bank.matrix, bank.table.take(constant_on_sample))
        variances[constant_on_sample] = compute_variances(kernels, np.arange(row_count))
    return variances


def _compute_traces(bank: KernelBank) -> np.ndarray:
    for index, request in enumerate(bank.requests):
        if KERNEL_DEFINITIONS[request.type].sign < 0:
            raise InputError(
                f'The {request.type} kernel has zero trace; use "normalize": "variance".',
                code="zero_trace",
                field=f"kernels[{index}]",
            )
    row_count = bank.matrix.shape[0]
    planner = build_kernel_set(bank.matrix, bank.table).get_planner(np.float64, zero_sum=False)
    traces = row_count * compute_mean_diagonals(planner, np.arange(row_count))
    invalid = np.flatnonzero((traces <= 0) & bank.table.is_active)
    if len(invalid):
        raise InputError(
            f"The {bank.types[invalid[0]]} kernel's trace is {traces[invalid[0]]:g} on the "
            'training rows; use "normalize": "variance".',
            code="zero_trace",
            field=f"kernels[{bank.request[invalid[0]]}]",
        )
    return traces


def _normalize_kernels(bank: KernelBank, method: str) -> None:
    if method == "variance":
        divisors = estimate_variances(bank, MAX_NORMALIZATION_ROWS)
        bank.variance = divisors * bank.weight
    else:
        divisors = _compute_traces(bank)
    _validate_finite(bank, np.arange(len(bank)), divisors)
    bank.divisor[:] = np.where(divisors > 0, divisors, 1.0)
    bank.table.terms["weight"] *= (divisors > 0) / bank.divisor


def _validate_finite(bank: KernelBank, indices: np.ndarray, values: np.ndarray) -> None:
    invalid = indices[~np.isfinite(values)]
    if len(invalid):
        raise InputError(
            f"The {bank.types[invalid[0]]} kernel overflows on the training rows. Scale the "
            "columns, or reduce gamma or degree.",
            code="overflow",
            field=f"kernels[{bank.request[invalid[0]]}]",
        )
