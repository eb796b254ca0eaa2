"""AdaBoost (SAMME [1]) on decision stumps: the finite ensemble to compare the stump kernel with.

Each round selects the stump with the lowest weighted error, as the baseline in [2] does.
scikit-learn's version selects by impurity, sorts again in each round, and cannot be cancelled.

References
----------
[1] J. Zhu, H. Zou, S. Rosset and T. Hastie, "Multi-class AdaBoost", Statistics and Its Interface 2,
    2009.
[2] H.-T. Lin and L. Li, "Support vector machinery for infinite ensemble learning", JMLR 9, 2008.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.special import softmax

from kernmill_solver.common.types import Matrix
from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.model_selection.splits import Split
from kernmill_solver.targets.targets import Targets

MIN_BOOSTING_ROUNDS = 10


def fit_predict_adaboost(
    X: Matrix,
    targets: Targets,
    X_test: Matrix,
    splits: list[Split],
    max_rounds: int,
    context: ExecutionContext,
) -> EncodedPrediction:
    """Select the number of rounds by validation, refit on all of `X`, and predict `X_test`.

    Parameters
    ----------
    X : ndarray or sparse matrix of shape (n_rows, n_columns)
    targets : Targets
    X_test : ndarray or sparse matrix of shape (n_test_rows, n_columns)
    splits : list of Split
        Validation splits of `X`.
    max_rounds : int
    context : ExecutionContext

    Returns
    -------
    EncodedPrediction
        Its scores are the weighted votes, of shape (n_test_rows, n_classes).
    """
    correct_weight = np.zeros(max_rounds)
    for training_rows, held_out in splits:
        y_true = targets.take(held_out)
        stages = _iter_staged_votes(
            X[training_rows], targets.take(training_rows), X[held_out], max_rounds, context
        )
        correct = [y_true.weights[votes.argmax(axis=1) == y_true.values].sum() for votes in stages]
        correct_weight += np.pad(correct, (0, max_rounds - len(correct)), "edge")
    n_rounds = MIN_BOOSTING_ROUNDS + int(correct_weight[MIN_BOOSTING_ROUNDS - 1 :].argmax())
    *_, votes = _iter_staged_votes(X, targets, X_test, n_rounds, context)
    return EncodedPrediction(votes.argmax(axis=1), votes, softmax(votes, axis=1))


class _StumpIndex:
    """All stumps on a matrix: one for each bin, which is a distinct (column, value) pair."""

    def __init__(self, X: sparse.csc_array) -> None:
        n_rows, n_columns = X.shape
        all_columns = np.arange(n_columns)
        # Each column gets an extra entry for its implicit zeros.
        columns = np.concatenate([np.repeat(all_columns, np.diff(X.indptr)), all_columns])
        values = np.concatenate([X.data, np.zeros(n_columns)])
        # Complex numbers sort lexicographically: by column, and then by value.
        bins, bin_indices = np.unique(columns + 1j * values, return_inverse=True)
        self._columns, bin_values = bins.real.astype(np.intp), bins.imag
        self._zero_bins = bin_indices[X.nnz :]
        self._column_offsets = np.searchsorted(self._columns, all_columns)
        entries = np.ones(X.nnz), (bin_indices[: X.nnz], X.indices)
        self._bin_membership = sparse.csr_array(entries, shape=(len(bins), n_rows))
        is_last_in_column = np.diff(self._columns, append=n_columns) > 0
        midpoints = (bin_values + np.roll(bin_values, -1)) / 2
        self._thresholds = np.where(is_last_in_column, np.inf, midpoints)

    def find_best_stump(self, weights: np.ndarray) -> tuple[int, int, int]:
        """Return the stump of least error, and its classes below and above the threshold.

        `weights` has shape (n_classes, n_rows), and is zero outside each row's class.
        """
        totals = weights.sum(axis=1, keepdims=True)
        histogram = np.stack([self._bin_membership @ class_weights for class_weights in weights])
        explicit_totals = np.add.reduceat(histogram, self._column_offsets, axis=1)
        histogram[:, self._zero_bins] += totals - explicit_totals
        below = histogram.cumsum(axis=1) - totals * self._columns
        above = totals - below
        stump = int((below.max(axis=0) + above.max(axis=0)).argmax())
        return stump, below[:, stump].argmax(), above[:, stump].argmax()

    def is_above_threshold(self, stump: int, X: sparse.csc_array) -> np.ndarray:
        column = self._columns[stump]
        start, stop = X.indptr[column : column + 2]
        values = np.zeros(X.shape[0])
        values[X.indices[start:stop]] = X.data[start:stop]
        return values > self._thresholds[stump]


def _iter_staged_votes(
    X: Matrix, targets: Targets, X_test: Matrix, n_rounds: int, context: ExecutionContext
) -> Iterator[np.ndarray]:
    """Yield the cumulative votes for `X_test` after each round. The array is updated in place."""
    X, X_test = sparse.csc_array(X), sparse.csc_array(X_test)
    stumps = _StumpIndex(X)
    class_indicators = targets.values == np.arange(targets.n_classes)[:, None]
    weights = targets.weights / targets.weights.sum()
    votes, test_rows = np.zeros((X_test.shape[0], targets.n_classes)), np.arange(X_test.shape[0])
    for _ in range(n_rounds):
        context.report_progress()
        stump, below, above = stumps.find_best_stump(class_indicators * weights)
        is_error = np.where(stumps.is_above_threshold(stump, X), above, below) != targets.values
        error = max(weights[is_error].sum(), 1e-12)
        alpha = max(np.log((1 - error) / error * (targets.n_classes - 1)), 0)
        votes[test_rows, np.where(stumps.is_above_threshold(stump, X_test), above, below)] += alpha
        yield votes
        if alpha == 0 or not is_error.any() or context.is_expired:
            return
        weights = weights * np.exp(alpha * is_error)
        weights /= weights.sum()
