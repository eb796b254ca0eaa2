import io
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.explain.explainer import Explainer, UnsupportedExplanationError
from kernmill_solver.model.explanation_data import ExplanationData
from kernmill_solver.model.model import Model
from kernmill_solver.readers import read_array, read_dataframe
from tests.solver import reference
from tests.solver.explain.helpers import (
    assert_close,
    evaluate_ensemble,
    make_mixed_data,
    make_reviews,
    make_sparse_counts,
)
from tests.solver.local_jobs import SINGLE_FIT, LocalJobs, make_binary_blobs, make_frame
from tests.solver.model.helpers import edit_model_file, serialize_model

DATA, SIGNAL = make_mixed_data(150)
NEW_DATA = make_mixed_data(60, seed=1)[0]
NEW_DATA.loc[3, ["price", "joined"]], NEW_DATA.loc[4, "plan"] = None, "never seen"
TASKS = {
    "binary": {"y": np.where(np.median(SIGNAL) < SIGNAL, "yes", "no")},
    "multiclass": {"y": np.digitize(SIGNAL, np.quantile(SIGNAL, [0.25, 0.5, 0.75])) * 10},
    "regression": {"y": 1000 * SIGNAL},
    "one_class": {"y": SIGNAL},
}


def make_per_column_kernel(name, **parameters):
    return {"type": name, "columns": "each", **parameters}


ENSEMBLES = {
    "stump": {"kernels": [{"type": "stump"}]},
    "unscaled": {"kernels": [{"type": "stump"}], "scale": "none", "C": 0.01},
    "quantiles": {
        "kernels": [make_per_column_kernel("stump"), {"type": "linear"}],
        "scale": "quantile",
    },
    "scaled": {
        "kernels": [
            {"type": "stump", "scales": {"price": 3, "plan": 0.2, "age": 0}, "weight": 0.5},
            {"type": "linear", "scales": {"age": 2, "joined": 0.1}, "weight": 0.1},
        ],
        "scale": "robust",
    },
    "intersection": {"kernels": [{"type": "histogram_intersection"}], "scale": "minmax"},
    "with_linear": {
        "kernels": [
            make_per_column_kernel("histogram_intersection"),
            make_per_column_kernel("linear"),
        ],
        "p": 1,
    },
}
ADDITIVE = ENSEMBLES | {
    "linear": {"kernels": [{"type": "linear"}, {"type": "polynomial", "degree": 1}]},
    "bank": {
        "kernels": [
            make_per_column_kernel("gaussian", gamma=[0.1, 0.5, 1, 2, 8]),
            make_per_column_kernel("polynomial"),
        ]
    },
    "category": {
        "kernels": [{"type": "gaussian", "columns": ["plan"]}, {"type": "stump"}],
        "scale": "standard",
    },
    "shared": {
        "kernels": [
            make_per_column_kernel("stump"),
            make_per_column_kernel("laplacian"),
            make_per_column_kernel("perceptron"),
        ]
    },
}


@pytest.fixture
def jobs(tmp_path):
    return LocalJobs(tmp_path)


def train_model(jobs, task, **fields):
    jobs.add_dataset("main", DATA.assign(**TASKS[task]))
    return jobs.train_model(
        **{"C": 1, "task": task if task == "one_class" else None, **SINGLE_FIT} | fields
    )


def explain_frame(model, data, **options):
    return Explainer(model).explain(read_dataframe(data, model.schema), **options)


def predict_scores(model, data):
    return model.predict(read_dataframe(data, model.schema)).scores


