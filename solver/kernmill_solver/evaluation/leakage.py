"""Leakage checks: features that copy the target, and holdout rows that a model was trained on."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import bdtr, bdtrc

from kernmill_solver.common.messages import quote_values
from kernmill_solver.common.types import Matrix
from kernmill_solver.kernels.cpu.fingerprints import hash_rows
from kernmill_solver.kernels.normalization import sample_row_indices
from kernmill_solver.preprocessing.encoder import Encoder
from kernmill_solver.preprocessing.hashing import hash_strings
from kernmill_solver.spec import JobSpec
from kernmill_solver.tables import Table
from kernmill_solver.tables.matrix import to_dense
from kernmill_solver.tables.names import filter_names
from kernmill_solver.targets.labeled_table import read_row_ids
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.targets.targets import Targets
from kernmill_solver.targets.time_order import find_later_rows

_SAMPLE_SIZE = 256

_MIN_TARGET_LEAKAGE_ROWS = 20
_TARGET_LEAKAGE_VARIANCE_RATIO = 0.999
# Stored models hold this text, and `find_target_leakage_warning` matches it.
_TARGET_LEAKAGE_SUFFIX = (
    " gives the target away. Unless it is known before the target is, put it in `ignore`."
)

_MAX_DISCRETE_LEVELS = 16
_MAX_MULTIPLICITY = 3
_MAX_CHANCE_MATCH_PROBABILITY = 0.01
_SIGNIFICANCE_LEVEL = 0.001
_WINDOW_LENGTH = 64
# The powers of an odd constant modulo 2**64: the coefficients of a polynomial hash.
_WINDOW_COEFFICIENTS = np.cumprod(np.full(_WINDOW_LENGTH, 0x9E3779B97F4A7C15, np.uint64))

_MAX_NEIGHBOR_QUERIES = 2000
_MAX_CANDIDATE_COLUMNS = 1000
_MAX_NEIGHBOR_COLUMNS = 16
_MAX_ROUNDING_ERROR = 1e-3
_MAX_DISTANCE_RATIO = 0.01
_GRID_BOUNDS = (0.01, 0.03)
_MIN_DISTINCT_FRACTION = 0.99


def check_target_leakage(encoder: Encoder | None, X: Matrix, targets: Targets) -> list[str]:
    """Return a warning that names the columns that are a relabeled or rescaled target, if any."""
    row_count = len(targets)
    min_row_count = max(_MIN_TARGET_LEAKAGE_ROWS, 3 * targets.n_classes)
    if not encoder or targets.task == "one_class" or row_count < min_row_count:
        return []
    sample_indices = sample_row_indices(row_count, _SAMPLE_SIZE)
    X_sample = X if len(sample_indices) == row_count else X[sample_indices]
    sample_ratios = _compute_explained_variance_ratios(X_sample, targets.take(sample_indices))
    candidates = np.flatnonzero(sample_ratios > _TARGET_LEAKAGE_VARIANCE_RATIO)
    if not len(candidates):
        return []
    ratios = _compute_explained_variance_ratios(X[:, candidates], targets)
    leaking_columns = candidates[ratios > _TARGET_LEAKAGE_VARIANCE_RATIO]
    sources = encoder.source_features
    names = filter_names(
        encoder.features, {sources[j] for j in leaking_columns if j < len(sources)}
    )
    return [quote_values(names) + _TARGET_LEAKAGE_SUFFIX] if names else []


def find_target_leakage_warning(warnings: list[str]) -> str | None:
    """Return the target-leakage warning among a model's `warnings`, if there is one."""
    return next((text for text in warnings if text.endswith(_TARGET_LEAKAGE_SUFFIX)), None)


def _compute_explained_variance_ratios(X: Matrix, targets: Targets) -> np.ndarray:
    """Return each column's R² against the class, or against a linear function of the target."""
    if isinstance(X, np.ndarray):
        X = X - X[0]
        sums_of_squares = np.einsum("ij,ij->j", X, X)
    else:
        sums_of_squares = np.bincount(X.indices, X.data**2, X.shape[1])
    row_count = len(targets)
    mean_correction = X.sum(axis=0) ** 2 / row_count
    if targets.task == "regression":
        y_centered = targets.values - targets.values.mean()
        explained = (y_centered @ X) ** 2 / (y_centered @ y_centered or 1)
    else:
        indicator = sparse.csr_array((np.ones(row_count), (targets.values, np.arange(row_count))))
        class_sums = indicator @ X
        class_counts = np.maximum(np.bincount(targets.values), 1)
        explained = (1 / class_counts) @ (class_sums * class_sums) - mean_correction
    total = sums_of_squares - mean_correction
    is_variable = total > 1e-9 * sums_of_squares
    return np.divide(explained, total, out=np.zeros(len(total)), where=is_variable)


