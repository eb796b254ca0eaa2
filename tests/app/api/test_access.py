"""Access control. `ROUTES` is the expected policy, and must list every route."""

import re
from contextlib import closing

import pytest
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from sqlalchemy import select

from kernmill_app.api.dependencies import access
from kernmill_app.core.settings import Settings
from kernmill_app.main import create_api, list_api_routes
from kernmill_app.state import AppState
from kernmill_app.store.db import schema
from kernmill_app.store.db.engine import open_database
from tests.examples import cancel_job, expect_problem, make_unique_name
from tests.servers import expect_status, wait_until

ROLES = [None, "predict", "train", "admin"]
# By the minimum role that may call them.
ROUTES = {
    None: """
        GET /  /dashboard/{file}  /docs  /redoc  /openapi.json
        GET /healthz  /readyz  /v2/health/live  /v2/health/ready
    """,
    "predict": """
        GET /metrics  /v1/caller  /v1/choices
        GET /v1/aliases  /v1/aliases/{name}  /v1/aliases/{name}/history
        GET /v1/models  /v1/models/{model}  /v1/models/{model}/kernels  /v1/models/{model}/inputs
        GET /v1/models/{model}/explain  /v1/models/{model}/importance
        POST /v1/models/{model}/predict  /v1/models/{model}/explain
        GET /v2  /v2/models/{model}  /v2/models/{model}/versions/{version}
        GET /v2/models/{model}/ready  /v2/models/{model}/versions/{version}/ready
        POST /v2/models/{model}/infer  /v2/models/{model}/versions/{version}/infer
    """,
    "train": """
        GET /v1/datasets  /v1/datasets/{id}  /v1/datasets/reusable
        GET /v1/jobs  /v1/jobs/{id}  /v1/jobs/{id}/events
        GET /v1/models/{model}/export  /v1/models/{model}/out-of-fold
        GET /v1/models/{model}/diagnostics  /v1/models/{model}/curves
        GET /v1/models/{model}/ensemble  /v1/models/{model}/support-vectors
        POST /v1/datasets  /v1/jobs  /v1/jobs/{id}/cancel  /v1/models
        POST /v1/models/{model}/importance  /v1/aliases/{name}/rollback
        POST /v1/models/{model}/evaluations
        PUT /v1/aliases/{name}
        DELETE /v1/datasets/{id}  /v1/jobs/{id}  /v1/models/{model}  /v1/aliases/{name}
    """,
    "admin": """
        GET /v1/keys  /v1/keys/{id}
        POST /v1/keys  /v1/sign-in/codes
        DELETE /v1/keys/{id}
    """,
}
MIN_ROLES = {
    (method, path): role
    for role, text in ROUTES.items()
    for method, *paths in map(str.split, text.strip().splitlines())
    for path in paths
}
# Takes a sign-in code, not a key: see test_sign_in.py.
SIGN_IN = ("POST", "/v1/sign-in")
ROWS = {"rows": [[1, 2, 3]]}


def create_key(service, role):
    return expect_status(service.http.post("/v1/keys", json={"name": role, "role": role}), 201)


def create_sign_in_code(service):
    body = {"name": "link", "role": "admin"}
    return expect_status(service.http.post("/v1/sign-in/codes", json=body), 201)["code"]


def test_policy_lists_every_route(tmp_path):
    api = create_api(AppState(Settings(data_dir=tmp_path, database_url=None, redis_url=None)))
    routes = {
        (method, route.path if route.methods else f"{route.path}/{{file}}")
        for route in iter_route_contexts(api.routes)
        for method in (route.methods or {"GET"}) - {"HEAD"}
    }
    assert routes == {*MIN_ROLES, SIGN_IN}


def test_route_without_a_role_fails_startup():
    api = FastAPI()
    api.get("/guarded", dependencies=[access.TRAIN])(lambda: None)
    access.check_route_access(list_api_routes(api))
    api.get("/forgotten")(lambda: None)
    with pytest.raises(TypeError, match="/forgotten"):
        access.check_route_access(list_api_routes(api))


@pytest.fixture
def resolve_path(service, stock):
    """A function from a route template to the path of an existing resource."""
    model, alias = stock.rings_model, make_unique_name("access")
    expect_status(service.http.put(f"/v1/aliases/{alias}", json={"model": model}))
    service.predict(model, ROWS["rows"])
    ids = {
        "datasets": stock.rings_spec["dataset"],
        "jobs": expect_status(service.http.get(f"/v1/models/{model}"))["job"],
        "keys": create_key(service, "predict")["id"],
    }
    names = {"model": model, "version": model, "name": alias, "file": "index.html"}
    yield lambda path: path.format(id=ids.get([*path.split("/"), ""][2]), **names)
    expect_status(service.http.delete(f"/v1/aliases/{alias}"), 204)


