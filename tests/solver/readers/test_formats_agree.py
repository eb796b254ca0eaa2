"""One random table, trained from each format and predicted by each route, gives one result."""

import json

import numpy as np
import pandas as pd
import pytest

from kernmill_solver.readers import read_columns, read_dataframe, read_json_rows
from tests.solver.local_jobs import SINGLE_FIT
from tests.solver.readers.helpers import read_content, write_to_bytes

N_ROWS = 30


def make_frame(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "amount": rng.integers(-(10**6), 10**6, N_ROWS) / 100,
            "count": rng.integers(0, 12, N_ROWS),
            "paid": rng.random(N_ROWS) < 0.5,
            "joined": pd.to_datetime(rng.integers(3000, 20_000, N_ROWS), unit="D"),
            "wait": pd.to_timedelta(rng.integers(0, 300_000, N_ROWS), unit="s"),
            "zip": rng.choice(["02139", "10001", "94103"], N_ROWS),
            "city": rng.choice(["Köln", "San Jose, CA", "O'Hare"], N_ROWS),
        }
    )
    for name in ("amount", "joined", "wait", "city"):
        frame[name] = frame[name].mask(rng.permutation(N_ROWS) < 2)
    vectors = rng.integers(-99, 99, (N_ROWS, 2)) / 8
    return frame.assign(vector=vectors.tolist(), y=rng.integers(-999, 999, N_ROWS) / 100)


def to_records(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso"))


def to_strings(frame):
    return frame.astype(str).where(frame.notna(), "")


def format_arff(frame):
    types = {"joined": 'date "yyyyMMdd"', "zip": "{02139,10001,94103}", "paid": "{True,False}"}
    types |= dict.fromkeys(["amount", "count", "y"], "numeric")
    cells = to_strings(frame.assign(joined=frame.joined.dt.strftime("%Y%m%d")))
    header = "".join(f"@attribute {name} {types.get(name, 'string')}\n" for name in frame)
    lines = (",".join(f'"{cell}"' if cell else "?" for cell in row) for row in cells.to_numpy())
    return f"@relation r\n{header}@data\n" + "\n".join(lines)


WRITERS = {
    "csv": lambda frame: frame.to_csv(index=False),
    "german csv": lambda frame: frame.to_csv(
        index=False, sep=";", decimal=",", date_format="%d.%m.%Y"
    ),
    "xlsx": lambda frame: write_to_bytes(
        frame.assign(wait=to_strings(frame).wait).to_excel, index=False
    ),
    "parquet": lambda frame: write_to_bytes(frame.to_parquet),
    "json": lambda frame: json.dumps(to_records(frame)),
    "quoted json": lambda frame: to_strings(frame).to_json(orient="split"),
    "pandas jsonl": lambda frame: frame.assign(wait=to_strings(frame).wait).to_json(
        orient="records", lines=True
    ),
    "arff": format_arff,
    "npz": lambda frame: write_to_bytes(
        np.savez,
        **{name: cells.to_numpy(str) for name, cells in to_strings(frame).items()}
        | {"paid": frame.paid, "count": frame["count"], "joined": frame.joined, "wait": frame.wait},
    ),
}
MEMORY_ROUTES = {
    "data frame": read_dataframe,
    "json objects": lambda frame, schema: read_json_rows(to_records(frame), schema),
    "python lists": lambda frame, schema: read_json_rows(frame.to_numpy()[:, :-1].tolist(), schema),
    "text tensors": lambda frame, schema: read_columns(dict(to_strings(frame).items()), schema),
}


@pytest.mark.parametrize("seed", [0, 1])
def test_every_pair_of_formats_agrees(jobs, seed):
    frame = make_frame(seed)
    files = {name: write(frame) for name, write in WRITERS.items()}
    tables = {"data frame": read_dataframe(frame)}
    tables |= {name: read_content(content) for name, content in files.items()}
    expected_by_type = {}
    for training_format, jobs.tables["main"] in tables.items():
        model = jobs.train_model(kernels=[{"type": "gaussian"}], C=1, tolerance=1e-7, **SINGLE_FIT)
        # The strings "True" and "False" are a category, which is not encoded as a boolean is.
        paid_type = model.schema.get_type_name("paid")
        assert paid_type == (
            "category" if training_format in ("quoted json", "arff") else "boolean"
        )
        inputs = {name: read_content(files[name], schema=model.schema) for name in files}
        inputs |= {name: route(frame, model.schema) for name, route in MEMORY_ROUTES.items()}
        for route, table in inputs.items():
            prediction = model.predict(table)
            expected = expected_by_type.setdefault(paid_type, prediction.scores)
            pair = f"trained on {training_format}, predicted from {route}"
            np.testing.assert_allclose(prediction.scores, expected, atol=1e-4, err_msg=pair)
            assert prediction.warnings == [], pair
    assert np.ptp(expected) > 0.5
