"""Request and response bodies of the alias routes."""

from datetime import datetime

from pydantic import BaseModel, Field

from kernmill_app.api.schemas.common import RequestBody
from kernmill_app.store.repositories.aliases import AliasAction


class Alias(BaseModel):
    name: str
    model: str
    updated_at: datetime


class AliasMove(BaseModel):
    action: AliasAction
    model: str | None
    previous: str | None
    by: str = Field(description="The name of the API key.")
    job: str | None
    created_at: datetime


class AliasDetail(Alias):
    rollback_target: str | None = Field(description="The model that a rollback would serve.")


class _ConditionalMove(RequestBody):
    expected: str | None = Field(
        None, description='The model id that the alias must point at now, or "" for no alias.'
    )


class AliasTarget(_ConditionalMove):
    model: str = Field(description="A model id, or another alias.")


class Rollback(_ConditionalMove):
    expected_target: str | None = Field(
        None, description="The model id that the rollback must serve: the `rollback_target`."
    )
