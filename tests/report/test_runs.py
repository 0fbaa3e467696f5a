"""The reports of whole jobs."""

import json
import re
import shutil
from html import unescape

import numpy as np
import pytest
import yaml

import raycap
from raycap.corpus.layouts.discover import open_corpus
from raycap.job.finished_run import open_finished
from raycap.job.spec.report_settings import Report
from raycap.report.gather.page import page_of
from raycap.report.write import rebuild_report
from raycap.store.folder import Folder
from tests.api.test_run import stored
from tests.cli.test_commands import as_json, invoke
from tests.corpus.reading import read_concepts
from tests.report.browser import ALWAYS, MAIN_JOB, check_in_browser
from tests.report.conftest import HOSTILE_ID, NAME, SCRIPT, TAG

pytestmark = pytest.mark.usefixtures("direct")


def content(run):
    """What the page is rendered from."""
    record = json.loads((run / "run.json").read_text())
    finished = open_finished(Folder(run), record, open_corpus(record["job"]["data"]))
    return page_of(finished, record, Report())


def sections(run):
    return set(re.findall(r'<section id="(\w+)"', (run / "report.html").read_text()))


def text_of(run):
    html = (run / "report.html").read_text().partition("</head>")[2].rpartition("<script>")[0]
    return " ".join(unescape(re.sub(r"<[^>]*>", "", html)).split())


def only(job, *names):
    return job | {"steps": {name: job["steps"][name] for name in names}}


def test_hostile_text_stays_text_in_a_browser(run, job):
    history = {"steps_per_epoch": 2, "losses": [3, 2, 1, 1], "valid_losses": [2, 1], "figures": {TAG: [0, 1]}}
    (stored(run, "each", "fit") / "history.json").write_text(json.dumps(history))
    space = {"concepts.search": ["exact", "grid"], "concepts.value": [0.3, 0.6, None]}
    raycap.sweep(job | {"sweep": {"space": space, "maximize": "concepts.f1"}}, out=run, progress=False)
    text = check_in_browser(run / "report.html", (*MAIN_JOB, "sweep"))
    assert [each for each in (SCRIPT, TAG, NAME, HOSTILE_ID, f"HTTP 500: {SCRIPT}") if each not in text] == []
    assert "not a medical device" in text


@pytest.mark.parametrize("fault", ["<img src='other.png'>", "<div style='width:500px'>wide</div>"])
def test_the_browser_check_finds_faults(run, fault):
    from playwright.sync_api import Error

    page = run / "report.html"
    page.write_text(page.read_text().replace("<main>", f"<main>{fault}"))
    with pytest.raises((AssertionError, Error), match=r"360|cannot be decoded"):
        check_in_browser(page, ALWAYS)


def test_the_page_names_neither_secrets_nor_where_the_corpus_is(reported, hostile):
    text, html = text_of(reported[0]), (reported[0] / "report.html").read_text()
    assert "https://models.invalid/v1" in text
    assert ("secret" in html, str(hostile) in html) == (False, False)


def test_steps_built_on_gold_are_marked_as_ceilings(reported):
    out, outcome = reported
    metrics = json.loads((out / "metrics.json").read_text())
    assert {*metrics["steps"]} - {*metrics["uses_gold"]} == {"strict", "each", "concepts", "captions"}
    rows = re.findall(
        r'<tr class="[^"]*ceiling">\s*<td><span class="step">(\w+)', (out / "report.html").read_text()
    )
    assert "helped" in rows
    assert rows == metrics["uses_gold"]
    assert "of 3 steps for concepts on test, ceilings aside" in text_of(out)
    assert outcome["report"] == f"{out}/report.html"


def test_scores_by_modality_and_examples_are_those_of_the_submission(reported, hostile):
    gold, predicted = (
        read_concepts(hostile / "test_concepts.csv"),
        read_concepts(reported[0] / "concepts/submission.csv"),
    )
    f1 = {
        key: 2 * len({*gold[key]} & {*predicted[key]}) / (len(gold[key]) + len(predicted[key]))
        for key in gold
    }
    page, cuis = (
        content(reported[0]),
        {"CT": "C0040405", "MRI": "C0024485", "X-ray": "C1306645", "Ultrasound": "C0041618"},
    )
    board = page.boards[0]
    assert {name for name, _ in board.modalities} == cuis.keys()
    for (name, count), score in zip(board.modalities, board.own.by_modality, strict=True):
        own = [f1[key] for key in gold if cuis[name] in gold[key]]
        assert (count, score.mean) == (len(own), pytest.approx(np.mean(own)))
    for row in board.rows:
        if not row.entry.submitted:
            assert row.lead.mean == pytest.approx(row.score.mean - np.mean(list(f1.values())))

    rows = {key: row for (_, key), row in page.gallery.rows.items()}
    assert {key: row["concepts"]["scores"][0] for key, row in rows.items()} == pytest.approx(f1, abs=1e-4)
    assert {key: row["concepts"]["predicted"][0] for key, row in rows.items()} == predicted
    assert [key for key, row in rows.items() if "rejected" in row] == [HOSTILE_ID]
    near = rows["phantom_test_0"]["neighbours"]["found"]
    assert [page.gallery.pictures[each[3]].fault for each in near] == ["", "empty file"]


def test_throughput_counts_the_images_that_each_time_covers(run, job):
    pixels = [each for each in content(run).timings if each.step == "pixels"]
    assert [(each.work, each.images) for each in pixels] == [("train, valid, test", 149)]
    for name in ("result.json", "000002.safetensors"):
        (stored(run, "pixels", "test") / name).unlink()
    raycap.run(job, out=run, progress=False)
    pixels = [each for each in content(run).timings if each.step == "pixels"]
    assert [(each.work, each.images) for each in pixels] == [("train, valid", 149), ("test", 4)]
    assert "test (since it resumed)" in text_of(run)


