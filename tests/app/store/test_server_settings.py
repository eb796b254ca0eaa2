"""The store and the queue under non-default server settings, failovers and races."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import psycopg
import pytest
from redis import ReadOnlyError
from sqlalchemy import text
from sqlalchemy.exc import OperationalError
from typer.testing import CliRunner

from kernmill.cli import cli
from kernmill_app.core.errors import Conflict, NotFound, ServiceUnavailable, SetupError
from kernmill_app.core.settings import Settings
from kernmill_app.jobs import dispatch, lifecycle
from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.db import notifications, schema
from kernmill_app.store.db.engine import (
    connect_for_reading,
    open_database,
    set_idle_transaction_timeout,
)
from kernmill_app.store.db.health import check_writable
from kernmill_app.store.db.migration import migrate_database
from kernmill_app.store.repositories import aliases, datasets, keys
from kernmill_app.store.repositories.queries import PageRequest
from tests.servers import run_redis_server, wait_until

JOB_FIELDS = {"spec": {}, "key_id": "k", "key_name": "k", "time_limit": 1}


@pytest.fixture
def create_database(postgres):
    """Create a Postgres database, run `statements` with {} as its name, and return an engine."""
    engines = []

    def create_and_open(*statements):
        url = postgres.create_empty_database()
        server_url, _, name = url.rpartition("/")
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement.format(name))
        engines.append(open_database(Settings(database_url=url)))
        return engines[-1]

    yield create_and_open
    for engine in engines:
        engine.dispose()


def build_encoding_statements(encoding):
    return "DROP DATABASE {}", f"CREATE DATABASE {{}} ENCODING {encoding} TEMPLATE template0"


def test_writers_are_serialized_under_any_default_isolation_level(create_database):
    engine = create_database("ALTER DATABASE {} SET default_transaction_isolation = 'serializable'")
    migrate_database(engine)

    def increment_epoch(_):
        with connect_for_reading(engine) as connection:  # Changes the isolation level.
            notifications.read_epoch(connection)
        with engine.begin() as connection:
            notifications.invalidate_caches(connection)
            time.sleep(0.01)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_epoch, range(12)))
    with connect_for_reading(engine) as connection:
        assert notifications.read_epoch(connection) == 12


def test_database_encoding_must_hold_any_text(create_database):
    engine = create_database(*build_encoding_statements("SQL_ASCII"))
    migrate_database(engine)
    assert (
        keys.get_key(engine, keys.create_key(engine, "名前 é", "train")[0]["id"])["name"]
        == "名前 é"
    )
    with pytest.raises(SetupError, match="encoding is LATIN1"):
        migrate_database(create_database(*build_encoding_statements("LATIN1")))


def test_read_only_connection_raises_operational_error_and_is_replaced(create_database):
    engine = create_database()
    migrate_database(engine)
    with engine.begin() as connection:
        connection.execute(text("SET default_transaction_read_only = on"))
    with pytest.raises(OperationalError, match="read-only") as error_info:
        keys.create_key(engine, "a secret", "train")
    assert "a secret" not in str(error_info.value)
    assert keys.create_key(engine, "second", "train")[0]["name"] == "second"


def test_check_writable_reconnects_after_a_failover(create_database):
    engine = create_database()
    with engine.begin() as connection:
        connection.execute(text("SET default_transaction_read_only = on"))
    with pytest.raises(ServiceUnavailable, match="read-only"):
        check_writable(engine)
    check_writable(engine)


def test_idle_transaction_timeout_raises_operational_error(create_database):
    engine = set_idle_transaction_timeout(create_database(), 0.3)
    with engine.connect() as idle_connection, connect_for_reading(engine) as observer:
        session_query = text("SELECT pid FROM pg_stat_activity WHERE pid = :pid")
        pid = idle_connection.scalar(text("SELECT pg_backend_pid()"))
        wait_until(lambda: observer.scalar(session_query, {"pid": pid}) is None)
        with pytest.raises(OperationalError):
            idle_connection.commit()


def test_dataset_cannot_be_deleted_during_job_creation(engine, monkeypatch):
    def delete_concurrently(*args, add_labels=lifecycle.add_labels):
        deletions.append(pool.submit(datasets.delete_dataset, engine, dataset))
        wait(deletions, 0.3)
        add_labels(*args)

    dataset, deletions = datasets.create_dataset(engine, "", "", FileContent(0, []), {})["id"], []
    monkeypatch.setattr(lifecycle, "add_labels", delete_concurrently)
    with ThreadPoolExecutor(1) as pool:
        job = lifecycle.create_job(engine, [dataset], {}, **JOB_FIELDS)
    assert isinstance(deletions[0].exception(), Conflict)

    lifecycle.cancel_job(engine, job["id"])
    datasets.delete_dataset(engine, dataset)
    with pytest.raises(NotFound, match=dataset):
        lifecycle.create_job(engine, [dataset], {}, **JOB_FIELDS)
    assert lifecycle.claim_job(engine, 1) is None


def test_alias_history_is_ordered_despite_clock_skew(engine, monkeypatch):
    row = {"size": 0, "created_at": 0, "lineage": {}, "summary": {}}
    with engine.begin() as connection:
        connection.execute(schema.models.insert(), [row | {"id": model_id} for model_id in "abc"])
    for model, clock_ns in zip("abc", (2e15, 3e15, 1e15), strict=True):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", partial(int, clock_ns))
            aliases.set_alias(engine, "live", model, None, "someone")
    moves = aliases.list_moves(engine, "live", PageRequest(10, None)).items
    assert [move["model"] for move in moves] == ["c", "b", "a"]


def test_queue_reconnects_when_redis_becomes_a_replica(redis):
    job = {"id": "job", "claims": 0, "dispatches": 1}
    with run_redis_server() as replica:
        queue = dispatch.open_queue(replica.url)
        previous_client_id = queue.connection.client_id()
        queue.connection.replicaof(*redis.url.removeprefix("redis://").split(":"))
        with pytest.raises(ReadOnlyError):
            dispatch.push_job(queue, job)
        # A new connection resolves the host name again.
        assert queue.connection.client_id() != previous_client_id


@pytest.mark.parametrize("url", ["redis://:secret/more@127.0.0.1", "secret@127.0.0.1:6379"])
def test_invalid_redis_url_error_omits_the_password(url, monkeypatch):
    monkeypatch.setenv("KERNMILL_REDIS_URL", url)
    result = CliRunner().invoke(cli, ["migrate"])
    assert result.exit_code == 1
    assert "KERNMILL_REDIS_URL: " in result.output and "secret" not in result.output
