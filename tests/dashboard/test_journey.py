"""End-to-end dashboard workflows, verified against the API."""

import json
import re
import subprocess

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import Error, expect

from tests.dashboard.browser import wait_until_loaded
from tests.dashboard.tables import (
    FILE_NAME,
    INJECTED_ELEMENTS,
    LEAVES,
    PLAN,
    PLANS,
    SPEND,
    STAYS,
    TARGET,
    make_customers,
    to_csv_bytes,
)


def select_file(page, name, content):
    file_payload = {"name": name, "mimeType": "text/csv", "buffer": content}
    page.locator("input[type=file]").set_input_files(file_payload)


def click_button(page, name):
    """Click the button `name`, inside the open dialog if there is one."""
    dialog = page.get_by_role("dialog")
    (dialog if dialog.count() else page).get_by_role("button", name=name, exact=True).click()


def click_link(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def assert_rendered_as_text(page, *texts):
    for text in texts:
        expect(page.locator("main")).to_contain_text(text)
    wait_until_loaded(page)
    assert page.locator(INJECTED_ELEMENTS).count() == 0
    assert page.evaluate("window.hacked") is None


def parse_curl_body(page):
    """Run the displayed curl command in a shell with curl stubbed, and parse its request body."""
    line = page.get_by_label("The same request with curl").text_content()
    script = f'curl() {{ for last; do :; done; printf %s "$last"; }}\n{line}'
    return json.loads(subprocess.run(["sh"], input=script, text=True, capture_output=True).stdout)


def promote_model(page, alias):
    click_button(page, "Promote")
    page.get_by_label("Alias", exact=True).fill(alias)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(alias)


def assert_http_errors(page, *statuses):
    """Assert that the console logged exactly these HTTP error `statuses`, and clear it."""
    assert [int(error.split("status of ")[1][:3]) for error in page.errors] == list(statuses)
    page.errors.clear()


def test_upload_train_predict_promote_and_roll_back(page, sign_in, server):
    sign_in()
    select_file(page, FILE_NAME, to_csv_bytes(make_customers()))
    page.get_by_label("Column to predict").select_option(TARGET)
    page.get_by_label("Explainable").check()
    page.get_by_label("Use paperless").uncheck()
    page.get_by_text("Advanced settings").click()
    page.get_by_label("More of the job spec").fill('{"search": {"folds": 2, "C": [1, 10]}}')
    assert_rendered_as_text(page, FILE_NAME, SPEND, PLAN, "Classification on 160 rows")
    displayed_spec = parse_curl_body(page)
    click_button(page, "Train")

    page.get_by_role("link", name="Open the model").wait_for()
    job = server.wait_for_job(page.url.rsplit("/")[-1])
    assert job["spec"] == displayed_spec
    assert (displayed_spec["target"], displayed_spec["ignore"]) == (TARGET, ["paperless"])
    assert_rendered_as_text(page, TARGET, "Search leaderboard", "Duality gap")
    point_count = page.locator("km-plot").evaluate(
        "plot => plot.chart.data.datasets[0].data.length"
    )
    assert point_count == len(job["progress"]["convergence"]) > 0

    click_link(page, "Open the model")
    first = server.http.get(f"/v1/models/{job['model']}").json()
    assert_rendered_as_text(page, "Calibration", STAYS, LEAVES, f"{first['metrics']['value']:.3f}")
    cells = page.get_by_role("table", name="Confusion matrix").locator("td").all_inner_texts()
    assert list(map(int, cells)) == np.ravel(first["metrics"]["confusion_matrix"]).tolist()
    for tab, text in [("Explanation", "Effect of"), ("Ensemble", "vote"), ("Kernels", "Heaviest")]:
        click_link(page, tab)
        assert_rendered_as_text(page, text, SPEND)

    click_link(page, "Try it")
    page.get_by_label(PLAN).select_option(PLANS[1])
    for spend, label in [("50", STAYS), ("97", LEAVES)]:
        page.get_by_label(SPEND).fill(spend)
        page.keyboard.press("Enter")
        assert_rendered_as_text(page, f"{SPEND} = {spend}")
        expect(page.locator(".verdict")).to_have_text(label)
    (row,) = parse_curl_body(page)["rows"]
    assert (row[SPEND], row[PLAN]) == (97, PLANS[1])
    assert set(row) == set(first["columns"]) - {"paperless"}
    number_cells = page.get_by_role("table", name="Contributions").locator("td.number")
    *contributions, score = (
        float(text.replace("−", "-")) for text in number_cells.all_inner_texts()
    )
    assert score == pytest.approx(server.predict(first["id"], [row])["scores"][0], abs=1e-3)
    assert sum(contributions) == pytest.approx(score, abs=5e-3)
    with page.expect_download() as download:
        select_file(page, "new.csv", to_csv_bytes(make_customers(1, 7)))
    assert len(pd.read_csv(download.value.path())) == 7

    promote_model(page, "journey")
    second = server.train(displayed_spec | {"kernels": [{"type": "linear"}]})
    click_link(page, "Models")
    for model in (first["id"], second):
        page.get_by_label(f"Compare model {model[-7:]}").check()
    click_button(page, "Compare")
    assert_rendered_as_text(page, "How they were made", "Linear", "Calibration")
    page.locator(f"a[href='#/models/{second}']").click()
    page.get_by_role("link", name="Try it").wait_for()
    promote_model(page, "journey")
    assert server.predict("journey", [row])["model"] == second

    click_button(page, "Roll back")
    expect(page.get_by_role("dialog")).to_contain_text(f"Callers get model {first['id'][-7:]}")
    click_button(page, "Roll back")
    moves = page.get_by_role("table", name="History").locator(".badge")
    expect(moves).to_have_text(["Rolled back", "Promoted", "Promoted"])
    assert server.predict("journey", [row])["model"] == first["id"]
    expect(page.get_by_role("button", name="Roll back")).to_have_count(0)


def test_gate_fields_are_submitted_and_stale_rollback_is_rejected(page, sign_in, server):
    training, holdout = (server.upload(to_csv_bytes(make_customers(seed))) for seed in (4, 5))
    sign_in()
    page.goto(f"{server.url}/#/datasets/{training}")
    page.get_by_label("Column to predict").select_option(TARGET)
    page.get_by_label("Explainable").check()
    page.get_by_text("Promotion gate").click()
    page.get_by_label("Alias to move").fill("guarded")
    page.get_by_label("Holdout").select_option(holdout)
    page.get_by_label("Minimum value").fill("0.75")
    spec = parse_curl_body(page)
    assert spec.pop("promote") == {"alias": "guarded", "dataset": holdout, "min_value": 0.75}
    click_button(page, "Train")
    expect(page.locator("main")).to_contain_text("guarded was moved", timeout=60_000)
    page.errors.clear()  # A dry run may have rejected the incomplete form.

    model_b, model_c = (server.train(spec | {"C": 1, "evaluate": "none"}) for _ in range(2))
    server.http.put("/v1/aliases/guarded", json={"model": model_b}).raise_for_status()
    page.goto(f"{server.url}/#/aliases/guarded")
    click_button(page, "Roll back")
    for model in (model_c, model_b):
        server.http.put("/v1/aliases/guarded", json={"model": model}).raise_for_status()
    click_button(page, "Roll back")
    expect(page.get_by_role("dialog")).to_contain_text(f"would serve {model_c}")
    assert_http_errors(page, 409)
    assert server.http.get("/v1/aliases/guarded").json()["model"] == model_b


def test_running_job_shows_progress_and_can_be_cancelled(page, sign_in, server):
    rng = np.random.default_rng(0)
    noise = pd.DataFrame(rng.normal(size=(6000, 8))).add_prefix("x").assign(y=[0, 1] * 3000)
    sign_in("train")
    click_link(page, "Jobs")
    page.get_by_label("Status").wait_for()
    grid = {"C": [100, 1000], "gamma": np.geomspace(0.01, 1, 300).tolist()}
    spec = {"target": "y", "kernels": [{"type": "gaussian"}], "search": grid}
    job = server.submit({"dataset": server.upload(to_csv_bytes(noise)), **spec})
    try:
        page.locator(f"a[href='#/jobs/{job}']").click()
        expect(page.locator(".stages [aria-current]")).to_have_text("Search")
        expect(page.locator("main")).to_contain_text(re.compile(r"About \d+ (s|min|h) left"))
        click_button(page, "Cancel job")
        expect(page.locator("main")).to_contain_text("This job was cancelled")
        cancelled = server.wait_for_job(job)
        assert (cancelled["status"], cancelled["progress"]["remaining_seconds"]) == (
            "cancelled",
            None,
        )
    finally:
        server.http.post(f"/v1/jobs/{job}/cancel")


def test_key_is_created_by_keyboard_shown_once_and_revoked(page, sign_in, server):
    sign_in()
    click_link(page, "Keys")
    page.get_by_role("button", name="Make a key").press("Enter")
    page.keyboard.type(SPEND)
    for key in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    secret = page.get_by_label("The new key").inner_text()
    page.keyboard.press("Escape")
    assert_rendered_as_text(page, SPEND)
    assert secret not in page.content()
    with server.client(secret) as client:
        caller = client.get("/v1/caller").json()
        assert (caller["name"], caller["role"]) == (SPEND, "train")
        click_button(page, f"Revoke {SPEND}")
        click_button(page, "Revoke")
        expect(page.locator("main")).not_to_contain_text(SPEND)
        assert client.get("/v1/caller").status_code == 401


def test_sign_in_link_is_single_use_and_api_key_signs_in(page, sign_in, server):
    link = sign_in()
    assert "code" not in page.url
    key = page.evaluate("JSON.parse(localStorage['kernmill.session']).key")
    click_button(page, "Sign out")
    page.get_by_label("API key").wait_for()
    with server.client(key) as client:
        assert client.get("/v1/caller").status_code == 401

    page.goto(link)
    expect(page.locator("main")).to_contain_text("has been used")
    page.get_by_label("API key").fill("wrong")
    click_button(page, "Sign in")
    page.get_by_role("alert").wait_for()
    page.get_by_label("API key").fill(server.key)
    click_button(page, "Sign in")
    expect(page.get_by_role("heading", level=1)).to_have_text("Datasets")
    assert page.evaluate("localStorage['kernmill.session']") is None
    assert_http_errors(page, 401, 401)


def test_api_errors_are_shown_and_preserve_form_input(page, sign_in):
    sign_in()
    select_file(page, "empty.csv", b"")
    expect(page.get_by_role("alert")).to_contain_text("empty.csv was not uploaded")

    select_file(page, "ages.csv", to_csv_bytes(make_customers().assign(age=list(range(20)) * 8)))
    page.get_by_label("Column to predict").select_option("age")
    expect(page.locator("main")).to_contain_text("could be classes or amounts")
    click_button(page, "Train")
    expect(page.get_by_label("Task")).to_be_focused()
    expect(page.get_by_label("Column to predict")).to_have_value("age")
    page.get_by_label("Task").select_option("regression")
    expect(page.locator("main")).to_contain_text("Regression on 160 rows")
    expect(page.get_by_role("alert")).to_have_count(0)

    page.goto("/#/models/no-such-model")
    page.get_by_role("heading", name="Not found").wait_for()
    assert_http_errors(page, 422, 422, 422, 404)


def test_content_security_policy_blocks_inner_html_and_inline_styles(page, sign_in):
    sign_in()
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>text</b>'")
    page.evaluate("document.body.setAttribute('style', 'display: none')")
    expect(page.locator("body")).to_be_visible()
    assert any("style-src 'self'" in error for error in page.errors)
    page.errors.clear()
