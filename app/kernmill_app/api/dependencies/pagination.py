"""The `limit` and `cursor` query parameters.

A database list is paginated by key (`PageRequestDep`), and a list in a loaded model by offset.
"""

from typing import Annotated, Any

from fastapi import Depends, Query

from kernmill_app.api.schemas.common import PRINTABLE_PATTERN
from kernmill_app.store.repositories.queries import PageRequest

_LIMIT_DESCRIPTION = "The maximum number of items on the page."
_CURSOR_DESCRIPTION = "The `next` value of the previous page."


async def _parse_page_request(
    limit: Annotated[int, Query(ge=1, le=1000, description=_LIMIT_DESCRIPTION)] = 100,
    cursor: Annotated[
        str | None,
        Query(max_length=200, pattern=PRINTABLE_PATTERN, description=_CURSOR_DESCRIPTION),
    ] = None,
) -> PageRequest:
    return PageRequest(limit, cursor or None)


PageRequestDep = Annotated[PageRequest, Depends(_parse_page_request)]


def paginate_by_offset(default_limit: int, max_limit: int) -> Any:
    """Return a dependency that converts `limit` and `cursor` to a `slice`."""

    async def parse_slice(
        limit: Annotated[
            int, Query(ge=1, le=max_limit, description=_LIMIT_DESCRIPTION)
        ] = default_limit,
        cursor: Annotated[int, Query(ge=0, lt=2**53, description=_CURSOR_DESCRIPTION)] = 0,
    ) -> slice:
        return slice(cursor, cursor + limit)

    return Depends(parse_slice)


def compute_next_cursor(page_slice: slice, item_count: int) -> str | None:
    """Return the cursor of the page after `page_slice`, or None if it is the last."""
    return str(page_slice.stop) if page_slice.stop < item_count else None
