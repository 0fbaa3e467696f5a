"""Frozen linear layers whose weights take one byte each, on any device. Each output has its own scale."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.models.adapted_linear import Adapted, change_by_adapters
from raycap.models.fusing import require_close

FP8 = torch.float8_e4m3fn
# A GPU's fp8 products take only widths that are multiples of this.
_WIDTH_STEP = 16

Product = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes inputs (rows, width), weights (outputs, width) and the weights' scales (outputs, 1)."""


def in_bytes(values: Tensor, kind: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rounded rows, and each row's scale. No row's rounding depends on another's."""
    largest = torch.finfo(kind).max if kind.is_floating_point else torch.iinfo(kind).max
    scales = values.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / largest
    scaled = (values / scales).clamp(-largest, largest)
    return (scaled if kind.is_floating_point else scaled.round()).to(kind), scales


def by_weights(inputs: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    """The inputs stay as they are."""
    return (functional.linear(inputs, weights.to(inputs.dtype)) * scales.T).to(inputs.dtype)


def plain_fp8(inputs: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    """What `fast_fp8` computes, for a device that has no fp8 units."""
    rounded, own = in_bytes(inputs, FP8)
    return by_weights((rounded.float() * own).to(inputs.dtype), weights, scales)


def fast_fp8(inputs: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    rounded, own = in_bytes(inputs, FP8)
    return torch._scaled_mm(rounded, weights.T, own, scales.T, out_dtype=inputs.dtype, use_fast_accum=True)


@cache
def fp8_product(where: torch.device, dtype: torch.dtype) -> Product:
    """The fast one, if it runs on this device and agrees with the plain one."""
    generator = torch.Generator().manual_seed(0)
    inputs, weights = torch.randn(2, 48, 256, generator=generator, device="cpu").to(where, dtype)
    given = (inputs[:5], *in_bytes(weights, FP8))
    try:
        if where.type != "cuda":
            raise RuntimeError("this is a CPU")
        require_close([fast_fp8(*given)], [plain_fp8(*given)])
    except torch.OutOfMemoryError:
        raise
    except (ArithmeticError, RuntimeError, ValueError) as error:
        logging.getLogger(__name__).warning(
            "Emulating fp8, which gives its results but not its speed. That needs an Ada or Hopper GPU, or a "
            f"later one: {str(error).strip().partition(chr(10))[0]}"
        )
        return plain_fp8
    return fast_fp8


class ByteLinear(nn.Module):
    """The weights and their scales are buffers of bytes, so that casting the model leaves them alone."""

    packed: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear, kind: torch.dtype, product: Product, where: torch.device) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self.kind, self.product, self.is_adapted = kind, product, isinstance(layer, Adapted)
        packed, scales = in_bytes(layer.weight.detach().to(where), kind)
        held = {"packed": packed.contiguous().view(torch.uint8), "scales": scales.view(torch.uint8)}
        # An empty tensor that is cast with the model, and so tells its number format.
        held["like"] = layer.weight.new_empty(0)
        for name, buffer in (held | dict(layer.named_buffers())).items():
            self.register_buffer(name, buffer, persistent=False)

    @property
    def weight(self) -> Tensor:
        """For models that read a layer's weights in place of calling it."""
        whole = self.packed.view(self.kind).float() * self.scales.view(torch.float32)
        return whole.to(self.get_buffer("like").dtype)

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features).contiguous()
        output = self.product(rows, self.packed.view(self.kind), self.scales.view(torch.float32))
        output = output.view(*input.shape[:-1], self.out_features)
        output = output if self.bias is None else output + self.bias
        return output + change_by_adapters(self, input) if self.is_adapted else output


def use_int8_weights(model: nn.Module, where: torch.device) -> None:
    _replace(model, lambda layer: ByteLinear(layer, torch.int8, by_weights, where))


def use_fp8(model: nn.Module, where: torch.device, dtype: torch.dtype) -> None:
    def in_fp8(layer: nn.Linear) -> nn.Module:
        if layer.in_features % _WIDTH_STEP or layer.out_features % _WIDTH_STEP:
            return layer
        return ByteLinear(layer, FP8, fp8_product(where, dtype), where)

    _replace(model, in_fp8)


def _replace(model: nn.Module, made: Callable[[nn.Linear], nn.Module]) -> None:
    """One layer at a time goes to the device, so the model never needs the room of its 16-bit weights.

    Only layers in numbered blocks change. Output layers and projections lose the most by rounding.
    """
    for name, layer in list(model.named_modules()):
        if type(layer) in (nn.Linear, Adapted) and any(part.isdigit() for part in name.split(".")[:-1]):
            model.set_submodule(name, made(layer))
