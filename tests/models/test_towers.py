"""A tower's fast paths, with a CPU in the GPU's place."""

from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from transformers import CLIPConfig, CLIPModel, Idefics3ImageProcessor, SiglipVisionConfig, SiglipVisionModel

from raycap.captions.settings import Viewing
from raycap.captions.vlm import lanczos
from raycap.captions.vlm.tower import Tower
from raycap.checkup.fused_layers import fast_tower, fused_decoder
from raycap.models import fusing, resizing, towers
from raycap.models.devices import Device
from raycap.models.towers import quicken
from raycap.pretrained import Source
from tests.tiny_vlms import SIDE, tiny_vlm

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Each layer takes a second for a batch."""
    monkeypatch.setattr(fusing, "BACKEND", "eager")
    monkeypatch.setattr(fusing, "may_fuse", lambda where: True)
    monkeypatch.setattr("raycap.models.packed_linear.MOST_PACKED_BYTES", 0)
    monkeypatch.setattr(towers, "has_cudnn_attention", lambda states: True)
    monkeypatch.setattr(towers, "_seconds_of", lambda work, on: 1.0)
    with torch.no_grad():
        yield


def siglip():
    return SiglipVisionModel(SiglipVisionConfig(image_size=16, patch_size=4, **SHAPE)).eval()


def assert_same_batches(plain, fast, inputs):
    for rows in (3, 3, 2):
        torch.testing.assert_close(fast(inputs[:rows]), plain(inputs[:rows]))


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "llava", "blip"])
def test_a_long_job_gets_fused_layers_and_the_plain_tokens(family, tmp_path_factory):
    plain, fast = (Tower.load(Source(tiny_vlm(family, tmp_path_factory)), Viewing(), "float32") for _ in "12")
    layers = quicken(fast, 10_000)
    assert_same_batches(plain, fast, torch.randint(256, (3, SIDE, SIDE, 3), dtype=torch.uint8))
    assert (layers.takes_cudnn, bool(layers.fused.checked), layers.fused.failure) == (True, True, None)


def test_timms_transformers_are_fused_too_and_a_cnn_is_left_alone():
    fast = deepcopy(plain := timm.create_model("test_vit").eval())
    layers = quicken(fast, 10_000)
    assert_same_batches(plain, fast, torch.randn(3, 3, 160, 160))
    assert layers.fused.checked and not layers.fused.failure
    assert quicken(timm.create_model("test_resnet")) is None


def test_the_text_side_of_a_paired_model_is_left_alone():
    text = SHAPE | {"num_hidden_layers": 3}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=SHAPE))
    assert quicken(model).first is model.vision_model.encoder.layers[0]


@pytest.mark.parametrize(("images", "takes_cudnn"), [(0, None), (9, None), (100, True)])
def test_a_short_job_compiles_nothing(images, takes_cudnn, monkeypatch):
    monkeypatch.setattr(towers, "_seconds_of", lambda work, on: 0.1)
    layers = quicken(model := siglip(), images)
    for _ in range(3):
        model(torch.randn(3, 3, 16, 16))
    assert (layers.fused, layers.takes_cudnn) == (None, takes_cudnn)


def test_attention_that_is_wrong_is_given_up_with_a_warning(monkeypatch, caplog):
    attention = nn.functional.scaled_dot_product_attention

    def wrong_in_cudnn(*given, **options):
        return attention(*given, **options) + torch.backends.cuda.cudnn_sdp_enabled()

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", wrong_in_cudnn)
    fast, pixels = deepcopy(plain := siglip()), torch.randn(3, 3, 16, 16)
    layers = quicken(fast)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_same_batches(lambda each: plain(each)[0], lambda each: fast(each)[0], pixels)
    assert layers.takes_cudnn is False
    assert caplog.text.count("without cuDNN's attention") == 1


def test_no_layer_hands_on_transposed_tokens():
    model, layouts = siglip(), []
    for layer in getattr(model, "vision_model", model).encoder.layers:
        layer.register_forward_hook(lambda layer, given, output: layouts.append(output.is_contiguous()))
    before = model(pixels := torch.randn(2, 3, 16, 16))[0]
    quicken(model)
    torch.testing.assert_close(model(pixels)[0], before)
    assert layouts == [False, False, True, True]


@pytest.mark.parametrize("size", [(64, 64), (17, 90), (40, 50), (40, 11)])
def test_lanczos_is_pillows_with_the_rows_first(size):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    across = Image.fromarray(pixels).resize((size[1], 40), Image.Resampling.LANCZOS)
    expected = np.asarray(across.resize(size[::-1], Image.Resampling.LANCZOS))
    found = resizing.lanczos(torch.tensor(pixels).permute(2, 0, 1), *size).permute(1, 2, 0).numpy()
    off = np.abs(found.astype(int) - expected)
    assert off.max() <= 1 and off.mean() < 0.01


@pytest.mark.parametrize("splits", [False, True])
def test_smolvlm_sees_the_cpus_picture_where_torchvision_has_no_lanczos(splits, monkeypatch):
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
    processor = Idefics3ImageProcessor(do_image_splitting=splits, **sizes)
    images = [[each] for each in torch.randint(256, (2, 3, 40, 40), dtype=torch.uint8)]

    def levels(**options):
        return 127.5 * processor(images, return_tensors="pt", **options)["pixel_values"]

    expected, bicubic = levels(), levels(resample=Image.Resampling.BICUBIC)
    monkeypatch.setattr(lanczos, "has_lanczos", lambda images: False)
    lanczos.keep_lanczos(processor)
    assert (levels() - expected).abs().mean() < 0.05
    assert (bicubic - expected).abs().mean() > 2


@pytest.mark.parametrize("check", [fast_tower, fused_decoder])
def test_the_doctor_passes_fused_layers_and_tells_when_the_compiler_fails(check, monkeypatch):
    found = check(Device.choose(False))
    assert found.figures["error"] < 1e-5 and "plain layers:" not in found.detail
    monkeypatch.setattr(fusing, "BACKEND", lambda graph, inputs: 1 / 0)
    found = check(Device.choose(False))
    assert found.status == "warning" and "plain layers:" in found.detail
