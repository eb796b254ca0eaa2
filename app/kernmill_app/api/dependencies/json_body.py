"""The route class for endpoints that take a typed JSON body.

FastAPI reads a body before it runs any dependency, with no limit on size or depth, and parses it
only under a JSON content type. `JsonBodyRoute` authorizes the caller first, applies the limits, and
parses under any content type, so that plain `curl -d` works.
"""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from fastapi import Body, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, PlainValidator

from kernmill_app.api.dependencies.access import find_access_checks
from kernmill_app.api.dependencies.app_state import get_app_state
from kernmill_app.api.dependencies.raw_body import read_body
from kernmill_app.serving.json_codec import decode_json
from kernmill_solver.common.json_depth import check_json_depth

_SIZE_HINT = "Send a smaller body, or raise KERNMILL_MAX_SPEC_BYTES."


class _ParsedRequest(Request):
    """A request whose body has already been read and parsed."""

    def __init__(self, request: Request, body: bytes) -> None:
        headers = [header for header in request.headers.raw if header[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(request.scope, request.receive)
        self._raw_body, self._document = body, decode_json(body)

    async def body(self) -> bytes:
        return self._raw_body

    async def json(self) -> Any:
        return self._document


class JsonBodyRoute(APIRoute):
    """Pass it to `APIRouter` as `route_class`. An empty body is parsed as `{}`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        if self.body_field is None:
            return handler
        access_checks = find_access_checks(self)

        async def handle_request(request: Request) -> Response:
            for check_access in access_checks:
                await check_access(request)
            settings = (await get_app_state(request)).settings
            body = await read_body(request, settings.max_spec_bytes, _SIZE_HINT)
            check_json_depth(body, settings.max_json_depth)
            return await handler(_ParsedRequest(request, body or b"{}"))

        return handle_request


def check_body_routes(routes: Iterable[APIRoute]) -> None:
    """Raise TypeError for a route whose typed body would be read without the limits."""
    for route in routes:
        if route.body_field is not None and not isinstance(route, JsonBodyRoute):
            raise TypeError(f"{route.path} takes a body, so its route_class must be JsonBodyRoute.")


def describe_body(examples: dict[str, Any], **options: Any) -> Any:
    """Return `Annotated` metadata for a body parameter, with OpenAPI `examples` by title."""
    openapi_examples: Any = {title: {"value": value} for title, value in examples.items()}
    return Body(openapi_examples=openapi_examples, **options)


def defer_validation(model: type[BaseModel]) -> PlainValidator:
    """Return `Annotated` metadata that documents a body as `model` and passes it on as parsed.

    It is for a body that is stored as sent, and is validated off the event loop.
    """
    return PlainValidator(lambda document: document, json_schema_input_type=model)
