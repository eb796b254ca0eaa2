"""The Prometheus metrics that an API process records.

prometheus_client stores them in files if `PROMETHEUS_MULTIPROC_DIR` was set when it was imported,
and they are then summed over all the API processes on a port.
"""

import os
from collections.abc import Iterable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector

_BUCKET_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)

_PROCESS_REGISTRY = CollectorRegistry()
_REQUEST_SECONDS = Histogram(
    "kernmill_request_seconds",
    "Time from a request's arrival to the end of its response.",
    ["method", "route", "status"],
    buckets=_BUCKET_SECONDS,
    registry=_PROCESS_REGISTRY,
)
MODEL_LOAD_SECONDS = Histogram(
    "kernmill_model_load_seconds",
    "Time to load a model that was not in the cache.",
    buckets=_BUCKET_SECONDS[2:],
    registry=_PROCESS_REGISTRY,
)
PREDICTED_ROWS_NAME = "kernmill_predicted_rows"
PREDICTED_ROWS = Counter(
    PREDICTED_ROWS_NAME,
    "Not exposed: `serving.prediction_metrics` derives two metrics from it.",
    ["alias", "class", "bucket"],
    registry=_PROCESS_REGISTRY,
)


@cache
def get_request_histogram(method: str, route: str, status: int) -> Histogram:
    """Return the series with these labels. They must not hold client text, which is unbounded."""
    return _REQUEST_SECONDS.labels(method, route, status)


def collect_recorded_metrics() -> Iterable[Metric]:
    """Return the current values, summed over processes in multiprocess mode."""
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        return MultiProcessCollector(None).collect()
    return _PROCESS_REGISTRY.collect()
