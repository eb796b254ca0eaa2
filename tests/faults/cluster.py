"""A service for fault injection, with two single-threaded workers and its own stores and disk."""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import httpx
import psutil

from kernmill_app.core.settings import Settings
from kernmill_app.store.db.engine import open_database
from tests import servers
from tests.examples import list_spawned_children
from tests.servers import START_TIMEOUT_SECONDS, wait_until

WORKER_COUNT = 2
SHORT_TIMEOUT_SETTINGS = {"lease_seconds": 2, "share_after_seconds": 0.1, "turn_seconds": 0.3}


@contextmanager
def mount_tmpfs(megabytes=400):
    """Yield the path of a new tmpfs, or None if this user cannot mount one."""
    with tempfile.TemporaryDirectory(prefix="kernmill-disk-") as directory:
        command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "kernmill", directory]
        if subprocess.run(command, capture_output=True).returncode:
            yield None
            return
        try:
            yield Path(directory)
        finally:
            subprocess.run(["umount", "--lazy", directory], check=True)


class Cluster(servers.KernmillServer):
    """With Redis its workers run `kernmill worker`. Otherwise they are children of the API."""

    def __init__(self, directory, disk, postgres, redis, **settings):
        self.disk, self.postgres, self.redis = disk, postgres, redis
        if postgres:
            settings |= {"database_url": postgres.create_empty_database(), "redis_url": redis.url}
        self.key, data_dir = "a-key-for-faults", (disk or Path(directory)) / "kernmill-data"
        threads = 1 if redis else WORKER_COUNT
        super().__init__(
            directory, admin_key=self.key, data_dir=data_dir, threads=threads, **settings
        )
        self.data_dir, self.temp_directory = data_dir, data_dir.with_name("tmp")
        self.temp_directory.mkdir()
        self.env |= {"TMPDIR": str(self.temp_directory), "KERNMILL_LOG_FORMAT": "json"}
        self.port = servers.find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = self.client(self.key)
        self._worker_processes = [None] * WORKER_COUNT if redis else []
        url = settings.get("database_url")
        self.engine = open_database(Settings(data_dir=data_dir, database_url=url))

    def start(self):
        self.restart_dead_processes()
        self.wait_until_ready()

    def restart_dead_processes(self):
        """Start each process that is not running. They migrate an empty database concurrently."""
        if self.postgres and not self.postgres.is_running():
            self.postgres.start()
        if self.api is None or self.api.poll() is not None:
            local_worker_count = "0" if self.redis else str(WORKER_COUNT)
            self.api = self.launch(
                "serve", "--port", str(self.port), "--workers", local_worker_count
            )
        for index, worker in enumerate(self._worker_processes):
            if worker is None or worker.poll() is not None:
                self._worker_processes[index] = self.launch("worker")

    def wait_until_ready(self):
        """Wait until the API is ready, and every worker has a ready trainer."""

        def is_ready():
            self.restart_dead_processes()
            with suppress(httpx.TransportError, psutil.NoSuchProcess):
                ready_pids = self.find_logging_pids("The trainer is ready")
                trainers = [
                    trainer for worker in self.list_workers() for trainer in list_trainers(worker)
                ]
                if sum(trainer.pid in ready_pids for trainer in trainers) == WORKER_COUNT:
                    return self.http.get("/readyz").is_success

        wait_until(is_ready, START_TIMEOUT_SECONDS)

    def list_workers(self):
        if self.redis:
            return [
                psutil.Process(worker.pid)
                for worker in self._worker_processes
                if worker.poll() is None
            ]
        # The API has children of other kinds too.
        return [child for child in list_trainers(self.api) if list_trainers(child)]

    def find_logging_pids(self, pattern):
        pids = re.findall(rf'"message": "{pattern}.*"process": (\d+)', self.log.read_text())
        return [int(pid) for pid in pids]

    def wait_for_coordinator(self, job_id):
        return psutil.Process(
            wait_until(lambda: self.find_logging_pids(f"Job {job_id} started"))[-1]
        )

    def wait_for_helper(self, job_id):
        return psutil.Process(
            wait_until(lambda: self.find_logging_pids(f"Job {job_id} gained"))[-1]
        )

    def fetch_rows(self, query):
        with self.engine.connect() as connection:
            return connection.execute(query).all()

    @contextmanager
    def hold_sqlite_write_lock(self):
        """Prevent a process from being suspended while it holds the lock and blocks all others."""
        with self.engine.connect() if self.postgres is None else nullcontext() as connection:
            if connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield

    def stop(self):
        self.http.close()
        self.engine.dispose()
        for process in filter(None, [*self._worker_processes, self.api]):
            process.kill()  # Children exit with their parents.
            process.wait()


def list_trainers(process):
    """Return a worker's trainer, starting or ready, as a list that is empty if it has none."""
    with suppress(psutil.NoSuchProcess):
        return list_spawned_children(process)
    return []


@contextmanager
def run_cluster(setup, **settings):
    """`setup` is `embedded` or `production`."""
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="kernmill-"))
        disk = stack.enter_context(mount_tmpfs()) if os.geteuid() == 0 else None
        stores = [None, None]
        if setup == "production":
            context_managers = (
                servers.run_postgres_server(parent_directory=disk),
                servers.run_redis_server(),
            )
            stores = list(map(stack.enter_context, context_managers))
        yield stack.enter_context(
            Cluster(directory, disk, *stores, **SHORT_TIMEOUT_SETTINGS | settings)
        )
