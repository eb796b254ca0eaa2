"""Encodes a category of many levels by the mean target of each level.

References
----------
D. Micci-Barreca, "A Preprocessing Scheme for High-Cardinality Categorical Attributes in
Classification and Prediction Problems", SIGKDD Explorations 3, 2001.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.base import (
    FeatureGenerator,
    OnnxGraph,
    OutputColumn,
    check_stored,
    is_string_list,
    read_floats,
)
from kernmill_solver.preprocessing.fit_context import FitContext, Supervision
from kernmill_solver.preprocessing.one_hot import (
    MAX_ROBUST_LEVELS,
    LevelVocabulary,
    list_category_features,
)
from kernmill_solver.tables.npz import pack_json, unpack_json
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.tables.table import Table

MAX_ENCODED_CLASSES = 8
_FOLD_COUNT = 5
_MIN_ROWS_PER_LEVEL = 20
# A typical level must outweigh the smoothing by this factor, which is an F statistic of 3.
_MIN_SIGNAL_RATIO = 2
# The least weight of the overall mean in a level's mean, in rows.
_MIN_SMOOTHING = 0.1
# `onnx.TensorProto.INT64`, which is not imported because only an export needs that package.
_ONNX_INT64 = 7
_NO_HASHES = np.empty(0, np.uint64)


class _LevelMeans(NamedTuple):
    """The smoothed mean of one response by level, in standard deviations from its overall mean."""

    residuals: np.ndarray
    weights: np.ndarray
    codes: np.ndarray
    smoothing: float

    @classmethod
    def from_response(cls, response: np.ndarray, weights: np.ndarray, codes: np.ndarray) -> Self:
        """Set the smoothing to the ratio of the variances within and between levels (ANOVA)."""
        weights = weights / weights.mean()
        residuals = response - np.average(response, weights=weights)
        level_weights = np.bincount(codes, weights)
        level_means = np.bincount(codes, weights * residuals) / level_weights
        n_rows, n_levels = len(codes), len(level_weights)
        within = weights @ (residuals - level_means[codes]) ** 2 / max(1, n_rows - n_levels)
        between = (level_weights @ level_means**2 - (n_levels - 1) * within) / n_rows
        is_estimable = between > 0 and n_rows > n_levels
        smoothing = np.clip(within / between if is_estimable else np.inf, _MIN_SMOOTHING, n_rows)
        means = cls(residuals, weights, codes, float(smoothing))
        deviation = means.compute_means()[codes].std()
        return means._replace(residuals=residuals / (deviation or np.inf))

    def compute_means(self, is_included: np.ndarray | bool = True) -> np.ndarray:
        weights = self.weights * is_included
        totals = np.bincount(self.codes, weights * self.residuals)
        return totals / (np.bincount(self.codes, weights) + self.smoothing)


class TargetEncoder(FeatureGenerator):
    """Adds the standardized, smoothed mean target of the level, for categories of many levels.

    With three or more classes it adds the share of each of the `MAX_ENCODED_CLASSES` largest. An
    unknown level gets 0, the overall mean. Training rows are cross-fitted, so that a row's value
    depends on the targets of neither that row nor its group.

    For regression, a category that is fully one-hot encoded also gets this column, which orders its
    levels, if their means are reliable. It is not cross-fitted: beside the indicators, that would
    let a kernel read the mean of the row's own fold.

    Parameters
    ----------
    vocabularies : dict of str to LevelVocabulary
        All training levels of each feature.
    means : ndarray of shape (n_levels, n_responses)
        A row for each index of each vocabulary.
    """

    type_name = "target_means"
    reads_text = True

    def __init__(self, vocabularies: dict[str, LevelVocabulary], means: np.ndarray) -> None:
        self.features = list(vocabularies)
        self._vocabularies = vocabularies
        self._means = means
        self._width = means.shape[1]
        self.n_outputs = self._width * len(vocabularies)
        offsets = np.cumsum(
            [vocabulary.n_columns for vocabulary in vocabularies.values()], dtype=int
        )
        # The index −1 selects the appended row of zeros.
        self._lookups = {
            feature: np.vstack([block, np.zeros(self._width)])
            for feature, block in zip(vocabularies, np.split(means, offsets), strict=False)
        }

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        vocabularies, blocks = {}, []
        for feature in list_category_features(context) if context.supervision else []:
            distinct = np.unique(context.table.get_column(feature))
            codes = distinct[~np.isnan(distinct)].astype(int).tolist()
            if len(codes) > MAX_ROBUST_LEVELS or _has_reliable_means(context, feature, len(codes)):
                levels = [context.table.levels[feature][code] for code in codes]
                has_missing = len(codes) < len(distinct)
                vocabularies[feature] = LevelVocabulary(levels, has_missing, _NO_HASHES)
                means = [each.compute_means() for each in _fit_level_means(context, feature)]
                blocks.append(np.column_stack(means))
        return cls(vocabularies, np.concatenate(blocks or [np.empty((0, 0))]))

    def describe_outputs(self) -> list[OutputColumn]:
        kinds = [f"class share {index + 1}" for index in range(self._width)]
        outputs = []
        for feature, vocabulary in self._vocabularies.items():
            missing_values = self._lookups[feature][vocabulary.missing_index].tolist()
            for kind, value in zip(kinds, missing_values, strict=True):
                name = kind if self._width > 1 else "target mean"
                outputs.append(OutputColumn(feature, f"{feature} ({name})", name, value))
        return outputs

    def transform(self, table: Table, warnings: list[str], out: np.ndarray | None = None) -> Matrix:
        out = np.zeros((table.n_rows, self.n_outputs)) if out is None else out
        codes = np.fmax(table.get_columns(self.features), -1).astype(np.intp)  # NaN becomes -1.
        for index, (feature, vocabulary) in enumerate(self._vocabularies.items()):
            rows = [*map(vocabulary.find_index, table.levels[feature]), vocabulary.missing_index]
            span = slice(index * self._width, (index + 1) * self._width)
            out[:, span] = self._lookups[feature][np.maximum(rows, -1)[codes[:, index]]]
        return out

    def transform_training(self, context: FitContext, out: np.ndarray | None = None) -> Matrix:
        assert context.supervision is not None
        encoded = self.transform(context.table, [], out)
        folds = _assign_folds(context.supervision)
        for index, (feature, vocabulary) in enumerate(self._vocabularies.items()):
            if len(vocabulary.levels) <= MAX_ROBUST_LEVELS:
                continue
            for column, means in enumerate(_fit_level_means(context, feature), index * self._width):
                for fold in range(_FOLD_COUNT):
                    is_held_out = folds == fold
                    fold_means = means.compute_means(~is_held_out)
                    encoded[is_held_out, column] = fold_means[means.codes[is_held_out]]
        return encoded

    def build_onnx_vocabulary(
        self, feature: str, style: ColumnType, is_used: np.ndarray
    ) -> dict[str, int]:
        return self._vocabularies[feature].build_onnx_codes(style)

    def to_onnx(self, graph: OnnxGraph, row: str, indices: Mapping[str, int]) -> list[str]:
        outputs = []
        for feature, lookup in self._lookups.items():
            if feature in indices:
                code = graph.add_node(
                    "Cast", graph.add_node("Gather", row, indices[feature]), to=_ONNX_INT64
                )
                outputs.append(graph.add_node("Gather", lookup, code))
        return outputs

    def to_arrays(self) -> dict[str, np.ndarray]:
        entries = [
            {"levels": vocabulary.levels, "has_missing_row": vocabulary.has_missing_column}
            for vocabulary in self._vocabularies.values()
        ]
        return {"vocabularies": pack_json(entries), "means": self._means}

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        vocabularies = {}
        for feature, entry in zip(features, unpack_json(arrays["vocabularies"]), strict=True):
            check_stored(is_string_list(entry["levels"]), "levels")
            has_missing = bool(entry["has_missing_row"])
            vocabularies[feature] = LevelVocabulary(entry["levels"], has_missing, _NO_HASHES)
        n_levels = sum(vocabulary.n_columns for vocabulary in vocabularies.values())
        width = arrays["means"].shape[-1]
        check_stored(0 < width <= MAX_ENCODED_CLASSES, "means")
        return cls(vocabularies, read_floats(arrays, "means", n_levels, width))


def _fit_level_means(context: FitContext, feature: str) -> list[_LevelMeans]:
    """Return the means of each response. Missing values are the last level."""
    assert context.supervision is not None
    values, n_classes, weights, _ = context.supervision
    _, codes = np.unique(context.table.get_column(feature), return_inverse=True)
    responses = [values]
    if n_classes > 2:
        largest = np.argsort(-np.bincount(values, weights, n_classes), kind="stable")
        responses = [values == label for label in np.sort(largest[:MAX_ENCODED_CLASSES])]
    return [_LevelMeans.from_response(response, weights, codes) for response in responses]


def _has_reliable_means(context: FitContext, feature: str, level_count: int) -> bool:
    """Return whether a regression target's level means can be used without cross-fitting."""
    supervision, rows_per_level = context.supervision, context.table.n_rows / max(1, level_count)
    if supervision is None or supervision.n_classes or supervision.groups is not None:
        return False
    if level_count <= 2 or rows_per_level < _MIN_ROWS_PER_LEVEL:
        return False
    (means,) = _fit_level_means(context, feature)
    return means.smoothing < rows_per_level / _MIN_SIGNAL_RATIO


def _assign_folds(supervision: Supervision) -> np.ndarray:
    groups = supervision.groups
    units = np.arange(len(supervision.values)) if groups is None else groups
    distinct_units, unit_indices = np.unique(units, return_inverse=True)
    return np.random.default_rng(0).permutation(len(distinct_units))[unit_indices] % _FOLD_COUNT
