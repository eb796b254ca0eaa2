"""The explanations of many rows as arrays, and their conversion to records and tables."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy import sparse

from kernmill_solver.common.types import Matrix
from kernmill_solver.explain.columns import ColumnDecoder
from kernmill_solver.explain.support_vectors import SupportVectorExplainer
from kernmill_solver.explain.term_groups import GroupBy

_BASE, _CONTRIBUTION, _REST = range(3)
_MAX_WORDS = 10

Units = Literal["score", "target", "log_target"]


class ExplanationBatch(NamedTuple):
    """Arrays with one row for each explained row. Classes are indices into the model's labels.

    `predicted` holds values for regression. `support_indices` holds the most influential support
    vectors, padded with −1. `words` holds dicts, and has one column if words are listed, else none.
    """

    contributions: Matrix
    base: np.ndarray
    rest: np.ndarray
    scores: np.ndarray
    predicted: np.ndarray
    positive_class: np.ndarray
    negative_class: np.ndarray
    support_indices: np.ndarray
    support_influences: np.ndarray
    words: np.ndarray

    @staticmethod
    def concatenate(batches: "list[ExplanationBatch]") -> "ExplanationBatch":
        if len(batches) == 1:
            return batches[0]
        return ExplanationBatch(*map(_stack_rows, zip(*batches, strict=True)))

    def select_rows(self, rows: np.ndarray | slice) -> "ExplanationBatch":
        return ExplanationBatch(*(array[rows] for array in self))


class DictionaryColumn(NamedTuple):
    """The dictionary-encoded column `values[indices]`: a writer formats each value only once."""

    values: np.ndarray
    indices: np.ndarray


NamedColumns = dict[str, np.ndarray | DictionaryColumn]


class FlatContributions(NamedTuple):
    """Contributions in display order. Row r has those from `offsets[r]` up to `offsets[r + 1]`."""

    names: DictionaryColumn
    values: np.ndarray
    offsets: np.ndarray


class LongFormat(NamedTuple):
    """Output line i has the `row_columns` of row `row_indices[i]`, then its own `line_columns`."""

    row_columns: NamedColumns
    row_indices: np.ndarray
    line_columns: NamedColumns


@dataclass(frozen=True, repr=False)
class Explanation:
    """Exact decompositions of scores: `base + contributions.sum(axis=1) + rest` is `scores`.

    Attributes
    ----------
    by : {"column", "view", "kernel"}
        What the scores are split by.
    names : list of str
        The name of each column of `contributions`.
    background : dict or None
        By column, the rows that an absent column takes its values from.
    units : {"score", "target", "log_target"}
        The units of `base`, `contributions`, `rest` and `scores`.
    target_offset : float or None
        With `log_target`, a score is log(prediction + target_offset).
    warnings : list of str
    labels : ndarray
        The model's labels.
    contributions : ndarray or csr_array of shape (n_rows, len(names))
        Sparse for sparse data, and with `top`.
    base, rest, scores, predictions : ndarray of shape (n_rows,)
    classes, against : ndarray of shape (n_rows,) or None
        None unless the model is a classifier.
    words : list of dict or None
        For each row and text column, the words that contribute most. None without text columns.
    """

    by: GroupBy
    names: list[str]
    background: dict[str, Any] | None
    units: Units
    target_offset: float | None
    warnings: list[str]
    labels: np.ndarray
    _task: str
    _batch: ExplanationBatch
    _support_vectors: SupportVectorExplainer
    _is_truncated: bool

    def __len__(self) -> int:
        return len(self._batch.scores)

    def __repr__(self) -> str:
        return f"<Explanation of {len(self):,} rows by {self.by}, in {len(self.names):,} parts>"

    @property
    def contributions(self) -> Matrix:
        return self._batch.contributions

    @property
    def base(self) -> np.ndarray:
        return self._batch.base

    @property
    def rest(self) -> np.ndarray:
        """The sum of the contributions that `top` omitted."""
        return self._batch.rest

    @property
    def scores(self) -> np.ndarray:
        return self._batch.scores

    @property
    def predictions(self) -> np.ndarray:
        predicted = self._batch.predicted
        return predicted if self._task == "regression" else self.labels[predicted]

    @property
    def words(self) -> list[dict[str, dict[str, float]]] | None:
        return self._batch.words[:, 0].tolist() if self._batch.words.shape[1] else None

    @property
    def classes(self) -> np.ndarray | None:
        """The class that a positive contribution favors."""
        return self.labels[self._batch.positive_class] if self._task == "classification" else None

    @property
    def against(self) -> np.ndarray | None:
        """The class that a negative contribution favors."""
        return self.labels[self._batch.negative_class] if self._task == "classification" else None

    def select_rows(self, span: slice) -> Self:
        """Return the explanations of the rows in `span`."""
        return replace(self, _batch=self._batch.select_rows(span))

    def records(self) -> list[dict[str, Any]]:
        """Return a dict for each row, as the API's JSON has them."""
        names, values, offsets = self.flatten_contributions()
        columns = {
            name: _decode_column(column).tolist()
            for name, column in self.to_record_columns().items()
        }
        name_list, value_list = _decode_column(names).tolist(), values.tolist()
        columns["contributions"] = [
            dict(zip(name_list[start:stop], value_list[start:stop], strict=True))
            for start, stop in pairwise(offsets.tolist())
        ]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def table(self) -> dict[str, np.ndarray]:
        """Return the API's CSV as columns: one line for each summand of each score."""
        row_columns, row_indices, line_columns = self.to_long_format()
        table = {name: _decode_column(column)[row_indices] for name, column in row_columns.items()}
        return table | {name: _decode_column(column) for name, column in line_columns.items()}

    def to_long_format(self, first_row_number: int = 1) -> LongFormat:
        """Return `table()` without repeating values."""
        (names, name_indices), contributions, offsets = self.flatten_contributions()
        line_counts = np.diff(offsets) + 1 + self._is_truncated
        row_indices, stops = np.repeat(np.arange(len(self)), line_counts), line_counts.cumsum()
        line_types = np.full(len(row_indices), _CONTRIBUTION, np.int8)
        values = np.empty(len(row_indices))
        line_types[stops - line_counts], values[stops - line_counts] = _BASE, self.base
        if self._is_truncated:
            line_types[stops - 1], values[stops - 1] = _REST, self.rest
        is_contribution = line_types == _CONTRIBUTION
        line_name_indices = np.full(len(row_indices), len(names))
        line_name_indices[is_contribution], values[is_contribution] = name_indices, contributions
        line_columns: NamedColumns = {
            "part": DictionaryColumn(np.array(["base", self.by, "rest"]), line_types),
            "name": DictionaryColumn(np.append(names, np.array(None)), line_name_indices),
            "value": values,
        }
        row_numbers: NamedColumns = {"row": np.arange(len(self)) + first_row_number}
        return LongFormat(row_numbers | self._build_prediction_columns(), row_indices, line_columns)

    def to_record_columns(self) -> NamedColumns:
        """Return every field of `records()` but `contributions`, as columns."""
        batch = self._batch
        columns = self._build_prediction_columns() | {"base": self.base, "rest": self.rest}
        if batch.words.shape[1]:
            columns["words"] = DictionaryColumn(batch.words[:, 0], np.arange(len(self)))
        if batch.support_indices.shape[1]:
            records = self._support_vectors.to_records(
                batch.support_indices, batch.support_influences, self.labels
            )
            values = np.fromiter(records, object)
            columns["support_vectors"] = DictionaryColumn(values, np.arange(len(self)))
        return columns

    def flatten_contributions(self) -> FlatContributions:
        """Return the contributions of all rows as one vector."""
        values, n_names = self.contributions, len(self.names)
        if isinstance(values, np.ndarray):
            name_indices = np.tile(np.arange(n_names), len(self))
            column = DictionaryColumn(np.array(self.names, object), name_indices)
            return FlatContributions(column, values.ravel(), np.arange(len(self) + 1) * n_names)
        order = _argsort_by_magnitude(values) if self._is_truncated else slice(None)
        used_indices, name_indices = np.unique(values.indices[order], return_inverse=True)
        names = np.array([self.names[index] for index in used_indices.tolist()], object)
        column = DictionaryColumn(names, name_indices)
        return FlatContributions(column, values.data[order], values.indptr)

    def _build_prediction_columns(self) -> NamedColumns:
        batch = self._batch
        nulls = DictionaryColumn(np.array([None]), np.zeros(len(self), np.int8))
        columns: NamedColumns = {
            "prediction": batch.predicted,
            "class": nulls,
            "against": nulls,
            "score": batch.scores,
        }
        if self._task != "regression":
            columns["prediction"] = DictionaryColumn(self.labels, batch.predicted)
        if self._task == "classification":
            columns["class"] = DictionaryColumn(self.labels, batch.positive_class)
            columns["against"] = DictionaryColumn(self.labels, batch.negative_class)
        return columns


