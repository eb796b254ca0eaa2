"""Runs the transformers that turn a table's features into a matrix, and stores them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_values
from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.base import (
    FeatureGenerator,
    OnnxGraph,
    OutputColumn,
    Scaler,
    check_stored,
    is_string_list,
    pack_transformers,
    read_indices,
    select_by_prefix,
)
from kernmill_solver.preprocessing.date_cycles import DateCycleEncoder
from kernmill_solver.preprocessing.documents import TfidfEncoder
from kernmill_solver.preprocessing.fit_context import ADAPTIVE_SCALES, FitContext, Supervision
from kernmill_solver.preprocessing.imputation import Imputer, MissingIndicator
from kernmill_solver.preprocessing.legacy_format import upgrade_from_version_1
from kernmill_solver.preprocessing.one_hot import OneHotEncoder
from kernmill_solver.preprocessing.robust_scaling import RobustScaler
from kernmill_solver.preprocessing.robust_statistics import RobustStatistics
from kernmill_solver.preprocessing.rounding import round_continuous_columns, round_to_grid
from kernmill_solver.preprocessing.scaling import (
    AffineScaler,
    ClippingScaler,
    QuantileScaler,
    remove_rounding_error,
)
from kernmill_solver.preprocessing.sparsity import can_densify, should_stay_sparse
from kernmill_solver.preprocessing.target_encoding import TargetEncoder
from kernmill_solver.tables.matrix import (
    find_nonzero_columns,
    stack_columns,
    take_columns,
    to_dense,
    view_columns,
)
from kernmill_solver.tables.names import describe_ignored_columns, exclude_names, filter_names
from kernmill_solver.tables.npz import pack_json, unpack_json
from kernmill_solver.tables.schema import Schema
from kernmill_solver.tables.table import Table

STORED_VERSION = 2

# A new transformer is registered in one of these two.
SCALERS: dict[str, type[Scaler]] = {
    "none": AffineScaler,
    "standard": AffineScaler,
    "minmax": AffineScaler,
    "quantile": QuantileScaler,
    "auto": AffineScaler,
    "robust": RobustScaler,
}
GENERATORS: list[type[FeatureGenerator]] = [
    MissingIndicator,
    DateCycleEncoder,
    OneHotEncoder,
    TargetEncoder,
    TfidfEncoder,
]


class Encoder:
    """Encodes a table as its imputed and scaled numeric features, then the generated columns.

    Parameters
    ----------
    features : list of str
        The table columns to encode.
    imputer : Imputer
    scaler : Scaler
        These are applied, in this order, to the number, boolean and date features.
    generators : list of FeatureGenerator
        Each appends its columns, in this order.
    has_sparse_numbers : bool
        Whether the numeric features are encoded as a sparse matrix.
    absent_columns : ndarray of int
        The indices in `numeric_features` of LIBSVM indices that occur in no training row.

    Attributes
    ----------
    numeric_features : list of str
        The features of the first output columns, one each.
    text_features : list of str
        The other features, which only generators read.
    document_features : list of str
        The text features that are encoded by their words, each as a sparse block of unit norm.
    is_sparse : bool
        Whether `transform` returns a sparse matrix.
    n_outputs : int
        The number of output columns.
    """

    def __init__(
        self,
        features: list[str],
        imputer: Imputer,
        scaler: Scaler,
        generators: list[FeatureGenerator],
        has_sparse_numbers: bool,
        absent_columns: np.ndarray,
    ) -> None:
        self.features = features
        self.imputer = imputer
        self.scaler = scaler
        self.generators = generators
        self._has_sparse_numbers = has_sparse_numbers
        sparse_generators = [generator for generator in generators if generator.is_sparse]
        self.document_features = _list_text_features(sparse_generators)
        self.is_sparse = has_sparse_numbers or bool(sparse_generators)
        self.absent_columns = absent_columns
        self.numeric_features = imputer.features
        self.text_features = _list_text_features(generators)
        self.n_outputs = len(self.numeric_features)
        self._generator_spans: list[tuple[FeatureGenerator, slice]] = []
        for generator in generators:
            span = slice(self.n_outputs, self.n_outputs + generator.n_outputs)
            self._generator_spans.append((generator, span))
            self.n_outputs = span.stop
        self._dense_width = self.n_outputs - sum(step.n_outputs for step in sparse_generators)
        self._cached_indices: tuple[Schema | None, Sequence[int]] = (None, [])

    @classmethod
    def fit(
        cls,
        table: Table,
        feature_names: Sequence[str],
        scale: str = "auto",
        non_negative: bool = False,
    ) -> Self:
        """Fit every transformer on `table`.

        Parameters
        ----------
        table : Table
            The training rows.
        feature_names : sequence of str
            The columns to encode.
        scale : str, default="auto"
            A key of `SCALERS`.
        non_negative : bool, default=False
            Whether `auto` scaling must keep non-negative values non-negative.

        Returns
        -------
        Encoder
        """
        return cls.from_context(build_fit_context(table, feature_names, scale, non_negative))

    @classmethod
    def from_context(cls, context: FitContext) -> Self:
        """Fit every transformer on the rows of `context`, which `build_fit_context` returns."""
        generators = [generator_class.fit(context) for generator_class in GENERATORS]
        generators = [generator for generator in generators if generator.n_outputs]
        imputer, is_sparse = Imputer.fit(context), sparse.issparse(context.X)
        if len(context.missing_columns):
            context = replace(context, X=imputer.transform(context.X, [], overwrite=is_sparse))
        scaler = _select_scaler(context).fit(context)
        features = list(context.features)
        return cls(features, imputer, scaler, generators, is_sparse, context.absent_columns)

    def transform_training(self, context: FitContext) -> Matrix:
        """Encode the rows of `context`, on which the encoder was fitted, for a model to hold.

        Unlike `transform`, this rounds private values and cross-fits target encodings.
        """
        X, statistics = context.X, context.statistics
        if not isinstance(X, np.ndarray):
            X = X.copy()
            if context.is_private:
                X.data = round_to_grid(X.data)
        elif context.is_private and not context.is_binary.all():
            X = round_continuous_columns(X, *statistics.origins_and_units)
        return self._encode(
            X,
            [],
            lambda generator, out: generator.transform_training(context, out),
            X is not context.X,
        )

    def transform(self, table: Table) -> tuple[Matrix, list[str]]:
        """Encode `table`.

        Returns
        -------
        X : ndarray or csr_array of shape (n_rows, n_outputs)
            If no value changes, this shares memory with `table`, so it must not be modified.
        warnings : list of str
        """
        warnings: list[str] = []
        X = view_columns(table.matrix, self._find_numeric_indices(table))
        if len(self.absent_columns):
            unexpected = self.absent_columns[find_nonzero_columns(X)[self.absent_columns]]
            warnings += describe_ignored_columns(
                [self.numeric_features[column] for column in unexpected]
            )
        X = sparse.csr_array(X) if self._has_sparse_numbers else to_dense(X)
        encoded = self._encode(
            X,
            warnings,
            lambda generator, out: generator.transform(table, warnings, out),
            self._has_sparse_numbers,
        )
        return encoded, warnings

    def _encode(
        self,
        X: Matrix,
        warnings: list[str],
        generate: Callable[[FeatureGenerator, np.ndarray | None], Matrix],
        overwrite: bool,
    ) -> Matrix:
        """Impute and scale the numeric features `X`, and append each generator's columns."""
        imputed = self.imputer.transform(X, warnings, overwrite)
        X = self.scaler.transform(imputed, warnings, overwrite or imputed is not X)
        if not isinstance(X, np.ndarray):
            X.eliminate_zeros()
        if not self.generators:
            return X
        if self._has_sparse_numbers:
            return stack_columns([X, *(generate(generator, None) for generator in self.generators)])
        dense = np.zeros((len(X), self._dense_width))
        dense[:, : X.shape[1]] = X
        blocks = [dense] if self._dense_width else []
        for generator, span in self._generator_spans:
            if generator.is_sparse:
                blocks.append(generate(generator, None))
            else:
                generate(generator, dense[:, span])
        return blocks[0] if len(blocks) == 1 else stack_columns(blocks)

    def _find_numeric_indices(self, table: Table) -> Sequence[int]:
        # Folds and prediction requests pass the same schema object repeatedly.
        schema, indices = self._cached_indices
        if schema is not table.schema:
            mismatched = filter_names(self.features, set(self.text_features) ^ set(table.levels))
            if mismatched:
                table.schema.get_column_index(mismatched[0])  # Raises if the column is absent.
                raise InputError(
                    f"The type of {quote_values(mismatched)} differs from that in training."
                )
            indices = table.schema.get_column_indices(self.numeric_features)
            self._cached_indices = table.schema, indices
        return indices

    def inverse_transform(self, X: Matrix, feature: str) -> np.ndarray:
        """Decode one feature from the encoded rows `X`.

        Returns
        -------
        ndarray of shape (n_rows,)
            NaN where the feature was missing. For a categorical feature, the index in
            `levels[feature]`, or the number of those levels for any other level.
        """
        columns = self.get_output_indices([feature])
        encoded = to_dense(take_columns(X, columns))
        if len(columns) and columns[0] < len(self.numeric_features):
            values = self.inverse_scale(np.full(len(encoded), columns[0]), encoded[:, 0])
        else:
            values = np.full(len(encoded), np.nan)
        for generator, span in self._generator_spans:
            is_generated = (span.start <= columns) & (columns < span.stop)
            if is_generated.any():
                values = generator.inverse_transform(feature, encoded[:, is_generated], values)
        return values

    def inverse_scale(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Convert `values[i]` of the numeric output column `columns[i]` to its input units."""
        restored = self.scaler.inverse_transform(columns, values)
        is_constant = np.isnan(restored)
        if is_constant.any():
            constants = self.imputer.fill_values[columns[is_constant]]
            restored[is_constant] = remove_rounding_error(constants, 2 * np.abs(constants))
        return self.imputer.inverse_transform(columns, restored)

    def get_generated_indices(self, generator: FeatureGenerator, feature: str) -> np.ndarray:
        """Return the indices of the output columns that `generator` computes from `feature`."""
        span = next(span for step, span in self._generator_spans if step is generator)
        columns = self.get_output_indices([feature])
        return columns[(span.start <= columns) & (columns < span.stop)]

    def get_output_indices(self, features: Iterable[str]) -> np.ndarray:
        """Return the indices of the output columns that are computed from `features`."""
        indices = self._output_indices
        return np.array([index for name in features for index in indices[name]], dtype=np.intp)

    @cached_property
    def _output_indices(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {feature: [] for feature in self.features}
        for index, feature in enumerate(self.source_features):
            indices[feature].append(index)
        return indices

    @cached_property
    def generated_columns(self) -> list[OutputColumn]:
        """A description of each output column after the numeric features."""
        return [output for step in self.generators for output in step.describe_outputs()]

    @cached_property
    def levels(self) -> dict[str, list[str]]:
        """The levels that the model distinguishes, by categorical feature."""
        levels: dict[str, list[str]] = {}
        for generator in self.generators:
            levels |= generator.get_levels()
        return levels

    @property
    def source_features(self) -> list[str]:
        """The feature that each output column is computed from."""
        return self.numeric_features + [output.feature for output in self.generated_columns]

    @property
    def output_names(self) -> list[str]:
        """The display name of each output column."""
        return self.numeric_features + [output.name for output in self.generated_columns]

    def to_onnx(self, graph: OnnxGraph, row: str, features: Collection[str]) -> str:
        """Add `transform` for one row to `graph`, with the parameters of `features` only.

        Parameters
        ----------
        graph : OnnxGraph
        row : str
            A vector of `numeric_features`, then of each text generator's code for each feature.
        features : collection of str
            The features to encode. It must not be empty.

        Returns
        -------
        str
            A vector of the output columns of `features`, in increasing order of index.
        """
        numeric_indices = {
            name: index for index, name in enumerate(self.numeric_features) if name in features
        }
        columns = np.array(list(numeric_indices.values()), np.intp)
        outputs = []
        if len(columns):
            imputed = self.imputer.to_onnx(graph, graph.add_node("Gather", row, columns), columns)
            outputs.append(self.scaler.to_onnx(graph, imputed, columns))
        start = len(self.numeric_features)
        for generator in self.generators:
            indices = numeric_indices
            if generator.reads_text:
                coded = enumerate(generator.features, start)
                indices = {name: index for index, name in coded if name in features}
                start += len(generator.features)
            outputs += generator.to_onnx(graph, row, indices)
        return graph.add_node("Concat", *outputs, axis=0)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a model file stores."""
        header = {
            "version": STORED_VERSION,
            "features": self.features,
            "is_sparse": self._has_sparse_numbers,
            "scaler": self.scaler.type_name,
            "generators": [
                {"type": generator.type_name, "features": generator.features}
                for generator in self.generators
            ],
        }
        arrays = {"header": pack_json(header), "absent_columns": self.absent_columns}
        return arrays | pack_transformers([self.imputer, self.scaler, *self.generators])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays` of any release. Raise `InputError` if the arrays are invalid."""
        try:
            header = unpack_json(arrays["header"])
            check_stored(header["version"] in (1, STORED_VERSION), "version")
            if header["version"] == 1:
                header, arrays = upgrade_from_version_1(header, arrays)
            return cls._from_header(header, arrays)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            message = "The model's preprocessing is corrupt, or from a newer version of Kernmill."
            raise InputError(message, "invalid_file") from error

    @classmethod
    def _from_header(cls, header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        features, is_sparse = header["features"], bool(header["is_sparse"])
        check_stored(is_string_list(features), "features")
        generator_classes = {generator.type_name: generator for generator in GENERATORS}
        generators = []
        for entry in header["generators"]:
            check_stored(entry["features"] and is_string_list(entry["features"]), "features")
            stored = select_by_prefix(entry["type"], arrays)
            generator_class = generator_classes.pop(entry["type"])
            generators.append(generator_class.from_arrays(entry["features"], stored))
        sparse_flags = [generator.is_sparse for generator in generators]
        check_stored(sparse_flags == sorted(sparse_flags), "generators")
        numeric_features = exclude_names(features, set(_list_text_features(generators)))
        for generator in generators:
            readable = features if generator.reads_text else numeric_features
            check_stored(set(generator.features) <= set(readable), "features")

        imputer = Imputer.from_arrays(numeric_features, select_by_prefix(Imputer.type_name, arrays))
        scalers: list[type[Scaler]] = [*SCALERS.values(), ClippingScaler]
        scaler_class = {scaler.type_name: scaler for scaler in scalers}[header["scaler"]]
        check_stored(scaler_class.supports_sparse or not is_sparse, "is_sparse")
        stored = select_by_prefix(scaler_class.type_name, arrays)
        scaler = scaler_class.from_arrays(numeric_features, stored)
        absent_columns = read_indices(arrays, "absent_columns", len(numeric_features))
        return cls(features, imputer, scaler, generators, is_sparse, absent_columns)


def check_scale(table: Table, feature_names: Sequence[str], scale: str) -> None:
    """Raise `InputError` if `scale` is unknown, or would make wide sparse data dense."""
    if scale not in SCALERS:
        raise InputError(f"`scale` must be one of {', '.join(SCALERS)}.", field="scale")
    if scale in ("none", *ADAPTIVE_SCALES) or not table.is_sparse:
        return
    if not can_densify(table.matrix, len(feature_names)):
        raise InputError(
            f"`{scale}` scaling would make this sparse data dense, which takes "
            f"{8e-9 * table.n_rows * len(feature_names):.1f} GB. Use `auto` or `none`.",
            field="scale",
        )


def build_fit_context(
    table: Table,
    feature_names: Sequence[str],
    scale: str,
    non_negative: bool,
    is_private: bool = False,
    supervision: Supervision | None = None,
) -> FitContext:
    """Collect the numeric features of the training rows `table`. See `FitContext`."""
    check_scale(table, feature_names, scale)
    numeric_features = exclude_names(feature_names, table.levels)
    X = view_columns(table.matrix, table.schema.get_column_indices(numeric_features))
    absent_columns = np.empty(0, np.intp)
    if table.schema.absent_is_zero:
        absent_columns = np.flatnonzero(~find_nonzero_columns(X))
    X = X if should_stay_sparse(X, scale, non_negative) else to_dense(X)
    return FitContext(
        table,
        feature_names,
        numeric_features,
        X,
        absent_columns,
        scale,
        non_negative,
        RobustStatistics(X),
        is_private,
        supervision,
    )


def _select_scaler(context: FitContext) -> type[Scaler]:
    """Return the scaler of `context.scale`. Where zeros must stay zeros, `robust` is `auto`."""
    scale, is_dense = context.scale, isinstance(context.X, np.ndarray)
    if scale not in ADAPTIVE_SCALES:
        return SCALERS[scale]
    if is_dense and context.is_binary.all():
        return SCALERS["auto"]
    if scale == "robust" and is_dense and not context.non_negative:
        return SCALERS["robust"]
    return ClippingScaler if len(context.outlier_columns) else SCALERS["auto"]


def _list_text_features(generators: list[FeatureGenerator]) -> list[str]:
    names = (
        name for generator in generators if generator.reads_text for name in generator.features
    )
    return list(dict.fromkeys(names))
