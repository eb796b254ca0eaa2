"""No commit can overlap a checkpoint, which SQLite's WAL-reset bug requires."""

import io
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from kernmill_app.core.settings import Settings
from kernmill_app.store.blobs import storage
from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.db.engine import disable_synchronous_commit, open_database
from kernmill_app.store.db.migration import migrate_database
from kernmill_app.store.repositories import datasets

MIB = 1 << 20
WRITE_LOCK_PROBE = """
import sqlite3, sys
try:
    sqlite3.connect(sys.argv[1], timeout=0).execute("BEGIN IMMEDIATE")
    print("acquired")
except sqlite3.OperationalError as error:
    print(error.sqlite_errorname)
"""


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path, database_url=None)


@pytest.fixture
def sqlite_engine(settings):
    engine = open_database(settings)
    migrate_database(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def probe_results(tmp_path, monkeypatch):
    """The results of another process's attempts to take the write lock as a checkpoint starts."""
    results = []
    connect = sqlite3.connect

    def try_lock_on_checkpoint(statement):
        if "wal_checkpoint" in statement:
            command = [sys.executable, "-I", "-c", WRITE_LOCK_PROBE, tmp_path / "kernmill.db"]
            results.append(subprocess.check_output(command, text=True).strip())

    def connect_with_trace(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.set_trace_callback(try_lock_on_checkpoint)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    monkeypatch.setattr(sqlite3.dbapi2, "connect", connect_with_trace)
    return results


def create_dataset(engine, data):
    return datasets.create_dataset(engine, "", "", FileContent.from_file(io.BytesIO(data)), {})[
        "id"
    ]


def get_wal_size(engine):
    return Path(f"{engine.url.database}-wal").stat().st_size


def test_every_checkpoint_excludes_writers_in_other_processes(probe_results, sqlite_engine):
    dataset_id = create_dataset(sqlite_engine, os.urandom(20 * MIB))
    count_after_write = len(probe_results)
    datasets.delete_dataset(sqlite_engine, dataset_id)
    assert set(probe_results) == {"SQLITE_BUSY"}
    assert 0 < count_after_write < len(probe_results)


def test_no_connection_checkpoints_automatically(settings, sqlite_engine):
    for engine in (sqlite_engine, disable_synchronous_commit(open_database(settings))):
        with engine.connect() as first, engine.connect() as second:
            for connection in (first, second):
                assert connection.exec_driver_sql("PRAGMA wal_autocheckpoint").scalar() == 0
        engine.dispose()


def test_wal_stays_bounded_over_many_small_commits(sqlite_engine):
    data = os.urandom(MIB // 2)
    wal_sizes = []
    for _ in range(80):
        create_dataset(sqlite_engine, data)
        wal_sizes.append(get_wal_size(sqlite_engine))
    assert max(wal_sizes) < 18 * MIB


def test_commit_succeeds_while_a_reader_blocks_the_checkpoint(sqlite_engine):
    data = os.urandom(20 * MIB)
    with sqlite_engine.connect() as reader:
        reader.exec_driver_sql("BEGIN")
        assert reader.exec_driver_sql("SELECT count(*) FROM chunks").scalar() == 0
        dataset_id = create_dataset(sqlite_engine, data)
        assert reader.exec_driver_sql("SELECT count(*) FROM chunks").scalar() == 0
    for _ in range(2):  # The first commit checkpoints, and the second resets the WAL.
        create_dataset(sqlite_engine, b"small")
    assert get_wal_size(sqlite_engine) <= 16 * MIB
    assert b"".join(storage.read_chunks(sqlite_engine, "dataset", dataset_id, len(data))) == data
