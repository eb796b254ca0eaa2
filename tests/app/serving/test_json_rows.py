"""Decoding JSON rows in chunks must equal decoding the whole body."""

import json
from itertools import chain

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernmill_app.serving import json_codec, json_rows
from kernmill_solver.common.errors import InputError
from kernmill_solver.readers import read_dataframe, read_json_rows, read_table
from tests.solver.explain.helpers import make_mixed_data, make_sparse_counts

FRAME = make_mixed_data(200)[0]
SCHEMA = read_dataframe(FRAME).schema
ROWS = orjson.loads(FRAME.to_json(orient="records"))
CHUNK_BYTES = 200

CELLS = st.none() | st.integers(-9, 9) | st.text('[]{},"\\ aé', max_size=6)
ARBITRARY_ROWS = st.lists(
    st.lists(CELLS | st.lists(CELLS, max_size=2), max_size=4)
    | st.dictionaries(st.text('a},{"'), CELLS, max_size=3)
    | CELLS,
    max_size=8,
)


def decode_in_chunks(body, chunk_bytes):
    return list(chain.from_iterable(json_codec.iter_row_chunks(body, chunk_bytes)))


def read_rows(rows, schema=SCHEMA):
    return json_rows.read_rows(json_codec.encode_json({"rows": rows}), schema, CHUNK_BYTES)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(ARBITRARY_ROWS, st.integers(1, 30), st.sampled_from([None, 1]), st.data())
def test_chunks_match_the_standard_parser(rows, chunk_bytes, indent, data):
    body = json.dumps({"rows": rows}, indent=indent).encode()
    assert decode_in_chunks(body, chunk_bytes) == rows
    index = data.draw(st.integers(9, len(body) - 1))
    replacement = data.draw(st.sampled_from([b"", b",", b"]", b"[", b'"', b"\\", b"}", b"1"]))
    edited = body[:index] + replacement + body[index + 1 :]
    try:
        expected = json.loads(edited)["rows"]
    except (ValueError, KeyError):
        expected = None
    if isinstance(expected, list):
        assert decode_in_chunks(edited, chunk_bytes) == expected
    else:
        with pytest.raises(InputError):
            decode_in_chunks(edited, chunk_bytes)


def test_brackets_in_strings_do_not_enlarge_chunks():
    body = orjson.dumps({"rows": [['"],["\\' * 3]] * 100})
    assert max(map(len, json_codec.iter_row_chunks(body, CHUNK_BYTES))) < 10


def test_syntax_error_is_located_in_the_whole_body():
    body = ('{"rows": [\n' + '["é"],\n' * 100 + '["é"],' * 100 + "[oops]]}").encode()
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(body)
    position = f"line {expected.value.lineno}, column {expected.value.colno}"
    with pytest.raises(InputError, match=position):
        decode_in_chunks(body, CHUNK_BYTES)


@pytest.mark.parametrize(
    "rows",
    [ROWS, [*ROWS, ROWS[0] | {"note": 1}], [row | {"plan": "},{" * 40} for row in ROWS]],
    ids=["categories", "late extra column", "brackets in text"],
)
def test_table_matches_reading_all_rows_at_once(rows):
    actual, expected = read_rows(rows), read_json_rows(rows, SCHEMA)
    np.testing.assert_array_equal(actual.matrix, expected.matrix)
    assert (actual.levels, actual.warnings) == (expected.levels, expected.warnings)


def test_invalid_row_is_indexed_among_all_rows():
    with pytest.raises(InputError, match=r"rows\[200\]"):
        read_rows([*ROWS, [1]])


def test_rows_keyed_by_feature_index_stay_sparse(tmp_path):
    X, _, text = make_sparse_counts(100, 300)
    path = tmp_path / "words.svm"
    path.write_text(text)
    rows = [{str(j + 1): row[j] for j in np.flatnonzero(row)} for row in X]
    schema = read_table(path).schema
    schema = schema.to_prediction_schema("label", schema.names[1:])
    np.testing.assert_array_equal(read_rows(rows, schema).matrix.toarray(), X)


@pytest.mark.parametrize("row_count", [0, 1, json_codec.VALUES_PER_CHUNK + 1])
def test_encoding_in_chunks_matches_encoding_at_once(row_count):
    document = {"a": "b", "c": np.arange(2.0 * row_count).reshape(-1, 2), "d": None}
    assert b"".join(json_codec.iter_json_chunks(document)) == json_codec.encode_json(document)
