"""Serves small JSON predictions before FastAPI, whose routing takes longer than they do."""

from time import perf_counter
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernmill_app.api.middleware.observability import REQUEST_ID_HEADER, resolve_request_id
from kernmill_app.core.metrics import get_request_histogram
from kernmill_app.serving.json_codec import (
    MAX_INLINE_BODY_BYTES,
    build_prediction_document,
    can_predict_inline,
    decode_rows,
    encode_json,
)
from kernmill_app.serving.micro_batcher import MicroBatcher
from kernmill_app.serving.model_cache import LoadedModel
from kernmill_app.serving.prediction_metrics import record_predictions
from kernmill_app.state import AppState
from kernmill_solver.common.errors import InputError

_PATH_PREFIX = "/v1/models/"
_PATH_SUFFIX = "/predict"
_JSON_CONTENT_TYPE = (b"content-type", b"application/json")


class PredictFastPathMiddleware:
    """Handles a small, valid JSON prediction whose API key and model are both cached.

    Every other request, including any that would fail, is passed to `app` with its body intact,
    so only the regular route produces errors.
    """

    def __init__(self, app: ASGIApp, state: AppState) -> None:
        self._app = app
        self._state = state
        self._micro_batcher = MicroBatcher()
        self._histogram = get_request_histogram(
            "POST", f"{_PATH_PREFIX}{{model}}{_PATH_SUFFIX}", 200
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = perf_counter()
        request_headers = dict(scope.get("headers", ()))
        loaded = self._find_cached_model(scope, request_headers)
        if loaded is None:
            return await self._app(scope, receive, send)
        first_message = await receive()
        rows = _decode_small_request(loaded, first_message)
        prediction = await self._micro_batcher.predict(loaded.model, rows) if rows else None
        if prediction is None:
            return await self._app(scope, _push_back_message(first_message, receive), send)
        body = encode_json(build_prediction_document(loaded, prediction))
        headers = [
            _JSON_CONTENT_TYPE,
            (b"content-length", b"%d" % len(body)),
            (b"kernmill-model", loaded.id.encode()),
            (REQUEST_ID_HEADER, resolve_request_id(request_headers)),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        record_predictions(loaded, prediction)
        self._histogram.observe(perf_counter() - start_time)

    def _find_cached_model(self, scope: Scope, headers: dict[bytes, bytes]) -> LoadedModel | None:
        """Return the requested model, or None if the request does not qualify for the fast path."""
        if scope.get("method") != "POST" or scope["query_string"]:
            return None
        path = scope["path"]
        if not (path.endswith(_PATH_SUFFIX) and path.startswith(_PATH_PREFIX)):
            return None
        if (
            headers.get(b"authorization") not in self._state.caller_cache  # Every role may predict.
            or not headers.get(b"content-type", b"").startswith(b"application/json")
            or b"csv" in headers.get(b"accept", b"")
            or b"content-encoding" in headers
        ):
            return None
        return self._state.model_cache.get_if_cached(path[len(_PATH_PREFIX) : -len(_PATH_SUFFIX)])


def _decode_small_request(loaded: LoadedModel, message: Message) -> list[Any] | None:
    """Return the rows if `message` holds the complete body of a small, well-formed request."""
    body = message.get("body", b"")
    if message.get("more_body") or len(body) > MAX_INLINE_BODY_BYTES:
        return None
    try:
        rows = decode_rows(body)
    except InputError:
        return None
    return rows if can_predict_inline(loaded, len(rows)) else None


def _push_back_message(message: Message, receive: Receive) -> Receive:
    """Return a `receive` that yields `message` first."""
    pending_messages = [message]

    async def receive_message() -> Message:
        return pending_messages.pop() if pending_messages else await receive()

    return receive_message