def sum_contributions(explanation):
    return explanation.base + explanation.contributions.sum(axis=1) + explanation.rest


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", ADDITIVE)
def test_contributions_and_ensemble_sum_to_score(jobs, kind, task):
    model = train_model(jobs, task, **ADDITIVE[kind])
    prediction = model.predict(read_dataframe(NEW_DATA, model.schema))
    expected = prediction.scores.max(axis=1) if task == "multiclass" else prediction.scores
    explanation = explain_frame(model, NEW_DATA)
    assert (explanation.by, explanation.names) == ("column", list(DATA))
    assert explanation.warnings == prediction.warnings
    assert_close(sum_contributions(explanation), expected)
    assert_close(explanation.scores, expected)
    if task != "regression":
        assert explanation.predictions.tolist() == prediction.predictions.tolist()
    assert_close(explain_frame(model, NEW_DATA[:5]).contributions, explanation.contributions[:5])
    for by in ("view", "kernel"):
        assert_close(sum_contributions(explain_frame(model, NEW_DATA, by=by)), expected)
    # For regression, robust scaling adds target means to a category.
    has_ensemble = kind in ENSEMBLES and (kind, task) != ("scaled", "regression")
    assert Explainer(model).get_capabilities()["ensemble"] == has_ensemble
    if has_ensemble and task == "multiclass":
        margins = [
            evaluate_ensemble(Explainer(model).describe_ensemble(10, other_class), NEW_DATA)
            for other_class in (0, 20, 30)
        ]
        assert_close(np.min(margins, axis=0), prediction.scores[:, 1])
        assert_close(
            evaluate_ensemble(Explainer(model).describe_ensemble(10), NEW_DATA),
            np.mean(margins, axis=0),
        )
    elif has_ensemble:
        assert_close(evaluate_ensemble(Explainer(model).describe_ensemble(), NEW_DATA), expected)


@pytest.mark.parametrize("kind", ["quantiles", "bank", "category"])
def test_contribution_change_equals_score_change_under_column_permutation(jobs, kind):
    model = train_model(jobs, "regression", **ADDITIVE[kind])
    before = explain_frame(model, NEW_DATA).contributions
    for index, name in enumerate(DATA):
        permuted = NEW_DATA.assign(**{name: np.roll(NEW_DATA[name], 1)})
        change = predict_scores(model, permuted) - predict_scores(model, NEW_DATA)
        np.testing.assert_allclose(
            np.roll(before[:, index], 1) - before[:, index], change, atol=1e-6
        )
    on_training = explain_frame(model, DATA)
    np.testing.assert_allclose(on_training.contributions.mean(axis=0), 0, atol=1e-9)
    assert on_training.base[0] == pytest.approx(predict_scores(model, DATA).mean())


def test_any_class_is_explained_against_closest_other_class(jobs):
    model = train_model(jobs, "multiclass", **ADDITIVE["stump"])
    for index, label in enumerate(model.classes):
        explanation = Explainer(model, max_batch_cells=300).explain(
            read_dataframe(NEW_DATA, model.schema), label=str(label)
        )
        assert_close(sum_contributions(explanation), predict_scores(model, NEW_DATA)[:, index])
        assert set(explanation.classes) == {label} and label not in explanation.against
    with pytest.raises(InputError, match="not among"):
        explain_frame(model, NEW_DATA, label="5")
    binary = train_model(jobs, "binary", **ADDITIVE["stump"])
    reversed_classes = explain_frame(binary, NEW_DATA, label="no")
    assert_close(reversed_classes.contributions, -explain_frame(binary, NEW_DATA).contributions)
    assert (
        reversed_classes.predictions.tolist()
        == explain_frame(binary, NEW_DATA).predictions.tolist()
    )


