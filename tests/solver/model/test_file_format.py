"""Pins the keys of a model file. Changing one requires a new format version."""

import io
import json

import numpy as np
import pytest

from kernmill_solver.preprocessing.hashing import hash_strings
from tests.solver.explain.helpers import make_mixed_data, make_sparse_counts
from tests.solver.local_jobs import SINGLE_FIT, LocalJobs
from tests.solver.model.helpers import serialize_model

# fmt: off
HEADER_KEYS = {
    "format", "format_version", "spec", "labels", "solution", "metrics", "warnings", "leaderboard",
    "scored_ids", "version", "datasets", "schema", "grams", "slope", "intercept", "permutations",
    "log_link", "cutoff", "last_time",
}
COMMON_ARRAY_KEYS = {
    "header", "row_hashes", "id_hashes",
    "encoder/header", "encoder/absent_columns",
    "encoder/imputer/fill_values", "encoder/imputer/missing_columns",
    "machine/term_source", "machine/term_profile", "machine/term_degree", "machine/term_gamma",
    "machine/term_coef0", "machine/term_weight",
    "machine/source_statistic", "machine/source_power", "machine/source_movable",
    "machine/source_starts", "machine/source_columns",
    "machine/coefficients_starts", "machine/coefficients_columns", "machine/coefficients_values",
    "machine/biases", "machine/origin", "machine/balanced",
    "catalog/request", "catalog/column_set", "catalog/divisor", "catalog/gamma", "catalog/degree",
    "catalog/coef0", "catalog/power", "catalog/weight",
    "evidence/support_rows", "evidence/sample_rows",
}
EVALUATED_DENSE_ARRAY_KEYS = {
    "encoder/quantile_scaler/knots", "encoder/quantile_scaler/ranks",
    "encoder/quantile_scaler/offsets", "encoder/date_cycles/cycles",
    "encoder/one_hot/vocabularies", "encoder/one_hot/infrequent_hashes",
    "ranges/columns", "ranges/bounds",
    "machine/support", "catalog/spread", "evidence/sample", "evidence/permutations",
    "out_of_fold/row", "out_of_fold/fold", "out_of_fold/actual", "out_of_fold/predicted",
    "out_of_fold/score", "out_of_fold/probabilities",
}
SPARSE_ARRAY_KEYS = {
    "encoder/affine_scaler/shift", "encoder/affine_scaler/divisor",
    "machine/support_starts", "machine/support_columns", "machine/support_values",
    "evidence/sample_starts", "evidence/sample_columns", "evidence/sample_values",
}
# fmt: on


def read_arrays(model):
    return dict(np.load(io.BytesIO(serialize_model(model))))


def parse_json(array):
    return json.loads(array.tobytes())


@pytest.fixture(scope="module")
def evaluated_model(tmp_path_factory):
    jobs = LocalJobs(tmp_path_factory.mktemp("data"))
    data, signal = make_mixed_data(120)
    jobs.add_dataset("main", data.assign(y=signal > np.median(signal)))
    kernels = [{"type": "stump"}, {"type": "gaussian"}]
    return jobs.train_model(kernels=kernels, C=1, scale="quantile", importance=True)


def test_array_keys_of_dense_evaluated_model(evaluated_model):
    assert set(read_arrays(evaluated_model)) == COMMON_ARRAY_KEYS | EVALUATED_DENSE_ARRAY_KEYS


def test_array_keys_of_sparse_model(tmp_path):
    jobs = LocalJobs(tmp_path)
    jobs.add_dataset("main", make_sparse_counts(120, 150)[2], "libsvm")
    model = jobs.train_model(target="label", kernels=[{"type": "linear"}], C=1, **SINGLE_FIT)
    assert set(read_arrays(model)) == COMMON_ARRAY_KEYS | SPARSE_ARRAY_KEYS


def test_array_keys_of_model_with_scales_and_weights(tmp_path):
    jobs = LocalJobs(tmp_path)
    jobs.add_dataset("main", {"x": np.sqrt(np.arange(20)), "y": np.arange(20) % 2})
    kernels = [{"type": "stump", "scales": {"x": 2}, "weight": 3}]
    arrays = read_arrays(jobs.train_model(kernels=kernels, C=1, **SINGLE_FIT))
    assert arrays["machine/source_scales"].tolist() == [2]
    assert arrays["catalog/weight"].tolist() == [3]
    assert arrays["catalog/variance"].shape == (1,)


def test_array_keys_of_intervals(tmp_path):
    jobs = LocalJobs(tmp_path)
    jobs.add_dataset("main", {"x": np.sqrt(np.arange(20)), "y": np.sin(np.arange(20))})
    arrays = read_arrays(jobs.train_model(kernels=[{"type": "stump"}], C=1))
    names = {key.removeprefix("intervals/") for key in arrays if key.startswith("intervals/")}
    assert names == {"knots", "scales", "ratios", "is_non_negative"}


def test_keys_of_model_with_views(tmp_path):
    jobs = LocalJobs(tmp_path)
    jobs.add_dataset(
        "main", {"a": np.sqrt(np.arange(20)), "b": np.sin(np.arange(20)), "y": [0, 1] * 10}
    )
    arrays = read_arrays(jobs.train_model(views={"first": ["a"]}, kernels=[{"type": "stump"}], C=1))
    header = parse_json(arrays["header"])
    assert set(header) - HEADER_KEYS == {"views", "view_permutations"}
    assert header["views"] == {"first": [0], "(other columns)": [1]}
    assert arrays["evidence/view_permutations"].shape == (2, 4)


def test_header_keys(evaluated_model):
    header = parse_json(read_arrays(evaluated_model)["header"])
    assert set(header) == HEADER_KEYS
    assert (header["format"], header["format_version"]) == ("kernmill-model", 3)
    assert set(header["solution"]) == {
        "objective",
        "duality_gap",
        "converged",
        "strategy",
        "device",
        "centers",
    }
    assert set(header["permutations"]) == {"metric", "rows"}


def test_encoder_json(evaluated_model):
    arrays = read_arrays(evaluated_model)
    assert parse_json(arrays["encoder/header"]) == {
        "version": 2,
        "features": ["price", "age", "plan", "member", "joined", "branch"],
        "is_sparse": False,
        "scaler": "quantile_scaler",
        "generators": [
            {"type": "missing_indicator", "features": ["age"]},
            {"type": "date_cycles", "features": ["joined"]},
            {"type": "one_hot", "features": ["plan"]},
        ],
    }
    assert parse_json(arrays["encoder/date_cycles/cycles"]) == [["year", "week"]]
    (vocabulary,) = parse_json(arrays["encoder/one_hot/vocabularies"])
    assert sorted(vocabulary.pop("levels")) == ["<b>pro</b>", "basic", "team"]
    assert vocabulary == {"has_missing_column": True, "infrequent_count": 0}


def test_string_hash_is_64_bit_blake2b():
    # The output of `printf abc | b2sum -l 64`.
    assert hash_strings(["abc"]).tobytes().hex() == "d8bb14d833d59559"
