"""The entry point to a model's contributions, curves, ensemble, importance and support vectors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, get_args

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.common.types import Matrix
from kernmill_solver.explain.columns import ColumnDecoder
from kernmill_solver.explain.curves import compute_curves
from kernmill_solver.explain.ensemble import StumpEnsemble
from kernmill_solver.explain.explanation import (
    Explanation,
    ExplanationBatch,
    Units,
    find_top_k_columns,
    list_top_words,
    select_top_k,
)
from kernmill_solver.explain.margin import Margin
from kernmill_solver.explain.support_vectors import SupportVectorExplainer, compute_similarities
from kernmill_solver.explain.term_groups import GroupBy, TermGroups
from kernmill_solver.kernels.operator import CancellationCheck, skip_cancellation_check
from kernmill_solver.model.decision import check_finite_scores, get_problems_by_class
from kernmill_solver.model.explanation_data import PermutationImportance, draw_sample
from kernmill_solver.model.model import MAX_BATCH_CELLS, MAX_WARNINGS, Model
from kernmill_solver.model.predictor import Predictor
from kernmill_solver.tables import Schema, Table
from kernmill_solver.tables.matrix import to_dense
from kernmill_solver.targets.labels import find_label_indices

_MAX_MARGIN_CACHE_BYTES = 2**28
_MAX_PRODUCT_BACKGROUND_ROWS = 128
_TIE_TOLERANCE = 1e-6
_INFLUENCE_SAMPLE_ROWS = 256
_ALL_ITEMS = slice(None)

Document = dict[str, Any]
# The indices of the positive and the negative class. None stands for the mean over all others.
ClassPair = tuple[int, int | None]


class UnsupportedExplanationError(InputError):
    """The request is valid, but this model's kernels do not allow that explanation."""


class _BatchOptions(NamedTuple):
    """The parameters of `Explainer.explain` that apply to each batch of rows."""

    by: GroupBy
    top: int | None = None
    class_index: int | None = None
    n_support: int = 0
    lists_words: bool = False
    check_cancelled: CancellationCheck = skip_cancellation_check


