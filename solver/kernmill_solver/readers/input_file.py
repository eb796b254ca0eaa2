"""The argument of every file reader."""

from dataclasses import dataclass
from pathlib import Path

from kernmill_solver.common.limits import FileLimits
from kernmill_solver.readers.options import ReadOptions
from kernmill_solver.tables.schema import Schema


@dataclass(frozen=True)
class InputFile:
    """A decompressed file, and how to read it.

    Attributes
    ----------
    path : Path
    options : ReadOptions
        `format` is set, and so is `encoding` for a text format.
    schema : Schema or None
        The model's schema, as a hint for detecting the header and the decimal separator.
    limits : FileLimits
        A reader checks these before it allocates memory.
    marks_invalid : bool
        Whether a row of the wrong width goes in `RawTable.errors`, and does not raise.
    """

    path: Path
    options: ReadOptions
    schema: Schema | None
    limits: FileLimits
    marks_invalid: bool = False
