"""Time reading each format. Through the service, this includes sending and storing the file."""

import gzip
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import arff
import numpy as np
import openpyxl
import orjson
from pyarrow import csv, json, parquet
from python_calamine import CalamineWorkbook
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from benchmarks.sweep.context import (
    CLI,
    CLIENT,
    HTTP,
    IN_PROCESS,
    Operation,
    SweepCase,
    SweepContext,
    make_dataset,
    to_arrow_table,
)
from kernmill_solver.readers import read_table


class FormatBenchmark(NamedTuple):
    """How to write a format, the peer that reads it, and the table shapes to time."""

    write: Callable[[Path, Any, Any], object]
    peer_name: str
    peer_reader: Callable[[Path], object]
    shapes: tuple[tuple[int, int], ...] = ((300, 20), (100_000, 20))


def _write_csv(path: Path, X: Any, y: Any) -> None:
    csv.write_csv(to_arrow_table(X, y), path)


def _write_gzip(path: Path, X: Any, y: Any) -> None:
    _write_csv(path, X, y)
    path.write_bytes(gzip.compress(path.read_bytes(), 1))


def _write_jsonl(path: Path, X: Any, y: Any) -> None:
    path.write_bytes(b"\n".join(map(orjson.dumps, to_arrow_table(X, y).to_pylist())))


def _write_xlsx(path: Path, X: Any, y: Any) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for row in [[f"x{j}" for j in range(X.shape[1] + 1)], *np.column_stack([X, y]).tolist()]:
        sheet.append(row)
    workbook.save(path)


def _write_arff(path: Path, X: Any, y: Any) -> None:
    _write_csv(path, X, y)
    attributes = [f"@attribute x{j} numeric\n" for j in range(X.shape[1] + 1)]
    path.write_text(
        "".join(["@relation r\n", *attributes, "@data\n", path.read_text().split("\n", 1)[1]])
    )


FORMATS = {
    "csv": FormatBenchmark(
        _write_csv, "pyarrow", csv.read_csv, ((300, 20), (100_000, 20), (100, 20_000))
    ),
    "csv.gz": FormatBenchmark(_write_gzip, "pyarrow", csv.read_csv),
    "libsvm": FormatBenchmark(
        lambda path, X, y: dump_svmlight_file(X, y, str(path), zero_based=False),
        "scikit-learn",
        load_svmlight_file,
    ),
    "json": FormatBenchmark(
        lambda path, X, y: path.write_bytes(orjson.dumps(to_arrow_table(X, y).to_pylist())),
        "orjson",
        lambda path: orjson.loads(path.read_bytes()),
    ),
    "jsonl": FormatBenchmark(_write_jsonl, "pyarrow", json.read_json),
    "xlsx": FormatBenchmark(
        _write_xlsx,
        "calamine",
        lambda path: CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python(),
        ((300, 20), (20_000, 20)),
    ),
    "parquet": FormatBenchmark(
        lambda path, X, y: parquet.write_table(to_arrow_table(X, y), path),
        "pyarrow",
        parquet.read_table,
    ),
    "arff": FormatBenchmark(_write_arff, "liac-arff", lambda path: arff.loads(path.read_text())),
    "npz": FormatBenchmark(
        lambda path, X, y: np.savez(path, X=X, label=y), "NumPy", lambda path: dict(np.load(path))
    ),
}


def iter_read_cases(context: SweepContext) -> Iterator[SweepCase]:
    # The first workbook or large file starts the server's fork server, which must not be timed.
    path = context.directory / "first.xlsx"
    _write_xlsx(path, *make_dataset(10))
    context.client.upload(path)
    for suffix, file_format in FORMATS.items():
        for n_rows, n_features in file_format.shapes:
            name = f"{suffix}, {n_rows:,} × {n_features:,}"
            if context.is_selected(name):
                path = context.directory / f"data.{suffix}"
                file_format.write(path, *make_dataset(n_rows, n_features))
                operations: dict[str, Operation] = {
                    IN_PROCESS: partial(read_table, path),
                    HTTP: partial(context.server.upload, path.read_bytes(), path.name),
                    CLIENT: partial(context.client.upload, path),
                    CLI: partial(context.run_cli, "datasets", "upload", path),
                }
                yield SweepCase(
                    name, file_format.peer_name, partial(file_format.peer_reader, path), operations
                )
