"""Client retries, against a mock server that can drop and truncate responses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

import kernmill

UNAVAILABLE = (503, {"code": "database_unavailable", "detail": "Try again."})
DROPPED = "dropped"
TRUNCATED = "truncated"


@pytest.fixture
def mock_server(monkeypatch):
    responses, requests = [], []

    class ScriptedRequestHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            requests.append(
                (self.headers, self.rfile.read(int(self.headers["content-length"] or 0)))
            )
            response = responses.pop(0)
            if response == DROPPED:
                return
            status, document = (200, "the start") if response == TRUNCATED else response
            body = json.dumps(document).encode()
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", str(len(body) + 100 * (response == TRUNCATED)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = handle_request

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), ScriptedRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        with kernmill.Client(f"http://127.0.0.1:{server.server_port}", "key", retries=2) as client:
            yield SimpleNamespace(client=client, responses=responses, requests=requests)
        server.shutdown()


def test_submit_retries_reuse_idempotency_key(mock_server):
    mock_server.responses += [DROPPED, UNAVAILABLE, (202, {"id": "a"}), (202, {"id": "b"})]
    assert [mock_server.client.submit({})["id"] for _ in range(2)] == ["a", "b"]
    keys = [headers["idempotency-key"] for headers, _ in mock_server.requests]
    assert keys[0] == keys[1] == keys[2] != keys[3]


def test_upload_retry_resends_entire_file(mock_server, tmp_path):
    (tmp_path / "data.csv").write_bytes(b"x,y\n1,2\n")
    mock_server.responses += [UNAVAILABLE, (201, {"id": "a"})]
    mock_server.client.upload(tmp_path / "data.csv")
    assert [body for _, body in mock_server.requests] == [b"x,y\n1,2\n"] * 2


@pytest.mark.parametrize("response", [DROPPED, UNAVAILABLE])
def test_rollback_is_not_retried_after_request_was_sent(mock_server, response):
    mock_server.responses += [response, (200, {})]
    with pytest.raises(kernmill.KernmillError):
        mock_server.client.rollback("churn")
    assert len(mock_server.requests) == 1


def test_retry_count_is_limited(mock_server):
    mock_server.responses += [UNAVAILABLE] * 4
    with pytest.raises(kernmill.KernmillError, match="Try again"):
        mock_server.client.job("a")
    assert len(mock_server.requests) == 3


def test_wait_tolerates_server_outage(mock_server):
    mock_server.responses += [
        (200, {"status": "running"}),
        *[UNAVAILABLE] * 4,
        (200, {"status": "failed"}),
    ]
    assert mock_server.client.wait("a")["status"] == "failed"


def test_train_raises_job_failed_with_error_detail(mock_server):
    failed_job = {
        "id": "j",
        "status": "failed",
        "error": {"code": "oom", "detail": "Out of memory."},
    }
    mock_server.responses += [(201, {"id": "d"}), (202, {"id": "j"}), (200, failed_job)]
    with pytest.raises(kernmill.JobFailed, match="Out of memory") as exc_info:
        mock_server.client.train([[1, 2]])
    assert exc_info.value.code == "oom"


def test_truncated_download_preserves_existing_file(mock_server, tmp_path):
    (tmp_path / "model").write_text("old")
    mock_server.responses += [TRUNCATED]
    with pytest.raises(kernmill.KernmillError, match="No response"):
        mock_server.client.export("churn", tmp_path / "model")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
