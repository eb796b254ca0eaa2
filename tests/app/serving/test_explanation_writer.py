import numpy as np
import pytest
from scipy import sparse

from kernmill_app.serving import csv_writer, explanation_writer
from kernmill_app.serving.json_codec import encode_json
from kernmill_solver.explain.explainer import Explainer
from kernmill_solver.readers import read_array
from tests.solver.explain.helpers import make_sparse_counts
from tests.solver.local_jobs import SINGLE_FIT, LocalJobs, make_frame

X = np.random.default_rng(0).normal(size=(90, 4))
LABELS_THAT_NEED_ESCAPING = np.array(["=1+1", 'a,"b"\n;+é', "c\\"])
TARGETS = {
    "strings": LABELS_THAT_NEED_ESCAPING[np.arange(90) % 3],
    "booleans": X[:, 0] > 0,
    "tiny_floats": X[:, 0] * 1e-7,
    "huge_floats": np.exp(20 * X[:, 0]),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(explanation_writer, "_VALUES_PER_CHUNK", 450)


def assert_chunked_output_matches_unchunked(model, rows, top):
    table = read_array(rows, model.schema)
    explanation = Explainer(model).explain(table, top=top, support_vectors=2 if top else 0)
    document = {
        "model": "m",
        "by": explanation.by,
        "background": explanation.background,
        "units": explanation.units,
        "target_offset": None,
        "warnings": [],
        "explanations": explanation.records(),
    }
    assert b"".join(explanation_writer.iter_json_chunks("m", explanation, 0)) == encode_json(
        document
    )
    expected_csv = b"".join(csv_writer.iter_csv_chunks(explanation.table()))
    assert b"".join(explanation_writer.iter_csv_chunks(explanation, {})) == expected_csv


@pytest.mark.parametrize("target", TARGETS)
def test_chunked_output_matches_unchunked_for_dense_rows(tmp_path, target):
    jobs = LocalJobs(tmp_path)
    jobs.add_dataset("main", make_frame(X, TARGETS[target], prefix='@x,"'))
    model = jobs.train_model(kernels=[{"type": "stump"}], C=1, **SINGLE_FIT)
    for top in (None, 2):
        assert_chunked_output_matches_unchunked(model, X, top)


def test_chunked_output_matches_unchunked_for_sparse_and_empty_rows(tmp_path):
    jobs = LocalJobs(tmp_path)
    rows, _, text = make_sparse_counts(150, 300)
    jobs.add_dataset("main", text, "svm")
    model = jobs.train_model(target="label", kernels=[{"type": "linear"}], C=1, **SINGLE_FIT)
    rows[[0, 5, 6, -1]] = 0
    for top in (None, 3):
        assert_chunked_output_matches_unchunked(model, sparse.csr_array(rows), top)
        assert_chunked_output_matches_unchunked(model, sparse.csr_array(rows[:1]), top)
