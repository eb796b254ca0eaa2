"""Contributions by column are Shapley values: they are compared with enumeration of coalitions."""

import io
import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import roots_legendre

from kernmill_solver.explain import shapley
from kernmill_solver.explain.explainer import Explainer
from kernmill_solver.explain.product_game import ProductGame
from kernmill_solver.kernels.definitions import PairwiseMetric
from kernmill_solver.kernels.operator import skip_cancellation_check
from kernmill_solver.model.model import Model
from kernmill_solver.readers import read_array, read_dataframe
from tests.solver.explain.helpers import make_mixed_data, make_reviews, make_sparse_counts
from tests.solver.local_jobs import SINGLE_FIT, make_binary_blobs, make_frame
from tests.solver.model.helpers import serialize_model

COLUMNS = ["age", "plan", "joined", "price"]
MIXED_DATA, SIGNAL = make_mixed_data(12)
DATA = MIXED_DATA[COLUMNS]
NEW_DATA = pd.concat([make_mixed_data(2, seed=1)[0][COLUMNS], DATA[:1]], ignore_index=True)
NEW_DATA.loc[0, "plan"], NEW_DATA.loc[1, "age"] = "never seen", None
TARGETS = {
    "binary": np.median(SIGNAL) < SIGNAL,
    "multiclass": np.array(list("abc"))[SIGNAL.argsort().argsort() // 4],
    "regression": 10 * SIGNAL,
    "one_class": SIGNAL,
}
KERNELS = {
    "gaussian": [{"type": "gaussian", "gamma": 0.3}],
    "laplacian": [{"type": "laplacian", "gamma": 0.3}],
    "chi2": [{"type": "chi2", "gamma": 0.5}],
    "generalized_laplacian": [{"type": "generalized_laplacian", "gamma": 0.5, "power": 0.5}],
    "perceptron": [{"type": "perceptron"}],
    "exponential": [{"type": "exponential", "gamma": [0.01, 0.7]}],
}
SCALES = {"age": 3, "plan": 0.2, "joined": 0}
KERNEL_SUM = [
    {"type": "gaussian", "gamma": [0.1, 30], "columns": ["price", "plan"]},
    {"type": "exponential", "gamma": 0.2, "scales": SCALES},
    {"type": "perceptron", "columns": ["price", "plan"]},
    {"type": "laplacian", "gamma": 0.2, "scales": SCALES},
    {"type": "polynomial", "columns": ["plan"]},
    {"type": "stump", "scales": SCALES},
    {"type": "linear", "scales": SCALES},
]


def enumerate_shapley_values(compute_value, player_count):
    """Apply Shapley's definition. `compute_value` takes a coalition as a tuple of booleans."""
    coalitions = itertools.product([False, True], repeat=player_count)
    values = {coalition: compute_value(coalition) for coalition in coalitions}
    shapley_values = np.zeros(player_count)
    for coalition, value in values.items():
        for player in np.flatnonzero(coalition):
            others = (*coalition[:player], False, *coalition[player + 1 :])
            coalition_count = player_count * math.comb(player_count - 1, sum(others))
            shapley_values[player] += (value - values[others]) / coalition_count
    return shapley_values, values[(False,) * player_count]


def assert_equals_enumeration(model, task):
    """Compare with predictions on every combination of the training rows' cells."""
    explanation = Explainer(model).explain(read_dataframe(NEW_DATA, model.schema))
    assert explanation.background == {"rows": 12, "of": "training rows", "columns": "independent"}
    features, machine = model.predictor.features, model.predictor.machine
    training_rows = model.explanation_data.sample
    new_rows, _ = features.transform(read_dataframe(NEW_DATA, model.schema))
    # Index 12 of an axis is the explained row's cell, and the others are those of the background.
    cell_rows = np.indices([13] * 4).reshape(4, -1).T[:, features.source_feature_indices]
    for index, row in enumerate(new_rows):
        cells = np.take_along_axis(np.vstack([training_rows, row]), cell_rows, axis=0)
        outputs = machine.compute_outputs(cells)
        scores = outputs[:, 0]
        if task == "multiclass":
            pair = explanation.against[index] + explanation.classes[index]
            problem = ["ab", "ac", "bc"].index("".join(sorted(pair)))
            scores = outputs[:, problem] * (1 if pair[0] < pair[1] else -1)

        def compute_value(coalition, scores=scores):
            selection = tuple(12 if is_member else slice(12) for is_member in coalition)
            return scores.reshape([13] * 4)[selection].mean()

        expected, base = enumerate_shapley_values(compute_value, 4)
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_allclose(explanation.contributions[index], expected, rtol=0, atol=1e-7)
        assert explanation.base[index] == pytest.approx(base, abs=1e-7)


@pytest.mark.parametrize("name", KERNELS)
def test_each_product_kernel_equals_enumeration(jobs, name):
    jobs.add_dataset("main", DATA.assign(y=TARGETS["binary"]))
    model = jobs.train_model(kernels=KERNELS[name], C=10, **SINGLE_FIT)
    assert_equals_enumeration(model, "binary")


@pytest.mark.parametrize("task", TARGETS)
def test_sum_of_kernels_equals_enumeration(jobs, task):
    jobs.add_dataset("main", DATA.assign(y=TARGETS[task]))
    fields = {"task": "classification" if task in ("binary", "multiclass") else task, "C": 10}
    kernels = KERNEL_SUM if task != "one_class" else KERNEL_SUM[:2]
    assert_equals_enumeration(jobs.train_model(kernels=kernels, **fields, **SINGLE_FIT), task)


@pytest.mark.parametrize("name", KERNELS)
def test_sparse_rows_equal_enumeration_against_zeros(jobs, name):
    jobs.add_dataset("main", make_sparse_counts(60, 100)[2], "libsvm")
    kernels = [*KERNELS[name], {"type": "linear"}]
    model = jobs.train_model(target="label", kernels=kernels, C=10, **SINGLE_FIT)
    rows = np.zeros((3, 100))
    rows[1, [0, 4, 9, 50, 99]], rows[2] = [2, 1, 3, 0.5, 90], make_sparse_counts(60, 100)[0][0]
    explanation = Explainer(model).explain(read_array(sparse.csr_array(rows), model.schema))
    assert explanation.background["of"] == "zeros"
    for row, actual in zip(rows, explanation.contributions.toarray(), strict=True):
        columns = np.flatnonzero(row)

        def compute_value(coalition, row=row, columns=columns):
            return model.predict_array([row * np.isin(range(100), columns[[*coalition]])]).scores[0]

        expected = np.zeros(100)
        expected[columns], base = enumerate_shapley_values(compute_value, len(columns))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-7)
        assert explanation.base[0] == pytest.approx(base, abs=1e-7)


