"""A cell has one value on every route: a file, JSON rows, a data frame and named tensors."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.readers import (
    apply_schema,
    read_array,
    read_columns,
    read_dataframe,
    read_json_rows,
)
from kernmill_solver.tables import Schema
from tests.solver.local_jobs import SINGLE_FIT, has_warning
from tests.solver.readers.helpers import read_content as read
from tests.solver.readers.helpers import write_to_bytes

LINEAR = {"kernels": [{"type": "linear"}], "C": 100, **SINGLE_FIT}
BIRTH_DATES = [f"06/15/{year % 100:02}" for year in range(1945, 2005, 4)]


def count_days(*fields):
    return (date(*fields) - date(1970, 1, 1)).days


def format_csv(cells):
    return "x;y\n" + "".join(f"{cell};{index % 2}\n" for index, cell in enumerate(cells))


def store_schema(table, features=("x",)):
    schema = table.schema.to_prediction_schema("y", list(features))
    return Schema.from_json(json.loads(json.dumps(schema.to_json())))


ROUTES = {
    "csv": lambda cell, schema: read(format_csv([cell]), schema=schema),
    "json file": lambda cell, schema: read(json.dumps([{"x": cell}]), schema=schema),
    "json rows": lambda cell, schema: read_json_rows([{"x": cell}], schema),
    "data frame": lambda cell, schema: read_dataframe(pd.DataFrame({"x": [cell]}), schema),
    "tensor": lambda cell, schema: read_columns({"x": np.array([cell])}, schema),
}


@pytest.mark.parametrize(
    ("training_cells", "cell", "expected"),
    [
        (["1,5", "2,25"], "1.234", 1234),
        (["1,5", "2,25"], "1.234,5", 1234.5),
        (["1.5", "2.25"], "1,234.5", 1234.5),
        (["1.5", "2.25"], "007", 7),
        (["$3.50", "$(2.00)"], "-$1,250.00", -1250),
        (["3 kg", "4.5kg"], 30, 30),
        (["1 year", "2 years"], "3 year", 3),
        (["90 min", "45 min"], "2 h", 120),
        (["12%", "7.5%"], "30 %", 30),
        (["16:03", "09:00"], "6:00 PM", 0.75),
        (["1 days 02:00:00", "0 days 00:10:00"], "-1 days +12:00:00", -0.5),
        (["2024-01", "2023-11"], "Mar 2024", count_days(2024, 3, 1)),
        (["2024-01-31", "2023-11-02"], 1706659200000, count_days(2024, 1, 31)),
        (["01/31/2024", "11/02/2023"], "03/04/2024", count_days(2024, 3, 4)),
        (BIRTH_DATES, "06/15/50", count_days(1950, 6, 15)),
        (["1950-01-31", "1981-11-02"], "15 Jun 50", count_days(1950, 6, 15)),
        (["01/31/26", "06/15/50"], "06/15/50", count_days(2050, 6, 15)),
    ],
)
def test_cell_has_one_value(training_cells, cell, expected):
    schema = store_schema(read(format_csv(training_cells), header=True))
    values = {name: route(cell, schema).get_column("x")[0] for name, route in ROUTES.items()}
    assert values == dict.fromkeys(ROUTES, expected)


@pytest.mark.parametrize(
    ("training_cells", "cell", "message"),
    [
        (["3 kg", "4.5 kg"], "30 lb", "the unit 'lb', and the column has the unit 'kg'"),
        (["0.3", "0.45"], "30%", "the unit '%', and the column has no unit"),
        (["16:03", "09:00"], 600, "has no unit"),
        (["2024-01-31", "2023-11-02"], 1706659200, "is not a date"),
        (["2024-01-31", "2023-11-02"], "01/02/2024", "day or the month first"),
        (["31/01/2024", "02/11/2023"], "01/31/2024", "'01/31/2024' does not fit dmy"),
        (["1.5", "2"], "inf", "not a finite number"),
    ],
)
def test_cell_is_rejected_on_every_route(training_cells, cell, message):
    schema = store_schema(read(format_csv(training_cells), header=True))
    for route in ROUTES.values():
        with pytest.raises(InputError, match=message):
            route(cell, schema)


def test_held_out_table_is_converted_to_the_training_unit():
    schema = store_schema(read(format_csv(["90 min", "45 min"])))
    assert apply_schema(read(format_csv(["2 h", "1 h"])), schema).matrix[:, 0].tolist() == [120, 60]
    with pytest.raises(InputError, match=r"'x' has the unit 'kg'.*'min'"):
        apply_schema(read(format_csv(["2 kg", "1 kg"])), schema)


def test_number_beside_decimal_comma_strings_keeps_its_value():
    schema = store_schema(read(format_csv(["1,5", "2,25"])))
    table = read('[{"x": 1.234}, {"x": "2,5"}]', schema=schema)
    assert table.get_column("x").tolist() == [1.234, 2.5]


@pytest.mark.parametrize("options", [{}, {"date_order": "dmy"}])
def test_date_that_does_not_fit_the_order_is_named(options):
    with pytest.raises(InputError, match=r"Line 3, column 'x': '01/31/2024' does not fit dmy"):
        read(format_csv(["30/01/2024", "01/31/2024", "29/01/2024"]), **options)


def test_zero_among_dates_is_missing():
    table = read(format_csv([*BIRTH_DATES, 0]))
    assert table.get_strings("x")[-1] is None
    assert "Line 17, column 'x': '0' is not a date" in table.warnings[0]


def test_quoted_numbers_are_numbers_and_quoted_labels_stay_strings(jobs):
    rows = [{"x": str(20 + index % 8), "y": str(int(index % 8 > 3))} for index in range(24)]
    assert jobs.add_dataset("main", json.dumps(rows), "json").schema.get_type_name("x") == "number"
    assert jobs.train_model(**LINEAR).predict_rows([[20], ["27"]]).predictions.tolist() == [
        "0",
        "1",
    ]


def test_pandas_epoch_milliseconds_are_dates():
    frame = pd.DataFrame(
        {
            "born": pd.to_datetime(["1969-12-31", "1990-05-01"]),
            "created_at": pd.to_datetime(["2024-01-31 12:00", "2023-02-01 06:01"]),
            "revenue": [1706659200001, 1706659200002],
        }
    )
    table = read(frame.to_json(orient="records"))
    assert list(map(table.schema.get_type_name, table.names)) == ["date", "date", "number"]
    np.testing.assert_allclose(table.matrix, read_dataframe(frame).matrix, rtol=1e-14)


def test_categorical_of_integers_is_a_category_with_integer_labels(jobs):
    frame = pd.DataFrame({"x": [3, 10, 7] * 4, "y": [2, 10, 2] * 4}).astype("category")
    for table in (read_dataframe(frame), read(write_to_bytes(frame.to_parquet))):
        jobs.tables["main"] = table
        assert table.schema.get_type_name("x") == "category"
        model = jobs.train_model(**LINEAR)
        assert model.classes == model.predict_rows([[7], [10]]).predictions.tolist() == [2, 10]


def test_named_pandas_index_is_an_id():
    frame = pd.DataFrame({"account": [5, 5, 9], "x": 1.5}).set_index("account")
    assert read(write_to_bytes(frame.to_parquet)).schema.get_type_name("account") == "id"


def test_bound_among_numbers_is_reported_in_training_and_prediction(jobs):
    jobs.add_dataset("main", format_csv([*np.arange(30) / 4, ">1000", "Ann Lee"]))
    model = jobs.train_model(**LINEAR)
    assert has_warning(model, "'x'", "'>1000'")
    assert not has_warning(model, "Ann Lee")
    for route in ROUTES.values():
        (warning,) = model.predict(route(">1000", model.schema)).warnings
        assert "'x' has '>1000'" in warning


def test_numeric_target_with_many_words_is_rejected(jobs):
    jobs.add_dataset("main", {"x": 1, "y": [*np.arange(30) / 4, *["trace"] * 10]})
    with pytest.raises(InputError, match="'y' holds numbers, and also 'trace'"):
        jobs.check_job()


def test_infinity_in_an_unused_column_is_ignored():
    schema = store_schema(read("x,ratio,y\n1,0.5,0\n2,0.25,1\n"))
    assert read("x,ratio,y\n3,inf,-inf\n", schema=schema).get_column("x") == [3]
    assert read_array([[3, np.inf]], schema).get_column("x") == [3]


def test_matrix_with_an_extra_column_is_rejected():
    schema = store_schema(read("y,x,z\n0,1.5,2\n1,2.5,7\n"), ["x", "z"])
    with pytest.raises(InputError, match="has 3 values, and the model takes 2"):
        read_array(np.ones((1, 3)), schema)
    with pytest.raises(InputError, match="has 3 values, and the model takes 2"):
        read(write_to_bytes(np.save, np.ones((1, 3))), schema=schema)
    assert read("0,1.5,2\n", schema=schema).get_column("x") == [1.5]


@pytest.mark.parametrize(
    ("training_row", "options", "expected"),
    [
        ("0,5,6", {}, [0, 7, 8]),
        ("4,5,0", {}, [7, 8, 0]),
        ("0,5,0", {"first_index": 0}, [0, 7, 8]),
        ("0,5,0", {"first_index": 1}, [7, 8, 0]),
        ("0,5,0", {}, None),
    ],
)
def test_first_libsvm_index_is_inferred_from_training(training_row, options, expected):
    schema = store_schema(read(f"a,b,c,y\n1,2,3,0\n{training_row},1\n"), "abc")
    assert read("0:6 1:7 2:8\n", schema=schema).matrix.tolist() == [[6, 7, 8]]
    assert read("1:6 2:7 3:8\n", schema=schema).matrix.tolist() == [[6, 7, 8]]
    if expected is None:
        with pytest.raises(InputError, match="Set `first_index`"):
            read("1:7 2:8\n", schema=schema)
    else:
        assert read("1:7 2:8\n", schema=schema, **options).matrix.tolist() == [expected]


def test_object_of_scalars_is_a_row_but_not_a_dataset():
    with pytest.raises(InputError, match=r"'url'.*does not fetch URLs"):
        read('{"url": "s3://bucket/table.csv"}')
    assert read('{"x": 2}', schema=Schema(["x"])).matrix.tolist() == [[2]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("city,x\n,\nOslo,1\n,\n", [None, "1", None]),
        (",\nOslo,1\nOslo,2\n", [None, "1", "2"]),
        ("city,x\nOslo,1\n#12,\n---,2\nTotal,3\n", ["1", None, "2", "3"]),
        ("city,x\nOslo,1\n\nRome,2\nSource: the accounts office\n", ["1", "2"]),
        ("city,x\n,\n", [None]),
    ],
)
def test_every_row_to_predict_is_kept(text, expected):
    schema = store_schema(read("city,x,y\nOslo,1,0\nOslo,2,1\n"), ["city", "x"])
    assert read(text, schema=schema).get_strings("x") == expected


def test_first_row_of_formatted_numbers_is_not_a_row_of_units():
    assert read("x,y\n$(1.50),\n$2,1\n$3,0\n$4,1\n").get_strings("x") == ["-1.5", "2", "3", "4"]


def test_blank_line_is_a_row_if_there_is_one_column():
    assert read('x\n1\n\n2\n""\n', schema=Schema(["x"])).get_strings("x") == ["1", None, "2", None]


def test_schema_of_release_0_4_reads_as_it_did():
    stored = {"is_id": False, "unit": "", "date_order": None, "keeps_na": False, "markers": []}
    styles = {
        "born": stored | {"type": "date", "date_order": "mdy"},
        "start": stored | {"type": "category"},
        "embedding": stored | {"type": "text"},
    }
    schema = Schema.from_json(
        {"names": ["wait", *styles], "styles": styles, "format": "parquet", "has_header": True}
        | {"decimal": ".", "target": None, "optional": ["embedding"]}
    )
    row = {"wait": pd.Timedelta("36h"), "born": "06/15/50", "start": "16:03", "embedding": [1, 2]}
    table = read(write_to_bytes(pd.DataFrame([row]).to_parquet), schema=schema)
    expected = [["1.5"], ["2050-06-15"], ["16:03"], ["[1,2]"]]
    assert (list(map(table.get_strings, row)), table.warnings) == (expected, [])


def test_one_cell_does_not_silently_change_the_decimal_separator():
    schema = store_schema(read(format_csv(["1.5", "2.25"])))
    frame = pd.DataFrame({"x": ["1,250", "2,400", "12,50"]})
    for table in (
        read(frame.to_json(orient="records"), schema=schema),
        read(write_to_bytes(frame.to_parquet), schema=schema),
        read_dataframe(frame, schema),
    ):
        assert table.get_column("x").tolist() == [1250, 2400, 12.5]
    for delimited in (frame, frame.assign(y=["0.5", "1.5", "2.5"])):
        content = delimited.to_csv(index=False, sep=";", quoting=1)
        (warning,) = read(content, schema=schema).warnings
        assert "'1,250' are read with the decimal separator ','" in warning
        assert read(content, schema=schema, decimal=",").warnings == []


@pytest.mark.parametrize("first_cell", ["[deleted]", "-"])
def test_first_text_row_to_predict_is_not_a_row_of_units(first_cell):
    schema = store_schema(read("x,y\ngood,1\nbad,0\n"))
    table = read(f"x\n{first_cell}\ngood\nbad\nfine\n", schema=schema)
    assert (table.get_strings("x"), table.warnings) == ([first_cell, "good", "bad", "fine"], [])


def test_first_libsvm_index_is_not_inferred_if_the_last_input_is_optional():
    schema = store_schema(read("a,b,id,y\n0,2,1,0\n4,5,2,1\n"), "ab")
    with pytest.raises(InputError, match="Set `first_index`"):
        read("1:7 2:8\n", schema=schema)


def test_compact_timestamp_is_not_epoch_milliseconds():
    schema = store_schema(read(format_csv(["2024-01-31", "2023-11-02"])))
    with pytest.raises(InputError, match="is not a date"):
        read(format_csv([20240131143000]), schema=schema)


def format_arff(pattern, cells):
    rows = "".join(f"{cell},0\n" for cell in cells)
    return f'@relation r\n@attribute x date "{pattern}"\n@attribute y real\n@data\n{rows}'


def test_date_order_option_overrides_the_arff_format():
    schema = store_schema(read(format_arff("dd/MM/yyyy", ["31/01/2024"])))
    content = format_csv(["03/04/2024"])
    assert read(content, schema=schema).get_strings("x") == ["2024-04-03"]
    assert read(content, schema=schema, date_order="mdy").get_strings("x") == ["2024-03-04"]
    content = format_arff("MM/dd/yyyy", ["03/04/2024"])
    assert read(content, schema=schema).get_strings("x") == ["2024-03-04"]


@pytest.mark.parametrize("separator", ["/", ""])
def test_two_digit_arff_year_is_in_the_century_of_the_column(separator):
    cells = [cell.replace("/", separator) for cell in BIRTH_DATES]
    table = read(format_arff(separator.join(["MM", "dd", "yy"]), cells))
    assert table.get_strings("x")[0] == "1945-06-15"
    assert read_json_rows([{"x": cells[0]}], store_schema(table)).get_strings("x") == ["1945-06-15"]
