"""A parallel map across processes that all run the same code on the same data.

For each item, `map_subtasks` consults the result store: this process computes the unclaimed
subtasks and reads the results of the others. A subtask is deterministic and is named by its inputs,
so the model does not depend on which process computed what, and a duplicate computation costs only
time. Without a result store, `map_subtasks` is a map over threads.
"""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from kernmill_solver.common.progress import Progress
from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.result_store import Subtask, hash_inputs

Item = TypeVar("Item")
Result = TypeVar("Result")

_MIN_POLL_SECONDS = 0.005
_MAX_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class SubtaskDefinition(Generic[Item, Result]):
    """How to compute and identify one kind of subtask.

    Parameters
    ----------
    kind : str
        Subtasks of one kind should take about the same time.
    compute : callable
        Maps `(item, context)` to a result that `serialize_result` accepts. It is also called after
        the deadline, and must then return quickly.
    get_key : callable
        Maps an item to a value whose `repr` holds every input that the context's scope does not.
    nested : bool
        Whether `compute` distributes further subtasks, in which case idle processes also run it.
    threaded : bool
        Whether items run on parallel threads. If false, each item in turn has all threads.
    """

    kind: str
    compute: Callable[[Item, ExecutionContext], Result]
    get_key: Callable[[Item], Any] = lambda item: item
    nested: bool = False
    threaded: bool = True


def map_subtasks(
    definition: SubtaskDefinition[Item, Result], items: Sequence[Item], context: ExecutionContext
) -> list[Result]:
    """Return the result for each of `items`, in order, whichever process computes it.

    Each item gets an equal part of the context's progress range.
    """
    if context.result_store is None:
        compute = partial(_compute_item, definition, items, context)
        return map_locally(definition, compute, range(len(items)))
    batch = _SubtaskBatch(definition, items, context)
    batch.run_unclaimed()
    return batch.gather_results()


def run_subtask(
    definition: SubtaskDefinition[Item, Result], item: Item, context: ExecutionContext
) -> Result:
    """Return the result for one item."""
    return map_subtasks(definition, [item], context)[0]


def run_unclaimed_subtasks(
    definition: SubtaskDefinition[Item, Result], items: Sequence[Item], context: ExecutionContext
) -> None:
    """Compute and store the subtasks that no process has claimed, and do not wait for the rest."""
    _SubtaskBatch(definition, items, context).run_unclaimed()


def map_locally(
    definition: SubtaskDefinition, function: Callable[[Any], Any], items: Sequence[Any]
) -> list[Any]:
    """Apply `function` to `items` in this process, on threads if `definition` allows."""
    return map_in_parallel(function, items) if definition.threaded else list(map(function, items))


def _compute_item(
    definition: SubtaskDefinition, items: Sequence[Any], context: ExecutionContext, index: int
) -> Any:
    item_context = context.with_progress(index / len(items), (index + 1) / len(items))
    return definition.compute(items[index], item_context)


class _CompletedElsewhere(Exception):
    """Another process has stored the result of a subtask that this one is also computing."""

    def __init__(self, subtask: Subtask, result: Any) -> None:
        self.subtask = subtask
        self.result = result


class _SubtaskBatch:
    """The state of one map over subtasks that uses a result store."""

    def __init__(
        self, definition: SubtaskDefinition, items: Sequence[Any], context: ExecutionContext
    ) -> None:
        assert context.result_store is not None
        self._definition = definition
        self._items = items
        self._context = context
        self._store = context.result_store
        kind = definition.kind
        self._subtasks = [
            Subtask(hash_inputs(context.scope, kind, key), kind, definition.nested)
            for key in map(definition.get_key, items)
        ]
        self._results: list[Any] = [None] * len(items)
        self._pending = set(range(len(items)))

    def run_unclaimed(self) -> None:
        map_locally(self._definition, self._run_if_unclaimed, sorted(self._pending))

    def gather_results(self) -> list[Any]:
        """Poll for other processes' results. Also compute those that are nested or overdue."""
        start_time, poll_seconds = time.monotonic(), _MIN_POLL_SECONDS
        while self._pending:
            is_overdue = time.monotonic() - start_time > self._store.wait_timeout_seconds
            if self._definition.nested or is_overdue or self._context.is_expired:
                # A random choice spreads the idle processes over the pending subtasks.
                self._run_speculatively(random.choice(list(self._pending)))
            else:
                self._context.report_progress()
                time.sleep(poll_seconds)
                poll_seconds = min(1.2 * poll_seconds, _MAX_POLL_SECONDS)
            self.run_unclaimed()
        return self._results

    def _run_if_unclaimed(self, index: int) -> None:
        subtask = self._subtasks[index]
        result, has_claim = self._store.try_claim(subtask)
        if has_claim:
            try:
                result = self._compute_and_store(index, self._context)
            finally:
                self._store.release_claim(subtask)
        if has_claim or result is not None:
            self._set_result(index, result)

    def _run_speculatively(self, index: int) -> None:
        """Compute a subtask that another process has claimed, until either has the result."""
        subtask, next_poll_time = self._subtasks[index], time.monotonic()

        def poll_result(progress: Progress) -> None:
            nonlocal next_poll_time
            if self._context.monitor is not None:
                self._context.monitor(progress)
            if time.monotonic() >= next_poll_time:
                next_poll_time = time.monotonic() + _MAX_POLL_SECONDS
                stored_result = self._store.get_result(subtask)
                if stored_result is not None:
                    raise _CompletedElsewhere(subtask, stored_result)

        try:
            result = self._compute_and_store(index, replace(self._context, monitor=poll_result))
        except _CompletedElsewhere as completed:
            if completed.subtask is not subtask:  # It belongs to an enclosing subtask.
                raise
            result = completed.result
        self._set_result(index, result)

    def _compute_and_store(self, index: int, context: ExecutionContext) -> Any:
        subtask, start_time = self._subtasks[index], time.perf_counter()
        subtask_context = replace(context, scope=subtask.name)
        result = _compute_item(self._definition, self._items, subtask_context, index)
        # A result that the deadline truncated is not stored, unless the subtask is nested: all
        # processes must continue from the same search result.
        if result is None or (context.is_expired and not subtask.nested):
            return result
        return self._store.put_result(subtask, result, time.perf_counter() - start_time)

    def _set_result(self, index: int, result: Any) -> None:
        self._results[index] = result
        self._pending.discard(index)