@pytest.mark.parametrize(
    "kernel",
    [
        {"type": "gaussian", "gamma": 1, "scales": {"review": 2, "shop": 0.5}},
        {"type": "gaussian", "gamma": 1, "columns": ["review"]},
        {"type": "perceptron"},
    ],
)
def test_words_have_owen_values_that_sum_to_their_column(jobs, kernel):
    data = make_reviews(40)
    jobs.add_dataset("main", data)
    kernels = [kernel, {"type": "linear"}]
    model = jobs.train_model(kernels=kernels, C=10, scale="robust", **SINGLE_FIT)
    table = read_dataframe(data[:1].assign(review="very great box", stars=3), model.schema)
    explanation, encoder = Explainer(model).explain(table), model.predictor.features.encoder
    (row,) = encoder.transform(table)[0].toarray()
    features = np.array(encoder.source_features)
    words = np.flatnonzero((features == "review") & (row != 0))

    def enumerate_column_values(word_coalition):
        text_row = row.copy()
        text_row[words] *= word_coalition

        def compute_value(coalition):
            is_member = np.isin(features, np.array(explanation.names)[[*coalition]])
            return model.predictor.machine.compute_outputs((text_row * is_member)[None])[0, 0]

        return enumerate_shapley_values(compute_value, 3)[0]

    contributions = explanation.contributions.toarray()[0]
    np.testing.assert_allclose(contributions, enumerate_column_values(True), rtol=0, atol=1e-7)
    values, _ = enumerate_shapley_values(lambda c: enumerate_column_values(c)[0], len(words))
    names = [encoder.output_names[column].removeprefix("review has ") for column in words]
    assert len(names) >= 3
    actual = explanation.records()[0]["words"]["review"]
    assert actual == pytest.approx(dict(zip(names, values, strict=True)), abs=1e-7)
    assert sum(actual.values()) == pytest.approx(contributions[0], abs=1e-7)


