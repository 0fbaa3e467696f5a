"""What a researcher asks of a run, answered in a browser, on a run whose errors were planted."""

import json
import re
import shlex
import shutil
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import combinations

import numpy as np
import pytest

import raycap
from tests.cli.test_commands import as_json, invoke
from tests.evaluating.sites import JOB, write_site
from tests.report.browser import ALWAYS, check_layout, shown, table, visiting
from tests.report.planted import BROKEN, CHEST, CYST, WIDE


def test_which_concepts_fail(page, planted):
    rows, cysts = table(page, "#concepts"), sum(CYST in own for own in planted.test.concepts.values())
    found = cysts - 3
    assert rows[0][0] == f"Cyst {CYST}"
    assert rows[0][2:8] == [*map(str, (cysts, found, 3, 0)), "1.00", f"{found / cysts:.2f}"]
    page.click("#concepts th >> text=false alarms")
    assert [(row[0], row[5]) for row in table(page, "#concepts")[:1]] == [(f"Chest {CHEST}", "2")]
    page.click("#concepts th >> text=false alarms")
    assert table(page, "#concepts")[-1][0] == f"Chest {CHEST}"

    page.click("[title='False alarms: Chest']")
    assert sorted(shown(page)) == sorted(planted.false)
    assert page.locator("#cards .chip.wrong").all_inner_texts() == ["Chest"] * 2
    page.fill("#concepts input", "cys")
    assert len(table(page, "#concepts")) == 1
    page.click("[title='Missed: Cyst']")
    assert sorted(shown(page)) == sorted(planted.missed)
    assert page.locator("#cards .chip.missed").all_inner_texts() == ["Cyst"] * 3
    assert 0 < page.locator("#cards").bounding_box()["y"] < 720
    page.click("#lead")
    assert page.inner_text("#count") == "24 of 24 images"


def test_what_about_this_image(page, planted):
    wrong = {*planted.missed, *planted.false}
    assert set(shown(page)[: len(wrong)]) == wrong
    page.click("#more")
    assert (len(shown(page)), shown(page)[-1]) == (24, BROKEN)
    page.select_option("[name=only]", "concepts")
    assert set(shown(page)) == wrong
    page.select_option("[name=only]", "rejected")
    assert "could not read it: empty file" in page.inner_text("#cards")
    page.select_option("[name=only]", "")

    page.select_option("[name=modality]", "MRI")
    page.fill("[name=text]", '"SOLID nodule"')
    captions = planted.test.captions.items()
    assert set(shown(page)) == {key for key, text in captions if "MRI" in text and "solid" in text} != set()
    page.select_option("[name=modality]", "")
    page.fill("[name=text]", "phantom_test_1*")
    assert len(shown(page)) == 11
    page.select_option("[name=order]", "id")
    page.locator(".example").first.click()
    assert page.inner_text("#viewer .captions .gold") == planted.test.captions["phantom_test_1"]
    assert page.locator("#viewer img").bounding_box()["width"] > 500
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#viewer .id") == "phantom_test_10"
    page.keyboard.press("Escape")
    assert not page.is_visible("#viewer")


def test_how_captions_fail(page, planted):
    assert table(page, "#swapped") == [["left → right", "4"]]
    assert table(page, "#missed") == [["left", "4"], ["solid", "2"]]
    assert table(page, "#added") == [["right", "4"], ["arrow", "1"]]
    page.click("[title='Swapped: left → right']")
    assert sorted(shown(page)) == sorted(planted.swapped)
    assert page.locator("#cards .sought").all_inner_texts() == ["left", "right"] * 4
    assert page.locator("#cards mark.sought").count() == 0
    page.click("#lead")
    page.select_option("[name=only]", "captions")
    assert set(shown(page)) == {*planted.swapped, *planted.dropped, *planted.added}


