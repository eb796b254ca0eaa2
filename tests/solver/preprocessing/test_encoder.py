import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, QuantileTransformer, StandardScaler

from kernmill_solver.common.errors import InputError
from kernmill_solver.preprocessing.encoder import Encoder
from kernmill_solver.readers import read_array, read_dataframe, read_table
from kernmill_solver.tables import Table
from kernmill_solver.tables.matrix import to_dense


def encode_array(train, test=None, **options):
    table = read_array(train)
    encoder = Encoder.from_arrays(Encoder.fit(table, table.names, **options).to_arrays())
    return encoder.transform(table if test is None else read_array(test, table.schema))[0]


@pytest.mark.parametrize("density", [0.1, 1.0])
@pytest.mark.parametrize(
    ("scale", "reference"),
    [
        ("standard", StandardScaler()),
        ("minmax", MinMaxScaler((-1, 1))),
        ("none", StandardScaler(with_mean=False, with_std=False)),
    ],
)
def test_named_scales_are_exact_for_dense_and_sparse_storage(scale, reference, density):
    rng = np.random.default_rng(0)
    X = rng.normal(3, 2, (200, 6)) * (rng.random((200, 6)) < density)
    X[:, 0] = X[:, 0] > 3
    actual = encode_array(sparse.csr_array(X[:150]), X[150:], scale=scale)
    np.testing.assert_allclose(
        to_dense(actual), reference.fit(X[:150]).transform(X[150:]), atol=1e-13
    )


def test_quantile_matches_scikit_learn():
    X = np.random.default_rng(0).lognormal(size=(150, 3))
    expected = QuantileTransformer(n_quantiles=100).fit(X[:100]).transform(X[100:])
    np.testing.assert_allclose(
        encode_array(X[:100], X[100:], scale="quantile"), expected, atol=1e-12
    )


def test_auto_standardizes_continuous_columns_and_preserves_binary_columns():
    rng = np.random.default_rng(0)
    X = np.c_[1.7e9 + rng.random(80), rng.random((80, 30)) < 0.05]
    for stored in (X, sparse.csr_array(X)):
        actual = encode_array(stored)
        np.testing.assert_allclose(
            actual[:, 0], (X[:, 0] - X[:, 0].mean()) / X[:, 0].std(), atol=1e-5
        )
        np.testing.assert_array_equal(actual[:, 1:], X[:, 1:])
    np.testing.assert_array_equal(encode_array(X, scale="quantile")[:, 1:], X[:, 1:])
    np.testing.assert_array_equal(
        encode_array(X, non_negative=True), MaxAbsScaler().fit_transform(X)
    )


def test_wide_sparse_data_is_never_made_dense():
    X = sparse.random_array((2000, 30_000), density=1e-3, rng=0, format="csr")
    actual = encode_array(X)
    assert sparse.issparse(actual)
    assert abs(actual - MaxAbsScaler().fit_transform(X)).max() < 1e-15
    with pytest.raises(InputError, match="Use `auto`") as caught:
        encode_array(X, scale="standard")
    assert caught.value.field == "scale"


@pytest.mark.parametrize("scale", ["auto", "standard", "minmax", "quantile", "robust"])
def test_constant_training_column_maps_to_zero(scale):
    actual = encode_array(
        np.array([[0.1, 1], [0.1, 2], [0.1, 4]]), np.array([[50.0, 2]]), scale=scale
    )
    assert actual[0, 0] == 0


def test_categories_missing_values_and_unknown_levels():
    table = read_dataframe(
        pd.DataFrame({"x": [1, None, 9, 2, 1000], "kind": ["a", "b", None, "a", "new"]})
    )
    encoder = Encoder.fit(table.take([0, 1, 2, 3]), ["kind", "x"], "none")
    X, warnings = encoder.transform(table)
    assert encoder.output_names == ["x", "x is missing", "kind=a", "kind=b", "kind is missing"]
    assert X.tolist() == [
        [1, 0, 1, 0, 0],
        [2, 1, 0, 1, 0],
        [9, 0, 0, 0, 1],
        [2, 0, 1, 0, 0],
        [1000, 0, 0, 0, 0],
    ]
    assert len(warnings) == 1
    assert "'new'" in warnings[0]
    assert encoder.get_output_indices(["x"]).tolist() == [0, 1]
    assert encoder.transform(table.take([0, 1]))[1] == []


def test_infrequent_levels_get_no_column():
    table = read_dataframe(pd.DataFrame({"kind": [f"k{i}" for i in range(300)] + ["z"] * 400}))
    encoder = Encoder.fit(table, ["kind"])
    X, warnings = encoder.transform(table)
    assert (X.shape[1], encoder.output_names[-1], warnings) == (100, "kind=z", [])


