"""The path prefix that a reverse proxy adds to the public URL."""

import re

from starlette.datastructures import Headers
from starlette.types import Scope

from kernmill_app.core.settings import PATH_PREFIX_PATTERN

_SCOPE_KEY = "kernmill.path_prefix"


def set_path_prefix(scope: Scope, prefix: str) -> None:
    """Record a configured `prefix`, which overrides the `X-Forwarded-Prefix` header."""
    scope[_SCOPE_KEY] = prefix


def get_path_prefix(scope: Scope) -> str:
    """Return the public path prefix of a request, such as "/kernmill", or "" if it has none."""
    if _SCOPE_KEY in scope:
        return scope[_SCOPE_KEY]
    prefix = Headers(scope=scope).get("x-forwarded-prefix", "").rstrip("/")
    return prefix if re.fullmatch(PATH_PREFIX_PATTERN, prefix) else ""
