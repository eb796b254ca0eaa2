"""Checks of a job against its data, which run before the job is queued."""

import numpy as np

from kernmill_solver.evaluation.leakage import check_disjoint_ids
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.model_selection.hyperparameters import has_fixed_hyperparameters
from kernmill_solver.model_selection.splits import make_job_splits
from kernmill_solver.preprocessing.encoder import check_scale
from kernmill_solver.preprocessing.hashing import hash_strings
from kernmill_solver.spec import HeldOut
from kernmill_solver.targets.labeled_table import LabeledTable, read_holdout_targets, read_row_ids
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.targets.time_order import find_last_time
from kernmill_solver.training_data.kernel_builder import check_scale_columns
from kernmill_solver.training_data.resolved_job import ResolvedJob
from kernmill_solver.training_data.training_set import TrainingSet
from kernmill_solver.training_data.unparsed_cells import describe_unparsed_cells
from kernmill_solver.training_data.views import TableLoader, align_holdout


def check_job(job: ResolvedJob, load_table: TableLoader) -> None:
    """Raise an `InputError` that names the spec field if the job cannot be trained or gated."""
    spec = job.spec
    check_splits_and_metric(job)
    check_scale(job.data.table, job.feature_names, spec.scale)
    check_scale_columns(job)
    _check_kernel_input(job)
    if isinstance(spec.evaluate, HeldOut):
        load_holdout(job, spec.evaluate.dataset, load_table, "evaluate.dataset")
    if spec.promote is not None:
        holdout = load_holdout(job, spec.promote.dataset, load_table, "promote.dataset")
        metric = METRICS[str(spec.promote.metric or spec.search.metric)]
        metric.check_defined(holdout.targets, spec.probability, "promote.metric")


def check_splits_and_metric(job: ResolvedJob) -> None:
    """Raise an `InputError` if the rows cannot be split, or the metric is undefined on them."""
    spec, targets = job.spec, job.data.targets
    needs_splits = spec.evaluate == "cv" or spec.probability or not has_fixed_hyperparameters(spec)
    if needs_splits and targets.groups is not None and targets.groups.max() == 0:
        message = "splitting needs at least two groups, and all rows are in the same group."
        raise make_spec_error("group", message)
    if spec.search.metric is None:
        return
    metric = METRICS[spec.search.metric]
    metric.check_defined(targets, spec.probability, "search.metric")
    if needs_splits and metric.needs_distinct_targets:
        splits = make_job_splits(targets, spec)
        if splits:
            scored_targets = targets.take(np.concatenate([held_out for _, held_out in splits]))
            metric.check_defined(scored_targets, spec.probability, "search.metric")


def load_holdout(
    job: ResolvedJob, dataset: str, load_table: TableLoader, field: str
) -> LabeledTable:
    """Load the held-out `dataset`, and check that it shares no id with the training rows."""
    spec = job.spec
    if dataset == spec.dataset:
        raise make_spec_error(field, "the model trains on this dataset. Hold out other rows.")
    uploaded = load_table(dataset)
    table, _, view_warnings = align_holdout(
        uploaded, spec, job.build_prediction_schema(), load_table, field
    )
    last_time = find_last_time(job.data.table, spec)
    check_disjoint_ids(table, spec, hash_training_ids(job), last_time, "the model", field)
    holdout = read_holdout_targets(table, spec, job.data.labels, field)
    unparsed = describe_unparsed_cells(uploaded.schema, [*job.feature_names, spec.target or ""])
    holdout.warnings.extend(f"Held-out data: {warning}" for warning in view_warnings + unparsed)
    return holdout


def hash_training_ids(job: ResolvedJob) -> np.ndarray:
    """Return the hashes of the training rows' ids, which reveal overlap with held-out data."""
    ids = read_row_ids(job.data.table, job.spec.id)
    return hash_strings(row_id for row_id in ids if row_id is not None)


def _check_kernel_input(job: ResolvedJob) -> None:
    """Build the kernels that can reject their input, since building them validates it."""
    kernels = job.spec.kernels or []
    needs_trace = bool(job.gram_columns) and job.spec.normalize == "trace"
    if needs_trace or any(kernel.formula.requires_non_negative for kernel in kernels):
        builder = TrainingSet.from_job(job).kernel_builder
        builder.build_bank(kernels, "trace" if needs_trace else "none")
