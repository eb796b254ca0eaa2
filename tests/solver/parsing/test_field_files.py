"""Small files that were once misread, each with the value that a user expects."""

from pathlib import Path

import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.readers import read_table
from tests.solver.local_jobs import SINGLE_FIT, has_warning

DIRECTORY = Path(__file__).with_name("field")


@pytest.fixture
def train(jobs):
    def train_on_file(name, **fields):
        jobs.tables["main"] = read_table(DIRECTORY / name)
        return jobs.train_model(kernels=[{"type": "linear"}], C=1e4, **SINGLE_FIT, **fields)

    return train_on_file


def predict_file(model, name):
    return model.predict(read_table(DIRECTORY / name, schema=model.schema)).predictions.tolist()


@pytest.mark.parametrize(
    ("training_name", "prediction_name", "expected"),
    [
        ("percent-workbook.train.xlsx", "percent-workbook.predict.csv", [39.5]),
        ("two-digit-years.train.csv", "two-digit-years.predict.csv", [75.5]),
        ("empty-row.train.csv", "empty-row.predict.csv", [1, 0, -1]),
    ],
)
def test_file_is_predicted_as_expected(train, training_name, prediction_name, expected):
    model = train(training_name, epsilon=0.001)
    assert predict_file(model, prediction_name) == pytest.approx(expected, abs=0.5)


def test_duration_requires_its_unit(train):
    model = train("duration-unit.train.parquet", epsilon=0.001)
    with pytest.raises(InputError, match="'600000' has no unit, and the column holds durations"):
        predict_file(model, "duration-unit.predict.json")
    rows = [[cell, 0] for cell in ("600000 ms", "10 minutes", "00:10:00", "PT10M")]
    assert model.predict_rows(rows).predictions == pytest.approx(600.5, abs=0.1)


def test_json_row_may_have_the_training_spelling(train):
    model = train("json-spelling.train.csv", epsilon=0.001)
    prediction = model.predict_rows([{"amount": "$1,250.00", "x": 0}])
    assert prediction.predictions == pytest.approx(1250, abs=0.1)


def test_pandas_index_is_not_an_input(train):
    assert train("pandas-index.train.parquet").predict_rows([{"x": 0.5}]).warnings == []


def test_censored_target_is_regression_with_a_warning(train):
    model = train("censored-target.train.csv")
    assert model.task == "regression"
    assert has_warning(model, "'y'", "'<0.40'")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("time-columns.train.csv", [(14 + 43 / 60) / 24, 1 + (14 + 43 / 60) / 24, 1]),
        ("unit-spellings.train.csv", [243.54, 243.5, 243.54, 2, 1]),
    ],
)
def test_every_column_is_a_number(name, expected):
    table = read_table(DIRECTORY / name)
    assert set(map(table.schema.get_type_name, table.names)) == {"number"}
    assert table.matrix[1] == pytest.approx(expected)
    assert table.warnings == []
