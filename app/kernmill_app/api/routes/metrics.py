"""The Prometheus endpoint. Job and storage gauges are read from the stores at each scrape."""

from collections.abc import Iterator, Mapping
from typing import Annotated, get_args

from fastapi import APIRouter, Header, Response
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from redis import RedisError
from rq import Queue, Worker
from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from kernmill_app.api.dependencies.access import PREDICT
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.core.metrics import PREDICTED_ROWS_NAME, collect_recorded_metrics
from kernmill_app.jobs.lifecycle import ACTIVE_STATUSES, JobStatus
from kernmill_app.serving.prediction_metrics import build_prediction_metrics
from kernmill_app.store.repositories import statistics
from kernmill_solver import __version__

router = APIRouter(tags=["health"])


class _MetricsCollector:
    """Collects every metric. An unavailable store is reported, and does not fail the scrape."""

    def __init__(self, engine: Engine, queue: Queue | None) -> None:
        self._engine = engine
        self._queue = queue

    def collect(self) -> Iterator[Metric]:
        for metric in collect_recorded_metrics():
            if metric.name == PREDICTED_ROWS_NAME:
                yield from build_prediction_metrics(metric)
            else:
                yield metric
        yield _build_gauge("info", "Always 1.", "version", {__version__: 1})
        store_up = {}
        try:
            yield from _build_database_gauges(statistics.collect_statistics(self._engine))
            store_up["database"] = 1
        except SQLAlchemyError:
            store_up["database"] = 0
        if self._queue is not None:
            try:
                # `Worker.count` would include workers whose registration has expired.
                worker_count = len(Worker.all(queue=self._queue))
                yield GaugeMetricFamily(
                    "kernmill_workers", "Workers that reach Redis and a database.", worker_count
                )
                store_up["redis"] = 1
            except RedisError:
                store_up["redis"] = 0
        yield _build_gauge("store_up", "Whether the store responded.", "store", store_up)


def _build_database_gauges(stats: statistics.StoreStatistics) -> Iterator[Metric]:
    jobs = {
        status: stats.jobs_by_status.get(status, statistics.JobStatistics())
        for status in get_args(JobStatus)
    }
    job_counts = {status: jobs[status].job_count for status in jobs}
    yield _build_gauge("jobs", "Jobs in the database.", "status", job_counts)
    yield GaugeMetricFamily(
        "kernmill_oldest_queued_job_seconds",
        "Age of the oldest queued job, or 0 if there is none.",
        jobs["queued"].oldest_age_seconds,
    )
    yield GaugeMetricFamily(
        "kernmill_stalled_jobs",
        "Queued jobs that no worker is available to start.",
        jobs["queued"].warning_count,
    )
    final_statuses = [status for status in jobs if status not in ACTIVE_STATUSES]
    yield _build_gauge(
        "recent_jobs",
        "Jobs that ended in the last hour.",
        "status",
        {status: jobs[status].recent_count for status in final_statuses},
    )
    yield _build_gauge(
        "recent_job_seconds",
        "Total time since submission of the jobs that ended in the last hour.",
        "status",
        {status: jobs[status].recent_total_seconds for status in final_statuses},
    )
    yield _build_gauge("stored", "Stored datasets and models.", "kind", stats.file_counts)
    yield _build_gauge(
        "stored_bytes", "Uncompressed size of stored datasets and models.", "kind", stats.file_bytes
    )


def _build_gauge(name: str, description: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"kernmill_{name}", description, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


@router.get(
    "/metrics",
    operation_id="scrape_metrics",
    dependencies=[PREDICT],
    response_class=Response,
    responses={200: {"content": {"text/plain": {}, "application/openmetrics-text": {}}}},
)
def get_metrics(
    state: AppStateDep, accept: Annotated[str, Header(include_in_schema=False)] = ""
) -> Response:
    """Get Prometheus metrics, summed over the API processes on this port."""
    encode, media_type = choose_encoder(accept)
    return Response(encode(_MetricsCollector(state.engine, state.queue)), media_type=media_type)
