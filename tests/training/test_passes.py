"""Passes that are sized to a pretended card, in whole jobs, against one pass with no card."""

import json
import re
import shutil
from threading import Event

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import raycap
from raycap.captions import grpo, mixer
from raycap.captions.grpo import GrpoObjective
from raycap.captions.settings import Drawing, Grouping, Mixing
from raycap.corpus.phantoms import write_phantoms
from raycap.engine import train
from raycap.engine.resources import Placement
from raycap.job.spec.files import overridden
from raycap.training.passes import Plan, StartAgain
from raycap.training.settings import Training
from tests.api.test_run import stored
from tests.captions.test_mixer import SHORT, lengths, setup
from tests.direct import without_ray
from tests.training.cards import PretendedCard

HUGE = 2**40
TRAIN = {"epochs": 2, "batch_size": 8, "learning_rate": 1e-3, "keep": "last"}
STEPS = {
    "pixels": {"use": "decode", "size": 32},
    "base": {"use": "tiny_instructblip", "size": 32, "width": 32},
    "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
    "trained": {"use": "train_captioner", "features": "vision", "recipe": "full", "train": TRAIN},
}
REWARDED = {"trained.explore.max_tokens": 6, "trained.samples": 2, "trained.train.epochs": 1}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    write_phantoms(
        (folder := tmp_path_factory.mktemp("sized")) / "data", {"train": 16, "valid": 4, "test": 2}
    )
    job = {"device": "cpu", "data": str(folder / "data"), "steps": STEPS}
    with without_ray():
        raycap.run(job, out=folder / "run", overrides={"trained.train.epochs": 1})
    return job, folder / "run"


@pytest.fixture
def trained(prepared, direct, tmp_path_factory, monkeypatch, capsys):
    """Gives the history and the weights, and what the run said."""

    in_place = train.train_on_workers

    def on(card, **changes):
        out = shutil.copytree(prepared[1], tmp_path_factory.mktemp("run") / "run")
        monkeypatch.setattr("raycap.training.card.card_of", lambda *_: card)
        # It counts on the thread that trains.
        monkeypatch.setattr(train, "train_on_workers", card.counting()(in_place) if card else in_place)
        raycap.run(overridden(prepared[0], changes), out=out)
        fit = stored(out, "trained", "fit")
        history = json.loads((fit / "history.json").read_text())
        return history, load_file(fit / "weights.safetensors"), " ".join(capsys.readouterr().err.split())

    return on


def assert_alike(found, expected):
    for name in ("losses", "valid_losses"):
        assert found[0][name] == pytest.approx(expected[0][name], rel=1e-4, abs=1e-5)
    assert found[0]["figures"].keys() == expected[0]["figures"].keys()
    for name, values in expected[0]["figures"].items():
        assert found[0]["figures"][name] == pytest.approx(values, rel=1e-3, abs=1e-4)


def test_a_card_takes_as_many_images_as_fit_and_recovers_where_it_holds_fewer(trained):
    plain, large = trained(None), trained(card := PretendedCard(HUGE))
    assert "trained: 1 pass of 8 images a step" in large[2]
    # Measuring leaves no trace in the weights or in the optimizer.
    unmeasured = trained(PretendedCard(HUGE), **{"trained.train.accumulation": 1})
    torch.testing.assert_close(large[1], unmeasured[1], rtol=0, atol=0)
    assert large[0] == unmeasured[0]
    assert_alike(large, plain)

    whole = card.most
    small = trained(PretendedCard(0.5 * whole, holds=0.5 * whole))
    assert re.search("[34] passes of [23] images", small[2])
    assert "out of GPU memory" not in small[2]
    assert_alike(small, plain)

    smaller = trained(PretendedCard(HUGE, holds=0.6 * whole))
    assert "out of GPU memory. Going on from the last checkpoint, in 2 passes of 4 images" in smaller[2]
    assert_alike(smaller, plain)

    least = trained(PretendedCard(whole / 8, holds=0.85 * whole / 8))
    assert re.search("8 passes of 1 image a step, with [0-9]+% of the layers checkpointed", least[2])
    assert_alike(least, plain)


