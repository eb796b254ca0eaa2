"""Routes for dashboard sign-in: single-use codes, and the identity of an API key."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from kernmill_app.api.dependencies.access import ADMIN, OPEN, PredictCaller
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.json_body import JsonBodyRoute, describe_body
from kernmill_app.api.schemas.keys import Identity, KeyRequest, NewKey, SignInCode
from kernmill_app.core.errors import Unauthorized
from kernmill_app.store.repositories import sign_in

router = APIRouter(prefix="/v1", tags=["keys"], route_class=JsonBodyRoute)

_KeyBody = Annotated[
    KeyRequest, describe_body({"for a colleague": {"name": "analyst", "role": "train"}})
]
_CODE_SCHEME = HTTPBearer(
    scheme_name="code", description="From /v1/sign-in/codes.", auto_error=False
)


@router.get("/caller", operation_id="get_caller", response_model=Identity)
async def get_caller(caller: PredictCaller) -> Any:
    """Get the name and role of the request's API key."""
    return caller._asdict()


@router.post(
    "/sign-in/codes",
    operation_id="create_sign_in_code",
    status_code=201,
    response_model=SignInCode,
    dependencies=[ADMIN],
)
def create_sign_in_code(body: _KeyBody, state: AppStateDep) -> Any:
    """Create a code for a sign-in link. Redeeming it creates a key with this name and role."""
    code = sign_in.create_code(state.engine, body.name, body.role)
    return {"code": code, "expires_in": sign_in.CODE_TTL_SECONDS}


@router.post(
    "/sign-in",
    operation_id="redeem_sign_in_code",
    status_code=201,
    response_model=NewKey,
    dependencies=[OPEN],
)
def redeem_sign_in_code(
    state: AppStateDep,
    credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_CODE_SCHEME)],
) -> Any:
    """Exchange a sign-in code, sent as `Authorization: Bearer CODE`, for a new key."""
    if credentials is None:
        raise Unauthorized("Send the code as `Authorization: Bearer CODE`.", "missing_key")
    row, secret = sign_in.redeem_code(state.engine, credentials.credentials)
    return {**row, "key": secret}
