"""Compare reading each format with a library call that only parses it, and time one JSON row.

python -m benchmarks.reading [FORMAT ...] [--rows 200000]

Times are CPU seconds on one thread, the minimum of two runs. The library calls only split and
convert: they infer no types other than numbers, and validate nothing.
"""

import argparse
import tempfile
import time
import timeit
from pathlib import Path

import arff
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, json
from python_calamine import CalamineWorkbook
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from kernmill_solver.preprocessing.encoder import Encoder
from kernmill_solver.readers import read_array, read_json_rows, read_table

SPARSE_FEATURE_COUNT = 20_000


def make_frame(n_rows, n_features=20):
    rng = np.random.default_rng(0)
    features = {f"x{j}": rng.normal(size=n_rows).round(6) for j in range(n_features)}
    return pd.DataFrame(features | {"label": rng.choice(["yes", "no"], n_rows)})


def make_sparse_matrix(n_rows):
    X = sparse.random_array(
        (n_rows, SPARSE_FEATURE_COUNT), density=50 / SPARSE_FEATURE_COUNT, rng=0
    ).tocsr()
    csr_arrays = X.data.round(6), X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return sparse.csr_array(csr_arrays, X.shape)


def write_csv(path, n_rows, n_features=20):
    csv.write_csv(pa.Table.from_pandas(make_frame(n_rows, n_features)), path)


def format_arff_header(n_features):
    attributes = "".join(f"@attribute x{j} numeric\n" for j in range(n_features))
    return f"@relation r\n{attributes}@attribute label {{yes,no}}\n@data\n"


def write_arff(path, n_rows):
    path.write_text(format_arff_header(20) + make_frame(n_rows).to_csv(header=False, index=False))


def write_sparse_arff(path, n_rows):
    X = make_sparse_matrix(n_rows // 4).tolil()
    entries = (map("{} {},".format, *row) for row in zip(X.rows, X.data, strict=True))
    lines = (f"{{{''.join(row)}{SPARSE_FEATURE_COUNT} no}}\n" for row in entries)
    path.write_text(format_arff_header(SPARSE_FEATURE_COUNT) + "".join(lines))


def write_xlsx(path, n_rows):
    make_frame(n_rows // 10).to_excel(path, index=False)


def write_libsvm(path, n_rows):
    dump_svmlight_file(
        make_sparse_matrix(n_rows // 4), np.ones(n_rows // 4), str(path), zero_based=False
    )


def make_arff_baseline(return_type):
    return "liac-arff", lambda path: arff.loads(path.read_text(), return_type=return_type)


CSV_BASELINE = "pyarrow.csv", lambda path: csv.read_csv(path, csv.ReadOptions(use_threads=False))
# By file suffix: the writer, the library's name, and the library's reader.
CASES = {
    "csv": (write_csv, *CSV_BASELINE),
    "wide.csv": (lambda path, n_rows: write_csv(path, 100, n_rows // 10), *CSV_BASELINE),
    "libsvm": (write_libsvm, "scikit-learn", load_svmlight_file),
    "parquet": (
        lambda path, n_rows: make_frame(n_rows).to_parquet(path),
        "pandas",
        lambda path: pd.read_parquet(path, use_threads=False),
    ),
    "jsonl": (
        lambda path, n_rows: make_frame(n_rows).to_json(path, orient="records", lines=True),
        "pyarrow.json",
        lambda path: json.read_json(path, json.ReadOptions(use_threads=False)),
    ),
    "json": (
        lambda path, n_rows: make_frame(n_rows).to_json(path, orient="records"),
        "pandas",
        pd.read_json,
    ),
    "arff": (write_arff, *make_arff_baseline(arff.DENSE)),
    "sparse.arff": (write_sparse_arff, *make_arff_baseline(arff.LOD)),
    "pandas.xlsx": (write_xlsx, "pandas", lambda path: pd.read_excel(path, engine="calamine")),
    "xlsx": (
        write_xlsx,
        "calamine",
        lambda path: (
            CalamineWorkbook.from_path(path)
            .get_sheet_by_index(0, load_merged_cells=False)
            .to_python()
        ),
    ),
}


def measure_cpu_seconds(read_file, path):
    return min(timeit.repeat(lambda: read_file(path), timer=time.process_time, number=1, repeat=2))


def measure_row_encoding():
    """Return a line with the time to convert and encode one row."""
    table = read_array(np.random.default_rng(0).normal(size=(200, 60)))
    encoder = Encoder.fit(table, table.names)
    json_rows = table.matrix[:1].tolist()
    durations = timeit.repeat(
        lambda: encoder.transform(read_json_rows(json_rows, table.schema)), number=1000
    )
    return f"One row of 60 numbers, from a list to the matrix: {min(durations) * 1000:.1f} µs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rows", type=int, default=200_000)
    arguments = parser.parse_args()
    print(
        "| File | MB | Kernmill, s | Bare call | Its time, s | Ratio |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.formats:
            write_file, library, read_with_library = CASES[name]
            path = Path(directory, f"data.{name}")
            write_file(path, arguments.rows)
            kernmill_seconds = measure_cpu_seconds(read_table, path)
            library_seconds = measure_cpu_seconds(read_with_library, path)
            print(
                f"| {name} | {path.stat().st_size / 1e6:.0f} | {kernmill_seconds:.2f} | "
                f"{library} | {library_seconds:.2f} | {kernmill_seconds / library_seconds:.2f} |",
                flush=True,
            )
    print(measure_row_encoding())


if __name__ == "__main__":
    main()
