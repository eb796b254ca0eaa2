"""Formatting of user-supplied values in error messages and warnings."""

import reprlib

_MAX_LENGTH = 60


def quote_value(value: object) -> str:
    """Return the `repr` of `value`, truncated to 60 characters."""
    if isinstance(value, list | dict):
        text = reprlib.repr(value)  # `repr` has no bound on size or recursion depth.
    else:
        text = repr(value[: _MAX_LENGTH + 1] if isinstance(value, str) else value)
    return text if len(text) <= _MAX_LENGTH else text[: _MAX_LENGTH - 3] + "..."


def quote_values(values: list[str], max_count: int = 5) -> str:
    """Quote the first `max_count` values, and count the remaining ones."""
    text = ", ".join(map(quote_value, values[:max_count]))
    return text if len(values) <= max_count else f"{text} and {len(values) - max_count:,} more"
