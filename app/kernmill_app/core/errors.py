"""The service's exceptions. Invalid input raises the solver's `InputError` instead."""

from typing import Any


class ApiError(Exception):
    """An error that the API reports with the HTTP status code `status`.

    Parameters
    ----------
    detail : str
        The message for the client.
    code : str
        The machine-readable error code, which is stable across releases.
    """

    status = 400

    def __init__(self, detail: str, code: str) -> None:
        super().__init__(detail)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        """Bypass `__init__` in a transfer between processes: its signature varies by subclass."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class Unauthorized(ApiError):
    status = 401


class Forbidden(ApiError):
    status = 403


class NotFound(ApiError):
    status = 404

    def __init__(self, resource_kind: str, name: str) -> None:
        detail = f"There is no {resource_kind} {name[:200]!r}."
        super().__init__(detail, f"{resource_kind}_not_found")


class Conflict(ApiError):
    status = 409


class PayloadTooLarge(ApiError):
    status = 413

    def __init__(self, max_bytes: int, hint: str) -> None:
        super().__init__(f"The body is over the limit of {max_bytes:,} bytes. {hint}", "too_large")


class TooManyRequests(ApiError):
    status = 429


class ServiceUnavailable(ApiError):
    status = 503


class SetupError(Exception):
    """An invalid setting or database state, which prevents a command from running."""
