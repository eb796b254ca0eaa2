import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.spec import JobSpec, parse_spec

FULL = {
    "dataset": "main",
    "target": "y",
    "id": "key",
    "kernels": [
        {"type": "rbf", "gamma": [0.1, "scale"], "columns": "left"},
        {"type": "polynomial", "degree": [1, 2, 3], "coef0": [0, 1]},
        {"type": "precomputed", "dataset": "gram"},
    ],
    "views": {"left": ["a", "b"], "right": "other", "both": {"dataset": "other", "columns": ["c"]}},
    "evaluate": {"dataset": "test"},
    "promote": {"alias": "live", "dataset": "test"},
    "class_weight": {"yes": 3},
    "tags": {"commit": "abc"},
}


def test_a_spec_survives_json():
    spec = parse_spec(FULL)
    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec


def test_every_dataset_is_listed_once():
    spec = parse_spec(FULL)
    assert spec.list_training_dataset_ids() == ["main", "other", "gram"]
    assert spec.list_dataset_ids() == ["main", "other", "gram", "test"]


def test_lists_multiply_and_defaults_resolve():
    radial, polynomial, _ = parse_spec(FULL).kernels
    assert (radial.variant_count, polynomial.variant_count) == (2, 6)
    assert radial.to_resolved_json() == {
        "type": "gaussian",
        "columns": "left",
        "gamma": [0.1, "scale"],
    }
    assert polynomial.to_resolved_json()["gamma"] == "scale"


@pytest.mark.parametrize(
    ("fields", "culprit"),
    [
        ({"c": 1}, "c"),
        ({"C": 0}, "C"),
        ({"C": "1"}, "C"),
        ({"C": True}, "C"),
        ({"C": float("nan")}, "C"),
        ({"nu": float("nan")}, "nu"),
        ({"p": 0.5}, "p"),
        ({"p": 1, "solver": "smo"}, "solver"),
        ({"seed": 2**32}, "seed"),
        ({"target": "a\0"}, "target"),
        ({"target": "\ud800"}, "target"),
        ({"kernels": []}, "kernels"),
        ({"kernels": [{"type": "sigmoid"}]}, "kernels[0].type"),
        ({"kernels": [{"type": "stump", "gamma": 1}]}, "kernels[0]"),
        ({"kernels": [{"type": "rbf", "gamma": [1, -1]}]}, "kernels[0].gamma"),
        ({"kernels": [{"type": "rbf", "columns": "age"}]}, "kernels[0].columns"),
        ({"kernels": [{"type": "rbf", "scales": {"age": -1}}]}, "kernels[0].scales"),
        ({"kernels": [{"type": "precomputed", "scales": {}}]}, "kernels[0]"),
        ({"kernels": [{"type": "chi2", "scales": "learned"}]}, "kernels[0]"),
        ({"kernels": [{"type": "rbf", "scales": "learned", "gamma": [1, 2]}]}, "kernels[0]"),
        ({"kernels": [{"type": "stump", "scales": "learned", "columns": "each"}]}, "kernels[0]"),
        ({"kernels": [{"type": "stump", "weight": 2}, {"type": "rbf"}]}, "kernels[1].weight"),
        ({"kernels": [{"type": "stump", "weight": 2}], "rho": 1}, "rho"),
        ({"kernels": [{"type": "stump", "weight": 2}], "search": {"p": [2]}}, "search.p"),
        ({"kernels": [{"type": "stump"}], "normalize": "trace"}, "normalize"),
        ({"kernels": [{"type": "stump"}], "search": {"gamma": [1]}}, "search.gamma"),
        ({"C": 1, "search": {"C": [1, 2]}}, "search.C"),
        ({"search": {"metric": "f2"}}, "search.metric"),
        ({"views": {"more": "other"}}, "id"),
        ({"views": {"all": ["a"]}}, "views.all"),
        ({"evaluate": "holdout"}, "evaluate"),
        ({"evaluate": "none", "compare": ["adaboost"]}, "compare"),
        ({"class_weight": {"a": -1}}, "class_weight"),
    ],
)
def test_a_bad_field_is_named(fields, culprit):
    with pytest.raises(InputError) as caught:
        parse_spec({"dataset": "d", **fields})
    assert caught.value.field == culprit
    assert str(caught.value).startswith(f"{culprit}: ")
