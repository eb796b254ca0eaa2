"""Matching of class labels that files and specs format differently."""

from typing import Any

import numpy as np

from kernmill_solver.parsing.numbers import parse_plain_number
from kernmill_solver.tables.formatting import format_number


def normalize_label(label: Any) -> str:
    """Return a canonical string for `label`, so that 1, 1.0 and "+1" are equal."""
    if isinstance(label, bool) or label in ("True", "False", "TRUE", "FALSE"):
        return str(label).lower()
    number = parse_plain_number(label) if isinstance(label, str) else float(label)
    return label if number is None else format_number(number)


def find_label_indices(queries: list[Any], labels: list[Any]) -> np.ndarray:
    """Return the index in `labels` of each of `queries`, or `len(labels)` where it is absent.

    An exact match takes precedence over a match after `normalize_label`.
    """
    exact = {repr(label): index for index, label in enumerate(labels)}
    normalized = {normalize_label(label): index for index, label in enumerate(labels)}
    indices = (
        exact.get(repr(query), normalized.get(normalize_label(query), len(labels)))
        for query in queries
    )
    return np.fromiter(indices, np.intp, len(queries))
