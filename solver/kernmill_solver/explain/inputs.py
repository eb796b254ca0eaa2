"""Describes a model's input columns, so that a form can be built for them."""

from itertools import compress
from typing import Any

import numpy as np

from kernmill_solver.common.types import Matrix
from kernmill_solver.model.model import Model
from kernmill_solver.preprocessing.encoder import Encoder

_SECONDS_PER_DAY = 86_400
_MAX_DAYS = 1e9
_MIN_REDACTED_LEVEL_COUNT = 5


def describe_inputs(model: Model, span: slice, redacted: bool) -> tuple[list[dict[str, Any]], int]:
    """Describe some of the columns that `model` requires.

    Parameters
    ----------
    model : Model
    span : slice
        The columns to describe.
    redacted : bool
        Omit typical numbers and dates, and levels that few rows share. A median is one training
        row's value, and a level may be one person's name.

    Returns
    -------
    items : list of dict
    total : int
        The number of required columns.
    """
    features, sample = model.predictor.features, model.explanation_data.sample
    names, encoder = features.required_columns, features.encoder
    typical_numbers = {} if redacted or not encoder else _compute_typical_numbers(encoder, sample)
    items = []
    for name in names[span]:
        column_type = model.schema.get_column_type(name)
        typical: bool | float | str | None = None
        levels = None
        if name in typical_numbers:
            typical = _format_value(typical_numbers[name], column_type.type)
        elif encoder and name in encoder.levels:
            min_count = _MIN_REDACTED_LEVEL_COUNT if redacted else 0
            typical, levels = _summarize_levels(encoder, name, sample, min_count)
        items.append(
            {
                "name": name,
                "type": column_type.type,
                "unit": column_type.unit,
                "typical": typical,
                "categories": levels,
            }
        )
    return items, len(names)


def _summarize_levels(
    encoder: Encoder, name: str, sample: Matrix | None, min_count: int
) -> tuple[str | None, list[str]]:
    """Return the mode and the levels of a feature, of those in `min_count` rows of `sample`."""
    levels = encoder.levels[name]
    if sample is None or not levels:
        return None, [] if min_count else levels
    codes = encoder.inverse_transform(sample, name)
    counts = np.bincount(codes[codes < len(levels)].astype(int), minlength=len(levels))
    mode = levels[counts.argmax()] if counts.max() >= min_count else None
    return mode, list(compress(levels, counts >= min_count))


def _compute_typical_numbers(encoder: Encoder, sample: Matrix | None) -> dict[str, float]:
    """Return each numeric feature's median in a dense `sample`, or else its imputed value."""
    values, n_numeric = encoder.imputer.fill_values, len(encoder.numeric_features)
    if isinstance(sample, np.ndarray):
        medians = np.quantile(sample[:, :n_numeric], 0.5, axis=0, method="lower")
        values = encoder.inverse_scale(np.arange(n_numeric), medians)
    return dict(zip(encoder.numeric_features, values.tolist(), strict=True))


def _format_value(value: float, column_type: str) -> bool | float | str:
    if column_type == "date":
        days = min(max(value, -_MAX_DAYS), _MAX_DAYS)  # A model file may hold any number.
        return str(np.datetime64(round(days * _SECONDS_PER_DAY), "s").astype("datetime64[D]"))
    return bool(value) if column_type == "boolean" else value
