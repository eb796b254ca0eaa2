"""Query parameters that filter lists of jobs and models by their labels."""

from typing import Annotated

from fastapi import Query

from kernmill_app.store.repositories.queries import Label
from kernmill_solver.common.errors import InputError

TagFilters = Annotated[
    list[str] | None, Query(max_length=64, description="NAME=VALUE. Repeat it to require several.")
]


def parse_label_filters(tags: list[str] | None, **fields: str | int | None) -> list[Label]:
    """Return the labels that an item must have: `tags`, and the `fields` that are not None."""
    labels: list[Label] = [
        (name, str(value)) for name, value in fields.items() if value is not None
    ]
    for tag in tags or []:
        if "=" not in tag:
            raise InputError(f"tag: expected NAME=VALUE, got {tag!r:.80}", "invalid_request", "tag")
        labels.append(("tag", *tag.split("=", 1)))
    return labels
