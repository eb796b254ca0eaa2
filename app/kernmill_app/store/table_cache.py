"""An in-memory cache of loaded datasets."""

import logging
import sys
import threading
import time
from contextlib import suppress

import numpy as np
from cachetools import LRUCache
from sqlalchemy import Engine

from kernmill_app.core.memory import release_unused_memory
from kernmill_app.store.repositories import datasets
from kernmill_solver.tables import Table

log = logging.getLogger(__name__)

_EVICTION_INTERVAL_SECONDS = 1
_POINTER_BYTES = 8
# Allowances for a name's entry in the index of column positions, and for the objects that
# describe a column of a type other than number.
_COLUMN_INDEX_BYTES = 80
_COLUMN_TYPE_BYTES = 400
_TABLE_OVERHEAD_BYTES = 4096
# SQLite and Postgres limit the number of parameters in one query.
_MAX_IDS_PER_QUERY = 10_000


def estimate_table_bytes(table: Table) -> int:
    """Estimate the memory that `table` retains, including its names and text values."""
    matrix = table.matrix
    arrays = (
        [matrix] if isinstance(matrix, np.ndarray) else [matrix.data, matrix.indices, matrix.indptr]
    )
    string_lists = [table.names, table.warnings, *table.levels.values()]
    return (
        sum(array.nbytes for array in arrays)
        + sum(sum(map(sys.getsizeof, strings)) for strings in string_lists)
        + _POINTER_BYTES * sum(map(len, string_lists))
        + _COLUMN_INDEX_BYTES * len(table.names)
        + _COLUMN_TYPE_BYTES * len(table.schema.column_types)
        + _TABLE_OVERHEAD_BYTES
    )


class TableCache:
    """A thread-safe LRU cache of tables by dataset id. Datasets are immutable.

    Any process may delete a dataset, so while the cache is not empty, a thread evicts the deleted
    ones every `_EVICTION_INTERVAL_SECONDS`.

    Parameters
    ----------
    engine : Engine
        The database to load datasets from.
    capacity_bytes : int
        The limit on the sum of `estimate_table_bytes`.
    """

    def __init__(self, engine: Engine, capacity_bytes: int) -> None:
        self._engine = engine
        self._tables: LRUCache[str, Table] = LRUCache(capacity_bytes, estimate_table_bytes)
        self._lock = threading.Lock()
        self._is_polling = False

    def load(self, dataset_id: str) -> Table:
        with self._lock:
            table = self._tables.get(dataset_id)
        if table is None:
            table = datasets.load_table(self._engine, dataset_id)
            self.add(dataset_id, table)
        return table

    def add(self, dataset_id: str, table: Table) -> None:
        """Cache `table`, unless it is larger than the capacity."""
        with self._lock, suppress(ValueError):
            self._tables[dataset_id] = table
            if not self._is_polling:
                threading.Thread(target=self._poll_for_deletions, daemon=True).start()
                self._is_polling = True

    def _poll_for_deletions(self) -> None:
        while True:
            time.sleep(_EVICTION_INTERVAL_SECONDS)
            with self._lock:
                cached_ids = list(self._tables)
                if not cached_ids:
                    self._is_polling = False
                    return
            try:
                for start in range(0, len(cached_ids), _MAX_IDS_PER_QUERY):
                    self._evict_deleted(cached_ids[start : start + _MAX_IDS_PER_QUERY])
            except Exception as error:  # The thread must outlast a database outage.
                log.debug("Could not check the table cache for deleted datasets: %s", error)

    def _evict_deleted(self, cached_ids: list[str]) -> None:
        existing_ids = datasets.get_hashes(self._engine, cached_ids).keys()
        deleted_ids = [dataset_id for dataset_id in cached_ids if dataset_id not in existing_ids]
        with self._lock:
            for dataset_id in deleted_ids:
                self._tables.pop(dataset_id, None)
        if deleted_ids:
            release_unused_memory()
