"""Opens a page in the Chromium on PATH."""

import contextlib
import shutil

import pytest

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def opened(path):
    """Fails if the page logs an error, or asks for anything but itself."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=_QUIET, timeout=300_000)
        page = browser.new_page(viewport={"width": 1100, "height": 800}, offline=True)
        page.set_default_timeout(120_000)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(path.as_uri())
        yield page
        assert (requests, errors) == ([path.as_uri()], [])
        browser.close()
