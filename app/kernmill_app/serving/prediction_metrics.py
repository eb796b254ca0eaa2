"""Prometheus counts of predictions and their scores, by alias.

One counter holds the rows of each alias, class and score bucket, so that a one-row request costs
one increment. A scrape turns it into the counter and the histogram that `/metrics` exposes.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import prometheus_client
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from kernmill_app.core.metrics import PREDICTED_ROWS
from kernmill_app.serving.model_cache import LoadedModel
from kernmill_solver.model.model import Prediction

# An API process labels this many aliases and pairs of alias and class, in order of first use.
MAX_ALIASES, MAX_CLASS_LABELS = 100, 1000
MAX_LABELED_CLASSES = 20
_MAX_LABEL_LENGTH = 100
# No alias has parentheses.
_BY_ID, _OVERFLOW = "(id)", "(other)"
# A regression's scores are in the target's units, so the bounds span many orders of magnitude.
_POSITIVE_BOUNDS = [float(f"{digit}e{power}") for power in range(-2, 7) for digit in (1, 2, 5)]
_BOUNDS = [*(-bound for bound in reversed(_POSITIVE_BOUNDS)), 0.0, *_POSITIVE_BOUNDS, np.inf]

_aliases: set[str] = {_BY_ID}
_class_labels: set[tuple[str, str]] = set()
_series: dict[tuple[str, str, int], prometheus_client.Counter] = {}


def record_predictions(loaded: LoadedModel, prediction: Prediction) -> None:
    """Count each row of `prediction` under the alias that `loaded` was requested by."""
    scores, row_count = prediction.scores, len(prediction.scores)
    alias = loaded.alias or _BY_ID
    has_labels = 0 < len(loaded.model.labels) <= MAX_LABELED_CLASSES
    if scores.ndim == 2:
        scores = scores.max(axis=1)
    labels = prediction.predictions.tolist() if has_labels else [""] * row_count
    if row_count == 1:
        _get_series(alias, str(labels[0]), bisect_left(_BOUNDS, scores.item())).inc()
        return
    buckets = np.searchsorted(_BOUNDS, scores).tolist()
    for (label, bucket), count in Counter(zip(labels, buckets, strict=True)).items():
        _get_series(alias, str(label), bucket).inc(count)


def _get_series(alias: str, label: str, bucket: int) -> prometheus_client.Counter:
    if series := _series.get((alias, label, bucket)):
        return series
    if len(_aliases) <= MAX_ALIASES:
        _aliases.add(alias)
    if alias not in _aliases:
        alias, label = _OVERFLOW, ""
    label = label[:_MAX_LABEL_LENGTH]
    if len(_class_labels) < MAX_CLASS_LABELS:
        _class_labels.add((alias, label))
    if label and (alias, label) not in _class_labels:
        label = _OVERFLOW
    series = _series[alias, label, bucket] = PREDICTED_ROWS.labels(alias, label, bucket)
    return series


def build_prediction_metrics(predicted_rows: Metric) -> Iterator[Metric]:
    """Yield the exposed metrics, given the collected values of `PREDICTED_ROWS`."""
    class_counts: dict[tuple[str, str], float] = defaultdict(float)
    bucket_counts: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(_BOUNDS))
    for sample in predicted_rows.samples:
        if sample.name.endswith("_total"):
            alias = sample.labels["alias"]
            class_counts[alias, sample.labels["class"]] += sample.value
            bucket_counts[alias][int(sample.labels["bucket"])] += sample.value
    predictions = CounterMetricFamily(
        "kernmill_predictions", "Predicted rows.", labels=["alias", "class"]
    )
    for labels, count in class_counts.items():
        predictions.add_metric(labels, count)
    yield predictions
    scores = HistogramMetricFamily(
        "kernmill_prediction_score", "The score of each predicted row.", labels=["alias"]
    )
    for alias, counts in bucket_counts.items():
        buckets = zip(map(floatToGoString, _BOUNDS), accumulate(counts), strict=True)
        # OpenMetrics forbids a sum in a histogram that has negative bounds.
        scores.add_metric([alias], list(buckets), sum_value=None)
    yield scores