def test_per_column_stumps_recover_true_curves_and_ignore_noise(jobs):
    rng = np.random.default_rng(0)
    true_functions = {"x0": lambda x: np.sin(x / 16), "x1": lambda x: (x / 50) ** 2, "x2": np.sign}
    X = rng.uniform(-50, 50, (800, 10))
    y = sum(f(X[:, j]) for j, f in enumerate(true_functions.values())) + 0.1 * rng.normal(size=800)
    jobs.add_dataset("main", make_frame(X, y))
    model = jobs.train_model(kernels=[make_per_column_kernel("stump")], p=1, C=1, **SINGLE_FIT)
    curves = Explainer(model).compute_curves()["items"]
    assert {curve["column"] for curve in curves[:3]} == set(true_functions)
    for curve in curves[:3]:
        true_function, x = true_functions[curve["column"]], np.array(curve["x"])
        expected = true_function(x) - true_function(X[:, int(curve["column"][1])]).mean()
        errors = (curve["y"] - expected)[np.abs(x) > 3]  # The data only brackets the step at 0.
        assert np.sqrt(np.mean(errors**2)) < 0.05 and np.abs(errors).max() < 0.25
    assert max(np.abs(curve["y"]).max() for curve in curves[3:]) < 0.03
    assert sum(kernel["share"] for kernel in model.kernel_weights(3)) < 0.02


@pytest.mark.parametrize("scale", ["standard", "quantile"])
def test_curves_have_input_units_and_training_density(jobs, scale):
    model = train_model(
        jobs,
        "binary",
        kernels=[make_per_column_kernel("stump"), make_per_column_kernel("gaussian")],
        scale=scale,
    )
    page = Explainer(model).compute_curves()
    assert (page["class"], page["against"], page["sample"]["rows"]) == ("yes", "no", 150)
    curves = {curve["column"]: curve for curve in page["items"]}
    for index, name in enumerate(DATA):
        curve = curves[name]
        rows = DATA.iloc[[0] * (len(curve["x"]) + 1)].assign(**{name: [*curve["x"], None]})
        actual = explain_frame(model, rows).contributions[:, index]
        np.testing.assert_allclose([*curve["y"], curve["missing"]["y"]], actual, atol=1e-9)
        assert curve["missing"]["share"] == pytest.approx(DATA[name].isna().mean())
        assert sum(curve["density"]["shares"]) == pytest.approx(DATA[name].notna().mean())
    plan, price = curves["plan"], curves["price"]
    shares = dict(zip(plan["x"], plan["density"]["shares"], strict=True))
    assert shares == pytest.approx((DATA.plan.value_counts() / 150).to_dict())
    assert plan["other"]["y"] == pytest.approx(explain_frame(model, NEW_DATA).contributions[4, 2])
    assert (price["x"][0], price["x"][-1]) == (DATA.price.min(), DATA.price.max())
    counts, _ = np.histogram(DATA.price, price["density"]["edges"])
    np.testing.assert_allclose(price["density"]["shares"], counts / 150)
    assert (curves["member"]["x"], curves["branch"]["x"]) == ([False, True], [7])
    assert curves["joined"]["x"][0] == DATA.joined.min()
    ranked = Explainer(model).rank_features()
    assert [item["column"] for item in ranked["items"]] == list(curves)
    assert ranked["method"] == "contributions"


def test_kernel_and_view_contributions_match_reference_kernels(jobs):
    X, y = make_binary_blobs(80)
    jobs.add_dataset("main", make_frame(X, y, flat=1.0))
    kernels = [
        {"type": "gaussian", "columns": ["flat"]},
        {"type": "gaussian", "gamma": [0.5, 0.50001], "columns": "left"},
        {"type": "perceptron", "columns": "left"},
        {"type": "laplacian", "gamma": 0.2, "columns": ["x2", "x3"]},
    ]
    model = jobs.train_model(
        kernels=kernels, views={"left": ["x0", "x1"]}, scale="none", C=1, **SINGLE_FIT
    )
    machine, new = model.predictor.machine, make_binary_blobs(40, seed=1)[0]
    support, beta = (
        X[model.explanation_data.support_row_numbers - 1],
        machine.coefficients.toarray()[0],
    )
    expected = []
    for kernel in map(model.catalog.describe_kernel, range(1, 5)):
        columns = [0, 1] if kernel["columns"] == "left" else [2, 3]
        values = reference.compute_kernel(
            kernel["type"], new[:, columns], support[:, columns], kernel.get("gamma")
        )
        expected.append(values @ beta * kernel["weight"] / kernel["divisor"])
    by_kernel, by_view = (
        explain_frame(model, make_frame(new, flat=1.0), by=by) for by in ("kernel", "view")
    )
    assert by_kernel.names == [
        "gaussian(gamma=0.5) on left",
        "gaussian(gamma=0.5) on left #2",
        "perceptron on left",
        "laplacian(gamma=0.2) on x2, x3",
    ]
    assert_close(by_kernel.contributions.T, expected)
    assert (by_view.by, by_view.names) == ("view", ["left", "x2, x3"])
    assert_close(by_view.contributions.T, [sum(expected[:3]), expected[3]])
    for method in (Explainer(model).compute_curves, Explainer(model).describe_ensemble):
        with pytest.raises(UnsupportedExplanationError):
            method()


