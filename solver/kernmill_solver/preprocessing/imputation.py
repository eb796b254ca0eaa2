"""Imputation of missing numbers, and the indicator columns that record where they were."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from kernmill_solver.common.messages import quote_values
from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.base import (
    ElementwiseTransformer,
    FeatureGenerator,
    OnnxGraph,
    OutputColumn,
    read_floats,
    read_indices,
)
from kernmill_solver.preprocessing.fit_context import FitContext
from kernmill_solver.preprocessing.robust_statistics import compute_lower_quantiles
from kernmill_solver.tables.table import Table


@dataclass(eq=False)
class Imputer(ElementwiseTransformer):
    """Replaces NaN with a constant for each column.

    Attributes
    ----------
    fill_values : ndarray of shape (n_features,)
        The lower median of a column that had missing values in training, and otherwise its mean,
        rounded for a binary column. Zero for sparse data. It is the median rounded to the
        column's grid under `robust`, with gross outliers, and where a median must stay private.
    missing_columns : ndarray of int
        The columns that had missing values in training. Any other that has one causes a warning.
    """

    type_name = "imputer"
    features: list[str]
    fill_values: np.ndarray
    missing_columns: np.ndarray

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        X, missing_columns = context.X, context.missing_columns
        if not isinstance(X, np.ndarray):
            return cls(context.numeric_features, np.zeros(X.shape[1]), missing_columns)
        if context.scale == "robust":
            return cls(context.numeric_features, context.statistics.medians, missing_columns)
        fill_values = context.mean.copy()
        np.rint(fill_values, out=fill_values, where=context.is_binary)
        if len(missing_columns):
            fill_values[missing_columns] = compute_lower_quantiles(X.T[missing_columns])
        if not context.is_binary.all():
            for column in [
                *context.outlier_columns,
                *(missing_columns if context.is_private else []),
            ]:
                fill_values[column] = context.statistics.medians[column]
        return cls(context.numeric_features, fill_values, missing_columns)

    def transform(self, X: Matrix, warnings: list[str], overwrite: bool = False) -> Matrix:
        is_missing = np.isnan(X if isinstance(X, np.ndarray) else X.data)
        if not np.count_nonzero(is_missing):
            return X
        if isinstance(X, np.ndarray):
            self._warn_if_unexpected(np.flatnonzero(is_missing.any(axis=0)), warnings)
            return np.where(is_missing, self.fill_values, X)
        self._warn_if_unexpected(np.unique(X.indices[is_missing]), warnings)
        imputed = X if overwrite else X.copy()
        imputed.data[is_missing] = 0
        return imputed

    def _warn_if_unexpected(self, columns: np.ndarray, warnings: list[str]) -> None:
        expected = set(self.missing_columns.tolist())
        names = [self.features[column] for column in columns.tolist() if column not in expected]
        if names:
            warnings.append(
                f"Missing cells in {quote_values(names)}, which had none in training, were imputed."
            )

    def inverse_transform(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return `values`: only `MissingIndicator` can tell which of them were imputed."""
        return values

    def to_onnx(self, graph: OnnxGraph, row: str, columns: np.ndarray) -> str:
        return graph.add_node("Where", graph.add_node("IsNaN", row), self.fill_values[columns], row)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"fill_values": self.fill_values, "missing_columns": self.missing_columns}

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        fill_values = read_floats(arrays, "fill_values", len(features))
        return cls(features, fill_values, read_indices(arrays, "missing_columns", len(features)))


class MissingIndicator(FeatureGenerator):
    """Adds a 0/1 column for each numeric feature that had missing values in training."""

    type_name = "missing_indicator"

    def __init__(self, features: list[str]) -> None:
        self.features = features
        self.n_outputs = len(features)

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        return cls([context.numeric_features[column] for column in context.missing_columns])

    def describe_outputs(self) -> list[OutputColumn]:
        return [OutputColumn.from_level(feature, None) for feature in self.features]

    def transform(self, table: Table, warnings: list[str], out: np.ndarray | None = None) -> Matrix:
        out = np.zeros((table.n_rows, self.n_outputs)) if out is None else out
        out[:] = np.isnan(table.get_columns(self.features))
        return out

    def inverse_transform(self, feature: str, X: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.where(X[:, 0] == 1, np.nan, values)

    def to_onnx(self, graph: OnnxGraph, row: str, indices: Mapping[str, int]) -> list[str]:
        selected = [indices[feature] for feature in self.features if feature in indices]
        if not selected:
            return []
        values = graph.add_node("Gather", row, selected)
        return [graph.cast_to_double(graph.add_node("IsNaN", values))]

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {}

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(features)
