import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel
from sklearn.datasets import load_iris

from kernmill_solver.common.errors import InputError
from kernmill_solver.evaluation.gate import evaluate_gate
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.targets.targets import Targets
from tests.solver.local_jobs import SINGLE_FIT, make_binary_blobs, make_frame


def train_linear_model(jobs, columns="all", **fields):
    return jobs.train_model(
        kernels=[{"type": "linear", "columns": columns}], C=1, **SINGLE_FIT | fields
    )


@pytest.fixture
def holdout(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs(200, separation=3)))
    return jobs.add_dataset("test", make_frame(*make_binary_blobs(600, separation=3, seed=1)))


def test_gate_returns_each_verdict(jobs, holdout):
    strong, weak = train_linear_model(jobs), train_linear_model(jobs, ["x0"])
    pairs = [(strong, None), (strong, weak), (weak, strong), (strong, strong)]
    gates = [evaluate_gate(new, current, holdout) for new, current in pairs]
    assert [(gate.verdict, gate.passes) for gate in gates] == [
        ("first", True),
        ("better", True),
        ("worse", False),
        ("inconclusive", False),
    ]
    assert gates[1].difference == pytest.approx(gates[1].new_value - gates[1].current_value)
    json.dumps([gate.to_json() for gate in gates], allow_nan=False)


def test_margin_passes_only_when_interval_is_within_it(jobs, holdout):
    strong, weak = train_linear_model(jobs), train_linear_model(jobs, ["x0"])
    assert evaluate_gate(strong, strong, holdout, margin=0.02).passes
    assert not evaluate_gate(weak, strong, holdout, margin=0.02).passes
    small_holdout = jobs.add_dataset(
        "small_holdout", make_frame(*make_binary_blobs(10, separation=3, seed=2))
    )
    assert not evaluate_gate(strong, strong, small_holdout, margin=0.02).passes


def test_error_metric_interval_matches_paired_t_test(jobs):
    X = np.random.default_rng(0).normal(size=(260, 3))
    y = X @ [1, 0.5, 0.2]
    jobs.add_dataset("main", make_frame(X[:200], y[:200]))
    table = jobs.add_dataset("test", make_frame(X[200:], y[200:]))
    new, current = train_linear_model(jobs, ["x0", "x1"]), train_linear_model(jobs, ["x0"])
    errors = [np.abs(model.predict(table).predictions - y[200:]) for model in (current, new)]
    gate = evaluate_gate(new, current, table, "mae")
    assert gate.verdict == "better"
    assert gate.interval == pytest.approx(list(ttest_rel(*errors).confidence_interval()))


@pytest.mark.parametrize(
    ("name", "n_rows", "copies"),
    [
        ("accuracy", 20, 1),
        ("accuracy", 500, 1),
        ("accuracy", 40, 5),
        ("balanced_accuracy", 100, 1),
        ("f1", 100, 1),
        ("rmse", 30, 1),
    ],
)
def test_false_positive_rate_for_equal_models_is_within_stated_level(name, n_rows, copies):
    rng, metric, run_count = np.random.default_rng(0), METRICS[name], 2_000
    rows = np.repeat(np.arange(n_rows), copies)
    labels = (np.arange(n_rows) % 5 == 0).astype(int)
    binary = metric.task == "classification"
    y_true = Targets(metric.task, labels[rows], 2 * binary, np.ones(len(rows)), rows)
    better_count = 0
    for _ in range(run_count):
        y_pred = labels + rng.normal(0, 0.3, n_rows) + 0.2 * rng.standard_t(3, (2, n_rows))
        outcomes = [
            EncodedPrediction((g > 0.5).astype(int) if binary else g, g) for g in y_pred[:, rows]
        ]
        new, current = (metric.compute_estimate(y_true, outcome) for outcome in outcomes)
        better_count += new.compare_with(current).verdict == "better"
    # The stated rate is 2.5%. The tolerance is two standard errors of this simulation.
    assert better_count / run_count <= 0.025 + 2 * (0.025 * 0.975 / run_count) ** 0.5