@pytest.mark.parametrize("width", [1280, 360])
def test_what_a_box_means(page, width):
    page.set_viewport_size({"width": width, "height": 720})
    page.fill("[name=text]", WIDE)
    page.locator(".example").first.click()
    image, box = (page.locator(name).first.bounding_box() for name in (".image img", ".box"))
    assert image["width"] == pytest.approx(2 * image["height"], abs=1)
    left, top = (box["x"] - image["x"]) / image["width"], (box["y"] - image["y"]) / image["height"]
    size = box["width"] / image["width"], box["height"] / image["height"]
    assert (left, top, *size) == pytest.approx((0.25, 0.5, 0.5, 0.375), abs=0.01)

    flags = page.locator(".flag")
    assert flags.all_inner_texts() == [
        "1 nodule (boxes 0.93)",
        "2 bright (boxes 0.21)",
        "3 solid (boxes)",
        "4 lesion (boxes 0.80)",
    ]
    for one, other in combinations([flag.bounding_box() for flag in flags.all()[:3]], 2):
        assert abs(one["y"] - other["y"]) >= one["height"]
    nodule, bright, solid, _, modality, absent = page.locator(".legend li").all_inner_texts()
    assert re.search(r"nodule.*tagger.*probability of 0\.93", nodule)
    assert re.search(r"bright.*captioner.*0\.21 of the term", bright)
    assert re.search(r"solid.*vision-language model", solid)
    assert ("whole image" in modality, absent.startswith("left No place found")) == (True, True)

    page.locator(".legend input").first.uncheck()
    assert page.locator(".box:visible").count() == 3
    page.uncheck("#boxes input")
    assert page.locator(".box:visible, .flag:visible").count() == 0


def test_how_it_was_run(page, planted):
    finished = datetime.fromtimestamp((planted.run / "run.json").stat().st_mtime, UTC)
    noted = re.search(r"finished on (.*) UTC", versions := page.inner_text("#versions"))[1]
    assert abs(datetime.fromisoformat(f"{noted}Z") - finished).total_seconds() < 120
    assert f"torch {version('torch')}" in versions
    page.click(".settings summary:has-text('threshold')")
    settings = {row[0]: row[1:3] for row in table(page, ".settings[open]")}
    assert (settings["value"], settings["tune_on"]) == (["0.5", "null"], ["valid", "valid"])


def test_the_page_s_command_trains_again_to_the_same_scores(blank, phantoms, tmp_path, monkeypatch, direct):
    tagger = {"use": "train_tagger", "images": "pixels", "backbone": "test_resnet", "pretrained": False}
    steps = {
        "pixels": {"use": "decode", "size": 32},
        "tagger": tagger,
        "scores": {"use": "tag", "model": "tagger", "images": "pixels", "compile": False},
        "concepts": {"use": "threshold", "scores": "scores"},
    }
    changes = {"tagger.train": {"epochs": 2, "learning_rate": 0.01, "seed": 7}, "resplit": {"seed": 3}}
    first = raycap.run({"steps": steps}, data=phantoms, out=tmp_path / "my run", overrides=changes)
    assert 0 < first["metrics"]["test"]["f1"] < 1

    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    with visiting(blank, first["report"]) as page, page.expect_download() as download:
        command = page.inner_text("#command").replace("CORPUS", shlex.quote(str(phantoms)))
        page.click("#download")
    download.value.save_as(download.value.suggested_filename)
    program, *arguments = shlex.split(command)
    second = as_json(*arguments)
    assert (program, second["metrics"]) == ("raycap", first["metrics"])
    assert "tagger" in second["computed"]


def test_an_evaluation_s_command_gives_the_same_scores(blank, tmp_path, monkeypatch, direct):
    site, run, other = tmp_path / "site", tmp_path / "models/my run", tmp_path / "other site"
    write_site(site, 20, 1)
    write_site(other, 12, 2, ("Lung Nodule", "Pleural fluid"))
    raycap.run(JOB, data=site, out=run, progress=False)
    options = {"labels": {"Pleural fluid": "Effusion"}, "ignore_labels": ["Fracture"], "by": ["Age"]}
    first = raycap.evaluate(run, data=other, out=tmp_path / "there", progress=False, **options)
    assert 0 < first["metrics"]["test"]["f1"] < 1

    monkeypatch.chdir(tmp_path)
    with visiting(blank, first["report"]) as page:
        assert "RUN with the path of my run, and CORPUS with that of other site" in page.inner_text("#job")
        _, *words = shlex.split(page.inner_text("#command"))
    second = as_json(*({"RUN": run, "CORPUS": other}.get(word, word) for word in words))
    assert second["metrics"] == first["metrics"]


