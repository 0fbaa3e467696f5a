"""Runs T5's decoder over whole captions, as training needs, and spends no work on their padding.

Every weight is used through its own module, which is where ZeRO 3 and LoRA hook in.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raycap.decoding.t5_layers import Unpadded, by_head, padding_of
from raycap.models.fusing import Fused, fuse_layers


def decoder_states(
    model: Any, encoded: Tensor, mask: Tensor, labels: Tensor, real: Tensor, places: Tensor | None = None
) -> Tensor:
    """(real labels, width). An image's rows of `labels` follow each other, and share its keys and values.

    With `places`, as `Unpadded` takes them, there is a state for each, and the host never waits for a GPU.
    """
    decoder, length, tokens = model.decoder, labels.shape[1], Unpadded(real, places)
    given = tokens.listed(model.prepare_decoder_input_ids_from_labels(labels))[:, 0]
    hidden = decoder.dropout(decoder.embed_tokens(given))
    # Padding is on the right, so the causal mask hides it.
    causal = hidden.new_full((length, length), -torch.inf).triu(1)
    bias = (decoder.block[0].layer[0].SelfAttention.compute_bias(length, length) + causal).contiguous()
    parts, padding, seen = (
        getattr(decoder, "fused_parts", _PARTS),
        padding_of(mask, encoded),
        encoded.flatten(0, 1),
    )
    for block in decoder.block:
        layer = partial(_block, parts, block, tokens, padding)
        if block.gradient_checkpointing and decoder.training:
            layer = partial(checkpoint, layer, use_reentrant=False)
        hidden = layer(hidden, seen, bias)
    return decoder.dropout(decoder.final_layer_norm(hidden))


def fuse(model: Any) -> list[Fused]:
    """The decoder's blocks in three parts, around their attention, and the encoder's layer by layer."""
    model.decoder.fused_parts = [Fused(each, f"T5's part {number}") for number, each in enumerate(_PARTS, 1)]
    layers = []
    for own, feed in (block.layer for block in model.encoder.block):
        projections = (getattr(own.SelfAttention, name) for name in "qkvo")
        layers += [own.layer_norm, feed, *(each for each in projections if type(each) is not nn.Linear)]
    return [*model.decoder.fused_parts, *fuse_layers(layers)]


def _before(own: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    attention, inputs = own.SelfAttention, own.layer_norm(hidden)
    return attention.k(inputs), attention.v(inputs), attention.q(inputs)


def _between(own: Any, cross: Any, hidden: Tensor, mixed: Tensor, seen: Tensor) -> tuple[Tensor, ...]:
    hidden = hidden + own.dropout(own.SelfAttention.o(mixed))
    attention, inputs = cross.EncDecAttention, cross.layer_norm(hidden)
    return hidden, attention.k(seen), attention.v(seen), attention.q(inputs)


def _after(cross: Any, feed: Any, hidden: Tensor, mixed: Tensor) -> Tensor:
    return feed(hidden + cross.dropout(cross.EncDecAttention.o(mixed)))


_PARTS: tuple[Callable[..., Any], ...] = (_before, _between, _after)


def _block(
    parts: Any, block: Any, tokens: Unpadded, padding: Tensor, hidden: Tensor, seen: Tensor, bias: Tensor
) -> Tensor:
    def attend(attention: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        queries = tokens.padded(queries).view(len(keys), -1, keys.shape[-1])
        queries, keys, values = (by_head(each, attention.n_heads) for each in (queries, keys, values))
        dropout = attention.dropout if attention.training else 0.0
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=1.0)
        return tokens.listed(mixed.transpose(1, 2))

    (before, between, after), (own, cross, feed) = parts, block.layer
    keys, values, queries = before(own, hidden)
    mixed = attend(own.SelfAttention, queries, tokens.padded(keys), tokens.padded(values), bias)
    hidden, keys, values, queries = between(own, cross, hidden, mixed, seen)
    keys, values = (each.unflatten(0, (len(padding), -1)) for each in (keys, values))
    return after(cross, feed, hidden, attend(cross.EncDecAttention, queries, keys, values, padding))
