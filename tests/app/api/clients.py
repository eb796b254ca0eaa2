"""HTTP clients and raw sockets that the API tests share."""

import asyncio
import socket
from urllib.parse import urlsplit

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kernmill_app.main import create_app
from kernmill_app.store.repositories import keys
from tests.servers import wait_until

SOCKET_TIMEOUT_SECONDS = 20


class InProcessClient:
    """Calls the ASGI application directly, with the admin key."""

    def __init__(self, state):
        self.async_client = httpx.AsyncClient(
            transport=httpx.ASGITransport(create_app(state)),
            base_url="http://kernmill",
            headers={"Authorization": f"Bearer {keys.resolve_admin_key(state.settings)}"},
        )

    def get(self, path):
        return asyncio.run(self.async_client.get(path))


def read_metric(client, name, **labels):
    """Return the sum of the samples of `kernmill_NAME` that have `labels`."""
    response = client.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain")
    return sum(
        sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
        if sample.name == f"kernmill_{name}" and labels.items() <= sample.labels.items()
    )


def connect_to_each_process(server):
    """Return one keep-alive client for each API process, identified by its request id prefix."""
    clients = {}

    def try_new_connection():
        client = server.client(server.key)
        id_prefix = client.get("/healthz").headers["X-Request-Id"].partition("-")[0]
        if clients.setdefault(id_prefix, client) is not client:
            client.close()
        return len(clients) == server.settings.get("api_processes", 1)

    wait_until(try_new_connection, 300)
    return list(clients.values())


def open_socket(server):
    address = urlsplit(server.url)
    return socket.create_connection((address.hostname, address.port), SOCKET_TIMEOUT_SECONDS)


def build_request_head(server, path, body_length, *headers, method="POST", key=None):
    lines = [f"{method} {path} HTTP/1.1", "Host: kernmill", f"Content-Length: {body_length}"]
    lines += [f"Authorization: Bearer {key or server.key}", *headers, "", ""]
    return "\r\n".join(lines).encode()


def send_request(server, path, body=b"", *headers, method="POST"):
    """Send a request on a new socket, and return the socket without reading the response."""
    connection = open_socket(server)
    connection.sendall(build_request_head(server, path, len(body), *headers, method=method) + body)
    return connection
