import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text

from kernmill_app.core.errors import NotFound, SetupError
from kernmill_app.core.settings import Settings
from kernmill_app.store.blobs import chunking, storage
from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.db import schema
from kernmill_app.store.db.engine import open_database
from kernmill_app.store.db.migration import migrate_database
from kernmill_app.store.repositories import datasets, keys
from kernmill_solver.model.archive import read_archive
from kernmill_solver.readers import read_array
from kernmill_solver.tables import Table

CONTENT = bytes(range(256)) * 40


def test_migrations_create_the_declared_tables(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_migrate_is_safe_in_concurrent_processes(empty_settings):
    # Alembic has global state, so this needs processes. Forked ones start simultaneously.
    def migrate_once():
        migrate_database(open_database(empty_settings))

    processes = [multiprocessing.get_context("fork").Process(target=migrate_once) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    engine = open_database(empty_settings)
    with engine.connect() as connection:
        assert connection.execute(select(schema.epoch)).all() == [(0,)]
    engine.dispose()


def test_migrate_rejects_a_newer_revision(engine):
    with engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SetupError, match="newer Kernmill"):
        migrate_database(engine)


@pytest.mark.parametrize("url", ["mysql://user:secret@host/name", "sqlite://", "nonsense"])
def test_invalid_database_url_error_omits_the_password(url):
    with pytest.raises(SetupError, match="KERNMILL_DATABASE_URL must be") as error_info:
        open_database(Settings(database_url=url))
    assert "secret" not in str(error_info.value)


def test_admin_key_is_created_once_with_mode_0600(tmp_path):
    settings = Settings(data_dir=tmp_path / "new", admin_key=None)
    with ThreadPoolExecutor(4) as pool:
        admin_keys = set(pool.map(keys.resolve_admin_key, [settings] * 4))
    file = settings.data_dir / "admin.key"
    assert admin_keys == {file.read_text().strip()}
    assert file.stat().st_mode & 0o777 == 0o600


def count_chunks(engine):
    with engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(schema.chunks))


def store_dataset(engine, dataset_id):
    row = {"name": "", "sha256": "", "size": len(CONTENT), "created_at": 0, "summary": {}}
    with storage.store_file(
        engine, dataset_id, FileContent.from_file(io.BytesIO(CONTENT))
    ) as connection:
        connection.execute(schema.datasets.insert().values(id=dataset_id, **row))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(storage, "TRANSACTION_BYTES", 4096)
    monkeypatch.setattr(chunking, "SMALL_BUFFER_BYTES", 1024)


def test_read_chunks_returns_the_file_until_it_is_deleted(engine, small_chunks):
    store_dataset(engine, "a")
    assert count_chunks(engine) == 3
    assert b"".join(storage.read_chunks(engine, "dataset", "a", len(CONTENT))) == CONTENT
    reader = storage.read_chunks(engine, "dataset", "a", len(CONTENT))
    next(reader)
    datasets.delete_dataset(engine, "a")
    with pytest.raises(NotFound):
        next(reader)
    assert count_chunks(engine) == 0


def test_table_is_stored_without_a_copy_and_loaded_across_chunks(engine, small_chunks):
    table = read_array(np.random.default_rng(0).random((300, 7)))
    content = FileContent.from_writer(table.save)
    assert any(np.shares_memory(np.asarray(chunk), table.matrix) for chunk in content.chunks)
    loaded = datasets.load_table(engine, datasets.create_dataset(engine, "", "", content, {})["id"])
    assert loaded.names == table.names and np.array_equal(loaded.matrix, table.matrix)


@pytest.mark.parametrize("memory_mapped", [False, True])
def test_only_compressible_chunks_are_compressed(engine, monkeypatch, memory_mapped):
    monkeypatch.setattr(chunking, "CHUNK_BYTES", 1 << 18)
    matrix = np.random.default_rng(0).random((40_000, 7))
    matrix[20_000:] = matrix[20_000:] > 0.8
    content = FileContent.from_writer(read_array(matrix).save)
    dataset = datasets.create_dataset(engine, "", "", content, {})
    with engine.connect() as connection:
        query = select(func.length(schema.chunks.c.data), schema.chunks.c.unpacked)
        sizes = connection.execute(query.order_by(schema.chunks.c.position)).all()
    assert sizes[1] == (1 << 18, None)
    assert 3 * sizes[-3][0] < sizes[-3][1] == 1 << 18
    assert np.array_equal(datasets.load_table(engine, dataset["id"], memory_mapped).matrix, matrix)
    file_content = b"".join(storage.read_chunks(engine, "dataset", dataset["id"], dataset["size"]))
    assert file_content == b"".join(content.chunks)


def test_chunk_deleted_during_load_raises_not_found(engine, small_chunks):
    content = FileContent.from_writer(read_array(np.ones((3000, 7))).save)
    dataset = datasets.create_dataset(engine, "", "", content, {})
    with (
        pytest.raises(NotFound),
        storage.open_file(engine, "dataset", dataset["id"], content.size) as file,
    ):
        with engine.begin() as connection:
            connection.execute(schema.chunks.delete().where(schema.chunks.c.position == 20))
        Table.load(file)
    datasets.delete_dataset(engine, dataset["id"])
    with pytest.raises(NotFound):
        datasets.load_table(engine, dataset["id"])


def test_file_deleted_during_parsing_is_not_reported_as_corrupt(engine, small_chunks):
    store_dataset(engine, "a")
    with pytest.raises(NotFound), storage.open_file(engine, "model", "a", len(CONTENT)) as file:
        datasets.delete_dataset(engine, "a")
        read_archive(file)
    with pytest.raises(NotFound), storage.open_file(engine, "model", "a", len(CONTENT)):
        pass


def test_failed_store_deletes_its_chunks(engine, small_chunks):
    with (
        pytest.raises(KeyError),
        storage.store_file(engine, "a", FileContent.from_file(io.BytesIO(CONTENT))),
    ):
        raise KeyError
    assert count_chunks(engine) == 0


def test_only_expired_orphaned_chunks_are_deleted(engine):
    store_dataset(engine, "owned")
    with engine.begin() as connection:
        connection.execute(schema.chunks.update().values(created_at=0))
        for owner, created_at in (("abandoned", 0), ("in_progress", 1e12)):
            row = {"owner": owner, "position": 0, "created_at": created_at, "data": b""}
            connection.execute(schema.chunks.insert(), row)
    storage.delete_orphaned_chunks(engine)
    with engine.connect() as connection:
        assert set(connection.scalars(select(schema.chunks.c.owner))) == {"owned", "in_progress"}


def test_sqlite_without_returning_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    with pytest.raises(SetupError, match=r"needs 3\.35"):
        open_database(Settings(data_dir=tmp_path, database_url=None))
