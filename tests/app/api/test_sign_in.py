import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernmill_app.core.errors import Unauthorized
from kernmill_app.store.db import schema
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.repositories import sign_in
from tests.examples import expect_problem, make_unique_name
from tests.servers import expect_status


def redeem_code(service, code):
    with service.client(code) as client:
        return client.post("/v1/sign-in")


def get_caller(service, key):
    with service.client(key) as client:
        return client.get("/v1/caller")


def test_code_is_not_a_key_and_is_redeemed_exactly_once(service):
    key_fields = {"name": make_unique_name("analyst"), "role": "train"}
    code = expect_status(service.http.post("/v1/sign-in/codes", json=key_fields), 201)["code"]
    for token in (code, f"code:{code}"):
        expect_problem(get_caller(service, token), 401, "invalid_key")
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(redeem_code, [service] * 4, [code] * 4))
    accepted, *rejected = sorted(responses, key=lambda response: response.status_code)
    created_key = expect_status(accepted, 201)
    for response in rejected:
        assert "kernmill dashboard" in expect_problem(response, 401, "invalid_code")
    assert expect_status(get_caller(service, created_key["key"])) == {
        "id": created_key["id"],
        **key_fields,
    }
    expect_status(service.http.delete(f"/v1/keys/{created_key['id']}"), 204)
    expect_problem(redeem_code(service, code), 401, "invalid_code")
    assert code not in service.log.read_text()


def test_key_cannot_be_redeemed_as_a_code(server):
    key = expect_status(
        server.http.post("/v1/keys", json={"name": "shop", "role": "predict"}), 201
    )["key"]
    expect_problem(redeem_code(server, None), 401, "missing_key")
    expect_problem(redeem_code(server, key), 401, "invalid_code")
    assert expect_status(get_caller(server, key))["name"] == "shop"


def test_expired_codes_are_deleted_and_keys_are_kept(engine):
    sign_in.redeem_code(engine, sign_in.create_code(engine, "used", "admin"))
    code, keys = sign_in.create_code(engine, "unused", "admin"), schema.keys
    with engine.begin() as connection:
        connection.execute(keys.update().values(created_at=keys.c.created_at - 3601))
    with pytest.raises(Unauthorized):
        sign_in.redeem_code(engine, code)
    sign_in.create_code(engine, "fresh", "admin")
    with connect_for_reading(engine) as connection:
        assert {row.name for row in connection.execute(keys.select())} == {"used", "fresh"}


def test_dashboard_command_prints_a_link_that_is_not_logged(server):
    command = [sys.executable, "-m", "kernmill", "dashboard", "--role", "predict", "--json"]
    output = subprocess.run(command, env=server.env, capture_output=True, check=True).stdout
    code = re.fullmatch(rf"{server.url}/#code=(.+)", json.loads(output)["link"])[1]
    assert expect_status(redeem_code(server, code), 201)["role"] == "predict"
    assert "#code=" not in server.log.read_text()
