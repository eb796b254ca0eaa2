"""Closes connections whose client stalls, which uvicorn would keep open indefinitely.

This is done below ASGI, where incomplete headers, the rest of a rejected body and an unread
response are all visible. Time that the server spends on a request never counts against the client.
"""

import asyncio
import resource
import socket
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kernmill_app.api.exception_handlers import PROBLEM_MEDIA_TYPE, build_problem_document
from kernmill_app.serving.json_codec import encode_json

MIN_BYTES_PER_SECOND = 1024
MAX_HEADER_BYTES = 1 << 20
# Replaces longer timeouts while connections are using up the file descriptors.
OVERLOAD_TIMEOUT_SECONDS = 2
_DESCRIPTORS_PER_CONNECTION = 4
_DESIRED_DESCRIPTOR_LIMIT = 65_536


def raise_descriptor_limit() -> int:
    """Raise the soft limit on open files, and return how many connections it safely allows."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _DESIRED_DESCRIPTOR_LIMIT
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < limit:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
        except (OSError, ValueError):  # macOS has a lower maximum than it reports.
            limit = soft_limit
    return max(limit, soft_limit) // _DESCRIPTORS_PER_CONNECTION


class TimeoutProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with a timeout on every wait for the client.

    A connection's lag grows by one each second that the server waits for the client, and falls by
    one for each `MIN_BYTES_PER_SECOND` of body or response. It is closed when the lag exceeds
    `timeout_seconds`, or `OVERLOAD_TIMEOUT_SECONDS` above `connection_threshold` connections.
    """

    def __init__(self, timeout_seconds: float, connection_threshold: int, **options: Any) -> None:
        super().__init__(**options)
        self._timeout_seconds = timeout_seconds
        self._connection_threshold = connection_threshold
        self._check_interval = min(1, timeout_seconds / 4)
        self._lag_seconds = 0.0
        self._is_awaiting_headers = True
        self._is_awaiting_body = False
        self._header_bytes = 0
        self._transferred_bytes = 0
        self._unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._check_interval, self._check_progress)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._is_awaiting_body:
            self._transferred_bytes += len(data)
        elif self._is_awaiting_headers:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                detail = f"The headers exceed the limit of {MAX_HEADER_BYTES:,} bytes."
                self._reject_request(
                    HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "too_large", detail
                )

    def on_message_begin(self) -> None:
        self._is_awaiting_headers, self._header_bytes, self._lag_seconds = True, 0, 0.0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_awaiting_headers, self._is_awaiting_body = False, True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_awaiting_body, self._lag_seconds = False, 0.0
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._lag_seconds = 0.0  # The write buffer has drained, and is refilled between checks.
        super().resume_writing()

    def _check_progress(self) -> None:
        self._timer = self.loop.call_later(self._check_interval, self._check_progress)
        unsent_bytes = self.transport.get_write_buffer_size()
        transferred_bytes = self._transferred_bytes + max(0, self._unsent_bytes - unsent_bytes)
        self._transferred_bytes, self._unsent_bytes = 0, unsent_bytes
        timeout_seconds = self._select_timeout()
        if timeout_seconds is None:
            self._lag_seconds = 0.0
            return
        lag_change = self._check_interval - transferred_bytes / MIN_BYTES_PER_SECOND
        self._lag_seconds = max(0.0, self._lag_seconds + lag_change)
        if len(self.connections) > self._connection_threshold:
            timeout_seconds = min(timeout_seconds, OVERLOAD_TIMEOUT_SECONDS)
        if self._lag_seconds <= timeout_seconds:
            return
        if unsent_bytes:
            self._abort_connection()
        else:
            detail = (
                f"The request stalled for {timeout_seconds:g} s, or arrived at under "
                f"{MIN_BYTES_PER_SECOND:,} bytes per second. Retry the request."
            )
            self._reject_request(HTTPStatus.REQUEST_TIMEOUT, "request_timeout", detail)

    def _select_timeout(self) -> float | None:
        """Return the timeout for the current state, or None if the client is not waited for."""
        if self._unsent_bytes:
            return self._timeout_seconds
        if self._is_awaiting_body:
            is_server_blocking = (
                not self.transport.is_reading() or self.cycle.waiting_for_100_continue
            )
            return None if is_server_blocking else self._timeout_seconds
        if self.cycle is not None and not self.cycle.response_complete:
            return None
        # Any byte, even a blank line, cancels uvicorn's own keep-alive timer.
        return self._timeout_seconds if self._is_awaiting_headers else self.timeout_keep_alive

    def _reject_request(self, status: HTTPStatus, code: str, detail: str) -> None:
        """Close the connection, with an error response if an unanswered request has begun."""
        if self._is_awaiting_body:
            can_respond = not self.cycle.response_started
        else:
            can_respond = self._header_bytes > 0 and self._is_awaiting_headers
            can_respond &= self.cycle is None or self.cycle.response_complete
        if can_respond and not self.transport.is_closing():
            body = encode_json(build_problem_document(status, code, detail))
            head = (
                f"HTTP/1.1 {status.value} {status.phrase}\r\n"
                f"content-type: {PROBLEM_MEDIA_TYPE}\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()

    def _abort_connection(self) -> None:
        # uvloop ignores `abort` on a transport that is closing, and waits to flush it. Shutting
        # the socket down fails that write.
        connection = socket.socket(fileno=self.transport.get_extra_info("socket").fileno())
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.detach()
        self.transport.abort()
