import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.limits import FileLimits
from tests.solver.readers.helpers import describe_columns

REFERENCE = (
    "zip,country,balance,visits,plan\n"
    "02139,NA,1234.5,3,größer\n"
    "10001,US,-0.25,1200,basic\n"
    "94103,DE,,7,basic\n"
    "02139,US,18.75,9,größer\n"
    "10001,NA,2.5,1,basic\n"
)
EXPECTED = {
    "zip": ("category", ["02139", "10001", "94103", "02139", "10001"]),
    "country": ("category", ["NA", "US", "DE", "US", "NA"]),
    "balance": ("number", ["1234.5", "-0.25", None, "18.75", "2.5"]),
    "visits": ("number", ["3", "1200", "7", "9", "1"]),
    "plan": ("category", ["größer", "basic", "basic", "größer", "basic"]),
}
LINES = REFERENCE.splitlines()
GERMAN = REFERENCE.replace(",", ";").replace(".", ",")


def compress_zip(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", text)
    return buffer.getvalue()


def map_lines(transform):
    return "".join(transform(line) + "\n" for line in LINES)


VARIANTS = {
    "clean": REFERENCE,
    "crlf": REFERENCE.replace("\n", "\r\n"),
    "cr": REFERENCE.replace("\n", "\r"),
    "no final newline": REFERENCE.rstrip(),
    "bom": REFERENCE.encode("utf-8-sig"),
    "utf-16": REFERENCE.encode("utf-16"),
    "gzip": gzip.compress(REFERENCE.encode()),
    "bzip2": bz2.compress(REFERENCE.encode()),
    "xz": lzma.compress(REFERENCE.encode()),
    "zip": compress_zip(REFERENCE),
    "tabs": REFERENCE.replace(",", "\t"),
    "pipes": REFERENCE.replace(",", "|"),
    "aligned": REFERENCE.replace(",,", ",?,").replace(",", "   "),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234").replace("1200", "1.200"),
    "thousands commas": REFERENCE.replace("1234.5", '"1,234.5"').replace("1200", '"1,200"'),
    "accounting": REFERENCE.replace("-0.25", "($0.25)").replace("18.75", "$18.75"),
    "minus sign": REFERENCE.replace("-", "−"),
    "all quoted": map_lines(lambda line: '"' + line.replace(",", '","') + '"'),
    "single quotes": map_lines(lambda line: "'" + line.replace(",", "','") + "'"),
    "spaces before quotes": map_lines(lambda line: '"' + line.replace(",", '", "') + '"'),
    "padded": REFERENCE.replace(",", " , "),
    "trailing separators": map_lines(lambda line: line + ","),
    "margin": map_lines(lambda line: "," + line),
    "empty rows": "\n" + "\n,,,,\n\n".join(LINES) + "\n,,,,\n",
    "sep line": "sep=;\n" + REFERENCE.replace(",", ";"),
    "question mark": REFERENCE.replace(",,", ",?,"),
    "NA": REFERENCE.replace(",,", ",NA,"),
    "commented header": "# " + REFERENCE,
}
VARIANTS_WITH_WARNING = {
    "windows-1252": (REFERENCE.encode("cp1252"), "Windows-1252"),
    "title": ('Accounts, 5" screens\n\n' + REFERENCE, "line 1"),
    "padded title": ("Accounts,,,,\nExported,2024-01-31,,,\n,,,,\n" + REFERENCE, "line 1, 2"),
    "comments": ("# made by a script\n" + REFERENCE + "# end\n", "line 1"),
    "units": ("\n".join([LINES[0], ",,EUR,,", *LINES[1:]]), "line 2"),
    "dashes": ("\n".join([LINES[0], ",,-,-,", *LINES[1:]]), "line 2"),
    "total": (REFERENCE + "Total,,1255.5,1220,\n", "line 7"),
    "footnote": (REFERENCE + "\nSource: the accounts office\n", "line 8"),
    "repeated header": ("\n".join([*LINES[:3], LINES[0], *LINES[3:]]), "line 4"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_equals_reference_without_warnings(read, variant):
    table = read(VARIANTS[variant])
    assert describe_columns(table) == EXPECTED
    assert table.warnings == []


@pytest.mark.parametrize("variant", VARIANTS_WITH_WARNING)
def test_skipped_lines_and_assumptions_are_reported(read, variant):
    text, lines = VARIANTS_WITH_WARNING[variant]
    table = read(text)
    assert describe_columns(table) == EXPECTED
    assert any(lines in warning for warning in table.warnings)


@pytest.mark.parametrize("line", ['5,"open,a', '5,b,"open', "5,b", "5,b,a,extra", "inf,b,a"])
@pytest.mark.parametrize("valid_line", ["1,b,a", '1,"b","a"'])
def test_invalid_line_is_located(read, line, valid_line):
    lines = ["x,y,z", *[valid_line] * 400]
    lines[56] = line
    with pytest.raises(InputError, match=r"Line 57\b"):
        read("\n".join(lines))


def test_line_numbers_count_blank_lines_and_lines_inside_quotes(read):
    with pytest.raises(InputError, match="Line 6, column 'x'"):
        read('x,note\n1,"two\nlines"\n\n2,b\n1e999,c\n')


@pytest.mark.parametrize(
    "text", ["", "\n \n", "a,b\n", ",a,b\n", "<!DOCTYPE html><html>", b"\x00\x01\x02\xff"]
)
def test_file_without_data_is_rejected(read, text):
    with pytest.raises(InputError):
        read(text)


def test_file_truncated_inside_quote_is_rejected(read):
    with pytest.raises(InputError, match="Line 3"):
        read('a,b\n1,"x"\n3,"y')


def test_mostly_ascii_file_is_detected_as_utf8(read):
    rows = [f'{age};"services";"married";"no";{-age * 7};"cellular"' for age in range(20, 60)]
    text = "\n".join(["age;job;marital;default;balance;contact", *rows]).replace("-", "−")
    table = read(text.replace("services", "Gaë Bävé-Goçfögâ", 1))
    assert (table.decode_column("job")[0], table.decode_column("balance")[0]) == (
        "Gaë Bävé-Goçfögâ",
        -140,
    )


def test_truncated_gzip_file_is_rejected(read):
    with pytest.raises(InputError, match="cut short"):
        read(gzip.compress(REFERENCE.encode())[:-12])


def test_type_inference_includes_later_blocks(read):
    table = read("n,zip,y\n" + "1,10001,5\n" * 250_000 + "1.5,02139,6\n")
    assert table.decode_column("n")[-1] == 1.5
    assert table.levels == {"zip": ["02139", "10001"]}
    assert table.decode_column("y").sum() == 5 * 250_000 + 6


def test_wide_file_round_trips_floats(read):
    values = np.random.default_rng(0).normal(size=(6, 3000))
    text = "\n".join(",".join(map(repr, row)) + ",a" for row in values.tolist())
    np.testing.assert_array_equal(read(text).matrix[:, :-1], values)


@pytest.mark.parametrize(
    ("text", "limits"),
    [
        (gzip.compress(b"1,2\n" * 100_000), FileLimits(max_bytes=10_000)),
        (compress_zip("1,2\n" * 100_000), FileLimits(max_bytes=10_000)),
        (REFERENCE, FileLimits(max_columns=4)),
        (REFERENCE, FileLimits(max_cells=20)),
        ("1 2000000000:1\n", FileLimits()),
    ],
    ids=["gzip", "zip", "columns", "cells", "index"],
)
def test_input_exceeding_limit_is_rejected(read, text, limits):
    with pytest.raises(InputError) as raised:
        read(text, limits=limits)
    assert raised.value.code == "too_large"


def test_totals_are_data_once_data_follows_one(read):
    table = read("kind,x\n" + "a,1\n" * 40 + "Total,2\n" * 40 + "b,3\n" * 40 + "Total,4\n" * 40)
    assert table.decode_column("x").tolist() == [1] * 40 + [2] * 40 + [3] * 40 + [4] * 40
    assert table.warnings == []


def test_short_note_is_skipped_only_at_the_end(read):
    content = "x,y\n" + "1,2\n" * 60 + "see the notes\n" * 20
    table = read(content)
    assert table.n_rows == 60
    assert "line 62, 63, 64, 65, 66 and 15 more" in table.warnings[0]
    with pytest.raises(InputError, match="Line 62 has 1 values where 2 are expected"):
        read(content + "3,4\n")
