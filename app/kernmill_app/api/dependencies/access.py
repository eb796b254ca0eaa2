"""Authentication by API key, and authorization by role.

Every route depends on one of `OPEN`, `PREDICT`, `TRAIN` and `ADMIN`, which name the minimum role.
"""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Iterable
from typing import Annotated, Any, get_args, get_type_hints

from fastapi import Depends, Request, params
from fastapi.requests import HTTPConnection
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from kernmill_app.api.dependencies.app_state import get_app_state
from kernmill_app.core.errors import Forbidden, Unauthorized
from kernmill_app.store.repositories import keys
from kernmill_app.store.repositories.keys import Caller, Role

# Each role has all the permissions of the roles with a lower rank.
_ROLE_RANKS = {role: rank for rank, role in enumerate(get_args(Role))}


async def _authenticate_caller(request: HTTPConnection) -> Caller:
    state = await get_app_state(request)
    authorization = request.headers.get("authorization", "")
    cache_key = authorization.encode("latin-1")
    # Invalidation replaces the dict, so a concurrent lookup cannot cache a revoked key.
    caller_cache = state.caller_cache
    caller = caller_cache.get(cache_key)
    if caller is not None:
        return caller
    scheme, _, secret = authorization.partition(" ")
    secret = secret.strip()
    if scheme.lower() != "bearer" or not secret:
        raise Unauthorized("Send an API key as `Authorization: Bearer KEY`.", "missing_key")
    if hmac.compare_digest(keys.hash_secret(secret), state.admin_key_digest):
        caller = keys.ADMIN_CALLER
    else:
        caller = await asyncio.to_thread(keys.find_caller, state.engine, secret)
    if caller is None:
        raise Unauthorized("This API key is unknown, or has been revoked.", "invalid_key")
    if authorization == f"Bearer {secret}":  # Caching only the canonical form bounds the cache.
        caller_cache[cache_key] = caller
    return caller


class _RoleRequirement(HTTPBearer):
    """A dependency that returns the `Caller`, whose role must be at least `min_role`."""

    def __init__(self, min_role: Role) -> None:
        super().__init__(scheme_name="key", description="The admin key, or one from /v1/keys.")
        self.min_role = min_role

    async def __call__(self, request: HTTPConnection) -> Any:
        caller = await _authenticate_caller(request)
        request.scope["caller"] = caller  # For the request log.
        if _ROLE_RANKS[caller.role] < _ROLE_RANKS[self.min_role]:
            raise Forbidden(
                f"This route requires a key with the role `{self.min_role}`, but this key has "
                f"the role `{caller.role}`.",
                "role_too_low",
            )
        return caller


async def _skip_authentication(request: HTTPConnection) -> None:
    pass


OPEN = Depends(_skip_authentication)
PREDICT = Depends(_RoleRequirement("predict"))
TRAIN = Depends(_RoleRequirement("train"))
ADMIN = Depends(_RoleRequirement("admin"))

PredictCaller = Annotated[Caller, PREDICT]
TrainCaller = Annotated[Caller, TRAIN]


def find_access_checks(route: APIRoute) -> list[Callable[[Request], Awaitable[Any]]]:
    """Return the access dependencies that `route` lists or that annotate its parameters."""
    markers: list[Any] = [*route.dependencies]
    for annotation in get_type_hints(route.endpoint, include_extras=True).values():
        markers += getattr(annotation, "__metadata__", ())
    calls: list[Any] = [item.dependency for item in markers if isinstance(item, params.Depends)]
    return [
        call for call in calls if call is _skip_authentication or isinstance(call, _RoleRequirement)
    ]


def check_route_access(routes: Iterable[APIRoute]) -> None:
    """Raise TypeError for a route that does not state which role may call it."""
    for route in routes:
        if not find_access_checks(route):
            raise TypeError(f"{route.path} must depend on OPEN, PREDICT, TRAIN or ADMIN.")


async def is_key_revoked(request: Request) -> bool:
    """Return whether the API key of a long-lived `request` has been revoked since it began."""
    try:
        await _authenticate_caller(request)
    except Unauthorized:
        return True
    return False
