"""Speeds up linear layers on CPUs, by laying their weights out once for the matrix kernels."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

# Packing copies the weights, so a large model on a CPU goes without.
MOST_PACKED_BYTES = 2**31
_LEAST_WEIGHTS = 2**16
# With fewer rows, the time goes to reading the weights, whatever their layout.
_LEAST_ROWS = 6


class Products:
    """Applies a model's linear layers. It holds copies, so make a new one after the weights have changed.

    MKL otherwise packs a weight anew for every product, which takes a fifth of the time with hundreds of
    rows, and half with a dozen. `rows` is how many to expect. Any other number works too.
    """

    def __init__(self, layers: Iterable[nn.Module], rows: int) -> None:
        plain: list[Any] = [each for each in layers if _can_pack(each)] if rows >= _LEAST_ROWS else []
        fits = sum(each.weight.nbytes for each in plain) <= MOST_PACKED_BYTES
        self.packed = {
            each: torch.ops.mkl._mkl_reorder_linear_weight(each.weight.detach(), rows)
            for each in plain
            if fits
        }

    def __call__(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        if (packed := self.packed.get(layer)) is None:
            return layer(inputs)
        rows = inputs.numel() // inputs.shape[-1]
        return torch.ops.mkl._mkl_linear(inputs, packed, layer.weight, layer.bias, rows)


def _can_pack(layer: nn.Module) -> bool:
    # A subclass or a wrapper, such as a quantised layer or a LoRA adapter, computes something else.
    return (
        type(layer) is nn.Linear
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _LEAST_WEIGHTS
        and hasattr(torch.ops.mkl, "_mkl_linear")
    )
