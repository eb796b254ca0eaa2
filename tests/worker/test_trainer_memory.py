"""The tables that a trainer retains between jobs."""

import threading
from multiprocessing import Pipe
from types import SimpleNamespace

from kernmill_worker.trainer.job_tables import JobTables
from kernmill_worker.trainer.main import receive_task


def test_tables_are_released_only_when_no_job_arrives_in_time():
    receiver, sender = Pipe()
    loaded_ids = []
    tables = JobTables(SimpleNamespace(load=loaded_ids.append))
    tables.load_table("a")
    sender.send("first job")
    assert receive_task(receiver, tables, retention_seconds=60) == "first job"
    tables.load_table("a")
    assert loaded_ids == ["a"]

    threading.Timer(0.5, sender.send, ["second job"]).start()
    assert receive_task(receiver, tables, retention_seconds=0) == "second job"
    tables.load_table("a")
    assert loaded_ids == ["a", "a"]


def test_only_tables_of_next_job_are_retained():
    loaded_ids = []
    tables = JobTables(
        SimpleNamespace(load=lambda dataset_id: loaded_ids.append(dataset_id) or dataset_id.upper())
    )
    assert [tables.load_table(dataset_id) for dataset_id in "aba"] == ["A", "B", "A"]
    tables.evict_except(["b", "c"])
    assert [tables.load_table(dataset_id) for dataset_id in "ba"] == ["B", "A"]
    assert loaded_ids == ["a", "b", "a"]