def list_top_words(values: sparse.csr_array, decoder: ColumnDecoder) -> np.ndarray:
    """Return each row's largest word contributions by text feature, as a column of dicts."""
    entries = _argsort_by_magnitude(values)
    columns, contributions = values.indices[entries].tolist(), values.data[entries].tolist()
    records = np.empty((values.shape[0], 1), object)
    for row, (start, stop) in enumerate(pairwise(values.indptr)):
        record: dict[str, dict[str | None, float]] = {}
        records[row, 0] = record
        for column, contribution in zip(
            columns[start:stop], contributions[start:stop], strict=True
        ):
            word = decoder.words[column]
            words = record.setdefault(word.feature, {})
            if len(words) < _MAX_WORDS:
                words[word.level] = contribution
    return records


def select_top_k(values: Matrix, k: int) -> sparse.csr_array:
    """Return `values` with only the `k` entries of largest magnitude in each row."""
    if isinstance(values, np.ndarray):
        columns = find_top_k_columns(values, k)
        offsets = np.arange(len(values) + 1) * columns.shape[1]
        selected = np.take_along_axis(values, columns, axis=1)
        return sparse.csr_array((selected.ravel(), columns.ravel(), offsets), values.shape)
    counts = np.diff(values.indptr)
    ranks = np.arange(values.nnz) - np.repeat(values.indptr[:-1], counts)
    entries = np.sort(_argsort_by_magnitude(values)[ranks < k])
    offsets = np.concatenate([[0], np.minimum(counts, k).cumsum()])
    return sparse.csr_array((values.data[entries], values.indices[entries], offsets), values.shape)


def find_top_k_columns(values: np.ndarray, k: int) -> np.ndarray:
    """Return the sorted column indices of the `k` entries of largest magnitude in each row."""
    if k >= values.shape[1]:
        return np.tile(np.arange(values.shape[1]), (len(values), 1))
    return np.sort(np.argpartition(-np.abs(values), k - 1, axis=1)[:, :k], axis=1)


def _argsort_by_magnitude(values: sparse.csr_array) -> np.ndarray:
    """Order the stored entries by row, and then by decreasing magnitude."""
    rows = np.repeat(np.arange(values.shape[0]), np.diff(values.indptr))
    return np.lexsort((-np.abs(values.data), rows))


def _decode_column(column: np.ndarray | DictionaryColumn) -> np.ndarray:
    return column.values[column.indices] if isinstance(column, DictionaryColumn) else column


def _stack_rows(blocks: tuple[Matrix, ...]) -> Matrix:
    is_dense = isinstance(blocks[0], np.ndarray)
    return np.concatenate(blocks) if is_dense else sparse.vstack(blocks, format="csr")
