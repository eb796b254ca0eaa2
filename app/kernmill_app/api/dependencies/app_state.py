"""Access to the process's `AppState` from a route."""

from typing import Annotated

from fastapi import Depends
from fastapi.requests import HTTPConnection

from kernmill_app.state import AppState


async def get_app_state(request: HTTPConnection) -> AppState:
    # FastAPI would run a synchronous dependency on a thread.
    return request.app.state.app_state


AppStateDep = Annotated[AppState, Depends(get_app_state)]
