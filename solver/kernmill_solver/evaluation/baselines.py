"""Simpler models to compare a model with, each selected and fitted on training rows only."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.model.catalog import KernelCatalog
from kernmill_solver.model.decision import EncodedPrediction
from kernmill_solver.model_selection.fitting import SEARCH_PROGRESS, FitResult, fit_best_candidate
from kernmill_solver.model_selection.hyperparameters import SearchResult
from kernmill_solver.model_selection.search import search_hyperparameters
from kernmill_solver.spec import JobSpec, KernelSpec, SearchSpec
from kernmill_solver.targets.targets import Targets
from kernmill_solver.training_data.training_set import TrainingSet

_MAX_CANDIDATE_VIEWS = 8

VariantFitter = Callable[[dict[str, Any], list[KernelSpec]], FitResult]
"""Maps `(spec_updates, kernels)` to a model that is searched and fitted on the same rows."""


def predict_constant(training_targets: Targets, n_rows: int) -> EncodedPrediction:
    """Predict the mean target, or the most frequent class with the priors as probabilities."""
    weights = training_targets.weights
    if training_targets.task == "regression":
        mean = np.full(n_rows, np.average(training_targets.values, weights=weights))
        return EncodedPrediction(mean, mean)
    priors = np.tile(training_targets.sum_weights_by_class() / weights.sum(), (n_rows, 1))
    return EncodedPrediction(priors.argmax(axis=1), priors, priors)


def fit_uniform_weights(fit_variant: VariantFitter, spec: JobSpec, mkl_fit: FitResult) -> FitResult:
    """Fit the kernels of `mkl_fit` with all weights fixed at 1, which is p = ∞."""
    spec_updates = _build_spec_updates(spec) | {"p": math.inf}
    return fit_variant(spec_updates, mkl_fit.search_result.best.kernels)


def fit_best_single_view(
    training_set: TrainingSet,
    search_result: SearchResult,
    mkl_fit: FitResult,
    context: ExecutionContext,
    time_fraction: float,
) -> FitResult:
    """Fit the best single view of `mkl_fit`, or its best single kernel if it has only one view.

    Parameters
    ----------
    training_set : TrainingSet
    search_result : SearchResult
        The model's own search. If that has tuned single kernels, its best one is used.
    mkl_fit : FitResult
    context : ExecutionContext
    time_fraction : float
        The fraction of the remaining time that a further search may use.

    Returns
    -------
    FitResult
    """
    spec = training_set.spec
    baseline_set = training_set.with_spec(**_build_spec_updates(spec))
    is_search_automatic = spec.C is None and spec.rho is None and not spec.search.has_grid
    if search_result.best_single_kernel is not None and is_search_automatic:
        baseline_search = SearchResult(search_result.best_single_kernel)
    else:
        mkl = mkl_fit.search_result.best
        baseline_set = baseline_set.with_spec(p=mkl.p, normalize=mkl.normalize)
        views = _select_top_views(mkl_fit.catalog)
        search_context = context.with_progress(0, SEARCH_PROGRESS, "search")
        search_context = search_context.with_time_fraction(time_fraction)
        baseline_search = search_hyperparameters(baseline_set, views, search_context)
    return fit_best_candidate(baseline_set, baseline_search, context)


def _build_spec_updates(spec: JobSpec) -> dict[str, Any]:
    """Give a baseline its own search, because the best `C` depends on the kernels."""
    uses_probabilities = METRICS[str(spec.search.metric)].uses_probabilities
    return {
        "C": None,
        "rho": None,
        "solver": "auto",
        "search": SearchSpec(folds=spec.search.folds, metric=spec.search.metric),
        "probability": spec.probability and (uses_probabilities or bool(spec.decision_threshold)),
    }


def _select_top_views(catalog: KernelCatalog) -> list[list[KernelSpec]]:
    """Return the kernels of the views with the largest weight shares, largest first."""
    kernels_by_view: dict[object, list[KernelSpec]] = defaultdict(list)
    share_by_view: Counter[object] = Counter()
    keys = np.stack([catalog.arrays["request"], catalog.arrays["column_set"]], axis=1)
    _, first_indices, key_indices = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    for index, share in zip(first_indices, np.bincount(key_indices, catalog.shares), strict=True):
        kernel, columns = catalog.kernels[keys[index, 0]], catalog.get_kernel(index).columns
        view = (kernel.type == "precomputed", kernel.dataset, str(columns))
        updates = {**kernel.parameters, "columns": columns}
        kernels_by_view[view].append(kernel.model_copy(update=updates))
        share_by_view[view] += share
    if len(kernels_by_view) == 1:
        return [
            [catalog.get_kernel(index)]
            for index in catalog.indices_by_weight[:_MAX_CANDIDATE_VIEWS]
        ]
    return [kernels_by_view[view] for view, _ in share_by_view.most_common(_MAX_CANDIDATE_VIEWS)]
