"""Steps, backbones and losses of a user's, in jobs."""

import json
import os
from pathlib import Path

import pytest
import torch

import raycap
from raycap.concepts.taggers.own_parts import OwnLoss
from raycap.corpus.images.decode import decode
from raycap.corpus.tables.labels import read_captions
from raycap.plugins.names import registered
from tests.cli.test_commands import as_json, invoke
from tests.corpus.reading import read_concepts
from tests.plugins.conftest import forget_code

STEPS = """
from typing import Annotated
import numpy as np, torch
from raycap.steps.concepts.train_tagger import TrainTagger
from raycap.steps.core import Embeddings, Input, Neighbours, Pixels, RowStep, Scores

class Negative(RowStep):
    yields = "pixels"
    images: Pixels
    def compute(self, batch): return 255 - batch["images"]

class Rows(RowStep):
    yields = "embeddings"
    images: Pixels
    def load(self, worker): return torch.nn.AdaptiveAvgPool2d((4, 1)).to(worker.device)
    def compute(self, batch): return batch.model(torch.tensor(batch["images"][..., 0]).float()).flatten(1)

class Bright(RowStep):
    yields = "scores"
    of: Embeddings
    def vocabulary(self): return ["C1", "C2", "C3", "C4"]
    def compute(self, batch): return batch["of"] / 255

class Likeliest(RowStep):
    yields = "concepts"
    of: Annotated[list[str], Input("scores")]
    def compute(self, batch): return [batch.columns["of"][0][at] for at in sum(batch["of"]).argmax(1)]

class Nearest(RowStep):
    yields = "captions"
    similar: Neighbours
    words: int = 99
    def compute(self, batch):
        return [" ".join(row[0].caption.split()[: self.words]) for row in batch["similar"]]

class Tagger(TrainTagger): pass

def small(): return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU())
def length(predictions, references): return [len(each.split()) for each in predictions]
"""
PIXELS = {"use": "decode", "size": 16}
CHAIN = {
    "pixels": PIXELS,
    "negative": {"use": "own:Negative", "images": "pixels"},
    "rows": {"use": "own:Rows", "images": "negative"},
    "bright": {"use": "own:Bright", "of": "rows"},
    "concepts": {"use": "own:Likeliest", "of": ["bright", "bright"]},
    "similar": {"use": "neighbours", "embeddings": "rows"},
    "captions": {"use": "own:Nearest", "similar": "similar"},
}


@pytest.fixture(autouse=True)
def own(lab):
    Path("own.py").write_text(STEPS)


def test_each_product_goes_through_the_users_steps(phantoms, direct):
    raycap.run({"steps": CHAIN}, data=phantoms, out="run")
    for key, concepts in read_concepts("run/concepts/submission.csv").items():
        bands = decode((phantoms / f"test/{key}.png").read_bytes(), 16)[..., 0].reshape(4, -1).mean(1)
        assert concepts == [f"C{bands.argmin() + 1}"]
    taught = set(read_captions(phantoms / "train_captions.csv").values())
    assert set(read_captions("run/captions/submission.csv").values()) <= taught


def test_a_sweep_on_ray_varies_the_users_setting_and_its_reused_workers_see_an_edit(cluster, phantoms):
    steps = {name: CHAIN[name] for name in ("pixels", "negative")}
    Path("mean.py").write_text(
        "from raycap.steps.core import Pixels, RowStep\n"
        "class Say(RowStep):\n"
        "  yields = 'captions'\n  images: Pixels\n  times: int = 1\n"
        "  def compute(self, batch): return ['a ' * self.times] * len(batch.ids)\n"
    )
    job = {"device": "cpu", "steps": steps | {"say": {"use": "mean:Say", "images": "negative"}}}
    job |= {"metrics": "own:length", "sweep": {"space": {"say.times": [2, 3]}, "maximize": "say.own:length"}}
    for words in (1, 2):
        best = raycap.sweep(job, data=phantoms, out="run")["sweep"]["best"]
        assert [each["score"] for each in best] == [3 * words, 2 * words]
        Path("mean.py").write_text(Path("mean.py").read_text().replace("'a '", "'a b '"))


def test_a_backbone_trains_predicts_and_explains_and_a_loss_is_needed_only_to_train(phantoms, direct):
    tagger = {"use": "own:Tagger", "images": "pixels", "backbone": "own:small", "loss": "my_lab:focal"}
    steps = {
        "pixels": PIXELS | {"size": 32},
        "tagger": tagger | {"train": {"epochs": 12, "learning_rate": 0.03}},
        "scores": {"use": "tag", "model": "tagger", "images": "pixels"},
        "concepts": {"use": "threshold", "scores": "scores"},
    }
    scores = raycap.run({"steps": steps}, data=phantoms, out="run")["metrics"]["test"]
    assert scores["f1"] > scores["f1_shuffled"] + 0.05
    Path("my_lab.py").unlink()
    forget_code()
    raycap.predict("run", phantoms / "test", out="new")
    assert read_concepts("new/concepts/submission.csv") == read_concepts("run/concepts/submission.csv")
    raycap.explain_run("run", out="explained", limit=1)
    assert len(list(Path("explained").glob("phantom_*.json"))) == 1
    Path("own.py").write_text(STEPS.replace("ReLU", "Tanh"))
    with pytest.raises(raycap.InputError, match=r"'tagger' needs own:.*changed"):
        raycap.predict("run", phantoms / "test", out="new")


