"""Removes the rows that are not data, and validates the width of the others."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernmill_solver.common.messages import quote_value
from kernmill_solver.parsing.missing import MISSING_NUMBER
from kernmill_solver.parsing.strings import is_in, match_regex
from kernmill_solver.readers.delimited.layout import TableLayout, describe_skipped_lines
from kernmill_solver.readers.delimited.records import RecordBlock
from kernmill_solver.tables.errors import InvalidFileError

_TOTAL = r"(?i:(grand |sub)?totals?|sum|summe|gesamt):?$"
_HORIZONTAL_RULE = r"[-=_*+`]{3,}$"
_PROSE = re.compile(r"[^\W\d]{2}\W? ")
_FOOTNOTE_PREFIX = re.compile(r"(?i)(sources?|notes?|generated|exported)\b|\*")


def filter_rows(
    blocks: Iterable[RecordBlock],
    layout: TableLayout,
    warnings: list[str],
    errors: dict[int, str] | None,
) -> Iterator[RecordBlock]:
    """Yield non-empty blocks of data rows, each row with exactly `layout.width` cells.

    Blank rows, comments, horizontal rules and repeated headers are skipped anywhere. Totals and
    footnotes are skipped only if no data follows them. Once data has followed a total, all totals
    are data. The skipped lines that are not blank are reported in `warnings`. Rows of another
    width are reported in `errors` by line number, or raise `InvalidFileError` if it is None.
    """
    skipped_lines: list[np.ndarray] = []
    deferred_blocks: list[RecordBlock] = []
    has_seen_total = totals_are_data = False
    for block in blocks:
        is_skipped, is_total, is_footnote = _classify_rows(block, layout)
        is_candidate = block.has_text_from(0) & ~is_skipped
        is_total &= is_candidate
        is_data = is_candidate & ~is_total & ~is_footnote
        has_total_above = np.logical_or.accumulate(is_total) | has_seen_total
        has_seen_total |= bool(is_total.any())
        totals_are_data |= bool((is_data & has_total_above).any())
        if layout.keeps_empty_rows:
            is_empty = (
                ~block.has_text_from(0) & (block.cell_counts >= layout.width) & ~has_total_above
            )
            is_candidate |= is_empty
            is_data |= is_empty
        if totals_are_data:
            is_data |= is_total
        is_above_data = np.logical_or.accumulate(is_data[::-1])[::-1]
        if is_data.any():
            for data_block in (*deferred_blocks, block.select_rows(is_candidate & is_above_data)):
                yield _fit_width(data_block, layout.width, errors)
            deferred_blocks.clear()
        is_deferred = is_candidate & ~is_above_data
        if is_deferred.any():
            deferred_blocks.append(block.select_rows(is_deferred))
        if is_skipped.any():
            skipped_lines.append(block.line_numbers[is_skipped])
    skipped_lines += [block.line_numbers for block in deferred_blocks]
    if skipped_lines:
        reason = "a comment, rule, total, note or repeated header"
        warnings.append(describe_skipped_lines(np.sort(np.concatenate(skipped_lines)), reason))


def _classify_rows(
    block: RecordBlock, layout: TableLayout
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return masks of the rows to skip anywhere, of possible totals and of possible footnotes."""
    first_cells = block.trimmed_cells.take(block.row_starts)
    has_single_cell = ~block.has_text_from(1) & (layout.width > 1)
    is_skipped, is_total, is_footnote = masks = np.zeros((3, len(first_cells)), bool)
    if match_regex(first_cells, f"^(#|{_HORIZONTAL_RULE}|{_TOTAL})").any():
        is_total |= match_regex(first_cells, f"^{_TOTAL}")
        # A full row that starts with "#" is data, such as the color #fff.
        is_comment = match_regex(first_cells, "^#") & ~is_in(first_cells, MISSING_NUMBER)
        is_skipped |= is_comment & (has_single_cell | (block.cell_counts != layout.width))
        is_skipped |= match_regex(first_cells, f"^{_HORIZONTAL_RULE}")
    indices = np.flatnonzero(has_single_cell & block.has_text_from(0))
    for index, text in zip(indices, first_cells.take(indices).to_pylist(), strict=True):
        is_footnote[index] = _is_footnote(text, block.cell_counts[index], layout)
    if layout.keeps_full_rows:
        masks &= block.cell_counts != layout.width
    return is_skipped | _is_repeated_header(block, layout.header), is_total, is_footnote


def _is_repeated_header(block: RecordBlock, header: list[str] | None) -> np.ndarray:
    is_header = np.zeros(len(block.cell_counts), bool)
    if header is None:
        return is_header
    indices = np.flatnonzero((block.cell_counts == len(header)) & block.has_text_from(0))
    for column_index, name in enumerate(header):
        cells = block.trimmed_cells.take(block.row_starts[indices] + column_index)
        indices = indices[np.asarray(pc.equal(cells, pa.scalar(name, cells.type)))]
        if not len(indices):
            break
    is_header[indices] = True
    return is_header


def _is_footnote(text: str, cell_count: int, layout: TableLayout) -> bool:
    """Return whether a row's only text is a note, and not a value such as "San Jose"."""
    cannot_be_data = cell_count < layout.width or layout.is_first_column_numeric
    return bool(_PROSE.search(text) and (cannot_be_data or _FOOTNOTE_PREFIX.match(text)))


def _fit_width(block: RecordBlock, width: int, errors: dict[int, str] | None) -> RecordBlock:
    """Remove blank cells past `width`, and reject a row that is shorter or has text there."""
    if (block.cell_counts == width).all():
        return block
    for index in np.flatnonzero((block.cell_counts < width) | block.has_text_from(width)):
        first_cell = block.cells[block.row_starts[index]].as_py()
        message = (
            f"Line {block.line_numbers[index]} has {block.cell_counts[index]:,} values where "
            f"{width:,} are expected; it starts with {quote_value(first_cell)}. "
            "Quote values that contain the delimiter, and keep empty cells."
        )
        if errors is None:
            raise InvalidFileError(message)
        errors[block.line_numbers[index]] = message
    indices = (block.row_starts[:, None] + np.arange(width)).ravel()
    is_absent = (np.arange(width) >= block.cell_counts[:, None]).ravel()
    cells = block.cells.take(pa.array(indices, mask=is_absent)).fill_null("")
    return RecordBlock(cells, np.full_like(block.cell_counts, width), block.line_numbers)
