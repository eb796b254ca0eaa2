"""The solver's thread pool, one per process, which runs serial compiled functions in parallel."""

import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def count_available_cpus() -> int:
    """Return the number of CPUs allowed by the affinity mask and the cgroup quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            words = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split()
            quota, period = map(int, words)
        except (OSError, ValueError):  # no such controller, or a quota of "max"
            continue
        if quota > 0:
            return max(1, min(count or 1, math.ceil(quota / period)))
    return count or 1


class _ThreadState(threading.local):
    is_in_parallel_map = False


_thread_state = _ThreadState()
_thread_count = count_available_cpus()


def _create_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(max(1, _thread_count - 1), thread_name_prefix="solver")


_pool: ThreadPoolExecutor
_create_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_create_pool)  # a fork does not copy threads


def _set_blas_threads(library: Any, count: int) -> None:
    """threadpoolctl lets only one thread limit OpenBLAS, so clear that owner before and after."""
    clear = getattr(library, "clear_controlling_thread", lambda force: None)
    clear(force=True)
    library.set_num_threads(count)
    clear(force=True)


class _SerialBlas:
    """Reentrant context that limits BLAS to one thread, since idle BLAS threads busy-wait."""

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0
        self._previous_counts: Any = None

    @cached_property
    def libraries(self) -> Any:
        import scipy.linalg  # noqa: F401  (only a loaded BLAS can be limited)
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas").lib_controllers

    def __enter__(self) -> None:
        with self._lock:
            if self._depth == 0:
                self._previous_counts = [library.get_num_threads() for library in self.libraries]
                for library in self.libraries:
                    _set_blas_threads(library, 1)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                for library, count in zip(self.libraries, self._previous_counts, strict=True):
                    _set_blas_threads(library, count)


serial_blas = _SerialBlas()


def set_thread_count(count: int) -> None:
    """Use `count` threads in this process, for the solver and for BLAS."""
    global _thread_count
    _thread_count = max(1, count)
    _create_pool()
    for library in serial_blas.libraries:
        _set_blas_threads(library, _thread_count)


def count_free_threads() -> int:
    """Return the number of threads that `map_in_parallel` would use from the calling thread."""
    return 1 if _thread_state.is_in_parallel_map else _thread_count


def map_in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `function` over `items` on the pool and the calling thread. Nested calls are serial."""
    queue = list(items)
    worker_count = min(count_free_threads(), len(queue))
    if worker_count <= 1:
        return [function(item) for item in queue]
    results: list[Any] = [None] * len(queue)
    errors: list[BaseException] = []
    next_index = itertools.count()

    def process_items() -> None:
        _thread_state.is_in_parallel_map = True
        try:
            while not errors and (index := next(next_index)) < len(queue):
                results[index] = function(queue[index])
        except BaseException as error:
            errors.append(error)
        finally:
            _thread_state.is_in_parallel_map = False

    futures = [_pool.submit(process_items) for _ in range(worker_count - 1)]
    process_items()
    for future in futures:
        if not future.cancel():
            future.result()
    if errors:
        raise errors[0]
    return results
