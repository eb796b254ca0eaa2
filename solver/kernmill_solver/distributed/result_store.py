"""The state that the processes of one job share: claims on subtasks, and their results."""

import hashlib
from typing import Any, NamedTuple, Protocol

from kernmill_solver import __version__


class Subtask(NamedTuple):
    """The identity of one independent computation within a job.

    Parameters
    ----------
    name : str
        A hash of all inputs, from `hash_inputs`.
    kind : str
        Subtasks of one kind take about the same time.
    nested : bool
        Whether the computation distributes further subtasks.
    """

    name: str
    kind: str
    nested: bool


def hash_inputs(*inputs: Any) -> str:
    """Hash the `repr` of `inputs` and the version, so that no two releases share a result."""
    return hashlib.sha256(repr((__version__, *inputs)).encode()).hexdigest()[:32]


class ResultStore(Protocol):
    """Thread-safe storage of claims and results. Any method may raise to stop this process."""

    @property
    def wait_timeout_seconds(self) -> float:
        """Seconds to wait for another process's subtask before also computing it here."""

    def try_claim(self, subtask: Subtask) -> tuple[Any, bool]:
        """Return the result or None, and whether this process has now claimed the subtask."""

    def get_result(self, subtask: Subtask) -> Any:
        """Return the result, or None if there is none yet."""

    def put_result(self, subtask: Subtask, result: Any, seconds: float) -> Any:
        """Store a result that took `seconds` to compute. Return the first one that was stored."""

    def release_claim(self, subtask: Subtask) -> None:
        """Release this process's claim, whether or not the subtask has a result."""
