import csv
import io

import pyarrow as pa
import pyarrow.csv
import pytest

from kernmill_app.serving import csv_writer

FORMULAS = [
    "=1+1",
    "+1",
    "-1+1",
    "-1\n=1",
    "@SUM(1)",
    " =1",
    "\t=1",
    "\r=1",
    "＝1",
    "a;=1;",
    'a;"=1',
    "a\n=1",
]


def encode_csv(columns):
    return b"".join(csv_writer.iter_csv_chunks(columns)).decode()


@pytest.mark.parametrize("separator", ",;\t")
def test_formulas_are_escaped_for_any_separator(separator):
    text = encode_csv({"first": FORMULAS} | dict.fromkeys(FORMULAS, FORMULAS))
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    cells = [cell.strip() for row in rows for cell in row]
    assert len(cells) > len(FORMULAS)
    assert [cell for cell in cells if cell.startswith(tuple("=+-@＝"))] == []


def test_numbers_and_plain_text_are_not_escaped():
    text = encode_csv({"a-b": [-1.5, 2], "c": ["x=1; y", 'a, "b"'], "d": ["-7", "-0,5"]})
    assert list(csv.reader(io.StringIO(text))) == [
        ["a-b", "c", "d"],
        ["-1.5", "x=1; y", "-7"],
        ["2", 'a, "b"', "-0,5"],
    ]


def test_output_matches_arrow_csv_writer(monkeypatch):
    monkeypatch.setattr(csv_writer, "_CELLS_PER_CHUNK", 12)
    columns = {
        'say "é"': ["a,b", None, "", 'c"\nd', None],
        "amount": [1e-7, 2.0, None, 1e22, 0.1 + 0.2],
        "count": [1, -2, 2**62, None, 0],
        "flag": [True, False, None, True, True],
        "all_null": [None] * 5,
    }
    expected = io.BytesIO()
    pyarrow.csv.write_csv(pa.table(columns), expected)
    assert encode_csv(columns) == expected.getvalue().decode()
