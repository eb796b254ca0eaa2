"""Drift by column: the total variation distance between new rows and a model's training sample.

Every column is reduced to bins: quantiles for numbers and dates, levels for categories, and
quantiles of a classifier's held-out score for text [1]. Missing values form a bin of their own.
The distance is the fraction of rows that would have to change bins, so it is comparable between
column types.

References
----------
[1] D. Lopez-Paz and M. Oquab, "Revisiting classifier two-sample tests", ICLR 2017.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import erf

from kernmill_solver.common.types import Matrix
from kernmill_solver.kernels.operator import CancellationCheck, skip_cancellation_check
from kernmill_solver.preprocessing.encoder import Encoder
from kernmill_solver.preprocessing.target_encoding import TargetEncoder
from kernmill_solver.tables import Table
from kernmill_solver.tables.matrix import take_columns, to_dense

MAX_LISTED_COLUMNS = 10_000
_QUANTILES = np.array([0.01, *np.linspace(0.1, 0.9, 9), 0.99])
# Rarer levels are pooled, and rarer terms are ignored.
_MIN_TRAINING_COUNT = 5
# The approximate probability that sampling noise gives any column a distance above 0.
_FALSE_ALARM_RATE = 0.01
# A sparse column with a smaller fraction of non-zero cells in both samples is not measured.
_MIN_DENSITY = 0.01
_COLUMNS_PER_BLOCK = 256


@dataclass(frozen=True)
class _Estimate:
    """An estimate of a distance, and its standard error if both distributions are the same."""

    value: float
    null_error: float

    def shrink(self, n_errors: float) -> float:
        """Return 0 within `n_errors` standard errors of 0, and nearly `value` far beyond."""
        threshold = n_errors * self.null_error
        return (self.value**2 - threshold**2) ** 0.5 if self.value > threshold else 0.0


def measure_drift(
    encoder: Encoder,
    training_sample: Matrix,
    table: Table,
    X: Matrix,
    check_cancelled: CancellationCheck = skip_cancellation_check,
) -> list[dict[str, Any]]:
    """Compare each feature of `table` with the training rows.

    Parameters
    ----------
    encoder : Encoder
    training_sample : ndarray or csr_array of shape (n_sampled, n_columns)
        Training rows, as the model stores them.
    table : Table
        The new rows, with the model's schema.
    X : ndarray or csr_array of shape (n_rows, n_columns)
        The encoded `table`.
    check_cancelled : callable, optional
        Called before each column. It cancels by raising.

    Returns
    -------
    list of dict
        `column`, `type`, `distance` and the missing rates of up to `MAX_LISTED_COLUMNS` features,
        in decreasing order of distance. No item holds a cell of either sample.
    """
    n_errors = -NormalDist().inv_cdf(_FALSE_ALARM_RATE / len(encoder.features))
    items = []
    for name, training_values, values in _iter_columns(encoder, training_sample, table, X):
        check_cancelled()
        estimates = [_compare_bins(np.isnan(training_values), np.isnan(values))]
        if name in encoder.levels:
            estimates.append(_compare_levels(training_values, values, len(encoder.levels[name])))
            estimates += _compare_unseen_levels(encoder, name, training_sample, X)
        else:
            estimates.append(_compare_numbers(training_values, values))
        is_text = name in encoder.document_features
        items.append(
            {
                "column": name,
                "type": table.schema.get_column_type(name).type,
                "distance": max(estimate.shrink(n_errors) for estimate in estimates),
                # An encoded text does not tell a missing value from one with no known word.
                "missing_rate": None if is_text else float(np.isnan(values).mean()),
                "training_missing_rate": None
                if is_text
                else float(np.isnan(training_values).mean()),
            }
        )
    return sorted(items, key=itemgetter("distance"), reverse=True)[:MAX_LISTED_COLUMNS]


def _iter_columns(
    encoder: Encoder, training_sample: Matrix, table: Table, X: Matrix
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each feature's name, training values and new values, as numbers or level indices."""
    names = encoder.numeric_features
    if table.is_sparse and sparse.issparse(training_sample):
        densities = np.maximum(
            _compute_densities(training_sample)[: len(names)],
            _compute_densities(table.matrix)[table.schema.get_column_indices(names)],
        )
        names = [names[index] for index in np.flatnonzero(densities >= _MIN_DENSITY)]
    # These come from `table`, because encoding erases a column that was constant in training.
    for start in range(0, len(names), _COLUMNS_PER_BLOCK):
        block = names[start : start + _COLUMNS_PER_BLOCK]
        for name, values in zip(block, table.get_columns(block).T, strict=True):
            yield name, encoder.inverse_transform(training_sample, name), values
    for name in encoder.levels:
        indices = encoder.inverse_transform(X, name)
        indices[np.isnan(table.get_column(name))] = np.nan
        yield name, encoder.inverse_transform(training_sample, name), indices
    for name in encoder.document_features:
        columns = encoder.get_output_indices([name])
        yield name, *_score_texts(take_columns(training_sample, columns), take_columns(X, columns))


def _compute_densities(matrix: Any) -> np.ndarray:
    return np.bincount(matrix.indices, minlength=matrix.shape[1]) / matrix.shape[0]


