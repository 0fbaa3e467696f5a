"""A step that learns from a reward never returns a model that is worse than its start."""

from types import SimpleNamespace

import pytest

import raycap
from raycap.corpus.phantoms import write_phantoms
from raycap.metrics.findings.f1 import FindingsF1
from raycap.steps.captions.train_grpo import TrainGrpo
from raycap.steps.captions.train_mixer import TrainMixer
from raycap.steps.core.corrections import Stored
from tests.steps.captions.test_captioning import rows_of
from tests.steps.concepts.test_concept_papers import facts_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_phantoms(
        (folder := tmp_path_factory.mktemp("start")) / "data", {"train": 16, "valid": 4, "test": 4}
    )
    return folder


def ruined(folder, use, **more):
    """At this rate, an epoch unlearns all that the captioner knew."""
    shared = {"features": "vision", "recipe": "full", "max_tokens": 12}
    writing = {"use": "caption", "features": "vision", "beams": 1, "min_tokens": 5, "max_tokens": 8}
    steps = {
        "pixels": {"use": "decode", "size": 32},
        "base": {"use": "tiny_instructblip", "size": 32, "width": 32},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
        "captioner": shared
        | {"use": "train_captioner", "train": {"epochs": 4, "batch_size": 4, "learning_rate": 1e-2}},
        "rewarded": shared
        | {"use": use, "model": "captioner", "explore": {"max_tokens": 8}, **more}
        | {"train": {"epochs": 1, "batch_size": 8, "learning_rate": 3}},
        "before": writing | {"model": "captioner"},
        "after": writing | {"model": "rewarded"},
    }
    return raycap.run({"device": "cpu", "steps": steps}, data=folder / "data", out=folder / "run")


@pytest.mark.parametrize("use", ["train_grpo", "train_mixer"])
def test_by_default_the_start_is_kept_if_training_spoils_it(direct, folder, use):
    ruined(folder, use)
    assert rows_of(folder / "run", "after") == rows_of(folder / "run", "before")
    assert facts_of(folder / "run", "rewarded")["kept_epoch"] == 0


def test_the_findings_of_the_corpus_are_a_reward(direct, folder, monkeypatch):
    seen, score = [], FindingsF1.score

    def noting(self, captions, references):
        seen.append(self.reported_in("A nodule on the left, and no cyst."))
        return score(self, captions, references)

    monkeypatch.setattr(FindingsF1, "score", noting)
    ruined(folder, "train_grpo", reward={"findings_f1": 1, "image_gain/findings_f1": 1})
    assert seen and all(each == [("nodule", "present", "left")] for each in seen)


def test_a_stored_model_that_was_not_compared_with_its_start_is_trained_again_once(
    direct, folder, tmp_path, monkeypatch, capsys
):
    (tmp_path / "data").symlink_to(folder / "data")
    with monkeypatch.context() as earlier:
        earlier.setattr(TrainGrpo, "corrections", ())
        earlier.setattr(TrainGrpo, "training", lambda step: step.train, raising=False)
        ruined(tmp_path, "train_grpo")
    assert rows_of(tmp_path / "run", "after") != rows_of(tmp_path / "run", "before")
    assert ruined(tmp_path, "train_grpo")["computed"][:2] == ["rewarded", "after"]
    assert "without checking that it beats" in " ".join(capsys.readouterr().err.split())
    assert rows_of(tmp_path / "run", "after") == rows_of(tmp_path / "run", "before")
    assert ruined(tmp_path, "train_grpo")["computed"] == []


@pytest.mark.parametrize(
    ("settings", "wrong"),
    [
        ({}, True),
        ({"explore": {"top_p": 1}}, True),
        ({"explore": {"top_p": 1, "min_tokens": 0}}, False),
        ({"explore": {"exact": True}}, False),
        ({"explore": {"method": "diverse_beams"}}, False),
        ({"alpha": 0}, False),
    ],
)
def test_a_stored_mixer_is_trained_again_only_if_it_scored_tokens_that_it_could_not_draw(settings, wrong):
    given = {"use": "train_mixer", "features": "vision", "train": {"keep": "best_or_start"}} | settings
    stored = Stored(SimpleNamespace(step=TrainMixer.model_validate(given)), None)
    assert any(each.affects(stored) for each in TrainMixer.corrections[-2:]) == wrong
