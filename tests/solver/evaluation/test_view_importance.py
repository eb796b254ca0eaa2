"""A wide view of noise beside an informative one, on few rows, as in multi-omics data."""

import io

import numpy as np
import pandas as pd
import pytest

import kernmill
from kernmill_solver.explain.explainer import Explainer
from tests.solver.local_jobs import SINGLE_FIT, has_warning, make_frame

VIEWS = {"genes": ["g0..g39"], "noise": ["n0..n29"]}
KERNELS = [{"type": "gaussian", "columns": view} for view in VIEWS]


def make_rows(seed, task="classification"):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(60, 3))
    genes = factors[:, np.arange(40) % 3] + 0.5 * rng.normal(size=(60, 40))
    y = factors[:, 0] + 0.4 * rng.normal(size=60)
    noise = make_frame(rng.normal(size=(60, 30)), y > 0 if task == "classification" else y, "n")
    return pd.concat([make_frame(genes, None, "g"), noise], axis=1)


@pytest.mark.parametrize("seed", range(10))
def test_noise_view_ranks_last_whatever_its_weight(jobs, seed):
    jobs.add_dataset("main", make_rows(seed))
    options = {"C": 1, "probability": False, "search": {"folds": 3}}
    model = jobs.train_model(views=VIEWS, kernels=KERNELS, **options)
    importance = Explainer(model).rank_features()
    genes, noise = importance["views"]["items"]
    assert (genes["view"], importance["views"]["rows"]) == ("genes", 60)
    assert genes["interval"][0] > 0 and abs(noise["importance"]) < genes["importance"] / 2
    assert importance["method"] == "permutation"
    assert all(item["column"].startswith("g") for item in importance["items"][:20])
    assert has_warning(model, "'noise' has", "of the kernel weight")


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_search_drops_the_noise_view(jobs, task):
    jobs.add_dataset("main", make_rows(0, task))
    model = jobs.train_model(views=VIEWS, **SINGLE_FIT)
    assert {kernel["columns"] for kernel in model.kernel_weights()} == {"genes"}
    assert has_warning(model, "dropped", "'noise'")


def test_search_keeps_a_view_that_helps_only_beside_another(jobs):
    strong, weak, noise = np.random.default_rng(0).normal(size=(3, 100))
    jobs.add_dataset("main", {"strong": strong, "weak": weak, "y": strong + weak / 6 + noise / 50})
    model = jobs.train_model(views={"weak": ["weak"]}, **SINGLE_FIT)
    assert {str(kernel["columns"]) for kernel in model.kernel_weights()} == {"weak", "['strong']"}


def test_loaded_model_has_view_importance_and_measures_it_on_new_rows(jobs):
    jobs.add_dataset("main", make_rows(0, "regression"))
    kernels = [{"type": "linear", "columns": view} for view in VIEWS]
    model, file = jobs.train_model(views=VIEWS, kernels=kernels, C=0.01), io.BytesIO()
    model.save(file)
    loaded = kernmill.load(io.BytesIO(file.getvalue()))
    assert loaded.importances() == Explainer(model).rank_features()
    rows = make_rows(1, "regression")
    genes, noise = loaded.importances(rows)["views"]["items"]
    # The model is linear, so all 60 × 60 pairings of the two views follow from two predictions.
    scores = loaded.predict(rows).scores
    rest = loaded.predict(rows.assign(**{f"g{index}": 0.0 for index in range(40)})).scores
    errors = (scores - rest) + (rest - rows["y"].to_numpy())[:, None]
    expected = np.sqrt(np.mean(errors**2)) - np.sqrt(np.mean(errors.diagonal() ** 2))
    assert genes["importance"] == pytest.approx(expected, rel=0.15)
    assert abs(noise["importance"]) < expected / 10