class Explainer:
    """Explains one model. Everything is built on first use and then cached.

    The documents that its methods return are those of the API; see docs/explanations.md. Their
    `label` and `against` parameters are class labels, and `span` selects a page of `items`.

    Parameters
    ----------
    model : Model
    max_batch_cells : int, optional
        The maximum size of an intermediate matrix of `explain`.
    """

    def __init__(self, model: Model, max_batch_cells: int = MAX_BATCH_CELLS) -> None:
        # Holding no reference to `model` lets a model own its explainer without a cycle.
        self._predictor = _move_log_factor_to_bias(model.predictor)
        self._machine = self._predictor.machine
        self._decision = self._predictor.decision
        self._schema = model.schema
        self._catalog = model.catalog
        self._labels = model.labels
        self._data = model.explanation_data
        self._max_batch_cells = max_batch_cells
        self._margins: dict[ClassPair, Margin] = {}
        self._margin_bytes: dict[ClassPair, int] = {}
        self._cached_ensemble: tuple[ClassPair, StumpEnsemble] | None = None

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that the caches use."""
        if "_decoder" not in vars(self):
            return 0
        n_stumps = len(self._cached_ensemble[1]) if self._cached_ensemble else 0
        n_names = len(self._decoder.names) + len(self._machine.table.terms)
        return (
            sum(self._margin_bytes.values())
            + 32 * n_stumps
            + 16 * self._machine.n_support
            + 100 * n_names
        )

    def get_capabilities(self) -> Document:
        """Return which explanations the model supports."""
        groups = self._groups
        importance_method = "contributions" if groups.has_feature_contributions else None
        if self._data.permutation_importance:
            importance_method = "permutation"
        return {
            "additive": groups.is_additive,
            "by": groups.default_group_by,
            "ensemble": groups.has_ensemble and not self._decoder.has_target_means,
            "importance": importance_method,
        }

    def explain(
        self,
        table: Table,
        by: GroupBy | None = None,
        top: int | None = None,
        label: Any = None,
        support_vectors: int = 0,
        max_values: float = np.inf,
        check_cancelled: CancellationCheck = skip_cancellation_check,
    ) -> Explanation:
        """Split the score of each row into exact contributions.

        Parameters
        ----------
        table : Table
            Rows that were read with the model's schema.
        by : {"column", "view", "kernel"}, optional
            By default, the first of these that is exact and informative.
        top : int, optional
            Keep only this many contributions of largest magnitude for each row.
        label : optional
            The class that positive contributions favor.
        support_vectors : int, default=0
            The number of most influential support vectors to list for each row.
        max_values : float, default=inf
            Raise `InputError` with code `too_large` if the result holds more values.
        check_cancelled : callable, optional
            Called between chunks of work. It cancels by raising.

        Returns
        -------
        Explanation
        """
        by = by or self._groups.default_group_by
        names = self._get_group_names(by)
        if (top is not None and top < 1) or support_vectors < 0:
            raise InputError("`top` must be at least 1, and `support_vectors` at least 0.")
        class_index = None if label is None else self._find_class_index(label, "class")
        widths = [self._decision.n_problems, self._machine.n_support if support_vectors else 0]
        is_sparse = self._decoder.is_sparse and by == "column"
        if not is_sparse or self._groups.is_univariate.any():
            widths += [len(names), self._machine.n_features]
        if not is_sparse:
            # By kernel, every kernel must be evaluated separately, whatever `top` keeps.
            values_per_row = len(names) if by == "kernel" else min(top or len(names), len(names))
            _check_size(table.n_rows * values_per_row, max_values, by)

        lists_words = by == "column" and bool(self._decoder.words)
        options = _BatchOptions(by, top, class_index, support_vectors, lists_words, check_cancelled)
        batch_size = max(1, self._max_batch_cells // max(widths))
        batches, warnings, value_count = [], list(table.warnings), 0
        for start in range(0, table.n_rows or 1, batch_size):
            check_cancelled()
            is_one_batch = table.n_rows <= batch_size
            rows = table if is_one_batch else table.take(slice(start, start + batch_size))
            X, batch_warnings = self._predictor.features.transform(rows)
            X = self._machine.clip_rows(X)
            batch = self._explain_batch(X, options)
            check_finite_scores(np.column_stack([batch.scores, batch.predicted]), start)
            value_count += batch.contributions.size + batch.support_indices.size
            _check_size(value_count, max_values, by)
            batches.append(batch)
            warnings += batch_warnings
        return Explanation(
            by,
            names,
            self._describe_background() if by == "column" else None,
            self._units,
            self._decision.log_link.offset if self._decision.log_link else None,
            list(dict.fromkeys(warnings))[:MAX_WARNINGS],
            self._labels,
            self._decision.task,
            ExplanationBatch.concatenate(batches),
            self._support_vectors,
            top is not None,
        )

    def compute_curves(
        self,
        columns: Sequence[str] | None = None,
        label: Any = None,
        against: Any = None,
        points: int = 200,
        span: slice = _ALL_ITEMS,
    ) -> Document:
        """Return the curves of `columns`, or of all features in decreasing order of importance."""
        if not self._groups.is_additive:
            raise UnsupportedExplanationError(
                "This model's kernels mix columns, so no column has a curve of its own. Explain "
                'rows or use its importance, or train with the stump kernel or "columns": "each".',
                "not_additive",
            )
        if points < 4:
            raise InputError("`points` must be at least 4.", field="points")
        class_pair = self._resolve_class_pair(label, against)
        margin, features = self._get_margin(class_pair), self._predictor.features.encoded_names
        documents = self._decoder.document_features
        if columns is None:
            order = np.argsort(-margin.importance[: len(features)], kind="stable").tolist()
            indices = [index for index in order if features[index] not in documents]
        elif requested_documents := [name for name in columns if name in documents]:
            message = f"Text columns have no curve: {quote_values(requested_documents)}."
            raise InputError(message, field="column")
        else:
            feature_schema = Schema(features)
            indices = [feature_schema.get_column_index(name) for name in dict.fromkeys(columns)]
        return self._describe_class_pair(class_pair) | {
            "base": margin.base,
            "units": self._units,
            "sample": self._describe_sample(),
            "items": compute_curves(margin, self._decoder, self._sample, indices[span], points),
            "total": len(indices),
        }

    def describe_ensemble(
        self, label: Any = None, against: Any = None, span: slice = _ALL_ITEMS
    ) -> Document:
        """Return the stumps whose weighted vote is the score."""
        stumps = self.build_ensemble(label, against)
        page: Document = {"bias": stumps.bias, "units": self._units}
        page |= {"items": stumps.to_records(span), "total": len(stumps)}
        return self._describe_class_pair(self._resolve_class_pair(label, against)) | page

    def build_ensemble(self, label: Any = None, against: Any = None) -> StumpEnsemble:
        """Return the stump ensemble as arrays. The most recent one is cached."""
        if not self.get_capabilities()["ensemble"]:
            raise UnsupportedExplanationError(
                "This model is not an ensemble of stumps. Train with `kernels` of type stump or "
                "histogram_intersection, alone or with linear ones, and with a `scale` other than "
                "robust, which may encode categories by target means.",
                "no_ensemble",
            )
        class_pair, cached = self._resolve_class_pair(label, against), self._cached_ensemble
        if cached is None or cached[0] != class_pair:
            stumps = StumpEnsemble.from_margin(self._get_margin(class_pair), self._decoder)
            cached = self._cached_ensemble = class_pair, stumps
        return cached[1]

    def rank_features(
        self, measured: PermutationImportance | None = None, span: slice = _ALL_ITEMS
    ) -> Document:
        """Rank the features by `measured`, by stored permutation importance or by contribution."""
        views = measured.views if measured else self._data.view_importance
        measured = measured or self._data.permutation_importance
        if measured:
            header = {
                "method": "permutation",
                "metric": measured.metric,
                "rows": measured.row_count,
            }
            order = np.lexsort((-measured.values[:, 3], -measured.values[:, 0]))
            order = self._sort_by_view(order, views)
            rows = [(row[0], row[1:3], row[3]) for row in measured.values[order[span]].tolist()]
        elif self._groups.has_feature_contributions:
            header = {"method": "contributions", "metric": None, "rows": self._background.shape[0]}
            magnitudes = self._mean_absolute_contributions
            order = self._sort_by_view(np.argsort(-magnitudes, kind="stable"), views)
            rows = [(value, None, None) for value in magnitudes[order[span]].tolist()]
        else:
            raise UnsupportedExplanationError(
                "This model has no contributions by column, and its job measured no permutation "
                'importance. Train with "importance": true, or measure it on a held-out dataset.',
                "no_importance",
            )
        names = [self._decoder.names[index] for index in order[span]]
        items = [
            {"column": name, "importance": value, "interval": interval, "score_change": change}
            for name, (value, interval, change) in zip(names, rows, strict=True)
        ]
        relevances = self._groups.compute_relevances(len(order))
        if relevances is not None:
            for item, relevance in zip(items, relevances[order[span]].tolist(), strict=True):
                item["relevance"] = relevance
        document = header | {"items": items, "total": len(order)}
        return document | {"views": self._describe_views(views)} if views else document

    def _sort_by_view(self, order: np.ndarray, views: PermutationImportance | None) -> np.ndarray:
        """Put first the features of the best view, and of any other that is shown to help.

        Among many columns of noise, some outrank every informative one by chance.
        """
        if views is None:
            return order
        is_helpful = views.is_significant | (views.values[:, 0] == views.values[:, 0].max())
        is_last = np.ones(len(order), bool)
        for indices in compress(self._data.views.values(), is_helpful):
            is_last[indices] = False
        return order[np.argsort(is_last[order], kind="stable")]

    def _describe_views(self, views: PermutationImportance) -> Document:
        rows = sorted(
            zip(self._data.views, views.values.tolist(), strict=True),
            key=lambda pair: (-pair[1][0], -pair[1][3]),
        )
        items = [
            {"view": name, "importance": row[0], "interval": row[1:3], "score_change": row[3]}
            for name, row in rows
        ]
        return {"metric": views.metric, "rows": views.row_count, "items": items}

    def list_support_vectors(self, span: slice = _ALL_ITEMS) -> Document:
        """Return the support vectors in decreasing order of influence."""
        order = np.argsort(-self._influences, kind="stable")[None, span]
        (items,) = self._support_vectors.to_records(order, self._influences[order], self._labels)
        return {"items": items, "total": len(self._influences)}

    @cached_property
    def _decoder(self) -> ColumnDecoder:
        return ColumnDecoder(self._predictor.features, self._schema)

    @cached_property
    def _groups(self) -> TermGroups:
        decoder = self._decoder
        return TermGroups(
            self._machine.table, self._catalog, decoder.feature_indices, decoder.is_word
        )

    @cached_property
    def _support_vectors(self) -> SupportVectorExplainer:
        return SupportVectorExplainer(self._predictor, self._decoder, self._data)

    @cached_property
    def _sample(self) -> Matrix:
        """The sampled training rows, or the support vectors if the model file has no sample."""
        sample, machine = self._data.sample, self._machine
        if sample is None:
            sample = draw_sample(machine.support) if machine.n_support else machine.origin[None]
        return sparse.csr_array(sample) if self._decoder.is_sparse else to_dense(sample)

    @cached_property
    def _background(self) -> Matrix:
        """The rows that absent features take values from. Product kernels evaluate each one."""
        if not self._groups.is_product.any():
            return self._sample
        return draw_sample(self._sample, _MAX_PRODUCT_BACKGROUND_ROWS)

    @cached_property
    def _first_background_outputs(self) -> np.ndarray:
        return self._machine.compute_outputs(self._background[:1])[0]

    @property
    def _units(self) -> Units:
        if self._decision.task != "regression":
            return "score"
        return "log_target" if self._decision.log_link else "target"

    @cached_property
    def _mean_absolute_contributions(self) -> np.ndarray:
        contributions = self._explain_batch(self._background, _BatchOptions("column")).contributions
        return np.asarray(abs(contributions).mean(axis=0))

    @cached_property
    def _influences(self) -> np.ndarray:
        if self._machine.has_precomputed_kernel and self._data.sample is None:
            return self._support_vectors.compute_influences(None)  # No kernel values are stored.
        sample = draw_sample(self._sample, _INFLUENCE_SAMPLE_ROWS)
        return self._support_vectors.compute_influences(sample)

    def _describe_sample(self) -> Document:
        source = "support vectors" if self._data.sample is None else "training rows"
        return {"rows": self._background.shape[0], "of": source}

    def _describe_background(self) -> Document:
        sample = {"rows": 1, "of": "zeros"} if self._decoder.is_sparse else self._describe_sample()
        return sample | {"columns": "independent"}

    def _get_group_names(self, by: GroupBy) -> list[str]:
        if by not in get_args(GroupBy):
            raise InputError(f"`by` must be one of {', '.join(get_args(GroupBy))}.", field="by")
        if by != "column":
            return self._groups.views.names if by == "view" else self._groups.kernel_names
        if not self._groups.has_feature_contributions:
            raise UnsupportedExplanationError(
                "This model has a precomputed kernel, or a polynomial one on several columns, so "
                "it has no exact contributions by column. Set `by` to view or kernel.",
                "not_additive",
            )
        return self._decoder.names

    def _find_class_index(self, label: Any, field: str) -> int:
        if not self._decision.n_classes:
            raise InputError(f"{field}: this model has no classes. Omit `{field}`.", field=field)
        labels = self._labels.tolist()
        requested = label if isinstance(label, str | bool | int | float) else str(label)
        index = int(find_label_indices([requested], labels)[0])
        if index == len(labels):
            message = f"{field}: {quote_value(str(label))} is not among {quote_values(labels)}."
            raise InputError(message, field=field)
        return index

    def _resolve_class_pair(self, label: Any, against: Any) -> ClassPair:
        negative = None if against is None else self._find_class_index(against, "against")
        positive = int(negative != 1) if label is None else self._find_class_index(label, "class")
        if positive == negative:
            raise InputError("against: name a class other than `class`.", field="against")
        return positive, 1 - positive if self._decision.n_classes <= 2 else negative

    def _describe_class_pair(self, class_pair: ClassPair) -> Document:
        labels = self._labels.tolist() if self._decision.n_classes else [None, None]
        positive, negative = class_pair
        against = None if negative is None else labels[negative]
        return {"class": labels[positive], "against": against}

    def _get_margin(self, class_pair: ClassPair) -> Margin:
        """Return the margin of `class_pair`, building and caching it if necessary."""
        cached = self._margins.get(class_pair)
        if cached is not None:
            return cached
        positive, negative = class_pair
        all_problems, all_signs = get_problems_by_class(max(2, self._decision.n_classes))
        selected = slice(None) if negative is None else [negative - (negative > positive)]
        problems, signs = all_problems[positive][selected], all_signs[positive][selected]
        weights = np.zeros(self._decision.n_problems)
        weights[problems] = signs / len(signs)
        score, background = float(self._first_background_outputs @ weights), self._background
        margin = Margin(self._machine, weights, self._decoder, self._groups, background, score)
        self._cache_margin(class_pair, margin)
        return margin

    def _cache_margin(self, class_pair: ClassPair, margin: Margin) -> None:
        """Add `margin` to the cache, or update its size."""
        margin_bytes = margin.nbytes
        if self._margin_bytes.get(class_pair) == margin_bytes:
            return
        # With many classes each support vector is copied into many margins, so bound the cache.
        self._margin_bytes[class_pair] = margin_bytes
        if sum(self._margin_bytes.values()) > _MAX_MARGIN_CACHE_BYTES:
            self._margins, self._margin_bytes = {}, {class_pair: margin_bytes}
        self._margins[class_pair] = margin

    def _explain_batch(self, X: Matrix, options: _BatchOptions) -> ExplanationBatch:
        n_classes, n_rows, class_index = self._decision.n_classes, X.shape[0], options.class_index
        if n_classes <= 2 or not n_rows:
            is_reversed = class_index == 0
            batch = self._explain_pair(X, (0, 1) if is_reversed else (1, 0), options)
            scores = -batch.scores if is_reversed else batch.scores
            predicted = self._decision.predict_from_scores(scores).predicted
            # On the decision boundary, the error of a sum must not change the prediction.
            ties = np.flatnonzero(np.abs(scores - self._decision.cutoff) < _TIE_TOLERANCE)
            if len(ties) and self._decision.task != "regression":
                predicted[ties] = self._predictor.predict_encoded(X[ties]).predicted
            return batch._replace(predicted=predicted)

        # A class's score is its margin against the closest other class: one problem's output.
        outputs = self._machine.compute_outputs(X)
        predicted = self._decision.compute_scores(outputs).argmax(axis=1)
        positives = predicted if class_index is None else np.full(n_rows, class_index)
        problems, signs = get_problems_by_class(n_classes)
        margins = np.take_along_axis(outputs, problems[positives], 1) * signs[positives]
        closest = margins.argmin(axis=1)
        pair_codes = positives * n_classes + closest + (closest >= positives)
        order = np.argsort(pair_codes, kind="stable")
        distinct_codes, starts = np.unique(pair_codes[order], return_index=True)
        batches = [
            self._explain_pair(X[rows], divmod(code, n_classes), options)
            for code, rows in zip(distinct_codes.tolist(), np.split(order, starts[1:]), strict=True)
        ]
        batch = ExplanationBatch.concatenate(batches).select_rows(np.argsort(order))
        return batch._replace(predicted=predicted)

    def _explain_pair(
        self, X: Matrix, class_pair: tuple[int, int], options: _BatchOptions
    ) -> ExplanationBatch:
        """Explain one problem's output. Both orders of a pair share a margin, up to its sign."""
        n_rows = X.shape[0]
        positive, negative = class_pair
        sorted_pair = (max(class_pair), min(class_pair))
        margin = self._get_margin(sorted_pair)
        contributions, base = margin.split_scores(X, options.by, options.check_cancelled)
        self._cache_margin(sorted_pair, margin)
        support_indices, influences = _find_top_support_vectors(margin, X, options.n_support)
        words = np.empty((n_rows, 0), object)
        if options.lists_words:
            word_values = margin.split_by_word(X, options.check_cancelled)
            words = list_top_words(word_values * np.sign(positive - negative), self._decoder)
        if positive < negative:
            contributions, base, influences = -contributions, -base, -influences
        totals, rest = contributions.sum(axis=1), np.zeros(n_rows)
        if options.top is not None:
            contributions = select_top_k(contributions, options.top)
            rest = totals - contributions.sum(axis=1)
        positives = np.full(n_rows, positive)
        return ExplanationBatch(
            contributions=contributions,
            base=np.full(n_rows, base),
            rest=rest,
            scores=base + totals,
            predicted=positives,  # `_explain_batch` replaces it.
            positive_class=positives,
            negative_class=np.full(n_rows, negative),
            support_indices=support_indices,
            support_influences=influences,
            words=words,
        )


