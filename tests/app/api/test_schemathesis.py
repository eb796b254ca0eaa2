"""Schemathesis sends each route requests that are valid and invalid under the OpenAPI document.

`--examples 200` runs it for longer.
"""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from kernmill_app.api.openapi import EXAMPLE_FILE
from tests import servers
from tests.servers import expect_status

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
ROWS = [[3, 41, "basic"], [27, None, "pro"]]


@pytest.fixture(scope="module")
def populated_server(tmp_path_factory):
    """A dedicated server, and valid values by parameter name, which get past a 404 or 422."""
    with servers.KernmillServer(tmp_path_factory.mktemp("schema"), time_limit=1) as server:
        dataset, held_out = (server.upload(EXAMPLE_FILE + "\n" * n) for n in (0, 1))
        spec = {"dataset": dataset, "kernels": [{"type": "stump", "columns": "each"}], "C": 1}
        jobs = [
            server.wait_for_job(server.submit(spec | {"target": "churn"} | overrides))
            for overrides in ({}, {"target": "spend", "task": "regression"}, {"task": "one_class"})
        ]
        models = [job["model"] for job in jobs]
        for model in models:
            expect_status(server.http.put("/v1/aliases/live", json={"model": model}))
        key = expect_status(server.http.post("/v1/keys", json={"name": "a", "role": "train"}), 201)
        valid_values = {"model": models, "version": models, "name": ["live"], "target": ["churn"]}
        valid_values |= {"dataset": [dataset, held_out], "rows": [ROWS]}
        valid_values |= {
            "/v1/datasets": [dataset],
            "/v1/jobs": [jobs[0]["id"]],
            "/v1/keys": [key["id"]],
        }
        yield server, valid_values


def insert_valid_values(case, data, valid_values):
    """Substitute valid values into `case`, unless it would delete a shared resource."""
    if case.method.upper() == "DELETE":
        return
    for name in case.path_parameters or {}:
        values = valid_values.get(case.path.partition("/{")[0] if name == "id" else name)
        if values and data.draw(st.integers(0, 7)) < 7:
            case.path_parameters[name] = data.draw(st.sampled_from(values))
    if isinstance(case.body, dict) and case.media_type == "application/json":
        for name in sorted(
            valid_values.keys() & {*case.body, *(["target"] * (case.path == "/v1/jobs"))}
        ):
            if data.draw(st.integers(0, 3)) < 3:
                case.body[name] = data.draw(st.sampled_from(valid_values[name]))


def test_responses_conform_to_the_schema_without_server_errors(populated_server, request, subtests):
    server, valid_values = populated_server
    schema = schemathesis.openapi.from_dict(expect_status(server.http.get("/openapi.json")))
    schema.config.generation.update(with_security_parameters=False)  # It would drop the key.
    schemathesis.checks.load_all_checks()
    checks = schemathesis.checks.CHECKS.get_by_names(CHECKS)
    examples, statuses = request.config.getoption("--examples"), []
    for operation in (result.ok() for result in schema.get_all_operations()):
        strategies = [operation.as_strategy(generation_mode=mode) for mode in GenerationMode]

        @seed(examples)
        @settings(
            max_examples=examples,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of(strategies), st.data())
        def send_case(case, data):
            insert_valid_values(case, data, valid_values)
            response = case.call(server.url, headers=dict(server.http.headers), timeout=120)
            statuses.append(response.status_code)
            case.validate_response(response, checks=checks)

        with subtests.test(operation.label):
            send_case()
    print(f"{len(statuses):,} requests, of which {sum(s < 300 for s in statuses):,} succeeded")
    assert sum(status < 300 for status in statuses) > len(statuses) / 5

    for job in expect_status(server.http.get("/v1/jobs", params={"limit": 1000}))["items"]:
        assert (server.wait_for_job(job["id"])["error"] or {}).get("code") != "internal_error", job
    assert "Traceback" not in server.log.read_text()
