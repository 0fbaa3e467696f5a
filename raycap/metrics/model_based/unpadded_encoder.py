"""Runs a BERT or RoBERTa encoder on a CPU, with no padding and few temporary tensors."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def can_pack(model: Any) -> bool:
    config = model.config
    is_plain = (
        config.model_type in ("bert", "roberta") and config.hidden_act == "gelu" and not config.is_decoder
    )
    return is_plain and model.device.type == "cpu" and model.dtype == torch.float32


def packed_states(model: Any, texts: Sequence[list[int]]) -> Tensor:
    """(tokens of all texts, width). Neighbouring texts of one length share an attention call."""
    runs = [torch.tensor(list(run)) for _, run in groupby(texts, len)]
    states = torch.cat([model.embeddings(input_ids=run).flatten(0, 1) for run in runs])
    sizes, heads = [run.numel() for run in runs], model.config.num_attention_heads
    # Buffers are reused from layer to layer, so they stay in the cache.
    query, key, value, mixed = states.new_empty(4, *states.shape)
    wide = states.new_empty(len(states), model.config.intermediate_size)
    by_head = [
        [part.view(*run.shape, heads, -1).transpose(1, 2) for part in parts]
        for run, *parts in zip(runs, *(each.split(sizes) for each in (query, key, value, mixed)), strict=True)
    ]
    for layer in model.encoder.layer:
        attention = layer.attention.self
        _project(attention.query, states, query)
        # The keys' bias adds the same to all of a query's scores, which the softmax removes.
        torch.mm(states, attention.key.weight.T, out=key)
        _project(attention.value, states, value)
        for *given, result in by_head:
            result.copy_(functional.scaled_dot_product_attention(*given))
        states = _add_and_norm(layer.attention.output, mixed, states)
        torch.ops.aten.gelu_(_project(layer.intermediate.dense, states, wide))
        states = _add_and_norm(layer.output, wide, states)
    return states


def _project(linear: Any, states: Tensor, out: Tensor) -> Tensor:
    return torch.addmm(linear.bias, states, linear.weight.T, out=out)


def _add_and_norm(block: Any, states: Tensor, residual: Tensor) -> Tensor:
    return block.LayerNorm(residual.add_(block.dense.bias).addmm_(states, block.dense.weight.T))
