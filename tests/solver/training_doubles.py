"""Test doubles for training: an in-memory result store, a call recorder and an adjustable clock."""

import io
import math
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.result_store import ResultStore
from kernmill_solver.distributed.serialization import deserialize_result, serialize_result
from kernmill_solver.model.archive import read_archive
from kernmill_solver.pipeline.assist import assist_job
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.training_data.config import DEFAULT_TRAINING_CONFIG


class SimulatedCrash(Exception):
    pass


class InMemoryResultStore(ResultStore):
    """Holds serialized results, and raises `SimulatedCrash` once it has `crash_after` of them."""

    def __init__(self, crash_after=math.inf, timeout_seconds=60):
        self.crash_after = crash_after
        self.results = {}
        self.put_counts = Counter()
        self._timeout_seconds = timeout_seconds
        self._claimed = set()
        self._lock = threading.Lock()

    @property
    def wait_timeout_seconds(self):
        return self._timeout_seconds

    def try_claim(self, subtask):
        with self._lock:
            if len(self.results) >= self.crash_after:
                raise SimulatedCrash
            has_claim = subtask not in self._claimed and subtask not in self.results
            self._claimed.add(subtask)
        return None if has_claim else self.get_result(subtask), has_claim

    def get_result(self, subtask):
        return deserialize_result(self.results[subtask]) if subtask in self.results else None

    def put_result(self, subtask, result, seconds):
        self.put_counts[subtask] += 1
        return deserialize_result(self.results.setdefault(subtask, serialize_result(result)))

    def release_claim(self, subtask):
        self._claimed.discard(subtask)


def read_model_contents(model):
    """Return the header and the array bytes of the model's file, for exact comparison."""
    model.save(buffer := io.BytesIO())
    header, arrays = read_archive(buffer)
    return header, {name: array.tobytes() for name, array in arrays.items()}


def assert_helpers_preserve_model(spec, load_table, n_helpers, config=DEFAULT_TRAINING_CONFIG):
    """Train with helper threads that share only a result store, and compare with training alone."""
    store = InMemoryResultStore()
    with ThreadPoolExecutor(n_helpers) as pool:
        contexts = [ExecutionContext.create_root(None, None, store) for _ in range(n_helpers)]
        helpers = [pool.submit(assist_job, spec, load_table, each, config) for each in contexts]
        distributed = train_model(spec, load_table, result_store=store, config=config)
    for helper in helpers:
        helper.result()
    expected = train_model(spec, load_table, config=config)
    assert read_model_contents(distributed) == read_model_contents(expected)
    assert {count for subtask, count in store.put_counts.items() if not subtask.nested} == {1}


def record_calls(monkeypatch, module, name):
    """Return a list that receives the positional arguments of each call to a module's function."""
    calls, function = [], getattr(module, name)

    def wrapper(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(module, name, wrapper)
    return calls


def make_time_skipping_monitor(monkeypatch, condition, seconds):
    """Return a monitor that puts `time.monotonic` ahead by `seconds` once `condition` holds."""
    real_monotonic, offset = time.monotonic, 0
    monkeypatch.setattr(time, "monotonic", lambda: real_monotonic() + offset)

    def skip_time(progress):
        nonlocal offset
        if condition(progress):
            offset = seconds

    return skip_time
