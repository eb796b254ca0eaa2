import itertools

import numpy as np
import pytest
from scipy import sparse

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.evaluation.adaboost import MIN_BOOSTING_ROUNDS, fit_predict_adaboost
from kernmill_solver.targets.targets import Targets


def compute_reference_votes(X, y, weights, n_classes):
    """Run SAMME by enumerating every column, threshold and pair of classes in each round."""
    stumps = [
        np.where(column > threshold, above, below)
        for column in X.T
        for threshold in np.unique(column)
        for below, above in itertools.product(range(n_classes), repeat=2)
    ]
    votes = np.zeros((len(y), n_classes))
    for _ in range(MIN_BOOSTING_ROUNDS):
        y_pred = min(stumps, key=lambda stump, weights=weights: weights[stump != y].sum())
        error = weights[y_pred != y].sum() / weights.sum()
        alpha = np.log((1 - error) / error) + np.log(n_classes - 1)
        votes[np.arange(len(y)), y_pred] += alpha
        weights = weights * np.exp(alpha * (y_pred != y))
    return votes


@pytest.mark.parametrize(("n_classes", "convert"), [(2, np.asarray), (3, sparse.csr_array)])
def test_votes_match_brute_force(n_classes, convert):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3)).round(1) * (rng.random((200, 3)) < 0.7)
    y = np.digitize(X.sum(axis=1) + rng.normal(0, 0.3, 200), [0, 1][: n_classes - 1])
    weights = rng.uniform(0.5, 2, 200)
    targets = Targets("classification", y, n_classes, weights)
    y_pred = fit_predict_adaboost(
        convert(X), targets, convert(X), [], MIN_BOOSTING_ROUNDS, ExecutionContext()
    )
    assert y_pred.scores == pytest.approx(compute_reference_votes(X, y, weights, n_classes))
