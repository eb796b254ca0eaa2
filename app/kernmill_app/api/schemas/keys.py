"""Request and response bodies of the API key and sign-in routes."""

from datetime import datetime

from pydantic import BaseModel, Field

from kernmill_app.api.schemas.common import PRINTABLE_PATTERN, RequestBody
from kernmill_app.store.repositories.keys import Role


class KeyRequest(RequestBody):
    name: str = Field(min_length=1, max_length=200, pattern=PRINTABLE_PATTERN)
    role: Role


class Key(BaseModel):
    id: str
    name: str
    role: Role
    created_at: datetime


class NewKey(Key):
    key: str = Field(description="The secret. It is returned only once.")


class Identity(BaseModel):
    id: str
    name: str
    role: Role


class SignInCode(BaseModel):
    code: str = Field(description="The dashboard signs in at /#code=CODE. It works once.")
    expires_in: int = Field(description="The lifetime of the code in seconds.")
