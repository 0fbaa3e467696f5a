"""The longer benchmarks run, at a tiny size, the code that a GPU does. No time is judged."""

import pytest

from benchmarks.common.xl import Scale
from raycap.models.devices import Device

pytestmark = pytest.mark.slow
CPU, TINY = Device.choose(gpu=False), Scale(16, 34)


def test_vlm_finetune(direct):
    from benchmarks.training import vlm_finetune

    losses = vlm_finetune.measure(CPU, TINY, images=2, repeats=1)["first_and_last_loss"]
    for peer in ("peer", "cached_loop"):
        assert losses[peer] == pytest.approx(losses["raycap"], rel=0.02)
    assert losses["raycap"][1] < losses["raycap"][0]


def test_grpo(direct):
    from benchmarks.training import grpo

    result = grpo.measure(CPU, TINY, images=2, repeats=1)
    assert result["identical_greedy_caption"]
    assert result["against"].keys() == {"cached_loop"}


def test_greedy():
    from benchmarks.captioning import greedy

    for row in greedy.measure(CPU, TINY, images=6, repeats=1)["rows"].values():
        assert set(row["identical_captions"].values()) == {"6 of 6"}
        assert "generate" in row["identical_captions"]


def test_counts(direct):
    from benchmarks.training import counts

    steps = counts.measure(Scale(4, 12), ["XL, LoRA"])["steps"]["XL, LoRA"]
    assert steps["plain"]["launches"] == steps["plain"]["operations"] > steps["fast"]["operations"]
    assert steps["fast"]["launches"] < 50 < steps["fast"]["operations"]


def test_train_tagger(direct):
    from benchmarks.training import train_tagger

    losses = train_tagger.measure(CPU, images=4, repeats=1, backbone="test_resnet")["first_loss"]
    assert losses["peer"] == pytest.approx(losses["raycap"], rel=0.05)
