import numpy as np
import pytest

from kernmill_solver.common.errors import InputError
from tests.solver.local_jobs import make_binary_blobs, make_frame


@pytest.fixture(autouse=True)
def datasets(jobs):
    rows = np.arange(300)
    columns = {
        "rating": rows * 7 % 20,
        "same": 1,
        "rare": (rows == 0).astype(int),
        "key": [f"k{row}" for row in rows],
    }
    data = make_frame(*make_binary_blobs(300), **columns)
    jobs.add_dataset("main", data)
    jobs.add_dataset("overlap", data[:50])
    jobs.add_dataset("narrow", data.drop(columns=["x1", "key"]))


@pytest.mark.parametrize(
    ("fields", "expected_field", "expected_text"),
    [
        ({"target": None}, "target", "name the column"),
        ({"target": "ratng"}, "target", "Did you mean 'rating'"),
        ({"target": "rating"}, "task", "20 distinct integer values"),
        ({"target": "same"}, "target", "only one"),
        ({"target": "key"}, "target", "300 classes"),
        ({"task": "regression"}, "target", "numbers"),
        ({"task": "one_class", "search": {"C": [1]}}, "search", "one_class"),
        ({"target": "x0", "class_weight": "balanced"}, "class_weight", "regression"),
        ({"class_weight": {"maybe": 2}}, "class_weight", "'maybe'"),
        ({"weight": "x0"}, "weight", "negative"),
        ({"weight": "y"}, "weight", "already"),
        ({"group": "same"}, "group", "two groups"),
        ({"ignore": ["x9"]}, "ignore", "'x9'"),
        ({"ignore": ["x0", "x1", "x2", "x3", "rating", "same", "rare"]}, "dataset", "no column"),
        ({"views": {"v": ["x0", "y"]}}, "views.v", "'y'"),
        ({"kernels": [{"type": "linear", "columns": ["z"]}]}, "kernels[0].columns", "'z'"),
        ({"kernels": [{"type": "linear"}, {"type": "chi2"}]}, "kernels[1]", "negative"),
        (
            {"kernels": [{"type": "polynomial", "gamma": [1] * 9999, "coef0": [1] * 999}]},
            "kernels",
            "limit",
        ),
        ({"normalize": "trace"}, "normalize", "variance"),
        ({"search": {"metric": "rmse"}}, "search.metric", "regression"),
        ({"target": "rare", "search": {"metric": "roc_auc"}}, "search.metric", "one of the"),
        ({"search": {"metric": "log_loss"}, "probability": False}, "search.metric", "probabil"),
        ({"evaluate": {"dataset": "main"}}, "evaluate.dataset", "trains on"),
        ({"evaluate": {"dataset": "narrow"}}, "evaluate.dataset", "x1"),
        ({"id": "key", "promote": {"alias": "a", "dataset": "overlap"}}, "promote.dataset", "'k0'"),
        ({"promote": {"alias": "a", "dataset": "overlap", "metric": "r2"}}, "promote.metric", "r2"),
    ],
)
def test_spec_that_mismatches_data_is_rejected(jobs, fields, expected_field, expected_text):
    with pytest.raises(InputError) as error:
        jobs.check_job(**fields)
    assert error.value.field == expected_field
    assert expected_text in str(error.value)
