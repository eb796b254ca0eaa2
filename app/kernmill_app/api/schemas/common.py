"""Schemas that several resources share."""

from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from kernmill_app.store.repositories.queries import Page

ItemT = TypeVar("ItemT")
LabelValue = bool | int | float | str

PRINTABLE_PATTERN = r"^[^\x00-\x1f]*$"


class RequestBody(BaseModel):
    """The base class of request bodies, which reject unknown fields."""

    model_config = ConfigDict(extra="forbid")


class Problem(BaseModel):
    type: str
    title: str
    status: int
    code: str = Field(description="A stable identifier of the error, for programs.")
    detail: str = Field(description="Names the line, column or field, and how to fix it.")
    field: str | None = None


class Listing(BaseModel, Generic[ItemT]):
    items: list[ItemT]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


def build_listing(page: Page) -> dict[str, Any]:
    """Return the fields of a `Listing` for one page of database rows."""
    return {"items": [dict(row) for row in page.items], "next": page.next_cursor}
