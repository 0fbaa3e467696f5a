"""A captioner is given what it was trained with, and a reward the pixels that it reads."""

import pytest

import raycap
from raycap.job.graph import build_graph
from raycap.job.spec.schema import validate
from tests.metrics.conftest import models, texts  # noqa: F401

BASE = {
    "pixels": {"use": "decode", "size": 32},
    "base": {"use": "tiny_instructblip", "width": 32, "size": 32},
    "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
}
GIVEN = {"neighbours": "similar", "concepts": "gold"}


@pytest.mark.parametrize("kind", ["caption", "train_mixer", "train_grpo"])
@pytest.mark.parametrize("lacking", GIVEN)
def test_a_step_that_would_leave_out_part_of_the_prompt_is_refused(kind, lacking):
    steps = BASE | {
        "features": {"use": "embed_tokens", "features": "vision"},
        "similar": {"use": "neighbours", "embeddings": "features"},
        "gold": {"use": "gold_concepts"},
        "captioner": {"use": "train_captioner", "features": "vision", **GIVEN},
        "next": {"use": kind, "model": "captioner", "features": "vision", **GIVEN},
    }
    build_graph(validate({"data": "data", "steps": steps}))
    del steps["next"][lacking]
    with pytest.raises(raycap.InputError, match=f"steps.next: .*Add `{lacking}: {GIVEN[lacking]}`"):
        build_graph(validate({"data": "data", "steps": steps}))


def test_the_pixels_that_a_reward_reads_are_stored_also_if_they_once_passed(
    models,  # noqa: F811
    phantoms,
    tmp_path,
    direct,
    capsys,
):
    mixer = {
        "use": "train_mixer",
        "features": "vision",
        "reward": {"similarity_custom": 1},
        "metric_models": {"similarity_custom": models.named["similarity"]},
        "explore": {"min_tokens": 1, "max_tokens": 2},
        "train": {"epochs": 1, "batch_size": 64},
    }
    job = {"device": "cpu", "data": str(phantoms)}
    raycap.run(job | {"steps": BASE}, out=tmp_path / "run")
    assert not list(tmp_path.glob("run/steps/decode-*/*.safetensors"))
    outcome = raycap.run(job | {"steps": BASE | {"mixer": mixer}}, out=tmp_path / "run")
    # A training that finds its pixels missing is begun again once they are stored.
    assert outcome["computed"] == ["pixels", "mixer"]
    assert capsys.readouterr().err.count("mixer: train_mixer on") == 1
