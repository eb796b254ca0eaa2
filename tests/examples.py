"""Generated data, specs and helper functions that the service tests share."""

import secrets
from functools import cached_property

import numpy as np
import psutil

from tests.servers import expect_status, wait_until

SINGLE_FIT_SPEC = {"C": 1, "evaluate": "none", "probability": False}
GAUSSIAN_FIT_SPEC = {
    "kernels": [{"type": "gaussian", "gamma": 0.3}],
    "scale": "none",
    **SINGLE_FIT_SPEC,
}
FLOWER_LABELS = ["größer", "setosa", "=SUM(A1)"]


def make_unique_name(prefix):
    return f"{prefix}-{secrets.token_hex(4)}"


def make_rings(n_rows, seed=0):
    """Return three features, and a label that is not linearly separable."""
    X = np.random.default_rng(seed).normal(size=(n_rows, 3)).round(4)
    return X, np.where(np.hypot(X[:, 0], X[:, 1]) > 1.15, 1, -1)


def format_csv(header, rows):
    lines = [header, *(["" if cell is None else str(cell) for cell in row] for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines)


def make_rings_csv(n_rows, seed=0):
    X, y = make_rings(n_rows, seed)
    return format_csv(["a", "b", "c", "y"], ([*x, label] for x, label in zip(X, y, strict=True)))


def make_flowers_csv():
    """Return CSV with a float column with missing values, an integer, a category and 3 classes."""
    rng = np.random.default_rng(1)
    rows = []
    for i in range(90):
        soil = rng.choice(["clay", "sand"])
        height = None if i % 17 == 0 else round(i % 3 + rng.normal(0, 0.2), 3)
        rows.append([height, i * 7 % 5, soil, FLOWER_LABELS[i % 3]])
    return format_csv(["height", "leaves", "soil", "kind"], rows)


class SharedExamples:
    """Datasets, specs and models on `server`, each created on first use."""

    def __init__(self, server):
        self.server = server

    @cached_property
    def rings_spec(self):
        return {
            "dataset": self.server.upload(make_rings_csv(200)),
            "target": "y",
            **GAUSSIAN_FIT_SPEC,
        }

    @cached_property
    def rings_model(self):
        return self.server.train(self.rings_spec)

    @cached_property
    def flowers_model(self):
        dataset = self.server.upload(make_flowers_csv().encode())
        kernels = [{"type": "stump", "columns": "each"}]
        return self.server.train({"dataset": dataset, "target": "kind", "kernels": kernels, "C": 1})

    @cached_property
    def long_running_spec(self):
        """A fit that outlasts any test: random labels, a huge `C` and a tiny `tolerance`."""
        rng = np.random.default_rng(2)
        table = np.column_stack([rng.normal(size=(20_000, 4)), rng.integers(0, 2, 20_000)])
        dataset = self.server.upload(format_csv(["a", "b", "c", "d", "y"], table.round(4).tolist()))
        return {
            "dataset": dataset,
            "target": "y",
            **GAUSSIAN_FIT_SPEC,
            "C": 1e8,
            "tolerance": 1e-12,
        }


def fetch_job(server, job_id):
    return expect_status(server.http.get(f"/v1/jobs/{job_id}"))


def wait_until_running(server, job_id, attempt=1):
    def is_running():
        job_state = fetch_job(server, job_id)
        assert job_state["status"] in ("queued", "running"), job_state
        return job_state["status"] == "running" and job_state["attempts"] == attempt

    wait_until(is_running, 120)


def cancel_job(server, job_id):
    return expect_status(server.http.post(f"/v1/jobs/{job_id}/cancel"))


def list_spawned_children(process):
    """Return the multiprocessing children of `process`, excluding the resource tracker."""
    children = psutil.Process(process.pid).children()
    return [child for child in children if "--multiprocessing-fork" in child.cmdline()]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get_worker_process(server):
    return (
        psutil.Process(server.worker.pid) if server.worker else list_spawned_children(server.api)[0]
    )


def get_trainer_process(server):
    return list_spawned_children(get_worker_process(server))[0]


def expect_problem(response, status, code=None):
    """Assert that `response` is a problem document with these values, and return its `detail`."""
    body = expect_status(response, status)
    assert response.headers["content-type"] == "application/problem+json"
    assert body["status"] == status
    assert body["code"] == (code or body["code"])
    return body["detail"]
