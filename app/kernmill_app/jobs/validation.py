"""Validates a training job against its data and the server's limits, before it is queued."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Engine

from kernmill_app.core.settings import Settings
from kernmill_app.core.subprocesses import run_in_subprocess
from kernmill_app.store.db.engine import open_database
from kernmill_app.store.repositories import aliases, datasets, models
from kernmill_app.store.table_cache import TableCache
from kernmill_solver.common.errors import InputError
from kernmill_solver.common.threads import count_available_cpus
from kernmill_solver.evaluation.leakage import check_disjoint_ids
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.pipeline.memory_estimate import IDLE_BYTES, estimate_memory
from kernmill_solver.pipeline.validation import check_job
from kernmill_solver.spec import JobSpec, check_size, select_normalization
from kernmill_solver.tables import Table
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.training_data.loss_selection import MARGIN_LOSS_BY_TASK
from kernmill_solver.training_data.resolved_job import ResolvedJob, resolve_job
from kernmill_solver.training_data.views import TableLoader


class JobValidation(NamedTuple):
    """The result of `validate_job`.

    Attributes
    ----------
    report : dict or None
        The response of a dry run, if `build_report` was set.
    alias_move_id : str or None
        The id of the latest move of `promote.alias`.
    """

    report: dict[str, Any] | None
    alias_move_id: str | None


def validate_job(
    engine: Engine,
    tables: TableCache,
    settings: Settings,
    spec: JobSpec,
    hashes: dict[str, str],
    build_report: bool,
) -> JobValidation:
    """Raise every `InputError` of `spec` that can be detected without training.

    `hashes` maps the id of each dataset in `spec` to its SHA-256. Large datasets are loaded in a
    subprocess, and not through `tables`.
    """
    check_size(
        spec, settings.job_limits, sum(kernel.variant_count for kernel in spec.kernels or [])
    )
    stored_bytes = datasets.get_total_size(engine, list(hashes))
    if stored_bytes > _get_memory_limit(settings):
        raise _make_memory_error("over", IDLE_BYTES + stored_bytes, settings)
    if stored_bytes > datasets.MAX_IN_PROCESS_BYTES:
        return run_in_subprocess(_validate_in_subprocess, settings, spec, hashes, build_report)
    return _validate_with_loader(engine, cache(tables.load), settings, spec, hashes, build_report)


def _validate_in_subprocess(settings: Settings, *args: Any) -> JobValidation:
    engine = open_database(settings)

    def load_table(dataset_id: str) -> Table:
        return datasets.load_table(engine, dataset_id, memory_mapped=True)

    try:
        return _validate_with_loader(engine, cache(load_table), settings, *args)
    finally:
        engine.dispose()


def _validate_with_loader(
    engine: Engine,
    load_table: TableLoader,
    settings: Settings,
    spec: JobSpec,
    hashes: dict[str, str],
    build_report: bool,
) -> JobValidation:
    alias_move_id = _check_promotion(engine, load_table, spec, hashes)
    resolved_job = resolve_job(spec, load_table, limits=settings.job_limits)
    table_bytes = sum(load_table(dataset_id).nbytes for dataset_id in hashes)
    thread_count = settings.threads or count_available_cpus()
    estimate_bytes = estimate_memory(resolved_job, table_bytes, thread_count)
    if estimate_bytes > _get_memory_limit(settings):
        raise _make_memory_error("about", estimate_bytes, settings)
    check_job(resolved_job, load_table)
    _check_min_value(resolved_job.spec)
    if not build_report:
        return JobValidation(None, alias_move_id)
    memory = {"estimate_bytes": estimate_bytes, "limit_bytes": _get_memory_limit(settings)}
    return JobValidation(_build_report(resolved_job) | {"memory": memory}, alias_move_id)


def _build_report(resolved_job: ResolvedJob) -> dict[str, Any]:
    spec = resolved_job.spec
    spec_json = spec.model_dump(exclude={"kernels"})
    spec_json["kernels"] = spec.kernels and [kernel.to_resolved_json() for kernel in spec.kernels]
    n_kernels = max(map(resolved_job.count_kernels, resolved_job.list_kernel_options()))
    if spec.kernels:
        spec_json["normalize"] = select_normalization(spec, spec.kernels, n_kernels)
        spec_json["loss"] = spec.loss or MARGIN_LOSS_BY_TASK.get(str(spec.task))
        spec_json["centers"] = spec.centers or "all"
    return {
        "spec": spec_json,
        "rows": resolved_job.data.table.n_rows,
        "features": len(resolved_job.feature_names),
        "classes": resolved_job.data.labels if spec.task == "classification" else None,
        "kernels": n_kernels,
        "warnings": resolved_job.warnings,
    }


def _get_memory_limit(settings: Settings) -> int:
    return settings.max_job_memory_bytes or _read_machine_memory()


@cache
def _read_machine_memory() -> int:
    """Return the physical memory in bytes, or the cgroup's limit if that is lower."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # No such controller, or a quota of "max".
            memory_bytes = min(memory_bytes, int(Path("/sys/fs/cgroup", name).read_text()))
    return memory_bytes


def _make_memory_error(qualifier: str, required_bytes: int, settings: Settings) -> InputError:
    return InputError(
        f"This job needs {qualifier} {required_bytes >> 20:,} MiB of memory, and the limit is "
        f"{_get_memory_limit(settings) >> 20:,} MiB. Use fewer rows, columns or kernels, or if the "
        "workers have more, set KERNMILL_MAX_JOB_MEMORY_BYTES.",
        "too_much_memory",
    )


def _check_promotion(
    engine: Engine, load_table: TableLoader, spec: JobSpec, hashes: dict[str, str]
) -> str | None:
    """Reject a holdout that either model was trained on. Return the alias's latest move id."""
    if spec.promote is None:
        return None
    aliases.check_alias_name(spec.promote.alias, "promote.alias")
    last_move_id = aliases.get_last_move_id(engine, spec.promote.alias)
    new_hashes = [hashes[dataset_id] for dataset_id in spec.list_training_dataset_ids()]
    training_hashes_by_model = {"the new model": new_hashes}
    alias = aliases.find_alias(engine, spec.promote.alias)
    if alias is not None:
        model_row = models.get_model(engine, alias["name"])
        description = f"the current model, {model_row['id']},"
        training_hashes_by_model[description] = model_row["lineage"]["datasets"].values()
        if model_row["summary"]["spec"]["id"]:
            model, holdout = models.load_model(engine, model_row), load_table(spec.promote.dataset)
            check_disjoint_ids(
                holdout,
                model.spec,
                model.id_hashes,
                model.metadata.last_time,
                description,
                "promote.dataset",
            )
    for description, training_hashes in training_hashes_by_model.items():
        if hashes[spec.promote.dataset] in training_hashes:
            raise InputError(
                f"promote.dataset: {description} is trained on this same file. Hold out rows that "
                "neither model has trained on.",
                "holdout_leak",
                "promote.dataset",
            )
    return last_move_id


def _check_min_value(resolved_spec: JobSpec) -> None:
    """Reject a `promote.min_value` that no model could meet, such as a percentage."""
    promote = resolved_spec.promote
    if promote is None or promote.min_value is None:
        return
    metric = METRICS[str(promote.metric or resolved_spec.search.metric)]
    if metric.sign > 0 and promote.min_value > 1:
        raise make_spec_error("promote.min_value", f"{metric.name} is never greater than 1.")
    if metric.sign < 0 and promote.min_value < 0:
        raise make_spec_error("promote.min_value", f"{metric.name} is never less than 0.")
