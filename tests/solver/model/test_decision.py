"""Compares class scores with their definition in terms of one-vs-one outputs."""

import itertools

import numpy as np
import pytest

from kernmill_solver.model.decision import DecisionRule


@pytest.mark.parametrize("n_classes", [3, 7])
def test_class_score_is_minimum_margin_and_propagates_nan(n_classes):
    pairs = list(itertools.combinations(range(n_classes), 2))
    outputs = np.random.default_rng(0).normal(size=(len(pairs) + 5, len(pairs)))
    np.fill_diagonal(outputs, np.nan)
    margins = np.full((len(outputs), n_classes, n_classes), np.inf)
    for index, (first, second) in enumerate(pairs):
        margins[:, second, first], margins[:, first, second] = outputs[:, index], -outputs[:, index]
    scores = DecisionRule("classification", n_classes).compute_scores(outputs)
    np.testing.assert_array_equal(scores, margins.min(axis=2))