def test_polynomial_on_several_columns_has_no_contributions_by_column(jobs):
    model = train_model(jobs, "binary", kernels=[{"type": "polynomial"}])
    explanation = explain_frame(model, NEW_DATA)
    assert (explanation.by, explanation.background) == ("kernel", None)
    with pytest.raises(UnsupportedExplanationError, match="polynomial"):
        explain_frame(model, NEW_DATA, by="column")
    with pytest.raises(UnsupportedExplanationError, match="permutation"):
        Explainer(model).rank_features()


def test_importance_lists_relevance_from_scales(jobs):
    scales = dict.fromkeys(DATA, 0) | {"price": 3, "plan": 1}
    model = train_model(jobs, "regression", kernels=[{"type": "laplacian", "scales": scales}])
    ranking = Explainer(model).rank_features()
    assert (ranking["method"], ranking["rows"]) == ("contributions", 128)
    relevances = {item["column"]: item["relevance"] for item in ranking["items"]}
    assert relevances == pytest.approx({name: scale / 4 for name, scale in scales.items()})
    assert [item["importance"] > 0 for item in ranking["items"]] == [True] * 2 + [False] * 4


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_support_vector_labels_do_not_depend_on_coefficient_signs(jobs, task):
    model = train_model(
        jobs, task, kernels=[{"type": "gaussian", "gamma": 0.1}], loss="logistic", centers=40
    )
    assert model.explanation_data.support_classes is not None
    vectors = Explainer(Model.load(io.BytesIO(serialize_model(model)))).list_support_vectors()
    labels = {vector["row"] - 1: vector["label"] for vector in vectors["items"]}
    assert len(labels) >= 40 and labels == {row: TASKS[task]["y"][row] for row in labels}


def test_gram_matrix_is_explained_as_view(jobs):
    X, _ = make_binary_blobs(60)
    ids = [f"r{i}" for i in range(60)]
    gram = pd.DataFrame(reference.compute_kernel("gaussian", X, X, 0.3), columns=ids)
    jobs.add_dataset("main", make_frame(X, np.digitize(X[:, 0], [0, 1]), id=ids))
    jobs.add_dataset("gram", gram.assign(id=ids))
    kernels = [{"type": "precomputed", "dataset": "gram"}, {"type": "stump", "columns": ["x0"]}]
    model = jobs.train_model(
        kernels=kernels, id="id", C=1, scale="standard", importance=True, probability=False
    )
    rows = make_frame(X).join(gram)
    explanation = explain_frame(model, rows, support_vectors=1)
    assert explanation.names == ["gram", "x0"]
    assert_close(sum_contributions(explanation), predict_scores(model, rows).max(axis=1))
    assert {item["column"] for item in Explainer(model).rank_features()["items"]} == {"gram", "x0"}
    first = Explainer(model).list_support_vectors()["items"][0]
    assert first["values"] == {"x0": pytest.approx(X[first["row"] - 1, 0])}
    assert len(Explainer(remove_explanation_data(model)).list_support_vectors()["items"]) > 3


