"""Cyclical encoding of a date's phase in the year, the week and the day."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from kernmill_solver.common.types import Matrix
from kernmill_solver.preprocessing.base import (
    FeatureGenerator,
    OnnxGraph,
    OutputColumn,
    check_stored,
    is_string_list,
)
from kernmill_solver.preprocessing.fit_context import FitContext
from kernmill_solver.tables.names import filter_names
from kernmill_solver.tables.npz import pack_json, unpack_json
from kernmill_solver.tables.table import Table

PERIOD_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}
# Private training rows have their phase rounded to about five days, an hour and 15 minutes.
_PHASE_STEPS = {"year": 73, "week": 168, "day": 96}


class DateCycleEncoder(FeatureGenerator):
    """Adds (1 + sin) / 2 and (1 + cos) / 2 of a date's phase. Both are 0.5 for a missing date.

    Parameters
    ----------
    cycles : dict of str to list of str
        For each feature, the keys of `PERIOD_DAYS` to encode.
    """

    type_name = "date_cycles"

    def __init__(self, cycles: dict[str, list[str]]) -> None:
        self.features = list(cycles)
        self._cycles = cycles
        self._pairs = [(feature, cycle) for feature in cycles for cycle in cycles[feature]]
        self.n_outputs = 2 * len(self._pairs)

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        table = context.table
        dates = {name for name, style in table.schema.column_types.items() if style.type == "date"}
        features = filter_names(context.numeric_features, dates)
        cycles = {feature: _select_cycles(table.decode_column(feature)) for feature in features}
        return cls({feature: names for feature, names in cycles.items() if names})

    def describe_outputs(self) -> list[OutputColumn]:
        return [
            OutputColumn(feature, f"{feature} ({cycle} {function})", f"{cycle} {function}", 0.5)
            for feature, cycle in self._pairs
            for function in ("sin", "cos")
        ]

    def transform(self, table: Table, warnings: list[str], out: np.ndarray | None = None) -> Matrix:
        return self._encode(table, out, is_private=False)

    def transform_training(self, context: FitContext, out: np.ndarray | None = None) -> Matrix:
        return self._encode(context.table, out, context.is_private)

    def _encode(self, table: Table, out: np.ndarray | None, is_private: bool) -> np.ndarray:
        out = np.zeros((table.n_rows, self.n_outputs)) if out is None else out
        for index, (feature, cycle) in enumerate(self._pairs):
            days = table.decode_column(feature)
            if is_private:
                steps_per_day = _PHASE_STEPS[cycle] / PERIOD_DAYS[cycle]
                days = np.rint(days * steps_per_day) / steps_per_day
            angles = days * (2 * np.pi / PERIOD_DAYS[cycle])
            sinusoids = np.column_stack([np.sin(angles), np.cos(angles)])
            sinusoids = np.where(np.isnan(sinusoids), 0, sinusoids)
            out[:, 2 * index : 2 * index + 2] = (1 + sinusoids) / 2
        return out

    def to_onnx(self, graph: OnnxGraph, row: str, indices: Mapping[str, int]) -> list[str]:
        outputs = []
        for feature, cycle in self._pairs:
            if feature not in indices:
                continue
            days = graph.add_node("Gather", row, [indices[feature]])
            angle = graph.add_node("Mul", days, 2 * np.pi / PERIOD_DAYS[cycle])
            sinusoids = graph.add_node("Sin", graph.add_node("Add", angle, [0, np.pi / 2]))
            sinusoids = graph.add_node("Where", graph.add_node("IsNaN", sinusoids), 0.0, sinusoids)
            outputs.append(graph.add_node("Div", graph.add_node("Add", sinusoids, 1.0), 2.0))
        return outputs

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"cycles": pack_json(list(self._cycles.values()))}

    @classmethod
    def from_arrays(cls, features: list[str], arrays: Mapping[str, np.ndarray]) -> Self:
        cycles = dict(zip(features, unpack_json(arrays["cycles"]), strict=True))
        for names in cycles.values():
            check_stored(is_string_list(names) and set(names) <= PERIOD_DAYS.keys(), "cycles")
        return cls(cycles)


def _select_cycles(days: np.ndarray) -> list[str]:
    """Return the cycles that `days` span at least twice, and at more than one phase."""
    days = days[~np.isnan(days)]
    return [
        cycle
        for cycle, period in PERIOD_DAYS.items()
        if len(days) and np.ptp(days) >= 2 * period and np.ptp(days % period) > period / 20
    ]
