"""Detects the delimiter and the quote character from the first lines of a file."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kernmill_solver.readers.delimited.records import Record
from kernmill_solver.tables.errors import InvalidFileError

MAX_QUOTED_LENGTH = 1 << 24
"""A quoted value that continues past this many characters is considered unclosed."""
DELIMITERS = "\t;|,"
"""An earlier one wins a tie: a semicolon-delimited file often has as many decimal commas."""

csv.field_size_limit(max(csv.field_size_limit(), MAX_QUOTED_LENGTH))


@dataclass(frozen=True)
class Dialect:
    """The syntax of a file. A space as `delimiter` denotes any run of spaces and tabs."""

    delimiter: str = ","
    quote: str = '"'


def detect_dialect(lines: list[str], delimiter: str | None) -> Dialect:
    """Select the delimiter that gives the most uniform row width, unless `delimiter` is given."""
    if delimiter is None and (declaration := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.ASCII)):
        delimiter = declaration[1] if declaration[1].isascii() else None
    quote = _detect_quote(lines[:50])
    if delimiter is not None:
        return Dialect(delimiter, quote)
    data_lines = [line for line in lines if not line.startswith("#")] or lines

    def score_delimiter(candidate: str) -> float:
        if candidate != " " and not any(candidate in line for line in data_lines):
            return 0
        records = split_sample(data_lines, Dialect(candidate, quote))
        widths = [len(record.cells) for record in records]
        width = find_modal_width(widths)
        return widths.count(width) / len(widths) if width > 1 else 0

    scores = {candidate: score_delimiter(candidate) for candidate in DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    if scores[best] < 0.9 and score_delimiter(" ") > max(scores[best], 0.7):
        return Dialect(" ", quote)
    return Dialect(best if scores[best] else ",", quote)


def split_sample(lines: Iterable[str], dialect: Dialect) -> list[Record]:
    """Return the non-blank rows of a sample, which may end anywhere or have another dialect."""
    if dialect.delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    records, line_number = [], 1
    try:
        reader = csv.reader(
            lines, delimiter=dialect.delimiter, quotechar=dialect.quote, skipinitialspace=True
        )
        for cells in reader:
            if any(map(str.strip, cells)):
                records.append(Record(line_number, cells))
            line_number = reader.line_num + 1
    except csv.Error:
        raise make_quote_error(line_number) from None
    return records


def find_modal_width(widths: list[int]) -> int:
    """Return the most frequent width, and the largest one among ties."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def make_quote_error(line_number: int) -> InvalidFileError:
    return InvalidFileError(
        f"Line {line_number}: a quote is not closed. Close it, and write a quote inside a "
        "quoted value twice."
    )


def _detect_quote(lines: list[str]) -> str:
    text = "".join(line[:5000] for line in lines)
    has_single_quoted_cell = re.search(r"(?m)(^|[,;\t] ?)'[^'\n]*'([,;\t]|\r?$)", text)
    are_paired = all(line.count("'") % 2 == 0 for line in lines)
    return "'" if has_single_quoted_cell and are_paired and '"' not in text else '"'
