"""Identifying a database as Kernmill's, and migrating its schema."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources

from filelock import FileLock
from sqlalchemy import Connection, Engine, MetaData, NullPool, create_engine, inspect

from kernmill_app.core.errors import SetupError
from kernmill_app.store.db import schema

VERSION_TABLE = "alembic_version"

_ADVISORY_LOCK_ID = 0x6B65726E
# Four times the default, which halves the time to store a file and adds little to a small commit.
_SQLITE_PAGE_BYTES = 16_384
# Every revision has these columns. Other programs also use Alembic, and revision ids like "0001".
_SIGNATURE_COLUMNS = {
    VERSION_TABLE: {"version_num"},
    "alias_moves": {"alias", "action", "model"},
    "chunks": {"owner", "position", "data"},
    "epoch": {"value"},
}


def migrate_database(engine: Engine) -> None:
    """Apply the pending migrations in one transaction. Processes may call this concurrently."""
    with acquire_migration_lock(engine) as connection:
        upgrade_schema(connection, "head")


@contextmanager
def acquire_migration_lock(engine: Engine) -> Iterator[Connection]:
    """Yield a transaction that holds the migration lock.

    Raises `SetupError`, before any change, if the database belongs to another program.
    """
    if engine.dialect.name == "postgresql":
        with engine.begin() as connection:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_ID})")
            if not has_kernmill_schema(connection):
                _check_no_foreign_tables(connection)
                _check_postgres_encoding(connection)
            yield connection
        return
    # A change of journal mode ignores the busy timeout, so SQLite's own lock is not enough.
    with FileLock(f"{engine.url.database}.lock"), engine.begin() as connection:
        if not has_kernmill_schema(connection):
            _check_no_foreign_tables(connection)
            connection.exec_driver_sql(f"PRAGMA page_size = {_SQLITE_PAGE_BYTES}")
            connection.exec_driver_sql("PRAGMA auto_vacuum = FULL")  # Deletions shrink the file.
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield connection


def has_kernmill_schema(connection: Connection) -> bool:
    """Whether any release of Kernmill has created its tables in this database."""
    inspector = inspect(connection)
    return all(
        inspector.has_table(table_name)
        and column_names <= {column["name"] for column in inspector.get_columns(table_name)}
        for table_name, column_names in _SIGNATURE_COLUMNS.items()
    )


def read_revision(connection: Connection) -> str:
    return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar_one()


def upgrade_schema(connection: Connection, revision: str) -> None:
    """Run the migrations up to `revision`, which may be "head"."""
    # Alembic is slow to import, and most processes never migrate.
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config()
    script_directory = str(resources.files("kernmill_migrations"))
    config.set_main_option("script_location", script_directory.replace("%", "%%"))
    config.attributes["connection"] = connection
    try:
        command.upgrade(config, revision)
    except CommandError as error:
        raise SetupError(
            f"A newer Kernmill has migrated this database; upgrade this one. ({error})"
        ) from None


def build_revision_metadata(revision: str) -> MetaData:
    """Return the tables that the migrations up to `revision` create, without `VERSION_TABLE`."""
    metadata = MetaData()
    with create_engine("sqlite://", poolclass=NullPool).begin() as connection:
        upgrade_schema(connection, revision)
        metadata.reflect(connection, only=lambda table_name, _: table_name != VERSION_TABLE)
    return metadata


def _check_no_foreign_tables(connection: Connection) -> None:
    inspector = inspect(connection)
    foreign_names = {*inspector.get_table_names(), *inspector.get_view_names()}
    # Postgres may be shared. A SQLite file may not, because its journal mode would change.
    if connection.dialect.name == "postgresql":
        foreign_names &= {*schema.metadata.tables, VERSION_TABLE}
    if foreign_names:
        raise SetupError(
            "This database belongs to another program: it has tables that Kernmill did not create "
            f"({', '.join(sorted(foreign_names)[:5])}). Nothing was changed. Set "
            "KERNMILL_DATABASE_URL or --data-dir to a new database."
        )


def _check_postgres_encoding(connection: Connection) -> None:
    encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
    if encoding not in ("UTF8", "SQL_ASCII"):  # SQL_ASCII stores any bytes unchanged.
        raise SetupError(
            f"This database's encoding is {encoding}, which cannot hold all text. Create one with "
            "`createdb --encoding UTF8 --locale C --template template0 NAME`."
        )
