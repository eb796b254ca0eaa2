import asyncio
import io
from unittest.mock import Mock

import numpy as np
import pytest

from kernmill_app.serving.micro_batcher import MicroBatcher
from kernmill_solver.model.model import Model
from tests.solver.local_jobs import SINGLE_FIT, LocalJobs

LIST_ROW = [0.1, 1, "clay"]
DICT_ROW = {"soil": "sand", "height": None, "leaves": 2}


@pytest.fixture
def model(server, local_stock):
    content = server.http.get(f"/v1/models/{local_stock.flowers_model}/export").content
    return Model.load(io.BytesIO(content))


def predict_concurrently(model, requests):
    async def submit_requests():
        batcher = MicroBatcher()
        batcher.predict(model, [LIST_ROW]).cancel()  # Simulates a disconnected client.
        return await asyncio.gather(*(batcher.predict(model, rows) for rows in requests))

    return asyncio.run(submit_requests())


def test_concurrent_requests_are_batched_into_one_call(model, monkeypatch):
    requests = [[DICT_ROW], [LIST_ROW, DICT_ROW, LIST_ROW], [LIST_ROW]]
    expected_results = [model.predict_rows(rows) for rows in requests]
    predict_rows = Mock(wraps=model.predict_rows)
    monkeypatch.setattr(model, "predict_rows", predict_rows)
    results = predict_concurrently(model, requests)
    for result, expected in zip(results, expected_results, strict=True):
        assert result.predictions.tolist() == expected.predictions.tolist()
        np.testing.assert_allclose(result.scores, expected.scores, rtol=1e-12)
        np.testing.assert_allclose(result.probabilities, expected.probabilities, rtol=1e-12)
    assert predict_rows.call_count == 1


def test_warnings_and_errors_are_isolated_per_request(model):
    valid_result, result_with_warning = predict_concurrently(
        model, [[LIST_ROW], [{**DICT_ROW, "colour": "red"}]]
    )
    assert valid_result.warnings == []
    assert "colour" in result_with_warning.warnings[0]
    invalid_result, valid_result = predict_concurrently(model, [[[1, 2]], [LIST_ROW]])
    assert invalid_result is None
    assert valid_result.scores.tolist() == model.predict_rows([LIST_ROW]).scores.tolist()


def test_range_warning_does_not_depend_on_other_requests(tmp_path):
    jobs, x = LocalJobs(tmp_path), np.linspace(0, 1, 30)
    jobs.add_dataset("main", {"x": x, "z": x**2, "soil": ["clay", "sand"] * 15, "y": x > 0.5})
    model = jobs.train_model(kernels=[{"type": "linear"}], C=1, **SINGLE_FIT)
    usual_row, outlier_row = [0.5, 0.5, "clay"], [9, 0.5, "clay"]
    requests = [[outlier_row], [usual_row], [outlier_row] + [usual_row] * 60]
    expected = [model.predict_rows(rows).warnings for rows in requests]
    assert list(map(len, expected)) == [1, 0, 0]
    assert [result.warnings for result in predict_concurrently(model, requests)] == expected
