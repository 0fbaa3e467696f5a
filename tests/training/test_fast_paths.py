"""Training's fast paths for GPUs, forced on a CPU with tiny weights, against transformers, PEFT and torch."""

import json
from contextlib import closing
from copy import deepcopy
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from raycap.captions import protocol
from raycap.captions.captioner import Captioner
from raycap.captions.objective import CaptionObjective
from raycap.captions.protocol import IGNORED
from raycap.captions.settings import Lora
from raycap.checkup import fast_paths
from raycap.checkup import training as checks
from raycap.checkup.decoders import T5, Llama
from raycap.decoding import cuda_graphs
from raycap.decoding.decoder_only import unmasked
from raycap.decoding.decoder_only.tree import Tree
from raycap.decoding.decoder_only.unmasked import Unmasked
from raycap.decoding.settings import Decoding
from raycap.models import fusing
from raycap.models.devices import Device
from raycap.models.padding import pad
from raycap.training import speedups
from raycap.training.batch_norm import fused_batch_norm
from raycap.training.lone_update import LoneUpdate
from raycap.training.objective import Objective
from raycap.training.recorded import RecordedPass
from raycap.training.settings import Training
from raycap.training.zero import Sharded
from tests.captions.vlm.test_families import CAPTIONS, CHATTING, PIXELS, PROMPTS, Pair
from tests.direct import join_alone
from tests.tiny_vlms import tiny_vlm
from tests.training.cards import PretendedCard
from tests.training.test_passes import HUGE, TRAIN, assert_alike, prepared, trained  # noqa: F401

CPU = Device.choose(False)
TAGGER = {"use": "train_tagger", "images": "pixels", "backbone": "test_resnet", "pretrained": False}


@pytest.fixture
def fast(monkeypatch):
    """Gives the graphs that were compiled."""
    graphs = []
    monkeypatch.setattr(fusing, "BACKEND", lambda graph, inputs: graphs.append(graph) or graph)
    monkeypatch.setattr(unmasked, "is_faster", lambda like: True)
    monkeypatch.setattr(Unmasked, "is_sound", None)
    monkeypatch.setattr(protocol, "MOST_EXACT_LOGITS", 1)
    torch.compiler.reset()
    return graphs


def twinned(own, theirs, name_of):
    """Gives both models the same adapters, none of them zero."""
    torch.manual_seed(0)
    twins = [
        (each, theirs.get_parameter(name_of(name)))
        for name, each in own.named_parameters()
        if ".lora_" in name
    ]
    for each, other in twins:
        other.data.copy_(each.data.normal_(std=0.05))
    return twins