def test_results_that_do_not_say_what_was_timed_are_grouped_by_their_times(run):
    for split, seconds in (("train", 50.0), ("valid", 6.0), ("test", 6.01)):
        path = stored(run, "pixels", split) / "result.json"
        record = json.loads(path.read_text())
        del record["facts"]["timed"], record["checksum"]
        path.write_text(json.dumps(record | {"seconds": seconds}))
    pixels = [(each.work, each.rate) for each in content(run).timings if each.step == "pixels"]
    assert pixels == [("train", 101 / 50), ("valid, test", 48 / 6.01)]


def test_the_page_is_kept_until_something_in_it_changes(run, job, tmp_path):
    page = run / "report.html"
    written = page.stat().st_mtime_ns
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    assert f"Report: {page}\n" in invoke("run", tmp_path / "job.yaml", "--out", run).stdout
    assert page.stat().st_mtime_ns == written
    outcome = raycap.run(job, out=run, overrides={"submit.concepts": "helped"}, progress=False)
    assert outcome["computed"] == []
    assert "helped reads the gold labels of the images that it predicts" in text_of(run)


def test_a_sweep_is_shown_only_beside_its_winner(run, job):
    job = only(job, "scores", "strict")
    sweep = {"space": {"strict.value": [0.2, 0.55, 0.8]}, "maximize": "strict.f1"}
    outcome = raycap.sweep(job | {"sweep": sweep}, out=run, progress=False)
    claim = f"sweep of 3 configurations, with {outcome['sweep']['best'][0]['score']:.3f} for"
    assert f"{claim} strict.f1 on valid" in text_of(run)
    raycap.run(job, out=run, progress=False)
    assert "sweep" not in sections(run)
    raycap.run(run / "sweep/best.yaml", out=run, progress=False)
    assert claim in text_of(run)
    (run / "sweep/summary.json").unlink()
    rebuild_report(run)
    assert claim in text_of(run)


@pytest.mark.parametrize(
    ("steps", "left_out", "expected", "says"),
    [
        (["pixels"], [], set(), "Nothing is scored"),
        (
            ["scores", "concepts"],
            ["*captions*"],
            {"scores", "examples", "thresholds"},
            "F1 on 24 test images",
        ),
        (["pixels", "captions"], ["*concepts*", "cui*"], {"scores", "examples"}, "Ultrasound"),
        (["pixels", "captions"], ["test_*.csv"], {"scores", "examples"}, "no test scores for captions"),
        (["scores", "strict"], ["test*"], {"scores", "examples", "thresholds"}, "F1 on 24 valid images"),
        (["pixels", "captions"], ["test_*.csv", "valid*"], {"examples"}, "All 23 images can be searched"),
        (["scores", "gold", "strict", "helped"], [], {"scores", "examples", "thresholds"}, "A ceiling reads"),
        (["scores", "each"], ["test*"], {"thresholds"}, "Nothing is scored"),
    ],
)
def test_any_job_on_any_corpus_has_a_report(job, hostile, tmp_path, steps, left_out, expected, says):
    shutil.copytree(hostile, tmp_path / "data", ignore=shutil.ignore_patterns(*left_out))
    raycap.run(only(job, *steps), data=tmp_path / "data", out=tmp_path / "run", progress=False)
    if "scores" in expected:
        expected = {*expected, "terms", "words" if "captions" in steps else "concepts"}
    assert sections(tmp_path / "run") == {"corpus", "faults", "time", "job", *expected}
    assert says in text_of(tmp_path / "run")


def test_report_rebuilds_the_same_page_and_bears_lost_results_and_images(run, hostile, tmp_path):
    page = run / "report.html"
    before = page.read_bytes()
    page.unlink()
    assert as_json("report", run)["report"] == str(page)
    assert page.read_bytes() == before

    moved = shutil.copytree(hostile, tmp_path / "moved")
    for path in (moved / "test").iterdir():
        path.write_bytes(b"no image")
    assert invoke("report", run, "--data", moved).stdout == f"Report: {page}\n"
    assert "not a JPEG" in text_of(run)

    (moved / "test_concepts.csv").write_text((moved / "test_concepts_manual.csv").read_text())
    assert (
        "not those that the run was scored on" in as_json("report", run, "--data", moved, status=2)["error"]
    )
    assert "--data" in as_json("report", run, "--data", tmp_path / "gone", status=2)["error"]
    assert "not a finished run" in as_json("report", tmp_path, status=2)["error"]

    shutil.rmtree(run / "steps")
    rebuild_report(run)
    assert sections(run) >= {"scores", "corpus"}


def test_the_date_is_that_of_the_last_run_that_did_something(run, job):
    path = run / "environment.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"finished": "2020-02-03T04:05:06+00:00"}))
    raycap.run(job, out=run, progress=False)
    rebuild_report(run)
    assert "finished on 2020-02-03 04:05 UTC" in text_of(run)
    raycap.run(job, out=run, overrides={"strict.value": 0.8}, progress=False)
    assert "2020-02-03" not in text_of(run)
    path.unlink()
    rebuild_report(run)
    assert "The run noted no date" in text_of(run)


def test_a_step_may_still_be_named_report(job, tmp_path):
    steps = {"scores": job["steps"]["scores"], "report": job["steps"]["strict"]}
    raycap.run(job | {"steps": steps}, out=tmp_path, overrides={"report.value": 0.25}, progress=False)
    assert "The line marks 0.25" in text_of(tmp_path)