@pytest.mark.parametrize("task", ["classification", "one_class"])
@pytest.mark.parametrize(
    "kernel",
    [
        {"type": "linear"},
        {"type": "histogram_intersection"},
        make_per_column_kernel("stump"),
        make_per_column_kernel("chi2"),
    ],
)
def test_sparse_rows_have_contributions_only_for_nonzero_values(jobs, kernel, task):
    jobs.add_dataset("main", make_sparse_counts(120, 150)[2], "libsvm")
    model = jobs.train_model(target="label", task=task, kernels=[kernel], C=1, **SINGLE_FIT)
    new = make_sparse_counts(40, 150, seed=1)[0] * 1.5
    table = read_array(sparse.csr_array(new), model.schema)
    explanation, expected = Explainer(model).explain(table), model.predict(table).scores
    assert_close(sum_contributions(explanation), expected)
    assert not explanation.contributions.toarray()[new == 0].any()
    assert explanation.base[0] == pytest.approx(model.predict_array(0 * new[:1]).scores[0])
    for full_record, top in zip(
        explanation.records(), Explainer(model).explain(table, top=2).records(), strict=True
    ):
        ranked = sorted(map(abs, full_record["contributions"].values()), reverse=True)
        assert list(map(abs, top["contributions"].values())) == ranked[:2]
    (curve,) = Explainer(model).compute_curves(["1"])["items"]
    assert (curve["x"], curve["y"][0]) == ([0, 1, 2, 3, 4], 0)
    if Explainer(model).get_capabilities()["ensemble"]:
        assert_close(
            evaluate_ensemble(
                Explainer(model).describe_ensemble(), pd.DataFrame(new, None, model.columns)
            ),
            expected,
        )


