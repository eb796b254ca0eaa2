"""Clients that stall, trickle or disconnect, and requests whose response is very large."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

from tests.app.api.clients import (
    SOCKET_TIMEOUT_SECONDS,
    build_request_head,
    open_socket,
    send_request,
)
from tests.examples import GAUSSIAN_FIT_SPEC, format_csv
from tests.servers import expect_status, wait_until
from tests.threaded_servers import ThreadedWorkerServer

MIB = 1 << 20
CLASS_COUNT = 100
DESCRIPTOR_LIMIT = 256


def create_server(directory, **settings):
    server = ThreadedWorkerServer(directory, threads=1, **settings)
    server.temporary_directory = directory / "tmp"
    server.temporary_directory.mkdir()
    server.env["TMPDIR"] = str(server.temporary_directory)
    return server


@pytest.fixture(scope="module")
def timeout_server(tmp_path_factory):
    with create_server(tmp_path_factory.mktemp("slow"), client_timeout_seconds=1) as server:
        yield server


@pytest.fixture(scope="module")
def low_descriptor_server(tmp_path_factory):
    """Its client timeout is too long to close a connection or delete an upload during a test."""
    server = create_server(tmp_path_factory.mktemp("descriptors"), client_timeout_seconds=3600)
    set_limit = f"from resource import *; setrlimit(RLIMIT_NOFILE, [{DESCRIPTOR_LIMIT}] * 2)"
    server.script = f"{set_limit}; {server.script}"
    with server:
        yield server


@pytest.fixture(scope="module")
def multiclass_model(timeout_server):
    rows = [[index // 2, f"c{index // 2}"] for index in range(2 * CLASS_COUNT)]
    return timeout_server.train(
        {
            "dataset": timeout_server.upload(format_csv("xy", rows)),
            "target": "y",
            **GAUSSIAN_FIT_SPEC,
        }
    )


@pytest.fixture(scope="module")
def noise_model(timeout_server):
    """Nearly every training row is a support vector, so prediction is slow."""
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=(6000, 3)), rng.integers(0, 2, 6000)])
    dataset = timeout_server.upload(format_csv("abcy", rows.tolist()))
    return timeout_server.train({"dataset": dataset, "target": "y", **GAUSSIAN_FIT_SPEC})


def build_rows_body(row, count):
    return b'{"rows":[%b]}' % b",".join([row] * count)


def read_until_closed(connection):
    data = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(MIB):
            data += chunk
    return data


def is_open_on_server(server, connection):
    sockets = psutil.Process(server.api.pid).connections()
    return any(item.raddr == connection.getsockname() for item in sockets)


def list_temporary_files(server):
    return [path for path in server.temporary_directory.rglob("kernmill-*") if path.is_file()]


def get_cpu_seconds(server):
    return sum(psutil.Process(server.api.pid).cpu_times()[:2])


def test_stalled_requests_time_out(timeout_server):
    multipart = "Content-Type: multipart/form-data; boundary=b"
    requests = [
        b"POST /v1/datasets HTTP/1.1\r\nHost: kern",
        build_request_head(timeout_server, "/v1/jobs", 100) + b"{",
        build_request_head(timeout_server, "/v1/datasets", 100, multipart) + b"--b\r\n",
        build_request_head(timeout_server, "/v1/datasets", 4 * MIB) + b"1,2\n" * (MIB // 2),
    ]
    with ExitStack() as stack:
        silent_connection, *connections = [
            stack.enter_context(open_socket(timeout_server)) for _ in range(5)
        ]
        for connection, request in zip(connections, requests, strict=True):
            connection.sendall(request)
        for connection in connections:
            head, _, body = read_until_closed(connection).partition(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 408")
            assert json.loads(body)["code"] == "request_timeout"
        assert read_until_closed(silent_connection) == b""
    wait_until(lambda: not list_temporary_files(timeout_server))


def test_trickling_requests_are_disconnected(timeout_server):
    prefixes = {
        "headers": b"GET / HTTP/1.1\r\nHeader: ",
        "body": build_request_head(timeout_server, "/v1/datasets", MIB),
        "rejected body": build_request_head(timeout_server, "/v1/datasets", MIB, key="invalid"),
    }

    def is_disconnected(prefix):
        with open_socket(timeout_server) as connection:
            try:
                connection.sendall(prefix)
                for _ in range(10 * SOCKET_TIMEOUT_SECONDS):
                    connection.sendall(b"1")
                    time.sleep(0.1)
            except ConnectionError:
                return True
        return False

    with ThreadPoolExecutor(len(prefixes)) as pool:
        results = dict(zip(prefixes, pool.map(is_disconnected, prefixes.values()), strict=True))
    assert results == dict.fromkeys(prefixes, True)


def test_oversized_headers_are_disconnected(timeout_server):
    with open_socket(timeout_server) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nHeader: " + b"a" * (32 * MIB))


def test_steady_upload_and_idle_keep_alive_outlast_the_timeout(timeout_server):
    chunk, chunk_count = b"1,2\n" * 2000, 20
    with open_socket(timeout_server) as idle, open_socket(timeout_server) as upload:
        idle.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        head = build_request_head(
            timeout_server, "/v1/datasets", len(chunk) * chunk_count, "Connection: close"
        )
        upload.sendall(head)
        for _ in range(chunk_count):
            upload.sendall(chunk)
            time.sleep(0.1)
        assert read_until_closed(upload).startswith(b"HTTP/1.1 201")
        idle.sendall(b"GET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert read_until_closed(idle).count(b"HTTP/1.1 200") == 2


def test_unread_streamed_response_is_disconnected(timeout_server, multiclass_model):
    body = build_rows_body(b"[1.5]", 10_000)
    with send_request(timeout_server, f"/v1/models/{multiclass_model}/predict", body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(
            lambda: not is_open_on_server(timeout_server, connection), SOCKET_TIMEOUT_SECONDS
        )


def test_unread_response_on_closing_connection_is_disconnected(timeout_server):
    """The response is one write, so uvicorn closes the transport while its buffer is full."""
    header = ",".join(f"{index:0>1000}x" for index in range(10_000))
    body = f"{header}\n{','.join('1' * 10_000)}\n".encode()
    with open_socket(timeout_server) as connection:
        head = build_request_head(timeout_server, "/v1/datasets", len(body), "Connection: close")
        connection.settimeout(120)
        connection.sendall(head + body)
        assert connection.recv(12) == b"HTTP/1.1 201"
        wait_until(
            lambda: not is_open_on_server(timeout_server, connection), SOCKET_TIMEOUT_SECONDS
        )


@pytest.mark.parametrize("route", ["json", "v2", "file"])
def test_memory_does_not_grow_with_the_response(timeout_server, multiclass_model, route):
    row_count = 120_000
    path = f"/v1/models/{multiclass_model}/predict"
    if route == "json":
        body = build_rows_body(b"[7]", row_count)
    elif route == "file":
        path, body = f"{path}?name=rows.csv", b"x\n" + b"7\n" * row_count
    else:
        tensor = {"name": "x", "datatype": "FP64", "shape": [row_count], "data": [7] * row_count}
        document = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
        path, body = f"/v2/models/{multiclass_model}/infer", json.dumps(document).encode()
    timeout_server.predict(multiclass_model, [[7]] * 3000)
    process, finished = psutil.Process(timeout_server.api.pid), threading.Event()
    samples = [process.memory_info().rss]

    def sample_memory():
        while not finished.wait(0.005):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    with timeout_server.http.stream("POST", path, content=body) as response:
        response_bytes = sum(map(len, response.iter_bytes()))
    finished.set()
    score_bytes = 8 * CLASS_COUNT * row_count
    assert response.status_code == 200 and response_bytes > score_bytes / 2
    assert max(samples) - samples[0] < score_bytes


def send_long_prediction(server, model, route):
    row_count = 2_000_000
    path, headers = f"/v1/models/{model}/predict", []
    if route == "json":
        body = build_rows_body(b"[1,2,3]", row_count)
    elif route == "file":
        path, body = f"{path}?name=rows.csv", b"a,b,c\n" + b"1,2,3\n" * row_count
    else:
        parameters = {"binary_data_size": 3 * row_count}
        tensor = {"name": "input", "datatype": "INT8", "shape": [row_count, 3]}
        head = json.dumps({"inputs": [tensor | {"parameters": parameters}]}).encode()
        path, body = f"/v2/models/{model}/infer", head + b"\1\2\3" * row_count
        headers = [f"Inference-Header-Content-Length: {len(head)}"]
    return send_request(server, path, body, *headers)


def wait_until_predicting(server):
    initial_seconds = get_cpu_seconds(server)
    wait_until(lambda: get_cpu_seconds(server) > initial_seconds + 1)


def test_abandoned_predictions_stop(timeout_server, noise_model):
    with ExitStack() as stack:
        for route in ("json", "v2", "file") * 2:
            stack.enter_context(send_long_prediction(timeout_server, noise_model, route))
        wait_until_predicting(timeout_server)
    samples = [get_cpu_seconds(timeout_server)]
    assert len(timeout_server.predict(noise_model, [[1, 2, 3]] * 5000)["predictions"]) == 5000

    def is_idle():
        time.sleep(0.5)
        samples.append(get_cpu_seconds(timeout_server))
        assert samples[-1] - samples[0] < 6, "The abandoned requests are still being computed."
        return samples[-1] - samples[-2] < 0.05

    wait_until(is_idle)
    wait_until(lambda: not list_temporary_files(timeout_server))


def test_shutdown_cancels_running_predictions(timeout_server, noise_model):
    """It stops `timeout_server`, so it must be the last test that uses it."""
    with ExitStack() as stack:
        for route in ("json", "v2", "json"):
            stack.enter_context(send_long_prediction(timeout_server, noise_model, route))
        wait_until_predicting(timeout_server)
        timeout_server.api.terminate()
        assert timeout_server.api.wait(SOCKET_TIMEOUT_SECONDS) == 0
    wait_until(lambda: not list(timeout_server.temporary_directory.glob("kernmill-*")))


def test_stalled_uploads_do_not_exhaust_file_descriptors(low_descriptor_server):
    server = low_descriptor_server
    with ExitStack() as stack:
        connections = [
            stack.enter_context(open_socket(server)) for _ in range(DESCRIPTOR_LIMIT // 2)
        ]
        for connection in connections:
            connection.sendall(build_request_head(server, "/v1/datasets", 100) + b"1,2\n")
        server.upload("x,y\n1,2\n")
        process = psutil.Process(server.api.pid)
        wait_until(lambda: process.num_fds() < DESCRIPTOR_LIMIT // 2, SOCKET_TIMEOUT_SECONDS)


def test_crash_during_upload_leaves_no_temporary_files(low_descriptor_server):
    """It kills `low_descriptor_server`, so it must be the last test that uses it."""
    server = low_descriptor_server
    wait_until(lambda: not list_temporary_files(server))
    with open_socket(server) as upload:
        upload.sendall(build_request_head(server, "/v1/datasets", 4 * MIB) + b"1,2\n" * (MIB // 2))
        wait_until(lambda: list_temporary_files(server))
        expect_status(server.http.get("/healthz"))
        server.api.kill()
        wait_until(lambda: not list_temporary_files(server), SOCKET_TIMEOUT_SECONDS)
