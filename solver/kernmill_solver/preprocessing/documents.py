"""TF-IDF encoding of free text."""

import re
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NoReturn, Self

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_values
from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.base import (
    FeatureGenerator,
    OnnxGraph,
    OutputColumn,
    check_stored,
    is_string_list,
    read_floats,
)
from kernmill_solver.preprocessing.fit_context import ADAPTIVE_SCALES, FitContext
from kernmill_solver.tables.matrix import stack_columns
from kernmill_solver.tables.names import filter_names
from kernmill_solver.tables.npz import pack_json, unpack_json
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.tables.table import Table

MAX_TERMS = 50_000
# A term of one text predicts nothing, and may identify its author.
_MIN_DOCUMENT_FREQUENCY = 2
# Counting every word pair of a corpus takes about 15 bytes per character.
_MAX_SAMPLE_CHARACTERS = 2**23
# Shorter texts, such as the names of people, are labels.
_MIN_MEAN_WORD_COUNT = 3
_WORD_COUNT_SAMPLE_SIZE = 200
# Model files depend on this pattern.
_WORD = re.compile(r"\w+(?:'\w+)?")


def extract_terms(text: str) -> list[str]:
    """Return the lowercase words of `text`, and then its pairs of adjacent words."""
    words = _WORD.findall(text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
    return words + list(map(" ".join, pairwise(words)))


def estimate_word_count(texts: list[str]) -> float:
    """Return the mean number of whitespace-separated words in a sample of `texts`."""
    sample = texts[:: 1 + len(texts) // _WORD_COUNT_SAMPLE_SIZE]
    return sum(len(text.split()) for text in sample) / max(1, len(sample))


def list_document_features(table: Table, names: Sequence[str], scale: str) -> list[str]:
    """Return the columns among `names` that `scale` encodes by their words."""
    return [
        name
        for name in filter_names(names, table.levels if scale in ADAPTIVE_SCALES else {})
        if table.schema.get_column_type(name).display_type == "text"
        and estimate_word_count(table.levels[name]) >= _MIN_MEAN_WORD_COUNT
    ]


class TfidfEncoder(FeatureGenerator):
    """Adds a sparse column for each frequent word and word pair of a free-text feature.

    The values are those of scikit-learn's `TfidfVectorizer` with `sublinear_tf`: a term that
    occurs n times has (1 + log n)·idf, and each text is scaled to unit norm.

    Parameters
    ----------
    vocabularies : dict of str to list of str
        The terms of each feature.
    idf : ndarray of shape (n_outputs,)
        The smoothed inverse document frequency of each term.
    """

    type_name = "tfidf"
    reads_text = True
    is_sparse = True

    def __init__(self, vocabularies: dict[str, list[str]], idf: np.ndarray) -> None:
        self.features = list(vocabularies)
        self.n_outputs = len(idf)
        self._vocabularies = vocabularies
        self._idf = idf

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        vocabularies, idf = {}, [np.empty(0)]
        for feature in list_document_features(context.table, context.features, context.scale):
            vocabularies[feature], feature_idf = _fit_vocabulary(context.table, feature)
            idf.append(feature_idf)
        return cls(vocabularies, np.concatenate(idf))

    def describe_outputs(self) -> list[OutputColumn]:
        return [
            OutputColumn(feature, f"{feature} has {term}", "word", 0.0, False, term)
            for feature, terms in self._vocabularies.items()
            for term in terms
        ]

    def transform(self, table: Table, warnings: list[str], out: np.ndarray | None = None) -> Matrix:
        blocks, start = [], 0
        for feature, term_indices in self._term_indices.items():
            block = _count_terms(table, feature, term_indices)
            block.data = (1 + np.log(block.data)) * self._idf[start:][block.indices]
            rows = np.repeat(np.arange(table.n_rows), np.diff(block.indptr))
            block.data /= np.sqrt(np.bincount(rows, block.data**2))[rows]
            blocks.append(block)
            start += len(term_indices)
        return blocks[0] if len(blocks) == 1 else stack_columns(blocks)

    @cached_property
    def _term_indices(self) -> dict[str, dict[str, int]]:
        return {
            feature: {term: index for index, term in enumerate(terms)}
            for feature, terms in self._vocabularies.items()
        }

    def build_onnx_vocabulary(
        self, feature: str, style: ColumnType, is_used: np.ndarray
    ) -> NoReturn:
        raise self._make_export_error()

    def to_onnx(self, graph: OnnxGraph, row: str, indices: Mapping[str, int]) -> NoReturn:
        raise self._make_export_error()

    def _make_export_error(self) -> InputError:
        return InputError(
            f"The model reads free text from {quote_values(self.features)}, and standard ONNX "
            "operators cannot split text into the same words. Export it in Kernmill's format, or "
            "train it with those columns in `ignore`.",
            "not_exportable",
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"terms": pack_json(list(self._vocabularies.values())), "idf": self._idf}

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        vocabularies = dict(zip(features, unpack_json(arrays["terms"]), strict=True))
        for terms in vocabularies.values():
            check_stored(is_string_list(terms) and 0 < len(set(terms)) == len(terms), "terms")
        idf = read_floats(arrays, "idf", sum(map(len, vocabularies.values())))
        check_stored(((idf >= 1) & (idf < 100)).all(), "idf")
        return cls(vocabularies, idf)


def _fit_vocabulary(table: Table, feature: str) -> tuple[list[str], np.ndarray]:
    """Return the sorted terms and their idf, from a sample of the distinct texts in `table`."""
    codes = table.get_column(feature)
    codes = np.random.default_rng(0).permutation(np.unique(codes[~np.isnan(codes)]).astype(int))
    frequencies: Counter[str] = Counter()
    document_count = character_count = 0
    for text in map(table.levels[feature].__getitem__, codes.tolist()):
        frequencies.update(set(extract_terms(text)))
        document_count, character_count = document_count + 1, character_count + len(text)
        if character_count > _MAX_SAMPLE_CHARACTERS:
            break
    terms = sorted(term for term, count in frequencies.items() if count >= _MIN_DOCUMENT_FREQUENCY)
    # The empty term matches no text, and gives every feature a column for kernels to name.
    terms = sorted(sorted(terms, key=frequencies.__getitem__, reverse=True)[:MAX_TERMS]) or [""]
    counts = np.array([frequencies[term] for term in terms])
    return terms, 1 + np.log((1 + document_count) / (1 + counts))


def _count_terms(table: Table, feature: str, term_indices: dict[str, int]) -> sparse.csr_array:
    texts, indices, offsets = table.levels[feature], array("i"), [0]
    for code in table.get_column(feature).tolist():
        if code >= 0:  # A missing text is NaN.
            found = map(term_indices.get, extract_terms(texts[int(code)]))
            indices.extend([index for index in found if index is not None])
        offsets.append(len(indices))
    shape = (table.n_rows, len(term_indices))
    counts = sparse.csr_array((np.ones(len(indices)), np.asarray(indices), offsets), shape)
    counts.sum_duplicates()
    return counts