def _move_log_factor_to_bias(predictor: Predictor) -> Predictor:
    """Return an equivalent whose output, for a log target, is log(prediction + offset)."""
    link, machine = predictor.decision.log_link, predictor.machine
    if link is None:
        return predictor
    return replace(
        predictor,
        machine=replace(machine, biases=machine.biases + np.log(link.factor)),
        decision=replace(predictor.decision, log_link=replace(link, factor=1.0)),
    )


def _check_size(value_count: int, max_values: float, by: GroupBy) -> None:
    if value_count > max_values:
        hint = "split by view" if by == "kernel" else "keep the largest of each row with `top`"
        message = f"The explanations exceed {max_values:,} values. Send fewer rows, or {hint}."
        raise InputError(message, "too_large")


def _find_top_support_vectors(
    margin: Margin, X: Matrix, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the influences of the top `count` support vectors for each row."""
    indices, influences = np.full((X.shape[0], count), -1), np.zeros((X.shape[0], count))
    if count:
        coefficients = margin.machine.coefficients.toarray()
        values = compute_similarities(margin.combined_kernel, X) * coefficients
        columns = find_top_k_columns(values, count)
        order = np.argsort(-np.abs(np.take_along_axis(values, columns, 1)), 1, kind="stable")
        columns = np.take_along_axis(columns, order, 1)
        indices[:, : columns.shape[1]] = margin.support_indices[columns]
        influences[:, : columns.shape[1]] = np.take_along_axis(values, columns, 1)
    return indices, influences