def test_rows_leaked_by_id_or_by_value_are_excluded(jobs):
    X, y = make_binary_blobs(300)
    data = make_frame(X, y, key=[f"k{row}" for row in range(300)])
    jobs.add_dataset("main", data[:100])
    current = train_linear_model(jobs, id="key")
    jobs.add_dataset("main", data[200:])
    new = train_linear_model(jobs, id="key")
    same_id = data[99:200].assign(x0=data["x0"] + 1)
    same_values = data[99:200].assign(key=[f"other{row}" for row in range(101)])
    for holdout in (same_id, same_values):
        gate = evaluate_gate(new, current, jobs.add_dataset("test", holdout))
        assert (gate.row_count, gate.excluded_row_count) == (100, 1)
        assert "1 of 101 holdout rows repeat a row that the current model" in gate.warnings[0]


def test_partly_leaked_holdout_is_judged_on_its_other_rows(jobs):
    current_rows, new_rows, fresh_rows = (
        make_frame(*make_binary_blobs(200, separation=2, seed=s)) for s in range(3)
    )
    jobs.add_dataset("main", current_rows)
    current = train_linear_model(jobs)
    jobs.add_dataset("main", new_rows)
    overfitted = jobs.train_model(kernels=[{"type": "gaussian", "gamma": 50}], C=1000, **SINGLE_FIT)
    mixed_rows = pd.concat([new_rows, fresh_rows, current_rows[:30]]).sample(frac=1, random_state=0)
    gate = evaluate_gate(overfitted, current, jobs.add_dataset("mixed", mixed_rows))
    fresh_table = jobs.add_dataset("fresh", fresh_rows)
    assert (gate.verdict, gate.row_count, gate.excluded_row_count) == ("worse", 200, 230)
    assert gate.interval == pytest.approx(evaluate_gate(overfitted, current, fresh_table).interval)


def test_chance_repeats_neither_block_nor_warn(jobs):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(1000, 3))
    data = make_frame(X, np.where(X.sum(axis=1) + rng.normal(0, 0.5, 1000) > 3.5, "yes", "no"))
    jobs.add_dataset("main", data[:600])
    new, current = train_linear_model(jobs), train_linear_model(jobs, ["x0"])
    gate = evaluate_gate(new, current, jobs.add_dataset("test", data[600:]))
    assert (gate.passes, gate.row_count, gate.warnings) == (True, 400, [])


def test_target_leakage_blocks_promotion_but_easy_problem_does_not(jobs):
    X, y = load_iris(return_X_y=True)
    for extra_columns, expected_to_pass in (({}, True), ({"code": y * 10}, False)):
        data = make_frame(X, y, **extra_columns)
        jobs.add_dataset("main", data[data.index % 5 > 0])
        gate = evaluate_gate(train_linear_model(jobs), None, jobs.add_dataset("test", data[::5]))
        assert gate.passes == expected_to_pass
    assert "'code'" in gate.rejection_reason


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "f1", "precision", "recall"])
@pytest.mark.parametrize("positive_share", [0.3, 0.7])
def test_first_model_must_beat_constant_classifier(jobs, metric, positive_share):
    jobs.add_dataset(
        "main", make_frame(*make_binary_blobs(200, separation=3, positive_fraction=positive_share))
    )
    holdout = jobs.add_dataset(
        "test",
        make_frame(*make_binary_blobs(300, separation=3, positive_fraction=positive_share, seed=1)),
    )
    assert evaluate_gate(train_linear_model(jobs), None, holdout, metric).passes
    for label in ("yes", "no"):
        constant = jobs.train_model(
            kernels=[{"type": "linear"}], C=1e-8, class_weight={label: 100}, **SINGLE_FIT
        )
        assert set(constant.predict(holdout).predictions) == {label}
        assert "baseline" in evaluate_gate(constant, None, holdout, metric).rejection_reason


def test_regression_baseline_is_best_constant_and_min_value_is_ceiling_for_errors(jobs):
    X = np.random.default_rng(0).normal(size=(800, 2))
    y = np.exp(X[:, 0])
    jobs.add_dataset("main", make_frame(X[:400], y[:400]))
    holdout = jobs.add_dataset("test", make_frame(X[400:], y[400:]))
    informed, uninformed = train_linear_model(jobs), train_linear_model(jobs, ["x1"])
    for metric in ("mae", "rmse", "r2"):
        assert evaluate_gate(informed, None, holdout, metric).passes
        assert not evaluate_gate(uninformed, None, holdout, metric).passes
    error = np.abs(informed.predict(holdout).predictions - y[400:]).mean()
    assert evaluate_gate(informed, uninformed, holdout, "mae", min_value=error * 1.01).passes
    assert not evaluate_gate(informed, uninformed, holdout, "mae", min_value=error * 0.99).passes


