import numpy as np
import pandas as pd
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.model.decision import DecisionRule, LogLink
from kernmill_solver.targets.targets import Targets
from tests.solver.local_jobs import has_warning
from tests.solver.onnx_export.test_export import assert_onnx_matches
from tests.solver.preprocessing.helpers import build_training_set, train_and_reload

LINEAR = [{"type": "linear"}]


def make_frame(y):
    return pd.DataFrame({"x": np.random.default_rng(1).normal(size=len(y)), "y": y})


def make_prices(n_rows=400, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, n_rows)
    return pd.DataFrame({"x": x, "y": np.exp(5 + x + rng.normal(0, 0.6, n_rows))})


def test_misplaced_decimal_point_in_target_is_clipped_under_robust_scaling():
    y = np.random.default_rng(0).normal(20, 2, 200)
    expected = y.max()
    y[y.argmin()] *= 10
    assert build_training_set(make_frame(y)).targets.values.max() == pytest.approx(expected)


def test_mistyped_target_is_clipped_for_fitting_and_named():
    frame = make_frame(np.zeros(100))
    frame["y"] = expected = 20 + frame.x
    frame.loc[6, "y"] *= 1000
    model = train_and_reload(frame, "linear")
    assert has_warning(model, "'y'", "row 7.")
    assert np.abs(model.predict(frame).predictions - expected).max() < 0.3
    assert train_and_reload(frame, "linear", scale="standard").spec.epsilon > 100


@pytest.mark.parametrize(
    "generate",
    [
        lambda rng: rng.lognormal(8, 2, 500),
        lambda rng: rng.pareto(1.0, 500),
        lambda rng: (rng.random(500) < 0.05) * rng.lognormal(7, 1.5, 500),
        lambda rng: (rng.random(500) < 0.1) * rng.negative_binomial(1, 0.1, 500),
        lambda rng: rng.normal(size=500) + 1000 * (rng.random(500) < 0.05),
    ],
)
def test_heavy_tails_and_distant_modes_are_not_clipped(generate):
    for seed in range(5):
        y = generate(np.random.default_rng(seed))
        training_set = build_training_set(make_frame(y), task="regression")
        np.testing.assert_array_equal(training_set.targets.values, y)


@pytest.mark.parametrize(
    ("shift", "fields", "expected"),
    [
        (0, {}, "log"),
        (-100, {}, "none"),
        (0, {"epsilon": 5}, "none"),
        (0, {"C": 5}, "none"),
        (0, {"search": {"C": [1, 5]}}, "none"),
        (0, {"kernels": LINEAR}, "none"),
        (0, {"kernels": LINEAR, "target_transform": "auto"}, "log"),
    ],
)
def test_auto_selects_log_for_skewed_non_negative_targets(shift, fields, expected):
    frame = make_prices()
    training_set = build_training_set(frame.assign(y=frame.y + shift), **fields)
    assert training_set.spec.target_transform == expected
    if expected == "log":
        offset = training_set.spec.target_offset
        assert offset == pytest.approx(frame.y.median() / 2, rel=0.05)
        logs = np.log(frame.y.to_numpy() + offset)
        np.testing.assert_allclose(training_set.weighted_targets.values, logs)
        assert training_set.spec.epsilon == pytest.approx(0.1 * logs.std())


def test_symmetric_target_is_not_transformed():
    y = np.random.default_rng(0).normal(20, 1, 200)
    assert build_training_set(make_frame(y)).spec.target_transform == "none"


def test_log_of_non_positive_target_raises_input_error():
    frame = make_frame([1.5, 2, 0, 4])
    with pytest.raises(InputError, match="'y' is 0 in row 3"):
        build_training_set(frame, target_transform="log")
    training_set = build_training_set(frame, target_transform="log", target_offset=1)
    np.testing.assert_allclose(training_set.fit_targets.values, np.log1p(frame.y))


def test_mean_correction_is_that_of_the_log_normal_distribution():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=20_000)
    y = np.exp(scores + rng.normal(0, 0.6, len(scores))) - 2
    decision = DecisionRule("regression", log_link=LogLink(offset=2.0))
    decision = decision.with_mean_correction(scores, Targets("regression", y, 0, np.ones(len(y))))
    assert decision.log_link.factor == pytest.approx(np.exp(0.6**2 / 2), rel=0.02)


def test_default_predictions_are_positive_and_bounded():
    frame = make_prices()
    decision = build_training_set(frame).build_decision_rule()
    low, high = decision.predict_from_scores(np.array([-1e3, 1e3])).predicted
    assert 0 < low < frame.y.min() and frame.y.max() < high < 1.3 * frame.y.max()


@pytest.mark.parametrize("fields", [{}, {"target_offset": 10, "scale": "robust"}])
def test_log_model_predicts_the_mean_in_target_units(fields):
    model = train_and_reload(make_prices(), "linear", target_transform="log", **fields)
    x = np.linspace(-1.5, 1.5, 20)[:, None]
    prediction = model.predict_array(x)
    ratios = prediction.predictions / np.exp(5 + x[:, 0] + 0.6**2 / 2)
    assert ratios.mean() == pytest.approx(1, abs=0.08)
    assert_onnx_matches(model, {"input": x}, prediction)
