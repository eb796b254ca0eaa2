"""The loaded tables of the trainer's current job."""

from collections.abc import Collection

from kernmill_app.store.table_cache import TableCache
from kernmill_solver.tables import Table


class JobTables:
    """Holds a job's tables for reuse by the next job, even those too large for `table_cache`."""

    def __init__(self, table_cache: TableCache) -> None:
        self._table_cache = table_cache
        self._tables_by_id: dict[str, Table] = {}

    def load_table(self, dataset_id: str) -> Table:
        if dataset_id not in self._tables_by_id:
            self._tables_by_id[dataset_id] = self._table_cache.load(dataset_id)
        return self._tables_by_id[dataset_id]

    def evict_except(self, dataset_ids: Collection[str]) -> None:
        self._tables_by_id = {
            dataset_id: table
            for dataset_id, table in self._tables_by_id.items()
            if dataset_id in dataset_ids
        }
