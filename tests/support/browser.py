"""Chromium, which may load nothing but the page under test."""

import re
import shutil
from contextlib import contextmanager

# The UI asks its server for optional features on every page, and the browser logs each refusal.
MLFLOW_PROBES = re.compile(
    r"/ajax-api/.*/(assistant/(config|providers)|users/current|artifacts/presigned-download-url)"
)


@contextmanager
def watched_page(origin):
    """On leaving, asserts that the page had no error, and asked for nothing outside `origin`."""
    from playwright.sync_api import sync_playwright

    errors, outside = [], []

    def guard(route):
        if route.request.url.startswith(origin):
            route.continue_()
        else:
            outside.append(route.request.url)
            route.abort()

    def log(message):
        if message.type == "error" and not MLFLOW_PROBES.search(message.location["url"]):
            errors.append(f"{message.location['url']}: {message.text}")

    chromium = shutil.which("chromium")
    assert chromium, "the browser tests need chromium on the PATH"
    with sync_playwright() as playwright:
        quiet = [
            "--disable-gpu",
            "--disable-quic",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(
            viewport={"width": 1400, "height": 1000}
        )
        page.set_default_timeout(120_000)
        page.route("**", guard)
        page.on("console", log)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", lambda dialog: errors.append(f"a script ran: {dialog.message}"))
        yield page
    assert (errors, outside) == ([], [])
