import io

import numpy as np
import pytest

from kernmill_solver.model.archive import read_archive, write_archive


@pytest.mark.parametrize(
    ("last", "itemsize"), [(0.5, 4), (0.1, 8), (1e300, 8), (2**31 - 1, 4), (2**31, 8)]
)
def test_large_array_is_downcast_only_if_lossless(last, itemsize):
    array = np.append(np.arange(50_000), last)
    file = io.BytesIO()
    write_archive(file, {}, {"a": array})
    assert np.load(io.BytesIO(file.getvalue()))["a"].itemsize == itemsize
    loaded = read_archive(file)[1]["a"]
    assert loaded.dtype == array.dtype and np.array_equal(loaded, array)
