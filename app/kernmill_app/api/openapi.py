"""The parts of the OpenAPI document that FastAPI cannot infer: raw bodies and error responses.

A test runs every example.
"""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from kernmill_app.api.exception_handlers import PROBLEM_MEDIA_TYPE
from kernmill_app.api.schemas.common import Problem
from kernmill_app.api.schemas.predictions import Rows
from kernmill_app.serving.tensors import InferenceRequest

DESCRIPTION = """Trains and serves kernel machines.

To try it here, press **Authorize** and enter an API key. Upload the example file to
`/v1/datasets`, put its `id` in an example of `/v1/jobs`, and predict with the job's `model`."""

EXAMPLE_FILE = "tenure,spend,plan,churn\n" + "".join(
    f"{month},{20 + month * 7 % 50},{'basic' if month % 3 else 'pro'},"
    f"{'yes' if month < 14 else 'no'}\n"
    for month in [1 + index * 11 % 30 for index in range(30)]
)
_ROWS_EXAMPLES = {
    "by name": {"rows": [{"tenure": 3, "spend": 41, "plan": "basic"}]},
    "in column order": {"rows": [[3, 41, "basic"], [27, None, "pro"]]},
}
_INFERENCE_EXAMPLES = {
    "one tensor per column": {
        "inputs": [
            {"name": "tenure", "shape": [2], "datatype": "FP64", "data": [3, 27]},
            {"name": "spend", "shape": [2], "datatype": "FP64", "data": [41, 30]},
            {"name": "plan", "shape": [2], "datatype": "BYTES", "data": ["basic", "pro"]},
        ]
    }
}

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
# No route signature names these, so FastAPI omits them.
_EXTRA_SCHEMAS = (Problem, Rows, InferenceRequest)
_VERSION_PARAMETER = {
    "name": "version",
    "in": "path",
    "required": True,
    "schema": {"type": "string"},
}
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"file": _BINARY_SCHEMA}, "required": ["file"]}
_BINARY_CONTENT = {
    "application/octet-stream": {"schema": _BINARY_SCHEMA},
    "multipart/form-data": {"schema": _FORM_SCHEMA},
}
_TABLE_CONTENT = {
    "text/csv": {"schema": {"type": "string"}, "example": EXAMPLE_FILE},
    **_BINARY_CONTENT,
}


def _build_reference(schema: type[BaseModel]) -> dict[str, str]:
    return {"$ref": _REFERENCE_TEMPLATE.format(model=schema.__name__)}


def _build_json_content(schema: type[BaseModel], examples: Mapping[str, Any]) -> dict[str, Any]:
    openapi_examples = {title: {"value": value} for title, value in examples.items()}
    return {"application/json": {"schema": _build_reference(schema), "examples": openapi_examples}}


def _build_request_body(content: Mapping[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": content}}


def _build_error_responses(media_type: str) -> dict[int | str, dict[str, Any]]:
    content = {media_type: {"schema": _build_reference(Problem)}}
    return {
        "4XX": {"description": "Client error", "content": content},
        "5XX": {"description": "Service unavailable, or internal error", "content": content},
    }


# Values for a route's `openapi_extra`.
BINARY_FILE_BODY = _build_request_body(_BINARY_CONTENT)
TABLE_FILE_BODY = _build_request_body(_TABLE_CONTENT)
ROWS_OR_FILE_BODY = _build_request_body(_build_json_content(Rows, _ROWS_EXAMPLES) | _TABLE_CONTENT)
INFERENCE_BODY = _build_request_body(_build_json_content(InferenceRequest, _INFERENCE_EXAMPLES))

ERROR_RESPONSES = _build_error_responses(PROBLEM_MEDIA_TYPE)


def _update_v2_operation(path: str, operation: dict[str, Any]) -> None:
    """Add the Open Inference Protocol's media types and its `version` path parameter."""
    responses = operation["responses"]
    responses.update(_build_error_responses("application/json"))
    if path.endswith("/infer"):
        responses["200"]["content"]["application/octet-stream"] = {}
    if "{version}" in path and _VERSION_PARAMETER not in operation["parameters"]:
        operation["parameters"].append(_VERSION_PARAMETER)


def extend_document(api: FastAPI) -> None:
    """Make `api.openapi()` include `_EXTRA_SCHEMAS` and the V2 protocol's details."""
    build_default_document = api.openapi

    def build_document() -> dict[str, Any]:
        document = build_default_document()
        _, definitions = models_json_schema(
            [(schema, "validation") for schema in _EXTRA_SCHEMAS], ref_template=_REFERENCE_TEMPLATE
        )
        document["components"]["schemas"].update(definitions["$defs"])
        for path, operations in document["paths"].items():
            if path.startswith("/v2"):
                for operation in operations.values():
                    _update_v2_operation(path, operation)
        return document

    api.openapi = build_document  # type: ignore[method-assign]