def _score_texts(training_terms: Matrix, terms: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Fit naive Bayes to tell the samples apart on half of each, and score the other halves."""
    fitted, held_out = [], []
    for matrix in (training_terms, terms):
        has_term = sparse.csr_array(matrix != 0, dtype=float)
        order = np.random.default_rng(0).permutation(matrix.shape[0])
        fitted.append(has_term[order[1::2]])
        held_out.append(has_term[order[::2]])
    training_rates, rates = ((half.sum(axis=0) + 1) / (half.shape[0] + 2) for half in fitted)
    # A rare term is in the vocabulary only because it occurs in the training rows.
    is_frequent = fitted[0].sum(axis=0) >= _MIN_TRAINING_COUNT
    weights = np.log(rates / training_rates) * is_frequent
    return held_out[0] @ weights, held_out[1] @ weights


def _compare_numbers(training_values: np.ndarray, values: np.ndarray) -> _Estimate:
    observed = np.sort(training_values[~np.isnan(training_values)])
    if not len(observed):
        return _Estimate(0.0, 0.0)
    distinct = np.unique(observed)
    edges = _compute_rounding_edges(distinct)
    indices = distinct.searchsorted(observed[(_QUANTILES * len(observed)).astype(np.intp)])
    edges = edges[np.union1d(indices, indices + 1)]
    training_bins, bins = (
        np.where(np.isnan(sample), len(edges) + 1, edges.searchsorted(sample))
        for sample in (training_values, values)
    )
    return _compare_bins(training_bins, bins)


def _compute_rounding_edges(distinct: np.ndarray) -> np.ndarray:
    """Return an edge on each side of each of the sorted values, which may be rounded to a grid.

    A new value then falls beside the grid point that it would be rounded to, half to even.
    """
    gaps = np.diff(distinct) if len(distinct) > 1 else 1e-9 * np.abs(distinct) + 1e-300
    points = np.concatenate([distinct[:1] - gaps[0], distinct, distinct[-1:] + gaps[-1]])
    starts, gaps = points[:-1], np.diff(points)
    is_even = np.rint(starts / gaps) % 2 == 0
    return starts + gaps * np.where(is_even, 0.5 + 1e-6, 0.5 - 1e-6)


def _compare_levels(training_indices: np.ndarray, indices: np.ndarray, n_levels: int) -> _Estimate:
    """Compare level indices, in which `n_levels` stands for every level that has no column."""
    training_bins, bins = (
        np.nan_to_num(sample, nan=n_levels + 1).astype(np.intp)
        for sample in (training_indices, indices)
    )
    counts = np.bincount(training_bins, minlength=n_levels + 2)
    min_count: float = _MIN_TRAINING_COUNT
    if counts[n_levels]:
        # The levels near the encoder's cut-off were selected for their chance excess in training.
        cutoff = np.quantile(counts[:n_levels], 0.25)
        min_count = max(min_count, cutoff + 4 * cutoff**0.5)
    pooled_bins = np.arange(n_levels + 2)
    pooled_bins[:n_levels][counts[:n_levels] < min_count] = n_levels
    return _compare_bins(pooled_bins[training_bins], pooled_bins[bins])


def _compare_unseen_levels(
    encoder: Encoder, name: str, training_sample: Matrix, X: Matrix
) -> Iterator[_Estimate]:
    """Yield the rise in the rate of unseen levels, whose target mean is 0, if `name` has one.

    Target means are cross-fitted, so a training row's is 0 if no other fold has its level.
    """
    for generator in encoder.generators:
        if isinstance(generator, TargetEncoder) and name in generator.features:
            columns = encoder.get_generated_indices(generator, name)
            was_unseen, is_unseen = (
                abs(to_dense(take_columns(matrix, columns))).sum(axis=1) == 0
                for matrix in (training_sample, X)
            )
            if is_unseen.mean() > was_unseen.mean():
                yield _compare_bins(was_unseen, is_unseen)


def _compare_bins(training_bins: np.ndarray, bins: np.ndarray) -> _Estimate:
    """Estimate ½·Σ|p − q| from the bin index of each row.

    The plug-in estimate is biased upwards, more so with more bins. Taking the sign of p − q from a
    random half of the rows and its value from the other half removes that bias where p = q. For a
    difference of z standard errors, the mean over all halvings is z·(2Φ(z) − 1) − 2φ(z) of them.
    """
    n_bins = int(max(training_bins.max(), bins.max())) + 1
    training_counts, counts = (
        np.bincount(each, minlength=n_bins) for each in (training_bins, bins)
    )
    pooled = (training_counts + counts) / (len(training_bins) + len(bins))
    errors = np.sqrt(pooled * (1 - pooled) * (1 / len(training_bins) + 1 / len(bins)))
    differences = training_counts / len(training_bins) - counts / len(bins)
    z = np.divide(differences, errors, out=np.zeros(n_bins), where=errors > 0)
    magnitudes = z * erf(z / 2**0.5) - (2 / np.pi) ** 0.5 * np.exp(-(z**2) / 2)
    # The bins' errors are correlated, and with two bins they are equal.
    null_error = np.linalg.norm(errors) * (1 + 1 / max(1, len(errors.nonzero()[0]) - 1)) ** 0.5 / 2
    return _Estimate(float(errors @ magnitudes) / 2, float(null_error))