@pytest.mark.parametrize("form", ["cells", "cells.sum(1)", "cells.sum(1).mean()"])
def test_a_loss_for_each_cell_or_image_or_their_mean_gives_the_same_sum(form):
    Path("form.py").write_text(f"def loss(logits, gold):\n  cells = (logits - gold) ** 2\n  return {form}")
    logits, gold = torch.randn(5, 3), torch.ones(5, 3)
    torch.testing.assert_close(OwnLoss("form:loss")(logits, gold, None), (logits - gold).square().sum())


def test_an_installed_package_gives_short_names_and_a_report_needs_it_no_more(phantoms, direct, monkeypatch):
    (record := Path("site/own-1.dist-info")).mkdir(parents=True)
    (record / "METADATA").write_text("Name: own\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[raycap.steps]\nnearest = own:Nearest\ndecode = own:Nearest\n[raycap.metrics]\nwords = own:length\n"
    )
    steps = CHAIN | {"captions": {"use": "nearest", "similar": "similar", "words": 3}}
    with monkeypatch.context() as installed:
        installed.syspath_prepend(Path("site").absolute())
        registered.cache_clear()
        try:
            outcome = raycap.run({"steps": steps, "metrics": "words"}, data=phantoms, out="run")
        finally:
            registered.cache_clear()
    assert outcome["metrics"]["test"]["words"] == 3
    assert invoke("report", "run").exit_code == 0
    assert raycap.predict("run", phantoms / "test", out="new")["images"] == 24


def test_a_run_that_names_code_without_describing_it_does_not_get_it_imported(phantoms, direct):
    raycap.run({"steps": CHAIN}, data=phantoms, out="run")
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"own_steps": {}}))
    Path("own.py").write_text("open('imported', 'w')")
    assert "the run does not describe it" in as_json("report", "run", status=2)["error"]
    assert not os.path.exists("imported")


def test_score_takes_the_users_metric_and_shows_it_blank_captions():
    Path("gold.csv").write_text("ID,Caption\na,one\nb,two\n")
    Path("pred.csv").write_text("ID,Caption\na,x y z\nb,\n")
    Path("less.py").write_text("def words(own, true): return [len(each.split()) - 10 for each in own]")
    assert as_json("score", "--gold", "gold.csv", "--pred", "pred.csv", "--metrics", "less:words") == {
        "less:words": -8.5
    }


@pytest.mark.parametrize(
    ("yields", "body", "message"),
    [
        ("captions", "['one']", "a row for each of its"),
        ("captions", "[3] * len(batch.ids)", "a string or a list of them, not 3"),
        ("captions", "1 / 0", r"bad\.py, line 5, with ZeroDivisionError"),
        ("concepts", "['lung'] * len(batch.ids)", "'lung', which is not a CUI"),
        ("embeddings", "[[float('nan')]] * len(batch.ids)", "finite numbers"),
        ("pixels", "batch['images'] / 255", "must return uint8"),
        ("scores", "None", "needs a method `vocabulary`"),
        ("tagger", "None", "a RowStep yields one of"),
        ("words", "None", "must say what it gives"),
    ],
)
def test_a_step_that_gives_the_wrong_thing_is_told(phantoms, direct, yields, body, message):
    Path("bad.py").write_text(
        "from raycap.steps.core import Pixels, RowStep\n"
        f"class Bad(RowStep):\n  yields = '{yields}'\n  images: Pixels\n"
        f"  def compute(self, batch): return {body}"
    )
    with pytest.raises(raycap.RaycapError, match=message):
        raycap.run(
            {"steps": {"pixels": PIXELS, "bad": {"use": "bad:Bad", "images": "pixels"}}}, data=phantoms
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"captions.wrods": 3}, "steps.captions.wrods: unknown field. Did you mean 'words'"),
        ({"captions.similar": "rows"}, "needs neighbours, and 'rows' yields embeddings"),
        ({"captions.use": "own:small"}, "own:small is not a step"),
        ({"metrics": "own:lenght"}, "no class or function 'lenght'"),
    ],
)
def test_a_mistake_is_told_before_any_work(phantoms, changes, message):
    with pytest.raises(raycap.InputError, match=message):
        raycap.run({"steps": CHAIN}, data=phantoms, out="run", overrides=changes)
    assert not list(Path().glob("run/steps/*-*"))


TYPED = """
import enum, pathlib
from typing import Annotated
from raycap.steps.core import File, Pixels, RowStep

class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"

class Typed(RowStep):
    yields = "captions"
    images: list[Pixels]
    more: Pixels | None = None
    notes: Annotated[pathlib.Path, File()] | None = None
    side: Side = Side.LEFT
    words: set[str] = set()
    def compute(self, batch):
        text = f"{(self.notes / 'a').read_text()} {self.side.value} {len(batch['images'])}"
        return [text] * len(batch["more"])

class Clashing(Typed):
    kind: str = "left"
"""


def test_settings_take_any_type_and_marks_count_wherever_they_stand(phantoms, direct):
    Path("typed.py").write_text(TYPED)
    Path("notes").mkdir()
    step = {"use": "typed:Typed", "images": ["pixels"] * 2, "more": "pixels", "notes": "notes"}
    job = {"steps": {"pixels": PIXELS, "said": step | {"side": "right", "words": ["a", "b"]}}}
    for text in ("first", "second"):
        Path("notes/a").write_text(text)
        raycap.run(job, data=phantoms, out="run")
        assert set(read_captions("run/captions/submission.csv").values()) == {f"{text} right 2"}
    assert raycap.run(job, data=phantoms, out="run", overrides={"said.words": ["b", "a"]})["computed"] == []
    with pytest.raises(raycap.InputError, match="has a field 'kind', and raycap uses that name"):
        raycap.run(job, data=phantoms, out="run", overrides={"said.use": "typed:Clashing"})
