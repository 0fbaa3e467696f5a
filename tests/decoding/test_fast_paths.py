"""Each quick way through T5, against the plain one."""

import gc
import os
import subprocess
import sys
import weakref
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import T5Config, T5ForConditionalGeneration

from raycap.captions.instructblip.t5_training_pass import decoder_states
from raycap.decoding import checked_attention, cuda_graphs
from raycap.decoding.generators import decode
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.t5_graphed import GraphedT5Stepper
from raycap.decoding.t5_layers import encode
from raycap.models import packed_linear
from raycap.models.adapted_linear import Adapted
from raycap.models.devices import Device
from raycap.models.packed_linear import Products
from tests.decoding.attention import built_for
from tests.decoding.test_search import END, decodings, ours, prompts, random_t5, theirs, tokens_of

MKL = pytest.mark.skipif(not hasattr(torch.ops.mkl, "_mkl_linear"), reason="this PyTorch has no MKL")


@MKL
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("intel", [False, True])
@torch.no_grad()
def test_packed_weights_give_the_plain_product_for_any_number_of_rows(bias, intel, monkeypatch):
    monkeypatch.setattr(packed_linear, "is_intel", lambda: intel)
    layer = torch.nn.Linear(200, 333, bias)
    product = Products([layer], 48)
    assert layer in product.packed
    for shape in ((1,), (7,), (16, 3), (1000,)):
        inputs = torch.randn(*shape, 200)
        torch.testing.assert_close(product(layer, inputs), layer(inputs))


@MKL
def test_a_served_layer_is_packed_once_and_again_when_its_weights_change():
    layer, inputs = Device.choose(False).serve(torch.nn.Linear(256, 256)), torch.randn(9, 256)
    assert Products([layer], 9).packed[layer] is Products([layer], 48).packed[layer]
    layer.weight.normal_()
    torch.testing.assert_close(Products([layer], 9)(layer, inputs), layer(inputs), atol=1e-4, rtol=1e-4)


@MKL
@pytest.mark.parametrize("intel", [False, True])
@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("variant", [{}, {"use_dora": True}, {"lora_bias": True}])
@torch.no_grad()
def test_adapters_are_packed_with_their_layer_as_they_are_now(variant, finished, intel, monkeypatch):
    monkeypatch.setattr(packed_linear, "is_intel", lambda: intel)
    torch.manual_seed(0)
    layer = torch.nn.Linear(200, 333)
    layer = Adapted(layer, torch.randn(2, 200) / 20, torch.randn(333, 2)) if finished else layer
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["0"], **variant)
    model = Device.choose(False).serve(inject_adapter_in_model(config, torch.nn.Sequential(layer)))
    for rows in (1, 9):
        for each in model[0].lora_B.parameters():
            each.normal_(std=0.1)
        inputs, products = torch.randn(rows, 200), Products(model.modules(), rows)
        assert (list(products.packed) == [model[0]]) == (not variant)
        with products.in_place():
            found = model(inputs)
        torch.testing.assert_close(found, model(inputs), atol=1e-4, rtol=1e-4)


def test_only_plain_layers_within_the_memory_limit_are_packed(monkeypatch):
    class Doubled(torch.nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    layer, inputs = Doubled(256, 256), torch.randn(9, 256)
    assert torch.equal(Products([layer], 9)(layer, inputs), layer(inputs))
    monkeypatch.setattr(packed_linear, "MOST_PACKED_BYTES", 2**18)
    assert not Products([torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)], 9).packed


@MKL
def test_a_model_wide_enough_to_pack_writes_the_tokens_of_generate_after_its_weights_change():
    torch.manual_seed(0)
    shape = {"d_model": 256, "d_ff": 256, "num_heads": 4, "num_layers": 2, "feed_forward_proj": "gated-gelu"}
    model = T5ForConditionalGeneration(T5Config(vocab_size=300, decoder_start_token_id=0, **shape)).eval()
    model.lm_head.weight = torch.nn.Parameter(torch.empty(300, 256))
    embeds, mask, decoding = torch.randn(4, 9, 256), prompts(4)[1], Decoding(max_tokens=8)
    for _ in range(2):
        model.lm_head.weight.data.normal_()
        found = decode(model, {"inputs_embeds": embeds, "attention_mask": mask}, decoding, range(4), [END])
        assert tokens_of(found) == theirs(model, embeds, mask, decoding)[0]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
