"""Detects the format and the text encoding of a file."""

import math
import re
import zipfile
from pathlib import Path

import charset_normalizer

from kernmill_solver.readers.compression import ZIP_SIGNATURE, read_prefix
from kernmill_solver.readers.options import FileFormat, ReadOptions
from kernmill_solver.readers.registry import DEFAULT_FORMAT, FORMATS, BinaryFormat, TextFormat
from kernmill_solver.readers.text import open_text
from kernmill_solver.tables.errors import EmptyFileError, InvalidFileError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ENCODING_SAMPLE_BYTES = 1 << 24
_TEXT_SAMPLE_LENGTH = 1 << 20


def detect_options(path: Path, file_name: str, options: ReadOptions) -> ReadOptions:
    """Return `options` with `format` set, and `encoding` too if it is a text format.

    `file_name` is used only if the content matches no format. Undecodable text raises
    `UnicodeError`.
    """
    file_format = options.format or _detect_binary_format(path)
    if file_format and isinstance(FORMATS[file_format], BinaryFormat):
        return options.model_copy(update={"format": file_format})
    encoding = options.encoding or _detect_encoding(path)
    with open_text(path, encoding) as stream:
        sample = stream.read(_TEXT_SAMPLE_LENGTH)
    if "\0" in sample:
        line_number = sample.count("\n", 0, sample.index("\0")) + 1
        raise InvalidFileError(
            f"Line {line_number} has a NUL byte. If the file is text, set `encoding`."
        )
    if not sample.strip():
        raise EmptyFileError("The file is empty.")
    file_format = file_format or _detect_text_format(sample, file_name)
    return options.model_copy(update={"format": file_format, "encoding": encoding})


def _detect_binary_format(path: Path) -> FileFormat | None:
    formats = {name: entry for name, entry in FORMATS.items() if isinstance(entry, BinaryFormat)}
    prefix = read_prefix(path)
    if not prefix.startswith(ZIP_SIGNATURE):
        return next((name for name in formats if prefix.startswith(formats[name].signature)), None)
    with zipfile.ZipFile(path) as archive:
        member_names = archive.namelist()
    for name, entry in formats.items():
        if entry.matches_zip_members and entry.matches_zip_members(member_names):
            return name
    raise InvalidFileError("The archive is neither a workbook nor a single file. Send one table.")


def _detect_encoding(path: Path) -> str:
    sample = read_prefix(path, _ENCODING_SAMPLE_BYTES)
    if len(sample) == _ENCODING_SAMPLE_BYTES and b"\0" not in sample:
        # The sample must not end inside a multi-byte character.
        sample = sample.rstrip(bytes(range(128, 256)))
    # The library's threshold and ranking assume prose, so only its decodability test is used.
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not matches:
        raise UnicodeError(f"The file is in none of the encodings {_ENCODINGS}")
    return min((match.encoding for match in matches), key=_ENCODINGS.index)


def _detect_text_format(sample: str, file_name: str) -> FileFormat:
    formats = {name: entry for name, entry in FORMATS.items() if isinstance(entry, TextFormat)}
    for name, entry in formats.items():
        if entry.matches_text and entry.matches_text(sample):
            return name
    if re.match(r"\s*<(!doctype|html|\?xml)", sample, re.IGNORECASE):
        raise InvalidFileError("The file is a web page or XML, not a table. Download the raw file.")
    suffixes = set(file_name.lower().split(".")[1:][-2:])  # The last may be that of compression.
    return next((name for name in formats if suffixes & {*formats[name].suffixes}), DEFAULT_FORMAT)
