import io

import pandas as pd

from kernmill_app.ingest.uploads import TableFile
from kernmill_app.serving.model_cache import LoadedModel
from kernmill_app.serving.prediction_writer import OutputOptions, predict_file
from kernmill_solver.common.limits import FileLimits
from kernmill_solver.readers import ReadOptions
from tests.solver.local_jobs import SINGLE_FIT, LocalJobs


def test_boolean_and_date_features_stored_as_integers_can_be_kept(tmp_path):
    jobs, flags = LocalJobs(tmp_path), [True, False] * 4
    days = pd.date_range("2024-01-28", periods=8)
    jobs.add_dataset("main", pd.DataFrame({"flag": flags, "day": days, "y": flags}))
    model = jobs.train_model(kernels=[{"type": "linear"}], C=1, **SINGLE_FIT)
    path = tmp_path / "rows.parquet"
    pd.DataFrame({"flag": [1], "day": [1706659200000], "y": [1]}).to_parquet(path)
    response = predict_file(
        LoadedModel("model", model, 1, 1, None),
        OutputOptions("parquet", ["flag", "day", "y"]),
        TableFile(path, path.name, ReadOptions(), FileLimits()),
    )
    frame = pd.read_parquet(io.BytesIO(b"".join(response.body.iter_blocks())))
    assert frame.iloc[0, :3].tolist() == ["true", "2024-01-31", 1]
