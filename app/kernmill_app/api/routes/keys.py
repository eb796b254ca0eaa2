"""Routes that create, list and revoke API keys."""

from typing import Annotated, Any

from fastapi import APIRouter

from kernmill_app.api.dependencies.access import ADMIN
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.json_body import JsonBodyRoute, describe_body
from kernmill_app.api.dependencies.pagination import PageRequestDep
from kernmill_app.api.schemas.common import Listing, build_listing
from kernmill_app.api.schemas.keys import Key, KeyRequest, NewKey
from kernmill_app.store.db import schema
from kernmill_app.store.repositories import keys
from kernmill_app.store.repositories.queries import fetch_page

router = APIRouter(
    prefix="/v1/keys", tags=["keys"], dependencies=[ADMIN], route_class=JsonBodyRoute
)

_KeyBody = Annotated[
    KeyRequest, describe_body({"for a web app": {"name": "shop", "role": "predict"}})
]


@router.post("", operation_id="create_key", status_code=201, response_model=NewKey)
def create_key(body: _KeyBody, state: AppStateDep) -> Any:
    """Create a key. Its secret is shown only in this response."""
    row, secret = keys.create_key(state.engine, body.name, body.role)
    return {**row, "key": secret}


@router.get("", operation_id="list_keys", response_model=Listing[Key])
def list_keys(state: AppStateDep, page_request: PageRequestDep) -> Any:
    """List the API keys, without their secrets."""
    return build_listing(
        fetch_page(state.engine, schema.keys.select(), schema.keys.c.id, page_request)
    )


@router.get("/{id}", operation_id="get_key", response_model=Key)
def get_key(id: str, state: AppStateDep) -> Any:
    """Get an API key, without its secret."""
    return dict(keys.get_key(state.engine, id))


@router.delete("/{id}", operation_id="revoke_key", status_code=204)
def revoke_key(id: str, state: AppStateDep) -> None:
    """Revoke a key. Every API process rejects it within a second."""
    keys.revoke_key(state.engine, id)
    state.invalidate_caches()
