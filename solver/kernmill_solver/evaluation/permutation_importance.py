"""Permutation importance [1]: the drop in a held-out score when one column is permuted.

The predictions for one permutation are stored as a matrix of records, one per prediction:

    permuted column (−1 for none) | row index | predicted value | scores | probabilities, if any

A row that the permutation of a column leaves unchanged has no record for that column, so the cost
for sparse data is proportional to the non-zero entries. The columns of a view are permuted
together, and its records have the view's index in place of a column's.

References
----------
[1] L. Breiman, "Random forests", Machine Learning 45, 2001.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy import sparse

from kernmill_solver.common.progress import ProgressCallback
from kernmill_solver.common.types import Matrix
from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.explain.term_groups import is_additive
from kernmill_solver.kernels.definitions import as_matrix
from kernmill_solver.metrics.metric import Metric, MetricEstimate
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.model.explanation_data import PermutationImportance
from kernmill_solver.model.model import Model
from kernmill_solver.model.predictor import Predictor
from kernmill_solver.model_selection.hyperparameters import (
    Hyperparameters,
    has_fixed_hyperparameters,
)
from kernmill_solver.tables import Table
from kernmill_solver.targets.labeled_table import LabeledTable, read_holdout_targets
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.targets.targets import Targets
from kernmill_solver.training_data.resolved_job import ResolvedJob
from kernmill_solver.training_data.views import TableLoader, align_to_training_schema

_COLUMN_FIELD, _ROW_FIELD, _PREDICTED_FIELD, _SCORES_FIELD = range(4)
_UNPERMUTED = -1

_MIN_ROWS = 100
_MAX_ROWS = 5_000
_MAX_VALUES = 2**22
_MAX_BATCH_ROWS = 8192
# Limits for a spec that does not set `importance`. The prediction budget is at least the job's row
# count, and is multiplied for a job with a search, which makes far more fits.
_DEFAULT_MAX_ROWS = 1_000
_DEFAULT_PREDICTION_BUDGET = 5_000
_SEARCH_BUDGET_FACTOR = 4
# A job with views measures its columns beyond that budget, up to this many predicted cells.
_MAX_VIEW_JOB_CELLS = 2**30
_VIEW_REPEATS = 5


def read_importance_inputs(
    model: Model, table: Table, metric: str | None, load_table: TableLoader | None
) -> tuple[LabeledTable, Metric]:
    """Validate the arguments of `compute_permutation_importance`, without predicting any row."""
    if metric is not None and metric not in METRICS:
        raise make_spec_error("metric", f"it must be one of {', '.join(METRICS)}.")
    spec = model.spec
    table = align_to_training_schema(table, spec, model.schema, load_table, "dataset")
    data = read_holdout_targets(table, spec, model.metadata.labels, "dataset")
    selected_metric = METRICS[metric or spec.search.metric or "inlier_rate"]
    selected_metric.check_defined(data.targets, spec.probability, "metric")
    return data, selected_metric


def compute_permutation_importance(
    model: Model,
    table: Table,
    metric: str | None = None,
    repeats: int = 3,
    load_table: TableLoader | None = None,
    monitor: ProgressCallback | None = None,
) -> PermutationImportance:
    """Measure the importance of each of a model's columns on labeled data.

    Parameters
    ----------
    model : Model
    table : Table
        Rows with the target column. At most 5,000 are sampled.
    metric : str, optional
        By default, the model's search metric.
    repeats : int
        The number of permutations to average.
    load_table : callable, optional
        Loads the model's joined views.
    monitor : callable, optional
        Called before each batch of predictions, and cancels by raising.

    Returns
    -------
    PermutationImportance
    """
    if repeats < 1:
        raise make_spec_error("repeats", "it must be at least 1.")
    spec, predictor = model.spec, model.predictor
    data, selected_metric = read_importance_inputs(model, table, metric, load_table)
    X, _ = predictor.features.transform(data.table)
    rng, n_rows = np.random.default_rng(spec.seed), _compute_max_rows(predictor, X)
    rows = np.sort(rng.permutation(X.shape[0])[:n_rows])
    selected_metric.check_defined(data.targets.take(rows), spec.probability, "metric")
    context, permutations = ExecutionContext(monitor), []
    for _ in range(repeats):
        records = _predict_permuted(predictor, X[rows], rows, n_rows, rng, context)
        assert records is not None  # The context has no deadline.
        permutations.append(records)
    n_columns, views = len(predictor.features.column_names), model.explanation_data.views
    importance = _summarize_permutations(
        n_columns, data.targets, permutations, selected_metric, context
    )
    if not views:
        return importance
    view_records = _predict_permuted_views(predictor, views.values(), X[rows], rows, rng, context)
    assert view_records is not None
    view_importance = _summarize_permutations(
        len(views), data.targets, list(view_records), selected_metric, context
    )
    return replace(importance, views=view_importance)


def predict_fold_permutation(
    job: ResolvedJob,
    final_hyperparameters: Hyperparameters,
    predictor: Predictor,
    X_test: Matrix,
    rows: np.ndarray,
    n_scored_rows: int,
    context: ExecutionContext,
) -> np.ndarray | None:
    """Predict one fold's held-out rows under a permutation of each column.

    Parameters
    ----------
    job : ResolvedJob
    final_hyperparameters : Hyperparameters
        Those of the final model, which may differ from the fold's.
    predictor : Predictor
        The fold's model.
    X_test : ndarray or sparse matrix of shape (n_rows, n_columns)
    rows : ndarray of shape (n_rows,)
        The indices of the rows of `X_test` in the scored data.
    n_scored_rows : int
        The number of held-out rows in all folds.
    context : ExecutionContext

    Returns
    -------
    ndarray or None
        The records. None if importance is disabled or the deadline passed, or if it was not
        requested and the model is additive or the cost exceeds the default budget.
    """
    spec = job.spec
    if spec.kernels:
        additive = is_additive(predictor.machine.table, predictor.features.source_feature_indices)
    else:
        additive = all(kernel.type == "stump" for kernel in final_hyperparameters.kernels)
    if spec.importance is False or (additive and not (spec.importance or job.view_groups)):
        return None
    total_rows = _compute_max_rows(predictor, X_test)
    if not spec.importance:
        budget = max(_DEFAULT_PREDICTION_BUDGET, len(job.data.targets))
        if not has_fixed_hyperparameters(spec):
            budget *= _SEARCH_BUDGET_FACTOR
        n_columns = len(predictor.features.column_names)
        min_rows = min(_MIN_ROWS, n_scored_rows)
        if job.view_groups and min_rows * n_columns * X_test.shape[1] <= _MAX_VIEW_JOB_CELLS:
            budget = max(budget, min_rows * n_columns)
        total_rows = min(total_rows, _DEFAULT_MAX_ROWS, budget // n_columns)
        if total_rows < min_rows:
            return None
    n_rows = -(-total_rows * len(rows) // n_scored_rows)  # This fold's share, rounded up.
    rng = np.random.default_rng(spec.seed)
    return _predict_permuted(predictor, X_test, rows, n_rows, rng, context)


def find_view_indices(job: ResolvedJob) -> dict[str, list[int]]:
    """Return the indices in `job.feature_names` of each of `job.view_groups`."""
    if not job.view_groups:
        return {}
    indices = {name: index for index, name in enumerate(job.feature_names)}
    return {view: [indices[name] for name in names] for view, names in job.view_groups.items()}


def predict_fold_view_permutations(
    job: ResolvedJob,
    predictor: Predictor,
    X_test: Matrix,
    rows: np.ndarray,
    n_scored_rows: int,
    context: ExecutionContext,
) -> np.ndarray | None:
    """Like `predict_fold_permutation`, for views. The first axis indexes the permutations."""
    if job.spec.importance is False or not job.view_groups:
        return None
    rng = np.random.default_rng(job.spec.seed)
    sample = rng.permutation(len(rows))[: -(-_DEFAULT_MAX_ROWS * len(rows) // n_scored_rows)]
    views = find_view_indices(job).values()
    return _predict_permuted_views(predictor, views, X_test[sample], rows[sample], rng, context)


def combine_fold_permutations(
    n_groups: int, y_true: Targets, fold_records: list[np.ndarray | None], metric_name: str
) -> PermutationImportance | None:
    """Compute the importance of `n_groups` columns or views, by another metric if need be."""
    available = [np.array(records, ndmin=3) for records in fold_records if records is not None]
    if not available:
        return None
    permutations = list(np.concatenate(available, axis=1))
    records = permutations[0]
    rows = records[records[:, _COLUMN_FIELD] == _UNPERMUTED, _ROW_FIELD].astype(np.intp)
    sampled_targets = y_true.take(rows)
    preferences: list[Metric] = [METRICS[metric_name], *METRICS.values()]
    defined = [
        metric for metric in preferences if not metric.find_undefined_reason(sampled_targets)
    ]
    return _summarize_permutations(n_groups, y_true, permutations, defined[0], ExecutionContext())


def _compute_max_rows(predictor: Predictor, X: Matrix) -> int:
    """Return the number of rows whose records fit in the memory limit."""
    records_per_row = min(len(predictor.features.column_names), 1 + 2 * X.size // X.shape[0])
    values_per_row = records_per_row * max(2, predictor.decision.n_classes)
    return min(_MAX_ROWS, max(_MIN_ROWS, _MAX_VALUES // values_per_row))


def _predict_permuted(
    predictor: Predictor,
    X: Matrix,
    rows: np.ndarray,
    n_rows: int,
    rng: np.random.Generator,
    context: ExecutionContext,
) -> np.ndarray | None:
    """Return the records of `n_rows` rows under a random cyclic permutation, or None on timeout."""
    order = rng.permutation(len(rows))
    X_sample, rows = X[order[:n_rows]], rows[order[:n_rows]]
    differences = sparse.coo_array(X[np.roll(order, -1)[:n_rows]] - X_sample)
    # One record for each (table column, row) pair that changes. A column may encode to several.
    pair_keys = (
        predictor.features.source_feature_indices[differences.col] * len(rows) + differences.row
    )
    pair_keys, record_indices = np.unique(pair_keys, return_inverse=True)
    columns, sample_indices = np.divmod(pair_keys, len(rows))
    deltas = sparse.csr_array(
        (differences.data, (record_indices, differences.col)), (len(pair_keys), X.shape[1])
    )
    batches = [
        _build_records(np.full(len(rows), _UNPERMUTED), rows, predictor.predict_encoded(X_sample))
    ]
    batch_size = max(1, min(_MAX_BATCH_ROWS, _MAX_VALUES * len(rows) // max(1, X_sample.size)))
    for start in range(0, len(pair_keys), batch_size):
        context.report_progress()
        if context.is_expired:
            return None
        batch = slice(start, start + batch_size)
        y_pred = predictor.predict_encoded(X_sample[sample_indices[batch]] + deltas[batch])
        batches.append(_build_records(columns[batch], rows[sample_indices[batch]], y_pred))
    return np.concatenate(batches)


def _predict_permuted_views(
    predictor: Predictor,
    views: Collection[list[int]],
    X: Matrix,
    rows: np.ndarray,
    rng: np.random.Generator,
    context: ExecutionContext,
) -> np.ndarray | None:
    """Return the records of several permutations of each view's features, or None on timeout."""
    owners = predictor.features.source_feature_indices
    masks = [sparse.diags_array(np.isin(owners, view).astype(float)) for view in views]
    unpermuted = _build_records(np.full(len(rows), _UNPERMUTED), rows, predictor.predict_encoded(X))
    permutations = []
    for _ in range(_VIEW_REPEATS):
        order, batches = rng.permutation(len(rows)), [unpermuted]
        differences = X[np.roll(order, -1)[np.argsort(order)]] - X
        for index, mask in enumerate(masks):
            context.report_progress()
            if context.is_expired:
                return None
            y_pred = predictor.predict_encoded(as_matrix(X + differences @ mask))
            batches.append(_build_records(np.full(len(rows), index), rows, y_pred))
        permutations.append(np.concatenate(batches))
    return np.stack(permutations)


