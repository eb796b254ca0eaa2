"""The registry of file formats.

To add one, write its reader, list it in `FORMATS`, and add its name to `options.FileFormat`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.readers import arff, json, libsvm, npz, parquet, xlsx
from kernmill_solver.readers.delimited.reader import read_delimited
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.readers.options import FileFormat

Reader = Callable[[InputFile], RawTable]


@dataclass(frozen=True)
class BinaryFormat:
    """A format that is identified by its first bytes, or by the members of a zip archive."""

    read: Reader
    signature: bytes
    matches_zip_members: Callable[[list[str]], bool] | None = None


@dataclass(frozen=True)
class TextFormat:
    """A format that is identified by the start of its text, or else by a file name suffix."""

    read: Reader
    matches_text: Callable[[str], bool] | None = None
    suffixes: tuple[str, ...] = ()


DEFAULT_FORMAT: FileFormat = "csv"
FORMATS: dict[FileFormat, BinaryFormat | TextFormat] = {
    "parquet": BinaryFormat(parquet.read_parquet, b"PAR1\x15"),
    "npz": BinaryFormat(npz.read_npz, b"\x93NUMPY", npz.is_npz),
    "xlsx": BinaryFormat(xlsx.read_xlsx, b"\xd0\xcf\x11\xe0", xlsx.is_xlsx),
    "jsonl": TextFormat(json.read_json_lines, json.is_json_lines, ("jsonl",)),
    "json": TextFormat(json.read_json, json.is_json, ("json",)),
    "arff": TextFormat(arff.read_arff, arff.is_arff),
    "libsvm": TextFormat(libsvm.read_libsvm, libsvm.is_libsvm, ("libsvm", "svmlight")),
    "csv": TextFormat(read_delimited),
}
"""Detection selects the first format that matches, and otherwise `DEFAULT_FORMAT`."""
