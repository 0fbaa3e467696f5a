"""Searching, opening and printing the images of a run with errors, on a desktop and on a phone."""

import re

from playwright.sync_api import expect

from tests.report.browser import shown, table
from tests.report.planted import BROKEN, WIDE

PHONE = {"width": 360, "height": 600}


def found(page, query):
    page.fill("[name=text]", query)
    while page.is_visible("#more"):
        page.click("#more")
    return set(shown(page))


def hits(page):
    return {text.lower() for text in page.locator("#cards .hit").all_inner_texts()}


def saying(planted, *words):
    """The test images whose gold or predicted caption has these words in a row."""
    texts = {key: (planted.test.captions[key], planted.written[key]) for key in planted.test.ids}
    phrase = f" {' '.join(words)} "
    return {
        key
        for key, own in texts.items()
        if any(phrase in f" {text.lower().rstrip('.')} " for text in own[: 1 if key == BROKEN else 2])
    }


def test_a_search_matches_whole_words_and_marks_them(page, planted):
    assert saying(planted, "bright") - saying(planted, "right")
    assert (found(page, "Right"), hits(page)) == (saying(planted, "right"), {"right"})
    assert found(page, "structure") - saying(planted, "ct")
    assert (found(page, "CT"), hits(page)) == (saying(planted, "ct"), {"ct"})
    assert (found(page, "brig*"), hits(page)) == (saying(planted, "bright"), {"bright"})
    assert (found(page, "phantom_test_1"), hits(page)) == ({"phantom_test_1"}, {"phantom_test_1"})
    assert found(page, "c0010709") >= set(planted.cysts)
    assert hits(page) == {"cyst"}

    page.fill("#concepts input", "ct")
    assert table(page, "#concepts") == []
    assert "begins with “ct”" in page.inner_text("#concepts .extent")


def test_quotes_match_an_exact_phrase(page, planted):
    phrase = saying(planted, "solid", "nodule")
    assert found(page, '"solid  Nodule"') == found(page, "“solid nodule”") == phrase != set()
    assert found(page, "nodule solid") >= phrase
    for query in ('"nodule solid"', '"olid nodule"', '"solid nod*"', "[a-z]+ \\"):
        assert found(page, query) == set()


def test_an_empty_result_says_why(page):
    def why(query):
        assert found(page, query) == set()
        return page.inner_text("#nothing")

    assert "lists test, and no image of train or valid" in why("phantom_train_3")
    assert "search for nodu* instead" in why("nodu")
    assert "No image here has “femur”" in why("nodule femur")
    assert "no image has them all" in why("CT MRI")
    page.select_option("[name=modality]", "MRI")
    assert re.search(r"finds \d+ images, but none passes the filters “MRI”", why("CT"))
    assert found(page, "") and not page.is_visible("#nothing")


def test_on_a_phone_each_image_opens_at_its_picture(page):
    page.set_viewport_size(PHONE)
    page.locator(".example").first.click()
    for leave in (lambda: page.click("#next"), lambda: (page.click("#close"), page.click(".example"))):
        assert page.eval_on_selector("#viewer", "each => (each.scrollTop = 1e4, each.scrollTop)") > 200
        leave()
        expect(page.locator("#viewer .image")).to_be_in_viewport(ratio=1)


def test_on_a_phone_every_concept_has_a_number_to_tap(page, planted):
    page.set_viewport_size(PHONE)
    rows = page.locator("#concepts tbody tr").all()
    assert ["0", "0"] in [row[4:6] for row in table(page, "#concepts")]
    for row in rows:
        targets = [each.bounding_box() for each in row.locator("button:visible").all()]
        assert targets
        assert all(box["height"] >= 40 and 32 <= box["width"] <= 360 - box["x"] for box in targets)
    page.click("[title='Found: Cyst']")
    assert set(shown(page)) >= set(planted.cysts) - set(planted.missed) != set()