def test_the_blind_baseline_the_metrics_and_the_navigation_are_in_reach(page, planted):
    blind = json.loads((planted.run / "metrics.json").read_text())["blind"]
    for place, (task, metric) in enumerate((("concepts", "f1"), ("captions", "rouge1"))):
        score = f"{blind[task]['scores']['test'][metric]:.3f}"
        assert f"{score} for the blind baseline" in page.locator(".card").nth(place).inner_text()
        assert score in table(page, ".board")[place]
    page.click("nav >> text=Metrics")
    assert {"F1", "ROUGE-1", "image_gain"} <= {*page.locator("#terms dt").all_inner_texts()}
    assert page.locator("nav").bounding_box()["y"] == 0


@pytest.mark.parametrize("how", ["flag", "setting"])
def test_a_shareable_page_holds_no_image_id_or_caption(blank, planted, tmp_path, how):
    run = shutil.copytree(planted.run, tmp_path / "run")
    if how == "flag":
        path = as_json("report", run, "--shareable")["report"]
        assert (run / "report.html").read_bytes() == (planted.run / "report.html").read_bytes()
    else:
        changes = {"report.shareable": True, "concepts.value": 0.5}
        outcome = raycap.run({"steps": planted.steps}, data=planted.data, out=run, overrides=changes)
        path = outcome["report"]
        assert outcome["computed"] == []
    with visiting(blank, path) as page:
        assert not re.findall(r"phantom_test|data:image|fluid|arrow\b|empty file", page.inner_html("body"))
        assert table(page, "#concepts")[0][4] == "3"
        check_layout(page, (*ALWAYS, "scores", "concepts"))


def test_a_page_with_few_pictures_says_so_and_takes_those_that_are_named(blank, planted, tmp_path):
    run = shutil.copytree(planted.run, tmp_path / "run")
    assert "for Nowhere" in as_json("report", run, "--ids", "Nowhere", status=2)["error"]
    assert "report.images" in as_json("report", run, "--images", "-1", status=2)["error"]
    with visiting(
        blank, as_json("report", run, "--images", "5", "--ids", "phantom_test_17")["report"]
    ) as page:
        assert re.search(r"All 24 .* 5 have a picture.*--ids", page.inner_text("#held"))
        assert page.locator(".example").first.locator("img").count() == 1
        page.select_option("[name=order]", "pictures")
        assert (shown(page)[0], page.locator("#cards img").count()) == ("phantom_test_17", 5)
        page.locator(".example").last.click()
        assert "no picture of it" in page.inner_text("#viewer")


def test_compare_shows_where_two_runs_differ_most(blank, planted, tmp_path):
    changes = {"concepts.value": 0.0}
    raycap.run({"steps": planted.steps}, data=planted.data, out=tmp_path / "all", overrides=changes)
    path = tmp_path / "pages/compare.html"
    assert f"Page: {path}" in invoke("compare", planted.run, tmp_path / "all", "--page", path).stdout
    with visiting(blank, path) as page:
        assert "B is better on 0 images and A on 24" in page.inner_text("#summary")
        assert table(page, "#job") == [["concepts.value", "0.5", "0.0"]]
        page.click("#more")
        pairs = [each.locator(".concepts dt b").all_inner_texts() for each in page.locator(".example").all()]
        gaps = [float(a.split()[1]) - float(b.split()[1]) for a, b in pairs]
        assert np.diff(gaps).max() < 0.011 and gaps[0] > gaps[-1] + 0.1
        page.click("[title='Only B is right: Cyst']")
        assert sorted(shown(page)) == sorted(planted.missed)
        check_layout(page, ("scores", "concepts", "examples", "job"))
    assert (
        "compare.html" in as_json("compare", planted.run, planted.run, "--page", tmp_path, status=2)["error"]
    )


@pytest.mark.parametrize("with_images", [True, False])
def test_compare_has_a_page_for_two_submission_files(blank, planted, tmp_path, with_images):
    gold, images = planted.data / "test_captions.csv", planted.data / "test" if with_images else None
    files = gold, planted.run / "captions/submission.csv"
    outcome = raycap.compare(*files, gold=gold, images=images, page=tmp_path / "a.html", progress=False)
    wrong = {*planted.swapped, *planted.dropped, *planted.added}
    with visiting(blank, outcome["page"]) as page:
        assert set(shown(page)[: len(wrong)]) == wrong
        assert page.locator(".example").first.locator("img").count() == with_images