def _build_records(columns: np.ndarray, rows: np.ndarray, y_pred: EncodedPrediction) -> np.ndarray:
    probabilities = [] if y_pred.probabilities is None else [y_pred.probabilities]
    return np.column_stack([columns, rows, y_pred.predicted, y_pred.scores, *probabilities])


def _extract_predictions(records: np.ndarray, y_true: Targets) -> EncodedPrediction:
    predicted = records[:, _PREDICTED_FIELD]
    if y_true.task != "regression":
        predicted = predicted.astype(np.intp)
    if y_true.n_classes > 2:
        scores_end = _SCORES_FIELD + y_true.n_classes
        scores = records[:, _SCORES_FIELD:scores_end]
    else:
        scores_end = _SCORES_FIELD + 1
        scores = records[:, _SCORES_FIELD]
    probabilities = records[:, scores_end:] if records.shape[1] > scores_end else None
    return EncodedPrediction(predicted, scores, probabilities)


def _summarize_permutations(
    n_columns: int,
    y_true: Targets,
    permutations: list[np.ndarray],
    metric: Metric,
    context: ExecutionContext,
) -> PermutationImportance:
    """Average over `permutations`, each of which holds the records of the same rows."""
    n_repeats = len(permutations)
    permutations = [
        records[np.lexsort((records[:, _ROW_FIELD], records[:, _COLUMN_FIELD]))]
        for records in permutations
    ]
    column_offsets = [
        np.searchsorted(records[:, _COLUMN_FIELD], np.arange(n_columns + 1))
        for records in permutations
    ]
    unpermuted = permutations[0][: column_offsets[0][0]]
    rows = unpermuted[:, _ROW_FIELD]
    y_true = y_true.take(rows.astype(np.intp))
    reference_pred = _extract_predictions(unpermuted, y_true)
    reference = metric.compute_estimate(y_true, reference_pred)
    # For each column: the drop in the metric, its interval, and the mean absolute score change.
    statistics = np.zeros((n_columns, 4))
    for column in np.flatnonzero(np.any(np.diff(column_offsets), axis=0)):
        context.report_progress()
        estimates, score_changes = [], []
        for records, offsets in zip(permutations, column_offsets, strict=True):
            changed, merged = records[offsets[column] : offsets[column + 1]], unpermuted.copy()
            merged[np.searchsorted(rows, changed[:, _ROW_FIELD])] = changed
            y_pred = _extract_predictions(merged, y_true)
            estimates.append(metric.compute_estimate(y_true, y_pred))
            score_changes.append(np.abs(y_pred.scores - reference_pred.scores).mean())
        value = sum(estimate.value for estimate in estimates) / n_repeats
        influence = np.mean([estimate.influence for estimate in estimates], axis=0)
        drop = reference.compare_with(MetricEstimate(metric, value, influence))
        statistics[column] = drop.difference, *drop.interval, sum(score_changes) / n_repeats
    return PermutationImportance(metric.name, len(unpermuted), statistics)
