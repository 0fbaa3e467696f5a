"""Runs a BERT, RoBERTa or DeBERTa encoder on a CPU, with no padding and few temporary tensors."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raycap.metrics.model_based.batches import LONGEST


def can_pack(model: Any) -> bool:
    config = model.config
    if config.model_type == "deberta":
        attention = model.encoder.layer[0].attention.self
        is_plain = (
            attention.relative_attention
            and attention.max_relative_positions >= min(LONGEST, config.max_position_embeddings)
            and sorted(attention.pos_att_type) == ["c2p", "p2c"]
            and not attention.talking_head
        )
    else:
        is_plain = config.model_type in ("bert", "roberta") and not config.is_decoder
    on_cpu = model.device.type == "cpu" and model.dtype == torch.float32
    return bool(is_plain and config.hidden_act == "gelu" and on_cpu)


def packed_states(model: Any, texts: Sequence[list[int]]) -> Tensor:
    """(tokens of all texts, width). Neighbouring texts of one length share an attention call."""
    runs = [torch.tensor(list(run)) for _, run in groupby(texts, len)]
    states = torch.cat([model.embeddings(input_ids=run).flatten(0, 1) for run in runs])
    # Buffers are reused from layer to layer, so they stay in the cache.
    attend = (_Disentangled if model.config.model_type == "deberta" else _Plain)(model, runs, states)
    wide = states.new_empty(len(states), model.config.intermediate_size)
    for layer in model.encoder.layer:
        states = _add_and_norm(layer.attention.output, attend(layer.attention.self, states), states, model)
        torch.ops.aten.gelu_(_project(layer.intermediate.dense, states, wide))
        states = _add_and_norm(layer.output, wide, states, model)
    return states


def _by_head(buffer: Tensor, runs: Sequence[Tensor], heads: int) -> list[Tensor]:
    """Views of (texts, heads, tokens, width), one for each run."""
    parts = buffer.split([run.numel() for run in runs])
    return [part.view(*run.shape, heads, -1).transpose(1, 2) for run, part in zip(runs, parts, strict=True)]


class _Plain:
    def __init__(self, model: Any, runs: Sequence[Tensor], states: Tensor) -> None:
        self.buffers = states.new_empty(4, *states.shape)
        self.views = [_by_head(each, runs, model.config.num_attention_heads) for each in self.buffers]

    def __call__(self, attention: Any, states: Tensor) -> Tensor:
        query, key, value, mixed = self.buffers
        _project(attention.query, states, query)
        # The keys' bias adds the same to all of a query's scores, which the softmax removes.
        torch.mm(states, attention.key.weight.T, out=key)
        _project(attention.value, states, value)
        for *given, result in zip(*self.views, strict=True):
            result.copy_(functional.scaled_dot_product_attention(*given))
        return mixed


class _Disentangled:
    """DeBERTa's attention, in which queries and keys also meet the vector of their distance.

    Each token meets every distance in one product. A skewed view then picks the distance to each other token.
    """

    def __init__(self, model: Any, runs: Sequence[Tensor], states: Tensor) -> None:
        self.heads, self.longest = model.config.num_attention_heads, max(run.shape[1] for run in runs)
        zero = model.encoder.max_relative_positions
        self.distances = model.encoder.rel_embeddings.weight[zero - self.longest + 1 : zero + self.longest]
        self.projected, self.mixed = (
            states.new_empty(len(states), 3 * states.shape[1]),
            torch.empty_like(states),
        )
        self.views = [_by_head(each, runs, self.heads) for each in (self.projected, self.mixed)]

    def __call__(self, attention: Any, states: Tensor) -> Tensor:
        # Each head's query, key and value lie side by side.
        biases = (attention.q_bias, torch.zeros_like(attention.q_bias), attention.v_bias)
        bias = torch.cat([each.view(self.heads, -1) for each in biases], 1).flatten()
        torch.addmm(bias, states, attention.in_proj.weight.T, out=self.projected)
        scale = (3 * states.shape[1] / self.heads) ** -0.5
        for_queries, for_keys = (
            (each * scale).unflatten(1, (self.heads, -1)).permute(1, 2, 0)
            for each in (attention.pos_proj(self.distances.flip(0)), attention.pos_q_proj(self.distances))
        )
        for given, result in zip(*self.views, strict=True):
            query, key, value = given.chunk(3, -1)
            positions = self._met(query, for_queries) + self._met(key, for_keys).mT
            result.copy_(functional.scaled_dot_product_attention(query, key, value, positions, scale=scale))
        return self.mixed

    def _met(self, tokens: Tensor, distances: Tensor) -> Tensor:
        """(texts, heads, tokens, other tokens)."""
        texts, heads, length, _ = tokens.shape
        span, spare = 2 * length - 1, self.longest - length
        met = torch.bmm(tokens.transpose(0, 1).flatten(1, 2), distances[..., spare : spare + span])
        strides = (length * span, texts * length * span, span - 1, 1)
        return met.as_strided((texts, heads, length, length), strides, length - 1)


def _project(linear: Any, states: Tensor, out: Tensor) -> Tensor:
    return torch.addmm(linear.bias, states, linear.weight.T, out=out)


def _add_and_norm(block: Any, states: Tensor, residual: Tensor, model: Any) -> Tensor:
    summed, norm = residual.add_(block.dense.bias).addmm_(states, block.dense.weight.T), block.LayerNorm
    return functional.layer_norm(
        summed, summed.shape[1:], norm.weight, norm.bias, model.config.layer_norm_eps
    )
