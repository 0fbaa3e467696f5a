"""Starts a headless Chromium that makes no requests of its own."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Chromium's own traffic, which has nothing to do with the page.
_OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
]


def chromium() -> str | None:
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def launched() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=_OFFLINE)
        try:
            yield browser
        finally:
            browser.close()
