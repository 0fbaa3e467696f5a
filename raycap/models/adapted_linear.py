"""A linear layer with finished LoRA adapters beside it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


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
        return super().forward(input) + change_by_adapters(self, input)

    def merged(self) -> nn.Linear:
        """In fp32."""
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        weight = torch.addmm(self.weight.detach().float(), self.up.float(), self.down.float())
        layer.weight, layer.bias = nn.Parameter(weight, self.weight.requires_grad), self.bias
        return layer


def adapter_of(layer: Any) -> tuple[Tensor, Tensor]:
    """`down` and `up` of PEFT's wrapper as they are now, with its scaling in `up`."""
    (name,) = layer.active_adapters
    down, up = (each[name].weight.detach() for each in (layer.lora_A, layer.lora_B))
    return down, up * layer.scaling[name]


def change_by_adapters(layer: Any, inputs: Tensor) -> Tensor:
    return functional.linear(functional.linear(inputs, layer.down), layer.up)
