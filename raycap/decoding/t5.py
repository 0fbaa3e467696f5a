"""Steps transformers' T5 decoder without ever copying its cache from beam to beam."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycap.decoding.stepper import sent
from raycap.decoding.t5_layers import (
    Unpadded,
    by_head,
    feed_forward,
    is_plain_cpu,
    normed,
    padding_of,
    projections,
)
from raycap.models.packed_linear import Products


class T5Stepper:
    """A `Stepper` over a T5 model and its encoder's output.

    A row's beams act as that row's queries. They share one set of cross-attention keys and values,
    and one preallocated self-attention cache that holds every beam's entry for every step. A mask
    shows each beam the entries of its own ancestors, so following a parent moves only the mask.
    """

    def __init__(self, model: Any, encoded: Tensor, mask: Tensor) -> None:
        self.model, self.encoded, self.device = model, encoded, encoded.device
        self.start, self.end = model.config.decoder_start_token_id, model.config.eos_token_id
        self.heads, self.width = model.config.num_heads, model.config.d_kv
        self.mask, self.padding = mask, padding_of(mask, encoded)
        # On a CPU the fused kernel is slow for so few queries, and a product with transposed keys is not.
        self.fused = not is_plain_cpu(encoded)

    def begin(self, beams: int, steps: int) -> int:
        blocks, rows = self.model.decoder.block, len(self.encoded)
        self.product = Products([*projections(self.model.decoder), self.model.lm_head], rows * beams)
        self.memory: list[Tensor] = []
        tokens = Unpadded(self.mask)
        read = tokens.listed(self.encoded)
        for attention in (block.layer[1].EncDecAttention for block in blocks):
            projected = self.product.of_each((attention.k, attention.v), read)
            keys, values = (by_head(tokens.padded(each), self.heads) for each in projected)
            self.memory += [keys.contiguous() if self.fused else keys.mT.contiguous().mT, values.contiguous()]
        self.cache = [
            self.encoded.new_empty(rows, self.heads, steps * beams, self.width) for _ in self.memory
        ]
        self.ancestry = self.encoded.new_full((rows, beams, steps, beams), -torch.inf)
        self.own = self.encoded.new_full((beams, beams), -torch.inf).fill_diagonal_(0)
        self.bias = blocks[0].layer[0].SelfAttention.compute_bias(steps, steps)[0].contiguous()
        self.position = 0
        return rows

    def step(self, tokens: Tensor) -> Tensor:
        now, beams = self.position, tokens.shape[1]
        self.position += 1
        self.ancestry[:, :, now] = self.own
        visible = self.ancestry[:, None, :, : now + 1] + self.bias[None, :, None, now, : now + 1, None]
        if not now and beams > 1 and tokens.is_cpu and (tokens == tokens[:, :1]).all():
            # All of a row's beams begin alike, so one stands for the rest.
            logits = self._logits(tokens[:, :1], visible[:, :, :1, :, 0], slice(1))
            for cache in self.cache:
                cache[:, :, 1:beams] = cache[:, :, :1]
            return logits.repeat(1, beams, 1)
        return self._logits(tokens, visible.flatten(-2), slice(now * beams, (now + 1) * beams))

    def _logits(self, tokens: Tensor, visible: Tensor, places: slice | Tensor) -> Tensor:
        """`visible` spans the cache's entries that count, and `places` are this step's among them."""
        decoder, config, product = self.model.decoder, self.model.config, self.product
        hidden = decoder.embed_tokens(tokens)
        for index, (own, cross, feed) in enumerate(block.layer for block in decoder.block):
            pair, attention = slice(2 * index, 2 * index + 2), own.SelfAttention
            keys, values = (cache[:, :, : visible.shape[-1]] for cache in self.cache[pair])
            inputs = normed(own.layer_norm, hidden)
            queries, *new = product.of_each((attention.q, attention.k, attention.v), inputs)
            keys[:, :, places], values[:, :, places] = (by_head(each, self.heads) for each in new)
            hidden += self._attend(attention, queries, keys, values, visible)
            (keys, values), attention = self.memory[pair], cross.EncDecAttention
            queries = product(attention.q, normed(cross.layer_norm, hidden))
            hidden += self._attend(attention, queries, keys, values, self.padding)
            hidden += feed_forward(feed, hidden, config, product)
        hidden = normed(decoder.final_layer_norm, hidden)
        return product(
            self.model.lm_head, hidden * config.d_model**-0.5 if config.scale_decoder_outputs else hidden
        )

    def _attend(self, attention: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        mixed = self._mixed(by_head(queries, self.heads), keys, values, mask)
        return self.product(attention.o, mixed.transpose(1, 2).flatten(2))

    def _mixed(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        if self.fused:
            return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=1.0)
        return (queries @ keys.mT).add_(mask).softmax(-1) @ values

    def follow(self, parents: Tensor) -> None:
        past = self.ancestry[:, :, : self.position]
        past.copy_(past.take_along_dim(parents[..., None, None], 1))

    def keep(self, rows: np.ndarray) -> None:
        kept, gaps = (sent(each, self.device) for each in (rows, (rows != np.arange(len(rows))).nonzero()[0]))
        movers, filled = kept[gaps], self.position * self.ancestry.shape[1]
        for cache in self.cache:
            cache[gaps, :, :filled] = cache[movers, :, :filled]
        for memory in self.memory:
            memory[gaps] = memory[movers]
        self.cache = [cache[: len(rows)] for cache in self.cache]
        self.memory = [memory[: len(rows)] for memory in self.memory]
        self.ancestry, self.padding = self.ancestry[kept], self.padding[kept]