def test_the_users_own_settings_hold_even_where_they_do_not_fit(trained):
    card = PretendedCard(HUGE)
    assert "4 passes of 2 images" in trained(card, **{"trained.train.accumulation": 4})[2]
    given = {"trained.train.accumulation": 1, "trained.train.activation_checkpointing": False}
    with pytest.raises(torch.OutOfMemoryError):
        trained(PretendedCard(HUGE, holds=card.most), **given)


@pytest.mark.parametrize(("use", "module"), [("train_grpo", grpo), ("train_mixer", mixer)])
def test_one_search_draws_for_all_passes_and_zero_3_keeps_weights_that_fit(trained, monkeypatch, use, module):
    changes, searched, roll_out = REWARDED | {"trained.use": use}, [], module.roll_out
    plain = trained(None, **changes)
    monkeypatch.setattr(
        module, "roll_out", lambda *given, **more: searched.append(len(given[2])) or roll_out(*given, **more)
    )
    monkeypatch.setattr("deepspeed.zero.GatheredParameters", None)
    found = trained(
        PretendedCard(HUGE), **changes | {"trained.train.accumulation": 4, "trained.train.zero_stage": 3}
    )
    assert searched == [8, 8]
    assert "the weights unsharded" in found[2]
    assert_alike(found, plain)


def test_batch_norm_is_never_divided(trained):
    tagger = {"use": "train_tagger", "images": "pixels", "backbone": "test_resnet", "pretrained": False}
    changes = {"steps.trained": tagger | {"train": TRAIN}}
    assert trained(PretendedCard(1), **changes)[0] == trained(None, **changes)[0]


@pytest.mark.parametrize("kind", ["grpo", "mixer"])
def test_the_model_works_while_the_rewards_are_computed(tiny, kind):
    has_run = Event()

    def patient(*given):
        assert has_run.wait(10)
        return lengths(*given)

    objective, batch = setup(tiny["t5"], Mixing(explore=SHORT), patient)
    if kind == "grpo":
        objective = GrpoObjective(objective.model, Grouping(kl=0, explore=Drawing(max_tokens=6)), patient)
    ((learnt, figures),) = objective.explore_together(objective.model, [batch], 1.0, 0)
    objective.model.language_model.lm_head.register_forward_hook(lambda *_: has_run.set())
    assert np.isfinite([objective(**learnt).item(), *figures().values()]).all()


def test_each_retreat_gives_up_the_cheapest_thing_until_nothing_is_left():
    settings, plans = Training(batch_size=12, zero_stage=3), [Plan(1, 0.0, 2, 8)]
    while plan := plans[-1].smaller(settings, 2, "learning"):
        plans.append(plan if plan.passes else Plan(1, plan.recomputed, plan.zero_stage, 8))
    assert [(each.zero_stage, each.passes, each.recomputed) for each in plans[1:]] == [
        *((3, passes, 0) for passes in (1, 2, 4, 6)),
        *((3, 6, share) for share in (0.25, 0.5, 1)),
    ]
    assert Plan(4, 0.0, 3, 8).smaller(settings, 2, "drawing") == Plan(4, 0.0, 3, 2)
    assert Plan(4, 0.0, 3, 8).smaller(settings, 2, "placing") is None


@pytest.mark.slow
def test_on_ray_one_workers_wish_to_start_again_reaches_the_driver_and_is_no_crash(cluster, tmp_path):
    def work(post):
        with (tmp_path / "starts").open("a") as starts:
            starts.write("x")
        post("a step")
        torch.distributed.barrier()
        if torch.distributed.get_rank():
            raise StartAgain("out of GPU memory", Plan(2, 0.0, 2))
        # As under NCCL, the other waits in a collective and notices nothing.
        Event().wait(300)

    with pytest.raises(StartAgain) as raised:
        train.train_on_workers(work, Placement(2, 1, 0), str(tmp_path / "scratch"), 2, lambda news: None)
    assert (raised.value.plan.passes, (tmp_path / "starts").read_text()) == (2, "xx")
