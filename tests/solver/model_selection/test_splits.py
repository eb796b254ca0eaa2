import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kernmill_solver.model_selection.splits import (
    limit_splits,
    make_kfold_splits,
    sample_stratified_rows,
)
from kernmill_solver.targets.targets import Targets


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7)), min_size=2, max_size=30),
    st.booleans(),
    st.integers(2, 6),
)
def test_splits_preserve_groups_and_train_on_every_class(rows, has_groups, n_folds):
    classes, labels = np.unique([label for label, _ in rows], return_inverse=True)
    groups = np.array([group for _, group in rows]) if has_groups else None
    targets = Targets("classification", labels, len(classes), np.ones(len(rows)), groups)
    splits = make_kfold_splits(targets, n_folds, seed=0)
    for training_rows, held_out in splits:
        assert sorted([*training_rows, *held_out]) == list(range(len(rows)))
        assert len(set(labels[training_rows])) == len(classes)
        assert not has_groups or not set(groups[training_rows]) & set(groups[held_out])
    all_held_out = [row for _, held_out in splits for row in held_out]
    assert len(all_held_out) == len(set(all_held_out))


def test_splits_are_stratified_when_rows_are_sorted_by_class():
    targets = Targets("classification", np.repeat([0, 1], [80, 20]), 2, np.ones(100))
    splits = make_kfold_splits(targets, 5, seed=0)
    assert [targets.values[held_out].sum() for _, held_out in splits] == [4] * 5
    assert len(limit_splits(splits, 40)) == 2


def test_sample_keeps_rare_classes():
    targets = Targets("classification", np.repeat([0, 1], [9_990, 10]), 2, np.ones(10_000))
    rows = sample_stratified_rows(targets, 1_000, min_rows_per_class=50, seed=0)
    assert np.bincount(targets.values[rows]).tolist() == [999, 10]
