import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.preprocessing.encoder import Encoder
from kernmill_solver.readers import (
    apply_schema,
    read_array,
    read_columns,
    read_dataframe,
    read_json_rows,
)
from kernmill_solver.tables import Schema
from kernmill_solver.tables.matrix import to_dense

TRAINING = """id,size,zip,grade,joined,churn
1,1.5,02139,1,31/01/2024,yes
2,,10001,2,01/02/2021,no
3,4,10001,x,15/06/2022,no
"""
FEATURES = ["size", "zip", "grade", "joined"]
ROWS = [[7, 1, "10001", "1", "2024-02-01"], [8, None, "02139", "2", "2021-03-04"]]
CSV = "id,size,zip,grade,joined\n7,1.0,10001,1.0,01/02/2024\n8,,02139,2,04/03/2021\n"
NAMES = ["id", *FEATURES]


@pytest.fixture
def trained(read):
    table = read(TRAINING)
    schema = Schema.from_json(table.schema.to_prediction_schema("churn", FEATURES).to_json())
    encoder = Encoder.fit(table, FEATURES)

    def encode(table):
        X, warnings = encoder.transform(table)
        return X.tolist(), table.warnings + warnings

    return schema, encode


def test_every_input_form_gives_the_same_matrix(read, trained):
    schema, encode = trained
    objects = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
    tensors = {
        "size": np.array([[1.0], [np.nan]], dtype=np.float32),
        "zip": np.array([b"10001", b"02139"], dtype=object),
        "grade": np.array([1, 2]),
        "joined": np.array(["2024-02-01", "2021-03-04"]),
    }
    expected = encode(read_json_rows(ROWS, schema))
    assert expected[1] == []
    for table in (
        read_json_rows(objects, schema),
        read_json_rows(ROWS * 10, schema).take([0, 1]),
        read_json_rows([[7, 1.0, 10001, 1.0, "01/02/2024"], ROWS[1]], schema),
        read_json_rows([{k: row[k] for k in FEATURES[::-1]} for row in objects], schema),
        read_columns(tensors, schema),
        read_dataframe(pd.DataFrame(objects), schema),
        read_array(np.array(ROWS, dtype=object), schema),
        read(CSV, schema=schema),
        read(CSV.upper(), schema=schema),
        read(CSV.split("\n", 1)[1], schema=schema),
        apply_schema(read(CSV, date_order="dmy"), schema),
    ):
        assert encode(table) == expected


def test_columns_may_be_shuffled_or_extra_but_not_missing(read, trained):
    schema, encode = trained
    frame = pd.DataFrame(ROWS, columns=NAMES)
    expected, _ = encode(read_json_rows(ROWS, schema))
    for read_input in (
        lambda frame: read(frame.to_csv(index=False), schema=schema),
        lambda frame: read_json_rows(
            frame.astype(object).where(frame.notna(), None).to_dict("records"), schema
        ),
    ):
        assert encode(read_input(frame[NAMES[::-1]].assign(churn="yes"))) == (expected, [])
        X, warnings = encode(read_input(frame.assign(remark="hello")))
        assert expected == X
        assert len(warnings) == 1
        assert "'remark'" in warnings[0]
        with pytest.raises(InputError, match="'zip'") as raised:
            read_input(frame.drop(columns="zip"))
        assert raised.value.code == "missing_column"


def test_target_column_is_retained_when_present(read, trained):
    schema, _ = trained
    assert read(TRAINING, schema=schema).decode_column("churn").tolist() == ["yes", "no", "no"]
    assert "churn" not in read(CSV, schema=schema).schema


@pytest.mark.parametrize("invalid_value", [True, "big", float("inf"), 10**400, [1], {}])
def test_non_numeric_cell_is_located(trained, invalid_value):
    numeric = read_array(np.ones((2, 2))).schema
    with pytest.raises(InputError, match=r"rows\[1\], column '2'"):
        read_json_rows([[1, 2.0], [1, invalid_value]], numeric)
    with pytest.raises(InputError, match=r"rows\[0\], column 'size'"):
        read_json_rows([[7, invalid_value, "10001", "1", None]], trained[0])


@pytest.mark.parametrize("rows", [[], "rows", [1, 2], [[1, 2]], [None], [{}]])
def test_rows_of_invalid_shape_are_rejected(trained, rows):
    with pytest.raises(InputError, match="rows"):
        read_json_rows(rows, trained[0])


def test_invalid_cell_is_rejected_unless_column_is_unused(read, trained):
    schema, _ = trained
    assert read(CSV.replace("\n7,", "\nnew,"), schema=schema).n_rows == 2
    with pytest.raises(InputError, match="Line 2, column 'size': 'big'"):
        read(CSV.replace("7,1.0", "7,big"), schema=schema)


@pytest.mark.parametrize("width", [3, 5000])
def test_libsvm_indices_keep_their_meaning(read, width):
    training = read(f"1 0:1 {width}:2\n-1 1:3\n")
    schema = training.schema.to_prediction_schema("label", training.names[1:])
    expected = np.zeros((1, width + 1))
    expected[0, 2] = 7
    for table in (
        read("0 2:7 9000:1\n", schema=schema),
        read("2:7 9000:1\n", schema=schema),
        read_json_rows([{"2": 7, "9000": 1}], schema),
    ):
        np.testing.assert_array_equal(table.get_columns(training.names[1:]), expected)
        assert "'9000'" in "".join(table.warnings)
    for X in (expected, sparse.csr_array(expected)):
        np.testing.assert_array_equal(to_dense(read_array(X, schema).matrix), expected)


def test_schema_decimal_point_does_not_resolve_ambiguous_comma(read):
    def infer_schema(text):
        return read(text).schema.to_prediction_schema(None, ["x", "y"])

    assert read("x;y\n51,182;1\n", schema=infer_schema("x;y\n0,5;1\n")).decode_column("x") == [
        51.182
    ]
    with pytest.raises(InputError, match="decimal"):
        read("x;y\n51,182;1\n", schema=infer_schema("x,y\n0.5,1\n"))


def test_short_libsvm_rows_stay_sparse(read):
    schema = read("1 1:1 900:1\n").schema.to_prediction_schema("label", ["1", "900"])
    for table in (
        read("1 1:2\n" * 2000, schema=schema),
        read_json_rows([{"1": 2}] * 2000, schema),
    ):
        assert table.nbytes < 200_000
        assert table.get_columns(["1", "900"]).tolist() == [[2, 0]] * 2000


def test_schema_decimal_point_resolves_ambiguous_number(read):
    schema = read("a\tb\n0.5\t1\n2.25\t2\n").schema
    assert read("a\tb\n2\t3\n1.125\t4\n", schema=schema).decode_column("a").tolist() == [2, 1.125]
