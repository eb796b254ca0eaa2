"""Keeps the URLs in responses valid behind a reverse proxy that adds TLS or a path prefix.

No response names a scheme or a host, so `Forwarded` headers need not be trusted. The prefix comes
from KERNMILL_ROOT_PATH or from `X-Forwarded-Prefix`, and routes see paths without it.
"""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernmill_app.api.path_prefix import get_path_prefix, set_path_prefix


class RootPathMiddleware:
    """Records `root_path` as the prefix, and removes it from paths where the proxy has not."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        prefix = self._root_path
        set_path_prefix(scope, prefix)
        if scope["type"] == "http" and f"{scope['path']}/".startswith(f"{prefix}/"):
            scope["path"] = scope["path"].removeprefix(prefix) or "/"
            scope["raw_path"] = scope["raw_path"].removeprefix(prefix.encode()) or b"/"
        await self._app(scope, receive, send)


class LocationMiddleware:
    """Rewrites each `Location` header so that it resolves against the public URL."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_rewritten(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] != 200:
                headers = MutableHeaders(scope=message)
                if location := headers.get("location"):
                    headers["location"] = _rewrite_location(location, message["status"], scope)
            await send(message)

        await self._app(scope, receive, send_rewritten)


def _rewrite_location(location: str, status: int, scope: Scope) -> str:
    url = urlsplit(location)
    target = f"{url.path}?{url.query}" if url.query else url.path
    prefix = get_path_prefix(scope)
    if prefix or status < 300:
        return prefix + target
    # A relative redirect also works under a prefix that the proxy does not report.
    depth = scope["raw_path"].count(b"/") - 1
    return ("../" * depth or "./") + target.removeprefix("/")
