import io
import zipfile

import numpy as np
import pytest

from kernmill_solver.tables.npz import NpzError, load_npz, write_npz
from tests.solver.readers.helpers import write_to_bytes


@pytest.mark.parametrize("spill", [False, True])
def test_load_npz_reads_numpy_savez(spill):
    by_column = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    arrays = {"matrix": by_column, "none": np.empty(0, np.int32)}
    np.savez(file := io.BytesIO(), **arrays)
    np.testing.assert_equal(load_npz(file, spill=spill), arrays)


def test_numpy_loads_write_npz():
    arrays = {"a/b": np.asfortranarray(np.arange(6).reshape(2, 3)), "scalar": np.array(1.5)}
    np.testing.assert_equal(dict(np.load(io.BytesIO(write_to_bytes(write_npz, arrays)))), arrays)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (write_to_bytes(np.savez, a=np.array([{}])), "pickled"),
        (write_to_bytes(np.savez, a=np.array(["text"])), "non-numeric"),
        (write_to_bytes(np.savez_compressed, a=np.zeros(100_000)), "declares 800,128 bytes"),
        (b"not an archive", "BadZipFile"),
    ],
    ids=["pickle", "text", "compressed", "not zip"],
)
def test_unsafe_archive_is_rejected_by_default(content, reason):
    with pytest.raises(NpzError, match=reason):
        load_npz(io.BytesIO(content))


def test_declared_shape_is_checked_before_allocation():
    with (
        zipfile.ZipFile(file := io.BytesIO(), "w") as archive,
        archive.open("a.npy", "w") as member,
    ):
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(NpzError, match="has only 128 bytes"):
        load_npz(file)
