"""The work that outer folds share on large datasets, tested on small ones with small thresholds."""

import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss

from kernmill_solver.model_selection import fitting, search
from kernmill_solver.training_data.config import TrainingConfig
from tests.solver.local_jobs import make_binary_blobs, make_frame
from tests.solver.training_doubles import (
    assert_helpers_preserve_model,
    make_time_skipping_monitor,
    record_calls,
)

GAUSSIAN = {"kernels": [{"type": "gaussian"}]}
SMALL = TrainingConfig(
    screening_rows=60,
    refinement_rows=160,
    default_screening_rows=60,
    comparison_rows=160,
    comparison_held_out_rows=30,
    min_sampled_rows_per_class=10,
    max_scored_rows=500,
    min_scored_rows=100,
    min_scored_rows_per_class=20,
    calibration_fold_rows=100,
    cross_calibration_rows=30,
    cross_calibration_minority_rows=10,
)


@pytest.fixture
def screenings(monkeypatch):
    return record_calls(monkeypatch, search, "screen_candidates")


@pytest.mark.parametrize(
    ("n_rows", "n_screenings", "n_refinements"),
    [(110, 6, 0), (140, 4, 1), (170, 2, 6), (300, 2, 4), (400, 2, 2)],
)
def test_held_out_rows_do_not_affect_model_that_scores_them(
    jobs, monkeypatch, screenings, n_rows, n_screenings, n_refinements
):
    """Corrupting half of a fold must leave the predictions for its other half bit-identical."""
    X = np.random.default_rng(0).uniform(-3, 3, (n_rows, 2))
    y = np.sin(X[:, 0]) * X[:, 1]
    refinements = record_calls(monkeypatch, search, "refine_finalists")
    jobs.add_dataset("main", make_frame(X, y))
    before = jobs.train_model(config=SMALL, importance=False, **GAUSSIAN).out_of_fold()
    assert (len(screenings), len(refinements)) == (n_screenings, n_refinements)
    assert before["row"] == list(range(1, n_rows + 1))
    for fold in (0, 1, 4):
        rows = np.flatnonzero(np.equal(before["fold"], fold))
        is_corrupt = np.isin(np.arange(n_rows), rows[::2])
        jobs.add_dataset("main", make_frame(X + 50 * is_corrupt[:, None], y - 30 * is_corrupt))
        after = jobs.train_model(config=SMALL, importance=False, **GAUSSIAN).out_of_fold()
        is_unchanged = np.equal(after["score"], before["score"])
        assert is_unchanged[rows[1::2]].all()
        assert not is_unchanged[np.not_equal(before["fold"], fold)].any()


def test_large_default_job_runs_one_search_and_two_fits(jobs, monkeypatch, screenings):
    fits = record_calls(monkeypatch, fitting, "solve_batch")
    comparisons = record_calls(monkeypatch, search, "compare_learned_kernels")
    X = np.random.default_rng(0).normal(size=(600, 3))
    jobs.add_dataset("main", make_frame(X, X[:, 0] > 0.2))
    model = jobs.train_model(config=SMALL)
    metrics = model.describe()["metrics"]
    assert len(screenings) == len(comparisons) == 1
    assert [len(batch[0].rows) for _, batch, *_ in fits] == [480, 600]
    assert (metrics["method"], metrics["folds"], metrics["rows"]) == ("nested_cv", 1, 120)


def test_rare_class_increases_number_of_scored_folds(jobs):
    jobs.add_dataset(
        "main", make_frame(*make_binary_blobs(600, n_features=2, positive_fraction=0.07))
    )
    assert jobs.train_model(config=SMALL, importance=False).describe()["metrics"]["folds"] == 3


def test_search_is_not_shared_with_few_groups(jobs, screenings):
    jobs.add_dataset("main", make_frame(*make_binary_blobs(300), site=np.arange(300) % 10))
    jobs.train_model(config=SMALL, group="site", probability=False, **GAUSSIAN)
    assert len(screenings) == 6


def test_resolved_spec_is_independent_of_evaluation_and_reproduces_model(jobs):
    X, y = make_binary_blobs(600)
    jobs.add_dataset("main", make_frame(X, y))
    model = jobs.train_model(config=SMALL)
    spec = json.loads(json.dumps(model.describe()["spec"]))
    unevaluated = jobs.train_model(config=SMALL, evaluate="none")
    assert unevaluated.describe()["spec"] == spec | {"evaluate": "none"}
    expected, actual = (
        model.predict_array(X),
        jobs.train_model(config=SMALL, **spec).predict_array(X),
    )
    assert actual.scores == pytest.approx(expected.scores, abs=1e-9)
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-6)


