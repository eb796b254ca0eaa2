import numpy as np
import pandas as pd

from kernmill_solver.readers import (
    read_dataframe,
)
from kernmill_solver.readers.memory import to_arrow_table
from tests.solver.readers.helpers import describe_columns, write_to_bytes
from tests.solver.readers.samples import EXPECTED, FRAME


def test_dataframe_gives_the_same_table():
    assert describe_columns(read_dataframe(FRAME)) == EXPECTED


def test_interval_and_nested_columns_are_read_as_text(read):
    frame = pd.DataFrame({"bin": pd.cut([1, 9, 99], [0, 5, 10]), "tags": [["a"], [], None]})
    table = read_dataframe(frame)
    assert table.get_strings("bin") == ["(0, 5]", "(5, 10]", None]
    for tags in (table.select(["tags"]), read(write_to_bytes(frame[["tags"]].to_parquet))):
        assert (tags.schema.get_type_name("tags"), tags.missing_counts) == ("text", [1])


def test_pandas_numeric_block_equals_arrow_columns():
    frame = pd.DataFrame(
        {
            "id": np.arange(30),
            "shade": ["dark", "light"] * 15,
            "size": np.where(np.arange(30) % 7, 0.1, np.nan).astype(np.float32),
            "code": 2**53 + np.arange(30, dtype=np.uint64) % 3,
            "count": pd.array([1, None, 3] * 10, "Int64"),
            "far": [1e30, -2.5] * 15,
            "flag": [True, False] * 15,
        }
    )
    table = read_dataframe(frame)
    assert describe_columns(table) == describe_columns(read_dataframe(to_arrow_table(frame)))
    assert len(table.levels["code"]) == 3 and table.schema.get_type_name("id") == "id"
