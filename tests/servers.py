"""Real Postgres, Redis and Kernmill processes on free loopback ports, for tests and benchmarks."""

import os
import pwd
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psycopg
import redis

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
# The first start compiles the solver, possibly on a busy machine.
START_TIMEOUT_SECONDS = 600


class NotInstalledError(Exception):
    """A program that a test requires is not installed."""


def list_package_directories(checkout):
    """Return the directory of each package that the wheel of `checkout` installs."""
    return [checkout / "kernmill", *sorted(checkout.glob("*/kernmill_*"))]


def build_python_path(checkout):
    """Return a `PYTHONPATH` that imports every package from `checkout`."""
    return os.pathsep.join(str(package.parent) for package in list_package_directories(checkout))


def wait_until(condition, timeout_seconds=60.0):
    """Poll `condition()` and return its first truthy value, or raise `TimeoutError`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} is still false after {timeout_seconds} s")
        time.sleep(0.05)
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _terminate_process(process):
    process.terminate()
    try:
        process.wait(30)
    finally:
        process.kill()


class PostgresServer:
    """A new Postgres cluster in `directory`. `durable` enables fsync."""

    def __init__(self, directory, durable):
        initdb = shutil.which("initdb") or max(
            Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
        )
        if initdb is None:
            raise NotInstalledError("Postgres is not installed")
        self._bin_directory = Path(initdb).resolve().parent
        self._directory = directory
        self._user_options: dict[str, Any] = {}
        if os.geteuid() == 0:  # Postgres refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(directory, nobody.pw_uid, nobody.pw_gid)
            self._user_options = {"user": nobody.pw_uid, "group": nobody.pw_gid}
        port, fsync = find_free_port(), "on" if durable else "off"
        self._base_url = f"postgresql://kernmill@127.0.0.1:{port}"
        self._options = f"-p {port} -h 127.0.0.1 -k {directory} -c fsync={fsync}"
        self._run_program(
            "initdb", "-U", "kernmill", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"
        )

    def _run_program(self, program, *args, check=True):
        command = [self._bin_directory / program, "-D", f"{self._directory}/data", *args]
        options = {"check": check, "cwd": self._directory, "stdout": subprocess.DEVNULL}
        return subprocess.run(command, **options, **self._user_options).returncode

    def is_running(self):
        return self._run_program("pg_ctl", "status", check=False) == 0

    def start(self):
        self._run_program(
            "pg_ctl", "-o", self._options, "-l", f"{self._directory}/log", "-w", "start"
        )

    def stop(self):
        """Stop with no checkpoint, as in a crash, so that the next start replays the WAL."""
        if self.is_running():
            self._run_program("pg_ctl", "-m", "immediate", "-w", "stop")

    def create_empty_database(self):
        """Create an empty database and return its URL."""
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(f"{self._base_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._base_url}/{name}"


@contextmanager
def run_postgres_server(durable=False, parent_directory=None):
    with tempfile.TemporaryDirectory(
        prefix="kernmill-postgres-", dir=parent_directory
    ) as directory:
        server = PostgresServer(directory, durable)
        server.start()
        try:
            yield server
        finally:
            server.stop()


class RedisServer:
    """A Redis server with persistence disabled."""

    def __init__(self):
        if shutil.which("redis-server") is None:
            raise NotInstalledError("Redis is not installed")
        self._port = find_free_port()
        self.url = f"redis://127.0.0.1:{self._port}"

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._is_responding)

    def _is_responding(self):
        with suppress(redis.ConnectionError), redis.from_url(self.url) as client:
            return client.ping()

    def stop(self):
        _terminate_process(self.process)


@contextmanager
def run_redis_server():
    server = RedisServer()
    server.start()
    try:
        yield server
    finally:
        server.stop()


class KernmillServer:
    """`kernmill serve` with one worker: a local one, or `kernmill worker` if `redis_url` is set.

    Entering the context starts it. `http` is then a client that sends the admin `key` to `url`.

    Parameters
    ----------
    directory : path-like
        The working directory, which holds `log` and `data_dir`.
    *serve_args : str
        More arguments for `kernmill serve`.
    **settings
        KERNMILL_* environment variables, in lower case and without the prefix.
    """

    script = "from kernmill.cli import main; main()"

    def __init__(self, directory, *serve_args, **settings):
        self.directory = Path(directory)
        self.settings = settings
        self.log = self.directory / "log"
        self._serve_args = serve_args
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith("KERNMILL_")},
            **{f"KERNMILL_{name.upper()}": str(value) for name, value in settings.items()},
            "PYTHONPATH": build_python_path(REPOSITORY_ROOT),
            "XDG_STATE_HOME": str(self.directory / "state"),
        }
        self.data_dir = self.directory / "kernmill-data"
        # Set by `start`: the two processes, and the client.
        self.api: Any = None
        self.worker: Any = None
        self.http: Any = None

    def launch(self, *args):
        """Start `kernmill *args` with this environment and log file, and return its process."""
        command = [sys.executable, "-c", self.script, *args]
        with self.log.open("a") as log:
            return subprocess.Popen(
                command, env=self.env, cwd=self.directory, stdout=log, stderr=log
            )

    def start(self):
        has_redis = "redis_url" in self.settings
        url = self.launch_api(worker_count=0 if has_redis else 1)
        self.worker = self.launch("worker") if has_redis else None
        self.connect(url)
        self.wait_for_log("Worker ready")

    def launch_api(self, worker_count):
        """Start `kernmill serve`, and return its URL."""
        self.log.write_text("")
        options = ["--port", "0", "--workers", str(worker_count), *self._serve_args]
        self.api = self.launch("serve", *options)
        return self.wait_for_log(r"Kernmill is at (http://[\d.:]+)")[1]

    def connect(self, url):
        """Set `url`, `key` and `http`, and wait until the API is ready."""
        self.url = url
        self.key = self.settings.get("admin_key") or (self.data_dir / "admin.key").read_text()
        self.key = self.key.strip()
        self.http = self.client(self.key)
        wait_until(lambda: self.http.get("/readyz").is_success, START_TIMEOUT_SECONDS)

    def wait_for_log(self, pattern):
        """Wait until the log matches the regular expression `pattern`, and return the match."""

        def search_log():
            if self.api.poll() is not None:
                raise RuntimeError(f"kernmill serve has exited:\n{self.log.read_text()}")
            return re.search(pattern, self.log.read_text())

        return wait_until(search_log, START_TIMEOUT_SECONDS)

    def client(self, key):
        """Return a new HTTP client that sends `key`, or no credentials if it is None."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=330, trust_env=False)

    def stop(self):
        if self.http:
            self.http.close()
        for process in filter(None, (self.worker, self.api)):
            _terminate_process(process)

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def upload(self, content, name="data.csv", **options):
        """Upload a dataset and return its id."""
        response = self.http.post("/v1/datasets", params={"name": name, **options}, content=content)
        return expect_status(response, 201)["id"]

    def submit(self, spec):
        """Submit a job and return its id."""
        return expect_status(self.http.post("/v1/jobs", json=spec), 202)["id"]

    def wait_for_job(self, job_id):
        """Return the job once it has finished, or after 300 seconds."""
        return expect_status(self.http.get(f"/v1/jobs/{job_id}", params={"wait": 300}))

    def train(self, spec):
        """Run a job, assert that it succeeds, and return its model's id."""
        job = self.wait_for_job(self.submit(spec))
        assert job["status"] == "succeeded", job
        return job["model"]

    def predict(self, model_id, rows):
        return expect_status(self.http.post(f"/v1/models/{model_id}/predict", json={"rows": rows}))


def expect_status(response, status=200):
    """Assert that `response` has this `status`, and return its JSON body or None."""
    assert response.status_code == status, f"{response.status_code}: {response.text[:2000]}"
    return response.json() if response.content else None


@contextmanager
def run_kernmill_server(setup, *serve_args, **settings):
    """Yield a server with its own durable storage. `setup` is "embedded" or "production"."""
    with tempfile.TemporaryDirectory(prefix="kernmill-") as directory:
        if setup == "embedded":
            with KernmillServer(directory, *serve_args, **settings) as server:
                yield server
            return
        with run_postgres_server(durable=True) as postgres, run_redis_server() as redis_instance:
            urls = {
                "database_url": postgres.create_empty_database(),
                "redis_url": redis_instance.url,
            }
            with KernmillServer(directory, *serve_args, **urls, **settings) as server:
                yield server
