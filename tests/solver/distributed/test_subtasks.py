"""Threads simulate processes here: they share only a result store of serialized bytes."""

import math

import pytest

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.subtasks import SubtaskDefinition, map_subtasks
from kernmill_solver.pipeline.assist import assist_job
from kernmill_solver.pipeline.train import train_model
from tests.solver.local_jobs import make_binary_blobs, make_frame
from tests.solver.training_doubles import (
    InMemoryResultStore,
    SimulatedCrash,
    assert_helpers_preserve_model,
    read_model_contents,
)

GRID = {
    "kernels": [{"type": "gaussian"}],
    "search": {"C": [0.1, 1, 10], "gamma": [0.01, 0.1, 1], "folds": 3},
}
SPECS = {
    "automatic": {"search": {"folds": 2}},
    "grid": GRID,
    "mkl": {"kernels": [{"type": "stump", "columns": "each"}], "C": 1, "search": {"folds": 2}},
    "regression": {**GRID, "target": "x0"},
    "one_class": {"task": "one_class", "target": None, "ignore": ["y"]},
}


class AlwaysClaimedStore(InMemoryResultStore):
    """Reports every subtask as claimed by another process, which never finishes it."""

    def try_claim(self, subtask):
        return self.get_result(subtask), False


@pytest.fixture
def load_table(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs(80, n_features=3, separation=1.5)))
    return jobs.load_table


@pytest.mark.parametrize("name", SPECS)
def test_helper_workers_do_not_change_model(jobs, load_table, name):
    assert_helpers_preserve_model(jobs.build_spec(**SPECS[name]), load_table, n_helpers=2)


@pytest.mark.parametrize("store", [None, InMemoryResultStore()], ids=["local", "shared"])
def test_each_subtask_has_an_equal_part_of_the_progress_range(store):
    reports = []
    context = ExecutionContext.create_root(reports.append, None, store).with_progress(0.5, 1)
    definition = SubtaskDefinition(
        "report", lambda item, context: context.report_progress(0.5) or item, threaded=False
    )
    assert map_subtasks(definition, [3, 4], context) == [3, 4]
    assert [report.fraction for report in reports] == [0.625, 0.875]


def test_helper_worker_computes_all_subtasks_of_coordinator(jobs, load_table):
    spec, store = jobs.build_spec(**GRID), InMemoryResultStore()
    assist_job(spec, load_table, ExecutionContext.create_root(None, None, store))
    store.put_counts.clear()
    train_model(spec, load_table, result_store=store)
    assert not store.put_counts


@pytest.mark.parametrize("crash_after", [2, 20, 40])
def test_resumed_job_does_not_recompute_finished_subtasks(jobs, load_table, crash_after):
    spec, store = jobs.build_spec(**GRID), InMemoryResultStore(crash_after)
    with pytest.raises(SimulatedCrash):
        train_model(spec, load_table, result_store=store)
    store.crash_after = math.inf
    resumed = train_model(spec, load_table, result_store=store)
    assert read_model_contents(resumed) == read_model_contents(train_model(spec, load_table))
    assert set(store.put_counts.values()) == {1}


def test_overdue_subtasks_are_computed_locally(jobs, load_table):
    spec = jobs.build_spec(**GRID)
    model = train_model(spec, load_table, result_store=AlwaysClaimedStore(timeout_seconds=0))
    assert read_model_contents(model) == read_model_contents(train_model(spec, load_table))


def test_stored_results_are_used_after_deadline(jobs, load_table):
    spec, store = jobs.build_spec(**GRID, time_limit=1000), InMemoryResultStore()
    expected = train_model(spec, load_table, result_store=store)
    screenings = [subtask for subtask in store.results if subtask.kind == "screening"]
    assert screenings
    for subtask in screenings:
        del store.results[subtask]
    resumed = train_model(spec, load_table, result_store=store, elapsed_seconds=1000)
    assert read_model_contents(resumed) == read_model_contents(expected)
