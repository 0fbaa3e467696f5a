"""Linear layers in 8-bit integers, against the same arithmetic in whole numbers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raycap.decoding.generators import decode
from raycap.decoding.settings import Decoding
from raycap.errors import InputError
from raycap.models import cpu, int8_linear
from raycap.models.devices import Device
from raycap.models.int8_linear import Int8Linear
from raycap.models.padding import pad
from tests.decoding.test_search import END, prompts, random_t5, theirs, tokens_of

pytestmark = pytest.mark.skipif(not cpu.has_int8(), reason="this CPU has no AVX2")


@settings(max_examples=20)
@given(st.integers(0, 99), st.sampled_from([(1,), (13,), (4, 3)]), st.booleans())
@torch.no_grad()
def test_a_layer_gives_the_product_of_the_rounded_inputs_and_weights(seed, shape, bias):
    def rounded(values, most):
        scales = values.abs().amax(-1, keepdim=True) / most
        return (values * scales.reciprocal()).round().double() * scales

    torch.manual_seed(seed)
    layer = torch.nn.Linear(70, 33, bias)
    # Rows of very different sizes, and not contiguous.
    inputs = (torch.randn(70, *shape) * 10 ** (3 * torch.rand(shape) - 1)).movedim(0, -1)
    expected = rounded(inputs, 127) @ rounded(layer.weight, int8_linear._largest_weight()).T
    found = Int8Linear(layer)(inputs) - (layer.bias if bias else 0)
    # A value that lies halfway may be rounded either way.
    errors = (found - expected).abs().amax(-1) / expected.abs().amax(-1)
    assert errors.max() < 5e-3 and (errors > 1e-5).sum() <= 1
    assert (found - inputs @ layer.weight.T).norm() < 0.03 * expected.norm()


def test_a_row_of_zeros_gives_the_bias():
    layer = torch.nn.Linear(8, 5).requires_grad_(False)
    assert torch.equal(Int8Linear(layer)(torch.zeros(2, 8)), layer.bias.expand(2, 5))


@torch.no_grad()
def test_t5_writes_what_generate_does_with_the_same_layers_and_nearly_what_fp32_does():
    exact, model = random_t5(3, 41, True), Device.choose(False, "int8").serve(random_t5(3, 41, True))
    (embeds, mask), decoding = prompts(24), Decoding(max_tokens=6)
    inputs = {"inputs_embeds": embeds, "attention_mask": mask}
    assert not any(type(each) is torch.nn.Linear for each in model.modules())
    written = tokens_of(decode(model, inputs, decoding, range(24), [END]))
    assert sum(a == b for a, b in zip(written, theirs(model, embeds, mask, decoding)[0], strict=True)) >= 20
    labels = pad(written, -100)[0]
    rough, loss = (each(**inputs, labels=labels).loss.item() for each in (model, exact))
    assert rough == pytest.approx(loss, rel=0.05)


def test_it_is_refused_on_a_gpu_and_on_a_cpu_without_the_kernels(monkeypatch):
    with pytest.raises(InputError, match="is for CPUs"):
        Device.choose(True, "int8")
    monkeypatch.setattr(int8_linear, "has_int8", lambda: False)
    with pytest.raises(InputError, match="AVX2"):
        Device.choose(False, "int8")
