import json

import numpy as np
import pandas as pd
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.limits import FileLimits
from kernmill_solver.parsing.raw_table import ParseOptions
from kernmill_solver.parsing.vectors import expand_vectors
from kernmill_solver.readers import read_columns, read_dataframe, read_json_rows
from kernmill_solver.readers.arrow import convert_named_columns
from kernmill_solver.tables import PassthroughType, Schema
from tests.solver.local_jobs import SINGLE_FIT
from tests.solver.readers.helpers import write_to_bytes

VECTORS = np.random.default_rng(0).integers(-99, 99, size=(12, 3)) / 8
FRAME = pd.DataFrame({"v": VECTORS.tolist(), "x": np.arange(12) % 5, "y": VECTORS @ [1, 2, 3]})
WRITERS = {
    "csv": lambda frame: frame.to_csv(index=False),
    "json": lambda frame: frame.to_json(orient="records"),
    "parquet": lambda frame: write_to_bytes(frame.to_parquet),
}


@pytest.mark.parametrize("file_format", WRITERS)
def test_vector_is_expanded_and_has_one_length(read, file_format):
    write = WRITERS[file_format]
    table = read(write(FRAME.assign(v=[None, *FRAME.v[1:]])))
    assert table.names == ["v[0]", "v[1]", "v[2]", "x", "y"]
    np.testing.assert_array_equal(table.matrix[:, :3], [[np.nan] * 3, *VECTORS[1:]])
    invalid = write(FRAME.assign(v=[*FRAME.v[:-1], [0.5, 1.5]]))
    for schema in (None, table.schema):
        with pytest.raises(InputError, match=r"column 'v'.*has length 2.*vectors have 3"):
            read(invalid, schema=schema)


def test_numpy_text_is_a_vector_and_other_lists_are_text(read):
    frame = pd.DataFrame({"v": list(VECTORS), "tags": [[1], [2, 3]] * 6, "zips": [["1", "2"]] * 12})
    for table in (read_dataframe(frame), read(frame.to_csv(index=False))):
        assert table.names == ["v[0]", "v[1]", "v[2]", "tags", "zips"]
        np.testing.assert_array_equal(table.matrix[:, :3], VECTORS)


def test_vector_can_also_be_a_passthrough_column(read):
    schema = Schema(["v[0]", "v[1]", "v"], {"v": PassthroughType()})
    rows = [{"v": [1, 2]}]
    for table in (read_json_rows(rows, schema), read(json.dumps(rows), schema=schema)):
        assert list(map(table.get_strings, table.names)) == [["1"], ["2"], ["[1,2]"]]


def test_missing_vectors_count_against_the_cell_limit(read):
    rows = [{"v": [0.5] * 100}, *[{"v": None}] * 100]
    with pytest.raises(InputError, match="more than 1,000 cells"):
        read(json.dumps(rows), limits=FileLimits(max_cells=1000))


def test_spec_and_prediction_use_the_name_of_the_vector(jobs):
    jobs.add_dataset("main", FRAME)
    kernels = [{"type": "linear", "columns": ["v"], "scales": {"v": 2}}]
    model = jobs.train_model(kernels=kernels, C=1e4, epsilon=1e-4, **SINGLE_FIT)
    for table in (
        read_json_rows([{"v": [1, 0, 2]}], model.schema),
        read_json_rows([["[1, 0, 2]", 0]], model.schema),
        read_json_rows([[1, 0, 2, 0]], model.schema),
        read_columns({"v": np.array([[1, 0, 2]])}, model.schema),
    ):
        assert model.predict(table).predictions == pytest.approx(7, abs=0.01)
    with pytest.raises(InputError, match=r"rows\[0\], column 'v': \[1, 0\] has length 2"):
        model.predict_rows([{"v": [1, 0]}])
    with pytest.raises(InputError, match="lacks 'v', which"):
        model.predict_rows([{"x": 1}])
    model = jobs.train_model(kernels=[{"type": "linear"}], C=1, ignore=["v"], **SINGLE_FIT)
    assert model.predict_rows([{"x": 1, "v": [0]}]).warnings == []


def test_vector_element_of_a_csv_file_can_be_text(read):
    content = "v,x\n[1 2],5\n[3 4],6\n"
    table = read(content, types={"v[0]": "category", "x": "category"})
    assert (table.levels["v[0]"], table.levels["x"]) == (["1", "3"], ["5", "6"])
    schema = Schema(["v[0]", "v[1]", "x"], {"v[0]": PassthroughType()})
    assert read(content, schema=schema).get_strings("v[0]") == ["1", "3"]


def test_unknown_list_column_is_not_converted():
    raw = convert_named_columns({"Tags": [[1], [2, 3]], "extra": [[4], [5, 6]]}, "rows")
    expand_vectors(raw, Schema(["tags"]), ParseOptions())
    assert raw.text_columns["Tags"].to_pylist() == ["[1]", "[2,3]"]
    assert raw.text_columns["extra"].to_pylist() == [[4], [5, 6]]
