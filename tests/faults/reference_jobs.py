"""Job specs for fault injection, and the reference models that they must produce."""

import io
import tempfile
from functools import cache, cached_property
from pathlib import Path

import numpy as np

import kernmill
from kernmill_app.store.db.schema import models
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.readers import read_table
from kernmill_solver.spec import parse_spec
from tests.examples import GAUSSIAN_FIT_SPEC, SharedExamples, format_csv, make_rings

SMALL_SPEC = {"target": "y", **GAUSSIAN_FIT_SPEC}
# Twelve candidates, searched six times: once for the model, and once in each outer fold.
LARGE_SPEC = {
    "target": "y",
    "kernels": [{"type": "gaussian"}],
    "search": {"C": [1, 10, 100], "gamma": [0.1, 0.3, 1, 3]},
}


def make_noisy_rings_csv(row_count):
    X, y = make_rings(row_count)
    y[::7] *= -1
    return format_csv(["a", "b", "c", "y"], ([*x, label] for x, label in zip(X, y, strict=True)))


def summarize_model(model):
    """Return the training results that must be bit-identical to the reference's."""
    description = model.describe()
    scores = model.predict(make_rings(50, seed=1)[0].tolist()).scores
    return [description["metrics"], description["solution"], np.asarray(scores).tolist()]


class ReferenceJobs(SharedExamples):
    def __init__(self, cluster, row_count=1500):
        super().__init__(cluster)
        self._content = make_noisy_rings_csv(row_count)
        self._dataset_id = cluster.upload(self._content)
        self.small_spec = SMALL_SPEC | {"dataset": self._dataset_id}
        self.large_spec = LARGE_SPEC | {"dataset": self._dataset_id}

    @cached_property
    def memory_intensive_spec(self):
        """Its table takes 64 MB, which is more than the allocator retains as free memory."""
        X = np.random.default_rng(0).integers(0, 9, (20_000, 400), np.int8)
        file = io.BytesIO()
        np.savez(file, X=X, y=X[:, 0] % 2)
        return SMALL_SPEC | {"dataset": self.server.upload(file.getvalue(), "wide.npz")}

    def assert_succeeded(self, job):
        """Assert that `job` stored exactly one model, equal to one trained in this process."""
        assert job["status"] == "succeeded", job
        response = self.server.http.get(f"/v1/models/{job['model']}/export")
        response.raise_for_status()
        name = "large" if "search" in job["spec"] else "small"
        assert summarize_model(
            kernmill.load(io.BytesIO(response.content))
        ) == _compute_expected_summary(name, self._content)
        model_rows = self.server.fetch_rows(models.select().where(models.c.job == job["id"]))
        assert [model.id for model in model_rows] == [job["model"]]


@cache
def _compute_expected_summary(name, content):
    spec = parse_spec({"small": SMALL_SPEC, "large": LARGE_SPEC}[name] | {"dataset": "main"})
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write(content)
        file.flush()
        table = read_table(Path(file.name), name="data.csv")
    model_file = io.BytesIO()
    train_model(spec, lambda _: table).save(model_file)
    model_file.seek(0)
    return summarize_model(kernmill.load(model_file))