@torch.no_grad()
def test_the_unpadded_encoder_gives_the_states_of_transformers(gated, ragged):
    model, (embeds, mask) = random_t5(0, 41, gated), prompts(5)
    mask, kept = mask if ragged else torch.ones_like(mask), embeds.clone()
    expected = model.encoder(inputs_embeds=embeds, attention_mask=mask).last_hidden_state * mask[..., None]
    torch.testing.assert_close(encode(model, embeds, mask), expected)
    assert torch.equal(embeds, kept)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("each", [1, 3])
def test_the_unpadded_decoder_gives_the_states_and_gradients_of_transformers(each, checkpoints):
    model, (encoded, mask) = random_t5(0, 41, True), prompts(4)
    real = torch.arange(7) < torch.randint(1, 8, (4 * each, 1))
    labels, weights = torch.randint(2, 41, real.shape).masked_fill(~real, -100), torch.randn(real.sum(), 32)
    model.decoder.training = checkpoints  # Its dropout modules stay off.
    for block in model.decoder.block:
        block.gradient_checkpointing = checkpoints

    def gradients(states):
        return states, torch.autograd.grad((states * weights).sum(), [encoded, *model.decoder.parameters()])

    found = gradients(decoder_states(model, encoded.requires_grad_(), mask, labels, real))
    expected = model.eval().decoder(
        input_ids=model.prepare_decoder_input_ids_from_labels(labels),
        encoder_hidden_states=encoded.repeat_interleave(each, 0),
        encoder_attention_mask=mask.repeat_interleave(each, 0),
    )
    torch.testing.assert_close(found, gradients(expected.last_hidden_state[real]), rtol=1e-3, atol=1e-3)


def test_the_unpadded_decoder_drops_out_as_much_as_transformers():
    model, (encoded, mask) = random_t5(0, 41, True), prompts(1)
    labels = torch.randint(2, 41, (1, 6)).expand(2000, -1)
    real, given = labels > 0, model.prepare_decoder_input_ids_from_labels(labels)
    with torch.no_grad():
        found = decoder_states(model.train(), encoded, mask, labels, real).view(2000, 6, 32)
        expected = model.decoder(given, None, encoded.expand(2000, -1, -1), mask.expand(2000, -1))[0]
    assert found.var(0).mean().item() == pytest.approx(expected.var(0).mean().item(), rel=0.02)


def traced(step):
    """Stands in for a CUDA graph: the operations of one call are replayed, and its Python is not."""
    return make_fx(lambda: step())()


def graphed(model, embeds, mask, decoding, record):
    stepper = GraphedT5Stepper(model, encode(model, embeds, mask), mask, record)
    stepper.fused = True
    return search(stepper, decoding, range(len(mask)))


@settings(max_examples=12)
@given(decodings() | st.just(Decoding(sample=True, candidates=3, max_tokens=20)), st.integers(0, 1000))
def test_a_recorded_step_replays_to_the_same_search(decoding, seed):
    model, (embeds, mask) = random_t5(seed, 41, True), prompts(6)
    with patch("raycap.decoding.engine.lag_on", lambda device: 1):  # As on a GPU.
        found = graphed(model, embeds, mask, decoding, traced)
    assert tokens_of(found) == tokens_of(ours(model, embeds, mask, decoding))


