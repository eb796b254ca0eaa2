import io
import json

import numpy as np
import pytest
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.readers import (
    read_array,
)
from kernmill_solver.tables import Schema, Table
from tests.solver.readers.helpers import describe_columns, write_to_bytes
from tests.solver.readers.samples import FILES


@pytest.mark.parametrize("file", [FILES["csv"], b"1 1:2 90:1\n-1 40:?\n"])
def test_save_and_load_round_trip(read, tmp_path, file):
    table = read(file)
    table.save(tmp_path / "stored")
    loaded = Table.load(tmp_path / "stored")
    assert (describe_columns(loaded), loaded.missing_counts) == (
        describe_columns(table),
        table.missing_counts,
    )
    assert (loaded.is_sparse, loaded.schema.to_json()) == (table.is_sparse, table.schema.to_json())


@pytest.mark.parametrize("spill", [False, True])
def test_flipped_bit_is_rejected_or_has_no_effect(spill):
    matrix = np.random.default_rng(0).random((9, 3))
    read_array(matrix).save(file := io.BytesIO())
    rejected_count = 0
    for offset in range(file.tell()):
        changed = bytearray(file.getvalue())
        changed[offset] ^= 1
        try:
            assert np.array_equal(Table.load(io.BytesIO(changed), spill).matrix, matrix)
        except InputError as error:
            rejected_count += "corrupt" in str(error)
    assert rejected_count > matrix.nbytes


@pytest.mark.parametrize(
    ("matrix", "array_names"),
    [(np.eye(2), ["matrix"]), (sparse.csr_array(np.eye(2)), ["data", "indices", "indptr"])],
)
def test_stored_keys_are_pinned(matrix, array_names):
    table = Table(Schema(["a", "b"]), matrix, {"b": ["x", "y"]}, ["note"])
    stored = np.load(io.BytesIO(write_to_bytes(table.save)))
    assert list(stored) == ["header", *array_names]
    assert json.loads(stored["header"].tobytes()) == {
        "version": 1,
        "schema": table.schema.to_json(),
        "levels": {"b": ["x", "y"]},
        "warnings": ["note"],
    }
