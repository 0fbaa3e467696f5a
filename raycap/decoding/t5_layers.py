"""T5's layers for inference, in fewer passes over memory than transformers' own."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.models.packed_linear import Products
from raycap.models.padding import places_of

_SLOPE = torch.tensor(2 * math.sqrt(2 / math.pi), device="cpu")


def is_plain_cpu(states: Tensor) -> bool:
    """In fp32 on a CPU, a few vectorised operations beat PyTorch's fused ones."""
    return states.is_cpu and states.dtype == torch.float32


def normed(norm: Any, hidden: Tensor) -> Tensor:
    if not is_plain_cpu(hidden):
        return functional.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)
    squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
    return (hidden * squares.div_(hidden.shape[-1]).add_(norm.variance_epsilon).rsqrt_()).mul_(norm.weight)


def _gelu(inputs: Tensor) -> Tensor:
    """The tanh form, which transformers spells out in eight operations. As a sigmoid, it suits a CPU best."""
    if not is_plain_cpu(inputs):
        return functional.gelu(inputs, approximate="tanh")
    inner = torch.addcmul(_SLOPE, inputs, inputs, value=0.044715 * _SLOPE.item())
    return inner.mul_(inputs).sigmoid_().mul_(inputs)


def by_head(states: Tensor, heads: int) -> Tensor:
    return states.unflatten(-1, (heads, -1)).transpose(1, 2)


def feed_forward(layer: Any, hidden: Tensor, config: Any, product: Products) -> Tensor:
    dense, inputs = layer.DenseReluDense, normed(layer.layer_norm, hidden)
    if config.feed_forward_proj != "gated-gelu":
        return dense(inputs)
    gate, linear = product.of_each((dense.wi_0, dense.wi_1), inputs)
    return product(dense.wo, _gelu(gate).mul_(linear))


def projections(stack: Any) -> Iterator[nn.Module]:
    """The layers of an encoder or decoder that each of its own tokens passes through."""
    for block in stack.block:
        own, *cross, feed = block.layer
        yield from (getattr(own.SelfAttention, name) for name in "qkvo")
        yield from (getattr(each.EncDecAttention, name) for each in cross for name in "qo")
        yield from feed.DenseReluDense.children()


class Unpadded:
    """Moves between padded rows and a list of their real tokens. Only attention needs the rows."""

    def __init__(self, mask: Tensor, places: Tensor | None = None) -> None:
        """`places` lists the tokens in the flattened rows, in any order, and may include some padding."""
        self.shape, self.real = mask.shape, places_of(mask) if places is None else places
        self.is_ragged = places is not None or len(self.real) < mask.numel()

    def listed(self, padded: Tensor) -> Tensor:
        flat = padded.reshape(self.shape.numel(), -1)
        return flat.index_select(0, self.real) if self.is_ragged else flat

    def padded(self, listed: Tensor) -> Tensor:
        if self.is_ragged:
            listed = listed.new_zeros(self.shape.numel(), listed.shape[-1]).index_copy_(0, self.real, listed)
        return listed.view(*self.shape, -1)


@torch.no_grad()
def encode(model: Any, embedded: Tensor, mask: Tensor) -> Tensor:
    """The encoder's output, with zeros for padding."""
    encoder, heads, length, tokens = model.encoder, model.config.num_heads, mask.shape[1], Unpadded(mask)
    # Each layer makes one product here, which does not repay adding adapters into its weight.
    product = Products((each for each in projections(encoder) if type(each) is nn.Linear), len(tokens.real))
    bias = encoder.block[0].layer[0].SelfAttention.compute_bias(length, length).contiguous()
    if tokens.is_ragged:
        bias = bias + padding_of(mask, embedded)
    hidden = tokens.listed(embedded).clone()
    for own, feed in (block.layer for block in encoder.block):
        attention, inputs = own.SelfAttention, normed(own.layer_norm, hidden)
        queries, keys, values = (
            by_head(tokens.padded(each), heads)
            for each in product.of_each((attention.q, attention.k, attention.v), inputs)
        )
        mixed = functional.scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)
        hidden += product(attention.o, tokens.listed(mixed.transpose(1, 2)))
        hidden += feed_forward(feed, hidden, model.config, product)
    return tokens.padded(normed(encoder.final_layer_norm, hidden))


def padding_of(mask: Tensor, like: Tensor) -> Tensor:
    """What to add to attention scores, so that no query sees padding."""
    return like.new_zeros(mask.shape).masked_fill(mask == 0, -torch.inf)[:, None, None]
