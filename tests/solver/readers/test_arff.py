import arff
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernmill_solver.common.errors import InputError
from kernmill_solver.readers import read_json_rows
from tests.solver.readers.helpers import DETERMINISTIC, describe_columns
from tests.solver.readers.samples import ARFF


@pytest.mark.parametrize(
    "rows",
    [
        "02139,?,2024-01-31,0\n10001,2.5,2023-02-01,1\n",
        "{1 ?,2 2024-01-31}\n{0 10001,1 2.5,2 2023-02-01,3 1}\n",
    ],
)
def test_dense_and_sparse_arff(read, rows):
    assert describe_columns(read(ARFF + rows)) == {
        "zip": ("category", ["02139", "10001"]),
        "size": ("number", [None, "2.5"]),
        "joined": ("date", ["2024-01-31", "2023-02-01"]),
        "has word": ("number", ["0", "1"]),
    }


def test_undeclared_nominal_value_is_located(read):
    with pytest.raises(InputError, match="Line 9"):
        read(ARFF + "02139,1,2024-01-31,0\n99999,1,2024-01-31,0\n")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("02139,x,2024-01-31,0", "column 'size': 'x' is not a number"),
        ("02139,1,2024-01-31,2", "column 'has word': '2' is not a declared value"),
        ("02139,1,2024-01-31", "4 values are expected"),
        ("02139,1,'2024-01-31,0", "quote is not closed"),
        ("02139,1,2024-01-31 10:00,0", "quoted if they contain spaces"),
        ("{4 1}", "index is not below"),
        ("{1 1, 1 2}", "index appears twice"),
    ],
)
def test_invalid_line_is_located(read, line, reason):
    with pytest.raises(InputError, match=rf"Line 11\b.*{reason}"):
        read(ARFF + "02139,1,2024-01-31,0\n% it's a comment\n\n" + line + "\n")


def test_invalid_header_line_is_located(read):
    with pytest.raises(InputError, match="Line 4 is not valid ARFF: bad attribute type"):
        read(ARFF.replace("numeric", "numerical") + "02139,1,2024-01-31,0\n")


HEADER = """@relation r
@attribute size real
@attribute zip {02139,'b c','d,e'}
@attribute note string
@attribute y {0,1}
@data
"""
ROW = st.tuples(
    st.sampled_from(["1.5", "0", "-2e3", "?", "'7'", "+1"]),
    st.sampled_from(["02139", "'b c'", '"b c"', "?", "'d,e'"]),
    st.sampled_from(["a", "'{x, y}'", "?", r"'it\'s'", '"it\'s"', r"'a\\b\tc\101\%'", "é"]),
    st.sampled_from(["0", "1", "?", "'1'"]),
)


@DETERMINISTIC
@given(
    rows=st.lists(st.tuples(ROW, st.sets(st.integers(0, 3))), min_size=1, max_size=4),
    separator=st.sampled_from([",", ", ", " ,\t"]),
    is_sparse=st.booleans(),
)
def test_values_match_liac_arff(read, rows, separator, is_sparse):
    if is_sparse:
        entries = [
            [f"{i} {row[i]}" for i in sorted(indices, reverse=True)] for row, indices in rows
        ]
        content = HEADER + "".join(f"{{{separator.join(row)}}}\n" for row in entries)
        decoded = arff.loads(content, return_type=arff.LOD)["data"]
        defaults = [0, "02139", None, 0]
        expected = [[row.get(i, value) for i, value in enumerate(defaults)] for row in decoded]
    else:
        content = HEADER + "".join(separator.join(row) + "\n" for row, _ in rows)
        expected = arff.loads(content)["data"]
    sizes, zips, notes, labels = zip(*expected, strict=True)
    table = read(content)
    np.testing.assert_array_equal(
        table.get_columns(["size", "y"]).T, np.array([sizes, labels], float)
    )
    assert (table.get_strings("zip"), table.get_strings("note")) == (list(zips), list(notes))


@pytest.mark.parametrize(
    ("pattern", "cell", "expected"),
    [
        ("dd/MM/yyyy", "01/02/2024", "2024-02-01"),
        ("yyyyMMdd", "20240201", "2024-02-01"),
        ("yyyy-dd-MM'T'HH:mm", "2024-01-02T10:30", "2024-02-01T10:30"),
    ],
)
def test_date_is_read_in_the_declared_format(read, pattern, cell, expected):
    table = read(f'@relation r\n@attribute day date "{pattern}"\n@data\n{cell}\n')
    assert describe_columns(table) == {"day": ("date", [expected])}
    assert read_json_rows([[cell]], table.schema).get_strings("day") == [expected]


@pytest.mark.parametrize("line", ["02139,1,2024-01-31,0,{5}", "{1 2.5}, {0.5}"])
def test_row_weight_is_rejected_by_name(read, line):
    with pytest.raises(InputError, match="Line 8 ends in a row weight"):
        read(ARFF + line)
