"""Compare one-row prediction on each suite table's default model with CatBoost behind FastAPI.

    python -m benchmarks.default_serving DIRECTORY [--seconds 2]

DIRECTORY is that of `benchmarks.accuracy`. Requires `wrk`.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.accuracy import SuiteTable, create_catboost, encode_for_peers, read_suite
from benchmarks.serving import run_baseline_server, run_wrk
from tests.servers import KernmillServer, run_kernmill_server


def measure_ratio(server: KernmillServer, table: SuiteTable, duration_seconds: int) -> float:
    """Return our request rate over CatBoost's, for the first training row with no missing cell."""
    train, _ = table.read_frames()
    features = train.drop(columns=table.target)
    rows = features.dropna()[:1].to_dict("split")["data"]
    X, categorical = encode_for_peers(features)
    peer = create_catboost(table.task, categorical).fit(X, train[table.target])
    with tempfile.NamedTemporaryFile() as file:
        peer.save_model(file.name)
        os.environ["CATBOOST_MODEL"] = file.name
        with run_baseline_server("create_catboost_app", rows) as (url, _):
            peer_rate = run_wrk("FastAPI and CatBoost", url, server.key, duration_seconds, rows)
    dataset_id = server.upload(table.train_path.read_bytes(), table.train_path.name)
    task = "regression" if table.task == "regression" else "classification"
    model_id = server.train(
        {"dataset": dataset_id, "target": table.target, "task": task, "evaluate": "none"}
    )
    records = [dict(zip(features, rows[0], strict=True))]
    server.predict(model_id, records)
    url = f"{server.url}/v1/models/{model_id}/predict"
    return run_wrk("Kernmill", url, server.key, duration_seconds, records) / peer_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    arguments = parser.parse_args()
    with run_kernmill_server("embedded") as server:
        for table in read_suite(arguments.directory):
            if table.name in (arguments.only or [table.name]):
                print(table.name)
                print(f"  ratio {measure_ratio(server, table, arguments.seconds):.2f}", flush=True)


if __name__ == "__main__":
    main()
