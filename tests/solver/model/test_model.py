import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from scipy import sparse

from kernmill import KernelRegressor
from kernmill_solver.common.errors import InputError
from kernmill_solver.kernels.cpu.fingerprints import hash_rows
from kernmill_solver.model.model import Model
from kernmill_solver.tables.matrix import to_dense
from tests.solver.local_jobs import SINGLE_FIT, LocalJobs, make_binary_blobs, make_frame
from tests.solver.model.helpers import edit_model_file, serialize_model

X, Y = make_binary_blobs(90)
MIXED_KERNELS = [{"type": "stump", "columns": "each"}, {"type": "polynomial", "degree": [1, 2]}]
TASKS = {
    "binary": (Y, {"kernels": [{"type": "laplacian"}], "C": 1}),
    "multiclass": (
        np.digitize(X[:, 0], [0, 1]),
        {"kernels": MIXED_KERNELS, "C": 1, "search": {"folds": 2}},
    ),
    "regression": (X[:, 0] * X[:, 1], {"kernels": [{"type": "perceptron"}]}),
    "one_class": (Y, {"task": "one_class"}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    jobs, trained = LocalJobs(tmp_path_factory.mktemp("data")), {}
    for task, (y, fields) in TASKS.items():
        jobs.add_dataset("main", make_frame(X, y, shade=np.resize(["dark", "light", "mid"], 90)))
        trained[task] = jobs.train_model(**fields)
    return trained


ROWS = [[*row, "dark"] for row in make_binary_blobs(7, seed=1)[0].tolist()]


@pytest.mark.parametrize("task", TASKS)
def test_reloaded_model_has_same_metadata_and_predictions(models, task):
    model = models[task]
    loaded = Model.load(io.BytesIO(serialize_model(model)))
    assert loaded.describe() == model.describe()
    assert loaded.kernel_weights() == model.kernel_weights()
    assert loaded.out_of_fold() == model.out_of_fold()
    for before, after in zip(model.predict_rows(ROWS), loaded.predict_rows(ROWS), strict=True):
        assert np.array_equal(before, after)


@pytest.mark.parametrize("task", TASKS)
def test_single_row_scores_match_batch_scores(models, task):
    individual_scores = np.concatenate([models[task].predict_rows([row]).scores for row in ROWS])
    assert individual_scores == pytest.approx(models[task].predict_rows(ROWS).scores, abs=1e-5)


def test_overflowing_score_is_rejected(tmp_path):
    jobs = LocalJobs(tmp_path)
    jobs.add_dataset("main", make_frame(X, Y))
    model = jobs.train_model(kernels=[{"type": "polynomial", "degree": 5}], C=1, **SINGLE_FIT)
    with pytest.raises(InputError, match="overflows"):
        model.predict_rows([[1e90] * 4])


def test_reordered_extra_and_missing_columns(models):
    model = models["binary"]
    row = dict(zip(model.columns, ROWS[0], strict=True))
    expected = model.predict_rows(ROWS[:1])
    shuffled = model.predict_rows([dict(reversed(row.items()))])
    extra = model.predict_rows([row | {"surplus": 1}])
    assert shuffled.scores == extra.scores == pytest.approx(expected.scores)
    assert (shuffled.warnings, "surplus" in extra.warnings[0]) == ([], True)
    del row["x2"]
    with pytest.raises(InputError, match="x2"):
        model.predict_rows([row])


@pytest.mark.parametrize(
    "edit",
    [
        lambda header, arrays: header.update(format="other"),
        lambda header, arrays: header.update(format_version=4),
        lambda header, arrays: header.pop("spec"),
        lambda header, arrays: header["labels"].pop(),
        lambda header, arrays: header["labels"].append(7),
        lambda header, arrays: header.update(slope=-1),
        lambda header, arrays: header["spec"].update(task="regression"),
        lambda header, arrays: header["spec"].update(kernels=None),
        lambda header, arrays: header.update(grams={"g": ["absent"]}),
        lambda header, arrays: header["schema"]["optional"].append(None),
        lambda header, arrays: arrays["machine/source_columns"].fill(10**6),
        lambda header, arrays: arrays["machine/coefficients_columns"].fill(-1),
        lambda header, arrays: arrays["catalog/request"].fill(9),
        lambda header, arrays: arrays["catalog/weight"].fill(np.nan),
        lambda header, arrays: arrays["out_of_fold/predicted"].fill(9),
        lambda header, arrays: arrays.update(row_hashes=np.array([print], object)),
    ],
)
def test_inconsistent_file_is_rejected(models, edit):
    with pytest.raises(InputError) as caught:
        Model.load(edit_model_file(serialize_model(models["multiclass"]), edit))
    assert caught.value.code == "invalid_model"


def test_file_without_any_one_array_is_rejected_or_predicts_identically(models):
    content = serialize_model(models["multiclass"])
    expected = models["multiclass"].predict_rows(ROWS).scores
    for name in set(np.load(io.BytesIO(content))) - {"header"}:
        try:
            model = Model.load(
                edit_model_file(content, lambda _, arrays, name=name: arrays.pop(name))
            )
        except InputError:
            continue
        assert np.array_equal(model.predict_rows(ROWS).scores, expected), name


def test_corrupt_files_and_zip_bombs_are_rejected(models):
    content, zip_bomb = serialize_model(models["binary"]), io.BytesIO()
    with zipfile.ZipFile(zip_bomb, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.npy", bytes(10**7))
    flipped = content[:500] + bytes([content[500] ^ 1]) + content[501:]
    for invalid_content in (b"", b"a,b\n1,2\n", content[:-100], flipped, zip_bomb.getvalue()):
        with pytest.raises(InputError, match="not a usable Kernmill model"):
            Model.load(io.BytesIO(invalid_content))


@pytest.mark.parametrize("share_of_ones", [None, 0.4, 0.02])
def test_sample_is_restored_without_storing_support_vectors_twice(share_of_ones):
    values = np.random.default_rng(0).random((150, 2_000))
    values = values if share_of_ones is None else 1.0 * (values < share_of_ones)
    rows = sparse.csr_array(values) if share_of_ones == 0.02 else values
    fitted = KernelRegressor("linear", C=1, epsilon=0.3, scale="none")
    model = fitted.fit(rows, np.linspace(-1, 1, 150), weight=np.arange(150) % 9).model_
    content, data = serialize_model(model), model.explanation_data
    is_support = np.isin(data.sample_row_numbers, data.support_row_numbers)
    assert 0 < is_support.sum() < len(is_support)
    arrays = np.load(io.BytesIO(content))
    stored_rows = arrays.get("evidence/sample", arrays.get("evidence/sample_starts", [0])[1:])
    assert len(stored_rows) == (~is_support).sum()
    loaded = Model.load(io.BytesIO(serialize_model(Model.load(io.BytesIO(content)))))
    assert sparse.issparse(loaded.explanation_data.sample) == sparse.issparse(data.sample)
    assert np.array_equal(
        to_dense(loaded.explanation_data.sample), values[data.sample_row_numbers - 1]
    )


def test_large_kernel_bank_is_listed_in_slices(tmp_path):
    jobs = LocalJobs(tmp_path)
    jobs.add_dataset("main", make_frame(X[:30], Y[:30]))
    kernels = [
        {"type": "gaussian", "columns": "each", "gamma": np.geomspace(0.01, 10, 500).tolist()}
    ]
    model = Model.load(
        io.BytesIO(serialize_model(jobs.train_model(kernels=kernels, C=1, **SINGLE_FIT)))
    )
    entries = model.kernel_weights()
    assert len({entry["name"] for entry in entries}) == model.n_kernels == 2_000
    assert model.kernel_weights(10, 12) == entries[10:12]


def test_row_hashes_are_distinct_and_independent_of_storage():
    rows = np.unique(np.random.default_rng(0).integers(-1, 2, (20_000, 12)), axis=0).astype(float)
    hashes = hash_rows(rows)
    assert len(set(hashes)) == len(rows)
    assert np.array_equal(hashes, hash_rows(sparse.csr_array(rows)))
    assert np.array_equal(hashes, hash_rows(np.where(rows == 0, -0.0, rows)))


def test_model_does_not_import_scikit_learn():
    code = "import sys, kernmill_solver.model.model; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_model_does_not_import_explanations_or_onnx():
    code = (
        "import sys, kernmill_solver.model.model; "
        "prefixes = ('kernmill_solver.explain', 'onnx'); "
        "sys.exit(any(name.startswith(prefixes) for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_strategy_is_stored_and_described_and_optional(models):
    def set_strategy(header, _):
        header["solution"]["strategy"] = "decomposition"

    content = serialize_model(models["binary"])
    resaved = serialize_model(Model.load(edit_model_file(content, set_strategy)))
    assert Model.load(io.BytesIO(resaved)).describe()["solution"]["strategy"] == "decomposition"
    older_file = edit_model_file(content, lambda header, _: header["solution"].pop("strategy"))
    assert Model.load(older_file).describe()["solution"]["strategy"] is None
