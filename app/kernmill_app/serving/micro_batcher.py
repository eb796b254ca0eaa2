"""Micro-batching of small prediction requests.

Most of the cost of a one-row prediction is per-call overhead. Requests that arrive in one event
loop iteration are predicted together in the next, so no request waits for a timer.
"""

import asyncio
from contextlib import suppress
from typing import Any

from kernmill_solver.model.model import Model, Prediction

_PendingRequest = tuple[list[Any], asyncio.Future[Prediction | None]]


class MicroBatcher:
    """Combines concurrent requests for one model into one call. Not thread-safe."""

    def __init__(self) -> None:
        self._pending_by_model: dict[Model, list[_PendingRequest]] = {}

    def predict(self, model: Model, rows: list[Any]) -> asyncio.Future[Prediction | None]:
        """Schedule a prediction of one or more `rows`. The result is None if it raises."""
        loop = asyncio.get_running_loop()
        if not self._pending_by_model:
            loop.call_soon(self._flush_pending)
        future: asyncio.Future[Prediction | None] = loop.create_future()
        self._pending_by_model.setdefault(model, []).append((rows, future))
        return future

    def _flush_pending(self) -> None:
        pending_by_model, self._pending_by_model = self._pending_by_model, {}
        for model, requests in pending_by_model.items():
            results = _predict_batch(model, [rows for rows, _ in requests])
            for (_, future), result in zip(requests, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)


def _predict_batch(model: Model, rows_by_request: list[list[Any]]) -> list[Prediction | None]:
    if len(rows_by_request) == 1:
        return [_try_predict(model, rows_by_request[0])]
    # An out-of-range value that is rare in the batch can be frequent in its own request.
    all_rows = [row for rows in rows_by_request for row in rows]
    combined = _try_predict(model, all_rows, strict_ranges=True)
    # An error or a warning belongs to one request, and refers to that request's row indices.
    if combined is None or combined.warnings:
        return [_try_predict(model, rows) for rows in rows_by_request]
    predictions, scores, probabilities, _ = combined
    results: list[Prediction | None] = []
    start = 0
    for rows in rows_by_request:
        stop = start + len(rows)
        row_probabilities = None if probabilities is None else probabilities[start:stop]
        results.append(
            Prediction(predictions[start:stop], scores[start:stop], row_probabilities, [])
        )
        start = stop
    return results


def _try_predict(model: Model, rows: list[Any], strict_ranges: bool = False) -> Prediction | None:
    with suppress(Exception):  # The caller falls back to the route, which reports the error.
        return model.predict_rows(rows, strict_ranges=strict_ranges)
    return None
