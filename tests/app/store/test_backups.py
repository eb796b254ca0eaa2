"""Backup and restore, and the disk space that a deletion releases."""

import io
import json
import lzma
import os
from pathlib import Path

import pytest
from sqlalchemy import select, text
from typer.testing import CliRunner

from kernmill.cli import cli
from kernmill_app.core.errors import SetupError
from kernmill_app.core.settings import Settings
from kernmill_app.store.backups import snapshots
from kernmill_app.store.blobs import storage
from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.db import schema
from kernmill_app.store.db.engine import open_database
from kernmill_app.store.repositories import datasets, keys
from tests.examples import cancel_job, make_unique_name
from tests.servers import expect_status
from tests.threaded_servers import ThreadedServer

RELEASE_DIRECTORY = Path(__file__).parents[2] / "upgrades" / "0.1.0"
MIB = 1 << 20


def run_command(*args, data_dir, database_url):
    env = {"KERNMILL_DATA_DIR": str(data_dir), "KERNMILL_DATABASE_URL": database_url}
    result = CliRunner().invoke(cli, [*map(str, args), "--json"], env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def store_dataset(engine, dataset_id, size):
    row = {"name": "", "sha256": "", "size": size, "created_at": 0, "summary": {}}
    content = FileContent.from_file(io.BytesIO(os.urandom(size)))
    with storage.store_file(engine, dataset_id, content) as connection:
        connection.execute(schema.datasets.insert().values(id=dataset_id, **row))


def read_all_rows(engine):
    with engine.connect() as connection:
        tables = schema.metadata.sorted_tables
        return [
            connection.execute(select(table).order_by(*table.primary_key)).all() for table in tables
        ]


def test_backup_of_a_running_server_restores_into_the_other_dialect(
    service, stock, postgres, tmp_path
):
    alias, model = make_unique_name("restored"), stock.flowers_model
    rows = [[1.1, 2, "clay"], [None, 0, "sand"]]
    expect_status(service.http.put(f"/v1/aliases/{alias}", json={"model": model}))
    key = expect_status(
        service.http.post("/v1/keys", json={"name": "restored", "role": "train"}), 201
    )
    paths = [f"/v1/models/{model}", f"/v1/aliases/{alias}/history", "/v1/datasets"]
    unfinished_jobs = [service.submit(stock.long_running_spec), service.submit(stock.rings_spec)]
    expected = [expect_status(service.http.get(path)) for path in paths]
    url = service.settings.get("database_url")
    row_counts = run_command(
        "backup", tmp_path / "backup", data_dir=service.data_dir, database_url=url
    )
    for job in unfinished_jobs:
        cancel_job(service, job)
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o600

    target_settings = {} if url else {"database_url": postgres.create_empty_database()}
    restored = ThreadedServer(tmp_path, **target_settings)
    target_options = {
        "data_dir": restored.data_dir,
        "database_url": target_settings.get("database_url"),
    }
    assert run_command("restore", tmp_path / "backup", **target_options) == row_counts
    with restored, restored.client(key["key"]) as client:
        assert [expect_status(client.get(path)) for path in paths] == expected
        assert restored.predict(alias, rows) == service.predict(alias, rows)
        assert cancel_job(restored, unfinished_jobs[0])["status"] == "cancelled"
        assert restored.wait_for_job(unfinished_jobs[1])["status"] == "succeeded"


def test_backup_is_a_consistent_snapshot(engine, tmp_path, monkeypatch):
    store_dataset(engine, "before", 9 * MIB)
    expected, copy_tables = read_all_rows(engine), snapshots._copy_tables

    def copy_after_concurrent_writes(*arguments):
        store_dataset(engine, "concurrent", 10)
        datasets.delete_dataset(engine, "before")
        return copy_tables(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "_copy_tables", copy_after_concurrent_writes)
        assert snapshots.create_backup(engine, tmp_path / "backup")["datasets"] == 1
    with pytest.raises(SetupError, match="already holds data"):
        snapshots.restore_backup(engine, tmp_path / "backup")
    assert datasets.get_dataset(engine, "concurrent")
    datasets.delete_dataset(engine, "concurrent")
    snapshots.restore_backup(engine, tmp_path / "backup")
    assert read_all_rows(engine) == expected


def test_old_revision_is_backed_up_unchanged_and_migrated_on_restore(engine, tmp_path):
    (tmp_path / "old.db").write_bytes(
        lzma.decompress((RELEASE_DIRECTORY / "sqlite.db.xz").read_bytes())
    )
    release_engine = open_database(Settings(database_url=f"sqlite:///{tmp_path}/old.db"))
    row_counts = snapshots.create_backup(release_engine, tmp_path / "backup")
    with release_engine.connect() as connection:
        assert connection.scalar(text("SELECT version_num FROM alembic_version")) == "0001"
    release_engine.dispose()
    assert snapshots.restore_backup(engine, tmp_path / "backup") == row_counts
    record = json.loads(lzma.decompress((RELEASE_DIRECTORY / "sqlite.json.xz").read_bytes()))
    assert keys.find_caller(engine, record["key"])
    assert any(read_all_rows(engine))  # Reads every column of the current schema.


def test_corrupt_backup_leaves_the_database_unchanged(engine, tmp_path):
    store_dataset(engine, "dataset", MIB)
    snapshots.create_backup(engine, tmp_path / "backup")
    datasets.delete_dataset(engine, "dataset")
    initial_rows = read_all_rows(engine)
    intact_content = (tmp_path / "backup").read_bytes()
    for content in (b"tenure,spend\n" * 99, b"", intact_content[: len(intact_content) // 2]):
        (tmp_path / "backup").write_bytes(content)
        with pytest.raises(SetupError, match="no readable Kernmill data"):
            snapshots.restore_backup(engine, tmp_path / "backup")
        assert read_all_rows(engine) == initial_rows


def test_backup_rejects_a_missing_database_and_the_database_path(tmp_path):
    engine = open_database(Settings(data_dir=tmp_path, database_url=None))
    with pytest.raises(SetupError, match="There is no database"):
        snapshots.create_backup(engine, tmp_path / "backup")
    (tmp_path / "kernmill.db").touch()
    with pytest.raises(SetupError, match="the database itself"):
        snapshots.create_backup(engine, tmp_path / "kernmill.db")


def measure_disk_usage(engine):
    if engine.dialect.name == "sqlite":
        return sum(
            path.stat().st_size for path in Path(engine.url.database).parent.glob("kernmill.db*")
        )
    with engine.connect() as connection:
        return connection.scalar(text("SELECT pg_total_relation_size('chunks')"))


def test_deletion_releases_disk_space(engine):
    store_dataset(engine, "first", 9 * MIB)
    store_dataset(engine, "second", 9 * MIB)
    assert measure_disk_usage(engine) > 18 * MIB
    datasets.delete_dataset(engine, "first")
    if engine.dialect.name == "postgresql":  # Free space before the end of a table is reused.
        store_dataset(engine, "third", 9 * MIB)
        assert measure_disk_usage(engine) < 20 * MIB
        datasets.delete_dataset(engine, "third")
    else:
        assert measure_disk_usage(engine) < 10 * MIB
    datasets.delete_dataset(engine, "second")
    assert measure_disk_usage(engine) < MIB
