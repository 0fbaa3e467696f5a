import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from raycap.cli.main import app


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments, status=0):
    result = invoke(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_help_imports_neither_torch_nor_ray():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "raycap", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "predict" in shown.stdout
    assert {"typer", "torch", "ray"} & imported == {"typer"}


def test_score_matches_the_challenges_evaluator(shared):
    gold, cases = shared / "data/rocov2-tables", shared / "cases"
    concepts = ("--gold", gold / "valid_concepts.csv.gz", "--manual", gold / "valid_concepts_manual.csv.gz")
    assert as_json("score", *concepts, "--pred", cases / "valid_concepts_predicted.csv.gz") == pytest.approx(
        {"f1": 0.605440386915, "f1_secondary": 0.573947888957}, abs=1e-9
    )
    captions = ("--gold", gold / "valid_captions.csv.gz", "--pred", cases / "valid_captions_predicted.csv.gz")
    assert as_json("score", *captions) == pytest.approx({"rouge1": 0.594170349991}, abs=1e-9)


@pytest.mark.parametrize(
    ("predictions", "options", "message"),
    [
        ("ID,CUIs\na,C1\n", [], "lack 1 IDs of the gold table: b"),
        ("ID,CUIs\na,C1\nb,\nc,\n", [], "1 IDs that the gold lacks: c"),
        ("ID,Caption\na,x\nb,y\n", [], "holds captions"),
        ("ID,CUIs\na,C1\nb,\n", ["--metrics", "f1_secondary"], "manual concepts"),
        ("ID,CUIs\na,C1\nb,\n", ["--metrics", "rouge1"], "scores captions"),
        ("ID,CUIs\na,C1\nb,\n", ["--metrics", "open"], "scores captions"),
    ],
)
def test_score_refuses_what_does_not_match(tmp_path, predictions, options, message):
    (tmp_path / "gold.csv").write_text("ID,CUIs\na,C1\nb,C2\n")
    (tmp_path / "pred.csv").write_text(predictions)
    arguments = ("score", "--gold", tmp_path / "gold.csv", "--pred", tmp_path / "pred.csv", *options)
    assert message in as_json(*arguments, status=2)["error"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metrics", "similarity"], "--images"),
        (["--metrics", "name_f1"], "--names"),
        (["--metrics", "factuality"], "--model umls_f1="),
        (["--metrics", "rougel"], "Did you mean 'rouge_l'"),
        (["--model", "bleurt"], "METRIC=MODEL"),
        (["--model", "blert=x"], "Did you mean 'bleurt'"),
        (["--model", "bertscore_open_layer=0"], "--model bertscore_open_layer"),
        (["--metrics", "bleurt", "--model", "bleurt=owner/other"], "bleurt_custom"),
        (["--device", "gpu"], "no device 'gpu'"),
    ],
)
def test_score_says_what_a_caption_metric_lacks(phantoms, options, message):
    gold = phantoms / "test_captions.csv"
    assert message in as_json("score", "--gold", gold, "--pred", gold, *options, status=2)["error"]


def test_compare_pairs_concept_files_by_id(tmp_path):
    tables = {"gold": "a,C1\nb,C2\nc,C3", "one": "c,C3\nb,C1\na,C2", "two": "b,C2\na,C1;C2\nc,C3"}
    for name, rows in tables.items():
        (tmp_path / name).write_text(f"ID,CUIs\n{rows}\n")
    test = as_json("compare", tmp_path / "one", tmp_path / "two", "--gold", tmp_path / "gold")["metrics"][
        "f1"
    ]
    assert [test[key] for key in ("a", "b", "difference", "p_value")] == pytest.approx(
        [1 / 3, 8 / 9, 5 / 9, 0.5]
    )
    assert (
        "0.0000 to 1.0000" in invoke("score", "--gold", tmp_path / "gold", "--pred", tmp_path / "one").stdout
    )


def test_check_fails_only_when_a_job_would(phantoms, tmp_path):
    assert "No faults found" in invoke("check", phantoms).stdout
    shutil.copytree(phantoms, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "valid")
    assert "24 of the 24 images in 'valid'" in as_json("check", tmp_path, status=2)["errors"][0]


@pytest.mark.parametrize(
    "arguments", [["run", "no.yaml"], ["check", "nowhere"], ["predict", "a", "b", "--out", "c"]]
)
def test_bad_input_exits_with_2_and_one_line(arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_the_demo_is_quiet_and_beats_a_constant_guess(tmp_path):
    from raycap.corpus.tables.labels import read_captions
    from raycap.metrics.concept_f1 import f1
    from raycap.metrics.rouge import rouge1
    from tests.corpus.reading import read_concepts
    from tests.explain.pointing import check_pointing
    from tests.report.browser import check_in_browser

    home = tmp_path / "home"
    home.mkdir()
    fresh = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    demo = subprocess.run(
        [sys.executable, "-m", "raycap", "demo", "--out", tmp_path / "run", "--json"],
        env=fresh | {"HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    scores = json.loads(demo.stdout)["metrics"]["test"]
    notice, *progress = demo.stderr.splitlines()
    steps = json.loads((tmp_path / "run/run.json").read_text())["steps"]
    assert "synthetic" in notice
    assert all(line.partition(": ")[0] in steps for line in progress), progress
    assert list(home.iterdir()) == []

    for name, metric, read, table in (
        ("f1", f1, read_concepts, "concepts"),
        ("rouge1", rouge1, read_captions, "captions"),
    ):
        gold = list(read(tmp_path / f"run/phantoms/test_{table}.csv").values())
        constant = max(metric([guess] * len(gold), gold).mean() for guess in gold[:40])
        assert scores[name] > constant + 0.2

    check_pointing(tmp_path / "run")
    assert "phantom_test" in check_in_browser(tmp_path / "run/report.html")


def test_a_failed_command_keeps_its_status_while_a_thread_is_still_in_native_code():
    script = """
import sys, threading, time
from raycap.cli import main

def failing(prog_name):
    import torch
    def work():
        while True:
            torch.ones(200, 200) @ torch.ones(200, 200)
    threading.Thread(target=work, daemon=True).start()
    time.sleep(0.2)
    print("said", end="")
    sys.exit(1)

main.app = failing
main.main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "said"), done.stderr


@pytest.mark.parametrize(
    ("ending", "status"), [(KeyboardInterrupt(), 0), (SystemExit(signal.SIGTERM), 0), (SystemExit(1), 1)]
)
def test_a_server_that_is_told_to_stop_has_not_failed(monkeypatch, ending, status):
    """Once Ray is up, SIGTERM arrives as an exit with the signal's number."""

    def serve(*_, **__):
        raise ending

    monkeypatch.setattr("raycap.serve", serve)
    result = invoke("serve", "some-run")
    assert (result.exit_code, result.output) == (status, "")
