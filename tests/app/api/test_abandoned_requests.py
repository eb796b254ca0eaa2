"""Requests whose client disconnects, or whose work is long, delay no prediction and no shutdown."""

import asyncio
import json
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress
from functools import cache

import numpy as np
import psutil
import pytest

from kernmill_app.core.settings import Settings
from kernmill_app.core.thread_pool import DaemonThreadPool
from kernmill_app.state import AppState
from kernmill_app.store.db import schema
from kernmill_app.store.db.engine import open_database
from kernmill_solver.common.threads import count_available_cpus
from kernmill_solver.explain.explainer import Explainer
from tests.app.api.clients import (
    SOCKET_TIMEOUT_SECONDS,
    InProcessClient,
    connect_to_each_process,
    read_metric,
    send_request,
)
from tests.examples import GAUSSIAN_FIT_SPEC, cancel_job, fetch_job, format_csv
from tests.servers import REPOSITORY_ROOT, KernmillServer, expect_status, wait_until


def upload_noise(server, row_count, column_count, seed):
    rng = np.random.default_rng(seed)
    table = rng.integers(0, 10, (row_count, column_count + 1))
    table[:, -1] %= 2
    header = [*(f"x{index}" for index in range(column_count)), "y"]
    return server.upload(format_csv(header, table.tolist()))


@cache
def create_slow_importance_inputs(server):
    """Return the ids of a model and a dataset whose importance takes millions of predictions."""
    spec = {"dataset": upload_noise(server, 1500, 600, seed=0), "target": "y", **GAUSSIAN_FIT_SPEC}
    return server.train(spec), upload_noise(server, 3000, 600, seed=1)


def measure_cpu_seconds(server):
    """Return the CPU time of the server's API, worker and trainer processes."""
    roots = [psutil.Process(process.pid) for process in (server.api, server.worker) if process]
    total_seconds = 0
    for root in roots:
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total_seconds += sum(process.cpu_times()[:4])
    return total_seconds


def start_importance_requests(server, stack, request_count):
    """Send slow importance requests, and return their sockets once the server is computing."""
    model_id, dataset_id = create_slow_importance_inputs(server)
    path = f"/v1/models/{model_id}/importance"
    body = json.dumps({"dataset": dataset_id, "repeats": 10}).encode()
    initial_seconds = measure_cpu_seconds(server)
    connections = [
        stack.enter_context(send_request(server, path, body)) for _ in range(request_count)
    ]
    wait_until(lambda: measure_cpu_seconds(server) > initial_seconds + 1)
    return connections


@pytest.mark.parametrize("suffix", ["?wait=3600", "/events"])
def test_disconnect_ends_a_request_that_waits_for_a_job(service, stock, suffix):
    route = "/v1/jobs/{id}" + suffix.partition("?")[0]

    def count_finished_requests():
        return read_metric(service.http, "request_seconds_count", method="GET", route=route)

    job_id = service.submit(stock.long_running_spec)
    try:
        initial_count = count_finished_requests()
        for _ in range(5):
            send_request(service, f"/v1/jobs/{job_id}{suffix}", method="GET").close()
        wait_until(lambda: count_finished_requests() >= initial_count + 5, 15)
        assert fetch_job(service, job_id)["finished_at"] is None
    finally:
        cancel_job(service, job_id)


def test_abandoned_importance_requests_block_neither_prediction_nor_the_worker(service, stock):
    predict_path = f"/v1/models/{stock.rings_model}/predict?name=rows.csv"
    _, dataset_id = create_slow_importance_inputs(service)

    def list_statuses():
        query = {"kind": "importance", "dataset": dataset_id, "limit": 1000}
        jobs = expect_status(service.http.get("/v1/jobs", params=query))["items"]
        return sorted(job["status"] for job in jobs)

    # As many as there are batch prediction threads in all the API processes.
    abandoned_count = count_available_cpus() + 2 * service.settings.get("api_processes", 1)
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(item)) for item in connect_to_each_process(service)]
        connections = start_importance_requests(service, stack, abandoned_count + 2)
        for connection in connections[:abandoned_count]:
            connection.close()
        for client in clients:
            response = client.post(
                predict_path, content="a,b,c\n0,0,0\n", timeout=SOCKET_TIMEOUT_SECONDS
            )
            assert expect_status(response)["predictions"] == [-1]
        wait_until(
            lambda: [s for s in list_statuses() if s != "cancelled"] == ["queued", "running"]
        )
    wait_until(lambda: set(list_statuses()) == {"cancelled"})
    service.train(stock.rings_spec)


def test_shutdown_cancels_importance_jobs_and_responds_with_503(tmp_path):
    # With more threads, work left in the API would end when the solver's executor shuts down.
    with KernmillServer(tmp_path, threads=1) as server, ExitStack() as stack:
        open_connection, *abandoned_connections = start_importance_requests(server, stack, 4)
        for abandoned_connection in abandoned_connections:
            abandoned_connection.close()
        server.api.terminate()
        assert server.api.wait(SOCKET_TIMEOUT_SECONDS) == 0
        assert open_connection.recv(100).startswith(b"HTTP/1.1 503")
    engine = open_database(Settings(data_dir=server.data_dir, database_url=None))
    with engine.connect() as connection:
        jobs = connection.execute(schema.jobs.select().where(schema.jobs.c.kind == "importance"))
        assert {job.status for job in jobs} == {"cancelled"}
    engine.dispose()


def test_long_explanations_do_not_delay_batch_prediction(server, local_stock, monkeypatch):
    route, release = f"/v1/models/{local_stock.rings_model}", threading.Event()
    started = threading.Event()

    def block_until_released(_):
        started.set()
        release.wait()
        return {"additive": False, "by": "kernel", "ensemble": False, "importance": None}

    monkeypatch.setattr(Explainer, Explainer.get_capabilities.__name__, block_until_released)
    state = AppState(Settings(data_dir=server.data_dir, database_url=None, threads=1))
    state.warm.set()
    client = InProcessClient(state).async_client

    async def predict_during_explanations():
        explanations = asyncio.gather(*(client.get(f"{route}/explain") for _ in range(10)))
        try:
            assert await asyncio.to_thread(started.wait, 60)
            request = client.post(f"{route}/predict?name=rows.csv", content="a,b,c\n0,0,0\n")
            return await asyncio.wait_for(request, 60)
        finally:
            release.set()
            await explanations

    assert expect_status(asyncio.run(predict_during_explanations()))["predictions"] == [-1]
    state.engine.dispose()


def test_cancelled_call_does_not_start():
    async def cancel_queued_call():
        pool, release, calls = DaemonThreadPool(1, "test"), threading.Event(), []
        running_call = asyncio.create_task(pool.run(release.wait))
        queued_call = asyncio.create_task(pool.run(calls.append, "cancelled"))
        await asyncio.sleep(0)
        queued_call.cancel()
        await asyncio.wait([queued_call])
        release.set()
        await running_call
        await pool.run(calls.append, "completed")
        return calls

    assert asyncio.run(cancel_queued_call()) == ["completed"]


def test_running_call_does_not_delay_process_exit():
    program = f"""
import asyncio, threading
from {DaemonThreadPool.__module__} import {DaemonThreadPool.__name__} as ThreadPool

async def abandon_call():
    started = threading.Event()
    call = ThreadPool(1, "test").run(lambda: (started.set(), threading.Event().wait()))
    task = asyncio.create_task(call)
    await asyncio.to_thread(started.wait)
    task.cancel()

asyncio.run(abandon_call())
"""
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY_ROOT, timeout=40).returncode
        == 0
    )
