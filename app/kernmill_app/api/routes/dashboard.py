"""Serves the dashboard and the API reference."""

from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from kernmill_app.api.dependencies.access import OPEN
from kernmill_app.api.path_prefix import get_path_prefix

STATIC_DIRECTORY = Path(__file__).parents[2] / "dashboard"

_COMMON_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "font", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_DASHBOARD_POLICY = (
    "img-src 'self'",
    # With no policy allowed, `innerHTML` and similar sinks throw, so text cannot become markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
# Swagger UI's stylesheet embeds its icons, and it renders descriptions through `innerHTML`.
_DOCS_POLICY = ("img-src 'self' data:",)

router = APIRouter(dependencies=[OPEN], include_in_schema=False)


def _build_headers(policy: tuple[str, ...]) -> dict[str, str]:
    return {
        "Content-Security-Policy": "; ".join(_COMMON_POLICY + policy),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        # Revalidated on each load, so an upgrade never mixes old modules with new.
        "Cache-Control": "no-cache",
    }


def _render_page(request: Request, filename: str, policy: tuple[str, ...]) -> Response:
    html = (STATIC_DIRECTORY / filename).read_text(encoding="utf-8")
    # Relative URLs would lose the prefix on a page at /PREFIX, with no trailing slash.
    if prefix := get_path_prefix(request.scope):
        html = html.replace('="dashboard/', f'="{prefix}/dashboard/')
    return HTMLResponse(html, headers=_build_headers(policy))


@router.get("/")
def get_dashboard_page(request: Request) -> Response:
    return _render_page(request, "index.html", _DASHBOARD_POLICY)


@router.get("/docs")
@router.get("/redoc")
def get_docs_page(request: Request) -> Response:
    return _render_page(request, "docs.html", _DOCS_POLICY)


@router.get("/openapi.json")
async def get_openapi_document(request: Request) -> Response:
    document = request.app.openapi()
    if prefix := get_path_prefix(request.scope):
        document = {**document, "servers": [{"url": prefix}]}
    return JSONResponse(document)


class _StaticFilesWithPolicy(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_build_headers(_DASHBOARD_POLICY))
        return response


def add_routes(api: FastAPI) -> None:
    api.include_router(router)
    api.mount("/dashboard", _StaticFilesWithPolicy(directory=STATIC_DIRECTORY))
