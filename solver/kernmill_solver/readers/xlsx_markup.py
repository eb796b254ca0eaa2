"""What calamine does not report about a workbook, read from its XML."""

import re
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from kernmill_solver.common.limits import FileLimits
from kernmill_solver.parsing.strings import match_regex
from kernmill_solver.tables.errors import InvalidFileError

_PADDED_REFERENCE = r"r(\s+=|=\s)"
_MAX_REFERENCE_LENGTH = 18
_BYTES_PER_CELL = 32
_CELL = rb'<c(?=[^<>]*? r="([A-Z]{1,3})(\d+)")(?![^<>]*? t="(?:s|str|inlineStr)")'
_UNCALCULATED_CELL = re.compile(_CELL + rb"[^<>]*><f\b[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>")


def inspect_sheet(path: Path, sheet_name: str) -> Counter[int]:
    """Count each column's numbers that are shown as percentages. Reject formulas with no value."""
    xml, styles = b"", []
    # An xls or xlsb workbook has none of these members.
    with (
        suppress(LookupError, ElementTree.ParseError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as archive,
    ):

        def find_elements(member: str, tag: str) -> list[dict[str, str]]:
            root = ElementTree.fromstring(archive.read(f"xl/{member}"))
            return [
                {key.rpartition("}")[2]: value for key, value in element.items()}
                for element in root.iterfind(tag)
            ]

        ids = {entry["name"]: entry["id"] for entry in find_elements("workbook.xml", "*/{*}sheet")}
        targets = {
            entry["Id"]: entry["Target"] for entry in find_elements("_rels/workbook.xml.rels", "*")
        }
        xml = archive.read("xl/" + targets[ids[sheet_name]].removeprefix("/xl/"))
        codes = {"9": "%", "10": "%"}
        codes |= {
            entry["numFmtId"]: entry["formatCode"]
            for entry in find_elements("styles.xml", "{*}numFmts/*")
        }
        styles = [
            b"%d" % index
            for index, entry in enumerate(find_elements("styles.xml", "{*}cellXfs/*"))
            if "%" in re.sub(r'"[^"]*"|\\.', "", codes.get(entry.get("numFmtId", ""), ""))
        ]
    if b"><f" in xml and (match := _UNCALCULATED_CELL.search(xml)):
        raise InvalidFileError(
            f"Cell {(match[1] + match[2]).decode()} has a formula that was never calculated. "
            "Open the workbook in a spreadsheet program, and save it."
        )
    pattern = _CELL + rb'[^<>]*? s="(?:%b)"[^<>/]*>' % b"|".join(styles)
    letters = Counter(match[1] for match in re.finditer(pattern, xml if styles else b""))
    return Counter({_parse_column_index(column): count for column, count in letters.items()})


def _parse_column_index(letters: bytes) -> int:
    return sum(26**power * (letter - 64) for power, letter in enumerate(reversed(letters))) - 1


def check_sheet_extents(path: Path, limits: FileLimits) -> None:
    """calamine allocates a sheet's bounding box, so one distant cell could exhaust memory."""
    with zipfile.ZipFile(path) as archive:
        limits.check_bytes(sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            extent, overlap = np.zeros(2), b""
            with archive.open(name) as member:
                while block := member.read(1 << 20):
                    xml = overlap + block
                    if match_regex(pa.array([xml]), _PADDED_REFERENCE)[0]:
                        xml = re.sub(rb"(?<=[r=])\s+", b"", xml)
                    extent = np.maximum(extent, _find_max_reference(xml))
                    overlap = xml[-64:]
                    limits.check_bytes(int(extent.prod()) * _BYTES_PER_CELL)


def _find_max_reference(xml: bytes) -> tuple[float, float]:
    """Return the largest row and column numbers among cell references such as r="AB12"."""
    data = np.frombuffer(b"  %b%b" % (xml, bytes(_MAX_REFERENCE_LENGTH + 2)), np.uint8)
    offsets = np.flatnonzero(data == ord("="))
    # `| 32` converts a letter to lower case, and uint8 subtraction wraps around below 0.
    is_reference = (data[offsets - 1] == ord("r")) & ((data[offsets - 2] | 32) - ord("a") >= 26)
    offsets = offsets[is_reference] + 2
    rows, columns = np.zeros((2, len(offsets)))
    is_active = np.ones(len(offsets), bool)
    for step in range(_MAX_REFERENCE_LENGTH):
        characters = data[offsets + step]
        digits, letters = characters - ord("0"), (characters | 32) - ord("a")
        is_digit = is_active & (digits < 10)
        is_letter = is_active & (letters < 26) & (rows == 0)
        rows = np.where(is_digit, 10 * rows + digits, rows)
        columns = np.where(is_letter, 26 * columns + letters + 1, columns)
        is_active = is_digit | is_letter
        if not is_active.any():
            break
    return rows.max(initial=0, where=columns > 0), columns.max(initial=0, where=rows > 0)
