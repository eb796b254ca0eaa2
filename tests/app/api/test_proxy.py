"""The API behind a reverse proxy that adds a path prefix."""

import asyncio
from urllib.parse import urljoin

import httpx
import pytest
from pydantic import ValidationError

from kernmill import Client
from kernmill_app.core.settings import Settings
from kernmill_app.main import create_app
from kernmill_app.state import AppState
from tests.examples import make_rings_csv
from tests.proxy import run_proxy
from tests.servers import expect_status

PREFIX = "/tools/kernmill"


@pytest.mark.parametrize("reports_prefix", [True, False])
def test_slash_redirect_keeps_scheme_host_and_prefix(service, reports_prefix):
    with run_proxy(service.url, PREFIX, reports_prefix) as url:
        for path, expected in (
            ("/v1/models/?limit=1&tag=a%3Db", "/v1/models?limit=1&tag=a%3Db"),
            ("/v1/aliases/a%20b/history/", "/v1/aliases/a%20b/history"),
            ("/docs/", "/docs"),
        ):
            response = service.http.get(url + path)
            assert response.status_code == 307
            public_url = f"https://public.example{PREFIX}"
            location = response.headers["Location"]
            assert urljoin(public_url + path, location) == public_url + expected
        assert "items" in expect_status(
            service.http.get(f"{url}/v1/models/", follow_redirects=True)
        )


def test_locations_openapi_and_client_use_the_prefix(server, local_stock):
    with run_proxy(server.url, PREFIX) as url:
        for response in (
            server.http.post(f"{url}/v1/datasets", content=make_rings_csv(20)),
            server.http.post(f"{url}/v1/jobs", json=local_stock.rings_spec),
        ):
            resource = expect_status(server.http.get(urljoin(url, response.headers["Location"])))
            assert resource["id"] == response.json()["id"]
        assert expect_status(server.http.get(f"{url}/openapi.json"))["servers"] == [{"url": PREFIX}]
        assert f"{PREFIX}/docs" in expect_status(server.http.get(f"{url}/missing"), 404)["detail"]
        with Client(url, server.key) as client:
            model, rows = local_stock.rings_model, [[1, 2, 3]]
            assert client.predict(model, rows) == server.predict(model, rows)
    assert "servers" not in expect_status(server.http.get("/openapi.json"))


@pytest.mark.parametrize("prefix", ["//other.example", "/a/../b", '/"><script>', "/\\other"])
def test_malformed_prefix_header_is_ignored(server, prefix):
    headers = {"X-Forwarded-Prefix": prefix}
    assert server.http.get("/docs/", headers=headers).headers["Location"] == "../docs"
    assert server.http.get("/", headers=headers).text == server.http.get("/").text


@pytest.mark.parametrize("forwarded_prefix", ["", PREFIX], ids=["stripped", "not stripped"])
def test_root_path_setting_applies_with_or_without_stripping(tmp_path, forwarded_prefix):
    settings = Settings(
        data_dir=tmp_path, database_url=None, redis_url=None, root_path=f"{PREFIX}/"
    )
    transport = httpx.ASGITransport(create_app(AppState(settings)))
    client = httpx.AsyncClient(transport=transport, base_url="http://kernmill")

    def get_response(path):
        headers = {"X-Forwarded-Prefix": "/ignored"}
        return asyncio.run(client.get(forwarded_prefix + path, headers=headers))

    assert get_response("/healthz/").headers["Location"] == f"{PREFIX}/healthz"
    assert expect_status(get_response("/openapi.json"))["servers"] == [{"url": PREFIX}]
    assert f'src="{PREFIX}/dashboard/main.js"' in get_response("").text
    assert get_response("/dashboard/main.js").status_code == 200


@pytest.mark.parametrize("root_path", ["kernmill", "https://example.com/a", "/v1", "/dashboard/a"])
def test_invalid_root_path_is_rejected(root_path):
    with pytest.raises(ValidationError, match="prefix"):
        Settings(root_path=root_path)
