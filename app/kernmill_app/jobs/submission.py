"""Job submission, and dry runs that validate a spec without submitting it."""

import math
import threading
from collections.abc import Collection, Mapping
from typing import Any

from rq import Queue
from sqlalchemy import Engine, RowMapping, func, select

from kernmill_app.core.errors import TooManyRequests
from kernmill_app.core.settings import Settings
from kernmill_app.jobs import dispatch, lifecycle
from kernmill_app.jobs.lifecycle import JobKind
from kernmill_app.jobs.validation import validate_job
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import jobs
from kernmill_app.store.repositories import datasets
from kernmill_app.store.repositories.keys import Caller
from kernmill_app.store.table_cache import TableCache
from kernmill_solver.common.errors import InputError
from kernmill_solver.spec import JobSpec, parse_spec

# Makes the queue limit check and the insert atomic within one process.
_admission_lock = threading.Lock()


def submit_job(
    engine: Engine,
    queue: Queue | None,
    tables: TableCache,
    settings: Settings,
    document: Any,
    caller: Caller,
    idempotency_key: str | None,
) -> RowMapping:
    """Validate and enqueue a training job.

    Parameters
    ----------
    engine : Engine
    queue : Queue or None
        None if there is no Redis, in which case workers read the database.
    tables : object
        The cache from which datasets are loaded.
    settings : Settings
    document : object
        The job spec, as parsed JSON.
    caller : Caller
    idempotency_key : str or None
        If `caller` has already used this key, that job is returned and none is created.

    Returns
    -------
    RowMapping
        The job's row.
    """
    spec = parse_spec(document)
    if idempotency_key:
        job = lifecycle.find_idempotent_job(engine, caller.id, idempotency_key, document)
        if job is not None:
            return job
    hashes = fetch_dataset_hashes(engine, spec)
    validation = validate_job(engine, tables, settings, spec, hashes, build_report=False)
    return enqueue_job(
        engine,
        queue,
        settings,
        caller,
        "training",
        document,
        hashes,
        tags=spec.tags,
        idempotency_key=idempotency_key,
        time_limit=_resolve_time_limit(spec, settings),
        alias_move=validation.alias_move_id,
    )


def enqueue_job(
    engine: Engine,
    queue: Queue | None,
    settings: Settings,
    caller: Caller,
    kind: JobKind,
    spec: Any,
    dataset_ids: Collection[str],
    *,
    tags: Mapping[str, str] | None = None,
    idempotency_key: str | None = None,
    time_limit: float | None = None,
    **columns: Any,
) -> RowMapping:
    """Store and dispatch a validated job. `dataset_ids` cannot be deleted until it ends."""
    while True:
        with _admission_lock:
            _check_queue_limit(engine, caller, idempotency_key, settings.max_queued_jobs)
            job = lifecycle.create_job(
                engine,
                dataset_ids,
                tags or {},
                kind=kind,
                spec=spec,
                key_id=caller.id,
                key_name=caller.name,
                idempotency_key=idempotency_key,
                time_limit=time_limit or settings.time_limit,
                **columns,
            )
        if job is not None:
            break
        # A concurrent request with the same idempotency key committed first.
        assert idempotency_key is not None
        job = lifecycle.find_idempotent_job(engine, caller.id, idempotency_key, spec)
        if job is not None:
            return job
    if queue is not None:
        dispatch.try_push_job(queue, job)
    return job


def build_dry_run_report(
    engine: Engine, tables: TableCache, settings: Settings, document: Any
) -> dict[str, Any]:
    """Resolve the spec against its data, with the same input errors as `submit_job`."""
    spec = parse_spec(document)
    spec = spec.model_copy(update={"time_limit": _resolve_time_limit(spec, settings)})
    hashes = fetch_dataset_hashes(engine, spec)
    report = validate_job(engine, tables, settings, spec, hashes, build_report=True).report
    assert report is not None
    return report


def _resolve_time_limit(spec: JobSpec, settings: Settings) -> float:
    return min(spec.time_limit or math.inf, settings.time_limit)


def _check_queue_limit(
    engine: Engine, caller: Caller, idempotency_key: str | None, limit: int
) -> None:
    count_query = select(func.count()).where(jobs.c.status == "queued", jobs.c.key_id == caller.id)
    if idempotency_key:  # A concurrent request with this key is the same job.
        count_query = count_query.where(jobs.c.idempotency_key.is_distinct_from(idempotency_key))
    with connect_for_reading(engine) as connection:
        if connection.execute(count_query).scalar_one() >= limit:
            raise TooManyRequests(
                f"This key has {limit:,} jobs queued, which is the limit. Wait for one to start, "
                "cancel one, or raise KERNMILL_MAX_QUEUED_JOBS.",
                "too_many_jobs",
            )


def fetch_dataset_hashes(engine: Engine, spec: JobSpec) -> dict[str, str]:
    """Return the SHA-256 of each dataset in `spec` by id, or raise if one does not exist."""
    hashes = datasets.get_hashes(engine, spec.list_dataset_ids())
    for dataset_id in spec.list_dataset_ids():
        if dataset_id not in hashes:
            raise InputError(
                f"There is no dataset {dataset_id!r}. Upload the file to /v1/datasets, and use the "
                "id in the response.",
                "dataset_not_found",
                "dataset" if dataset_id == spec.dataset else None,
            )
    return hashes
