"""Splits delimited text into cells, with vectorized operations on a block of bytes at a time.

The syntax is RFC 4180, extended: any line ending, spaces around a quoted value, and a literal quote
inside an unquoted one. Rows may differ in width, and keep their line numbers. Arrow's CSV reader
supports neither these rows nor padded quotes, and the `csv` module creates an object for each cell.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kernmill_solver.parsing.strings import build_strings
from kernmill_solver.readers.delimited.dialect import MAX_QUOTED_LENGTH, Dialect, make_quote_error
from kernmill_solver.readers.delimited.records import RecordBlock

_LINE_FEED, _CARRIAGE_RETURN, _SPACE, _TAB = b"\n\r \t"


class _Quotes(NamedTuple):
    """Byte offsets in a block."""

    boundaries: np.ndarray
    """Where quoted text starts and ends, alternately. An unclosed quote has no end."""
    syntax_offsets: np.ndarray
    """The quotes and padding that are not part of any value."""
    irregular_spans: np.ndarray
    """The (start, end) pairs of `boundaries` that more text follows in the same cell."""


def tokenize_blocks(
    texts: Iterable[str], dialect: Dialect, first_line: int = 1
) -> Iterator[RecordBlock]:
    """Split blocks of whole lines into rows. A quoted value may continue in the next block.

    Parameters
    ----------
    texts : iterable of str
        Consecutive blocks, with untranslated line endings.
    dialect : Dialect
    first_line : int
        The line number at which the first block starts.

    Yields
    ------
    RecordBlock
        It may include blank rows.
    """
    remainder = b""
    for text in texts:
        if len(remainder) > MAX_QUOTED_LENGTH:
            break
        content = remainder + text.encode()
        if not content.endswith((b"\n", b"\r")):
            content += b"\n"
        block, consumed_bytes, first_line = _tokenize_block(content, dialect, first_line)
        remainder = content[consumed_bytes:]
        if block is not None:
            yield block
    if remainder:
        raise make_quote_error(first_line)


def _tokenize_block(
    content: bytes, dialect: Dialect, first_line: int
) -> tuple[RecordBlock | None, int, int]:
    """Return the complete rows of `content`, their size in bytes, and the next line number."""
    data = np.frombuffer(content, np.uint8)
    is_line_end = data == _LINE_FEED
    is_boundary = is_line_end | (data == ord(dialect.delimiter))
    if dialect.delimiter == " ":
        is_boundary |= data == _TAB
    crlf_offsets = np.empty(0, np.intp)
    if b"\r" in content:
        return_offsets = np.flatnonzero(data == _CARRIAGE_RETURN)
        is_crlf = data.take(return_offsets + 1, mode="clip") == _LINE_FEED
        crlf_offsets = return_offsets[is_crlf]
        is_line_end[return_offsets[~is_crlf]] = True
        is_boundary[return_offsets] = True
    line_ends = np.flatnonzero(is_line_end)

    skipped_offsets = crlf_offsets
    if dialect.quote.encode() in content:
        quotes = _find_quotes(data, is_boundary, dialect)
        span_lines = np.searchsorted(line_ends, quotes.irregular_spans)
        # Across lines, such a span is an unclosed quote that ends at the next opening one.
        is_unclosed = span_lines[:, 0] != span_lines[:, 1]
        if is_unclosed.any():
            raise make_quote_error(first_line + int(span_lines[is_unclosed][0, 0]))
        span_lengths = np.diff(quotes.boundaries, prepend=0, append=len(data))
        is_boundary &= np.repeat(np.arange(len(span_lengths)) % 2 == 0, span_lengths)
        crlf_offsets = crlf_offsets[is_boundary[crlf_offsets]]
        skipped_offsets = np.concatenate([crlf_offsets, quotes.syntax_offsets])
    is_boundary[crlf_offsets] = False

    row_end_lines = np.flatnonzero(is_boundary[line_ends])
    if not len(row_end_lines):
        return None, 0, first_line
    size = int(line_ends[row_end_lines[-1]]) + 1
    skipped_offsets = skipped_offsets[skipped_offsets < size]
    cell_ends = np.flatnonzero(is_boundary[:size])
    is_value_byte = ~is_boundary[:size]
    is_value_byte[skipped_offsets] = False
    source_lengths = np.diff(cell_ends, prepend=-1) - 1
    skipped_cells = np.searchsorted(cell_ends, skipped_offsets)
    lengths = source_lengths - np.bincount(skipped_cells, minlength=len(cell_ends))
    row_ends = np.searchsorted(cell_ends, line_ends[row_end_lines], side="right")
    if dialect.delimiter == " ":
        # Consecutive spaces delimit no cell, whereas a pair of quotes is an empty one.
        source_lengths[skipped_cells[data[skipped_offsets] == _CARRIAGE_RETURN]] -= 1
        cell_indices = np.flatnonzero(source_lengths > 0)
        lengths, row_ends = lengths[cell_indices], np.searchsorted(cell_indices, row_ends)
    cell_counts = np.diff(row_ends, prepend=0)
    line_numbers = first_line + np.append(0, row_end_lines + 1)
    has_cells = cell_counts > 0
    cells = build_strings(data[:size][is_value_byte], lengths)
    block = RecordBlock(cells, cell_counts[has_cells], line_numbers[:-1][has_cells])
    return block, size, int(line_numbers[-1])


def _find_quotes(data: np.ndarray, is_boundary: np.ndarray, dialect: Dialect) -> _Quotes:
    """Evaluate the CSV state machine on runs of consecutive quotes, without a loop.

    A run of even length leaves the state unchanged. One of odd length toggles it at the start of a
    cell. Anywhere else it either closes a quote or is literal, and so resets the state to unquoted.
    """
    starts, ends = _find_runs(data == ord(dialect.quote))
    padded_starts, padded_ends = starts, ends
    is_space = data == _SPACE
    if dialect.delimiter != " " and (is_space[starts - 1].any() or is_space[ends].any()):
        space_starts, space_ends = _find_runs(is_space)
        preceding = np.searchsorted(space_ends, starts).clip(max=len(space_ends) - 1)
        following = np.searchsorted(space_starts, ends).clip(max=len(space_ends) - 1)
        padded_starts = np.where(is_space[starts - 1], space_starts[preceding], starts)
        padded_ends = np.where(is_space[ends], space_ends[following], ends)
    # Index -1 is the final line ending, so the start of the block is the start of a cell.
    is_at_cell_start = is_boundary[padded_starts - 1]
    is_at_cell_end = is_boundary[padded_ends]

    lengths = ends - starts
    is_odd = lengths & 1 == 1
    toggle_counts = np.cumsum(is_odd & is_at_cell_start)
    counts_at_reset = np.maximum.accumulate(toggle_counts * (is_odd & ~is_at_cell_start))
    is_quoted_after = (toggle_counts - counts_at_reset) & 1 == 1
    is_quoted_before = np.append(False, is_quoted_after[:-1])

    is_opening = is_at_cell_start & ~is_quoted_before
    is_syntax = is_opening | is_quoted_before
    is_closing = is_syntax & ~is_quoted_after
    # Apart from opening and closing quotes, each pair of quotes is one literal quote.
    syntax_counts = np.where(is_syntax, lengths - (lengths - is_opening) // 2, 0)
    has_trailing_padding = is_closing & is_at_cell_end
    syntax_offsets = [
        _expand_ranges(starts, syntax_counts),
        _expand_ranges(padded_starts, (starts - padded_starts) * is_opening),
        _expand_ranges(ends, (padded_ends - ends) * has_trailing_padding),
    ]
    transitions = np.flatnonzero(is_quoted_before != is_quoted_after)
    boundaries = starts[transitions]
    closed_spans = boundaries[: len(boundaries) // 2 * 2].reshape(-1, 2)
    irregular_spans = closed_spans[~is_at_cell_end[transitions[1::2]]]
    return _Quotes(boundaries, np.concatenate(syntax_offsets), irregular_spans)


def _find_runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end offsets of each run of true values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


def _expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + length)` for each pair."""
    if lengths.max() <= 1:
        return starts[lengths == 1]
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