def find_leaked_rows(X: Matrix, training_hashes: np.ndarray) -> np.ndarray:
    """Find the holdout rows that repeat a training row, unless chance explains the repeats.

    A run of consecutive training rows is always leaked. Every repeat is leaked if there are
    significantly more than a random split would give. If the features are continuous, so is each
    repeat of a row that is not frequent in training.

    Parameters
    ----------
    X : {ndarray, sparse array} of shape (n_holdout_rows, n_features)
        The holdout rows in file order, encoded as the training rows were.
    training_hashes : ndarray of shape (n_training_rows,)
        `hash_rows` of the training rows in file order, with duplicates.

    Returns
    -------
    is_leaked : boolean ndarray of shape (n_holdout_rows,)
    """
    holdout_hashes = hash_rows(X)
    is_repeat = np.isin(holdout_hashes, training_hashes)
    if not is_repeat.any() or _has_excess_repeats(holdout_hashes, training_hashes):
        return is_repeat
    is_leaked = _find_copied_runs(holdout_hashes, training_hashes)
    if _has_continuous_features(X, holdout_hashes, training_hashes):
        # Continuous data can still have point masses, such as all-zero rows.
        distinct_hashes, multiplicities = np.unique(training_hashes, return_counts=True)
        is_leaked |= np.isin(holdout_hashes, distinct_hashes[multiplicities <= _MAX_MULTIPLICITY])
    return is_leaked


def has_rounded_copies(X: Matrix, support: Matrix, is_on_grid: bool = False) -> bool:
    """Test whether holdout rows are support vectors with rounded values, which hashes miss.

    A row is a suspect if its nearest support vector differs from it, but is within
    `_MAX_ROUNDING_ERROR` interquartile ranges, and is nearer than the second by the factor
    `_MAX_DISTANCE_RATIO`. That factor is also the probability of such a ratio by chance in one
    dimension, and bounds it in more, so a binomial test compares the suspects' share with it.

    Parameters
    ----------
    X : {ndarray, sparse array} of shape (n_holdout_rows, n_features)
    support : {ndarray, sparse array} of shape (n_support, n_features)
    is_on_grid : bool
        Whether training rounded `support`. Both bounds are then wider, and `X` must hold no
        exact copy of a training row, which would be a suspect too.
    """
    max_error, max_ratio = (
        _GRID_BOUNDS if is_on_grid else (_MAX_ROUNDING_ERROR, _MAX_DISTANCE_RATIO)
    )
    X = X[sample_row_indices(X.shape[0], _MAX_NEIGHBOR_QUERIES)]
    columns = np.argsort(-(X != 0).sum(axis=0), kind="stable")[:_MAX_CANDIDATE_COLUMNS]
    distinct_values = [np.unique(values) for values in to_dense(X[:, columns]).T]
    order = np.argsort([-len(values) for values in distinct_values], kind="stable")
    selected = [j for j in order[:_MAX_NEIGHBOR_COLUMNS] if len(distinct_values[j]) > 1]
    if not selected or not support.shape[0]:
        return False
    scales = np.array([np.ptp(np.quantile(distinct_values[j], [0.25, 0.75])) for j in selected])
    queries, points = (
        np.unique(to_dense(matrix[:, columns[selected]]) / scales, axis=0)
        for matrix in (X, support)
    )
    # If values recur, a fresh row is also within a grid step of the rows that share its values.
    if is_on_grid and len(queries) < _MIN_DISTINCT_FRACTION * X.shape[0]:
        return False
    distances, _ = KDTree(points).query(
        queries, k=2, p=np.inf, distance_upper_bound=max_error / max_ratio
    )
    nearest, second_nearest = distances.T
    bounds = np.minimum(max_error, max_ratio * second_nearest)
    suspect_count = np.count_nonzero((nearest > 0) & (nearest < bounds))
    return bool(bdtrc(suspect_count - 1, len(queries), max_ratio) < _SIGNIFICANCE_LEVEL)


def _has_continuous_features(
    X: Matrix, holdout_hashes: np.ndarray, training_hashes: np.ndarray
) -> bool:
    """Return whether the many-valued columns of `X` make a chance match with training unlikely."""
    distinct_training_count = len(np.unique(training_hashes))
    if len(training_hashes) > _MAX_MULTIPLICITY * distinct_training_count:
        return False
    _, distinct_indices = np.unique(holdout_hashes, return_index=True)
    sample = X[distinct_indices[sample_row_indices(len(distinct_indices), _SAMPLE_SIZE)]]
    if not isinstance(sample, np.ndarray):
        columns, nonzero_counts = np.unique(sample.indices, return_counts=True)
        sample = sample[:, columns[nonzero_counts > _MAX_DISCRETE_LEVELS]].toarray()
    level_counts = 1 + np.count_nonzero(np.diff(np.sort(sample, axis=0), axis=0), axis=0)
    sample = sample[:, level_counts > _MAX_DISCRETE_LEVELS]
    # Distinct rows that agree on all these columns show that the columns are not independent.
    if not sample.size or len(np.unique(sample, axis=0)) < _MIN_DISTINCT_FRACTION * len(sample):
        return False
    match_probability = float(distinct_training_count)
    for column in sample.T:
        frequencies = np.unique(column, return_counts=True)[1] / len(column)
        match_probability *= float(frequencies @ frequencies)
        if match_probability < _MAX_CHANCE_MATCH_PROBABILITY:
            return True
    return False


