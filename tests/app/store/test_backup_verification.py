"""`restore` rejects a corrupt backup before it writes anything."""

import lzma
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from kernmill_app.core.errors import SetupError
from kernmill_app.core.settings import Settings
from kernmill_app.store.backups import snapshots
from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.db.engine import open_database
from kernmill_app.store.db.migration import migrate_database
from kernmill_app.store.repositories import datasets
from kernmill_solver.readers import read_array

RELEASE_DATABASES = sorted((Path(__file__).parents[2] / "upgrades").glob("*/sqlite.db.xz"))
# SQLite's own integrity check passes after each of these.
CORRUPTING_STATEMENTS = [
    "UPDATE models SET summary = substr(summary, 2)",
    "UPDATE jobs SET spec = CAST(x'7bff7d' AS TEXT)",
    "UPDATE datasets SET created_at = 'text'",
    "DELETE FROM chunks WHERE owner = (SELECT max(id) FROM models)",
    "DELETE FROM models",
    "DELETE FROM epoch",
    "DROP TABLE labels",
    "UPDATE alembic_version SET version_num = '9999'",
    "ALTER TABLE keys RENAME COLUMN role TO rule",
]


def open_sqlite(path):
    return open_database(Settings(database_url=f"sqlite:///{path}"))


def restore_into_new_database(backup_path):
    engine = open_sqlite(backup_path.with_name("restored.db"))
    try:
        return snapshots.restore_backup(engine, backup_path)
    finally:
        engine.dispose()


def assert_rejected(backup_path, content):
    backup_path.write_bytes(content)
    with pytest.raises(SetupError, match="no readable Kernmill data"):
        restore_into_new_database(backup_path)
    assert not backup_path.with_name("restored.db").exists()


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


def corrupt_largest_chunk(backup_path, table_name):
    """Return the backup's content with one bit flipped in the largest chunk that the table owns."""
    corrupt_path = Path(shutil.copy(backup_path, backup_path.with_name("copy")))
    with closing(sqlite3.connect(corrupt_path)) as connection:
        (row_id,) = connection.execute(
            f"SELECT chunks.rowid FROM chunks JOIN {table_name} ON id = owner "
            "ORDER BY length(data) DESC"
        ).fetchone()
        with connection.blobopen("chunks", "data", row_id) as chunk:
            chunk[200] ^= 1  # In the data of the first zip member.
    return corrupt_path.read_bytes()


def write_legacy_backup(release_database, directory):
    """Write a release's data in that release's backup format, which has no checksum."""
    database_path, backup_path = directory / "release.db", directory / "backup"
    database_path.write_bytes(lzma.decompress(release_database.read_bytes()))
    with closing(sqlite3.connect(database_path)) as connection:
        connection.execute("VACUUM INTO ?", [str(backup_path)])
    return backup_path


@pytest.mark.parametrize("release_database", RELEASE_DATABASES, ids=lambda path: path.parent.name)
def test_backup_of_a_release_restores_only_if_intact(release_database, tmp_path):
    backup_path = write_legacy_backup(release_database, tmp_path)
    content = backup_path.read_bytes()
    corrupt_contents = [corrupt_largest_chunk(backup_path, name) for name in ("datasets", "models")]
    for missing_bytes in (1, 1000, 16_384):
        assert_rejected(backup_path, content[:-missing_bytes])
    for corrupt_content in corrupt_contents:
        assert_rejected(backup_path, corrupt_content)
    middle = len(content) // 2
    assert_rejected(backup_path, content[:middle] + bytes(16_384) + content[middle + 16_384 :])
    backup_path.write_bytes(content)
    assert restore_into_new_database(backup_path)["models"] > 10


@pytest.mark.parametrize("statement", CORRUPTING_STATEMENTS)
def test_backup_without_checksum_is_checked_row_by_row(statement, tmp_path):
    backup_path = write_legacy_backup(RELEASE_DATABASES[0], tmp_path)
    with closing(sqlite3.connect(backup_path)) as connection, connection:
        connection.execute(statement)
    assert_rejected(backup_path, backup_path.read_bytes())


@pytest.fixture
def current_backup(tmp_path):
    """A backup of one dataset that is stored in several LZ4 chunks."""
    engine = open_sqlite(tmp_path / "source.db")
    migrate_database(engine)
    table = read_array(np.random.default_rng(0).random((60_000, 10)) > 0.95)
    datasets.create_dataset(
        engine, "customers.csv", "", FileContent.from_writer(table.save), {"rows": 60_000}
    )
    snapshots.create_backup(engine, tmp_path / "backup")
    engine.dispose()
    return tmp_path / "backup"


def test_checksum_detects_changes_that_leave_valid_values(current_backup):
    content = current_backup.read_bytes()
    assert_rejected(current_backup, content[:-1000])
    for value in (b"customers.csv", b"60000"):
        assert_rejected(current_backup, flip_bit(content, content.index(value)))
    current_backup.write_bytes(content)
    with closing(sqlite3.connect(current_backup)) as connection:
        connection.execute("VACUUM")  # Changes the bytes of the file, and none of its rows.
    assert restore_into_new_database(current_backup)["datasets"] == 1


def test_compressed_chunks_are_checked_without_checksum(current_backup, tmp_path):
    with closing(sqlite3.connect(current_backup)) as connection:
        connection.execute("PRAGMA application_id = 0")
    assert_rejected(tmp_path / "corrupt", corrupt_largest_chunk(current_backup, "datasets"))
    assert restore_into_new_database(current_backup)["datasets"] == 1
