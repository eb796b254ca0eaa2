"""One-hot encoding of categorical features."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.common.types import Matrix
from kernmill_solver.parsing.missing import get_missing_tokens
from kernmill_solver.parsing.numbers import parse_plain_number
from kernmill_solver.preprocessing.base import (
    FeatureGenerator,
    OnnxGraph,
    OutputColumn,
    check_stored,
    is_string_list,
)
from kernmill_solver.preprocessing.documents import list_document_features
from kernmill_solver.preprocessing.fit_context import FitContext
from kernmill_solver.preprocessing.hashing import hash_string, hash_strings
from kernmill_solver.tables.formatting import format_number
from kernmill_solver.tables.names import exclude_names, filter_names
from kernmill_solver.tables.npz import pack_json, unpack_json
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.tables.table import Table

MAX_LEVELS = 100
MAX_ROBUST_LEVELS = 40
"""Replaces `MAX_LEVELS` where a `TargetEncoder` covers all levels."""
# The indices of levels that have no column. Only an unknown level causes a warning.
_INFREQUENT, _UNKNOWN = -1, -2


@dataclass(frozen=True, eq=False)
class LevelVocabulary:
    """The levels of one feature. A numeric level matches in any notation, such as 1 and 1.0.

    Attributes
    ----------
    levels : list of str
        The levels that have a column.
    has_missing_column : bool
        Whether a column for missing values follows theirs.
    infrequent_hashes : ndarray of uint64
        Sorted hashes of the other training levels. They only suppress the warning about unknown
        levels, so their text is not kept.
    """

    levels: list[str]
    has_missing_column: bool
    infrequent_hashes: np.ndarray

    @classmethod
    def from_levels(cls, levels: list[str], has_missing: bool, infrequent: list[str]) -> Self:
        """Build a vocabulary from the text of the `infrequent` levels."""
        texts = set(infrequent)
        if infrequent:
            # A frequent level takes precedence over an infrequent one of the same numeric value.
            numbers = set(map(parse_plain_number, infrequent)) - set(
                map(parse_plain_number, levels)
            )
            texts.update(format_number(number) for number in numbers if number is not None)
        return cls(levels, has_missing, np.sort(hash_strings(texts)))

    @cached_property
    def n_columns(self) -> int:
        return len(self.levels) + self.has_missing_column

    @cached_property
    def missing_index(self) -> int:
        return len(self.levels) if self.has_missing_column else _INFREQUENT

    def find_index(self, level: str) -> int:
        """Return the column of `level`, or a negative number if it has none."""
        if level in self._index_by_text:
            return self._index_by_text[level]
        if self._is_infrequent(level):
            return _INFREQUENT
        if level.lower() in ("true", "false"):  # JSON and Parquet booleans arrive in lowercase.
            spellings = (level.lower(), level.title(), level.upper())
            known = (self._index_by_text[text] for text in spellings if text in self._index_by_text)
            return next(known, _UNKNOWN)
        number = parse_plain_number(level)
        if number is None:
            return _UNKNOWN
        if number in self._index_by_number:
            return self._index_by_number[number]
        return _INFREQUENT if self._is_infrequent(format_number(number)) else _UNKNOWN

    def build_onnx_codes(
        self, style: ColumnType, is_used: np.ndarray | None = None
    ) -> dict[str, int]:
        """Return the index of each spelling of a missing value, and of the levels in `is_used`."""
        texts = list(self.levels)
        for number in map(parse_plain_number, self.levels):
            if number is not None:
                texts += [format_number(number), repr(number)]
        codes = {
            text: code
            for text, code in zip(texts, map(self.find_index, texts), strict=True)
            if code >= 0 and (is_used is None or is_used[code])
        }
        return codes | dict.fromkeys(sorted(get_missing_tokens(style)), self.missing_index)

    def _is_infrequent(self, level: str) -> bool:
        return bool(self._infrequent_digests) and hash_string(level) in self._infrequent_digests

    @cached_property
    def _index_by_text(self) -> dict[str, int]:
        return {level: index for index, level in enumerate(self.levels) if level}

    @cached_property
    def _index_by_number(self) -> dict[float | None, int]:
        return {parse_plain_number(level): index for level, index in self._index_by_text.items()}

    @cached_property
    def _infrequent_digests(self) -> frozenset[bytes]:
        return frozenset(self.infrequent_hashes.astype("<u8").view("V8").tolist())


class OneHotEncoder(FeatureGenerator):
    """Adds a 0/1 column for each of a feature's `MAX_LEVELS` most frequent levels.

    A feature that had missing values in training gets a column for those too.

    Parameters
    ----------
    vocabularies : dict of str to LevelVocabulary
        The levels of each feature.
    """

    type_name = "one_hot"
    reads_text = True

    def __init__(self, vocabularies: dict[str, LevelVocabulary]) -> None:
        self.features = list(vocabularies)
        self._vocabularies = vocabularies
        self.n_outputs = sum(vocabulary.n_columns for vocabulary in vocabularies.values())

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        max_levels = MAX_ROBUST_LEVELS if context.supervision else MAX_LEVELS
        features = list_category_features(context)
        return cls({name: _fit_vocabulary(context.table, name, max_levels) for name in features})

    def describe_outputs(self) -> list[OutputColumn]:
        outputs = []
        for feature, vocabulary in self._vocabularies.items():
            outputs += [OutputColumn.from_level(feature, level) for level in vocabulary.levels]
            if vocabulary.has_missing_column:
                outputs.append(OutputColumn.from_level(feature, None))
        return outputs

    def get_levels(self) -> dict[str, list[str]]:
        return {feature: vocabulary.levels for feature, vocabulary in self._vocabularies.items()}

    def transform(self, table: Table, warnings: list[str], out: np.ndarray | None = None) -> Matrix:
        out = np.zeros((table.n_rows, self.n_outputs)) if out is None else out
        # One lookup table for all features keeps a one-row request to a few NumPy calls.
        lookup: list[int] = []
        lookup_offsets = []
        first_column = 0
        for feature, vocabulary in self._vocabularies.items():
            indices = [vocabulary.missing_index, *map(vocabulary.find_index, table.levels[feature])]
            lookup_offsets.append(len(lookup) + 1)
            lookup += [index + first_column if index >= 0 else index for index in indices]
            first_column += vocabulary.n_columns
        codes = np.fmax(table.get_columns(self.features), -1).astype(np.intp)  # NaN becomes -1.
        columns = np.array(lookup)[codes + lookup_offsets]
        rows, feature_indices = np.nonzero(columns >= 0)
        out[rows, columns[rows, feature_indices]] = 1
        if _UNKNOWN in lookup:
            self._warn_of_unknown_levels(table, codes, columns == _UNKNOWN, warnings)
        return out

    def _warn_of_unknown_levels(
        self, table: Table, codes: np.ndarray, is_unknown: np.ndarray, warnings: list[str]
    ) -> None:
        for index in np.flatnonzero(is_unknown.any(axis=0)):
            feature = self.features[index]
            unknown_codes = np.unique(codes[is_unknown[:, index], index])
            levels = [table.levels[feature][code] for code in unknown_codes]
            warnings.append(
                f"Column {quote_value(feature)} has values that training did not have, which "
                f"count as none of the known ones: {quote_values(levels)}."
            )

    def inverse_transform(self, feature: str, X: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return each row's index in the levels: their count for any other, and NaN if missing."""
        vocabulary = self._vocabularies[feature]
        codes = np.arange(vocabulary.n_columns + 1, dtype=float)
        codes[len(vocabulary.levels) :] = np.nan
        codes[-1] = len(vocabulary.levels)
        # The appended column is the maximum only in rows that are all zero.
        return codes[np.column_stack([X, np.full(len(X), 0.5)]).argmax(axis=1)]

    def build_onnx_vocabulary(
        self, feature: str, style: ColumnType, is_used: np.ndarray
    ) -> dict[str, int]:
        return self._vocabularies[feature].build_onnx_codes(style, is_used)

    def to_onnx(self, graph: OnnxGraph, row: str, indices: Mapping[str, int]) -> list[str]:
        outputs = []
        for feature, vocabulary in self._vocabularies.items():
            if feature in indices:
                code = graph.add_node("Gather", row, [indices[feature]])
                column_codes = np.arange(vocabulary.n_columns, dtype=float)
                outputs.append(graph.cast_to_double(graph.add_node("Equal", code, column_codes)))
        return outputs

    def to_arrays(self) -> dict[str, np.ndarray]:
        vocabularies = self._vocabularies.values()
        entries = [
            {
                "levels": vocabulary.levels,
                "has_missing_column": vocabulary.has_missing_column,
                "infrequent_count": len(vocabulary.infrequent_hashes),
            }
            for vocabulary in vocabularies
        ]
        hashes = np.concatenate([vocabulary.infrequent_hashes for vocabulary in vocabularies])
        return {"vocabularies": pack_json(entries), "infrequent_hashes": hashes}

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        hashes = arrays["infrequent_hashes"]
        check_stored(hashes.dtype == np.uint64 and hashes.ndim == 1, "infrequent_hashes")
        vocabularies = {}
        start = 0
        for feature, entry in zip(features, unpack_json(arrays["vocabularies"]), strict=True):
            levels, stop = entry["levels"], start + entry["infrequent_count"]
            check_stored(is_string_list(levels), "levels")
            has_missing_column = bool(entry["has_missing_column"])
            vocabularies[feature] = LevelVocabulary(levels, has_missing_column, hashes[start:stop])
            start = stop
        check_stored(start == len(hashes), "infrequent_hashes")
        return cls(vocabularies)


def list_category_features(context: FitContext) -> list[str]:
    """Return the features that are encoded by their level."""
    names = filter_names(context.features, context.table.levels)
    return exclude_names(names, set(list_document_features(context.table, names, context.scale)))


def _fit_vocabulary(table: Table, feature: str, max_levels: int) -> LevelVocabulary:
    levels = table.levels[feature]
    codes = table.get_column(feature)
    observed_codes = codes[~np.isnan(codes)].astype(np.intp)
    counts = np.bincount(observed_codes, minlength=len(levels))
    codes_by_count = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    frequent = [levels[code] for code in np.sort(codes_by_count[:max_levels])]
    infrequent = [levels[code] for code in codes_by_count[max_levels:]]
    return LevelVocabulary.from_levels(frequent, len(observed_codes) < len(codes), infrequent)
