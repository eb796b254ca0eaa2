"""Helpers for the system's Chromium, which is restricted to the loopback address."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.servers import NotInstalledError

# Chromium reads only the last `--disable-features`, so this repeats those of Playwright's that
# affect navigation or use the network.
DISABLED_FEATURES = [
    "AimEnabled",
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "DestroyProfileOnBrowserClose",
    "HttpsFirstBalancedModeAutoEnable",
    "HttpsUpgrades",
    "LensOverlay",
    "MediaRouter",
    "NetworkTimeServiceQuerying",
    "OptimizationHints",
    "PaintHolding",
    "PreconnectToSearch",
    # These render parts of the browser's own window, at a second of CPU time for each context.
    "InitialWebUI",
    "SpareRendererForSitePerProcess",
    "WebUIOmniboxAimPopup",
    "WebUIOmniboxFullPopup",
    "WebUIOmniboxPopup",
    "WebUIReloadButton",
]
CHROMIUM_FLAGS = [
    f"--disable-features={','.join(DISABLED_FEATURES)}",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def launch_chromium():
    executable = shutil.which("chromium")
    if executable is None:
        raise NotInstalledError("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def record_console_errors(page):
    """Return a list that accumulates uncaught exceptions, failed requests and CSP violations."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack or error.message))

    def record_message(message):
        # Lists look up the name of each item's dataset, which may have been deleted.
        is_name_lookup = re.search(r"/v1/datasets/\w+\?columns=0$", message.location["url"])
        if message.type in ("error", "warning") and not (is_name_lookup and "404" in message.text):
            errors.append(f"{message.text} at {message.location['url']}")

    page.on("console", record_message)
    return errors


def wait_until_loaded(page):
    """Wait until no part of the page is loading."""
    page.locator("main .page").wait_for()
    page.locator(".skeleton, [aria-busy=true]").first.wait_for(state="detached")
