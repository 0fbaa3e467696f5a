"""T5's layers for inference, in fewer passes over memory than transformers' own."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.products import Products


def normed(norm: Any, hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def by_head(states: Tensor, heads: int) -> Tensor:
    return states.unflatten(-1, (heads, -1)).transpose(1, 2)


def feed_forward(layer: Any, hidden: Tensor, config: Any, product: Products) -> Tensor:
    dense, inputs = layer.DenseReluDense, normed(layer.layer_norm, hidden)
    if config.feed_forward_proj != "gated-gelu":
        return dense(inputs)
    # One fused kernel, where transformers spells the same GELU out in eight operations.
    gate = functional.gelu(product(dense.wi_0, inputs), approximate="tanh")
    return product(dense.wo, gate.mul_(product(dense.wi_1, inputs)))


def projections(stack: Any) -> Iterator[nn.Module]:
    """The layers of an encoder or decoder that each of its own tokens passes through."""
    for block in stack.block:
        own, *cross, feed = block.layer
        yield from (getattr(own.SelfAttention, name) for name in "qkvo")
        yield from (getattr(each.EncDecAttention, name) for each in cross for name in "qo")
        yield from feed.DenseReluDense.children()


@torch.no_grad()
def encode(model: Any, embedded: Tensor, mask: Tensor) -> Tensor:
    """The encoder's output, with zeros for padding. Only attention spends any work on the padding."""
    encoder, heads, (rows, length) = model.encoder, model.config.num_heads, mask.shape
    real = mask.flatten().nonzero()[:, 0]
    product = Products(projections(encoder), len(real))
    bias = encoder.block[0].layer[0].SelfAttention.compute_bias(length, length).contiguous()
    is_ragged = len(real) < rows * length
    if is_ragged:
        bias = bias + padding_of(mask, embedded)

    def spread(states: Tensor) -> Tensor:
        if is_ragged:
            states = states.new_zeros(rows * length, states.shape[-1]).index_copy_(0, real, states)
        return states.view(rows, length, -1)

    hidden = embedded.flatten(0, 1)[real]
    for own, feed in (block.layer for block in encoder.block):
        attention, inputs = own.SelfAttention, normed(own.layer_norm, hidden)
        queries, keys, values = (
            by_head(spread(product(layer, inputs)), heads)
            for layer in (attention.q, attention.k, attention.v)
        )
        mixed = functional.scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)
        mixed = mixed.transpose(1, 2).reshape(rows * length, -1)
        hidden += product(attention.o, mixed[real] if is_ragged else mixed)
        hidden += feed_forward(feed, hidden, model.config, product)
    return spread(normed(encoder.final_layer_norm, hidden))


def padding_of(mask: Tensor, like: Tensor) -> Tensor:
    """What to add to attention scores, so that no query sees padding."""
    return like.new_zeros(mask.shape).masked_fill(mask == 0, -torch.inf)[:, None, None]
