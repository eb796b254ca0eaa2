import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from kernmill_solver.common.errors import InputError
from tests.solver.local_jobs import make_binary_blobs, make_frame

PRECOMPUTED = [{"type": "precomputed", "dataset": "gram"}]


def test_shuffled_gram_matrix_matches_kernel_formula(jobs):
    X, y = make_binary_blobs(90)
    X_test, _ = make_binary_blobs(10, seed=1)
    keys = [f"k{row}" for row in range(90)]
    jobs.add_dataset("main", make_frame(X, y))
    fields = {"C": 1, "tolerance": 1e-7, "scale": "none"}
    reference = jobs.train_model(kernels=[{"type": "laplacian", "gamma": 0.3}], **fields)
    jobs.add_dataset("main", pd.DataFrame({"key": keys, "y": y}))
    rows, columns = (np.random.default_rng(seed).permutation(90) for seed in (0, 1))
    gram = pd.DataFrame(np.exp(-0.3 * cdist(X, X, "cityblock")), columns=keys)
    jobs.add_dataset("gram", gram.iloc[:, columns].assign(key=keys).iloc[rows])
    model = jobs.train_model(kernels=PRECOMPUTED, id="key", **fields)
    assert model.out_of_fold()["score"] == pytest.approx(reference.out_of_fold()["score"], abs=5e-3)
    test_gram = pd.DataFrame(np.exp(-0.3 * cdist(X_test, X, "cityblock")), columns=keys)
    scores = model.predict_rows(test_gram.to_dict("records")).scores
    assert scores == pytest.approx(reference.predict_array(X_test).scores, abs=5e-3)


def test_gram_matrix_combines_with_formula_kernels(jobs):
    X, y = make_binary_blobs(90, separation=5)
    jobs.add_dataset("main", make_frame(np.random.default_rng(1).normal(size=(90, 2)), y))
    jobs.add_dataset("gram", X @ X.T, header=False)
    model = jobs.train_model(kernels=[{"type": "gaussian"}, *PRECOMPUTED], C=1)
    assert model.kernel_weights()[0]["type"] == "precomputed"
    assert model.describe()["metrics"]["value"] > 0.9


def test_libsvm_precomputed_rows_are_matched_by_serial_number(jobs):
    X, y = make_binary_blobs(40, separation=6)
    lines = [
        f"{int(y[row] == 'yes')} 0:{row + 1} "
        + " ".join(f"{column + 1}:{value}" for column, value in enumerate(X @ X[row]))
        for row in np.random.default_rng(0).permutation(40)
    ]
    table = jobs.add_dataset("main", "\n".join(lines), "libsvm")
    model = jobs.train_model(target=None, kernels=[{"type": "precomputed"}])
    assert model.describe()["metrics"]["value"] > 0.9
    assert model.predict(table).predictions.tolist() == [int(line[0]) for line in lines]


@pytest.mark.parametrize(
    ("make_matrix", "message"),
    [
        (lambda X: cdist(X, X), "looks like a distance"),
        (lambda X: (X @ X.T)[:, :-1], "square"),
        (lambda X: (X @ X.T)[:-1, :-1], "39 rows"),
        (lambda X: X @ X.T + np.tri(40), "not symmetric"),
        (lambda X: np.cos(3 * X @ X.T), "not positive"),
        (lambda X: np.where(np.eye(40, k=3), np.nan, X @ X.T), "missing"),
    ],
)
def test_invalid_gram_matrix_is_rejected(jobs, make_matrix, message):
    X, y = make_binary_blobs(40)
    jobs.add_dataset("main", make_frame(X, y))
    jobs.add_dataset("gram", make_frame(make_matrix(X), prefix="g"))
    with pytest.raises(InputError, match=message) as error:
        jobs.check_job(kernels=PRECOMPUTED)
    assert error.value.field == "kernels[0].dataset"


def test_negated_distances_and_rounded_values_are_accepted(jobs):
    X, y = make_binary_blobs(40, separation=6)
    jobs.add_dataset("main", make_frame(X, y))
    for matrix in (-cdist(X, X), np.round(X @ X.T, 3)):
        jobs.add_dataset("gram", make_frame(matrix, prefix="g"))
        assert jobs.train_model(kernels=PRECOMPUTED, C=1).describe()["metrics"]["value"] > 0.9
