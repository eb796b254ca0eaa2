"""`JsonBodyRoute`, on an application that has only the routes under test."""

import asyncio
import gzip
from types import SimpleNamespace
from typing import Annotated, Any

import httpx
import pytest
from fastapi import APIRouter, FastAPI
from pydantic import BaseModel

from kernmill_app.api.dependencies.access import TrainCaller
from kernmill_app.api.dependencies.json_body import (
    JsonBodyRoute,
    check_body_routes,
    defer_validation,
    describe_body,
)
from kernmill_app.api.exception_handlers import register_exception_handlers
from kernmill_app.core.settings import Settings
from kernmill_app.main import list_api_routes
from kernmill_app.store.repositories import keys
from tests.examples import expect_problem
from tests.servers import expect_status


class Item(BaseModel):
    count: int = 0


def send_post(api, path, **options):
    transport, headers = httpx.ASGITransport(api), {"Authorization": "Bearer key"}
    client = httpx.AsyncClient(transport=transport, base_url="http://kernmill", headers=headers)
    return asyncio.run(client.post(path, **options))


@pytest.fixture(scope="module")
def api():
    router = APIRouter(route_class=JsonBodyRoute)

    @router.post("/typed")
    def post_typed(body: Annotated[Item, describe_body({}, default_factory=Item)], _: TrainCaller):
        return body

    @router.post("/deferred")
    def post_deferred(
        document: Annotated[Any, defer_validation(Item), describe_body({"one": {"count": 1}})],
        _: TrainCaller,
    ):
        return document

    api = FastAPI()
    api.include_router(router)
    register_exception_handlers(api)
    settings = Settings(max_spec_bytes=100, max_json_depth=8)
    api.state.app_state = SimpleNamespace(
        settings=settings, caller_cache={b"Bearer key": keys.ADMIN_CALLER}
    )
    return api


@pytest.mark.parametrize("content_type", ["application/json", "application/x-www-form-urlencoded"])
def test_body_is_parsed_under_any_content_type(api, content_type):
    headers = {"Content-Type": content_type}
    assert expect_status(send_post(api, "/typed", content='{"count": 3}', headers=headers)) == {
        "count": 3
    }
    assert expect_status(send_post(api, "/typed", headers=headers)) == {"count": 0}
    compressed = gzip.compress(b'{"count": 4}')
    response = send_post(api, "/typed", content=compressed, headers={"Content-Encoding": "gzip"})
    assert expect_status(response) == {"count": 4}


@pytest.mark.parametrize(
    ("body", "status", "code", "field"),
    [
        (" " * 101, 413, "too_large", None),
        ("[" * 9 + "]" * 9, 422, "too_deep", None),
        ('{"count": NaN}', 422, "invalid_json", None),
        ('{"count": "x"}', 422, "invalid_request", "count"),
        ("[]", 422, "invalid_request", "body"),
        ("null", 422, "invalid_request", "body"),
    ],
)
def test_invalid_body_is_rejected_after_authorization(api, body, status, code, field):
    response = send_post(api, "/typed", content=body)
    expect_problem(response, status, code)
    assert response.json().get("field") == field
    expect_problem(send_post(api, "/typed", content=body, headers={"Authorization": ""}), 401)


def test_deferred_body_is_documented_as_its_model_and_passed_unchanged(api):
    assert expect_status(send_post(api, "/deferred", json={"count": "x"})) == {"count": "x"}
    operation = api.openapi()["paths"]["/deferred"]["post"]
    content = operation["requestBody"]["content"]["application/json"]
    assert content["schema"]["$ref"] == "#/components/schemas/Item"
    assert content["examples"] == {"one": {"value": {"count": 1}}}


def test_typed_body_without_the_route_class_fails_startup():
    api = FastAPI()

    @api.post("/unbounded")
    def post_unbounded(body: Item):
        pass

    with pytest.raises(TypeError, match="/unbounded"):
        check_body_routes(list_api_routes(api))
