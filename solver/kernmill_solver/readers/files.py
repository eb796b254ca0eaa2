"""The entry point for files: decompress, detect, read, parse."""

from os import PathLike
from pathlib import Path

from kernmill_solver.common.limits import FileLimits
from kernmill_solver.parsing.builder import build_table
from kernmill_solver.parsing.raw_table import ParseOptions
from kernmill_solver.readers.compression import decompress_file, translate_archive_errors
from kernmill_solver.readers.detection import detect_options
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.readers.options import ReadOptions
from kernmill_solver.readers.registry import DEFAULT_FORMAT, FORMATS
from kernmill_solver.tables.errors import InvalidFileError
from kernmill_solver.tables.schema import Schema
from kernmill_solver.tables.table import Table

_DEFAULT_LIMITS = FileLimits()


def read_table(
    path: str | PathLike[str],
    *,
    name: str = "",
    options: ReadOptions | None = None,
    schema: Schema | None = None,
    limits: FileLimits = _DEFAULT_LIMITS,
    mark_invalid: bool = False,
) -> Table:
    """Read a file in any supported format, which may be compressed.

    Parameters
    ----------
    path : path-like
    name : str
        The user's name for the file. Its suffix is used if the content identifies no format.
    options : ReadOptions, optional
        Overrides for what is otherwise detected.
    schema : Schema, optional
        The columns and types of the result. Without it, types are inferred.
    limits : FileLimits
        The maximum size of the file and of the table.
    mark_invalid : bool
        Whether an invalid row is reported in `Table.errors`, and does not raise.

    Returns
    -------
    Table

    Raises
    ------
    InputError
        If the file is invalid, ambiguous or too large.
    """
    path = Path(path)
    options = options or ReadOptions()
    limits.check_bytes(path.stat().st_size)
    try:
        with translate_archive_errors(), decompress_file(path, limits) as content_path:
            detected = detect_options(content_path, name or path.name, options)
            read = FORMATS[detected.format or DEFAULT_FORMAT].read
            raw = read(InputFile(content_path, detected, schema, limits, mark_invalid))
            raw.errors = (raw.errors or {}) if mark_invalid else None
            if options.encoding is None and detected.encoding == "cp1252":
                raw.warnings.append(
                    "The text is not UTF-8, so it is read as Windows-1252. "
                    "If that is wrong, set `encoding`."
                )
            parse_options = ParseOptions(
                options.decimal, options.date_order, options.types, options.first_index, limits
            )
            return build_table(raw, schema, parse_options)
    except UnicodeError:
        raise InvalidFileError(
            "The file is in no supported format, or its text is not in the expected encoding "
            "(UTF-8, UTF-16 or Windows-1252). Save it as UTF-8, or set `encoding`."
        ) from None
