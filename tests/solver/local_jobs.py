"""Datasets parsed from files as uploads are, and training jobs on them, without a server."""

import numpy as np
import pandas as pd
import pytest

from kernmill_solver.common.limits import JobLimits
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.pipeline.validation import check_job
from kernmill_solver.readers import read_table
from kernmill_solver.spec import parse_spec
from kernmill_solver.training_data.config import DEFAULT_TRAINING_CONFIG
from kernmill_solver.training_data.resolved_job import resolve_job

SINGLE_FIT = {"evaluate": "none", "probability": False}


class LocalJobs:
    """Specs default to the dataset "main" and the target "y"."""

    def __init__(self, directory):
        self.directory = directory
        self.tables = {}

    def add_dataset(self, name, data, suffix="csv", **csv_options):
        path = self.directory / f"{name}.{suffix}"
        if isinstance(data, str):
            path.write_text(data)
        else:
            pd.DataFrame(data).to_csv(path, index=False, **csv_options)
        self.tables[name] = read_table(path, name=path.name)
        return self.tables[name]

    def load_table(self, name):
        return self.tables[name]

    def build_spec(self, **fields):
        return parse_spec({"dataset": "main", "target": "y", **fields})

    def check_job(self, **fields):
        job = resolve_job(self.build_spec(**fields), self.load_table, limits=JobLimits())
        check_job(job, self.load_table)

    def train_model(self, monitor=None, config=DEFAULT_TRAINING_CONFIG, **fields):
        self.check_job(**fields)
        return train_model(self.build_spec(**fields), self.load_table, monitor, config=config)


@pytest.fixture
def jobs(tmp_path):
    return LocalJobs(tmp_path)


def make_frame(X, y=None, prefix="x", **columns):
    features = {f"{prefix}{index}": X[:, index] for index in range(X.shape[1])}
    return pd.DataFrame(features | columns | ({} if y is None else {"y": y}))


def make_binary_blobs(n_rows=150, n_features=4, separation=2.5, positive_fraction=0.5, seed=0):
    """Return two Gaussian classes, "no" and "yes", whose centers are at distance `separation`."""
    rng = np.random.default_rng(seed)
    is_positive = rng.permutation(n_rows) < positive_fraction * n_rows
    X = rng.normal(size=(n_rows, n_features)) + is_positive[:, None] * separation / np.sqrt(
        n_features
    )
    return X, np.where(is_positive, "yes", "no")


def has_warning(model, *fragments):
    """Return whether one of the model's warnings contains all of `fragments`."""
    warnings = model.describe()["warnings"]
    return any(all(fragment in warning for fragment in fragments) for warning in warnings)
