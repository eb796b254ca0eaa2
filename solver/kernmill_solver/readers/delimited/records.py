"""Rows of text cells, before their width is validated."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernmill_solver.parsing.strings import get_offsets


class Record(NamedTuple):
    line_number: int
    cells: list[str]


@dataclass(frozen=True, eq=False)
class RecordBlock:
    """Consecutive rows, each of at least one cell.

    Attributes
    ----------
    cells : LargeStringArray of length cell_counts.sum()
        The cells of all rows, in order.
    cell_counts : ndarray of shape (n_rows,)
    line_numbers : ndarray of shape (n_rows,)
        The line on which each row starts.
    """

    cells: pa.LargeStringArray
    cell_counts: np.ndarray
    line_numbers: np.ndarray

    @cached_property
    def trimmed_cells(self) -> pa.LargeStringArray:
        return pc.utf8_trim_whitespace(self.cells)

    @cached_property
    def row_starts(self) -> np.ndarray:
        """The index in `cells` of each row's first cell."""
        return np.cumsum(self.cell_counts) - self.cell_counts

    def has_text_from(self, column_index: int) -> np.ndarray:
        """Return which rows have a non-blank cell at `column_index` or after it."""
        offsets = get_offsets(self.trimmed_cells)
        starts = self.row_starts + np.minimum(column_index, self.cell_counts)
        return offsets[starts] < offsets[self.row_starts + self.cell_counts]

    def select_rows(self, row_mask: np.ndarray) -> "RecordBlock":
        if row_mask.all():
            return self
        cells = self.cells.filter(np.repeat(row_mask, self.cell_counts))
        return RecordBlock(cells, self.cell_counts[row_mask], self.line_numbers[row_mask])

    def iter_records(self) -> Iterator[Record]:
        """Yield the rows that are not blank, as Python lists."""
        for index in np.flatnonzero(self.has_text_from(0)):
            cells = self.cells.slice(self.row_starts[index], self.cell_counts[index])
            yield Record(int(self.line_numbers[index]), cells.to_pylist())
