"""Shared by the sweep's sections: the server and its interfaces, cases, and generated data."""

import subprocess
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pyarrow as pa
from pyarrow import csv

import kernmill
from tests.servers import KernmillServer

Operation = Callable[[], object]

INTERFACES = ("In process", "HTTP", "V2", "Client", "CLI", "Dashboard")
IN_PROCESS, HTTP, V2, CLIENT, CLI, DASHBOARD = INTERFACES


@dataclass
class SweepCase:
    """One row of the table.

    Attributes
    ----------
    name : str
    peer_name : str
    peer_operation : callable
        The baseline: a library call, or the usual tool.
    operations : dict
        Kernmill's equivalent, for each of `INTERFACES` that offers it.
    """

    name: str
    peer_name: str
    peer_operation: Operation
    operations: dict[str, Operation]


class SweepContext:
    """A running server, and `is_selected`, which says whether to run the case with a name."""

    def __init__(self, server: KernmillServer, is_selected: Callable[[str], bool]) -> None:
        self.server = server
        self.directory = server.directory
        self.client = kernmill.Client(server.url, server.key)
        self.is_selected = is_selected

    def send_request(self, method: str, path: str, **options: Any) -> httpx.Response:
        return self.server.http.request(method, path, **options).raise_for_status()

    def run_cli(self, *arguments: object) -> None:
        if arguments[0] == "train":  # Use a new file name, or a repeat would skip the upload.
            link = self.directory / f"{uuid.uuid4().hex}.csv"
            link.hardlink_to(str(arguments[1]))
            arguments = ("train", link, *arguments[2:])
        command = [sys.executable, "-m", "kernmill", *map(str, arguments)]
        result = subprocess.run(
            command, env=self.server.env, cwd=self.directory, capture_output=True
        )
        if result.returncode:
            raise RuntimeError(result.stderr.decode())

    def write_csv(self, X: np.ndarray, y: np.ndarray | None = None) -> Path:
        path = self.directory / "data.csv"
        csv.write_csv(to_arrow_table(X, y), path)
        return path


def to_arrow_table(X: np.ndarray, y: np.ndarray | None = None) -> pa.Table:
    """Name the columns as Kernmill names those of an array: "1", "2" and so on."""
    arrays = {str(j): column for j, column in enumerate(X.T, 1)}
    return pa.table(arrays if y is None else arrays | {"label": y})


def make_dataset(
    n_rows: int, n_features: int = 20, n_classes: int = 2, seed: int = 0
) -> tuple[Any, Any]:
    """Return features in [0, 1] and a noisy nonlinear target, continuous if `n_classes` is 0."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, n_features)).round(5)
    signal = np.sin(5 * X[:, 0]) + 3 * X[:, 1] * X[:, 2] - 2 * np.abs(X[:, 3] - 0.5)
    signal += 0.15 * rng.normal(size=n_rows)
    if n_classes <= 2:
        return X, (signal > np.median(signal)).astype(int) if n_classes else signal.round(5)
    y = rng.permutation(n_rows) % n_classes
    centers = np.random.default_rng(1).random((n_classes, n_features))
    return (0.5 * X + 0.5 * centers[y]).round(5), y