def test_models_with_different_classes_are_compared_by_label(jobs):
    def generate_three_classes(seed):
        X, y = make_binary_blobs(300, separation=8, seed=seed)
        X[:100, 0] -= 12
        return make_frame(X, np.where(np.arange(300) < 100, "maybe", y))

    jobs.add_dataset("main", generate_three_classes(0)[100:])
    current = train_linear_model(jobs, probability=True)
    jobs.add_dataset("main", generate_three_classes(0))
    new, table = (
        train_linear_model(jobs, probability=True),
        jobs.add_dataset("test", generate_three_classes(1)),
    )
    assert evaluate_gate(new, current, table).difference == pytest.approx(1 / 3, abs=0.02)
    for metric in ("roc_auc", "log_loss"):
        gate = evaluate_gate(current, new, table, metric)
        assert gate.verdict == "worse", gate


def test_incomparable_models_raise_input_error(jobs, holdout):
    model = train_linear_model(jobs)
    with pytest.raises(InputError, match="needs probabilities"):
        evaluate_gate(model, model, holdout, "log_loss")
    with pytest.raises(InputError, match="another alias"):
        evaluate_gate(model, train_linear_model(jobs, target="x0"), holdout)
    with pytest.raises(InputError, match="'y'"):
        evaluate_gate(model, model, jobs.add_dataset("bare", make_frame(make_binary_blobs()[0])))


def test_holdout_of_rounded_training_rows_raises_input_error(jobs):
    X, y = make_binary_blobs(500, separation=1)
    jobs.add_dataset("main", make_frame(X, y))
    overfitted = jobs.train_model(kernels=[{"type": "gaussian", "gamma": 20}], C=1000, **SINGLE_FIT)
    rounded_holdout = jobs.add_dataset("test", make_frame(X[-200:].round(6), y[-200:]))
    with pytest.raises(InputError, match="training rows of the new model with rounded values"):
        evaluate_gate(overfitted, train_linear_model(jobs), rounded_holdout)


def test_model_that_predicts_one_class_needs_min_value_despite_good_ranking(jobs):
    options = {"separation": 3, "positive_fraction": 0.15}
    jobs.add_dataset("main", make_frame(*make_binary_blobs(400, **options)))
    table = jobs.add_dataset("test", make_frame(*make_binary_blobs(400, seed=1, **options)))
    model = jobs.train_model(kernels=[{"type": "linear"}], C=1e-5, **SINGLE_FIT)

    gate = evaluate_gate(model, None, table, "roc_auc")

    assert gate.baseline["verdict"] == "better"
    assert "predicts the same class" in gate.rejection_reason
    assert evaluate_gate(model, None, table, "roc_auc", min_value=0.8).passes


def test_gate_fails_if_a_view_of_the_current_model_lacks_holdout_rows(jobs):
    X, y = make_binary_blobs(300, 6, separation=4)
    main, view = make_frame(X[:, :1], y, key=range(300)), make_frame(X[:, 1:], None, "b")
    jobs.add_dataset("main", main[:100])
    jobs.add_dataset("b", view.assign(key=range(300))[:110])
    table = jobs.add_dataset("test", main[100:])
    current = train_linear_model(jobs, id="key", views={"b": {"dataset": "b"}})
    new = train_linear_model(jobs, id="key")
    gate = evaluate_gate(new, current, table, load_table=jobs.load_table)
    assert not gate.passes
    assert "current model has no row for 190 of the 200" in gate.rejection_reason
    assert any("current model: The view 'b' has no row for 190" in text for text in gate.warnings)
    gate = evaluate_gate(current, current, table, margin=1, load_table=jobs.load_table, min_value=0)
    assert gate.passes
    assert any("new model: The view 'b' has no row for 190" in text for text in gate.warnings)
    complete_table = jobs.add_dataset("complete", main.join(view)[100:])
    assert evaluate_gate(new, current, complete_table).verdict == "worse"
