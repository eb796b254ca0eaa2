"""The HTTP transport: server configuration, retries and error responses."""

import math
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import IO, Any
from urllib.parse import quote

import httpx
import orjson

from kernmill.client.discovery import find_server
from kernmill.client.errors import KernmillError

DEFAULT_URL = "http://127.0.0.1:8000"

Document = dict[str, Any]
"""A JSON object."""

UploadCallback = Callable[[int, int], None]
"""Called with the number of bytes sent so far and the total number of bytes."""

_RETRYABLE_STATUSES = (429, 502, 503, 504)
_CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 10.0
_UPLOAD_CHUNK_BYTES = 1 << 20


def build_path(*segments: str) -> str:
    """Join `segments` into a path under /v1, rejecting any that would allow path traversal."""
    for segment in segments:
        if not isinstance(segment, str) or segment in ("", ".", "..") or "/" in segment:
            raise KernmillError(f"{segment!r:.60} is not a valid id or name.", "invalid_name")
    return "/".join(["/v1", *(quote(segment, safe="") for segment in segments)])


class Transport:
    """Sends authenticated requests with retries, and raises `KernmillError` on failure."""

    def __init__(self, url: str | None, key: str | None, retries: int, timeout: float) -> None:
        url = url or os.environ.get("KERNMILL_URL") or None
        key = key or os.environ.get("KERNMILL_API_KEY")
        local_server = find_server(url)
        if local_server is not None:
            url, key = local_server.url, key or local_server.key
        if not key:
            raise KernmillError(
                f"There is no API key for {url}. Set KERNMILL_API_KEY."
                if url
                else "No local server is running. Start `kernmill serve`, or set KERNMILL_URL "
                "and KERNMILL_API_KEY.",
                "not_configured",
            )
        if not key.strip().isprintable():
            raise KernmillError("The API key contains a control character.", "not_configured")
        self.url = _normalize_url(url or DEFAULT_URL)
        self.retries = retries
        self._http = httpx.Client(
            base_url=self.url,
            headers={b"Authorization": f"Bearer {key.strip()}".encode()},
            timeout=httpx.Timeout(timeout, connect=10),
            # Do not send a local server's admin key to a proxy configured in the environment.
            trust_env=local_server is None,
        )

    def close(self) -> None:
        self._http.close()

    def request_json(self, method: str, path: str, **request: Any) -> Any:
        """Send a request and return the parsed response body, or None for status 204."""
        response = self._send_with_retries(method, path, stream=False, **request)
        if response.status_code == 204:
            return None
        try:
            return orjson.loads(response.content)
        except orjson.JSONDecodeError:
            raise self._make_unexpected_response_error(response) from None

    @contextmanager
    def open_stream(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        """Send a request and yield the response before its body is read."""
        response = self._send_with_retries(method, path, stream=True, **request)
        try:
            yield response
        except httpx.TransportError as error:
            raise self._make_unreachable_error(error) from error
        finally:
            response.close()

    def _send_with_retries(
        self, method: str, path: str, stream: bool, retryable: bool = False, **request: Any
    ) -> httpx.Response:
        """Retry with exponential backoff. Unless `retryable`, retry only connection failures."""
        retryable |= method == "GET"
        for attempt in count():
            is_last_attempt = attempt >= self.retries
            jitter = random.uniform(0.75, 1.25)
            backoff_seconds = _INITIAL_BACKOFF_SECONDS * 2 ** min(attempt, 10) * jitter
            try:
                response = self._http.send(
                    self._build_request(method, path, **request), stream=stream
                )
                if response.is_success:
                    return response
                response.read()
            except httpx.TransportError as error:
                if is_last_attempt or not (retryable or isinstance(error, _CONNECT_ERRORS)):
                    raise self._make_unreachable_error(error) from error
            else:
                is_transient = response.status_code in _RETRYABLE_STATUSES
                if is_last_attempt or not (retryable and is_transient):
                    break
                retry_after = response.headers.get("retry-after", "")
                backoff_seconds = float(retry_after) if retry_after.isdecimal() else backoff_seconds
            time.sleep(min(backoff_seconds, _MAX_BACKOFF_SECONDS))
        raise self._parse_error_response(response)

    def _build_request(
        self,
        method: str,
        path: str,
        params: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        body: Any = None,
        file: IO[bytes] | None = None,
        on_sent: UploadCallback | None = None,
    ) -> httpx.Request:
        headers = dict(headers or {})
        content: bytes | Iterator[bytes] | None = None
        if file is not None:
            size = file.seek(0, os.SEEK_END)
            headers |= {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
            content = _iter_chunks(file, size, on_sent)
        elif body is not None:
            headers["Content-Type"] = "application/json"
            content = to_json(body)
        provided_params = {
            name: value for name, value in (params or {}).items() if value is not None
        }
        return self._http.build_request(
            method, path, params=provided_params, headers=headers, content=content
        )

    def _parse_error_response(self, response: httpx.Response) -> KernmillError:
        try:
            problem = response.json()
            return KernmillError(
                problem["detail"], problem["code"], response.status_code, problem.get("field")
            )
        except (KeyError, TypeError, ValueError):
            return self._make_unexpected_response_error(response)

    def _make_unexpected_response_error(self, response: httpx.Response) -> KernmillError:
        return KernmillError(
            f"{self.url} returned {response.status_code} {response.reason_phrase}, which is not "
            "a Kernmill response. Check KERNMILL_URL and any proxy.",
            "unexpected_reply",
            response.status_code,
        )

    def _make_unreachable_error(self, error: Exception) -> KernmillError:
        reason = str(error) or type(error).__name__
        return KernmillError(f"No response from {self.url}: {reason}", "unreachable")


def to_json(document: Any) -> bytes:
    """Encode NaN as null, and infinity as a string, which the server does not take for missing."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    encoded = orjson.dumps(document, _to_json_value, options)
    if b"null" in encoded:
        return orjson.dumps(_format_infinities(document), _to_json_value, options)
    return encoded


def _format_infinities(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _format_infinities(item) for key, item in value.items()}
    is_float = getattr(getattr(value, "dtype", None), "kind", "") in ("f", "O")
    value = value.tolist() if is_float else value
    if isinstance(value, list | tuple):
        return list(map(_format_infinities, value))
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _to_json_value(value: Any) -> Any:
    """Convert a NumPy value, a timestamp, a duration, `pandas.NA` or `pandas.NaT` to JSON."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, timedelta):
        return f"{value.total_seconds()} s"
    return value.isoformat() if hasattr(value, "isoformat") else value.tolist()


def _normalize_url(text: str) -> str:
    try:
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and not url.userinfo:
            return str(url).rstrip("/")
    except httpx.InvalidURL:
        pass
    raise KernmillError(
        f"KERNMILL_URL must be an HTTP(S) URL without credentials, such as {DEFAULT_URL}.",
        "not_configured",
    )


def _iter_chunks(file: IO[bytes], size: int, on_sent: UploadCallback | None) -> Iterator[bytes]:
    file.seek(0)
    while chunk := file.read(min(_UPLOAD_CHUNK_BYTES, size - file.tell())):
        yield chunk
        if on_sent:
            on_sent(file.tell(), size)
