"""Kernmill runs in a directory that has the user's own `app.py`, `solver.py` and `worker.py`."""

import io
import subprocess
import sys

import pandas as pd
import pytest

from tests.servers import KernmillServer

ESTIMATOR_SCRIPT = """
from kernmill import KernelClassifier

estimator = KernelClassifier("linear", C=1, probability=False)
estimator.fit([[0], [1], [8], [9]], list("aabb"))
print(*estimator.predict([[0], [9]]))
"""


@pytest.fixture
def decoy_directory(tmp_path):
    """A directory whose modules fail the test if any process imports them."""
    for name in ("app", "solver", "worker", "migrations"):
        marker = tmp_path / f"{name}.imported"
        (tmp_path / f"{name}.py").write_text(f"open({str(marker)!r}, 'w').close()\n")
    yield tmp_path
    assert not list(tmp_path.glob("*.imported"))


def test_estimator_ignores_decoy_modules(decoy_directory):
    script = decoy_directory / "train.py"
    script.write_text(ESTIMATOR_SCRIPT)
    output = subprocess.check_output([sys.executable, script], cwd=decoy_directory, text=True)
    assert output.split() == ["a", "b"]


def test_service_ignores_decoy_modules(decoy_directory):
    # A workbook is read by a child of the fork server, which imports by module name.
    workbook = io.BytesIO()
    frame = pd.DataFrame({"x": [0.5, 1.5, 8.5, 9.5], "label": list("aabb")})
    frame.to_excel(workbook, index=False)
    spec = {"kernels": [{"type": "linear"}], "C": 1, "evaluate": "none", "probability": False}

    with KernmillServer(decoy_directory) as server:
        dataset_id = server.upload(workbook.getvalue(), "data.xlsx")
        model_id = server.train(spec | {"dataset": dataset_id, "target": "label"})
        assert server.predict(model_id, [[0], [9]])["predictions"] == ["a", "b"]
