import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import TimeSeriesSplit

from kernmill_solver.common.errors import InputError
from kernmill_solver.evaluation.gate import evaluate_gate
from kernmill_solver.targets.targets import Targets
from kernmill_solver.targets.time_order import make_forward_splits
from kernmill_solver.training_data.resolved_job import resolve_job

GAUSSIAN = {"kernels": [{"type": "gaussian", "gamma": 2}], "C": 30, "loss": "squared"}


def make_dated_frame(n_rows, seed=0):
    """Return daily rows whose level changes every 20 days, which only that period's rows reveal."""
    rng = np.random.default_rng(seed)
    x, level = rng.normal(size=n_rows), np.resize([3, -3], n_rows).repeat(20)[:n_rows]
    y = x + level + rng.normal(0, 0.5, n_rows)
    return pd.DataFrame({"day": pd.date_range("2020-01-01", periods=n_rows), "x": x, "y": y})


def test_splits_of_shuffled_rows_match_scikit_learn_latest_first():
    times = np.random.default_rng(0).permutation(60)
    splits = make_forward_splits(Targets("regression", times, 0, np.ones(60), times=times), 5)
    expected = list(TimeSeriesSplit(5).split(times))[::-1]
    assert [[sorted(times[rows]) for rows in split] for split in splits] == [
        [list(rows) for rows in split] for split in expected
    ]


def test_splits_keep_equal_times_and_groups_together_and_train_on_every_class():
    rows = np.arange(120)
    times, groups, labels = rows // 7, rows // 11, (rows > 30) * (rows % 2)
    targets = Targets("classification", labels, 2, np.ones(120), groups, times)
    splits = make_forward_splits(targets, 5)
    assert len(splits) == 4
    for training_rows, held_out in splits:
        assert times[training_rows].max() < times[held_out].min()
        assert not set(groups[training_rows]) & set(groups[held_out])
        assert set(labels[training_rows]) == {0, 1}


@pytest.mark.parametrize(
    ("transform", "fields", "expected"),
    [
        (lambda frame: frame, {}, "day"),
        (lambda frame: frame[::-1], {}, "day"),
        (lambda frame: frame.sample(frac=1, random_state=0), {}, False),
        (lambda frame: frame, {"time": False}, False),
        (lambda frame: frame, GAUSSIAN | {"scale": "standard"}, False),
        (lambda frame: frame[:30], {}, False),
        (lambda frame: frame.assign(day="2020-01-01"), {}, False),
        (lambda frame: frame.assign(y=frame.index > 150), {}, False),
        (lambda frame: frame.assign(shop=frame.index % 10), {"group": "shop"}, False),
    ],
)
def test_default_time_is_date_column_that_sorts_enough_rows(jobs, transform, fields, expected):
    jobs.add_dataset("main", transform(make_dated_frame(200)))
    assert resolve_job(jobs.build_spec(**fields), jobs.load_table).spec.time == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"time": "days"}, "Did you mean 'day'"),
        ({"time": "shop"}, "must hold dates or numbers"),
        ({"time": "gaps"}, "'gaps' is empty in row 3"),
        ({"time": "y"}, "already the target"),
        ({"time": True}, "a column name, or false"),
        ({"time": "day", "group": "shop"}, "later rows must have new groups"),
    ],
)
def test_invalid_time_is_rejected(jobs, fields, message):
    columns = {"shop": ["a", "b"] * 20, "gaps": [1, 2, None, 4] * 10}
    jobs.add_dataset("main", make_dated_frame(40).assign(**columns))
    with pytest.raises(InputError, match=f"time: .*{message}"):
        jobs.check_job(**fields)


def test_forward_score_matches_later_rows_where_shuffled_score_does_not(jobs):
    frame = make_dated_frame(600)
    jobs.add_dataset("main", frame[:480])
    later = jobs.add_dataset("later", frame[480:])
    stump = GAUSSIAN | {"kernels": [{"type": "stump"}], "C": 10}
    forward, shuffled = (jobs.train_model(**stump, time=time) for time in (None, False))
    errors = forward.predict(later).predictions - frame.y[480:]
    later_rmse = np.sqrt(np.mean(errors**2))
    assert forward.metadata.metrics["time"] == "day"
    assert forward.metadata.metrics["value"] == pytest.approx(later_rmse, rel=0.15)
    assert shuffled.metadata.metrics["value"] < later_rmse / 2


def test_default_job_validates_forwards_and_is_reproducible(jobs):
    frame = make_dated_frame(90)
    table = jobs.add_dataset("main", frame.assign(y=frame.x > 0.5))
    model = jobs.train_model(search={"folds": 2})
    assert model.out_of_fold()["row"] == list(range(31, 91))
    repeated = jobs.train_model(**model.describe()["spec"])
    assert np.allclose(repeated.predict(table).probabilities, model.predict(table).probabilities)


def test_gate_accepts_only_later_snapshots_of_training_ids(jobs):
    frame = make_dated_frame(80).assign(customer=[f"c{index}" for index in range(80)])
    frame["y"] = frame.x + frame.y / 30
    jobs.add_dataset("main", frame)
    later = jobs.add_dataset("later", frame.assign(day="2021-01-01", y=frame.y + 0.01))
    jobs.add_dataset("earlier", frame.assign(day="2019-01-01"))
    fields = GAUSSIAN | {"id": "customer", "ignore": ["day"], "time": "day", "evaluate": "none"}
    model = jobs.train_model(**fields, promote={"alias": "live", "dataset": "later"})
    gate = evaluate_gate(model, None, later)
    assert (gate.passes, gate.row_count) == (True, 80)
    low, high = gate.scores["rmse"]["interval"]
    assert gate.detectable_margin == pytest.approx((high - low) / 2)
    assert evaluate_gate(model, None, jobs.tables["earlier"]).excluded_row_count == 80
    for dataset, time in [("earlier", "day"), ("later", False)]:
        with pytest.raises(InputError, match="trains on 80 of its ids"):
            jobs.check_job(**fields | {"time": time}, promote={"alias": "live", "dataset": dataset})
