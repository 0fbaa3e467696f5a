"""Fused layers, and a tower's fast paths, on random weights."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import torch
from transformers import SiglipVisionConfig, SiglipVisionModel

from raycap.checkup.comparison import compared
from raycap.checkup.decoders import Llama
from raycap.checkup.findings import Finding
from raycap.decoding.decoder_only.layers import fuse_decoder
from raycap.models import byte_linear, fusing
from raycap.models.devices import Device
from raycap.models.towers import quicken

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def fused_decoder(device: Device) -> Finding:
    if not fusing.may_fuse(device.where):
        return Finding("skipped", f"{fusing.COMPILE} is 0")
    fused = deepcopy(plain := Llama(device))
    halves = fuse_decoder(fused.model.get_decoder())
    found = compared(fused.by_stepper, plain.by_stepper, "the plain layers", _TOLERANCE[device.dtype])
    return _judged(found, [each.failure for each in halves])


def fast_tower(device: Device) -> Finding:
    if not fusing.may_fuse(device.where):
        return Finding("skipped", f"{fusing.COMPILE} is 0")
    side, heads = (448, 16) if device.where.type == "cuda" else (28, 2)
    shape = {"hidden_size": 72 * heads, "intermediate_size": 256 * heads, "num_attention_heads": heads}
    config = SiglipVisionConfig(image_size=side, patch_size=14, num_hidden_layers=4, **shape)
    fast = deepcopy(plain := device.serve(SiglipVisionModel(config)))
    layers, pixels = quicken(fast, torch.inf), torch.randn(16, 3, side, side).to(device.where, device.dtype)
    assert layers
    found = compared(
        lambda: fast(pixels).last_hidden_state,
        lambda: plain(pixels).last_hidden_state,
        "the plain tower",
        _TOLERANCE[device.dtype],
    )
    cudnn = "cuDNN's attention failed" if layers.takes_cudnn is False else None
    return _judged(found, [layers.fused.failure if layers.fused else None, cudnn])


def fp8_products(device: Device) -> Finding:
    if byte_linear.fp8_product(device.where, device.dtype) is byte_linear.plain_fp8:
        return Finding("skipped", "this GPU has no fp8 units that PyTorch can use, so fp8 is emulated")
    inputs, weights = torch.randn(2, 4096, 4096).to(device.where, device.dtype)
    given = (inputs, *byte_linear.in_bytes(weights, byte_linear.FP8))
    fast, plain = (partial(each, *given) for each in (byte_linear.fast_fp8, byte_linear.plain_fp8))
    return compared(fast, plain, "its emulation", _TOLERANCE[device.dtype])


def _judged(found: Finding, failures: Sequence[str | None]) -> Finding:
    if found.status == "failed":
        return Finding("failed", f"{found.detail}. Turn it off with {fusing.COMPILE}=0.", found.figures)
    if why := "; ".join(dict.fromkeys(filter(None, failures))):
        return Finding("warning", f"jobs will use the slower, plain layers: {why}", found.figures)
    return found
