"""Kernmill leaves no session state on a server connection that a pooler shares."""

import threading
from contextlib import closing
from functools import partial

import psycopg
import pytest
from sqlalchemy import text

from kernmill_app.core.settings import Settings
from kernmill_app.store.db import notifications
from kernmill_app.store.db.engine import (
    disable_synchronous_commit,
    open_database,
    set_idle_transaction_timeout,
)
from kernmill_app.store.db.migration import migrate_database
from tests.conftest import yield_server_or_skip
from tests.examples import GAUSSIAN_FIT_SPEC, make_rings_csv
from tests.pgbouncer import run_pgbouncer
from tests.servers import KernmillServer, expect_status

SESSION_STATE_QUERY = """
    SELECT name FROM pg_settings WHERE source = 'session' AND name NOT LIKE 'transaction%'
    AND name NOT IN ('client_encoding', 'application_name')
    UNION ALL SELECT name FROM pg_prepared_statements
    UNION ALL SELECT pg_listening_channels()
    UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""


@pytest.fixture
def pooled_url(request, postgres):
    """A database whose clients all share one server session."""
    yield from yield_server_or_skip(
        request, partial(run_pgbouncer, postgres.create_empty_database(), pool_size=1)
    )


@pytest.fixture
def open_engine(pooled_url, request):
    def open_pooled_engine():
        engine = open_database(Settings(database_url=pooled_url))
        request.addfinalizer(engine.dispose)
        return engine

    return open_pooled_engine


def read_session_state(url):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(SESSION_STATE_QUERY).fetchall()


def read_setting(engine, name):
    with engine.begin() as connection:
        return connection.scalar(text("SELECT current_setting(:name)"), {"name": name})


def test_settings_apply_only_to_the_transactions_of_their_engine(open_engine, pooled_url):
    durable_engine = open_engine()
    non_durable_engine = disable_synchronous_commit(set_idle_transaction_timeout(open_engine(), 7))
    for _ in range(8):  # By default, psycopg prepares a statement after five executions.
        assert read_setting(non_durable_engine, "synchronous_commit") == "off"
        assert read_setting(durable_engine, "synchronous_commit") == "on"
        assert read_setting(non_durable_engine, "idle_in_transaction_session_timeout") == "7s"
        assert read_setting(durable_engine, "idle_in_transaction_session_timeout") == "0"
    assert read_session_state(pooled_url) == []


def test_isolation_level_ignores_the_session_default(open_engine, pooled_url):
    engine = open_engine()
    assert read_setting(engine, "transaction_isolation") == "read committed"
    with psycopg.connect(pooled_url, autocommit=True) as other_client:
        other_client.execute("SET default_transaction_isolation = 'serializable'")
    assert read_setting(engine, "transaction_isolation") == "read committed"


def test_listener_detects_a_commit_without_subscribing(open_engine, pooled_url):
    engine = open_engine()
    migrate_database(engine)
    with closing(notifications.CommitListener(engine)) as listener:
        assert read_session_state(pooled_url) == []
        with engine.begin() as connection:
            notifications.invalidate_caches(connection)
        waiter = threading.Thread(target=listener.wait, args=(3600,), daemon=True)
        waiter.start()
        waiter.join(30)
        assert not waiter.is_alive()


def test_service_trains_and_predicts_through_the_pooler(pooled_url, tmp_path):
    with KernmillServer(tmp_path, database_url=pooled_url, share_after_seconds=0.001) as server:
        dataset_id = server.upload(make_rings_csv(200))
        model_id = server.train(
            {"dataset": dataset_id, "target": "y", **GAUSSIAN_FIT_SPEC, "evaluate": "cv"}
        )
        assert server.predict(model_id, [[0, 0, 0], [2, 2, 0]])["predictions"] == [-1, 1]
        expect_status(server.http.delete(f"/v1/datasets/{dataset_id}"), 204)
        assert read_session_state(pooled_url) == []
    assert "Traceback" not in server.log.read_text()
