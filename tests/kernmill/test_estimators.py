import doctest
import inspect
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

from kernmill.estimators import KernelClassifier, KernelOneClass, KernelRegressor
from kernmill_solver.model.model import Model
from kernmill_solver.spec import JobSpec
from tests.solver.local_jobs import make_binary_blobs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        # The full search passes too, but takes a minute over the roughly 100 fits of the checks.
        KernelClassifier("perceptron", search={"folds": 2}),
        KernelRegressor("perceptron", search={"folds": 2}),
        KernelOneClass(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, sparse.coo_matrix])
def test_objective_matches_libsvm(convert):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 40)) * (rng.random((200, 40)) < 0.1)
    y, weights = np.where(X.sum(axis=1) > 0, 3, -7), rng.uniform(0.5, 2, 200)
    kernel = {"type": "rbf", "gamma": np.float64(0.1)}
    estimator = KernelClassifier(kernel, C=2, scale="none", class_weight={3: 2}, probability=False)
    estimator.fit(convert(X), y, weight=weights)
    reference = SVC(C=2, gamma=0.1, class_weight={3: 2}, tol=1e-6).fit(X, y, weights)
    beta = reference.dual_coef_[0]
    quadratic = beta @ (
        reference.decision_function(reference.support_vectors_) - reference.intercept_
    )
    assert estimator.objective_ == pytest.approx(np.abs(beta).sum() - quadratic / 2, rel=1e-4)
    assert estimator.duality_gap_ <= 1e-4
    assert estimator.classes_.tolist() == [-7, 3]
    assert not hasattr(estimator, "predict_proba")


def test_frame_with_categories_and_missing_values_saves_as_model_file(tmp_path):
    X, y = make_binary_blobs(separation=0)
    data = pd.DataFrame({"size": X[:, 0], "shade": np.where(y == "yes", "dark", "light")})
    data.loc[::5, "size"] = np.nan
    fitted = KernelClassifier("linear", C=1).fit(data, y)
    assert fitted.score(data, y) == 1
    with (tmp_path / "model").open("w+b") as file:
        fitted.model_.save(file)
        rows = [{"size": None, "shade": "dark"}]
        assert Model.load(file).predict_rows(rows).predictions.tolist() == ["yes"]


def test_scikit_learn_splits_gram_matrix_and_searches_parameters():
    X, y = load_wine(return_X_y=True)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    fixed = {"C": 0.1, "scale": "none", "probability": False}
    from_gram = cross_val_score(KernelClassifier("precomputed", **fixed), X @ X.T, y)
    assert from_gram == pytest.approx(cross_val_score(KernelClassifier("linear", **fixed), X, y))
    search = GridSearchCV(KernelRegressor("stump"), {"C": np.array([1e-6, 1])}).fit(
        X[:, 1:], X[:, 0]
    )
    assert search.best_params_ == {"C": 1}


@pytest.mark.parametrize("estimator_class", [KernelClassifier, KernelRegressor])
def test_default_parameters_learn_kernels_and_resolved_parameters_refit(estimator_class):
    X, labels = make_binary_blobs(40, n_features=2)
    y = labels if estimator_class is KernelClassifier else np.exp(2 * X[:, 0])
    fitted = estimator_class(centers=20, search={"folds": 2}).fit(X, y)
    assert any(row["scales"] for row in fitted.leaderboard_)
    refitted = estimator_class(**{name: fitted.spec_[name] for name in fitted.get_params()})
    assert refitted.fit(X, y).objective_ == pytest.approx(fitted.objective_, rel=1e-9)


def test_parameters_cover_the_spec_fields():
    estimators = [KernelClassifier(), KernelRegressor(), KernelOneClass()]
    parameters = {name for estimator in estimators for name in estimator.get_params()}
    data_fields = {"dataset", "target", "task", "weight", "group", "id", "promote"}
    assert parameters == set(JobSpec.model_fields) - data_fields


def test_groups_are_not_split_across_folds():
    X, y = make_binary_blobs()
    groups = np.array(list("abcdefghij")).repeat(15)
    fitted = KernelClassifier("stump", C=1, evaluate="cv").fit(X, y, groups=groups)
    folds = np.reshape(fitted.model_.out_of_fold()["fold"], (10, 15))
    assert (folds == folds[:, :1]).all()


def test_documented_example_runs(capsys):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "proline" in capsys.readouterr().out


@pytest.mark.parametrize(
    "kernels", ["gaussian", "stump", "linear", "chi2", ["perceptron", "laplacian"]], ids=str
)
def test_unscaled_input_is_neither_mutated_nor_referenced(kernels):
    X = np.random.default_rng(0).random((60, 4))
    provided, y = X.copy(), X[:, 0] > 0.5
    options = {"C": 1, "scale": "none", "evaluate": "cv", "importance": True}
    fitted = KernelClassifier(kernels, **options).fit(provided, y)
    scores = fitted.decision_function(provided)
    fitted.explain(provided, support_vectors=2)
    assert np.array_equal(provided, X)
    fitted.model_.save(before := io.BytesIO())
    provided[:] = 7
    fitted.model_.save(after := io.BytesIO())
    assert after.getvalue() == before.getvalue()
    assert np.array_equal(fitted.decision_function(X), scores)


@pytest.mark.parametrize("estimator_class", [KernelClassifier, KernelRegressor, KernelOneClass])
def test_docstring_lists_parameters_and_fitted_attributes(estimator_class):
    parameters, attributes = inspect.getdoc(estimator_class).split("Attributes\n")
    entry_pattern = re.compile(r"^(\w+) : ", re.MULTILINE)
    assert entry_pattern.findall(parameters) == list(inspect.signature(estimator_class).parameters)
    X = pd.DataFrame({"x": np.arange(20.0) / 2})
    fitted = estimator_class("linear", scale="none").fit(X, np.arange(20) // 10)
    fitted_names = {name for name in dir(fitted) if re.fullmatch(r"[a-z]\w*_", name)}
    assert set(entry_pattern.findall(attributes)) == fitted_names


@pytest.mark.parametrize("estimator_class", [KernelClassifier, KernelRegressor, KernelOneClass])
def test_docstring_example_runs(estimator_class):
    name = estimator_class.__name__
    parser = doctest.DocTestParser()
    example = parser.get_doctest(estimator_class.__doc__, {name: estimator_class}, name, None, 0)
    assert doctest.DocTestRunner().run(example) == (0, 2)


def test_frame_column_that_counts_up_is_a_feature():
    frame = pd.DataFrame({"day": np.arange(40), "shop": pd.Categorical([7, 1, 4, 1] * 10)})
    y = frame["day"] + 30 * (frame["shop"] == 4)
    assert KernelRegressor("linear", C=1e3, epsilon=0.01).fit(frame, y).score(frame, y) > 0.999