@pytest.mark.parametrize("gamma", [1e-4, 1e-2, 1, 100])
def test_quadrature_error_is_within_tolerance_for_2000_players(gamma):
    rng = np.random.default_rng(0)
    support, background, beta = rng.normal(size=(2, 2000)), rng.normal(size=(3, 2000)), [5.0, -5]
    row = support[0] + 1e-6 * rng.normal(size=2000)
    game = ProductGame(
        PairwiseMetric.MANHATTAN,
        support,
        np.arange(2000),
        np.array([gamma]),
        np.array([beta]),
        background,
        tolerance=1e-7,
    )
    (actual,) = game.compute_values(row[None], skip_cancellation_check)
    at_row = np.exp(-gamma * np.abs(row - support))
    at_background = np.exp(-gamma * np.abs(background[:, None] - support)).mean(axis=0)
    expected = np.zeros(2000)
    for node, weight in zip(*roots_legendre(1000), strict=True):  # This rule is exact.
        factors = at_background + (at_row - at_background) * (node + 1) / 2
        others = factors.prod(axis=1, keepdims=True) / np.maximum(factors, 1e-300)
        expected += weight / 2 * (beta @ ((at_row - at_background) * others))
    assert np.abs(expected).sum() > 0.1
    assert np.abs(actual - expected).sum() < 1e-7


@pytest.mark.parametrize("name", ["gaussian", "perceptron"])
def test_large_model_sums_to_score_with_and_without_cache(jobs, monkeypatch, name):
    X, y = make_binary_blobs(1100, 6, separation=0.2)
    jobs.add_dataset("main", make_frame(X, y))
    model = jobs.train_model(kernels=KERNELS[name], C=1, **SINGLE_FIT)
    X[1, 0], X[2, 1], X[3, 2] = 300, 1e5, 9.99e37
    table = read_array(X[:6], model.schema)
    explainer = Explainer(model)
    explanation, expected = explainer.explain(table), model.predict(table).scores
    assert explanation.background["rows"] == 128
    errors = np.abs(explanation.base + explanation.contributions.sum(axis=1) - expected)
    # The perceptron kernel's rounding error is proportional to the distance, which is clipped.
    assert (errors < 1e-7 + 1e-9 * np.abs(X[:6]).max(axis=1).clip(max=1e8)).all()
    monkeypatch.setattr(shapley, "_MAX_CACHE_BYTES", 0)
    uncached = Explainer(Model.load(io.BytesIO(serialize_model(model))))
    assert uncached.explain(table.take(slice(1))).records() == explanation.records()[:1]
    assert uncached.nbytes < explainer.nbytes


def test_cancellation_stops_explanation(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs(40)))
    model = jobs.train_model(kernels=KERNELS["gaussian"], C=1, **SINGLE_FIT)
    calls = itertools.count()

    def cancel_after_first_call():
        if next(calls):
            raise InterruptedError

    table = read_array(np.zeros((2, 4)), model.schema)
    with pytest.raises(InterruptedError):
        Explainer(model).explain(table, check_cancelled=cancel_after_first_call)
