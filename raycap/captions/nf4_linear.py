"""A frozen linear layer of the language model, in 4 bits."""

from typing import Any

import torch
from torch import Tensor, nn

from raycap.extras import needing
from raycap.models.adapted_linear import Adapted, change_by_adapters
from raycap.models.devices import Device

_NF4_BLOCK = 64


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
        return output + change_by_adapters(self, input) if self.is_adapted else output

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
