"""No command changes a database that belongs to another program."""

from pathlib import Path

import pytest
from sqlalchemy import inspect

from kernmill_app.core.errors import SetupError
from kernmill_app.core.settings import Settings
from kernmill_app.store.backups import snapshots
from kernmill_app.store.db.engine import open_database
from kernmill_app.store.db.migration import migrate_database

VERSION_TABLE = "CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)"
FOREIGN_SCHEMAS = {
    "unknown_revision": [VERSION_TABLE, "INSERT INTO alembic_version VALUES ('ae1027a6acf')"],
    "same_revision_id": [
        VERSION_TABLE,
        "INSERT INTO alembic_version VALUES ('0003')",
        "CREATE TABLE jobs (title TEXT)",
    ],
    "empty_version_table": [VERSION_TABLE],
    "same_table_names": ["CREATE TABLE jobs (title TEXT)", "CREATE TABLE models (make TEXT)"],
}


@pytest.fixture(scope="module")
def backup_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("backup")
    engine = open_database(Settings(data_dir=directory, database_url=None))
    migrate_database(engine)
    snapshots.create_backup(engine, directory / "backup")
    engine.dispose()
    return directory / "backup"


@pytest.fixture
def empty_engine(empty_settings):
    engine = open_database(empty_settings)
    yield engine
    engine.dispose()


def execute_statements(engine, statements):
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def dump_database(engine):
    if engine.dialect.name == "sqlite":
        engine.dispose()
        return Path(engine.url.database).read_bytes()
    with engine.connect() as connection:
        return {
            name: connection.exec_driver_sql(f"SELECT * FROM {name}").all()
            for name in inspect(connection).get_table_names()
        }


@pytest.mark.parametrize("schema_name", FOREIGN_SCHEMAS)
def test_foreign_database_is_rejected_and_unchanged(empty_engine, backup_path, schema_name):
    execute_statements(empty_engine, FOREIGN_SCHEMAS[schema_name])
    expected = dump_database(empty_engine)
    with pytest.raises(SetupError, match="belongs to another program"):
        snapshots.restore_backup(empty_engine, backup_path)
    with pytest.raises(SetupError, match="belongs to another program"):
        migrate_database(empty_engine)
    with pytest.raises(SetupError, match="no readable Kernmill data"):
        snapshots.create_backup(empty_engine, backup_path.with_name("foreign"))
    assert dump_database(empty_engine) == expected


def test_unrelated_tables_are_kept_in_postgres_and_rejected_in_sqlite(empty_engine, backup_path):
    execute_statements(empty_engine, ["CREATE TABLE orders AS SELECT 7 AS quantity"])
    if empty_engine.dialect.name == "sqlite":
        with pytest.raises(SetupError, match=r"belongs to another program.*orders"):
            migrate_database(empty_engine)
    else:
        migrate_database(empty_engine)
        snapshots.restore_backup(empty_engine, backup_path)
        assert dump_database(empty_engine)["orders"] == [(7,)]


def test_restore_keeps_the_tables_of_a_newer_release(engine, backup_path):
    execute_statements(engine, ["UPDATE alembic_version SET version_num = '9999'"])
    expected = dump_database(engine)
    with pytest.raises(SetupError, match="newer Kernmill"):
        snapshots.restore_backup(engine, backup_path)
    assert dump_database(engine) == expected
