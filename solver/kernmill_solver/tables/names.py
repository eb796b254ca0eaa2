"""Operations on lists of column names, which can have millions of entries."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import filterfalse

import numpy as np
import orjson

from kernmill_solver.common.messages import quote_values
from kernmill_solver.tables.errors import InvalidFileError


def make_positional_names(count: int) -> list[str]:
    """Return the names of `count` columns that have no header: "1", "2" and so on."""
    # orjson formats integers faster than `str`.
    text = orjson.dumps(np.arange(1, count + 1), option=orjson.OPT_SERIALIZE_NUMPY)
    return text[1:-1].decode().split(",") if count else []


def make_unique_names(raw_names: Sequence[str], warnings: list[str]) -> list[str]:
    """Normalize whitespace and add suffixes to duplicates, which are reported in `warnings`.

    A blank name becomes its 1-based position, or "index" if another column has that name.
    """
    names: dict[str, None] = {}
    duplicate_counts: dict[str, int] = {}
    existing_names = set(raw_names)
    for position, raw_name in enumerate(raw_names, 1):
        default_name = str(position) if str(position) not in existing_names else "index"
        name = base_name = " ".join(unicodedata.normalize("NFC", raw_name).split()) or default_name
        while name in names:
            duplicate_counts[base_name] = duplicate_counts.get(base_name, 0) + 1
            name = f"{base_name}.{duplicate_counts[base_name]}"
        names[name] = None
    if duplicate_counts:
        duplicates = quote_values(list(duplicate_counts))
        warnings.append(
            f"Duplicate column names were given the suffixes .1, .2, ...: {duplicates}."
        )
    return list(names)


def check_unique_names(names: Sequence[str]) -> None:
    """Raise `InvalidFileError` if a name occurs more than once."""
    if len(set(names)) < len(names):
        duplicates = [name for name, count in Counter(names).items() if count > 1]
        raise InvalidFileError(
            f"Column names must be unique, but {quote_values(duplicates)} repeat."
        )


def normalize_name(name: str) -> str:
    """Return a key that ignores case, character width, spaces, underscores and hyphens."""
    text = unicodedata.normalize("NFKC", name).casefold()
    return "".join(text.replace("_", " ").replace("-", " ").split())


def filter_names(names: Sequence[str], included: Collection[str]) -> list[str]:
    """Return the `names` that are in `included`, in order."""
    return list(filter(included.__contains__, names)) if included else []


def exclude_names(names: Sequence[str], excluded: Collection[str]) -> list[str]:
    """Return the `names` that are not in `excluded`, in order."""
    return list(filterfalse(excluded.__contains__, names) if excluded else names)


def describe_ignored_columns(names: list[str]) -> list[str]:
    """Return the warning about input columns that are not in the schema, or an empty list."""
    return [f"Ignored columns that training did not have: {quote_values(names)}."] if names else []
