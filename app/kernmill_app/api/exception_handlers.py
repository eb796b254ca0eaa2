"""Converts every exception to an RFC 9457 problem document."""

import errno
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kernmill_app.api.path_prefix import get_path_prefix
from kernmill_app.core.errors import ApiError
from kernmill_app.serving.json_codec import encode_json
from kernmill_solver.common.errors import InputError

log = logging.getLogger(__name__)

PROBLEM_MEDIA_TYPE = "application/problem+json"
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "5"},
    503: {"Retry-After": "1"},
}
# Starlette logs and re-raises whatever only the `Exception` handler matches.
_HANDLED_EXCEPTIONS = (
    RequestValidationError,
    InputError,
    ApiError,
    HTTPException,
    ClientDisconnect,
    OperationalError,
    PoolTimeoutError,
    OSError,
    Exception,
)


def build_validation_error(location: tuple[int | str, ...], message: str) -> InputError:
    """Convert one Pydantic error. Its input is omitted: it can be huge, or not be JSON."""
    field = ".".join(str(key)[:60] for key in location) or "body"
    return InputError(f"{field}: {message}", "invalid_request", field)


def build_problem_document(status: int, code: str, detail: str) -> dict[str, Any]:
    title = HTTPStatus(status).phrase
    return {"type": "about:blank", "title": title, "status": status, "code": code, "detail": detail}


def _build_response(
    request: Request,
    status: int,
    code: str,
    detail: str,
    field: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    # A message may quote a lone surrogate from the request, which UTF-8 cannot encode.
    detail = detail.encode(errors="replace").decode()
    request.scope["error_code"] = code  # For the request log.
    document = build_problem_document(status, code, detail)
    if field:
        document["field"] = field.encode(errors="replace").decode()
    media_type = PROBLEM_MEDIA_TYPE
    if request.scope["path"].startswith("/v2"):  # V2 clients read only this member and media type.
        document["error"] = detail
        media_type = "application/json"
    return Response(
        encode_json(document), status, headers or _HEADERS_BY_STATUS.get(status), media_type
    )


async def _handle_exception(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            first_error = error.errors()[0]
            location = first_error["loc"]
            if location[0] == "body":  # A body field is named without FastAPI's prefix.
                location = location[1:]
            input_error = build_validation_error(location, first_error["msg"])
            return await _handle_exception(request, input_error)
        case InputError():
            status = 413 if error.code == "too_large" else 422
            return _build_response(request, status, error.code, str(error), error.field)
        case ApiError():
            return _build_response(request, error.status, error.code, str(error))
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            docs_path = f"{get_path_prefix(request.scope)}/docs"
            detail = f"{error.detail.rstrip('.')}. The routes are described at {docs_path}."
            return _build_response(request, error.status_code, code, detail, headers=error.headers)
        case ClientDisconnect():
            detail = "The client disconnected before the end of the request body."
            return _build_response(request, 400, "incomplete_body", detail)
        case OperationalError() | PoolTimeoutError():
            log.warning("A request failed with a database error: %s", error)
            detail = "The database is unreachable, busy or full. Retry the request."
            return _build_response(request, 503, "database_unavailable", detail)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            log.warning("A request failed because a disk is full: %s", error)
            detail = "The server's disk is full. Delete datasets or models, or add disk space."
            return _build_response(request, 507, "disk_full", detail)
        case OSError():
            log.error("A request failed with an operating system error", exc_info=error)
    detail = "Internal error in Kernmill. The server log has the traceback."
    return _build_response(request, 500, "internal_error", detail)


def register_exception_handlers(api: FastAPI) -> None:
    for exception_type in _HANDLED_EXCEPTIONS:
        api.add_exception_handler(exception_type, _handle_exception)
