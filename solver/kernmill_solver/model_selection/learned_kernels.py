"""Learns the column scales of a spec's kernels from a training set, and writes them as specs."""

from typing import Any

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.serialization import register_serializable
from kernmill_solver.distributed.subtasks import SubtaskDefinition, run_subtask
from kernmill_solver.model_selection.splits import sample_stratified_rows
from kernmill_solver.optimize.scales.batch_kernel import FAMILIES, KernelParameters
from kernmill_solver.optimize.scales.batches import BATCH_SIZE
from kernmill_solver.optimize.scales.features import CompactFeatures
from kernmill_solver.optimize.scales.learner import ScaleLearner
from kernmill_solver.spec import KernelSpec
from kernmill_solver.training_data.training_set import TrainingSet

# Batches are drawn from a sample of at most this many rows and dense cells.
_MAX_POOL_ROWS = 20_000
MAX_POOL_CELLS = 10_000_000
_SIGNIFICANT_DIGITS = 4

register_serializable(KernelParameters)


def learn_parameters(
    training_set: TrainingSet,
    kernels: list[KernelSpec],
    rows: np.ndarray,
    context: ExecutionContext,
) -> KernelParameters:
    """Learn the parameters of the sum of `kernels` from `rows`, stopping at the deadline."""
    job, features, seed = training_set.job, training_set.features, training_set.spec.seed
    assert features.encoder is not None
    names, owners = features.encoded_names, features.source_feature_indices
    documents = [names.index(name) for name in features.encoder.document_features]
    columns = np.flatnonzero(owners < len(names))
    n_dense_columns = max(1, int(np.count_nonzero(~np.isin(owners[columns], documents))))
    n_pool_rows = int(np.clip(MAX_POOL_CELLS // n_dense_columns, BATCH_SIZE, _MAX_POOL_ROWS))
    targets = training_set.fit_targets.take(rows)
    if len(rows) > n_pool_rows:
        min_per_class = n_pool_rows // (4 * max(1, targets.n_classes)) + 1
        sample = sample_stratified_rows(targets, n_pool_rows, min_per_class, seed)
        rows, targets = rows[sample], targets.take(sample)
    values = targets.values
    if targets.task == "regression":
        values = (values - values.mean()) / targets.compute_scale()
    learner = ScaleLearner(
        CompactFeatures.from_matrix(
            training_set.X[rows][:, columns], owners[columns], len(names), documents
        ),
        [kernel.family for kernel in kernels],
        np.array([_find_read_features(kernel, names, job.views) for kernel in kernels]),
        values,
        targets.task == "classification",
        targets.weights / targets.weights.mean(),
        seed,
    )

    is_large = len(job.data.targets) > job.config.max_screened_rows and len(rows) > 4 * BATCH_SIZE
    refine = is_large and any(FAMILIES[kernel.family].is_exponential for kernel in kernels)

    def should_stop(fraction: float) -> bool:
        context.report_progress(fraction)
        return context.is_expired

    return learner.learn_parameters(should_stop, refine)


def learn_on_all_rows(
    training_set: TrainingSet, kernels: list[KernelSpec], context: ExecutionContext
) -> KernelParameters:
    """Run `learn_parameters` on all rows of `training_set`, as a subtask."""
    rows = np.arange(len(training_set.targets))
    definition: SubtaskDefinition[list[KernelSpec], KernelParameters] = SubtaskDefinition(
        "column scales",
        lambda specs, subtask_context: learn_parameters(training_set, specs, rows, subtask_context),
    )
    return run_subtask(definition, kernels, context)


def omits_varying_feature(training_set: TrainingSet, parameters: KernelParameters) -> bool:
    """Return whether a feature that varies in `training_set` has the scale 0 in every kernel."""
    omitted = np.flatnonzero(~parameters.scales.any(axis=0))
    columns = np.flatnonzero(np.isin(training_set.features.source_feature_indices, omitted))
    X = training_set.X[:, columns]
    return bool((X[1:] != X[:-1]).sum())


def resolve_learned_scales(
    training_set: TrainingSet, kernels: list[KernelSpec], context: ExecutionContext
) -> list[KernelSpec]:
    """Replace each `"scales": "learned"` with a map. Those kernels are learned as one sum."""
    learned = [kernel for kernel in kernels if kernel.scales == "learned"]
    if not learned:
        return kernels
    scales = iter(learn_on_all_rows(training_set, learned, context).scales)
    names = training_set.features.encoded_names
    return [
        _with_scales(kernel, names, next(scales)) if kernel.scales == "learned" else kernel
        for kernel in kernels
    ]


def build_weighted_kernels(
    kernels: list[KernelSpec], names: list[str], parameters: KernelParameters
) -> list[KernelSpec]:
    """Return `kernels` with the learned scales and weights, without those that read no feature."""
    weighted = [
        _with_scales(kernel, names, scales).model_copy(update={"weight": round_parameter(weight)})
        for kernel, scales, weight in zip(
            kernels, parameters.scales, parameters.weights, strict=True
        )
    ]
    is_used = parameters.scales.any(axis=1)
    return [weighted[index] for index in np.flatnonzero(is_used)] or weighted[-1:]


def round_parameter(value: float) -> float:
    """Round a learned value to the digits that matter, within the range that a spec accepts."""
    return float(f"{min(max(value, 1e-100), 1e100):.{_SIGNIFICANT_DIGITS}g}") if value else 0.0


def _with_scales(kernel: KernelSpec, names: list[str], scales: np.ndarray) -> KernelSpec:
    updates: dict[str, Any] = {}
    if FAMILIES[kernel.family].is_exponential:
        # The scales are learned for gamma = 1.
        updates["gamma"] = kernel.gamma if isinstance(kernel.gamma, float | int) else 1.0
        scales = scales / updates["gamma"]
    updates["scales"] = dict(zip(names, map(round_parameter, scales.tolist()), strict=True))
    return kernel.model_copy(update=updates)


def _find_read_features(
    kernel: KernelSpec, names: list[str], views: dict[str, list[str]]
) -> list[bool]:
    columns = kernel.columns
    selected = set(views.get(columns, names) if isinstance(columns, str) else columns)
    return [name in selected for name in names]