def test_dates_yield_trend_and_spanned_cycles():
    table = read_dataframe(pd.DataFrame({"day": pd.date_range("2024-01-01", periods=30)}))
    encoder = Encoder.fit(table, ["day"])
    X, _ = encoder.transform(table)
    assert encoder.output_names == ["day", "day (week sin)", "day (week cos)"]
    assert (np.diff(X[:, 0]) > 0).all()
    np.testing.assert_allclose(X[:7, 1:], X[7:14, 1:], atol=1e-9)
    assert len(np.unique(X[:7, 1:].round(6), axis=0)) == 7


def test_joined_tables_keep_sparse_data_sparse():
    sparse_table = read_array(sparse.eye_array(40, format="csr")).rename({"1": "first"})
    joined = Table.concatenate_columns(
        [sparse_table, read_dataframe(pd.DataFrame({"kind": ["a", "b"] * 20}))]
    )
    X, _ = Encoder.fit(joined, joined.names).transform(joined)
    np.testing.assert_array_equal(X.toarray(), np.c_[np.eye(40), np.tile(np.eye(2), (20, 1))])
    with pytest.raises(InputError, match="'first'"):
        Table.concatenate_columns([sparse_table, sparse_table.select(["first"])])


@pytest.mark.parametrize(
    ("scale", "key"),
    [
        ("auto", "header"),
        ("auto", "imputer/fill_values"),
        ("auto", "affine_scaler/shift"),
        ("auto", "affine_scaler/divisor"),
        ("quantile", "quantile_scaler/offsets"),
        ("quantile", "quantile_scaler/knots"),
        ("robust", "robust_scaler/width"),
        ("robust", "robust_scaler/center"),
        ("auto", "one_hot/vocabularies"),
        ("auto", "one_hot/infrequent_hashes"),
        ("auto", "date_cycles/cycles"),
    ],
)
def test_corrupt_arrays_are_rejected(scale, key):
    columns = {
        "kind": [f"k{row % 110}" for row in range(330)],
        "day": pd.date_range("2024-01-01", periods=330),
    }
    table = read_dataframe(pd.DataFrame(columns))
    arrays = Encoder.fit(table, table.names, scale).to_arrays()
    with pytest.raises(InputError, match="corrupt"):
        Encoder.from_arrays(arrays | {key: arrays[key][:-1]})


@pytest.mark.parametrize("scale", ["none", "auto", "standard", "quantile"])
@pytest.mark.parametrize("last", [3, 40])
def test_libsvm_index_absent_from_training_is_ignored_with_warning(tmp_path, scale, last):
    def read_libsvm(text, **options):
        (tmp_path / "data").write_text(text)
        return read_table(tmp_path / "data", **options)

    table = read_libsvm(f"1 1:1\n-1 {last}:1\n")
    schema = table.schema.to_prediction_schema("label", table.names[1:])
    encoder = Encoder.from_arrays(Encoder.fit(table, table.names[1:], scale).to_arrays())
    X, warnings = encoder.transform(read_libsvm("1 1:1 2:5\n", schema=schema))
    trained, training_warnings = encoder.transform(table)
    np.testing.assert_array_equal(to_dense(X), to_dense(trained)[:1])
    assert (warnings, training_warnings) == (
        ["Ignored columns that training did not have: '2'."],
        [],
    )


@pytest.mark.parametrize("scale", ["none", "standard", "minmax", "quantile", "auto", "robust"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_contiguous_and_scattered_columns_encode_identically_without_mutation(scale, is_sparse):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 9, (40, 6)) * (rng.random((40, 6)) < (0.2 if is_sparse else 0.9))
    values = np.where(rng.random(values.shape) < 0.03, np.nan, values)
    table = read_array(sparse.csr_array(values) if is_sparse else values.copy())
    assert table.is_sparse == is_sparse
    for names in (table.names, table.names[1:5]):
        block, scattered = (
            to_dense(Encoder.fit(table, order, scale).transform(table)[0])[:, : len(names)]
            for order in (names, names[::-1])
        )
        assert block == pytest.approx(scattered[:, ::-1])
    assert np.array_equal(to_dense(table.matrix), values, equal_nan=True)


def test_missing_values_get_lower_median_and_ties_get_mid_rank():
    values = np.random.default_rng(0).integers(0, 12, (60, 30)).astype(float)
    values[np.triu_indices(30)] = np.nan
    encoder = Encoder.fit(table := read_array(values), table.names, "quantile")
    medians = np.nanquantile(values, 0.5, axis=0, method="lower")
    assert np.array_equal(encoder.imputer.fill_values, medians)
    ranks = stats.rankdata(np.where(np.isnan(values), medians, values), axis=0)
    ranks -= ranks.min(axis=0)
    assert encoder.transform(table)[0][:, :30] == pytest.approx(ranks / ranks.max(axis=0))
