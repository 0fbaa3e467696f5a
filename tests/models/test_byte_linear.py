"""Layers in one byte a weight, against float64 arithmetic and against transformers' `generate`."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from raycap.decoding.generators import stepper_for
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.models import byte_linear, fusing
from raycap.models.adapted_linear import Adapted
from raycap.models.byte_linear import FP8, ByteLinear, fast_fp8, in_bytes, plain_fp8, use_int8_weights
from raycap.models.devices import Device
from tests.decoding.decoder_only.test_steppers import END, generated, ragged, random_decoder
from tests.decoding.test_search import tokens_of

CPU, IN_FP8 = Device.choose(False), Device.choose(False, "fp8")


def nearest(values, kind):
    """Each row scaled to the format's range, and rounded to its steps: 1, or three bits of mantissa."""
    scales = np.abs(values).max(1, keepdims=True) / {"int8": 127, "fp8": 448}[kind]
    steps = 1 if kind == "int8" else 2.0 ** (np.maximum(np.frexp(values / scales)[1] - 1, -6) - 3)
    return np.round(values / scales / steps) * steps * scales


def served(model, kind):
    if kind == "int8":
        use_int8_weights(model, CPU.where)
    return (CPU if kind == "int8" else IN_FP8).serve(model)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_layer_computes_with_its_rounded_weights_and_its_exact_adapters(kind):
    torch.manual_seed(0)
    layer, inputs = Adapted(nn.Linear(32, 48), torch.randn(2, 32), torch.randn(48, 2)), torch.randn(2, 3, 32)
    weight, bias, down, up, rows = (
        each.detach().double().numpy()
        for each in (layer.weight, layer.bias, layer.down, layer.up, inputs.flatten(0, 1))
    )
    seen = rows if kind == "int8" else nearest(rows, kind)
    expected = seen @ nearest(weight, kind).T + bias + rows @ down.T @ up.T
    rounded = served(nn.Sequential(nn.Sequential(layer)), kind)[0][0]
    assert rounded(inputs).flatten(0, 1).numpy() == pytest.approx(expected, abs=1e-4)
    assert rounded.weight.numpy() == pytest.approx(nearest(weight, kind), abs=1e-6)
    assert rounded.bfloat16().packed.nbytes == weight.size
    assert rounded(inputs.bfloat16()).dtype == rounded.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_rounded_model_decodes_as_generate_does_and_stays_near_the_exact_one(kind):
    exact, inputs, decoding = random_decoder("gemma3_text", 0, 64), ragged(3, 64), Decoding(max_tokens=5)
    model = served(deepcopy(exact), kind)
    assert [type(each) for each in (model.model.layers[1].mlp.up_proj, model.lm_head)] == [
        ByteLinear,
        nn.Linear,
    ]
    assert tokens_of(search(stepper_for(model, inputs, [END]), decoding, range(3))) == generated(
        model, inputs, decoding
    )
    found, expected = (each(**inputs).logits[:, -1] for each in (model, exact))
    assert 0 < (found - expected).norm() / expected.norm() < {"int8": 0.05, "fp8": 0.3}[kind]


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_rounded_layer_compiles_as_one_graph(kind, monkeypatch):
    monkeypatch.setattr(fusing, "BACKEND", "aot_eager")
    model = served(nn.Sequential(nn.Sequential(nn.Linear(16, 16))), kind)
    (fused,) = fusing.fuse_layers(model)
    model(torch.randn(3, 16))
    assert fused.failure is None and fused.checked


def test_the_fast_product_is_laid_out_as_a_gpus_kernel_demands():
    """PyTorch checks the shapes and the scales on the meta device too."""
    inputs, weights = (torch.empty(rows, 32, dtype=torch.bfloat16, device="meta") for rows in (5, 48))
    found = fast_fp8(inputs, *in_bytes(weights, FP8))
    assert (found.shape, found.dtype) == ((5, 48), torch.bfloat16)


def test_a_device_with_no_fp8_units_emulates_them_and_says_so(caplog):
    assert byte_linear.fp8_product.__wrapped__(CPU.where, CPU.dtype) is plain_fp8
    assert "Emulating fp8" in caplog.text
