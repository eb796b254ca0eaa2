"""Assigns each request an id, and records it in the metrics and the log."""

import itertools
import logging
import re
import secrets
from collections.abc import Mapping
from http import HTTPMethod
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernmill_app.core import logs
from kernmill_app.core.metrics import get_request_histogram

log = logging.getLogger(__name__)

REQUEST_ID_HEADER = b"x-request-id"
_VALID_REQUEST_ID = re.compile(rb"[\w.:/+=-]{1,128}")
# A random prefix and a counter are unique across processes, and cheaper than a UUID.
_PROCESS_PREFIX = secrets.token_hex(6).encode()
_request_counter = itertools.count(1)

_PREDICTION_SUFFIXES = ("/predict", "/infer", "/explain")
_READINESS_ROUTES = ("/readyz", "/v2/health/ready")
_CLIENT_CLOSED_STATUS = 499


def resolve_request_id(headers: Mapping[bytes, bytes]) -> bytes:
    """Return the `X-Request-Id` in `headers` if it is valid, or else a new id."""
    provided_id = headers.get(REQUEST_ID_HEADER)
    if provided_id and _VALID_REQUEST_ID.fullmatch(provided_id):
        return provided_id
    return b"%b-%x" % (_PROCESS_PREFIX, next(_request_counter))


class ObservabilityMiddleware:
    """Adds `X-Request-Id` to each response, and records the request's status and duration."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time = perf_counter()
        request_id = resolve_request_id(dict(scope["headers"]))
        response_start: Message = {"status": _CLIENT_CLOSED_STATUS, "headers": []}

        async def send_with_request_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message.get("headers", ()), (REQUEST_ID_HEADER, request_id)]
                response_start.update(message, headers=headers)
                message = response_start
            await send(message)

        with logs.bind_log_fields(request=request_id.decode()):
            try:
                await self._app(scope, receive, send_with_request_id)
            except Exception:
                # The 500 has been sent. If a stream had begun instead, uvicorn aborts it.
                log.exception("A request raised an unhandled exception")
                response_start["status"] = 500
            finally:
                _record_request(scope, response_start, perf_counter() - start_time)


def _record_request(scope: Scope, response_start: Message, duration_seconds: float) -> None:
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
    route = getattr(scope.get("route"), "path", "other")
    status = response_start["status"]
    get_request_histogram(method, route, status).observe(duration_seconds)
    level = _select_log_level(method, route, status)
    if not log.isEnabledFor(level):
        return
    caller = scope.get("caller")
    headers = dict(response_start["headers"])
    fields = {
        "status": status,
        "code": scope.get("error_code"),
        "seconds": round(duration_seconds, 6),
        "key": caller and caller.id,
        "key_name": caller and caller.name,
        "model": headers.get(b"kernmill-model", b"").decode(),
    }
    suffix = ""
    if status in (201, 202) and b"location" in headers:
        suffix = f" made {headers[b'location'].decode()}"
    with logs.bind_log_fields(**{name: value for name, value in fields.items() if value}):
        # The query string is never logged, because it holds user data.
        log.log(level, "%s %.300s%s", method, scope["path"], suffix)


def _select_log_level(method: str, route: str, status: int) -> int:
    """Log writes and errors at INFO or above, and frequent read-only requests at DEBUG."""
    if route in _READINESS_ROUTES:
        return logging.DEBUG
    if status >= 500:
        return logging.ERROR
    is_read_only = method in ("GET", "HEAD", "OPTIONS") or route.endswith(_PREDICTION_SUFFIXES)
    return logging.DEBUG if is_read_only and status < 400 else logging.INFO
