"""Generated tables on which standardization and 100 one-hot levels give a useless model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.solver.preprocessing.helpers import train_and_reload

DATA_DIRECTORY = Path(__file__).with_name("data")


@pytest.mark.parametrize(
    ("name", "max_error"),
    [
        ("outlier-cell", 0.4),
        ("outlier-target", 0.5),
        ("skewed-columns", 0.06),
        ("many-levels", 0.45),
    ],
)
def test_default_job_reaches_the_expected_error(name, max_error):
    train, test = (
        pd.read_csv(DATA_DIRECTORY / f"{name}.{part}.csv.gz") for part in ("train", "test")
    )
    model = train_and_reload(train)
    errors = model.predict(test).predictions - test.y
    error = np.sqrt(np.mean(errors**2)) if model.task == "regression" else np.mean(errors != 0)
    assert error < max_error