@pytest.mark.parametrize("options", [{"length_penalty": 0}, {"sample": True, "candidates": 2}])
def test_later_batches_replay_the_same_recordings_and_smaller_ones_as_rows_end(options, monkeypatch):
    monkeypatch.setattr("raycap.decoding.t5_graphed._FEWEST_SEQUENCES", 4)
    monkeypatch.setattr("raycap.decoding.cuda_graphs._STRIDE", 12)
    model, (embeds, mask), recorded = random_t5(3, 41, True), prompts(8), []

    def counted(step):
        recorded.append(step)
        return traced(step)

    def check(rows, length=9):
        given = embeds[rows, :length], mask[rows, :length], Decoding(max_tokens=20, **options)
        assert tokens_of(graphed(model, *given, counted)) == tokens_of(ours(model, *given))
        return len(recorded)

    assert check(slice(8)) == 1
    so_far = check(slice(8))
    assert check(slice(8)) == so_far > 2
    check(slice(3, 6), length=4)
    with torch.no_grad():
        model.lm_head.weight.mul_(1.5)
    check(slice(8))
    model.lm_head.weight.data = model.lm_head.weight.data.roll(2, 0)
    check(slice(8))


def test_no_garbage_is_collected_in_a_recording_and_its_pool_can_be_given_back(monkeypatch):
    class Graph:
        capture_begin = capture_end = replay = pool = lambda self, **options: None

    cuda, collecting = MagicMock(CUDAGraph=Graph, mem_get_info=lambda: (1, 1)), []
    cuda.memory_reserved = cuda.memory_allocated = int
    monkeypatch.setattr(cuda_graphs, "torch", MagicMock(cuda=cuda))
    with patch.dict(cuda_graphs._recorders):
        graph = weakref.ref(cuda_graphs.cuda_graph(lambda: collecting.append(gc.isenabled())).__self__)
        assert (collecting, gc.isenabled()) == ([True, False], True)
        assert graph()
        cuda_graphs.release_buffers()
        assert not graph()


def test_a_step_that_cannot_be_recorded_is_run_as_it_is(caplog):
    def refusing(step):
        step()
        raise RuntimeError("operation not permitted when stream is capturing")

    model, (embeds, mask) = random_t5(0, 41, True), prompts(3)
    found = graphed(model, embeds, mask, Decoding(max_tokens=9), refusing)
    assert tokens_of(found) == theirs(model, embeds, mask, Decoding(max_tokens=9))[0]
    assert "without a CUDA graph" in caplog.text


@pytest.mark.skipif(not find_spec("triton"), reason="this PyTorch came without Triton")
def test_the_attention_kernel_gives_the_plain_result_on_tritons_interpreter():
    command = [sys.executable, "-m", "tests.decoding.attention"]
    errors = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}).split()
    assert [float(error) < 1e-5 for error in errors] == [True] * 3


@pytest.mark.skipif(not find_spec("triton"), reason="this PyTorch came without Triton")
@pytest.mark.parametrize(("architecture", "width"), [(90, 256), (80, 128)])
def test_the_attention_kernel_compiles_for_hopper_and_ampere(architecture, width):
    assert built_for(architecture, width).asm["cubin"]


@pytest.mark.parametrize(
    ("kernel", "reason"), [(lambda queries, *rest: queries, "differs"), (None, "callable")]
)
def test_a_kernel_that_is_wrong_or_fails_gives_way_to_pytorchs(kernel, reason, monkeypatch, caplog):
    monkeypatch.setattr(checked_attention, "takes_kernel", lambda *given: True)
    monkeypatch.setitem(sys.modules, "raycap.decoding.beam_attention", SimpleNamespace(attend=kernel))
    attention, (queries, keys, values) = checked_attention.CheckedAttention(), torch.randn(3, 2, 2, 3, 8)
    for _ in range(2):
        found = attention(queries, keys, values, torch.zeros(3, 3), 0.5)
        torch.testing.assert_close(found, (0.5 * queries @ keys.mT).softmax(-1) @ values)
    assert caplog.text.count("Triton failed") == 1 and reason in caplog.text


@MKL
@pytest.mark.parametrize("on_intel", [False, True])
def test_an_encoder_gives_the_same_by_packed_weights_and_is_left_as_it_was(on_intel, monkeypatch):
    monkeypatch.setattr(packed_linear, "prefers_mkl", lambda: on_intel)
    torch.manual_seed(0)
    encoder = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).requires_grad_(False)
    inputs = torch.randn(3, 256, 7).mT
    torch.testing.assert_close(packed_linear.with_packed_weights(encoder)(inputs), encoder(inputs))
    assert "forward" not in vars(encoder[0])
