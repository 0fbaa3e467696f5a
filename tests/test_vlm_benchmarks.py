"""The sides of the vision-language benchmarks agree, on a tiny model. No time is judged."""

import pytest

from tests.tiny_vlms import SIDE, tiny_vlm

pytestmark = pytest.mark.slow


def test_vlm_finetune(direct, tmp_path_factory):
    from benchmarks.training import vlm_finetune

    result = vlm_finetune.measure(tiny_vlm("idefics3", tmp_path_factory), SIDE, images=2, repeats=1)
    losses = result["first_and_last_loss"]
    for peer in ("peer", "cached_loop"):
        assert losses[peer] == pytest.approx(losses["raycap"], rel=0.02)
    assert losses["raycap"][1] < losses["raycap"][0]


def test_grpo(direct, tmp_path_factory):
    from benchmarks.training import grpo

    result = grpo.measure(tiny_vlm("idefics3", tmp_path_factory), SIDE, repeats=1)
    assert result["identical_greedy_caption"]
    assert result["against"].keys() == {"cached_loop"}
