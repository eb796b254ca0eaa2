"""The target value, weight and group of each row."""

from dataclasses import dataclass, replace

import numpy as np

from kernmill_solver.spec import Task


@dataclass(frozen=True)
class Targets:
    """Encoded targets, with the row weights and groups that metrics and splits need.

    Parameters
    ----------
    task : {"classification", "regression", "one_class"}
    values : ndarray of shape (n_rows,)
        Indices into the sorted class labels, numbers for regression, or ones for one-class. In
        held-out data, a label that is absent from the training data has the index `n_classes`.
    n_classes : int
        0 unless `task` is "classification".
    weights : ndarray of shape (n_rows,)
    groups : ndarray of shape (n_rows,), optional
        Group indices. A split never separates the rows of a group.
    times : ndarray of shape (n_rows,), optional
        If set, every split trains on earlier rows and holds out later ones.
    positive_index : int
        With two classes, the one that precision, recall, F1 and thresholds refer to.
    """

    task: Task
    values: np.ndarray
    n_classes: int
    weights: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    positive_index: int = 1

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray) -> "Targets":
        """Return the targets at the indices `rows`, as `numpy.take` does."""
        groups = None if self.groups is None else self.groups[rows]
        times = None if self.times is None else self.times[rows]
        values, weights = self.values[rows], self.weights[rows]
        return replace(self, values=values, weights=weights, groups=groups, times=times)

    def sum_weights_by_class(self) -> np.ndarray:
        """Return the sum of the row weights in each class."""
        return np.bincount(self.values, self.weights, self.n_classes)

    def compute_scale(self) -> float:
        """Return the standard deviation of a regression target, or 1 if it is zero or undefined."""
        return (float(self.values.std()) or 1.0) if self.task == "regression" else 1.0
