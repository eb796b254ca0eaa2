"""Cross-origin access to the API."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

_EXPOSED_HEADERS = (
    "Content-Disposition",
    "Kernmill-Model",
    "Kernmill-Warnings",
    "Location",
    "Retry-After",
    "X-Request-Id",
)


def add_cors_middleware(app: ASGIApp, origins: list[str]) -> ASGIApp:
    """Wrap `app` in CORS middleware, unless `origins` is empty."""
    if not origins:
        return app
    return CORSMiddleware(
        app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS
    )
