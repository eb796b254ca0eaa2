import numpy as np
import pytest
from scipy import sparse

from kernmill_solver.common.errors import InputError
from tests.solver.readers.helpers import describe_columns, write_to_bytes


def test_npz_holds_a_matrix_and_named_columns(read):
    X = np.arange(6.0).reshape(3, 2)
    table = read(write_to_bytes(np.savez_compressed, X=X, y=np.array(["a", "b", "a"])))
    assert table.names == ["1", "2", "y"]
    assert table.get_columns(["1", "2"]).tolist() == X.tolist()
    assert table.decode_column("y").tolist() == ["a", "b", "a"]
    assert read(write_to_bytes(np.save, X)).matrix.tolist() == X.tolist()
    identity = read(write_to_bytes(sparse.save_npz, sparse.eye_array(50, format="csr")))
    assert identity.is_sparse
    np.testing.assert_array_equal(identity.matrix.toarray(), np.eye(50))


def test_pickled_objects_and_unequal_lengths_are_rejected(read):
    with pytest.raises(InputError, match="pickled"):
        read(write_to_bytes(np.savez, y=np.array([{}, {}])))
    with pytest.raises(InputError, match="same number of rows"):
        read(write_to_bytes(np.savez, X=np.ones((3, 2)), y=np.ones(2)))


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_every_scipy_sparse_layout_is_read(read, layout):
    expected = np.diag(np.arange(1.0, 11), k=2)[:10]
    table = read(write_to_bytes(sparse.save_npz, sparse.csr_array(expected).asformat(layout)))
    np.testing.assert_array_equal(table.matrix.toarray(), expected)


def test_sparse_index_out_of_range_is_rejected(read):
    arrays = {"format": "csr", "shape": [1, 2], "data": [1.0], "indices": [7], "indptr": [0, 1]}
    with pytest.raises(InputError, match="NumPy file cannot be read"):
        read(write_to_bytes(np.savez, **arrays))


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_structured_array_keeps_unicode_field_names(read):
    array = np.array([(1.5, "a")], [("重さ", "f8"), ("y", "U1")])
    assert describe_columns(read(write_to_bytes(np.save, array))) == {
        "重さ": ("number", ["1.5"]),
        "y": ("category", ["a"]),
    }
