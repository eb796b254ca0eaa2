import asyncio

import httpx
import pytest
from pydantic import ValidationError

from kernmill_app.core.settings import Settings
from kernmill_app.main import create_app
from kernmill_app.state import AppState

ALLOWED_ORIGIN, OTHER_ORIGIN = "https://tools.example.com", "https://other.example.com"
ALLOW_ORIGIN_HEADER = "access-control-allow-origin"
PREFLIGHT_HEADERS = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,idempotency-key",
}


def test_no_origin_is_allowed_by_default(server):
    assert (
        ALLOW_ORIGIN_HEADER
        not in server.http.get("/v1/models", headers={"Origin": ALLOWED_ORIGIN}).headers
    )
    assert (
        ALLOW_ORIGIN_HEADER
        not in server.http.options(
            "/v1/jobs", headers={"Origin": ALLOWED_ORIGIN, **PREFLIGHT_HEADERS}
        ).headers
    )


def test_allowed_origins_apply_to_routes_errors_and_the_fast_path(server, local_stock):
    route = f"/v1/models/{local_stock.rings_model}/predict"
    state = AppState(Settings(data_dir=server.data_dir, cors_origins=ALLOWED_ORIGIN))
    state.warm.set()
    app = create_app(state)

    async def fail_regular_route(*_):
        raise AssertionError("The fast path did not handle the request.")

    async def check_origins(client):
        async def post_prediction(origin, key=server.key):
            headers = {"Origin": origin, "Authorization": f"Bearer {key}"}
            response = await client.post(route, json={"rows": [[1, 2, 3]]}, headers=headers)
            return response.status_code, response.headers.get(ALLOW_ORIGIN_HEADER)

        for origin, status in ((ALLOWED_ORIGIN, 200), (OTHER_ORIGIN, 400)):
            response = await client.options(route, headers={"Origin": origin, **PREFLIGHT_HEADERS})
            assert response.status_code == status
        assert await post_prediction(ALLOWED_ORIGIN, "wrong") == (401, ALLOWED_ORIGIN)
        assert await post_prediction(ALLOWED_ORIGIN) == (200, ALLOWED_ORIGIN)
        state.run_small_request = fail_regular_route  # The key and the model are now cached.
        assert await post_prediction(ALLOWED_ORIGIN) == (200, ALLOWED_ORIGIN)
        assert await post_prediction(OTHER_ORIGIN) == (200, None)

    async def call_with_complete_body(scope, receive, send):
        """Deliver the body in one message, as uvicorn does. httpx always sets `more_body`."""

        async def receive_complete_body():
            return {**await receive(), "more_body": False}

        await app(scope, receive_complete_body, send)

    transport = httpx.ASGITransport(call_with_complete_body)
    asyncio.run(check_origins(httpx.AsyncClient(transport=transport, base_url=server.url)))
    state.engine.dispose()


def test_origins_are_normalized_to_the_browser_format(monkeypatch):
    monkeypatch.setenv("KERNMILL_CORS_ORIGINS", "HTTPS://Tools.example.com:443/, http://[::1]:5173")
    assert Settings().cors_origins == [ALLOWED_ORIGIN, "http://[::1]:5173"]
    for invalid_origin in (
        "tools.example.com",
        f"{ALLOWED_ORIGIN}/app",
        "https://*.example.com",
        "null",
    ):
        with pytest.raises(ValidationError, match="is not an origin"):
            Settings(cors_origins=invalid_origin)