def test_cross_calibration_matches_log_loss_of_inner_folds(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs(500)))
    losses = []
    for config in (SMALL, replace(SMALL, cross_calibration_rows=1_000)):
        predictions = jobs.train_model(config=config, C=1, **GAUSSIAN).out_of_fold()
        losses.append(log_loss(predictions["actual"], predictions["probabilities"]))
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], abs=0.03)


@pytest.mark.parametrize(
    ("n_rows", "fields"),
    [(600, {}), (200, {"kernels": [{"type": "stump"}, {"type": "linear"}]})],
)
def test_helper_worker_does_not_change_model_with_shared_search(jobs, n_rows, fields):
    jobs.add_dataset("main", make_frame(*make_binary_blobs(n_rows, n_features=3)))
    assert_helpers_preserve_model(
        jobs.build_spec(**fields), jobs.load_table, n_helpers=1, config=SMALL
    )


@pytest.mark.parametrize("kind", ["views", "gram", "weights", "rare_level", "log_loss", "holdout"])
def test_shared_search_supports_each_kind_of_job(jobs, screenings, kind):
    X, y = make_binary_blobs(420, separation=3)
    table = make_frame(X, y, w=np.arange(420) % 3 + 1, site=np.arange(420) // 2)
    fields = {"kernels": [{"type": "stump"}], "ignore": ["w", "site"], "search": {"folds": 2}}
    if kind == "views":
        fields["views"] = {"a": ["x0", "x1"], "b": ["x2", "x3"]}
        fields["kernels"] = [{"type": "stump", "columns": name} for name in "ab"]
    elif kind == "gram":
        jobs.add_dataset("gram", make_frame(X @ X.T, prefix="k"))
        fields["kernels"] = [{"type": "precomputed", "dataset": "gram"}]
    elif kind == "weights":
        fields |= {"ignore": [], "weight": "w", "group": "site", "class_weight": {"yes": 2}}
    elif kind == "rare_level":
        table["color"] = ["blue", "green", *["red"] * 418]
    elif kind == "log_loss":
        fields |= {"search": {"folds": 2, "metric": "log_loss"}, "importance": True}
    else:
        jobs.add_dataset("test", make_frame(*make_binary_blobs(200, separation=3, seed=1)))
        fields["evaluate"] = {"dataset": "test"}
    jobs.add_dataset("main", table)
    scores = jobs.train_model(config=SMALL, **fields).describe()["metrics"]["scores"]
    pool, *_ = screenings[0]
    assert len(pool.targets) == 210
    assert scores["accuracy"]["value"] > 0.87
    assert scores["log_loss"]["value"] < 0.3


def test_single_kernel_baseline_reuses_search_result(jobs, screenings):
    X = np.random.default_rng(0).uniform(-3, 3, (600, 4))
    jobs.add_dataset("main", make_frame(X, 5 * np.sign(X[:, 0]) + X[:, 1] * X[:, 2]))
    config = replace(SMALL, kernel_families=("stump", "gaussian"))
    # With `normalize` set, no kernels are learned, so the MKL combination can win.
    fields = {"normalize": "variance", "importance": False}
    description = jobs.train_model(config=config, **fields).describe()
    assert len(description["spec"]["kernels"]) == 3
    assert description["metrics"]["comparisons"]["best_single_view"]["verdict"] == "better"
    assert [training_set.spec.p for training_set, *_ in screenings] == [1.33, np.inf]


def test_timeout_during_first_fold_calibration_still_gives_model(jobs, monkeypatch):
    X, y = make_binary_blobs(600)
    jobs.add_dataset("main", make_frame(X, y))
    monitor = make_time_skipping_monitor(
        monkeypatch, lambda progress: progress.stage == "calibrate", seconds=4_000
    )
    model = jobs.train_model(monitor, config=SMALL, time_limit=6_000, **GAUSSIAN)
    assert np.isfinite(model.predict_array(X).probabilities).all()
    assert model.out_of_fold() == jobs.train_model(config=SMALL, **GAUSSIAN).out_of_fold()
