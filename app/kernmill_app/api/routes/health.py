"""Liveness and readiness probes, which require no API key."""

from fastapi import APIRouter

from kernmill_app.api.dependencies.access import OPEN
from kernmill_app.api.dependencies.app_state import AppStateDep
from kernmill_app.api.dependencies.readiness import check_ready_to_predict, check_ready_to_train

router = APIRouter(tags=["health"], dependencies=[OPEN])


@router.get("/healthz", operation_id="health")
async def check_liveness() -> dict[str, str]:
    """Check that the API process is running."""
    return {"status": "ok"}


@router.get("/readyz", operation_id="readiness")
async def check_readiness(state: AppStateDep) -> dict[str, str]:
    """Check that the compiled code is loaded, the database is writable, and Redis responds.

    The status is 503 if any check fails. Redis is checked only if it is configured.
    """
    await check_ready_to_predict(state)
    await check_ready_to_train(state)
    return {"status": "ok"}
