"""Reads a text file by lines or by blocks of lines, in bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from kernmill_solver.common.limits import make_too_large_error

MAX_LINE_LENGTH = 1 << 26
BLOCK_SIZE = 1 << 20
"""The number of characters that a reader processes at a time."""


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[IO[str]]:
    """Open a text file, positioned after its byte-order mark if it has one."""
    with open(path, encoding=encoding, newline=newline) as stream:
        if stream.read(1) != "\ufeff":
            stream.seek(0)
        yield stream


def iter_lines(stream: IO[str]) -> Iterator[str]:
    """Yield lines, and reject one that exceeds `MAX_LINE_LENGTH` before it is fully read."""
    while line := stream.readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise make_too_large_error(f"A line has more than {MAX_LINE_LENGTH:,} characters")
        yield line


def iter_blocks(stream: IO[str], min_size: int = 0) -> Iterator[str]:
    """Yield blocks of whole lines, of about `max(min_size, BLOCK_SIZE)` characters."""
    while block := stream.read(max(min_size, BLOCK_SIZE)):
        yield block + next(iter_lines(stream), "")


def iter_numbered_blocks(
    stream: IO[str], first_line: int = 1, min_size: int = 0
) -> Iterator[tuple[int, str]]:
    """Yield each block of `iter_blocks` after the number of its first line."""
    for block in iter_blocks(stream, min_size):
        yield first_line, block
        first_line += block.count("\n")
