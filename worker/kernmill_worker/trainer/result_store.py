"""A `ResultStore` in the database, for jobs and subtasks that are long enough to justify it."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy.exc import SQLAlchemyError

from kernmill_app.jobs.subtasks import SubtaskRepository
from kernmill_solver.distributed.result_store import Subtask
from kernmill_solver.distributed.serialization import deserialize_result, serialize_result

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Every worker computes a shorter subtask itself, which is faster than querying for it.
MIN_SUBTASK_SECONDS = 0.02
# A value takes several times its size in the database driver's memory.
MAX_RESULT_BYTES = 32 << 20
RETRY_INTERVAL_SECONDS = 2.0
_MAX_BUFFERED_RESULTS = 1000


class YieldRequested(Exception):
    """Stops a task between two subtasks, so that the worker can run another job."""


class DatabaseResultStore:
    """Shares claims and results between a job's workers, and buffers them during an outage.

    Parameters
    ----------
    repository : SubtaskRepository
    elapsed_seconds : float
        How long the job has already run.
    delay_seconds : float
        Writes are buffered for this long, so that a short job makes none.
    should_yield : callable
        Called before each claim, which raises `YieldRequested` if it returns True.
    on_first_flush : callable, optional
        Called when the buffered claims and results have first been written.

    Attributes
    ----------
    read_count, stored_count : int
        The numbers of results read from and written to the database.
    """

    def __init__(
        self,
        repository: SubtaskRepository,
        elapsed_seconds: float,
        delay_seconds: float,
        should_yield: Callable[[], bool],
        on_first_flush: Callable[[], None] | None = None,
    ) -> None:
        self._repository = repository
        self._should_yield = should_yield
        self._on_first_flush = on_first_flush
        self._start_time = time.monotonic() - elapsed_seconds
        self._lock = threading.RLock()
        # When to flush the buffers, or None while writes go directly to the database.
        self._flush_time: float | None = time.monotonic() + delay_seconds
        self._claims: set[Subtask] = set()
        self._buffered_results: deque[tuple[Subtask, Any]] = deque(maxlen=_MAX_BUFFERED_RESULTS)
        self._expected_seconds_by_kind: dict[str, float] = {}
        self.read_count = self.stored_count = self._stored_bytes = 0
        self._max_subtask_seconds = self._database_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def wait_timeout_seconds(self) -> float:
        return max(2.0, 3 * self._max_subtask_seconds)

    def flush_if_due(self) -> bool:
        """Flush the buffers if that is due. Return whether writes now go to the database."""
        if self._flush_time is not None and time.monotonic() >= self._flush_time:
            with self._lock:
                if self._flush_time is not None and time.monotonic() >= self._flush_time:
                    self._call_database(self._flush_buffers, None)
        return self._flush_time is None

    def try_claim(self, subtask: Subtask) -> tuple[Any, bool]:
        if self._should_yield():
            raise YieldRequested
        expected_seconds = self._expected_seconds_by_kind.get(subtask.kind, math.inf)
        if not subtask.nested and expected_seconds < MIN_SUBTASK_SECONDS:
            return None, True
        with self._lock:
            if not self.flush_if_due():
                self._claims.add(subtask)
                return None, True
        fallback: tuple[bytes | None, bool] = (None, True)
        data, is_claimed = self._call_database(
            lambda: self._repository.try_claim(subtask.name), fallback
        )
        if is_claimed:
            with self._lock:
                self._claims.add(subtask)
        return self._decode_result(data), is_claimed

    def get_result(self, subtask: Subtask) -> Any:
        if not self.flush_if_due():
            return None
        data = self._call_database(lambda: self._repository.get_result(subtask.name), None)
        return self._decode_result(data)

    def put_result(self, subtask: Subtask, result: Any, seconds: float) -> Any:
        with self._lock:
            # The estimate rises at once and decays slowly: only a long subtask is costly to repeat.
            decayed_seconds = 0.7 * self._expected_seconds_by_kind.get(subtask.kind, 0)
            self._expected_seconds_by_kind[subtask.kind] = max(seconds, decayed_seconds)
            if not subtask.nested:
                self._max_subtask_seconds = max(self._max_subtask_seconds, seconds)
            is_connected = self.flush_if_due()
            may_have_waiters = is_connected and subtask in self._claims
        if seconds < MIN_SUBTASK_SECONDS and not may_have_waiters:
            return result
        is_stored = None
        if is_connected:
            is_stored = self._call_database(lambda: self._store_result(subtask, result), None)
        if is_stored is None:
            self._buffered_results.append((subtask, result))
        elif not is_stored:
            first_result = self.get_result(subtask)
            if first_result is not None:
                return first_result
        return result

    def release_claim(self, subtask: Subtask) -> None:
        with self._lock:
            is_in_database = subtask in self._claims and self._flush_time is None
            self._claims.discard(subtask)
        if is_in_database:
            self._call_database(lambda: self._repository.release_claim(subtask.name), None)

    def format_summary(self) -> str:
        return (
            f"read {self.read_count} parts and stored {self.stored_count}, of "
            f"{self._stored_bytes} bytes, in {self._database_seconds:.3f} s; the longest took "
            f"{self._max_subtask_seconds:.3f} s to compute"
        )

    def _decode_result(self, data: bytes | None) -> Any:
        if data is None:
            return None
        self.read_count += 1
        return deserialize_result(data)

    def _store_result(self, subtask: Subtask, result: Any) -> bool:
        data = serialize_result(result)
        if len(data) > MAX_RESULT_BYTES:
            return False
        if not self._repository.put_result(subtask.name, data, self.elapsed_seconds):
            return False
        with self._lock:
            self._claims.discard(subtask)
            self.stored_count += 1
            self._stored_bytes += len(data)
        return True

    def _flush_buffers(self) -> None:
        while self._buffered_results:
            self._store_result(*self._buffered_results[0])
            self._buffered_results.popleft()
        for subtask in self._claims:
            self._repository.try_claim(subtask.name)
        if self._on_first_flush is not None:
            self._on_first_flush()
        self._flush_time = self._on_first_flush = None

    def _call_database(self, function: Callable[[], Result], fallback: Result) -> Result:
        """Return `function()`. After a database error, resume buffering and return `fallback`."""
        start_time = time.perf_counter()
        try:
            return function()
        except SQLAlchemyError as error:
            log.warning("Could not store subtask results: %s", getattr(error, "orig", error))
            self._flush_time = time.monotonic() + RETRY_INTERVAL_SECONDS
            return fallback
        finally:
            self._database_seconds += time.perf_counter() - start_time
