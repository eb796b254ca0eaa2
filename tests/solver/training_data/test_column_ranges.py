import numpy as np
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.readers import read_columns
from kernmill_solver.spec import parse_spec
from kernmill_solver.training_data.column_ranges import expand_column_ranges
from kernmill_solver.training_data.resolved_job import resolve_job

RNG = np.random.default_rng(0)
IDS = [f"p{row}" for row in range(40)]
TABLES = {
    "main": read_columns(
        {
            "a": RNG.normal(size=40),
            "key": IDS,
            "y": np.arange(40) % 2,
            **{name: RNG.normal(size=40) for name in ("b", "size..cm.", "c", "d")},
        }
    ),
    "extra": read_columns({"key": IDS, **{name: RNG.normal(size=40) for name in "efg"}}),
}


def make_spec(**fields):
    return parse_spec({"dataset": "main", "target": "y", **fields})


def test_range_and_explicit_names_train_same_model():
    def describe_model(columns):
        kernels = [{"type": "gaussian", "columns": "left"}, {"type": "linear", "columns": columns}]
        spec = make_spec(views={"left": columns}, kernels=kernels, C=1, evaluate="none")
        return train_model(spec, TABLES.__getitem__).describe()

    actual, expected = describe_model(["a..c"]), describe_model(["a", "b", "size..cm.", "c"])
    assert actual["spec"] == expected["spec"]
    assert actual["solution"]["objective"] == expected["solution"]["objective"]


def test_ranges_expand_in_joined_views_ignore_and_names_with_dots():
    views = {
        "one": ["size..cm."],
        "two": ["size..cm...d"],
        "joined": {"dataset": "extra", "columns": ["f..g"]},
    }
    job = resolve_job(make_spec(views=views, id="key", ignore=["a..b"]), TABLES.__getitem__)
    assert job.views == {"one": ["size..cm."], "two": ["size..cm.", "c", "d"], "joined": ["f", "g"]}
    assert job.feature_names == ["size..cm.", "c", "d", "f", "g"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [("c..a", "Swap"), ("a..z", "no column .z."), ("z..a", "no column"), ("key..y", "to learn")],
)
def test_invalid_range_is_rejected(columns, message):
    with pytest.raises(InputError, match=message) as error:
        resolve_job(make_spec(views={"v": [columns]}), TABLES.__getitem__)
    assert error.value.field == "views.v"


def test_total_number_of_expanded_names_is_limited():
    spec = make_spec(views={name: ["a..d"] for name in "uvw"})  # 7 names in each view.
    assert expand_column_ranges(spec, TABLES.__getitem__, max_names=21).views["w"].columns[0] == "a"
    with pytest.raises(InputError, match="too many columns"):
        expand_column_ranges(spec, TABLES.__getitem__, max_names=20)
