from datetime import UTC, datetime

import numpy as np
import pytest

from kernmill_solver.common.errors import InputError


@pytest.fixture
def read_column(read):
    def read_cells(cells, **options):
        lines = [f"{cell};{i % 2}" for i, cell in enumerate(cells)]
        return read("\n".join(["x;y", *lines]), header=True, **options)

    return read_cells


@pytest.mark.parametrize(
    ("cells", "type_name", "values"),
    [
        (["TRUE", "false", ""], "boolean", [True, False, None]),
        (["yes", "no", "NA"], "category", ["yes", "no", None]),
        (["NA", "EMEA", "APAC"], "category", ["NA", "EMEA", "APAC"]),
        (["none", "some", "?"], "category", ["none", "some", None]),
        (["007", "12", "12"], "category", ["007", "12", "12"]),
        (["9007199254740993", "9007199254740992"], "category", None),
        (["0", "0.5", "+1e3"], "number", [0, 0.5, 1000]),
        (["12%", "7.5%"], "number", [12, 7.5]),
        (["1 234,5 €", "7 €"], "number", [1234.5, 7]),
        (["3 kg", "4.5 kg"], "number", [3, 4.5]),
        (["3 kg", "4 lb"], "category", None),
        (["1st", "2nd", "1st"], "category", None),
        (["10-19", "20-29"], "category", None),
    ],
)
def test_column_type_is_inferred(read_column, cells, type_name, values):
    table = read_column(cells)
    assert table.schema.get_type_name("x") == type_name
    assert table.decode_column("x").tolist() == (values or cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31 14:30", "2023-02-01"],
        ["2024-01-31T15:30:00+01:00", "2023-02-01T00:00:00.000Z"],
        ["31.01.2024 14:30", "01.02.2023"],
        ["31/01/2024 14:30", "1/2/2023"],
        ["1/31/24 2:30 PM", "2/1/23 12:00 AM"],
        ["Jan 31, 2024 14:30", "1-Feb-2023"],
    ],
)
def test_dates_are_days_since_1970(read_column, cells):
    timestamps = [datetime(2024, 1, 31, 14, 30, tzinfo=UTC), datetime(2023, 2, 1, tzinfo=UTC)]
    table = read_column(cells)
    assert table.schema.get_type_name("x") == "date"
    assert table.decode_column("x").tolist() == [
        timestamp.timestamp() / 86_400 for timestamp in timestamps
    ]


def test_ambiguous_date_or_separator_requires_an_option(read_column):
    with pytest.raises(InputError, match=r"Line 3.*01/02/2024.*date_order"):
        read_column(["05/05/2024", "01/02/2024"])
    assert read_column(["01/02/2024"], date_order="dmy").get_strings("x") == ["2024-02-01"]
    with pytest.raises(InputError, match=r"Line 2.*1,234.*decimal"):
        read_column(["1,234", "5"])
    assert read_column(["1,234", "5"], decimal=",").get_strings("x") == ["1.234", "5"]
    assert "'1.234'" in read_column(["1.234", "5.678"]).warnings[0]
    assert read_column(["1.234", "5"], decimal=",").get_strings("x") == ["1234", "5"]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("x;y\n835;a\n3.449;b\n", 3),
        ("x\ty\n835 €\ta\n3.449 €\tb\n", 3),
        ("x\ty\n" + "835\ta\n" * 300 + "3.449\tb\n", 302),
        ("x,y\n835,0.5\n3.449,0.5\n1.500,0.5\n", 4),
    ],
)
def test_point_grouped_number_among_integers_requires_decimal_option(read, text, line):
    with pytest.raises(InputError, match=rf"Line {line}, column 'x'.*decimal point.*`decimal`"):
        read(text)
    assert {835, 3449} <= set(read(text, decimal=",").decode_column("x"))
    assert {835, 3.449} <= set(read(text, decimal=".").decode_column("x"))


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n8,a\n3.449,b\n",
        "x\ty\n8\t0.5\n3.449\t1\n",
        "x\ty\n8\ta\n3.449\tb\n1200\tb\n",
        "x\ty\n0\ta\n3.449\tb\n1.500\tb\n",
        "x\ty\n" + "8\ta\n" * 300 + "3.449\tb\n2.5\tb\n",
    ],
)
def test_three_decimals_are_parsed_when_other_cells_determine_the_separator(read, text):
    assert 3.449 in read(text).decode_column("x")


def test_rare_invalid_token_becomes_missing_with_warning(read_column):
    table = read_column([*np.arange(30) / 4, "about 3"])
    assert (table.schema.get_type_name("x"), table.select(["x"]).missing_counts) == ("number", [1])
    assert "Line 32, column 'x': 'about 3'" in table.warnings[0]


def test_levels_differing_only_in_case_cause_warning(read_column):
    assert "'Male' and 'male'" in read_column(["male", "Male", "female"]).warnings[0]


def test_types_can_be_overridden(read_column):
    assert read_column([1, 2, 1], types={"x": "category"}).decode_column("x").tolist() == [
        "1",
        "2",
        "1",
    ]
    assert read_column(["007", "12"], types={"x": "number"}).decode_column("x").tolist() == [7, 12]
    assert read_column(["yes", "no"], types={"x": "boolean"}).decode_column("x").tolist() == [
        True,
        False,
    ]
    assert read_column(range(30), types={"x": "number"}).schema.get_type_name("x") == "number"
    assert read_column([5, 5], types={"x": "id"}).schema.get_type_name("x") == "id"
    with pytest.raises(InputError, match="Line 3, column 'x': 'b' is not a number"):
        read_column([1, "b"], types={"x": "number"})
    with pytest.raises(InputError, match="no column 'z'"):
        read_column([1, 2], types={"z": "number"})


def test_id_and_text_columns_are_detected(read):
    rng = np.random.default_rng(0)
    serial, amount = rng.choice(10**6, size=(2, 60), replace=False)
    lines = [
        f"{i + 1},{serial[i]},u{serial[i]:x},call back on day {i},{amount[i]},{'ab'[i // 30]}"
        for i in range(60)
    ]
    table = read("\n".join(["n,customerId,token,note,paid,label", *lines]))
    assert list(map(table.schema.get_type_name, table.names)) == [
        "id",
        "id",
        "id",
        "text",
        "number",
        "category",
    ]
