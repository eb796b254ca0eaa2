"""Time the dashboard in Chromium, from following a link or clicking to the rendered page.

The peer replays the page's API calls sequentially, with no browser.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import Page, Request

from benchmarks.sweep.context import DASHBOARD, Operation, SweepCase, SweepContext, make_dataset
from benchmarks.sweep.listing import replace_jobs_with_copies
from benchmarks.sweep.training import GAUSSIAN_SPEC
from tests.dashboard.browser import launch_chromium

PEER_NAME = "Its API calls"
WIDE_SHAPE = (100, 20_000)
PAGE_SIZE = 25  # The number of items on a list's first page.
_EVALUATED_SPEC = {"task": "classification", "C": 1, "search": {"folds": 2}}
_GAMMAS = np.geomspace(0.01, 1, 13).tolist()
_BANK = [
    {"type": "gaussian", "columns": selector, "gamma": _GAMMAS} for selector in ("all", "each")
]
# By name: the arguments of `make_dataset`, the kernels, and the tabs to time.
MODELS: dict[str, tuple[tuple[int, ...], list[Any], str]] = {
    "100 classes": ((1_500, 20, 100), [{"type": "stump"}], "performance explanation predict"),
    "20,000 columns, stump": (
        WIDE_SHAPE,
        [{"type": "stump"}],
        "explanation ensemble predict details",
    ),
    "20,000 columns, Gaussian": (
        WIDE_SHAPE,
        [{"type": "gaussian"}],
        "performance explanation predict",
    ),
    "793 kernels": ((208, 60), _BANK, "kernels predict"),
}

# Polls on every animation frame, because Playwright's own polling backs off to tenths of a second.
_WAIT_FOR_RENDER_SCRIPT = """async (selector) => {
  const frame = () => new Promise(requestAnimationFrame);
  const busy = () => document.querySelector(".skeleton, [aria-busy=true]");
  while (!document.querySelector(selector) || busy()) await frame();
  await frame();
  await frame();
  return document.querySelector("main [role=alert]")?.textContent;
}"""


def _wait_for_render(page: Page, selector: str = "main .page") -> None:
    alert_text = page.evaluate(_WAIT_FOR_RENDER_SCRIPT, selector)
    if alert_text:
        raise RuntimeError(f"{page.url}: {alert_text}")


def _open_page(page: Page, route: str) -> None:
    """Load `route` in a new document, so that only the browser's HTTP cache is reused."""
    page.goto("about:blank")
    page.goto(f"/#/{route}")
    _wait_for_render(page)


def _upload_and_train(page: Page, upload_path: Path) -> None:
    _open_page(page, "datasets")
    page.locator("input[type=file]").set_input_files(upload_path)
    _wait_for_render(page, "[name=target]")
    page.evaluate(
        """(more) => {
          const { elements } = document.querySelector("[name=target]").form;
          elements.target.value = "label";
          elements.more.value = JSON.stringify(more);
          elements.target.form.requestSubmit();
        }""",
        GAUSSIAN_SPEC | {"kernels": [{"type": "gaussian"}]},
    )
    _wait_for_render(page, "a.button[href^='#/models/']")


def _build_case(
    context: SweepContext,
    page: Page,
    name: str,
    operation: Operation,
    upload_path: Path | None = None,
) -> SweepCase:
    calls: list[Request] = []

    def record_request(request: Request) -> None:
        if request.url.startswith(f"{context.server.url}/v1/"):
            calls.append(request)

    page.on("request", record_request)
    operation()
    page.remove_listener("request", record_request)
    requests = [(call.method, call.url, call.post_data_buffer) for call in calls]

    def replay_requests() -> None:
        for method, url, body in requests:
            if upload_path and method == "POST" and "/datasets" in url:
                body = upload_path.read_bytes()
            response = context.send_request(method, url, content=body)
            if response.status_code == 202:
                context.server.wait_for_job(response.json()["id"])

    return SweepCase(name, PEER_NAME, replay_requests, {DASHBOARD: operation})


def _iter_routes(context: SweepContext) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield each page's name, and a function that creates its resources and returns its route."""

    @cache
    def upload_dataset(shape: tuple[int, ...], copy_index: int = 0) -> str:
        return context.client.upload(*make_dataset(*shape))["id"]

    @cache
    def train_named_model(name: str, copy_index: int = 0) -> str:
        shape, kernels, _ = MODELS[name]
        spec = {"dataset": upload_dataset(shape, copy_index), "target": "label", "kernels": kernels}
        return context.server.train(spec | _EVALUATED_SPEC)

    def prepare_job_list() -> str:
        replace_jobs_with_copies(context, 10_000, {})
        return "jobs"

    def prepare_wide_list(section: str) -> str:
        for copy_index in range(PAGE_SIZE):
            train_named_model("20,000 columns, Gaussian", copy_index)
        return section

    def prepare_model_tab(name: str, tab: str) -> str:
        return f"models/{train_named_model(name, 0)}/{tab}"

    yield "with nothing to show", lambda: "aliases"
    yield "list of 10,000 jobs", prepare_job_list
    for name, (_, _, tabs) in MODELS.items():
        for tab in tabs.split():
            yield f"model of {name}: {tab}", partial(prepare_model_tab, name, tab)
    for section in ("datasets", "jobs", "models"):
        yield (
            f"list of {PAGE_SIZE} {section} of 20,000 columns",
            partial(prepare_wide_list, section),
        )
    yield "dataset of 20,000 columns", lambda: f"datasets/{upload_dataset(WIDE_SHAPE, 0)}"


def iter_page_cases(context: SweepContext) -> Iterator[SweepCase]:
    routes = [
        (name, prepare_page)
        for name, prepare_page in _iter_routes(context)
        if context.is_selected(name)
    ]
    uploads = {f"upload and train, {n:,} × {d:,}": (n, d) for n, d in ((5_000, 20), WIDE_SHAPE)}
    uploads = {name: shape for name, shape in uploads.items() if context.is_selected(name)}
    if not (routes or uploads):
        return
    with launch_chromium() as browser:
        page = browser.new_page(base_url=context.server.url)
        code_request: dict[str, Any] = {"name": "sweep", "role": "admin"}
        code = context.send_request("POST", "/v1/sign-in/codes", json=code_request).json()["code"]
        page.goto(f"/#code={code}")
        _wait_for_render(page)
        for name, prepare_page in routes:
            yield _build_case(context, page, name, partial(_open_page, page, prepare_page()))
        for name, shape in uploads.items():
            upload_path = context.write_csv(*make_dataset(*shape))
            yield _build_case(
                context, page, name, partial(_upload_and_train, page, upload_path), upload_path
            )
