import numpy as np
import pandas as pd
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.training_data.resolved_job import resolve_job
from tests.solver.local_jobs import SINGLE_FIT, has_warning, make_binary_blobs, make_frame

VIEWS = {"id": "key", "views": {"b": {"dataset": "b"}, "c": {"dataset": "c"}}}
KEYS = [f"k{row}" for row in range(90)]


def add_views(jobs, X, y, prefixes="abc"):
    """Split the columns of `X` over three datasets, each in a different row order."""
    jobs.add_dataset("main", make_frame(X[:, :2], y, prefixes[0], key=KEYS))
    jobs.add_dataset(
        "b", make_frame(X[:, 2:4], None, prefixes[1], key=KEYS).sample(frac=1, random_state=1)
    )
    jobs.add_dataset(
        "c", make_frame(X[:, 4:], None, prefixes[2], key=KEYS).sample(frac=1, random_state=2)
    )


@pytest.mark.parametrize(
    ("prefixes", "names"),
    [
        ("abc", ["a0", "a1", "b0", "b1", "c0", "c1"]),
        ("xxx", ["x0", "x1", "b.x0", "b.x1", "c.x0", "c.x1"]),
    ],
)
def test_views_joined_by_id_match_single_table(jobs, prefixes, names):
    X, y = make_binary_blobs(90, 6)
    add_views(jobs, X, y, prefixes)
    kernels = [{"type": "gaussian", "columns": columns} for columns in (names[:2], "b", "c")]
    model = jobs.train_model(kernels=kernels, C=1, **VIEWS, **SINGLE_FIT)
    jobs.add_dataset("main", make_frame(X, y))
    kernels = [{"type": "gaussian", "columns": [f"x{j}", f"x{j + 1}"]} for j in (0, 2, 4)]
    expected = jobs.train_model(kernels=kernels, C=1, **SINGLE_FIT).predict_array(X).scores
    rows = [dict(zip(names, row, strict=True)) for row in X.tolist()]
    assert model.predict_rows(rows).scores == pytest.approx(expected, abs=1e-6)


def test_default_kernels_give_each_informative_view_a_weight(jobs):
    X, y = make_binary_blobs(90, 6, separation=0)
    X[:, [0, 2]] += np.outer(y == "yes", [2, 3])
    add_views(jobs, X, y)
    entries = jobs.train_model(**VIEWS, **SINGLE_FIT).kernel_weights()
    assert entries[0]["columns"] == "b"
    assert {str(entry["columns"]) for entry in entries} == {"b", "['a0', 'a1']"}


def test_holdout_joins_views_by_id(jobs):
    X, y = make_binary_blobs(90, 6, separation=6)
    add_views(jobs, X, y)
    main = make_frame(X[:, :2], y, "a", key=KEYS)
    jobs.add_dataset("main", main[:60])
    jobs.add_dataset("test", main[60:])
    model = jobs.train_model(
        kernels=[{"type": "linear"}], C=1, evaluate={"dataset": "test"}, **VIEWS
    )
    assert model.describe()["metrics"]["value"] > 0.95


@pytest.mark.parametrize("suffix", ["csv", "libsvm"])
def test_ids_that_a_view_lacks_get_empty_rows(jobs, suffix):
    X, y = make_binary_blobs(90, 6, separation=6)
    main = make_frame(X[:, :2], y, "a", label=range(90))
    jobs.add_dataset("main", main[:60])
    jobs.add_dataset("test", main[60:])
    present = [row for row in range(90) if row % 10]
    view = make_frame(X[:, 2:], None, "b", label=range(90)).iloc[present]
    if suffix == "libsvm":
        view = "".join(f"{row} {1 + row % 40}:1\n" for row in present)
    jobs.add_dataset("b", view, suffix)
    fields = {"id": "label", "views": {"b": {"dataset": "b"}}, "kernels": [{"type": "linear"}]}
    job = resolve_job(jobs.build_spec(**fields), jobs.load_table)
    cells = job.data.table.get_columns(job.views["b"])
    is_empty = np.isnan(cells).all(axis=1) if suffix == "csv" else ~cells.any(axis=1)
    assert np.flatnonzero(is_empty).tolist() == list(range(0, 60, 10))
    model = jobs.train_model(C=1, evaluate={"dataset": "test"}, **fields)
    assert has_warning(model, "view 'b' has no row for 6 of the 60 ids")
    assert has_warning(model, "Held-out data: The view 'b' has no row for 3 of the 30 ids")
    assert model.metadata.metrics["rows"] == 30 and model.metadata.metrics["value"] > 0.85


@pytest.mark.parametrize(
    ("defect", "message"),
    [("no match", "no row for 90 of the ids"), ("duplicate", "'k7'.*more than once")],
)
def test_view_with_no_matching_id_or_a_duplicate_is_rejected(jobs, defect, message):
    X, y = make_binary_blobs(90, 6)
    add_views(jobs, X, y)
    view = make_frame(X[:, 4:], None, "c", key=KEYS)
    is_duplicate = defect == "duplicate"
    jobs.add_dataset(
        "c", pd.concat([view, view[7:8]]) if is_duplicate else view.assign(key=range(90))
    )
    with pytest.raises(InputError, match=message):
        jobs.check_job(**VIEWS)
