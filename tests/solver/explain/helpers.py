"""Datasets with every column type, and the documented formula of a stump ensemble."""

import numpy as np
import pandas as pd

PERIOD_DAYS = {"year": 365.2425, "week": 7, "day": 1}


def make_mixed_data(n_rows, seed=0):
    """Return unscaled columns with missing values, and a target that depends on them."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "price": (5000 + 900 * rng.normal(size=n_rows) * (1 + seed)).round(2),
            "age": np.where(rng.random(n_rows) < 0.15, np.nan, rng.integers(18, 80, n_rows)),
            "plan": rng.choice(np.array(["basic", "<b>pro</b>", "team", None]), n_rows),
            "member": rng.random(n_rows) < 0.4,
            "joined": (np.datetime64("2020-01-01") + rng.integers(0, 900, n_rows)).astype(str),
            "branch": 7 + seed,
        }
    )
    signal = np.sin(data.price / 700) + data.age.fillna(70) / 30 + (data.plan == "team")
    return data, (signal + 0.2 * rng.normal(size=n_rows)).to_numpy()


def make_sparse_counts(n_rows, width, seed=0, density=0.04):
    """Return sparse counts, labels, and both as the text of a LIBSVM file."""
    rng = np.random.default_rng(seed)
    X = (rng.random((n_rows, width)) < density) * rng.integers(1, 5, (n_rows, width))
    X[:, 0] = (rng.random(n_rows) < 0.5) * rng.integers(1, 5, n_rows)
    X[0, -1] = 1
    y = np.where(X[:, 0] + rng.normal(0, 0.3, n_rows) > 1.5, 1, -1)
    lines = (
        " ".join([str(label), *(f"{j + 1}:{row[j]}" for j in np.flatnonzero(row))])
        for label, row in zip(y, X, strict=True)
    )
    return X.astype(float), y, "\n".join(lines) + "\n"


def make_reviews(n_rows):
    """Return a text, a number and a category, and a target `y` that depends on the word "great"."""
    rng = np.random.default_rng(0)
    vocabulary = ["the", "box", "was", "great", "but", "delivery", "very", "slow"]
    texts = [" ".join(rng.choice(vocabulary, 6)) for _ in range(n_rows)]
    data = pd.DataFrame({"review": texts, "stars": rng.integers(1, 4, n_rows)})
    is_positive = data.review.str.contains("great") | (data.stars == 3)
    return data.assign(shop=rng.choice(["north", "south"], n_rows), y=is_positive)


def compute_stump_input(stump, column):
    """Return the values that `stump` compares with its threshold, given a raw column."""
    if stump["feature"] == "missing":
        return column.isna().to_numpy(float)
    if stump["feature"] == "level":
        return (column == stump["level"]).to_numpy(float)
    if not pd.api.types.is_numeric_dtype(column):
        column = (pd.to_datetime(column) - pd.Timestamp(0)) / pd.Timedelta(days=1)
    values = column.to_numpy(float)
    if stump["feature"] != "value":
        cycle, function = stump["feature"].split()
        values = (1 + getattr(np, function)(2 * np.pi * values / PERIOD_DAYS[cycle])) / 2
    return np.where(np.isnan(values), stump["missing"], values)


def evaluate_ensemble(ensemble, data):
    total, inputs = np.full(len(data), ensemble["bias"]), {}
    for stump in ensemble["items"]:
        key = stump["column"], stump["feature"], stump["level"]
        if key not in inputs:
            inputs[key] = compute_stump_input(stump, data[stump["column"]])
        x, low, high = inputs[key], stump["low"], stump["high"]
        if low is None:
            mean_vote = np.minimum(x - high, 0)
        elif high is None:
            mean_vote = np.maximum(x - low, 0)
        else:
            mean_vote = np.clip((2 * x - low - high) / (high - low), -1, 1)
        assert stump["weight"] > 0
        total += stump["direction"] * stump["weight"] * mean_vote
    return total


def assert_close(actual, expected):
    """Compare to within 1e-6 of the largest magnitude in `expected`."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6 * np.abs(expected).max())
