"""The `Transformer` interface, and the two roles that a transformer can have.

An `ElementwiseTransformer` changes the values of the numeric features, like a step of a
scikit-learn `Pipeline`. A `FeatureGenerator` appends columns, like a part of a `FeatureUnion`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_value
from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.fit_context import FitContext
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.tables.table import Table


class OnnxGraph(Protocol):
    """The graph builder that `to_onnx` receives. A `str` names a tensor; others are constants."""

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str: ...

    def cast_to_double(self, tensor: str) -> str: ...

    def sum_by_group(self, tensor: str, groups: np.ndarray, n_groups: int) -> str: ...


class Transformer(ABC):
    """A fitted preprocessing step. Both roles add `transform`, `inverse_transform` and `to_onnx`.

    Attributes
    ----------
    type_name : str
        Identifies the class in model files, so it must never change.
    features : list of str
        The table columns that the step reads.
    """

    type_name: ClassVar[str]
    features: list[str]

    @classmethod
    @abstractmethod
    def fit(cls, context: FitContext) -> Self:
        """Learn the step's parameters from the training rows."""

    @abstractmethod
    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the parameters to store, other than `features`. docs/export.md lists them."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays`. The arrays are untrusted: raise `ValueError` if they are invalid."""


class ElementwiseTransformer(Transformer):
    """Maps each numeric feature to one output column."""

    @abstractmethod
    def transform(self, X: Matrix, warnings: list[str], overwrite: bool = False) -> Matrix:
        """Transform `X` of shape (n_rows, n_features), appending to `warnings`.

        `X` is modified only if `overwrite` is true, and may be returned if no value changes.
        """

    @abstractmethod
    def inverse_transform(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Map `values[i]` of column `columns[i]` back to its input, or to NaN if that is lost."""

    @abstractmethod
    def to_onnx(self, graph: OnnxGraph, row: str, columns: np.ndarray) -> str:
        """Add `transform` for a vector `row` that holds only `columns`, in increasing order."""


class Scaler(ElementwiseTransformer):
    """A non-decreasing, piecewise linear map, through which stump thresholds get input units."""

    supports_sparse: ClassVar[bool] = False

    @abstractmethod
    def get_breakpoints(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the column and the output value of each point at which the slope changes."""

    @abstractmethod
    def get_tail_divisors(self) -> np.ndarray:
        """Return 1 / slope of each column outside its breakpoints: infinite where it is flat."""


class OutputColumn(NamedTuple):
    """Describes a generated column to explanations.

    Attributes
    ----------
    feature : str
        The table column that it is computed from, and that its contribution is credited to.
    name : str
        Its display name.
    kind : str
        The `feature` field of a stump in the ensemble.
    missing_value : float
        Its value where `feature` is missing.
    is_indicator : bool
        Whether it is 1 where `feature` equals `level`, and 0 elsewhere.
    level : str or None
        The level of an indicator, where None is a missing value; or the term of a `word`.
    """

    feature: str
    name: str
    kind: str
    missing_value: float
    is_indicator: bool = False
    level: str | None = None

    @classmethod
    def from_level(cls, feature: str, level: str | None) -> Self:
        """Describe the indicator of `level`, or of a missing value if `level` is None."""
        if level is None:
            return cls(feature, f"{feature} is missing", "missing", 1.0, True)
        return cls(feature, f"{feature}={level}", "level", 0.0, True, level)


class FeatureGenerator(Transformer):
    """Computes further columns, which no scaler changes, from the features that `fit` selects.

    Attributes
    ----------
    reads_text : bool
        Whether `features` are category or text columns, which have no numeric column.
    is_sparse : bool
        Whether `transform` returns a sparse matrix and takes no `out`. Such generators come last.
    n_outputs : int
        The number of generated columns.
    """

    reads_text: ClassVar[bool] = False
    is_sparse: ClassVar[bool] = False
    n_outputs: int

    @abstractmethod
    def describe_outputs(self) -> list[OutputColumn]:
        """Describe each generated column, in order."""

    @abstractmethod
    def transform(self, table: Table, warnings: list[str], out: np.ndarray | None = None) -> Matrix:
        """Return the columns, of shape (n_rows, n_outputs), appending to `warnings`.

        If `out` is given it is filled with zeros, and the result must be written to it.
        """

    def transform_training(self, context: FitContext, out: np.ndarray | None = None) -> Matrix:
        """Like `transform`, for the rows that the step was fitted on, which a model will hold."""
        return self.transform(context.table, [], out)

    def inverse_transform(self, feature: str, X: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Refine `values`, the decoded `feature` so far, with its generated columns `X`."""
        return values

    @abstractmethod
    def to_onnx(self, graph: OnnxGraph, row: str, indices: Mapping[str, int]) -> list[str]:
        """Add `transform` for one `row`, and return the vectors of generated columns in order.

        `indices` gives each feature's index in `row`. Features that it lacks must be left out.
        """

    def build_onnx_vocabulary(
        self, feature: str, style: ColumnType, is_used: np.ndarray
    ) -> dict[str, int]:
        """Return the code that `to_onnx` reads for each string. Other strings get -1.

        `is_used` marks which of the feature's generated columns affect the model's output.
        """
        raise InputError(
            f"The preprocessing of column {quote_value(feature)} cannot be exported to ONNX. "
            "Export the model in Kernmill's format.",
            "not_exportable",
        )

    def get_levels(self) -> dict[str, list[str]]:
        """Return, by categorical feature, the levels that `inverse_transform` gives indices of."""
        return {}


def check_stored(condition: Any, name: str) -> None:
    """Raise `ValueError` unless `condition` holds for the stored parameter `name`."""
    if not condition:
        raise ValueError(f"{name} is invalid")


def read_floats(arrays: Mapping[str, np.ndarray], name: str, *shape: int) -> np.ndarray:
    """Return `arrays[name]`, which must hold finite floats in `shape`."""
    array = arrays[name]
    check_stored(array.dtype == float and array.shape == shape, name)
    check_stored(np.isfinite(array).all(), name)
    return array


def read_indices(arrays: Mapping[str, np.ndarray], name: str, limit: int) -> np.ndarray:
    """Return `arrays[name]`, which must be a vector of integers in [0, limit)."""
    array = arrays[name]
    check_stored(array.dtype.kind == "i" and array.ndim == 1, name)
    check_stored(((array >= 0) & (array < limit)).all(), name)
    return array


def is_string_list(value: Sequence[Any]) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {str}


def pack_transformers(transformers: Sequence[Transformer]) -> dict[str, np.ndarray]:
    """Return the arrays of all `transformers`, each prefixed with its `type_name`."""
    arrays: dict[str, np.ndarray] = {}
    for transformer in transformers:
        arrays |= add_prefix(transformer.type_name, transformer.to_arrays())
    return arrays


def add_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Rename each array to `prefix/name`."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def select_by_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Invert `add_prefix`, ignoring arrays that lack the prefix."""
    start = f"{prefix}/"
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}
