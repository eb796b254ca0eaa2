"""The table cache stays within its capacity, and releases deleted datasets."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.db import schema
from kernmill_app.store.repositories import datasets
from kernmill_app.store.table_cache import TableCache
from kernmill_solver.readers import ReadOptions, read_array, read_table
from tests.servers import wait_until

MIB = 1 << 20


def create_dataset(engine, table):
    return datasets.create_dataset(engine, "", "", FileContent.from_writer(table.save), {})["id"]


@pytest.mark.parametrize("empty_settings", ["sqlite"], indirect=True)
@pytest.mark.parametrize("character", ["x", "😀"])
@pytest.mark.parametrize("long_field", ["cell", "column_name"])
def test_capacity_counts_text(engine, tmp_path, long_field, character):
    texts = [f"{index}{character * 2000}" for index in range(100)]
    if long_field == "cell":
        content = "note\n" + "\n".join(texts)
    else:
        content = ",".join(texts) + "\n" + ",".join("1" * len(texts))
    (tmp_path / "data.csv").write_text(content, encoding="utf-8")
    table = read_table(tmp_path / "data.csv", options=ReadOptions(header=True))
    dataset_ids = [create_dataset(engine, table) for _ in range(12)]
    retained_bytes = []
    # One pass may also import modules, compile statements or grow the interpreter's own tables.
    for _ in range(2):
        cache = TableCache(engine, MIB)
        tracemalloc.start()
        try:
            for dataset_id in dataset_ids:
                cache.load(dataset_id)
            gc.collect()
            retained_bytes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert min(retained_bytes) < 1.2 * MIB
    assert cache.load(dataset_ids[-1]) is cache.load(dataset_ids[-1])
    with engine.begin() as connection:  # An empty cache stops its thread.
        connection.execute(schema.datasets.delete())


def test_deleted_dataset_is_evicted_without_a_call_to_the_cache(engine):
    """Another process deletes the dataset, so the cache must poll the database."""
    table = read_array(np.ones((3, 2)))
    cache = TableCache(engine, MIB)
    deleted_id, retained_id = (create_dataset(engine, table) for _ in range(2))
    deleted_reference = weakref.ref(cache.load(deleted_id))
    retained_reference = weakref.ref(cache.load(retained_id))
    assert deleted_reference() is not None
    datasets.delete_dataset(engine, deleted_id)
    wait_until(lambda: deleted_reference() is None, 20)
    assert retained_reference() is not None
    datasets.delete_dataset(engine, retained_id)