def test_top_keeps_largest_contributions_and_sums_rest(jobs):
    model = train_model(jobs, "multiclass", **ADDITIVE["stump"])
    for full_record, top in zip(
        explain_frame(model, NEW_DATA).records(),
        explain_frame(model, NEW_DATA, top=2).records(),
        strict=True,
    ):
        ranked = sorted(full_record["contributions"].items(), key=lambda pair: -abs(pair[1]))
        assert list(top["contributions"].items()) == ranked[:2]
        assert top["rest"] == pytest.approx(sum(value for _, value in ranked[2:]))
    with pytest.raises(InputError, match="`top`") as caught:
        explain_frame(model, NEW_DATA, max_values=300)
    assert caught.value.code == "too_large"
    assert len(explain_frame(model, NEW_DATA, top=5, max_values=300)) == 60
    with pytest.raises(InputError, match="by view"):
        explain_frame(
            train_model(jobs, "binary", **ADDITIVE["bank"]),
            NEW_DATA,
            by="kernel",
            top=1,
            max_values=300,
        )


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_support_vectors_decode_to_training_rows_and_influences_sum_to_score(jobs, task):
    targets = pd.Series(TASKS[task]["y"], dtype=object).mask(lambda y: y.index % 10 == 0)
    jobs.add_dataset("main", DATA.assign(y=targets))
    model = jobs.train_model(kernels=[{"type": "perceptron"}], C=1, scale="standard", **SINGLE_FIT)
    for record in explain_frame(model, NEW_DATA[:3], by="kernel", support_vectors=150).records():
        actual = record["support_vectors"]
        magnitudes = [abs(vector["influence"]) for vector in actual]
        assert magnitudes == sorted(magnitudes, reverse=True)
        assert record["base"] + sum(v["influence"] for v in actual) == pytest.approx(
            record["score"]
        )
        assert all((v["influence"] > 0) == (v["label"] == record["class"]) for v in actual[:-1])
    listed_vectors = Explainer(model).list_support_vectors()["items"]
    assert len(listed_vectors) == model.predictor.machine.n_support
    for vector in listed_vectors:
        row = DATA.iloc[vector["row"] - 1]
        assert vector["values"] == row.where(row.notna(), None).to_dict()
        assert vector["label"] == targets[vector["row"] - 1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_extreme_value_is_clipped_and_overflow_is_rejected(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    rows = make_frame(np.array([[1e3, 0, 0, 0], [1e99, 0, 0, 0]]))
    near, far = explain_frame(
        jobs.train_model(kernels=[{"type": "stump"}], C=1, **SINGLE_FIT), rows
    ).scores
    assert far == pytest.approx(near)
    model = jobs.train_model(
        kernels=[make_per_column_kernel("polynomial", degree=5)], C=1, **SINGLE_FIT
    )
    for method in (predict_scores, explain_frame):
        with pytest.raises(InputError, match="Row 2: the score overflows"):
            method(model, rows)


def remove_explanation_data(model):
    """Return the model as loaded from a file that has no sample, as in release 0.1."""
    original, model.explanation_data = model.explanation_data, ExplanationData()
    content, model.explanation_data = serialize_model(model), original
    return Model.load(edit_model_file(content, lambda header, _: header.pop("permutations")))


def test_reloaded_model_explains_identically_and_falls_back_to_support_vectors(jobs):
    model = train_model(jobs, "binary", **ADDITIVE["stump"])
    expected = explain_frame(model, NEW_DATA, support_vectors=2).records()
    for copy in (Model.load(io.BytesIO(serialize_model(model))), pickle.loads(pickle.dumps(model))):
        assert explain_frame(copy, NEW_DATA, support_vectors=2).records() == expected
    without_sample = remove_explanation_data(model)
    assert_close(
        sum_contributions(explain_frame(without_sample, NEW_DATA)), predict_scores(model, NEW_DATA)
    )
    assert_close(
        evaluate_ensemble(Explainer(without_sample).describe_ensemble(), NEW_DATA),
        predict_scores(model, NEW_DATA),
    )
    assert Explainer(without_sample).compute_curves()["sample"]["of"] == "support vectors"
    assert Explainer(without_sample).list_support_vectors()["items"][0]["row"] is None


@pytest.mark.parametrize("name", ["sample", "sample_rows", "support_rows", "permutations"])
def test_corrupt_explanation_data_is_rejected(jobs, name):
    model = train_model(jobs, "binary", **ADDITIVE["stump"], evaluate="cv", importance=True)
    content, key = serialize_model(model), f"evidence/{name}"
    array = np.load(io.BytesIO(content))[key]
    for corrupt in (array[:0], array * np.nan, array[None]):
        file = edit_model_file(content, lambda _, arrays, new=corrupt: arrays.update({key: new}))
        with pytest.raises(InputError, match="not a usable"):
            Model.load(file)


@pytest.mark.parametrize("kernel", ["stump", "gaussian"])
def test_model_without_support_vectors_has_only_base(jobs, kernel):
    model = train_model(jobs, "regression", kernels=[{"type": kernel}], epsilon=1e6)
    for variant in (model, remove_explanation_data(model)):
        explanation = explain_frame(variant, NEW_DATA, support_vectors=2)
        assert_close(explanation.base, predict_scores(model, NEW_DATA))
        assert explanation.records()[0]["support_vectors"] == []
        assert Explainer(variant).list_support_vectors()["items"] == []
        if Explainer(variant).get_capabilities()["additive"]:
            assert not any(
                any(curve["y"]) for curve in Explainer(variant).compute_curves()["items"]
            )


@pytest.mark.parametrize("name", ["stump", "perceptron"])
def test_sentinel_value_explanation_matches_prediction(tmp_path, name):
    jobs, (X, y) = LocalJobs(tmp_path), make_binary_blobs()
    jobs.add_dataset("main", make_frame(X, y))
    model = jobs.train_model(kernels=[{"type": name}], C=1, **SINGLE_FIT)
    X[:, -1] = 9.99e37
    table = read_array(X, model.schema)
    actual = Explainer(model).explain(table, by="kernel")
    assert actual.scores == pytest.approx(model.predict(table).scores, abs=1e-4)


def test_log_target_is_explained_in_log_units(jobs):
    jobs.add_dataset("main", DATA.assign(y=np.exp(SIGNAL)))
    fields = {"target_transform": "log", "target_offset": 2, **SINGLE_FIT}
    model = jobs.train_model(kernels=[{"type": "stump"}], C=0.1, **fields)
    decision = model.predictor.decision
    assert decision.log_link.factor != 1
    explanation, expected = explain_frame(model, NEW_DATA), predict_scores(model, NEW_DATA)
    ensemble = Explainer(model).describe_ensemble()
    assert explanation.units == ensemble["units"] == "log_target"
    assert explanation.target_offset == 2
    assert_close(explanation.predictions, expected)
    scores = sum_contributions(explanation)
    assert_close((np.exp(scores) - 2).clip(*decision.log_link.bounds), expected)
    assert_close(evaluate_ensemble(ensemble, NEW_DATA), scores)


def test_target_means_count_towards_their_category(jobs):
    codes = np.arange(150) % 50
    data = pd.DataFrame({"city": [f"c{code}" for code in codes], "price": DATA.price})
    jobs.add_dataset("main", data.assign(y=np.sin(codes) + SIGNAL))
    model = jobs.train_model(kernels=[{"type": "stump"}], scale="robust", C=1, **SINGLE_FIT)
    assert "city (target mean)" in model.predictor.features.encoder.output_names
    explanation, explainer = explain_frame(model, data), Explainer(model)
    assert_close(sum_contributions(explanation), predict_scores(model, data))
    (curve,) = explainer.compute_curves(["city"])["items"]
    by_level = dict(zip(data.city, explanation.contributions[:, 0], strict=True))
    assert_close(curve["y"], [by_level[level] for level in curve["x"]])
    assert not explainer.get_capabilities()["ensemble"]


def test_text_column_has_words_in_place_of_a_curve(jobs):
    data = make_reviews(80)
    jobs.add_dataset("main", data)
    model = jobs.train_model(kernels=[{"type": "linear"}], C=10, scale="robust", **SINGLE_FIT)
    explainer = Explainer(model)
    assert [curve["column"] for curve in explainer.compute_curves()["items"]] == ["stars", "shop"]
    with pytest.raises(InputError, match="no curve: 'review'"):
        explainer.compute_curves(["review"])
    for vector in explainer.list_support_vectors()["items"]:
        row, values = data.iloc[vector["row"] - 1], vector["values"]
        assert (values["stars"], values["shop"]) == (row.stars, row.shop)
        assert all(term in row.review for term in values["review"].split(", "))
    rows = data[:1].assign(review="the box was great but the delivery was very slow")
    (words,), (reversed_words,) = (explain_frame(model, rows, label=y).words for y in (True, False))
    assert (len(words["review"]), next(iter(words["review"]))) == (10, "great")
    assert words["review"]["great"] == -reversed_words["review"]["great"] > 0


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_default_model_is_explained_by_column(jobs, task):
    model = train_model(jobs, task, C=None)
    explanation = explain_frame(model, NEW_DATA)
    scores = predict_scores(model, NEW_DATA).reshape(len(NEW_DATA), -1).max(axis=1)
    if explanation.units == "log_target":
        scores = np.log(scores + explanation.target_offset)
    assert (explanation.by, explanation.names) == ("column", list(DATA))
    assert_close(sum_contributions(explanation), scores)
    assert not explanation.contributions[:, list(DATA).index("branch")].any()


def test_prediction_at_a_nonzero_cutoff_matches_the_model(jobs):
    X, y = make_binary_blobs(40)
    jobs.add_dataset("main", make_frame(X, y))
    model = jobs.train_model(kernels=[{"type": "stump"}], C=1, **SINGLE_FIT)
    for row in X[:20]:
        table = read_array(row[None], model.schema)
        decision = replace(model.predictor.decision, cutoff=float(model.predict(table).scores[0]))
        model.predictor = replace(model.predictor, decision=decision)
        explanation = Explainer(model).explain(table)
        assert explanation.predictions.tolist() == model.predict(table).predictions.tolist()
