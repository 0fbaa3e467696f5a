"""Speeds up linear layers on CPUs, by laying their weights out once for the matrix kernels."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from raycap.models.adapted_linear import Adapted, adapter_of
from raycap.models.cpu import is_intel
from raycap.models.int8_linear import Int8Linear, rounded

# Packing copies the weights, so a large model on a CPU goes without.
MOST_PACKED_BYTES = 2**31
_LEAST_WEIGHTS = 2**16
# With fewer rows, the time goes to reading the weights, whatever their layout.
_LEAST_ROWS, _LEAST_ROWS_OF_MKL = 2, 6
_ROWS_OF_AN_ENCODER = 1024

_lasting: WeakKeyDictionary[nn.Module, dict[Hashable, Tensor]] = WeakKeyDictionary()
"""For each layer that only serves, its packed weight by the addresses and versions of its plain ones."""


class Products:
    """Applies a model's linear layers. It holds copies, so make a new one after the weights have changed.

    The kernels otherwise pack a weight anew for every product, which takes a fifth of the time with hundreds
    of rows, and half with a dozen. `rows` is how many to expect. Any other number works too.
    A layer's LoRA adapters are added into its copy, which saves their many small operations.
    """

    def __init__(self, layers: Iterable[nn.Module], rows: int) -> None:
        repays = rows >= (_LEAST_ROWS_OF_MKL if prefers_mkl() else _LEAST_ROWS)
        self.packed = {
            each: _packed(each, rows) for each in _packable(layers) if repays or type(each) is not nn.Linear
        }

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
    _lasting.update({layer: {} for layer in _packable(model.modules())})


def prefers_mkl() -> bool:
    """MKL is the faster on Intel's CPUs. On others it holds back, while oneDNN goes by the instructions."""
    return is_intel()


def _packed(layer: nn.Module, rows: int) -> Tensor:
    weights = [*layer.parameters(), *layer.buffers()]
    kept = {} if any(each.requires_grad for each in weights) else _lasting.get(layer, {})
    state = tuple((each.data_ptr(), 0 if each.is_inference() else each._version) for each in weights)
    if state not in kept:
        pack = (
            torch.ops.mkl._mkl_reorder_linear_weight
            if prefers_mkl()
            else torch.ops.mkldnn._reorder_linear_weight
        )
        kept.clear()
        kept[state] = pack(_whole_weight(layer).detach(), rows)
    return kept[state]


@torch.no_grad()
def _whole_weight(layer: Any) -> Tensor:
    if _is_plain_lora(layer):
        down, up = adapter_of(layer)
        return torch.addmm(_whole_weight(layer.base_layer), up.float(), down.float())
    return (layer.merged() if isinstance(layer, Adapted) else layer).weight


def _packable(layers: Iterable[nn.Module]) -> list[Any]:
    """It is empty if their copies would be too large."""
    found: list[Any] = [each for each in layers if _can_pack(each)]
    wrapped = {inner for each in found for inner in each.modules() if inner is not each}
    found = [each for each in found if each not in wrapped]
    return found if sum(each.weight.nbytes for each in found) <= MOST_PACKED_BYTES else []


def _can_pack(layer: Any) -> bool:
    if _is_plain_lora(layer):
        return _can_pack(layer.base_layer)
    # Any other subclass or wrapper, such as a quantised layer, computes something else.
    return (
        type(layer) in (nn.Linear, Adapted)
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _LEAST_WEIGHTS
        and hasattr(torch.ops.mkl, "_mkl_linear")
    )


def _is_plain_lora(layer: Any) -> bool:
    """Whether it is PEFT's wrapper, with one adapter that only adds to the weight."""
    return (
        type(layer).__module__ == "peft.tuners.lora.layer"
        and len(layer.lora_A) == 1
        and list(layer.lora_A) == layer.active_adapters
        and not (
            layer.lora_variant or layer.merged or layer.disable_adapters or any(layer.lora_bias.values())
        )
    )
