"""Fused layers against the plain ones. They are traced as on a GPU, but no kernels are built."""

from copy import deepcopy
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from raycap.captions.adapters import add_lora
from raycap.captions.settings import Lora
from raycap.decoding.decoder_only import layers
from raycap.decoding.decoder_only.attention import OWN
from raycap.decoding.decoder_only.layers import FusedInTime, fuse_decoder
from raycap.decoding.decoder_only.passes import Prompts, label_states
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.models import fusing
from raycap.models.fusing import Fused, fuse_layers
from tests.decoding.decoder_only.test_steppers import (
    KINDS,
    engine_with,
    generated,
    graphed,
    ragged,
    random_decoder,
)
from tests.decoding.test_search import tokens_of


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that were compiled."""
    found = []
    monkeypatch.setattr(fusing, "BACKEND", lambda graph, inputs: found.append(graph) or graph)
    torch.compiler.reset()
    return found


def states_and_gradients(decoder, rows):
    torch.manual_seed(rows)
    labels = torch.randint(3, 41, (2 * rows, 5))
    states = label_states(decoder, Prompts(*ragged(rows).values()), labels, labels > 0)
    decoder.zero_grad()
    (states * torch.randn_like(states)).sum().backward()
    return [states, *(each.grad for each in decoder.parameters() if each.grad is not None)]


def on_own_attention(kind):
    decoder = random_decoder(kind, 0).model.train()
    decoder.config._attn_implementation = OWN
    return decoder


@pytest.mark.parametrize("kind", KINDS)
def test_two_graphs_give_all_layers_and_batch_sizes_the_plain_states_and_gradients(kind, graphs, caplog):
    plain, fused = on_own_attention(kind), on_own_attention(kind)
    fuse_decoder(fused)
    for rows in (2, 3):
        torch.testing.assert_close(
            states_and_gradients(fused, rows), states_and_gradients(plain, rows), rtol=1e-3, atol=1e-3
        )
    assert len(graphs) <= 3  # The first layer's input may need no gradient.
    assert graphs and "unfused" not in caplog.text


@pytest.mark.parametrize(("rows", "is_fused"), [(20, False), (1000, True)])
def test_only_a_long_job_decodes_fused_and_its_graphs_are_recorded_anew(rows, is_fused, graphs, monkeypatch):
    monkeypatch.setattr(fusing, "may_fuse", lambda where: True)
    monkeypatch.setattr(layers, "time", SimpleNamespace(perf_counter=count().__next__))
    model, inputs, decoding = random_decoder("gemma3_text", 1), ragged(5), Decoding(max_tokens=8)
    expected, timed, held = (
        generated(model.requires_grad_(False), inputs, decoding),
        FusedInTime(model, rows),
        [],
    )
    for _ in range(3):
        with timed.batch(5), engine_with(3):
            stepper = graphed(model, inputs, lambda step: step() or step)
            assert tokens_of(search(stepper, decoding, range(5))) == expected
        held.append(stepper.slots)
    assert (held[0] is held[1], held[1] is held[2]) == (True, not is_fused)
    assert len(graphs) in (range(2, 5) if is_fused else [0])


def test_lora_with_dropout_and_checkpoints_trains_as_it_does_unfused(monkeypatch, caplog):
    monkeypatch.setattr(fusing, "BACKEND", "aot_eager")
    plain = on_own_attention("gemma3_text")
    add_lora(plain, Lora(dropout=0.3))
    for name, weight in plain.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    (fused := deepcopy(plain)).gradient_checkpointing_enable({"use_reentrant": False})
    halves = fuse_decoder(fused)
    torch.testing.assert_close(
        states_and_gradients(fused, 2), states_and_gradients(plain, 2), rtol=1e-3, atol=1e-3
    )
    assert all(each.checked and each.compiled for each in halves)
    assert "unfused" not in caplog.text


def test_a_layer_that_is_not_the_sum_of_its_halves_stays_plain_with_a_warning(graphs, monkeypatch, caplog):
    monkeypatch.setattr(layers, "_rotated", lambda heads, cos, sin: heads)
    plain, fused = on_own_attention("llama"), on_own_attention("llama")
    fuse_decoder(fused)
    torch.testing.assert_close(states_and_gradients(fused, 2), states_and_gradients(plain, 2))
    assert "has another layer" in caplog.text


def refusing(graph, inputs):
    raise RuntimeError("no C compiler")


def wrong(graph, inputs):
    return lambda *given: [2 * each for each in graph(*given)]


def wrong_backward(graph, inputs):
    return lambda *given: [2 * each - each.detach() for each in graph(*given)]


@pytest.mark.parametrize(
    ("backend", "reason"), [(refusing, "refusing"), (wrong, "differs"), (wrong_backward, "differs")]
)
def test_a_compiler_that_fails_or_is_wrong_gives_way_with_one_warning(backend, reason, monkeypatch, caplog):
    monkeypatch.setattr(fusing, "BACKEND", backend)
    layer, inputs = nn.Linear(4, 4), torch.randn(3, 4)
    expected = layer(inputs)
    fuse_layers([layer])
    for _ in range(2):
        assert torch.equal(layer(inputs), expected)
    assert caplog.text.count("Running Linear unfused") == 1
    assert reason in caplog.text


def test_a_fault_of_the_input_is_raised_and_not_blamed_on_the_compiler(graphs):
    fused = Fused(torch.matmul, "a product")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fused(torch.ones(2, 3), torch.ones(2, 3))
    assert fused.compiled is not None


def test_a_copy_of_a_fused_layer_uses_its_own_weights(graphs):
    fuse_layers([layer := nn.Linear(4, 4, bias=False)])
    (copy := deepcopy(layer)).weight.data.zero_()
    assert layer(torch.ones(2, 4)).any() and not copy(torch.ones(2, 4)).any()
