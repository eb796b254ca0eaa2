"""Validating an uploaded model file, and storing it unchanged."""

from pathlib import Path
from typing import Any

from sqlalchemy import Engine

from kernmill_app.core.subprocesses import run_in_subprocess
from kernmill_app.store.blobs.chunking import FileContent
from kernmill_app.store.repositories import models
from kernmill_solver.model.model import Model

MAX_IN_PROCESS_BYTES = 32 << 20
"""A larger file is validated in a subprocess, which must first import the solver."""


def import_model(engine: Engine, path: Path) -> str:
    """Store the model file at `path`, and return its new id."""
    if path.stat().st_size <= MAX_IN_PROCESS_BYTES:
        summary, dataset_hashes = _describe_model_file(path)
    else:
        summary, dataset_hashes = run_in_subprocess(_describe_model_file, path)
    with (
        path.open("rb") as file,
        models.store_model_file(engine, FileContent.from_file(file), summary, dataset_hashes) as (
            _,
            model_id,
        ),
    ):
        return model_id


def _describe_model_file(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    with path.open("rb") as file:
        model = Model.load(file)
    return model.describe(), model.metadata.datasets
