"""Cancellation of a running importance job."""

import io

import numpy as np

from tests.examples import GAUSSIAN_FIT_SPEC, cancel_job, fetch_job, get_trainer_process
from tests.servers import expect_status, wait_until


def upload_wide_dataset(server, row_count, seed):
    X = np.random.default_rng(seed).integers(0, 100, (row_count, 400), np.int8)
    file = io.BytesIO()
    np.savez(file, X=X, y=X[:, 0] % 2)
    return server.upload(file.getvalue(), "wide.npz")


def test_cancel_stops_importance_job_without_killing_trainer(server, local_stock):
    dataset_id = upload_wide_dataset(server, 50, seed=0)
    model_id = server.train({"dataset": dataset_id, "target": "y", **GAUSSIAN_FIT_SPEC})
    trainer = get_trainer_process(server)
    # 8 million predictions in all, in batches that each take far less than the cancel timeout.
    body = {"dataset": upload_wide_dataset(server, 2000, seed=1), "repeats": 10}
    response = server.http.post(
        f"/v1/models/{model_id}/importance", json=body, headers={"Prefer": "respond-async"}
    )
    job_id = expect_status(response, 202)["id"]
    wait_until(lambda: fetch_job(server, job_id)["progress"])
    assert cancel_job(server, job_id)["status"] == "cancelled"
    server.train(local_stock.rings_spec)
    assert get_trainer_process(server).pid == trainer.pid
