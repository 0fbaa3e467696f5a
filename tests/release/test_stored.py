"""What a release stored opens whole, and is not computed again."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml
from pyarrow import parquet
from safetensors.numpy import load_file

import raycap
from raycap.steps.captions.train_mixer import TrainMixer
from tests.cli.test_commands import invoke
from tests.release.conftest import contents

SUBMISSIONS = ("concepts/submission.csv", "captions/submission.csv", "rejects.csv")
ALL_CORRECTIONS = TrainMixer.corrections
NO_TRACKER = {"tracking": None}
WHOLE_CHECKPOINTS = "5977cbb"
"""Later releases store a checkpoint in pieces."""


def test_the_run_holds_every_kind_of_file_that_the_release_documented(stored):
    found = {re.sub(r"\d{6,}", "N", file.name) for file in stored.rglob("*") if "jobs" not in file.parts}
    assert found >= {
        *("submission.csv", "submission.zip", "metrics.json", "rejects.csv", "report.html", "run.json"),
        *("tracking.json", "results.parquet", "best.yaml", "summary.json", "result.json", "N.json"),
        *("N.safetensors", "N.parquet", "N.notes.json", "N.rejects.json", "per_image.parquet"),
        *("weights.safetensors", "checkpoint.safetensors", "history.json", "events.out.tfevents.N"),
        *("statistics.safetensors", "captions.json", "topics.json", "index.safetensors", "names.json"),
        *("texts.json", "labels.json", "parts.json", "model", "runs", "replies", "digests"),
    }


def test_every_result_is_whole(stored):
    results = raycap.manage_store("run", verify=True)["results"]
    assert {result["name"] for result in results} == {each.name for each in Path("run/steps").glob("*-*")}
    assert [result["state"] for result in results if result["state"] != "stored"] == ["unfinished"]
    assert not any(result["damaged"] for result in results)


def test_running_the_job_again_computes_nothing_and_writes_the_same_outputs(stored, no_workers):
    outputs, metrics = contents("run", SUBMISSIONS), json.loads(Path("run/metrics.json").read_text())
    for name in (*SUBMISSIONS, "metrics.json"):
        Path("run", name).unlink()
    assert raycap.run("job.yaml", data="corpus", out="run", overrides=NO_TRACKER)["computed"] == []
    assert contents("run", SUBMISSIONS) == outputs
    assert json.loads(Path("run/metrics.json").read_text()).items() >= metrics.items()


def test_the_sweep_searches_nothing_again(stored, no_workers):
    before = parquet.read_table("sweep/sweep/results.parquet")
    again = raycap.sweep("job.yaml", data="corpus", out="sweep", store="run/steps", overrides=NO_TRACKER)
    assert (again["sweep"]["searched"], again["computed"]) == (0, [])
    assert parquet.read_table("sweep/sweep/results.parquet") == before


def test_predict_gives_the_same_rows(stored, direct):
    shutil.rmtree("corpus")
    raycap.predict("run", "new/images", out="now")
    assert contents("now", SUBMISSIONS) == contents("predicted", SUBMISSIONS)


@pytest.mark.slow
def test_evaluating_it_on_its_own_test_split_gives_its_scores(stored, direct):
    found = raycap.evaluate("run", data="corpus", split="test", out="now")["metrics"]
    # Another CPU computed the stored BERTScore, in fp32.
    assert found["test"] == pytest.approx(json.loads(Path("run/metrics.json").read_text())["test"], abs=1e-6)


def test_a_corrected_mixer_still_predicts_and_only_it_is_trained_again(stored, direct, monkeypatch, capsys):
    monkeypatch.setattr(TrainMixer, "corrections", ALL_CORRECTIONS)
    raycap.predict("run", "new/images", out="now")
    assert contents("now", SUBMISSIONS) == contents("predicted", SUBMISSIONS)
    job = yaml.safe_load(Path("job.yaml").read_text())
    steps = {name: job["steps"][name] for name in ("pixels", "base", "vision", "captioner", "mixer")}
    job = {"shard_size": job["shard_size"], "steps": steps}
    assert raycap.run(job, data="corpus", out="again", store="run/steps")["computed"] == ["mixer"]
    assert "mixer is computed again" in capsys.readouterr().err


def test_report_compare_and_explain_read_the_run(stored, no_workers):
    Path("run/report.html").unlink()
    assert invoke("report", "run").exit_code == 0
    assert "phantom_test_" in Path("run/report.html").read_text()
    scores = [json.loads(Path(run, "metrics.json").read_text())["test"] for run in ("run", "sweep")]
    compared = raycap.compare("run", "sweep")["metrics"]
    for name in ("f1", "rouge1", "bertscore_open"):
        assert compared[name]["difference"] == pytest.approx(scores[1][name] - scores[0][name], abs=1e-9)
    raycap.explain_run("run", out="explained")
    assert len(list(Path("explained").glob("phantom_test_*.json"))) == 6


def test_a_stopped_training_goes_on_from_its_checkpoint(release, stored, direct):
    (checkpoint,) = Path("run/steps").glob("*/checkpoint.safetensors")
    so_far = load_file(checkpoint)["history/losses"].tolist()
    assert ("pieces/index" in load_file(checkpoint)) == (release.name != WHOLE_CHECKPOINTS)
    job = yaml.safe_load(Path("job.yaml").read_text())
    steps = {name: job["steps"][name] for name in ("pixels", "tagger", "features", "probe")}
    job = {"shard_size": job["shard_size"], "steps": steps}
    raycap.run(job, data="corpus", out="stopped", store="run/steps", overrides={"probe.dropout": 0})
    losses = json.loads((checkpoint.parent / "history.json").read_text())["losses"]
    assert losses[: len(so_far)] == so_far != losses
    assert json.loads((checkpoint.parent / "result.json").read_text())["facts"]["timed"]["resumed"]


def test_an_endpoints_stored_replies_are_not_asked_for_again(stored, direct):
    results = json.loads(Path("run/run.json").read_text())["steps"]["synthesized"]["rows"]
    shard = Path("run/steps", results["test"], "000000.parquet")
    before = parquet.read_table(shard)
    shutil.rmtree(shard.parent)
    with mock.patch("socket.socket.connect", side_effect=AssertionError("It asked the endpoint")):
        assert (
            "synthesized"
            in raycap.run("job.yaml", data="corpus", out="run", overrides=NO_TRACKER)["computed"]
        )
    assert parquet.read_table(shard) == before
