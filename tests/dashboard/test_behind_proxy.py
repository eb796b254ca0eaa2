"""The dashboard and the API reference in Chromium, behind a proxy that adds a path prefix."""

import pytest
from playwright.sync_api import expect

from tests import servers
from tests.dashboard.browser import wait_until_loaded
from tests.proxy import run_proxy

PREFIX = "/tools/kernmill"


def record_requests(page):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    return urls


@pytest.mark.parametrize(("reports_prefix", "slash"), [(True, ""), (False, "/")])
def test_sign_in_link_opens_the_dashboard(page, server, reports_prefix, slash):
    created = server.http.post("/v1/sign-in/codes", json={"name": "proxy", "role": "admin"})
    requested_urls = record_requests(page)
    with run_proxy(server.url, PREFIX, reports_prefix) as url:
        page.goto(f"{url}{slash}#code={servers.expect_status(created, 201)['code']}")
        assert page.errors == []
        page.get_by_role("link", name="Keys", exact=True).click()
        expect(page.locator("main")).to_contain_text("proxy")
        wait_until_loaded(page)
        # Another prefix on this origin may be another server, which must not receive the key.
        assert f"kernmill.session{PREFIX}" in page.evaluate("Object.keys(localStorage)")
        page.close()
    assert [item for item in requested_urls if not item.startswith(url)] == []


def test_api_reference_calls_the_api_and_requests_no_other_origin(page, server):
    requested_urls = record_requests(page)
    with run_proxy(server.url, PREFIX, reports_prefix=False) as url:
        policy = page.goto(f"{url}/docs").headers["content-security-policy"]
        assert "default-src 'none'" in policy and "script-src 'self';" in policy
        page.get_by_role("button", name="Authorize", exact=True).click()
        key_form = page.locator(".auth-container", has_text="The admin key")
        key_form.get_by_role("textbox").fill(server.key)
        key_form.get_by_role("button", name="Apply credentials").click()
        key_form.get_by_role("button", name="Close").click()
        operation = page.locator("#operations-keys-create_key")
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Try it out").click()
        operation.get_by_role("button", name="Execute").click()
        expect(operation.locator(".live-responses-table")).to_contain_text('"role": "predict"')
        page.close()
    assert f"{url}/v1/keys" in requested_urls
    assert [item for item in requested_urls if not item.startswith((url, "data:"))] == []
