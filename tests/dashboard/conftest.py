import pytest
from playwright.sync_api import expect

from tests import servers
from tests.conftest import yield_server_or_skip
from tests.dashboard.browser import launch_chromium, record_console_errors

TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")  # `asyncio.run` fails while Playwright is running.
def browser(request):
    yield from yield_server_or_skip(request, launch_chromium)


@pytest.fixture
def page(browser, server):
    """A signed-out page. The test fails unless `page.errors` is empty at teardown."""
    expect.set_options(timeout=TIMEOUT_MS)
    # Without a GPU, each frame of an animation takes CPU time from the server.
    with browser.new_context(base_url=server.url, reduced_motion="reduce") as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.errors = record_console_errors(page)
        yield page
        assert page.errors == []


@pytest.fixture
def sign_in(page, server):
    """Return a function that creates a sign-in link, opens it, and returns it."""

    def open_sign_in_link(role="admin"):
        response = server.http.post("/v1/sign-in/codes", json={"name": "browser", "role": role})
        link = f"/#code={servers.expect_status(response, 201)['code']}"
        page.goto(link)
        page.get_by_role("navigation", name="Sections").wait_for()
        return link

    return open_sign_in_link
