"""The client that commands use, and the exit codes that they return."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from kernmill.cli import output
from kernmill.client import Client, KernmillError

EXIT_FAILED = 1
EXIT_NOT_PROMOTED = 3
EXIT_DEGRADED = 4
EXIT_INTERRUPTED = 130


@contextmanager
def open_client(as_json: bool) -> Iterator[Client]:
    """Yield a client. On an API error, timeout or file error, print it and exit with code 1."""
    try:
        with Client() as client:
            yield client
        return
    except KernmillError as error:
        problem = {"code": error.code, "detail": error.detail, "status": error.status}
        if error.field:
            problem["field"] = error.field
    except BrokenPipeError:
        raise
    except TimeoutError as error:
        problem = {"code": "timeout", "detail": str(error)}
    except OSError as error:
        problem = {"code": "file_error", "detail": str(error)}
    output.print_message(f"Error: {problem['detail']}")
    if as_json:
        output.print_json({"error": problem})
    raise typer.Exit(EXIT_FAILED)
