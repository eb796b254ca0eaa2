"""Fault injectors. Each is a context manager, and affects only what its cluster started."""

import errno
import os
import resource
import signal
import socket
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import psutil

from tests.faults.cluster import list_trainers


def _send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def _make_signal_fault(select_processes, signal_number, resume_signal=None):
    @contextmanager
    def inject_fault(cluster, worker):
        processes = select_processes(worker)
        with cluster.hold_sqlite_write_lock() if signal_number == signal.SIGSTOP else nullcontext():
            _send_signal(processes, signal_number)
        try:
            yield
        finally:
            if resume_signal:
                _send_signal(processes, resume_signal)

    return inject_fault


def _select_worker(worker):
    return [worker]


def _select_worker_and_trainer(worker):
    return [worker, *list_trainers(worker)]


kill_worker = _make_signal_fault(_select_worker, signal.SIGKILL)
kill_trainer = _make_signal_fault(list_trainers, signal.SIGKILL)
kill_worker_and_trainer = _make_signal_fault(_select_worker_and_trainer, signal.SIGKILL)
terminate_worker_and_trainer = _make_signal_fault(_select_worker_and_trainer, signal.SIGTERM)
suspend_worker_and_trainer = _make_signal_fault(
    _select_worker_and_trainer, signal.SIGSTOP, signal.SIGCONT
)
suspend_worker = _make_signal_fault(_select_worker, signal.SIGSTOP, signal.SIGCONT)
suspend_trainer = _make_signal_fault(list_trainers, signal.SIGSTOP, signal.SIGCONT)


@contextmanager
def kill_api(cluster, worker=None):
    cluster.api.kill()
    cluster.api.wait()
    yield


@contextmanager
def _stop_server(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


def stop_redis(cluster, worker=None):
    """It restarts with no data."""
    return _stop_server(cluster.redis)


def stop_postgres(cluster, worker=None):
    return _stop_server(cluster.postgres)


@contextmanager
def fill_disk(cluster, worker=None, free_bytes=0):
    """Leave `free_bytes` bytes free on the disk that holds the database and temporary files."""
    filler = cluster.disk / "filler"
    try:
        with filler.open("wb", buffering=0) as file:
            size, step = 0, 64 << 20
            while step >= 4096:
                try:
                    os.posix_fallocate(file.fileno(), size, step)
                    size += step
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                    step //= 2
            file.truncate(size - free_bytes)
        yield
    finally:
        filler.unlink()


@contextmanager
def limit_trainer_memory(cluster, worker, free_bytes=0):
    """Limit the growth of the trainer's address space to `free_bytes` bytes."""

    def set_limit(trainer, compute_limit):
        with suppress(psutil.NoSuchProcess):
            trainer.rlimit(resource.RLIMIT_AS, (compute_limit(), resource.RLIM_INFINITY))

    with ExitStack() as stack:
        for trainer in list_trainers(worker):
            set_limit(trainer, lambda trainer=trainer: trainer.memory_info().vms + free_bytes)
            stack.callback(set_limit, trainer, lambda: resource.RLIM_INFINITY)
        yield


@contextmanager
def truncate_upload(cluster, worker=None):
    """Send half of an upload. It ends on a line break, so only its length shows the truncation."""
    body = b"x,y\n" + b"1.5,a\n2.5,b\n" * 200_000
    request_head = (
        "POST /v1/datasets?name=truncated.csv HTTP/1.1\r\nHost: kernmill\r\n"
        f"Authorization: Bearer {cluster.key}\r\nContent-Length: {2 * len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", cluster.port), timeout=60) as connection:
        connection.sendall(request_head.encode() + body)
        yield


@contextmanager
def run_concurrent_migrations(cluster, worker=None):
    migrators = [cluster.launch("migrate") for _ in range(2)]
    assert [migrator.wait(300) for migrator in migrators] == [0, 0]
    yield
