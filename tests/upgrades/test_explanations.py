"""A model file from any release provides every explanation that its kernels support."""

import io
import json

import numpy as np
import pytest

import kernmill
from kernmill_solver.readers import read_table
from tests.solver.explain.helpers import assert_close
from tests.upgrades.test_releases import (
    MODEL_FILES,
    assert_recorded_values_match,
    format_model_file_id,
    read_xz,
)


@pytest.mark.parametrize("model_path", MODEL_FILES, ids=format_model_file_id)
def test_model_file_explanations_sum_to_recorded_scores(model_path, tmp_path):
    record = json.loads(read_xz(model_path.parents[1] / "sqlite.json.xz"))
    case = record["cases"][model_path.name.split(".")[0]]
    (tmp_path / "new").write_text(case["input"], encoding="utf-8")
    model = kernmill.load(io.BytesIO(read_xz(model_path)))
    scores = np.array(case["reply"]["scores"])
    explainer = model.explainer
    table = read_table(tmp_path / "new", name="new", schema=model.schema)
    explanation = explainer.explain(table)
    totals = explanation.base + explanation.contributions.sum(axis=1)
    assert_close(totals, scores.max(axis=1) if scores.ndim == 2 else scores)
    if "explained" in case:  # 0.1.0 had no explanations.
        records = explainer.explain(table, case["explained"]["by"]).records()
        assert_recorded_values_match(records, case["explained"]["explanations"])
    assert (
        explainer.list_support_vectors()["total"] == model.describe()["solution"]["support_vectors"]
    )
    if explainer.get_capabilities()["additive"]:
        assert any(any(curve["y"]) for curve in explainer.compute_curves()["items"])
    if explainer.get_capabilities()["ensemble"]:
        assert explainer.describe_ensemble()["total"]
