"""Builds the matrix that kernels take: the encoded features, then any precomputed kernel values."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_value
from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.encoder import Encoder
from kernmill_solver.tables.matrix import stack_columns
from kernmill_solver.tables.schema import TEXT_TYPES, Schema
from kernmill_solver.tables.table import Table


@dataclass(frozen=True)
class FeaturePipeline:
    """The fitted map from a table to the kernels' input matrix.

    Attributes
    ----------
    encoder : Encoder or None
        None if every kernel is precomputed.
    gram_columns : dict of str to list of str
        For the dataset of each Gram matrix, the table column of each training row.
    """

    encoder: Encoder | None
    gram_columns: dict[str, list[str]]

    @property
    def encoded_names(self) -> list[str]:
        """The features that `encoder` reads."""
        return self.encoder.features if self.encoder else []

    @property
    def encoded_width(self) -> int:
        """The number of matrix columns that `encoder` produces."""
        return self.encoder.n_outputs if self.encoder else 0

    @property
    def width(self) -> int:
        """The number of matrix columns."""
        return self.encoded_width + sum(map(len, self.gram_columns.values()))

    @property
    def required_columns(self) -> list[str]:
        """The table columns that `transform` reads."""
        return self.encoded_names + [name for names in self.gram_columns.values() for name in names]

    @cached_property
    def column_names(self) -> list[str]:
        """The features as explanations name them: the encoded ones, then each Gram matrix."""
        return self.encoded_names + list(self.gram_columns)

    @cached_property
    def source_feature_indices(self) -> np.ndarray:
        """For each matrix column, the index in `column_names` of its source feature."""
        indices = {name: index for index, name in enumerate(self.encoded_names)}
        encoded = [indices[name] for name in self.encoder.source_features] if self.encoder else []
        blocks = [np.array(encoded, np.intp)]
        for index, names in enumerate(self.gram_columns.values(), len(indices)):
            blocks.append(np.full(len(names), index))
        return np.concatenate(blocks)

    def get_gram_offset(self, dataset: str) -> int:
        """Return the first matrix column of the Gram matrix in `dataset`."""
        offsets = accumulate(map(len, self.gram_columns.values()), initial=self.encoded_width)
        return dict(zip(self.gram_columns, offsets, strict=False))[dataset]

    def transform(self, table: Table) -> tuple[Matrix, list[str]]:
        """Return the matrix of shape (n_rows, width) for `table`, and any warnings."""
        X, warnings = self.encoder.transform(table) if self.encoder else (None, [])
        return self.append_kernel_values(X, table), warnings

    def append_kernel_values(self, encoded: Matrix | None, table: Table) -> Matrix:
        """Return the encoder's output for `table`, if any, followed by its Gram matrix columns."""
        blocks = [] if encoded is None else [encoded]
        for names in self.gram_columns.values():
            values = table.get_columns(names)
            if np.isnan(values).any():
                name = names[np.isnan(values).any(axis=0).argmax()]
                raise InputError(f"The kernel value in column {quote_value(name)} is missing.")
            blocks.append(values)
        return blocks[0] if len(blocks) == 1 else stack_columns(blocks)

    def is_compatible(self, schema: Schema) -> bool:
        """Return whether `transform` accepts tables that were read with `schema`."""
        inputs, required_columns = schema.inputs, self.required_columns
        if not required_columns or not all(name in inputs for name in required_columns):
            return False
        expected = self.encoder.text_features if self.encoder else []
        actual = [
            name for name in self.encoded_names if inputs.get_column_type(name).type in TEXT_TYPES
        ]
        return sorted(expected) == sorted(actual)
