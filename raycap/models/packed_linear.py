"""Speeds up linear layers on CPUs, by laying their weights out once for the matrix kernels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from raycap.models.cpu import is_intel
from raycap.models.int8_linear import Int8Linear, rounded

# Packing copies the weights, so a large model on a CPU goes without.
MOST_PACKED_BYTES = 2**31
_LEAST_WEIGHTS = 2**16
# With fewer rows, the time goes to reading the weights, whatever their layout.
_LEAST_ROWS = 6
_ROWS_OF_AN_ENCODER = 1024

_lasting: WeakKeyDictionary[nn.Module, dict[tuple[int, int], Tensor]] = WeakKeyDictionary()
"""For each layer that only serves, its packed weight by the address and version of the plain one."""


class Products:
    """Applies a model's linear layers. It holds copies, so make a new one after the weights have changed.

    The kernels otherwise pack a weight anew for every product, which takes a fifth of the time with hundreds
    of rows, and half with a dozen. `rows` is how many to expect. Any other number works too.
    """

    def __init__(self, layers: Iterable[nn.Module], rows: int) -> None:
        plain: list[Any] = [each for each in layers if _can_pack(each)] if rows >= _LEAST_ROWS else []
        self.packed = {each: _packed(each, rows) for each in plain} if _fit(plain) else {}

    def __call__(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        if (packed := self.packed.get(layer)) is None:
            return layer(inputs)
        if not prefers_mkl():
            return torch.ops.mkldnn._linear_pointwise(inputs, packed, layer.bias, "none", [], "")
        rows = inputs.numel() // inputs.shape[-1]
        return torch.ops.mkl._mkl_linear(inputs, packed, layer.weight, layer.bias, rows)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the layers themselves multiply by the packed weights, and pass on no gradient."""
        layers = [layer for layer in self.packed if "forward" not in vars(layer)]
        for layer in layers:
            vars(layer)["forward"] = partial(self, layer)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]

    def of_each(self, layers: Sequence[nn.Module], inputs: Tensor) -> list[Tensor]:
        """Layers in int8 share the rounding of their input."""
        if all(isinstance(layer, Int8Linear) for layer in layers):
            shared = rounded(inputs)
            return [layer(shared) for layer in layers]
        return [self(layer, inputs) for layer in layers]


def with_packed_weights(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """For an encoder that only serves, on one thread at a time."""
    products = Products(model.modules(), _ROWS_OF_AN_ENCODER)

    def encode(inputs: Tensor) -> Tensor:
        with products.in_place():
            return model(inputs)

    return encode


def keep_packed(model: nn.Module) -> None:
    """For a model that will not be trained: each weight is then packed once, and not once for each batch."""
    if _fit(layers := [each for each in model.modules() if _can_pack(each)]):
        _lasting.update({layer: {} for layer in layers})


def prefers_mkl() -> bool:
    """MKL is the faster on Intel's CPUs. On others it holds back, while oneDNN goes by the instructions."""
    return is_intel()


def _packed(layer: Any, rows: int) -> Tensor:
    weight = layer.weight
    kept = {} if weight.requires_grad else _lasting.get(layer, {})
    if (state := (weight.data_ptr(), 0 if weight.is_inference() else weight._version)) not in kept:
        pack = (
            torch.ops.mkl._mkl_reorder_linear_weight
            if prefers_mkl()
            else torch.ops.mkldnn._reorder_linear_weight
        )
        kept.clear()
        kept[state] = pack(weight.detach(), rows)
    return kept[state]


def _fit(layers: Iterable[Any]) -> bool:
    return sum(each.weight.nbytes for each in layers) <= MOST_PACKED_BYTES


def _can_pack(layer: nn.Module) -> bool:
    # A subclass or a wrapper, such as a quantised layer or a LoRA adapter, computes something else.
    return (
        type(layer) is nn.Linear
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _LEAST_WEIGHTS
        and hasattr(torch.ops.mkl, "_mkl_linear")
    )
