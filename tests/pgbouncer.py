"""A real PgBouncer in transaction mode, on a free loopback port."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from tests.servers import NotInstalledError, find_free_port, wait_until

CONFIG_TEMPLATE = """
[databases]
* = host={postgres.host} port={postgres.port} user={postgres.username}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {pool_size}
"""


def _can_connect(url):
    with suppress(psycopg.OperationalError), psycopg.connect(url):
        return True
    return False


@contextmanager
def run_pgbouncer(database_url, pool_size):
    """Yield the pooled URL of `database_url`. All clients share `pool_size` server sessions."""
    executable = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if executable is None:
        raise NotInstalledError("PgBouncer is not installed")
    postgres_url, port = make_url(database_url), find_free_port()
    pooled_url = str(postgres_url.set(port=port))
    with tempfile.TemporaryDirectory(prefix="kernmill-pgbouncer-") as directory:
        config_path = Path(directory, "pgbouncer.ini")
        config_path.write_text(
            CONFIG_TEMPLATE.format(postgres=postgres_url, port=port, pool_size=pool_size)
        )
        # PgBouncer refuses to run as root.
        user_options = ["--user", "nobody"] if os.geteuid() == 0 else []
        with subprocess.Popen([executable, "--quiet", *user_options, config_path]) as process:
            try:
                wait_until(lambda: _can_connect(pooled_url))
                yield pooled_url
            finally:
                process.kill()
