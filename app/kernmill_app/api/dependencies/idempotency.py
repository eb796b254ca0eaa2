"""The header that makes a retried request return the job of the first."""

from typing import Annotated

from fastapi import Header

from kernmill_app.api.schemas.common import PRINTABLE_PATTERN

IdempotencyKey = Annotated[
    str | None,
    Header(
        max_length=255,
        pattern=PRINTABLE_PATTERN,
        description="A repeated key returns the same job.",
    ),
]
