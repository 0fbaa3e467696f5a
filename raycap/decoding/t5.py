"""Steps transformers' T5 decoder without ever copying its cache from beam to beam."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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
        self.padding = encoded.new_zeros(mask.shape).masked_fill(mask == 0, -torch.inf)[:, None, None]

    def begin(self, beams: int, steps: int) -> int:
        blocks, rows = self.model.decoder.block, len(self.encoded)
        crossing = [block.layer[1].EncDecAttention for block in blocks]
        self.memory = [
            self._split(project(self.encoded)).contiguous()
            for each in crossing
            for project in (each.k, each.v)
        ]
        self.cache = [
            self.encoded.new_empty(rows, self.heads, steps * beams, self.width) for _ in self.memory
        ]
        self.ancestry = self.encoded.new_full((rows, beams, steps, beams), -torch.inf)
        self.own = self.encoded.new_full((beams, beams), -torch.inf).fill_diagonal_(0)
        self.bias = blocks[0].layer[0].SelfAttention.compute_bias(steps, steps)[0]
        self.position = 0
        return rows

    def step(self, tokens: Tensor) -> Tensor:
        decoder, now, beams = self.model.decoder, self.position, tokens.shape[1]
        self.position += 1
        self.ancestry[:, :, now] = self.own
        visible = self.ancestry[:, None, :, : now + 1] + self.bias[None, :, None, now, : now + 1, None]
        visible, filled = visible.flatten(-2), (now + 1) * beams

        hidden = decoder.embed_tokens(tokens)
        for index, block in enumerate(decoder.block):
            own, cross, feed = block.layer
            pair = slice(2 * index, 2 * index + 2)
            keys, values = (cache[:, :, :filled] for cache in self.cache[pair])
            normed = own.layer_norm(hidden)
            keys[:, :, -beams:] = self._split(own.SelfAttention.k(normed))
            values[:, :, -beams:] = self._split(own.SelfAttention.v(normed))
            hidden += self._attend(own.SelfAttention, normed, keys, values, visible)
            keys, values = self.memory[pair]
            hidden += self._attend(
                cross.EncDecAttention, cross.layer_norm(hidden), keys, values, self.padding
            )
            hidden += self._feed_forward(feed.DenseReluDense, feed.layer_norm(hidden))
        hidden = decoder.final_layer_norm(hidden)
        if self.model.config.scale_decoder_outputs:
            hidden = hidden * self.model.config.d_model**-0.5
        return self.model.lm_head(hidden)

    def follow(self, parents: Tensor) -> None:
        past = self.ancestry[:, :, : self.position]
        past.copy_(past.take_along_dim(parents[..., None, None], 1))

    def keep(self, rows: Tensor) -> None:
        gaps = (rows != torch.arange(len(rows), device=self.device)).nonzero()[:, 0]
        movers, filled = rows[gaps], self.position * self.ancestry.shape[1]
        for cache in self.cache:
            cache[gaps, :, :filled] = cache[movers, :, :filled]
        for memory in self.memory:
            memory[gaps] = memory[movers]
        self.cache = [cache[: len(rows)] for cache in self.cache]
        self.memory = [memory[: len(rows)] for memory in self.memory]
        self.ancestry, self.padding = self.ancestry[rows], self.padding[rows]

    def _split(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (self.heads, self.width)).transpose(1, 2)

    def _attend(self, attention: Any, normed: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        queries = self._split(attention.q(normed))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=1.0)
        return attention.o(mixed.transpose(1, 2).flatten(2))

    def _feed_forward(self, dense: Any, normed: Tensor) -> Tensor:
        if self.model.config.feed_forward_proj != "gated-gelu":
            return dense(normed)
        # One fused kernel, where transformers spells the same GELU out in eight operations.
        return dense.wo(functional.gelu(dense.wi_0(normed), approximate="tanh") * dense.wi_1(normed))
