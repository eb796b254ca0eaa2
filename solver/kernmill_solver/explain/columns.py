"""Decodes the encoded matrix to the table's columns, units and level names."""

from typing import Any

import numpy as np

from kernmill_solver.model.features import FeaturePipeline
from kernmill_solver.preprocessing.encoder import Encoder
from kernmill_solver.preprocessing.target_encoding import TargetEncoder
from kernmill_solver.tables import Schema
from kernmill_solver.tables.formatting import format_column

_MAX_DECODED_WORDS = 10


class ColumnDecoder:
    """Relates the columns of a model's matrix to its features.

    Attributes
    ----------
    names : list of str
        The features: the encoded table columns, then one for each Gram matrix.
    feature_indices : ndarray of shape (n_matrix_columns,)
        The index in `names` of each matrix column's source feature.
    n_numeric : int
        The number of leading matrix columns that hold a scaled number, boolean or date.
    generated_columns : list of OutputColumn
        The encoder's other columns, whose values lie in [0, 1].
    levels : dict of str to list of str
        The levels of each categorical feature.
    words : dict of int to OutputColumn
        The columns that hold a word of a text feature, by matrix column.
    is_word : ndarray of shape (n_matrix_columns,)
    document_features : list of str
        The features that are encoded by their words.
    """

    def __init__(self, features: FeaturePipeline, schema: Schema) -> None:
        encoder = features.encoder
        self.features = features
        self.schema = schema
        self.names = features.column_names
        self.feature_indices = features.source_feature_indices
        self.n_numeric = len(encoder.numeric_features) if encoder else 0
        self.is_sparse = bool(encoder and encoder.is_sparse)
        self.generated_columns = encoder.generated_columns if encoder else []
        self.levels = encoder.levels if encoder else {}
        self.document_features = encoder.document_features if encoder else []
        self.words = {
            column: output
            for column, output in enumerate(self.generated_columns, self.n_numeric)
            if output.kind == "word"
        }
        self.is_word = np.zeros(len(self.feature_indices), bool)
        self.is_word[list(self.words)] = True

    @property
    def encoder(self) -> Encoder:
        """The encoder of a model that has a kernel other than `precomputed`."""
        assert self.features.encoder is not None
        return self.features.encoder

    @property
    def has_target_means(self) -> bool:
        """Whether a category has columns whose values cannot be decoded to its levels."""
        generators = self.features.encoder.generators if self.features.encoder else []
        return any(isinstance(generator, TargetEncoder) for generator in generators)

    def get_type(self, name: str) -> str:
        return "category" if name in self.levels else self.schema.get_column_type(name).type

    def decode_row(self, row: np.ndarray, column_mask: np.ndarray) -> dict[str, Any]:
        """Return the columns of `row` in `column_mask` by feature name, without sparse zeros.

        A text is represented by its heaviest words.
        """
        if self.features.encoder is None:
            return {}
        is_included = column_mask[: self.n_numeric]
        if self.is_sparse and not self.document_features:
            is_included = is_included & (row[: self.n_numeric] != 0)
        columns = np.flatnonzero(is_included)
        numbers = self.encoder.inverse_scale(columns, row[columns]).tolist()
        values = dict(zip(self.feature_indices[columns].tolist(), numbers, strict=True))
        for index, number in values.items():
            if self.names[index] in self.schema.column_types:
                values[index] = self.format_values(self.names[index], np.array([number]))[0]
        texts: dict[int, list[str]] = {}
        generated = self.n_numeric + np.flatnonzero(row[self.n_numeric : self.encoder.n_outputs])
        for column in generated[np.argsort(-row[generated], kind="stable")].tolist():
            output, index = (
                self.generated_columns[column - self.n_numeric],
                self.feature_indices[column],
            )
            if output.is_indicator:
                values[index] = output.level
            elif self.is_word[column]:
                texts.setdefault(index, []).append(str(output.level))
        values |= {index: ", ".join(words[:_MAX_DECODED_WORDS]) for index, words in texts.items()}
        return {self.names[index]: values[index] for index in sorted(values)}

    def format_values(self, name: str, values: np.ndarray) -> list[Any]:
        """Return `values` of the feature `name` as JSON numbers, booleans or date strings."""
        column_type = self.get_type(name)
        if column_type == "date":
            return format_column(values, column_type)
        return list((values > 0.5 if column_type == "boolean" else values).tolist())