def assert_same_gradients(loss, their_loss, twins):
    assert loss.item() == pytest.approx(their_loss.item(), rel=1e-4)
    (loss + their_loss).backward()
    found, expected = (torch.cat([each.grad.flatten() for each in side]) for side in zip(*twins, strict=True))
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    "family", [each if each == "gemma3" else pytest.param(each, marks=pytest.mark.slow) for each in CHATTING]
)
def test_a_fused_vlms_loss_and_gradients_are_those_of_transformers_and_peft(
    family, fast, tmp_path_factory, caplog
):
    pair = Pair(tiny_vlm(family, tmp_path_factory))
    pair.model.apply_recipe("lora", Lora(rank=2, dropout=0))
    config = LoraConfig(r=2, lora_alpha=32, target_modules="all-linear")
    inject_adapter_in_model(config, pair.theirs.get_decoder())
    twins = twinned(pair.model, pair.theirs, pair.model.published_name)
    pair.model.fuse()
    losses, targets = pair.own_losses(PIXELS[:3], PROMPTS, CAPTIONS * 2)
    theirs = sum(
        pair.their_losses(PIXELS[place // 2, None], PROMPTS[place // 2], caption, len(targets[place]))
        for place, caption in enumerate(CAPTIONS * 2)
    )
    assert_same_gradients(losses.sum(), theirs, twins)
    assert fast and "slower" not in caplog.text
    assert Unmasked.is_sound is not False


def test_a_fused_t5s_loss_and_gradients_are_those_of_transformers_and_peft(tiny, fast, caplog):
    model = Captioner.load(tiny["t5"], torch.float32)
    model.apply_recipe("lora", Lora(rank=2, dropout=0))
    theirs = deepcopy(model.eval())
    twins, objective = twinned(model, theirs, str), CaptionObjective(model, "Describe.")
    model.fuse()
    tokens = np.random.default_rng(0).normal(size=(3, 5, 32)).astype(np.float32)
    batch = objective.collate(tokens, model.text.targets(CAPTIONS, 32))
    loss, labels = objective(**batch), batch.pop("labels")
    prefix, mask = theirs.prefix(**batch)
    mean = theirs.language_model(inputs_embeds=prefix, attention_mask=mask, labels=labels).loss
    assert_same_gradients(loss, mean * (labels != IGNORED).sum(), twins)
    assert len(fast) >= 6 and "slower" not in caplog.text


@settings(max_examples=40)
@given(
    st.integers(0, 999), st.integers(1, 3), st.integers(0, 2), st.booleans(), st.sampled_from([None, 4, 64])
)
def test_attention_with_no_mask_is_the_trees(seed, answers, images, is_aligned, window):
    torch.manual_seed(seed)
    places, left = torch.arange(12).expand(3, -1), torch.randint(3, (3, 1))
    mask = (places >= left) & (places < torch.randint(10, 13, (3, 1)))
    start = places - (left if is_aligned else 1)
    blocks = ((start >= 1) & (start < 1 + 3 * images)) * ((start + 2) // 3)
    tree = Tree(mask, torch.arange(5) < torch.randint(1, 6, (3 * answers, 1)), blocks if images else None)
    inputs = [torch.randn(1, heads, len(tree.slots), 8, requires_grad=True) for heads in (4, 2, 2)]
    own, pull = Unmasked(tree, answers), torch.randn(1, len(tree.slots), 4, 8)
    found, expected = (each.attend(0, *inputs, window, scale=0.4) for each in (own, tree))
    torch.testing.assert_close(
        *([each, *torch.autograd.grad(each, inputs, pull)] for each in (found, expected)),
        rtol=1e-4,
        atol=1e-5,
    )
    assert Unmasked.is_sound is not False and (own.images is not None or not is_aligned)


def test_attention_that_differs_falls_back_to_the_mask(fast, monkeypatch, caplog):
    tree, inputs = Tree(torch.ones(2, 6)), torch.randn(3, 1, 2, 12, 8)
    monkeypatch.setattr(Unmasked, "_mixed", lambda self, given, options: given[2].transpose(1, 2))
    assert unmasked.attention_for(tree, 1)(0, *inputs, None).equal(tree.attend(0, *inputs, None))
    assert "with a mask" in caplog.text


@pytest.mark.parametrize("drawn_by", [None, Decoding(sample=True, temperature=0.7, top_p=0.9, min_tokens=2)])
def test_the_loss_in_pieces_keeps_no_fp32_logits_and_is_the_whole_ones(tiny, monkeypatch, drawn_by):
    model, labels = (
        Captioner.load(tiny["t5"], torch.float32),
        pad([[5, 6, 7, 8], [9, 4, 1], [7]] * 3, IGNORED)[0],
    )
    logits, results = torch.randn(24, 500).bfloat16().requires_grad_(), []
    for most in (HUGE, 3000):
        monkeypatch.setattr(protocol, "MOST_EXACT_LOGITS", most)
        with (card := PretendedCard(HUGE)).counting():
            losses = model.losses_of(logits, labels, drawn_by)
        held = card.held
        results.append([losses, *torch.autograd.grad(losses.sum(), logits)])
        assert (held < 1.1 * logits.nbytes) == (most < HUGE)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("affine", [True, False])
def test_the_fused_batch_norm_is_torchs(affine):
    torch.manual_seed(0)
    inputs, pull = (3 * torch.randn(5, 4, 3, 3) + 2).requires_grad_(), torch.randn(5, 4, 3, 3)
    weights, results = [torch.randn(4, requires_grad=True) for _ in range(2 * affine)], []
    for norm, more in (
        (fused_batch_norm, {"counts": True, "summed": torch.clone}),
        (functional.batch_norm, {}),
    ):
        running = torch.zeros(4), torch.ones(4)
        output = norm(inputs, *running, *weights, training=True, **more)
        results.append([output, *running, *torch.autograd.grad(output, [inputs, *weights], pull)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_doctor_checks_each(fast):
    with torch.no_grad():
        findings = [
            checks.fused_training(CPU, T5),
            checks.fused_training(CPU, Llama),
            checks.unmasked_attention(CPU),
            checks.shared_batch_norm(CPU),
            checks.recorded_training(CPU, lambda step: step, "test_resnet"),
            checks.recorded_t5_training(CPU, lambda step: step),
        ]
        stuck = checks.recorded_training(CPU, lambda step: lambda: None, "test_resnet")
    assert all(each.figures["error"] < 1e-4 and "will" not in each.detail for each in findings), findings
    assert (stuck.status, "without a CUDA graph" in stuck.detail) == ("warning", True)


@pytest.mark.parametrize(("seconds", "is_fused"), [(1, False), (1000, True)])
def test_only_a_long_training_is_fused(trained, monkeypatch, seconds, is_fused):  # noqa: F811
    fused = []
    monkeypatch.setattr(fusing, "may_fuse", lambda where: True)
    monkeypatch.setattr(speedups, "time", SimpleNamespace(perf_counter=count(0, seconds).__next__))
    monkeypatch.setattr(Captioner, "fuse", lambda self: fused.append(self))
    trained(PretendedCard(HUGE))
    assert len(fused) == is_fused


def test_a_recorded_tagger_trains_as_a_plain_one_and_a_bad_recording_is_given_up(trained, monkeypatch):  # noqa: F811
    longer = TRAIN | {"epochs": 8, "batch_size": 6, "patience": None, "learning_rate": 1e-5}
    changes, replays = {"steps.trained": TAGGER | {"train": longer, "augment": {"crop": 1}, "size": 64}}, []
    plain = trained(None, **changes)
    monkeypatch.setattr(cuda_graphs, "may_record", lambda where: True)
    monkeypatch.setattr(cuda_graphs, "cuda_graph", lambda step: step() or (lambda: replays.append(step())))
    recorded = trained(PretendedCard(HUGE), **changes)
    # One for the check. Each epoch's third batch is smaller, and is recorded on its third sighting.
    assert len(replays) == 1 + 7 * 2 + 5
    assert_alike(recorded, plain)

    monkeypatch.setattr(cuda_graphs, "cuda_graph", lambda step: lambda: None)
    given_up = trained(PretendedCard(HUGE), **changes)
    assert "its CUDA graph could not be recorded" in given_up[2]
    assert json.dumps(given_up[0]) == json.dumps(plain[0])


def test_a_taggers_graph_in_bf16_may_differ_by_rounding_and_no_more():
    objective = Objective(torch.nn.Linear(8, 8))
    objective.forward = torch.autocast("cpu")(lambda inputs: objective.model(inputs).float().sum())

    def recorded(error):
        def record(step):
            return lambda: step() or step.func.__self__.gradient.mul_(1 + error)

        return RecordedPass(objective, {"inputs": torch.randn(4, 8)}, record)

    assert recorded(2**-7).graphs
    with pytest.raises(ArithmeticError):
        recorded(0.1)


@pytest.mark.parametrize("views", [(), (2,)])
def test_a_traced_t5_pass_serves_other_batches_of_its_shape_with_transformers_gradients(tiny, views):
    """Like a CUDA graph, a trace keeps every size, and fails if the host reads a tensor."""
    model = Captioner.load(tiny["t5"], torch.float32)
    model.apply_recipe("lora", Lora(rank=2, dropout=0))
    theirs, rng, traces = deepcopy(model.eval()), np.random.default_rng(0), []
    twins, objective = twinned(model, theirs, str), CaptionObjective(model, "Describe.")
    objective.training = True

    def batch_of(lengths):
        tokens = rng.normal(size=(3, *views, 5, 32)).astype(np.float32)
        return objective.collate(tokens, [rng.integers(3, 30, each).tolist() for each in lengths])

    def record(step):
        traces.append(make_fx(lambda: step())())
        return torch.no_grad()(traces[-1])

    recorded = RecordedPass(objective, objective.fixed(batch_of([3, 9, 4])), record)
    for lengths in ([1, 2, 32], [20, 5, 7], [40, 1, 3], [2, 60, 50], [33, 9, 9], [5, 5, 64], [4, 4, 4]):
        model.zero_grad(), theirs.zero_grad()
        loss, labels = recorded(**objective.fixed(batch := batch_of(lengths))), batch.pop("labels")
        prefix, mask = theirs.prefix(**batch)
        mean = theirs.language_model(inputs_embeds=prefix, attention_mask=mask, labels=labels).loss
        assert_same_gradients(loss, mean * sum(lengths), twins)
    assert len(traces) == 2


def test_a_recorded_captioner_trains_as_a_plain_one(trained, monkeypatch):  # noqa: F811
    changes, replays = {"steps.trained.train.epochs": 8, "steps.trained.train.patience": None}, []
    plain = trained(None, **changes)
    monkeypatch.setattr(speedups, "_FEWEST_TO_RECORD", 1)
    monkeypatch.setattr(cuda_graphs, "may_record", lambda where: where.type == "cpu")
    monkeypatch.setattr(cuda_graphs, "cuda_graph", lambda step: step() or (lambda: replays.append(step())))
    monkeypatch.setitem(cuda_graphs._recorders, 0, recorder := SimpleNamespace(last="a graph"))
    assert_alike(trained(PretendedCard(HUGE), **changes), plain)
    assert len(replays) > 8
    assert recorder.last is None, "The process's next trial would lack the pool's memory"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
def test_a_lone_worker_updates_as_deepspeed_does_or_leaves_it_to_deepspeed(
    trained,  # noqa: F811
    monkeypatch,
    caplog,
    precision,
    tolerance,
):
    longer = {
        "epochs": 4,
        "patience": None,
        "accumulation": 2,
        "clip": 0.5,
        "weight_decay": 0.1,
        "average": 0.5,
    }
    changes = {"trained.train": TRAIN | longer, "trained.qformer_rate": 0.3, "trained.precision": precision}
    steps, step, update_alone = [], LoneUpdate.step, speedups.Speedups.update_alone
    monkeypatch.setattr(LoneUpdate, "step", lambda self: steps.append(step(self)))
    alone = trained(PretendedCard(HUGE), **changes)
    monkeypatch.setattr(speedups.Speedups, "update_alone", lambda *_: None)
    plain = trained(PretendedCard(HUGE), **changes)
    assert len(steps) == 1 + 4 * 2 - 3  # The first is its check.
    for name in ("losses", "valid_losses"):
        assert alone[0][name] == pytest.approx(plain[0][name], rel=tolerance)

    monkeypatch.setattr(speedups.Speedups, "update_alone", update_alone)
    monkeypatch.setattr(LoneUpdate, "step", lambda self: self.adam.step())
    given_up = trained(PretendedCard(HUGE), **changes)
    assert "DeepSpeed updates the weights" in caplog.text + given_up[2]
    torch.testing.assert_close(given_up[1], plain[1], rtol=0, atol=0)


@pytest.mark.parametrize("alone", [False, True])
def test_a_step_in_fp32_whose_gradient_is_not_finite_changes_nothing(direct, alone):
    join_alone()
    objective = Objective(torch.nn.Linear(4, 4))
    objective.forward = lambda at: (objective.model.weight.sum() * 0 + at).sqrt() + objective.model.bias.sum()
    with closing(sharded := Sharded(objective, Training(), CPU)):

        def step(at):
            sharded.backward(sharded.loss({"at": at}))
            sharded.end_pass()
            return objective.model.bias.tolist()

        first = step(1)
        if alone:
            sharded.update_alone()
        assert bool(sharded.lone) == alone
        assert first == step(0) != step(1)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@torch.no_grad()
def test_the_doctor_checks_the_lone_update(direct, monkeypatch, precision):
    join_alone()
    monkeypatch.setattr(fast_paths, "train_here", lambda work, watch, gpu: work(watch))
    found = fast_paths.lone_update(device := Device.choose(False, precision))
    assert found.figures["error"] < 1e-3 and "speed of DeepSpeed" in found.detail
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *given: torch.ones(()))
    unclipped = fast_paths.lone_update(device)
    assert (unclipped.status, "DeepSpeed updates the weights" in unclipped.detail) == ("warning", True)
