"""One table in every format."""

import json
from datetime import datetime

import pandas as pd

from tests.solver.readers.helpers import write_to_bytes

FRAME = pd.DataFrame(
    {
        "zip": ["02139", "10001", "02139"],
        "size": [1.5, None, 3.0],
        "paid": [True, False, True],
        "joined": [datetime(2024, 1, 31), datetime(2023, 2, 1, 12), datetime(2020, 5, 5)],
        "country": ["NA", "US", None],
    }
)
EXPECTED = {
    "zip": ("category", ["02139", "10001", "02139"]),
    "size": ("number", ["1.5", None, "3"]),
    "paid": ("boolean", ["true", "false", "true"]),
    "joined": ("date", ["2024-01-31", "2023-02-01T12:00", "2020-05-05"]),
    "country": ("category", ["NA", "US", None]),
}
ARFF = """% accounts
@RELATION accounts
@attribute zip {02139,10001}
@attribute\tsize\tnumeric
@attribute joined date "yyyy-MM-dd"
@attribute 'has word' {0,1}
@data
"""


def to_json(orient, **options):
    return FRAME.to_json(orient=orient, date_format="iso", **options).encode()


FILES = {
    "csv": write_to_bytes(FRAME.to_csv, index=False),
    "xlsx": write_to_bytes(FRAME.to_excel, index=False, startrow=2, startcol=1),
    "parquet": write_to_bytes(FRAME.to_parquet),
    "jsonl": to_json("records", lines=True),
    "json records": to_json("records"),
    "json split": to_json("split"),
    "json columns": to_json("columns"),
    "json lists": json.dumps(FRAME.to_dict("list"), default=str).encode(),
    "json rows": b'{"rows": ' + to_json("records") + b"}",
}
