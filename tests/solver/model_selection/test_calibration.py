from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

from kernmill_solver.model_selection.calibration import (
    fit_calibration,
    predict_cross_calibrated,
    split_for_cross_calibration,
)
from kernmill_solver.targets.targets import Targets


def make_targets(labels, n_classes=2, groups=None):
    return Targets("classification", labels.astype(int), n_classes, np.ones(len(labels)), groups)


def split_rows(y_true):
    return split_for_cross_calibration(y_true, min_rows=500, min_minority_rows=100, seed=0)


@pytest.mark.parametrize(("slope", "intercept"), [(2.0, 0.0), (0.01, -1.5)])
def test_platt_scaling_recovers_sigmoid(slope, intercept):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=20_000) * 2 / slope
    labels = rng.random(20_000) < expit(slope * scores + intercept)
    decision = fit_calibration(scores, make_targets(labels))
    assert decision.slope == pytest.approx(slope, rel=0.05)
    assert decision.intercept == pytest.approx(intercept, rel=0.05)


def test_temperature_scaling_recovers_temperature():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20_000, 4))
    labels = rng.multinomial(1, softmax(3 * scores, axis=1)).argmax(axis=1)
    assert fit_calibration(scores, make_targets(labels, 4)).slope == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("sign", [1, 0, -1], ids=["separable", "constant", "inverted"])
def test_probabilities_agree_with_predicted_labels(sign):
    labels = np.arange(200) < 30
    decision = fit_calibration(sign * np.where(labels, 1.0, -1.0), make_targets(labels))
    y_pred = decision.predict_from_scores(np.linspace(-2, 2, 41))
    assert np.array_equal(y_pred.probabilities[:, 1] > decision.threshold, y_pred.predicted == 1)
    assert 0 < y_pred.probabilities.min() < y_pred.probabilities.max() < 1


@pytest.fixture
def grouped_targets():
    rng = np.random.default_rng(0)
    return make_targets(rng.integers(0, 2, 2_000), groups=rng.integers(0, 100, 2_000))


def test_cross_calibrated_probabilities_are_independent_of_own_group(grouped_targets):
    labels, in_group = grouped_targets.values, grouped_targets.groups == 7
    scores = labels + np.random.default_rng(1).normal(-0.5, 0.5, 2_000)
    flipped = replace(grouped_targets, values=np.where(in_group, 1 - labels, labels))
    before = predict_cross_calibrated(scores, grouped_targets, split_rows(grouped_targets))
    after = predict_cross_calibrated(scores, flipped, split_rows(flipped))
    is_unchanged = (before.probabilities == after.probabilities).all(axis=1)
    assert is_unchanged[in_group].all()
    assert not is_unchanged.all()


def test_cross_calibration_needs_enough_rows_and_minority_rows(grouped_targets):
    assert split_rows(grouped_targets.take(np.arange(900))) is None
    rare_positives = grouped_targets.values * (grouped_targets.groups < 10)
    assert split_rows(replace(grouped_targets, values=rare_positives)) is None
