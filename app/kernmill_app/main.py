"""Assembles the ASGI application, and runs it under uvicorn."""

import socket
import sys
from functools import partial
from typing import Any

import pyarrow as pa
import uvicorn
from fastapi import FastAPI
from fastapi.routing import APIRoute, iter_route_contexts
from starlette.types import ASGIApp

from kernmill_app.api import openapi
from kernmill_app.api.dependencies import access, json_body
from kernmill_app.api.exception_handlers import register_exception_handlers
from kernmill_app.api.middleware.connections import TimeoutProtocol, raise_descriptor_limit
from kernmill_app.api.middleware.cors import add_cors_middleware
from kernmill_app.api.middleware.observability import ObservabilityMiddleware
from kernmill_app.api.middleware.predict_fast_path import PredictFastPathMiddleware
from kernmill_app.api.middleware.proxy import LocationMiddleware, RootPathMiddleware
from kernmill_app.api.routes import (
    aliases,
    choices,
    dashboard,
    datasets,
    evaluations,
    explanations,
    health,
    inspection,
    jobs,
    keys,
    metrics,
    models,
    predict,
    sign_in,
    v2,
)
from kernmill_app.core.logs import configure_logging
from kernmill_app.core.settings import Settings
from kernmill_app.core.temporary_directories import redirect_temporary_files
from kernmill_app.state import AppState
from kernmill_solver import __version__

# Without a timeout, an open event stream would block shutdown indefinitely.
SHUTDOWN_TIMEOUT_SECONDS = 3
_ROUTE_MODULES = (
    datasets,
    jobs,
    choices,
    models,
    inspection,
    predict,
    explanations,
    evaluations,
    aliases,
    keys,
    sign_in,
    v2,
    health,
    metrics,
)


def list_api_routes(api: FastAPI) -> list[APIRoute]:
    routes = (context.original_route for context in iter_route_contexts(api.routes))
    return [route for route in routes if isinstance(route, APIRoute)]


def create_api(state: AppState) -> FastAPI:
    """Return the FastAPI application, without the middleware that `create_app` adds."""
    api = FastAPI(
        title="Kernmill",
        version=__version__,
        description=openapi.DESCRIPTION,
        responses=openapi.ERROR_RESPONSES,
        openapi_url=None,  # FastAPI's own pages load scripts from a CDN. `dashboard` serves ours.
        generate_unique_id_function=lambda route: route.name,
        lifespan=lambda _: state.run_background_threads(),
    )
    api.state.app_state = state
    for module in _ROUTE_MODULES:
        api.include_router(module.router)
    dashboard.add_routes(api)
    routes = list_api_routes(api)
    access.check_route_access(routes)
    json_body.check_body_routes(routes)
    register_exception_handlers(api)
    openapi.extend_document(api)
    return api


def create_app(state: AppState) -> ASGIApp:
    """Return the complete ASGI application."""
    app: ASGIApp = LocationMiddleware(ObservabilityMiddleware(create_api(state)))
    if state.settings.log_level.lower() != "debug":  # The fast path does not log requests.
        app = PredictFastPathMiddleware(app, state)
    if state.settings.root_path:
        app = RootPathMiddleware(app, state.settings.root_path)
    return add_cors_middleware(app, state.settings.cors_origins)


def run_api_process(settings: Settings, listener: socket.socket, is_primary: bool = True) -> None:
    """Run one API process until it receives SIGINT or SIGTERM.

    Parameters
    ----------
    settings : Settings
        The server's configuration.
    listener : socket.socket
        A listening socket, which other API processes may share.
    is_primary : bool, default=True
        Whether this process accepts connections during warm-up. See `AppState`.
    """
    configure_logging(settings)
    redirect_temporary_files()
    # After each system call, the event loop waits this long for the GIL if a batch holds it.
    sys.setswitchinterval(0.0005)
    # Arrow's default allocator retains tens of megabytes for each thread that has used it.
    pa.set_memory_pool(pa.system_memory_pool())
    protocol: Any = partial(
        TimeoutProtocol, settings.client_timeout_seconds, raise_descriptor_limit()
    )
    config = uvicorn.Config(
        create_app(AppState(settings, is_primary)),
        lifespan="on",
        http=protocol,
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    uvicorn.Server(config).run([listener])
