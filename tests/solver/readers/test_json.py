import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernmill_solver.common.errors import InputError
from kernmill_solver.readers import (
    read_columns,
    read_table,
)
from tests.solver.readers.helpers import DETERMINISTIC, describe_columns


def test_matrix_and_header_layouts(read):
    assert read('{"X": [[1, 2], [3, 4]], "y": ["a", "b"]}').names == ["1", "2", "y"]
    assert read('{"X": [[1, 2]], "y": [0], "feature_names": ["a", "b"]}').names == ["a", "b", "y"]
    assert read('[["x", "y"], [1, "a"], [2, "b"]]').decode_column("x").tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "location"),
    [
        ('{"a": 1}\n{"a": 2}\n{"a": }\n', "Line 3"),
        ("[[1, 2],\n[3]]", "Row 2"),
        ("[\n[1],\n]", "Line"),
    ],
)
def test_invalid_json_is_located(read, text, location):
    with pytest.raises(InputError, match=location):
        read(text)


def test_nan_is_missing_except_inside_strings(read):
    rows = [{"x": float("nan"), "note": 'a \\" NaN \\'}, {"x": 1.5, "note": "NaN b"}]
    for content in (json.dumps(rows), "\n".join(map(json.dumps, rows))):
        table = read(content)
        assert table.get_strings("x") == [None, "1.5"]
        assert table.get_strings("note") == [row["note"] for row in rows]


CELLS = [
    st.integers(-3, 2**63),
    st.floats(-1e9, 1e9) | st.integers(-(2**54), 2**54),
    st.sampled_from(["a", "2024-01-31", "1.5", "é\n", "},{", '\\"],[']),
    st.booleans(),
]


@st.composite
def draw_objects(draw):
    """Draw columns of one type each, with absent keys, and then one cell of any type."""
    row = st.fixed_dictionaries({"n": CELLS[0]}, optional=dict(zip("abc", CELLS[1:], strict=True)))
    rows = draw(st.lists(row, min_size=6, max_size=24))
    cell = draw(st.one_of(st.none(), st.just([{"k": 1}, {"k": 2}]), *CELLS))
    draw(st.sampled_from(rows))[draw(st.sampled_from("abcd"))] = cell
    return rows


@DETERMINISTIC
@given(rows=draw_objects(), indent=st.sampled_from([None, 2]))
def test_arrays_and_lines_equal_the_decoded_columns(read, rows, indent):
    keys = dict.fromkeys(key for row in rows for key in row)
    expected = describe_columns(read_columns({key: [row.get(key) for row in rows] for key in keys}))
    assert describe_columns(read(json.dumps(rows, indent=indent))) == expected
    assert describe_columns(read("\n".join(map(json.dumps, rows)))) == expected


def test_later_batches_may_add_columns_and_change_types(read):
    rows = [{"a": 1, "b": 1}] * 3000 + [{"a": 0.5, "b": "x", "c": True}] * 3000
    table = read("\n".join(map(json.dumps, rows)))
    assert describe_columns(table.take([0, -1])) == {
        "a": ("number", ["1", "0.5"]),
        "b": ("category", ["1", "x"]),
        "c": ("boolean", [None, "true"]),
    }


@pytest.mark.parametrize("separator", [", ", ",\n "])
def test_syntax_error_position_matches_the_standard_library(read, separator):
    content = "[" + separator.join(['{"é": 1}'] * 50 + ['{"é": ?}', '{"é": 1}']) + "]"
    with pytest.raises(json.JSONDecodeError) as raised:
        json.loads(content)
    expected = f"Line {raised.value.lineno}, character {raised.value.colno} "
    with pytest.raises(InputError, match=expected):
        read(content)


@pytest.mark.parametrize("template", ["[%s]", "%s"])
@pytest.mark.parametrize(
    "invalid_row",
    [
        '{"a": 1, "b": %s}' % ("[" * 500_000 + "]" * 500_000),
        '{"a": 1, "c": %s}' % ('{"c":' * 200_000 + "1" + "}" * 200_000),
        '{"a": 1, "t": "two\nlines"}',
        '{"a": 1} {"a": 2}',
        '{"a": 1,}',
    ],
    ids=["deep list", "deep object", "raw line break", "no separator", "trailing comma"],
)
def test_invalid_row_in_later_block_is_rejected(tmp_path, template, invalid_row):
    row = json.dumps({"a": 0.5, "b": None, "t": "x" * 200})
    rows = [row] * 6000 + [invalid_row, row]
    path = tmp_path / "rows"
    path.write_text(template % (",\n" if "[" in template else "\n").join(rows))
    expected = "nested more than" if len(invalid_row) > 99 else "Line 6001"
    with pytest.raises(InputError, match=expected):
        read_table(path)
