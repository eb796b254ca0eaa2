"""Query parameters and bodies of the requests that carry data."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kernmill.client.payloads import open_payload

_MAX_JSON_ROWS = 1000
# The query parameter of each predict or explain option. Any other option is a reading option.
_INFERENCE_PARAMS = {
    "by": "by",
    "escape_formulas": "escape_formulas",
    "include_model": "include_model",
    "keep": "keep",
    "label": "class",
    "mark_invalid": "mark_invalid",
    "support_vectors": "support_vectors",
    "top": "top",
}


def build_reading_params(options: dict[str, Any], file_name: str | None) -> dict[str, Any]:
    """Convert reading options to query parameters."""
    types = options.get("types")
    encoded_types = json.dumps(types, sort_keys=True) if types else None
    return options | {"name": file_name, "types": encoded_types}


@contextmanager
def prepare_inference_request(
    data: Any, options: dict[str, Any], response_format: str
) -> Iterator[dict[str, Any]]:
    """Yield the `Transport` keyword arguments of a predict or explain request."""
    params = {}
    reading_options = {}
    for name, value in options.items():
        if name in _INFERENCE_PARAMS:
            params[_INFERENCE_PARAMS[name]] = value
        else:
            reading_options[name] = value
    # JSON rows use the server's fast path, but have a lower size limit than a file.
    if isinstance(data, list | tuple) and len(data) <= _MAX_JSON_ROWS:
        # Reading options are still sent, so that the server rejects a misspelled option.
        params |= build_reading_params(reading_options, None) | {"file_format": None}
        params["format"] = None if response_format == "json" else response_format
        yield {"body": {"rows": data}, "params": params, "retryable": True}
        return
    with open_payload(data) as payload:
        params |= build_reading_params(reading_options, payload.name)
        params |= {"format": response_format, "file_format": options.get("format")}
        yield {"file": payload.file, "params": params, "retryable": True}
