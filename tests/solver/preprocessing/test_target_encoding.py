import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import TargetEncoder

from kernmill_solver.preprocessing.one_hot import MAX_ROBUST_LEVELS
from kernmill_solver.preprocessing.target_encoding import MAX_ENCODED_CLASSES
from tests.solver.local_jobs import has_warning
from tests.solver.onnx_export.test_export import assert_onnx_matches
from tests.solver.preprocessing.helpers import build_training_set, train_and_reload


def make_shops(n_rows=600, n_levels=150, noise=0.3, seed=0):
    effects = np.random.default_rng(0).normal(size=n_levels)
    rng = np.random.default_rng(seed + 1)
    codes = rng.integers(n_levels, size=n_rows)
    y = effects[codes] + rng.normal(0, noise, n_rows)
    return pd.DataFrame({"shop": [f"S{code}" for code in codes], "y": y})


def test_means_match_scikit_learn_with_the_true_variance_ratio():
    frame = make_shops(2000, 400, noise=1)
    actual = build_training_set(frame).transform_rows()
    expected = TargetEncoder(smooth=1.0).fit(frame[["shop"]], frame.y).transform(frame[["shop"]])
    assert actual.shape[1] == MAX_ROBUST_LEVELS + 1
    standardized = (expected[:, 0] - frame.y.mean()) / expected.std()
    np.testing.assert_allclose(actual[:, -1], standardized, atol=0.1)


def test_few_levels_get_means_only_if_they_affect_a_regression_target():
    frame = make_shops(400, 5).assign(noise=make_shops(400, 5, seed=1).shop)
    training_set = build_training_set(frame)
    assert training_set.features.encoder.output_names[10:] == ["shop (target mean)"]
    level_means = frame.groupby("shop").y.transform("mean")
    assert np.corrcoef(training_set.X[:, -1], level_means)[0, 1] > 0.9999
    assert build_training_set(frame.assign(y=frame.y > 0)).X.shape[1] == 10


def test_every_level_is_used_only_under_robust():
    frame, test = make_shops(), make_shops(seed=1)
    for scale, is_complete in (("robust", True), ("standard", False)):
        model = train_and_reload(frame, "linear", scale=scale)
        rmse = np.sqrt(np.mean((model.predict(test).predictions - test.y) ** 2))
        assert (rmse < 0.45) == is_complete
        assert has_warning(model, "100 most frequent levels of 'shop'") != is_complete


def test_training_rows_do_not_see_their_own_or_their_groups_targets():
    rng = np.random.default_rng(0)
    frame = make_shops(300).assign(y=rng.normal(size=300), user=np.arange(300))
    frame = pd.concat([frame] * 3)
    grouped = build_training_set(frame, group="user")
    ungrouped = build_training_set(frame, ignore=["user"])
    assert abs(np.corrcoef(grouped.X[:, -1], frame.y)[0, 1]) < 0.2
    assert np.corrcoef(ungrouped.X[:, -1], frame.y)[0, 1] > 0.4


def test_rows_of_negligible_weight_do_not_move_the_means():
    frame = make_shops().assign(weight=1.0)
    mirrored = pd.concat([frame, frame.assign(y=-frame.y, weight=1e-6)])
    encoded = build_training_set(mirrored, weight="weight").transform_rows()[:600, -1]
    assert np.corrcoef(encoded, frame.groupby("shop").y.transform("mean"))[0, 1] > 0.99


@pytest.mark.parametrize(("n_classes", "width"), [(2, 1), (3, 3), (10, MAX_ENCODED_CLASSES)])
def test_classifier_matches_its_onnx_export_and_its_explanation(n_classes, width):
    frame = make_shops(200, 60).assign(plan=["a", "b"] * 100)
    frame["y"] = pd.qcut(frame.y, n_classes, labels=False)
    frame.loc[:9, "shop"] = None
    model = train_and_reload(frame, "stump", scale="robust")
    assert model.predictor.features.width == MAX_ROBUST_LEVELS + 1 + 2 + width
    test = frame[:40].drop(columns="y")
    test.loc[0, "shop"] = "unknown"
    inputs = {name: test[[name]].fillna("").to_numpy(object) for name in test}
    assert_onnx_matches(model, inputs, model.predict(test))
    assert model.explain(test).names == ["shop", "plan"]


def test_labels_that_repeat_are_used_and_identifiers_are_not():
    frame = make_shops(300, 400).assign(
        code=[f"K{row}" for row in range(300)], person=[f"Ann B{row}" for row in range(300)]
    )
    job = build_training_set(frame).job
    assert job.data.table.schema.get_type_name("shop") == "text"
    assert job.feature_names == ["shop"]
