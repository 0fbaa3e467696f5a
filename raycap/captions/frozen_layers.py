"""Linear layers of the language model that are no longer trained: with adapters beside them, or in 4 bits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.extras import needing
from raycap.models.devices import Device

_NF4_BLOCK = 64


class Adapted(nn.Linear):
    """A layer with finished adapters. Added into bf16 weights, most of their change would be rounded away.

    It has the plain layer's parameters under the same names, so any recipe can go on from it.
    """

    down: Tensor
    up: Tensor

    def __init__(self, layer: nn.Linear, down: Tensor, up: Tensor) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        if isinstance(layer, Adapted):
            down, up = torch.cat([layer.down, down]), torch.cat([layer.up, up], 1)
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("up", up, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + _change(self, input)

    def merged(self) -> nn.Linear:
        """In fp32."""
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        weight = torch.addmm(self.weight.detach().float(), self.up.float(), self.down.float())
        layer.weight, layer.bias = nn.Parameter(weight, self.weight.requires_grad), self.bias
        return layer


class Nf4Linear(nn.Module):
    """bitsandbytes' 4-bit product. The weights are buffers of bytes, which nothing casts or shards."""

    weight = None
    packed: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear, device: Device) -> None:
        super().__init__()
        with needing("nf4", "`quantize: nf4`"):
            from bitsandbytes.functional import quantize_4bit

        # By way of bf16, so that the same four bits come of a model that was loaded in either format.
        weight = layer.weight.detach().to(device.where, torch.bfloat16)
        packed, state = quantize_4bit(weight, blocksize=_NF4_BLOCK, quant_type="nf4")
        self.shape, self.bias, self.is_adapted = weight.shape, layer.bias, isinstance(layer, Adapted)
        held = {"packed": packed, "scales": state.absmax.float().view(torch.uint8)}
        for name, buffer in (held | dict(layer.named_buffers())).items():
            self.register_buffer(name, buffer, persistent=False)
        self.code = state.code

    def forward(self, input: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        state = self._state(input.dtype)
        output: Tensor = matmul_4bit(input, self.packed.t(), quant_state=state, bias=self.bias)
        return output + _change(self, input) if self.is_adapted else output

    def merged(self) -> nn.Linear:
        """In fp32."""
        from bitsandbytes.functional import dequantize_4bit

        layer = nn.Linear(self.shape[1], self.shape[0], device="meta")
        weight = dequantize_4bit(self.packed, self._state(torch.float32))
        layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), self.bias
        if self.is_adapted:
            return Adapted(layer, self.get_buffer("down"), self.get_buffer("up")).merged()
        return layer

    def _state(self, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        return QuantState(self.scales.view(torch.float32), self.shape, self.code, _NF4_BLOCK, "nf4", dtype)


def _change(layer: Any, inputs: Tensor) -> Tensor:
    return functional.linear(functional.linear(inputs, layer.down), layer.up)
