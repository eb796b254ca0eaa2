"""Renders every page, for every kind of model and key, in a mobile viewport."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import wait_until_loaded
from tests.dashboard.tables import INJECTED_ELEMENTS, SPEND, TARGET, make_customers, to_csv_bytes
from tests.solver.explain.helpers import make_reviews

FAST_SPEC = {"C": 1, "search": {"folds": 2}}
STUMP, GAUSSIAN = [{"type": "stump"}], [{"type": "gaussian"}]
BANK = [{"type": "gaussian", "columns": "each", "gamma": np.geomspace(0.1, 10, 2000).tolist()}]
# Each kind's spec, and the strings that must appear in at least one of its tabs.
MODEL_KINDS = {
    "regression": (
        {"target": SPEND, "kernels": STUMP, **FAST_SPEC},
        ["Residuals", "Effect of each column", "The vote of stumps", "Raises it", "90% interval"],
    ),
    "three classes": (
        {"target": "third", "kernels": STUMP, **FAST_SPEC},
        ["One class against the rest", "Confusion matrix", "favours third = 1"],
    ),
    "many classes": (
        {"target": "band", "kernels": GAUSSIAN, "importance": True, **FAST_SPEC},
        ["Commonest mistakes", "Permutation importance", "Influential support vectors"],
    ),
    "learned kernels": (
        {"target": TARGET, "centers": 30, "evaluate": "none", "search": {"folds": 2}},
        [
            "Column scales",
            "With column scales",
            "Logistic",
            "Log loss",
            "Nyström centers",
            "Positive class",
        ],
    ),
    "outliers": ({"task": "one_class"}, ["Held-out scores", "Inlier rate", "This row is an"]),
    "bank": (
        {"target": TARGET, "kernels": BANK, "C": 1, "evaluate": "none", "probability": False},
        ["Not evaluated", "The heaviest 10,000 of 16,000", "Heaviest columns"],
    ),
}


@pytest.fixture(scope="module")
def dataset(server):
    table = make_customers(row_count=60)
    ranks = table[SPEND].rank()
    bands = pd.qcut(ranks, 15, [f"<b>{band}</b>" for band in range(15)])
    return server.upload(to_csv_bytes(table.assign(third=ranks // 21 + 1, band=bands)))


@pytest.fixture
def mobile_page(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    return page


def open_page(page, fragment):
    """Return the text of the page at `fragment`, asserting no error text and no overflow."""
    page.locator("main .page").evaluate("old => old.remove()")
    page.evaluate("address => { location.hash = address }", fragment)
    wait_until_loaded(page)
    text = page.locator("main").inner_text()
    for error_text in ("undefined", "NaN", "[object", "could not be loaded", "Not found"):
        assert error_text not in text, fragment
    assert page.locator(INJECTED_ELEMENTS).count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), fragment
    return text


def read_model_tabs(page, model):
    open_page(page, f"#/models/{model}")
    tabs = page.locator(".tabs a").evaluate_all("links => links.map(link => link.hash)")
    return "\n".join(open_page(page, tab) for tab in tabs)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_model_tabs_render_for_each_model_kind(mobile_page, sign_in, server, dataset, kind):
    spec, expected_texts = MODEL_KINDS[kind]
    model = server.train({"dataset": dataset, **spec})
    sign_in("train")
    page_text = read_model_tabs(mobile_page, model)
    assert [text for text in expected_texts if text not in page_text] == []


def test_typed_text_is_explained_by_word(page, sign_in, server):
    dataset = server.upload(to_csv_bytes(make_reviews(40)))
    spec = {"target": "y", "kernels": GAUSSIAN, "scale": "robust", "C": 1, "evaluate": "none"}
    model = server.train({"dataset": dataset, **spec})
    sign_in("train")
    assert "Shapley values" in open_page(page, f"#/models/{model}/predict")
    page.get_by_label("review", exact=True).fill("great box")
    expect(page.get_by_role("table", name="Words in review")).to_contain_text("great")


def test_monitoring_tab_evaluates_a_model_with_views(mobile_page, sign_in, server, dataset):
    kernels = [{"type": "stump", "columns": "money"}, {"type": "stump"}]
    spec = {"target": TARGET, "views": {"money": [SPEND]}, "kernels": kernels, **FAST_SPEC}
    model = server.train({"dataset": dataset, "ignore": ["third", "band"], **spec})
    rows = make_customers(4)
    shifted = server.upload(to_csv_bytes(rows.assign(**{SPEND: rows[SPEND] + 1000})))
    sign_in("train")
    assert "Importance of each view" in open_page(mobile_page, f"#/models/{model}/explanation")
    open_page(mobile_page, f"#/models/{model}/monitoring")
    mobile_page.get_by_label("Dataset").select_option(shifted)
    mobile_page.get_by_role("button", name="Evaluate").click()
    drift_rows = mobile_page.get_by_role("table", name="Drift by column").get_by_role("row")
    expect(drift_rows.nth(1)).to_contain_text(SPEND)
    open_page(mobile_page, "#/models")
    assert "At training" in open_page(mobile_page, f"#/models/{model}/monitoring")


def test_list_pages_and_gated_job_render(mobile_page, sign_in, server):
    training, held_out = (server.upload(to_csv_bytes(make_customers(seed))) for seed in (2, 3))
    spec = {"dataset": training, "target": TARGET, "kernels": STUMP, **FAST_SPEC}
    gated_spec = {**spec, "promote": {"alias": "gated", "dataset": held_out}}
    first, second = (server.wait_for_job(server.submit(gated_spec)) for _ in range(2))
    sign_in()
    assert "gated was moved" in open_page(mobile_page, f"#/jobs/{first['id']}")
    assert "gated was not moved" in open_page(mobile_page, f"#/jobs/{second['id']}")
    assert "Passed the gate" in open_page(mobile_page, "#/aliases/gated")
    assert "Scores" in open_page(mobile_page, f"#/compare?a={first['model']}&b={second['model']}")
    for fragment in (f"datasets/{training}", "datasets", "jobs", "models", "aliases", "keys"):
        open_page(mobile_page, f"#/{fragment}")


def test_training_form_sets_threshold_and_time(page, sign_in, dataset):
    sign_in("train")
    open_page(page, f"#/datasets/{dataset}")
    page.get_by_label("Column to predict").select_option(TARGET)
    page.get_by_text("Advanced settings").click()
    page.get_by_label("Value for that rule").fill("0.8")
    page.get_by_label("Decision threshold").select_option("min_recall")
    page.get_by_label("Validate forwards by").fill("third")
    expect(page.locator("main")).to_contain_text("It is validated on later rows, by third.")
    expect(page.locator("main")).to_contain_text('"decision_threshold":{"min_recall":0.8}')


def test_predict_role_sees_only_permitted_actions(page, sign_in, server, dataset):
    sign_in("predict")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Models", "Aliases"])
    for kind in ("regression", "many classes"):
        page_text = read_model_tabs(
            page, server.train({"dataset": dataset, **MODEL_KINDS[kind][0]})
        )
        assert "Predicted" in page_text
        assert "Promote" not in page_text


def test_job_list_shows_the_id_of_a_deleted_dataset(page, sign_in, server):
    dataset_id = server.upload(to_csv_bytes(make_customers(4)))
    server.train({"dataset": dataset_id, "target": TARGET, "kernels": STUMP, **FAST_SPEC})
    server.http.delete(f"/v1/datasets/{dataset_id}").raise_for_status()
    sign_in()
    open_page(page, "#/jobs")
    assert page.get_by_title(dataset_id).inner_text().startswith("dataset ")
