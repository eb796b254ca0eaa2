"""Routes that move and read aliases, which are stable names for the model to serve."""

from typing import Annotated, Any

from fastapi import APIRouter

from kernmill_app.api.dependencies.access import PREDICT, TrainCaller
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.json_body import JsonBodyRoute, describe_body
from kernmill_app.api.dependencies.pagination import PageRequestDep
from kernmill_app.api.schemas.aliases import Alias, AliasDetail, AliasMove, AliasTarget, Rollback
from kernmill_app.api.schemas.common import Listing, build_listing
from kernmill_app.store.db import schema
from kernmill_app.store.repositories import aliases
from kernmill_app.store.repositories.queries import fetch_page

router = APIRouter(prefix="/v1/aliases", tags=["aliases"], route_class=JsonBodyRoute)

_TargetBody = Annotated[AliasTarget, describe_body({"move": {"model": "MODEL_ID"}})]
_RollbackBody = Annotated[Rollback, describe_body({"undo": {}}, default_factory=Rollback)]


@router.put("/{name}", operation_id="set_alias", response_model=Alias)
def set_alias(name: str, body: _TargetBody, state: AppStateDep, caller: TrainCaller) -> Any:
    """Create or move an alias. The status is 409 if it does not point at `expected`."""
    alias = aliases.set_alias(state.engine, name, body.model, body.expected, caller.name, caller.id)
    state.invalidate_caches()
    return dict(alias)


@router.post("/{name}/rollback", operation_id="roll_back_alias", response_model=Alias)
def roll_back_alias(name: str, body: _RollbackBody, state: AppStateDep, caller: TrainCaller) -> Any:
    """Serve the previous model that still exists. Repeating it goes one model further back.

    With `expected` and `expected_target`, only that move is made, and only once.
    """
    alias = aliases.roll_back_alias(state.engine, name, body.expected, body.expected_target, caller)
    state.invalidate_caches()
    return dict(alias)


@router.get("", operation_id="list_aliases", response_model=Listing[Alias], dependencies=[PREDICT])
def list_aliases(state: AppStateDep, page_request: PageRequestDep) -> Any:
    """List the aliases."""
    return build_listing(
        fetch_page(state.engine, schema.aliases.select(), schema.aliases.c.name, page_request)
    )


@router.get("/{name}", operation_id="get_alias", response_model=AliasDetail, dependencies=[PREDICT])
def get_alias(name: str, state: AppStateDep) -> Any:
    """Get an alias, and the model that a rollback would serve."""
    alias, target_id = aliases.get_with_rollback_target(state.engine, name)
    return {**alias, "rollback_target": target_id}


@router.get(
    "/{name}/history",
    operation_id="alias_history",
    response_model=Listing[AliasMove],
    dependencies=[PREDICT],
)
def list_alias_moves(name: str, state: AppStateDep, page_request: PageRequestDep) -> Any:
    """List the moves of an alias, newest first."""
    return build_listing(aliases.list_moves(state.engine, name, page_request))


@router.delete("/{name}", operation_id="delete_alias", status_code=204)
def delete_alias(name: str, state: AppStateDep, caller: TrainCaller) -> None:
    """Delete an alias. Its model and its history are kept."""
    aliases.delete_alias(state.engine, name, caller)
    state.invalidate_caches()