@pytest.mark.parametrize("caller", [*ROLES, "revoked", "unredeemed code"])
def test_every_route_against_every_role(service, resolve_path, caller):
    role = caller if caller in ROLES else None
    key = role and create_key(service, role)["key"]
    if caller == "revoked":
        created_key = create_key(service, "admin")
        key = created_key["key"]
        expect_status(service.http.delete(f"/v1/keys/{created_key['id']}"), 204)
    elif caller == "unredeemed code":
        key = create_sign_in_code(service)
    with service.client(key) as client:
        for (method, path), min_role in MIN_ROLES.items():
            if ROLES.index(role) < ROLES.index(min_role):
                response = client.request(method, resolve_path(path), json=ROWS)
                expected_statuses = {403 if role else 401}
                assert set(response.json()) <= {
                    "type",
                    "title",
                    "status",
                    "code",
                    "detail",
                    "error",
                }
            elif method == "GET":  # A 409 means that the model does not support this route.
                query = {"sha256": "0" * 64} if path.endswith("reusable") else {}
                response, expected_statuses = (
                    client.get(resolve_path(path), params=query),
                    {200, 409},
                )
            else:  # Other tests share the existing resources, so they must not change.
                response = client.request(method, re.sub("{.*?}", "nothing", path))
                expected_statuses = {404, 422}
            assert response.status_code in expected_statuses, (method, path)


def test_revoking_a_key_ends_its_event_stream(service, stock):
    key, job = create_key(service, "train"), service.submit(stock.long_running_spec)
    try:
        with service.client(key["key"]) as client:
            with client.stream("GET", f"/v1/jobs/{job}/events") as stream:
                events = stream.iter_lines()
                assert next(events) == "event: progress"
                expect_status(service.http.delete(f"/v1/keys/{key['id']}"), 204)
                assert "event: done" not in list(events)
            assert expect_status(service.http.get(f"/v1/jobs/{job}"))["finished_at"] is None
    finally:
        cancel_job(service, job)


def test_no_secret_is_stored_listed_or_logged(service):
    created_key, code = create_key(service, "train"), create_sign_in_code(service)
    with service.client(create_sign_in_code(service)) as client:
        redeemed_key = expect_status(client.post("/v1/sign-in"), 201)["key"]
    secrets = [service.key, created_key["key"], code, redeemed_key]
    for secret in secrets:  # As keys, and in fields where users paste one by mistake.
        with service.client(secret) as client:
            client.delete(f"/v1/keys/{secret}?key={secret}", headers={"X-Request-Id": secret})
            client.post("/v1/jobs", json={"dataset": secret})
    last_request_id = service.http.post("/v1/jobs").headers["X-Request-Id"]
    service.wait_for_log(f'"{last_request_id}"')
    assert "DELETE /v1/keys/[secret]" in service.log.read_text()

    url = service.settings.get("database_url")
    engine = open_database(Settings(data_dir=service.data_dir, database_url=url))
    with closing(engine.connect()) as connection:
        tables = (schema.keys, schema.jobs, schema.alias_moves)
        stored = str([connection.execute(select(table)).all() for table in tables])
    engine.dispose()
    listed, metrics = (service.http.get(path).text for path in ("/v1/keys", "/metrics"))
    assert created_key["id"] in stored and created_key["id"] in listed
    for text in (stored, listed, metrics, service.log.read_text()):
        assert not any(secret in text for secret in secrets)


def test_malformed_path_parameter_is_a_client_error(service):
    for method, path in MIN_ROLES:
        if "{" in path:
            response = service.http.request(method, re.sub("{.*?}", "a%00'%ff", path))
            assert response.status_code in (404, 422), (method, path)


def test_revoked_key_is_rejected_by_every_process(service, stock):
    key, route = create_key(service, "predict"), f"/v1/models/{stock.rings_model}/predict"
    clients = [service.client(key["key"]) for _ in range(6)]

    def collect_statuses():
        return {client.post(route, json={"rows": [[1, 2, 3]]}).status_code for client in clients}

    assert collect_statuses() == {200}
    expect_status(service.http.delete(f"/v1/keys/{key['id']}"), 204)
    wait_until(lambda: collect_statuses() == {401})


def test_cached_model_still_requires_a_key(server, local_stock):
    server.predict(local_stock.rings_model, [[1, 2, 3]])
    route = f"/v1/models/{local_stock.rings_model}/predict"
    for key, code in ((None, "missing_key"), (server.key + "x", "invalid_key")):
        response = server.client(key).post(route, json={"rows": [[1, 2, 3]]})
        expect_problem(response, 401, code)
        assert response.headers["WWW-Authenticate"] == "Bearer"


def test_unknown_routes_and_methods_are_problem_documents(server):
    expect_problem(server.http.get("/v1/nothing"), 404, "not_found")
    expect_problem(server.http.patch("/v1/jobs"), 405, "method_not_allowed")
