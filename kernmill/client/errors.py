"""The exceptions that the client raises."""

from typing import Any


class KernmillError(Exception):
    """The server returned an error response, or the request could not be completed.

    Attributes
    ----------
    detail : str
        The error message.
    code : str
        A stable, machine-readable error code, such as `"model_not_found"`.
    status : int or None
        The HTTP status code, or None if there was no response.
    field : str or None
        The request field that caused the error, if the server names one.
    """

    def __init__(
        self, detail: str, code: str = "error", status: int | None = None, field: str | None = None
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.code = code
        self.status = status
        self.field = field


class JobFailed(KernmillError):
    """A training job failed or was cancelled.

    Attributes
    ----------
    job : dict
        The job in its final state.
    """

    def __init__(self, job: dict[str, Any]) -> None:
        error = job["error"] or {"code": job["status"], "detail": f"It was {job['status']}."}
        super().__init__(f"Job {job['id']} produced no model. {error['detail']}", error["code"])
        self.job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return JobFailed, (self.job,)
