import io

import numpy as np
import pytest
from scipy import sparse, stats

import kernmill
from kernmill_solver.preprocessing.encoder import Encoder, build_fit_context
from kernmill_solver.preprocessing.robust_scaling import WIDTH_PER_SPREAD
from kernmill_solver.readers import read_array
from tests.solver.model.helpers import serialize_model
from tests.solver.onnx_export.test_export import assert_onnx_matches
from tests.solver.preprocessing.test_encoder import encode_array


def test_output_is_asinh_of_deviation_from_median_with_unit_variance():
    X = np.random.default_rng(0).lognormal(sigma=0.7, size=(500, 3)) * [1, 1e-14, 1e9]
    width = WIDTH_PER_SPREAD * stats.median_abs_deviation(X)
    expected = np.arcsinh((X - np.median(X, axis=0)) / width)
    actual = encode_array(X, scale="robust")
    np.testing.assert_allclose(actual, expected / expected.std(axis=0), atol=0.06, rtol=0.03)


def test_column_that_spans_orders_of_magnitude_is_nearly_logarithmic():
    logs = np.random.default_rng(0).normal(5, 2, size=(500, 1))
    actual = encode_array(np.exp(logs), scale="robust")
    assert np.corrcoef(actual[:, 0], logs[:, 0])[0, 1] > 0.98
    assert 0.9 < actual.std() < 1.25


@pytest.mark.parametrize("scale", ["auto", "robust"])
@pytest.mark.parametrize("sentinel", [999_999, -1e30])
def test_extreme_cell_is_bounded_and_barely_moves_other_rows(sentinel, scale):
    X = np.random.default_rng(0).normal(size=(300, 2))
    expected = encode_array(X, scale=scale)
    X[0, 0] = sentinel
    actual = encode_array(X, scale=scale)
    np.testing.assert_allclose(actual[1:], expected[1:], atol=0.05, rtol=0.08)
    assert abs(actual[0, 0]) < 5


@pytest.mark.parametrize("sentinel", [999_999, 0])
@pytest.mark.parametrize("n_sentinels", [100, 150, 240])
def test_frequent_sentinel_does_not_merge_other_values(sentinel, n_sentinels):
    X = np.random.default_rng(0).normal(1980, 10, size=(300, 1))
    X[:n_sentinels] = sentinel
    table = read_array(X)
    context = build_fit_context(table, table.names, "robust", False, is_private=True)
    encoded = Encoder.from_context(context).transform_training(context)[n_sentinels:, 0]
    assert encoded.std() > 0.1 and np.corrcoef(encoded, X[n_sentinels:, 0])[0, 1] > 0.99


def test_extreme_cell_of_sparse_data_does_not_set_the_divisor():
    X = sparse.random_array((300, 200), density=0.1, rng=0, format="csr")
    X.data[0] = 999_999
    column = encode_array(X)[:, [X.indices[0]]]
    assert column.max() == 1 and np.median(column.data) > 0.2


def test_auto_standardizes_heavy_tails_without_clipping():
    X = np.random.default_rng(0).lognormal(sigma=2, size=(300, 20))
    np.testing.assert_allclose(encode_array(X), stats.zscore(X), atol=1e-12)


@pytest.mark.parametrize("scale", ["auto", "robust"])
def test_clipped_stump_model_equals_its_onnx_export_and_its_ensemble(scale):
    rng = np.random.default_rng(0)
    X, X_test = rng.normal(size=(80, 2)), rng.normal(0, 5, size=(30, 2))
    y = X[:, 0] + np.sin(X[:, 1])
    X[0, 0] = X_test[0, 0] = 999_999
    fitted = kernmill.KernelRegressor("stump", C=1, scale=scale).fit(X, y)
    model = kernmill.load(io.BytesIO(serialize_model(fitted.model_)))
    expected = fitted.model_.predict_array(X_test)
    assert_onnx_matches(model, {"input": X_test}, expected)
    ensemble = model.ensemble()
    scores = np.full(len(X_test), ensemble["bias"])
    for stump in ensemble["items"]:
        values = X_test[:, model.columns.index(stump["column"])]
        votes = np.interp(values, [stump["low"], stump["high"]], [-1, 1])
        scores += stump["direction"] * stump["weight"] * votes
    np.testing.assert_allclose(scores, expected.scores, atol=1e-9)


def test_binary_columns_and_sparse_storage_are_preserved():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=50), rng.random((50, 2)) < [0.1, 0.9]]
    np.testing.assert_array_equal(encode_array(X, scale="robust")[:, 1:], X[:, 1:])
    X = sparse.random_array((50, 200), density=0.02, rng=0, format="csr")
    assert encode_array(X, scale="robust").nnz == X.nnz


def test_column_that_is_constant_in_sample_is_not_lost():
    X = np.zeros((100_000, 12))
    X[np.arange(12), np.arange(12)] = 7
    table = read_array(X)
    encoded, _ = Encoder.fit(table, table.names, "robust").transform(table.take(slice(12)))
    assert ((np.diag(encoded) > 1) & (np.diag(encoded) < 10)).all()
