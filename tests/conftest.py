"""Session-scoped servers, and the database fixtures and options that all tests share."""

from contextlib import ExitStack
from functools import cache

import pytest

from kernmill_app.core.settings import Settings
from kernmill_app.store.db.engine import open_database
from kernmill_app.store.db.migration import migrate_database
from tests import examples, servers

# Small enough for a test to exceed.
SIZE_LIMITS = {"max_upload_bytes": 40 << 20, "max_body_bytes": 4 << 20}


def pytest_addoption(parser):
    parser.addoption(
        "--examples", type=int, default=5, help="requests that Schemathesis sends to each route"
    )
    parser.addoption(
        "--require-servers",
        action="store_true",
        help="fail instead of skipping if Postgres, PgBouncer, Redis or Chromium is not installed",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group tests that share servers on one xdist worker, so that each server starts once.

    The two long groups start first and the solver's short tests last, so the workers end together.
    """
    ranks = {}
    for item in items:
        group = item.path.stem
        if "cluster" in item.fixturenames:
            group = "clusters"
        elif {"server", "production", "service"} & set(item.fixturenames):
            group = "servers"
        item.add_marker(pytest.mark.xdist_group(group))
        ranks[item] = (
            0 if group in ("clusters", "servers") else 1 + item.nodeid.startswith("tests/solver/")
        )
    items.sort(key=ranks.get)


def yield_server_or_skip(request, run_server):
    """Yield the value of the context manager `run_server()`; skip if it is not installed."""
    with ExitStack() as stack:
        try:
            instance = stack.enter_context(run_server())
        except servers.NotInstalledError as error:
            fail_or_skip = (
                pytest.fail if request.config.getoption("--require-servers") else pytest.skip
            )
            fail_or_skip(str(error))
        yield instance


@pytest.fixture(scope="session")
def postgres(request):
    yield from yield_server_or_skip(request, servers.run_postgres_server)


@pytest.fixture(scope="session")
def redis(request):
    yield from yield_server_or_skip(request, servers.run_redis_server)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The embedded default: SQLite and a local worker. It has `url`, `key`, `env` and `http`."""
    with servers.KernmillServer(tmp_path_factory.mktemp("embedded"), **SIZE_LIMITS) as instance:
        yield instance


@pytest.fixture(scope="session")
def production(tmp_path_factory, postgres, redis):
    """Postgres, Redis, two API processes and `kernmill worker`."""
    with servers.KernmillServer(
        tmp_path_factory.mktemp("production"),
        database_url=postgres.create_empty_database().replace("postgresql:", "postgres:"),
        redis_url=redis.url,
        admin_key="a-key-for-tests",
        api_processes=2,
        model_cache_bytes="64MiB",
        **SIZE_LIMITS,
    ) as instance:
        yield instance


@pytest.fixture(params=["server", "production"], ids=["embedded", "production"])
def service(request):
    """The embedded server and the production server, as two parameters."""
    return request.getfixturevalue(request.param)


_get_shared_examples = cache(examples.SharedExamples)


@pytest.fixture
def stock(service):
    """Datasets and models on `service` that tests share, and therefore must not delete."""
    return _get_shared_examples(service)


@pytest.fixture
def local_stock(server):
    """The `stock` of the embedded server only."""
    return _get_shared_examples(server)


@pytest.fixture(params=["sqlite", "postgres"])
def empty_settings(request, tmp_path):
    """Settings for a database that has no tables yet."""
    url = (
        request.getfixturevalue("postgres").create_empty_database()
        if request.param != "sqlite"
        else None
    )
    return Settings(data_dir=tmp_path, database_url=url, redis_url=None, admin_key=None)


@pytest.fixture
def engine(empty_settings):
    """An engine for a migrated, empty database."""
    engine = open_database(empty_settings)
    migrate_database(engine)
    yield engine
    engine.dispose()
