"""The Python client of a Kernmill server."""

from kernmill.client.api import Client
from kernmill.client.errors import JobFailed, KernmillError

__all__ = ["Client", "JobFailed", "KernmillError"]
