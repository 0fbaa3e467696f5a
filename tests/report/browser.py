"""Opens a report in a real browser."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.common.browser import chromium, launched

ALWAYS = ("summary", "corpus", "faults", "job")
MAIN_JOB = (*ALWAYS, "scores", "examples", "training", "thresholds", "time")
# Whatever juts out of the window, other than inside a table's own scrolling box.
_JUTTING = """() => [...document.querySelectorAll('body *:not(.scroll *, svg *)')]
    .filter(each => each.getBoundingClientRect().right > document.documentElement.clientWidth + 1)
    .map(each => each.outerHTML.slice(0, 120))"""


@contextmanager
def browser_page(**options):
    if not chromium():
        pytest.skip("no chromium is on PATH")
    with launched() as browser:
        yield browser.new_page(**options)


@contextmanager
def visiting(page, path):
    """The page may neither complain nor fetch anything meanwhile."""
    address, complaints, requests = Path(path).resolve().as_uri(), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    yield page
    assert complaints == []
    assert [url for url in requests if url != address and not url.startswith("data:")] == []


def check_in_browser(path, sections=MAIN_JOB):
    with browser_page() as blank, visiting(blank, path) as page:
        return check_layout(page, sections)


def check_layout(page, sections):
    """Checks the page on a desktop, on a phone and in print, and returns its text as a reader sees it."""
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    text = page.inner_text("body")
    assert page.evaluate("document.compatMode") == "CSS1Compat"
    if "examples" in sections:
        page.locator(".example button").first.click()
        text += page.inner_text("#viewer")
    assert page.locator("script:not(#gallery)").count() == 1
    assert page.locator("iframe, object, embed, [onerror], [onload]").count() == 0
    assert [name for name in sections if not page.locator(f"#{name}").is_visible()] == []
    links = page.eval_on_selector_all("a:not([download])", "all => all.map(a => a.getAttribute('href'))")
    assert [link for link in {*links} if not (link.startswith("#") and page.locator(link).count())] == []
    widths = page.evaluate(
        "Promise.all([...document.images].map(image => image.decode().then(() => image.naturalWidth)))"
    )
    assert all(widths)
    assert widths or "examples" not in sections
    for media, width in (("screen", 1280), ("screen", 840), ("screen", 360), ("print", 688)):
        _check_width(page, media, width)
    # An open viewer is printed without the rest of the page.
    page.keyboard.press("Escape")
    _check_width(page, "print", 688)
    return text


def _check_width(page, media, width):
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    assert page.evaluate(_JUTTING) == [], (media, width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width, (media, width)


def table(page, selector):
    return page.eval_on_selector_all(
        f"{selector} tbody tr:not([hidden])",
        "rows => rows.map(row => [...row.cells].map(c => c.innerText.trim()))",
    )


def shown(page):
    return page.locator(".example .id").all_inner_texts()