def _has_excess_repeats(holdout_hashes: np.ndarray, training_hashes: np.ndarray) -> bool:
    """Test the holdout's repeats against the training set's own duplicates.

    If the holdout is a random fraction q of all rows, then a row with k copies in total has all
    of them in the training set with probability (1 - q)**k, and all in the holdout with
    probability q**k. For each k, a one-sided binomial test compares the number of rows with
    copies in both sets with the number in the training set only. The tests share
    `_SIGNIFICANCE_LEVEL` by Bonferroni's correction.

    These lack power if every row has many copies. The repeats are therefore also excessive if no
    row has more copies in the holdout than in training, and a random split makes that improbable.
    """
    _, codes, copy_counts = np.unique(
        np.concatenate([holdout_hashes, training_hashes]), return_inverse=True, return_counts=True
    )
    holdout_counts = np.bincount(codes[: len(holdout_hashes)], minlength=len(copy_counts))
    q = len(holdout_hashes) / len(codes)
    is_subset = (2 * holdout_counts <= copy_counts).all()
    if is_subset and bdtr(copy_counts // 2, copy_counts, q).prod() < _SIGNIFICANCE_LEVEL:
        return True
    is_shared = (holdout_counts > 0) & (holdout_counts < copy_counts)
    k, shared_counts = np.unique(copy_counts[is_shared], return_counts=True)
    training_only_counts = np.bincount(copy_counts[holdout_counts == 0], minlength=k[-1] + 1)[k]
    shared_probabilities = 1 - (1 - q) ** k / (1 - q**k)
    p_values = bdtrc(shared_counts - 1, shared_counts + training_only_counts, shared_probabilities)
    return bool(p_values.min() < _SIGNIFICANCE_LEVEL / len(k))


def _find_copied_runs(holdout_hashes: np.ndarray, training_hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the holdout rows in a run of `_WINDOW_LENGTH` consecutive training rows."""
    if min(len(holdout_hashes), len(training_hashes)) < _WINDOW_LENGTH:
        return np.zeros(len(holdout_hashes), bool)
    holdout_windows, training_windows = (
        sliding_window_view(hashes, _WINDOW_LENGTH) @ _WINDOW_COEFFICIENTS
        for hashes in (holdout_hashes, training_hashes)
    )
    # Two kinds of window can match by chance: periodic ones, which recur in the training set,
    # and those of sorted or nearly constant rows, in which most neighbors are equal.
    distinct_windows, window_counts = np.unique(training_windows, return_counts=True)
    is_copied = np.isin(holdout_windows, distinct_windows[window_counts == 1])
    is_change = holdout_hashes[1:] != holdout_hashes[:-1]
    is_copied &= sliding_window_view(is_change, _WINDOW_LENGTH - 1).mean(axis=1) > 0.5
    return np.convolve(is_copied, np.ones(_WINDOW_LENGTH)) > 0


def format_row_numbers(row_numbers: np.ndarray) -> str:
    """Return the first ten `row_numbers` as text for a warning."""
    return ", ".join(map(str, row_numbers[:10])) + (" and more" if len(row_numbers) > 10 else "")


def format_leaked_rows_warning(row_numbers: np.ndarray, scored_row_count: int) -> list[str]:
    """Return a warning that an evaluation scored the leaked `row_numbers`, if there are any."""
    if not len(row_numbers):
        return []
    return [
        f"{len(row_numbers):,} of {scored_row_count:,} scored rows repeat a row that the model "
        f"trained on, which may inflate its score: rows {format_row_numbers(row_numbers)}."
    ]


def find_shared_ids(ids: list[str | None], training_id_hashes: np.ndarray) -> np.ndarray:
    """Return the indices of the `ids` that are among a model's training ids."""
    present = {index: row_id for index, row_id in enumerate(ids) if row_id is not None}
    is_shared = np.isin(hash_strings(present.values()), training_id_hashes)
    return np.fromiter(present, np.intp, len(present))[is_shared]


def check_disjoint_ids(
    holdout: Table,
    spec: JobSpec,
    training_id_hashes: np.ndarray,
    last_time: float | None,
    model_name: str,
    field: str,
) -> None:
    """Raise `InputError` for `field` if a holdout row up to `last_time` has a training id."""
    ids, is_later = read_row_ids(holdout, spec.id), find_later_rows(holdout, spec, last_time)
    shared_indices = find_shared_ids(ids, training_id_hashes)
    shared_ids = [str(ids[index]) for index in shared_indices if not is_later[index]]
    if shared_ids:
        raise make_spec_error(
            field,
            f"{model_name} trains on {len(shared_ids):,} of its ids: {quote_values(shared_ids)}. "
            "Remove them, or if they are later snapshots, name their `time` column.",
        )