def test_a_card_opens_while_text_is_selected_but_not_by_selecting(page):
    text = page.locator(".example .captions .gold").first
    text.scroll_into_view_if_needed()
    box = text.bounding_box()
    page.mouse.move(box["x"] + 2, box["y"] + 8)
    page.mouse.down()
    page.mouse.move(box["x"] + 90, box["y"] + 8)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()") and not page.is_visible("#viewer")
    for place, part in enumerate(("button", "img")):
        text.select_text()
        page.locator(".example").nth(place).locator(part).click()
        assert page.inner_text("#viewer .id") == shown(page)[place]
        page.click("#close")


def test_the_arrow_keys_work_after_hiding_a_box_and_at_both_ends(page, planted):
    def pressing(*keys):
        for key in keys:
            page.keyboard.press(f"Arrow{key}")
        return page.inner_text("#viewer .id")

    page.click("[title='Missed: Cyst']")
    first, second, third = shown(page)
    page.locator(".example").first.click()
    page.locator(".legend input").first.uncheck()
    assert pressing("Right", "Right", "Right") == third
    assert pressing("Left") == second
    page.click("#previous")
    assert (pressing("Left"), pressing("Right")) == (first, second)
    page.click("#next")
    assert pressing("Left") == second
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowLeft")
    assert not page.is_visible("#viewer")


def test_after_back_the_lists_follow_the_filters_that_are_shown(blank, planted):
    blank.goto((planted.run / "report.html").as_uri())
    blank.fill("#concepts input", "cyst")
    blank.fill("[name=text]", "cyst")
    blank.select_option("[name=only]", "concepts")
    before = shown(blank)
    assert set(planted.missed) <= set(before) <= {*planted.missed, *planted.false}
    blank.goto("about:blank")
    blank.go_back()
    expect(blank.locator("[name=only]")).to_have_value("concepts")
    expect(blank.locator(".example .id")).to_have_text(before)
    expect(blank.locator("#concepts tbody tr:visible")).to_have_count(1)


def test_an_open_image_is_printed_alone_on_one_sheet(page):
    def sheets():
        return len(re.findall(rb"/Type /Page\b", page.pdf()))

    page.locator(".example").first.click()
    assert sheets() == 1
    page.emulate_media(media="print")
    text = page.inner_text("body")
    assert page.inner_text("#viewer .id") in text and "not a medical device" in text
    assert page.is_visible("#viewer img") and not page.is_visible("main")
    page.keyboard.press("Escape")
    assert sheets() > 1


def test_a_print_says_how_it_was_filtered_and_cut(page, planted):
    def printed(selector):
        page.emulate_media(media="print")
        assert page.is_visible(selector)
        text = page.inner_text(selector)
        page.emulate_media(media="screen")
        return text

    assert printed("#listed") == "This print shows 12 of the 24 images. The order is “Lowest F1 first”."
    page.click("[title='Missed: Cyst']")
    page.fill("[name=text]", "cyst")
    page.select_option("[name=only]", "concepts")
    page.select_option("[name=order]", "id")
    assert printed("#listed") == (
        "This print shows 3 of the 3 images found by the search “cyst” and the filters “Missed: Cyst”, "
        "“Concepts with errors”, out of 24. The order is “By ID”."
    )
    assert not page.is_visible("#listed")
    concepts = len(table(page, "#concepts"))
    page.fill("#concepts input", "cy")
    page.click("#concepts th >> text=recall")
    assert f"match “cy”, out of {concepts}, sorted by recall, descending" in printed("#concepts .extent")


def test_the_legend_explains_sides_dots_and_numbers(page):
    found(page, WIDE)
    page.locator(".example").first.click()
    text = page.inner_text("#viewer")
    assert "Left and right are the patient's" in text
    assert re.search(r"bright .* dotted because that number is below 0\.5", text)
    assert re.search(r"lesion .* dotted because the model relied more on other areas", text)
    assert text.count("dotted") == 2
    assert "two kinds of number are different measures" in text
