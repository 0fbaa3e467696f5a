"""Opens a report in a real browser."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

ALWAYS = ("summary", "corpus", "faults", "job")
MAIN_JOB = (*ALWAYS, "scores", "examples", "training", "thresholds", "time")
# Chromium's own traffic, which has nothing to do with the page.
_OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
# Whatever juts out of the window, other than inside a table's own scrolling box.
_JUTTING = """() => [...document.querySelectorAll('body *:not(.scroll *, svg *)')]
    .filter(each => each.getBoundingClientRect().right > document.documentElement.clientWidth + 1)
    .map(each => each.outerHTML.slice(0, 120))"""


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def browser_page(**options):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=_OFFLINE)
        try:
            yield browser.new_page(**options)
        finally:
            browser.close()


def check_in_browser(path, sections=MAIN_JOB):
    """Checks the page on a desktop, on a phone and in print, and returns its text as a reader sees it."""
    if not chromium():
        pytest.skip("no chromium is on PATH")
    address, complaints, requests = Path(path).resolve().as_uri(), [], []
    with browser_page() as page:
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        text = page.inner_text("body")

        assert page.evaluate("document.compatMode") == "CSS1Compat"
        assert page.locator("script, iframe, object, embed, form, [onerror], [onload]").count() == 0
        assert [name for name in sections if not page.locator(f"#{name}").is_visible()] == []
        links = page.eval_on_selector_all("a", "links => links.map(link => link.getAttribute('href'))")
        assert [link for link in links if not (link.startswith("#") and page.locator(link).count())] == []
        widths = page.evaluate(
            "Promise.all([...document.images].map(image => image.decode().then(() => image.naturalWidth)))"
        )
        assert all(widths)
        assert widths or "examples" not in sections
        for media, width in (("screen", 1280), ("screen", 840), ("screen", 360), ("print", 688)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(_JUTTING) == [], (media, width)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (media, width)
    assert complaints == []
    assert [url for url in requests if url != address and not url.startswith("data:")] == []
    return text
