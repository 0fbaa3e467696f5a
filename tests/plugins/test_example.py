"""The example's step, loss and reward, from outside the package."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import raycap
from raycap.corpus.tables.labels import read_captions
from raycap.engine.cluster.local_cluster import local_cluster
from raycap.plugins.loading import load
from raycap.submitting.follow import status
from tests.direct import without_ray
from tests.plugins.conftest import EXAMPLES, forget_code

REWARD = "my_lab:same_side"


def stored(run, step, name):
    return Path(run, "steps", json.loads(Path(run, "run.json").read_text())["steps"][step]["fit"], name)


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def test_it_is_short_and_its_loss_is_torchvisions_focal_loss():
    from torchvision.ops import sigmoid_focal_loss

    assert len((EXAMPLES / "my_lab.py").read_text().splitlines()) < 30
    logits, gold = 5 * torch.randn(6, 9), torch.rand(6, 9).round()
    torch.testing.assert_close(load("my_lab:focal")(logits, gold), sigmoid_focal_loss(logits, gold, alpha=-1))


def test_it_runs_and_an_edit_recomputes_only_what_depends_on_the_edited_module(example, phantoms, direct):
    shutil.copy("my_lab.py", "cutting.py")
    example["steps"]["short"]["use"] = "cutting:FirstWords"
    outcome = raycap.run(example, out="run")
    written, gold = (
        read_captions("run/captions/submission.csv"),
        read_captions(phantoms / "test_captions.csv"),
    )
    assert max(len(text.split()) for text in written.values()) == 2
    same = [all((side in written[key]) == (side in gold[key]) for side in ("left", "right")) for key in gold]
    assert outcome["metrics"]["test"][REWARD] == pytest.approx(sum(same) / len(same))
    assert raycap.run(example, out="run")["computed"] == []

    # Of one length, and within a second, which Python's own cache of compiled files would miss.
    edit("cutting.py", "[: self.words]", "[:1][:9999999]")
    assert raycap.run(example, out="run")["computed"] == ["short", "short:score"]
    assert max(len(text.split()) for text in read_captions("run/captions/submission.csv").values()) == 1

    before = [json.loads(stored("run", step, "history.json").read_text()) for step in ("tagger", "mixer")]
    edit("my_lab.py", "return -((1", "return -3 * ((1")
    edit("my_lab.py", "float(own == true)", "100.0")
    computed = {name.partition(":")[0] for name in raycap.run(example, out="run")["computed"]}
    assert computed == example["steps"].keys() - {"pixels", "base", "vision"}
    after = [json.loads(stored("run", step, "history.json").read_text()) for step in ("tagger", "mixer")]
    assert after[0]["losses"][0] == pytest.approx(3 * before[0]["losses"][0], rel=1e-4)
    assert before[1]["figures"]["reward"][0] < 2 < 49 < after[1]["figures"]["reward"][0] < 52


def test_predict_finds_the_code_or_says_what_is_missing_and_readers_import_none(
    example, phantoms, direct, lab
):
    raycap.run(example, out="run")
    raycap.predict("run", phantoms / "test", out="new")
    assert read_captions("new/captions/submission.csv") == read_captions("run/captions/submission.csv")

    Path("my_lab.py").write_text("open('imported', 'w')\n")
    with pytest.raises(raycap.InputError, match=r"'short' needs my_lab:FirstWords.*changed.*run/own_code"):
        raycap.predict("run", phantoms / "test", out="new")
    script = (
        "from raycap.cli.main import app\n"
        "for command in ('report run', 'compare run --step-a captions', 'store run --verify'):\n"
        "    assert not app(command.split(), standalone_mode=False)"
    )
    Path("run/report.html").unlink()
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, REWARD in done.stdout) == (0, True), done.stderr
    assert "first_words" in Path("run/report.html").read_text()
    assert not Path("imported").exists()

    Path("my_lab.py").unlink()
    forget_code()
    with pytest.raises(raycap.InputError, match=f"There is no module 'my_lab' in {lab}"):
        raycap.predict("run", phantoms / "test", out="new")
    shutil.copy("run/own_code/my_lab.py", lab)
    assert raycap.predict("run", phantoms / "test", out="new")["images"] == 24


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_is_submitted_to_nodes_that_lack_it_and_two_workers_train_as_one(example, lab, monkeypatch):
    """The tagger trains on Ray Train, with DeepSpeed on two workers."""
    for step in example["steps"].values():
        step.pop("resources", None)
    example["steps"]["tagger"] |= {"resources": {"workers": 2, "cpus": 1}, "freeze_norm": True}
    with without_ray():
        alone = raycap.run(example, out="alone", overrides={"tagger.resources": {}})
    forget_code()
    with local_cluster(workers=2) as cluster:
        monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.env["RAY_AUTH_TOKEN"])
        state = raycap.submit(example, address=cluster.url, out="run", progress=False)
        Path("my_lab.py").unlink()
        outcome = status(state["id"], address=cluster.url, wait=True)
    assert outcome["metrics"]["test"][REWARD] == alone["metrics"]["test"][REWARD]
    assert (
        json.loads(stored("run", "tagger", "result.json").read_text())["facts"]["timed"]["on"] == "2 x 1 CPU"
    )
    for step in ("tagger", "mixer"):
        there, here = (json.loads(stored(run, step, "history.json").read_text()) for run in ("run", "alone"))
        assert there["losses"] == pytest.approx(here["losses"], rel=1e-3)
    assert max(len(text.split()) for text in read_captions("run/captions/submission.csv").values()) == 2
