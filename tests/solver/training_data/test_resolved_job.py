import numpy as np
import pytest

from tests.solver.local_jobs import SINGLE_FIT, has_warning, make_binary_blobs, make_frame

LINEAR = {"kernels": [{"type": "linear"}], "C": 1, **SINGLE_FIT}


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        (["b", "a"], "classification", ["a", "b"]),
        ([10, -1, 2], "classification", [-1, 2, 10]),
        (["2.000", "4.000"], "classification", [2, 4]),
        ([0.5, 1], "regression", None),
        (np.random.default_rng(0).permutation(101) * 3, "regression", None),
    ],
)
def test_task_is_inferred_from_target(jobs, values, task, classes):
    jobs.add_dataset("main", make_frame(make_binary_blobs(202)[0], np.resize(values, 202)))
    description = jobs.train_model(**LINEAR).describe()
    assert (description["task"], repr(description["classes"])) == (task, repr(classes))


def test_categories_missing_values_and_text_need_no_spec(jobs):
    X, y = make_binary_blobs(200, separation=0)
    X[::7, 0] = np.nan
    color = np.where((y == "yes") ^ (np.arange(200) % 10 == 0), "red", "blue")
    notes = [f"free text about row {row}, which differs each time" for row in range(200)]
    jobs.add_dataset("main", make_frame(X, y, color=color, notes=notes))
    model = jobs.train_model(**LINEAR)
    assert has_warning(model, "'notes'")
    rows = [[None, 0, 0, 0, level, "new"] for level in ("red", "blue", "teal")]
    prediction = model.predict_rows(rows)
    assert prediction.predictions.tolist()[:2] == ["yes", "no"]
    assert any("teal" in warning for warning in prediction.warnings)


def test_parameter_of_another_task_is_ignored_with_warning(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    model = jobs.train_model(nu=0.5, **LINEAR)
    assert model.describe()["spec"]["nu"] is None
    assert has_warning(model, "`nu`")


@pytest.mark.parametrize(("scale", "expected"), [("auto", True), ("none", False)])
def test_linear_one_class_model_warns_of_scaling(jobs, scale, expected):
    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    assert (
        has_warning(jobs.train_model(task="one_class", scale=scale, **LINEAR), "origin") == expected
    )
