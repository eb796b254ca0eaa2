"""Cross-validation splits and row samples that leave every class some rows to train on."""

import warnings

import numpy as np
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from kernmill_solver.spec import JobSpec
from kernmill_solver.targets.targets import Targets
from kernmill_solver.targets.time_order import make_forward_splits

Split = tuple[np.ndarray, np.ndarray]
"""The indices of the training rows and of the held-out rows."""

# StratifiedGroupKFold loops over groups in Python. With more groups, random folds are balanced.
_MAX_STRATIFIED_GROUPS = 500
_NEVER_HELD_OUT = -1


def make_job_splits(targets: Targets, spec: JobSpec) -> list[Split]:
    """Return the splits that `spec` prescribes. Search, calibration and evaluation all use it.

    Forward splits are ordered from the latest, so a prefix has those with the most training rows.
    """
    if targets.times is not None:
        return make_forward_splits(targets, spec.search.folds)
    return make_kfold_splits(targets, spec.search.folds, spec.seed)


def make_kfold_splits(targets: Targets, n_folds: int, seed: int) -> list[Split]:
    """Split rows into shuffled folds, stratified by class and without dividing a group.

    If a class lies entirely in one fold, one of its rows or groups is never held out.

    Parameters
    ----------
    targets : Targets
    n_folds : int
    seed : int

    Returns
    -------
    list of Split
        Shorter than `n_folds`, and possibly empty, if there are too few rows or groups.
    """
    folds = _assign_folds(targets, n_folds, seed)
    if targets.task == "classification":
        units = np.arange(len(targets)) if targets.groups is None else targets.groups
        for label in range(targets.n_classes):
            rows = np.flatnonzero(targets.values == label)
            if folds[rows].min() == folds[rows].max():
                folds[units == units[rows[0]]] = _NEVER_HELD_OUT
    return [
        (np.flatnonzero(folds != fold), np.flatnonzero(folds == fold))
        for fold in np.unique(folds[folds != _NEVER_HELD_OUT])
    ]


def limit_splits(splits: list[Split], n_rows: int) -> list[Split]:
    """Return the shortest prefix of `splits` that holds out at least `n_rows` rows in total."""
    cumulative_sizes = np.cumsum([len(held_out) for _, held_out in splits])
    return splits[: int(np.searchsorted(cumulative_sizes, n_rows)) + 1]


def limit_splits_by_class(splits: list[Split], targets: Targets, n_rows: int) -> list[Split]:
    """Return the shortest prefix of `splits` that holds out `n_rows` rows of each class."""
    counts = [np.bincount(targets.values[rows], minlength=targets.n_classes) for _, rows in splits]
    return splits[: 1 + int(np.searchsorted(np.cumsum(counts, axis=0).min(axis=1), n_rows))]


def sample_stratified_rows(
    targets: Targets, n_rows: int, min_rows_per_class: int, seed: int
) -> np.ndarray:
    """Return the sorted indices of about `n_rows` random rows, with rare classes oversampled."""
    order = np.random.default_rng(seed).permutation(len(targets))
    if targets.task != "classification":
        return np.sort(order[:n_rows])
    labels = targets.values[order]
    quotas = np.maximum(np.bincount(labels) * n_rows // len(targets), min_rows_per_class)
    rows_by_class = [order[labels == label][:quota] for label, quota in enumerate(quotas)]
    return np.sort(np.concatenate(rows_by_class))


def _assign_folds(targets: Targets, n_folds: int, seed: int) -> np.ndarray:
    groups = targets.groups
    n_units = len(targets) if groups is None else len(np.unique(groups))
    n_folds = min(n_folds, n_units)
    folds = np.full(len(targets), _NEVER_HELD_OUT)
    if n_folds < 2:
        return folds
    stratify = targets.task == "classification" and np.bincount(targets.values).max() >= n_folds
    if groups is None:
        splitter_class = StratifiedKFold if stratify else KFold
    elif stratify and n_units <= _MAX_STRATIFIED_GROUPS:
        splitter_class = StratifiedGroupKFold
    else:
        splitter_class = GroupKFold
    splitter = splitter_class(n_folds, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        # scikit-learn warns of classes with fewer rows than folds, which the caller handles.
        warnings.simplefilter("ignore", UserWarning)
        for index, (_, held_out) in enumerate(splitter.split(folds, targets.values, groups)):
            folds[held_out] = index
    return folds
