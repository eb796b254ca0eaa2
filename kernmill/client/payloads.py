"""Serialization of paths, arrays and data frames for requests, and parsing of npz responses.

NumPy, SciPy and Arrow are imported lazily, because they dominate the start-up time.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO, Any, NamedTuple

from kernmill.client.transport import to_json

LABEL_COLUMN = "label"
"""The name of the column that holds `y`."""

_MAX_SPOOLED_BYTES = 16 << 20


class Payload(NamedTuple):
    file: IO[bytes]
    name: str


def is_data_frame(data: Any) -> bool:
    return hasattr(data, "columns")


def is_regular_file(data: Any) -> bool:
    return isinstance(data, str | PathLike) and Path(data).is_file()


@contextmanager
def open_payload(data: Any, y: Any = None) -> Iterator[Payload]:
    """Open `data` as a seekable file, so that each retry can send it from the start."""
    is_path = isinstance(data, str | PathLike)
    if y is not None and (is_path or hasattr(data, "read")):
        raise TypeError("`y` cannot be used when `data` is a file. Set `target` to a column name.")
    if is_regular_file(data):
        with open(data, "rb") as file:
            yield Payload(file, "".join(filter(str.isprintable, Path(data).name)))
        return
    with tempfile.SpooledTemporaryFile(_MAX_SPOOLED_BYTES) as file:
        if is_path:  # A pipe can be read only once.
            with open(data, "rb") as pipe:
                shutil.copyfileobj(pipe, file)
            yield Payload(file, "upload")
        else:
            yield Payload(file, _write_data(file, data, y))


def _write_data(file: IO[bytes], data: Any, y: Any) -> str:
    """Serialize `data` and `y` to `file`, and return the file name to upload it under."""
    if hasattr(data, "read"):
        shutil.copyfileobj(getattr(data, "buffer", data), file)
        return "upload"
    if is_data_frame(data) or isinstance(data, dict):
        _write_frame(file, data, y)
        return "frame.parquet"
    if getattr(getattr(data, "dtype", None), "kind", "O") in "biuf":
        _write_matrix(file, data, y)
        return "array.npz"
    rows = list(data)
    if y is not None:
        rows = [_add_label(row, label) for row, label in zip(rows, y, strict=True)]
    file.write(to_json(rows))
    return "rows.json"


def _add_label(row: Any, label: Any) -> dict[str, Any]:
    record = row if isinstance(row, dict) else {str(j): value for j, value in enumerate(row, 1)}
    _check_label_column_unused(record)
    return record | {LABEL_COLUMN: label}


def _check_label_column_unused(column_names: Any) -> None:
    if LABEL_COLUMN in column_names:
        raise ValueError(f"`data` already has a column `{LABEL_COLUMN}`. Rename it, or omit `y`.")


def _write_frame(file: IO[bytes], frame: Any, y: Any) -> None:
    from pyarrow import parquet

    from kernmill_solver.readers.arrow import to_arrow_column
    from kernmill_solver.readers.memory import to_arrow_table

    table = to_arrow_table(frame)
    if y is not None:
        _check_label_column_unused(table.column_names)
        table = table.append_column(LABEL_COLUMN, to_arrow_column(y))
    parquet.write_table(table, file)


def _write_matrix(file: IO[bytes], matrix: Any, y: Any) -> None:
    import numpy as np

    if matrix.ndim != 2:
        raise ValueError(f"`data` has shape {matrix.shape}; expected (n_rows, n_features).")
    if np.ma.is_masked(matrix):  # `np.savez` would drop the mask and keep the masked values.
        matrix = matrix.astype(float).filled(np.nan)
    arrays: dict[str, Any] = {"X": matrix}
    if hasattr(matrix, "tocsr"):
        csr = matrix.tocsr()
        arrays = {"format": b"csr", "shape": csr.shape}
        arrays |= {name: getattr(csr, name) for name in ("data", "indices", "indptr")}
    if y is not None:
        labels = np.asarray(y)
        labels = np.array(labels.tolist()) if labels.dtype == object else labels
        if labels.dtype == object:  # `np.savez` would pickle it. An empty string means missing.
            labels = np.array(["" if label is None else str(label) for label in labels])
        arrays[LABEL_COLUMN] = labels
    np.savez(file, **arrays)


def read_explanation(file: IO[bytes]) -> dict[str, Any]:
    """Parse an npz explain response into a dict of arrays and metadata."""
    import numpy as np

    file.seek(0)
    with np.load(file, allow_pickle=False) as archive:
        explanation = dict(archive)
    explanation |= json.loads(explanation.pop("about").tobytes())
    for name, labels in explanation.pop("labels").items():
        dtype = object if isinstance(labels[0], str) else None
        explanation[name] = np.array(labels, dtype)[explanation[name]]
    if "indptr" in explanation:
        from scipy import sparse

        csr_arrays = tuple(map(explanation.pop, ("data", "indices", "indptr")))
        shape = (len(explanation["score"]), len(explanation["names"]))
        explanation["contributions"] = sparse.csr_array(csr_arrays, shape)
    return explanation
