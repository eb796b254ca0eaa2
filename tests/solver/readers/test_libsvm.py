import io

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from kernmill_solver.common.errors import InputError
from kernmill_solver.tables.matrix import to_dense


@pytest.mark.parametrize(("density", "zero_based"), [(0.02, False), (0.9, True)])
def test_values_match_scikit_learn_to_the_last_bit(read, density, zero_based):
    rng = np.random.default_rng(0)
    X = sparse.random_array((400, 200), density=density, rng=rng, format="csr")
    X.data *= 10.0 ** rng.integers(-30, 30, X.nnz)
    file = io.BytesIO()
    dump_svmlight_file(X, rng.normal(size=400), file, zero_based=zero_based, comment="test")
    expected, labels = load_svmlight_file(io.BytesIO(file.getvalue()), zero_based=zero_based)
    table = read(file.getvalue())
    assert table.names == ["label", *(str(j + 1 - zero_based) for j in range(200))]
    assert table.is_sparse == (density < 0.25)
    np.testing.assert_array_equal(to_dense(table.matrix), np.c_[labels, expected.toarray()])


@pytest.mark.parametrize(
    "text",
    [
        "+1 1:0.5 3:2\n-1\n-1 2:1e0\n",
        "1.000  1:.5\t3:2. \r\n\r\n-1\r\n-1 2:+1",
        "1 qid:7 3:2 1:0.5 # first\n-1 qid:7\n# note\n-1 qid:8 2:1 3:0\n",
    ],
)
def test_syntax_variants_give_the_same_matrix(read, text):
    assert to_dense(read(text).matrix).tolist() == [[1, 0.5, 0, 2], [-1, 0, 0, 0], [-1, 0, 1, 0]]


def test_labels_may_be_words_or_absent(read):
    assert read("cat 1:1\ndog 2:1\n").decode_column("label").tolist() == ["cat", "dog"]
    assert read("1,2 1:1\n3 2:1\n").decode_column("label").tolist() == ["1,2", "3"]
    assert read("1:1 2:3\n2:1\n").names == ["1", "2"]


def test_precomputed_kernel_is_detected(read):
    table = read("1 0:1 1:4 2:1\n-1 0:2 1:1 2:9\n")
    assert (table.format, table.schema.get_type_name("0")) == ("precomputed", "id")
    schema = table.schema.to_prediction_schema("label", ["1", "2"])
    assert read("1 0:? 1:2 2:3\n", schema=schema).get_columns(["1", "2"]).tolist() == [[2, 3]]


@pytest.mark.parametrize(
    "line",
    ["1 1:0.5 4:. 8.-2", "1 2:", "1 :2", "1 1:2:3", "1 -1:2", "1 1.5:2", "1 2:1 2:3", "1 2:inf"],
)
@pytest.mark.parametrize("valid_line_count", [2, 150_000])
def test_invalid_line_is_located(read, line, valid_line_count):
    with pytest.raises(InputError, match=rf"Line {valid_line_count + 1}\b"):
        read("-1 1:1.25\n" * valid_line_count + line + "\n1 3:1\n")


def test_invalid_first_line_is_still_detected_as_libsvm(read):
    with pytest.raises(InputError, match=r"Line 1: '4:\.'"):
        read("1 1:0.5 4:. 8.-2\n")
