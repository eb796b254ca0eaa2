"""The shape function of each feature of an additive model, over the feature's training range."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from kernmill_solver.common.types import Matrix
from kernmill_solver.explain.columns import ColumnDecoder
from kernmill_solver.explain.margin import Margin
from kernmill_solver.model.model import MAX_BATCH_CELLS
from kernmill_solver.tables import Table
from kernmill_solver.tables.matrix import take_columns, to_dense

_MAX_DISCRETE_VALUES = 20
_HISTOGRAM_BINS = 30
_UNKNOWN_LEVEL = "\0"


class _CurveGrid(NamedTuple):
    """`values` are the table values to evaluate: each `x`, any unknown level, and lastly NaN."""

    values: np.ndarray
    x: list[Any]
    density: dict[str, Any]
    other_share: float | None
    missing_share: float


def compute_curves(
    margin: Margin,
    decoder: ColumnDecoder,
    sample: Matrix,
    feature_indices: list[int],
    max_points: int,
) -> list[dict[str, Any]]:
    """Return the API's curve for each of `feature_indices`, with the density of `sample`."""
    if not feature_indices:
        return []
    names = [decoder.names[index] for index in feature_indices]
    grids = [
        _build_level_grid(decoder, name, sample)
        if name in decoder.levels
        else _build_numeric_grid(decoder, name, sample, margin.machine.support, max_points)
        for name in names
    ]
    contributions = _evaluate_grids(margin, decoder, feature_indices, grids)
    return [
        {
            "column": name,
            "type": decoder.get_type(name),
            "unit": decoder.schema.get_column_type(name).unit,
            "importance": float(margin.importance[index]),
            "x": grid.x,
            "y": y[: len(grid.x)],
            "density": grid.density,
            "missing": {"y": y[-1], "share": grid.missing_share},
            "other": None if grid.other_share is None else {"y": y[-2], "share": grid.other_share},
        }
        for name, index, grid, y in zip(names, feature_indices, grids, contributions, strict=True)
    ]


def _decode_observed(decoder: ColumnDecoder, name: str, X: Matrix) -> np.ndarray:
    """Return the values of feature `name` in `X` that are not missing."""
    values = decoder.encoder.inverse_transform(X, name)
    return values[~np.isnan(values)]


def _build_level_grid(decoder: ColumnDecoder, name: str, sample: Matrix) -> _CurveGrid:
    levels, n_rows = decoder.levels[name], sample.shape[0]
    codes = _decode_observed(decoder, name, sample).astype(int)
    *shares, other_share = (np.bincount(codes, minlength=len(levels) + 1) / n_rows).tolist()
    values = np.append(np.arange(len(levels) + 1), np.nan)
    density = {"edges": None, "shares": shares}
    return _CurveGrid(values, levels, density, other_share, 1 - len(codes) / n_rows)


def _build_numeric_grid(
    decoder: ColumnDecoder, name: str, sample: Matrix, support: Matrix, max_points: int
) -> _CurveGrid:
    observed, n_rows = _decode_observed(decoder, name, sample), sample.shape[0]
    # The slope changes at support vectors, so the range must cover those that the sample lacks.
    covered = np.concatenate([observed, _decode_observed(decoder, name, support)])
    extremes = [covered.min(), covered.max()] if len(covered) else []
    x = np.unique(np.concatenate([observed, extremes]))
    edges = None
    if len(x) <= _MAX_DISCRETE_VALUES:
        counts = np.bincount(np.searchsorted(x, observed), minlength=len(x))
    else:
        counts, bin_edges = np.histogram(observed, np.linspace(x[0], x[-1], _HISTOGRAM_BINS + 1))
        edges = decoder.format_values(name, bin_edges)
        x = _select_grid_points(x, observed, max_points)
    density = {"edges": edges, "shares": (counts / n_rows).tolist()}
    missing_share = 1 - len(observed) / n_rows
    return _CurveGrid(
        np.append(x, np.nan), decoder.format_values(name, x), density, None, missing_share
    )


def _select_grid_points(distinct: np.ndarray, observed: np.ndarray, max_points: int) -> np.ndarray:
    """Return points of which half are evenly spaced, and half are quantiles of `observed`."""
    n_quantiles = max_points // 2
    evenly_spaced = np.linspace(distinct[0], distinct[-1], max_points - n_quantiles)
    if (distinct == np.rint(distinct)).all():
        evenly_spaced = np.rint(evenly_spaced)
    probabilities = (np.arange(n_quantiles) + 0.5) / n_quantiles
    return np.union1d(evenly_spaced, np.quantile(observed, probabilities, method="nearest"))


def _evaluate_grids(
    margin: Margin, decoder: ColumnDecoder, feature_indices: list[int], grids: list[_CurveGrid]
) -> list[list[float]]:
    """Return the contributions at each grid. Features do not interact, so one table holds all."""
    lengths = [len(grid.values) for grid in grids]
    schema = decoder.schema.select(decoder.features.required_columns)
    rows = np.concatenate([np.arange(length) for length in lengths])
    columns = np.repeat(feature_indices, lengths)
    values = np.concatenate([grid.values for grid in grids])
    matrix = sparse.csr_array((values, (rows, columns)), (max(lengths), len(schema.names)))
    levels = {name: [*known, _UNKNOWN_LEVEL] for name, known in decoder.levels.items()}
    levels |= {name: [""] for name in decoder.document_features}
    table = Table(schema, matrix, levels)
    batch_size = max(1, MAX_BATCH_CELLS // decoder.features.width)
    batches = []
    for start in range(0, table.n_rows, batch_size):
        X, _ = decoder.features.transform(table.take(slice(start, start + batch_size)))
        batches.append(to_dense(take_columns(margin.split_by_feature(X), feature_indices)))
    contributions = np.concatenate(batches).T
    return [y[:length].tolist() for y, length in zip(contributions, lengths, strict=True)]
