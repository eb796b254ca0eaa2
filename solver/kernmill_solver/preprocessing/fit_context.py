"""The input of `Transformer.fit`, with the column statistics that several transformers share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.robust_statistics import RobustStatistics
from kernmill_solver.tables.table import Table

ADAPTIVE_SCALES = ("auto", "robust")
"""The scales that adapt to the data, where the others apply one formula to every column."""
_SCREENING_ROW_COUNT = 4


class Supervision(NamedTuple):
    """The training rows' targets, with the fields of `Targets`."""

    values: np.ndarray
    n_classes: int
    weights: np.ndarray
    groups: np.ndarray | None


@dataclass(frozen=True, eq=False)
class FitContext:
    """The training rows and the preprocessing options.

    Attributes
    ----------
    table : Table
        The training rows.
    features : sequence of str
        Every column of `table` that the model learns from.
    numeric_features : list of str
        The number, boolean and date columns among `features`.
    X : ndarray or csr_array of shape (n_rows, n_numeric_features)
        Their values, which a scaler receives imputed. It is sparse only if the output will be.
    absent_columns : ndarray of int
        The columns of `X` whose LIBSVM index occurs in no training row.
    scale : str
        The job spec's `scale`.
    non_negative : bool
        Whether a kernel requires non-negative values to stay non-negative.
    statistics : RobustStatistics
        Those of `X` before imputation.
    is_private : bool
        Whether training rows, and parameters that would equal a cell, are rounded to a grid.
    supervision : Supervision or None
        Set if categories of many levels are encoded by their mean targets.
    """

    table: Table
    features: Sequence[str]
    numeric_features: list[str]
    X: Matrix
    absent_columns: np.ndarray
    scale: str
    non_negative: bool
    statistics: RobustStatistics
    is_private: bool
    supervision: Supervision | None

    @property
    def outlier_columns(self) -> np.ndarray:
        """The indices of the columns of `X` that have gross outliers, if the scale adapts."""
        if self.scale not in ADAPTIVE_SCALES:
            return np.empty(0, np.intp)
        return np.flatnonzero(np.isfinite(self.statistics.clip_bounds[0]))

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean of each column of a dense `X`: NaN if the column has a missing value."""
        # With few columns, einsum is much faster than `ndarray.mean`.
        return np.einsum("ij->j", self.X) / len(self.X)

    @cached_property
    def is_binary(self) -> np.ndarray:
        """Whether each column of a dense `X` holds only 0 and 1."""
        return match_columns(self.X, lambda values: (values == 0) | (values == 1))

    @cached_property
    def missing_columns(self) -> np.ndarray:
        """The indices of the columns of `X` that have a missing value."""
        if isinstance(self.X, np.ndarray):
            return np.isnan(self.mean).nonzero()[0]
        return np.unique(self.X.indices[np.isnan(self.X.data)]).astype(np.intp)


def match_columns(X: np.ndarray, predicate: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return a mask of the columns whose values all satisfy the elementwise `predicate`."""
    # The first rows often rule out every column.
    is_candidate = np.logical_and.reduce(predicate(X[:_SCREENING_ROW_COUNT]))
    return np.logical_and.reduce(predicate(X)) if np.count_nonzero(is_candidate) else is_candidate
