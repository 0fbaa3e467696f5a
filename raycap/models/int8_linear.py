"""Linear layers in 8-bit integers, on oneDNN's kernels for CPUs."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raycap.errors import InputError
from raycap.models.cpu import has_int8

_ZERO = 128
# The kernels are compiled for each number of rows, which takes longer than a product does.
_ROW_STEP = 12


class Rounded(NamedTuple):
    """Inputs as bytes. Each row has its own scale, so that no result depends on the rest of the batch."""

    values: Tensor
    """(rows, width), with some spare rows at the end."""
    scales: Tensor
    """In the inputs' shape, but for a width of 1."""


def rounded(inputs: Tensor) -> Rounded:
    scratch, rows, width = inputs.abs(), inputs.shape[:-1].numel(), inputs.shape[-1]
    scales = scratch.amax(-1, keepdim=True).clamp_(min=1e-30).div_(127)
    torch.addcmul(_rounding(width), inputs, scales.reciprocal(), out=scratch)
    values = torch.empty(rows + -rows % _ROW_STEP, width, dtype=torch.uint8)
    values[:rows] = scratch.view(torch.int32).reshape(rows, width)
    return Rounded(values, scales)


@cache
def _rounding(width: int) -> Tensor:
    """Adding this leaves a small number, rounded and moved above zero, in its float's lowest byte."""
    return torch.full((width,), 1.5 * 2**23 + _ZERO)


class Int8Linear(nn.Module):
    """Takes and gives fp32. Each output's weights have their own scale."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        weight = layer.weight.detach()
        self.scales = weight.abs().amax(1).clamp_(min=1e-30).div_(_largest_weight())
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        whole = (weight / self.scales[:, None]).round_().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(whole.contiguous(), None)

    def forward(self, inputs: Tensor | Rounded) -> Tensor:
        values, scales = inputs if isinstance(inputs, Rounded) else rounded(inputs)
        outputs = torch.ops.onednn.qlinear_pointwise(
            values, 1.0, _ZERO, self.weight, self.scales, self.zeros,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        outputs = outputs[: scales.numel()].view(*scales.shape[:-1], -1).mul_(scales)
        return outputs if self.bias is None else outputs.add_(self.bias)


def use_int8(model: nn.Module) -> None:
    """Replaces the model's plain linear layers. A subclass computes something else, and stays."""
    for owner in list(model.modules()):
        for name, layer in list(owner.named_children()):
            if type(layer) is nn.Linear:
                setattr(owner, name, Int8Linear(layer))


def require_int8_kernels() -> None:
    if not has_int8():
        raise InputError("`precision: int8` needs an x86 CPU with AVX2. Use fp32.")


@cache
def _largest_weight() -> int:
    """Without VNNI, the kernels add pairs of products in 16 bits, which full-sized weights overflow."""
    weights = torch.ops.onednn.qlinear_prepack(torch.full((64, 64), 127, dtype=torch.int8), None)
    sums = torch.ops.onednn.qlinear_pointwise(
        torch.full((8, 64), 255, dtype=torch.uint8), 1.0, 0, weights, torch.ones(64),
        torch.zeros(64, dtype=torch.long), None, 1.0, 0, torch.float32, "none", [], "",
    )  # fmt: skip
    return 127 if bool((sums == 64 * 127 * 255).all()) else 63
