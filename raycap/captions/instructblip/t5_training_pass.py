"""Runs T5's decoder over whole captions, as training needs, and spends no work on their padding.

Every weight is used through its own module, which is where ZeRO 3 and LoRA hook in.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raycap.decoding.t5_layers import Unpadded, by_head, padding_of


def decoder_states(model: Any, encoded: Tensor, mask: Tensor, labels: Tensor, real: Tensor) -> Tensor:
    """(real labels, width). An image's rows of `labels` follow each other, and share its keys and values."""
    decoder, length, tokens = model.decoder, labels.shape[1], Unpadded(real)
    given = tokens.listed(model.prepare_decoder_input_ids_from_labels(labels))[:, 0]
    hidden = decoder.dropout(decoder.embed_tokens(given))
    # Padding is on the right, so the causal mask hides it.
    causal = hidden.new_full((length, length), -torch.inf).triu(1)
    bias = (decoder.block[0].layer[0].SelfAttention.compute_bias(length, length) + causal).contiguous()
    for block in decoder.block:
        layer = partial(_block, block, tokens, padding_of(mask, encoded))
        if block.gradient_checkpointing and decoder.training:
            layer = partial(checkpoint, layer, use_reentrant=False)
        hidden = layer(hidden, encoded, bias)
    return decoder.dropout(decoder.final_layer_norm(hidden))


def _block(
    block: Any, tokens: Unpadded, padding: Tensor, hidden: Tensor, encoded: Tensor, bias: Tensor
) -> Tensor:
    def attend(attention: Any, inputs: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        queries = tokens.padded(attention.q(inputs)).view(len(keys), -1, keys.shape[-1])
        queries, keys, values = (by_head(each, attention.n_heads) for each in (queries, keys, values))
        dropout = attention.dropout if attention.training else 0.0
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=1.0)
        return attention.o(tokens.listed(mixed.transpose(1, 2)))

    own, cross, feed = block.layer
    attention, inputs = own.SelfAttention, own.layer_norm(hidden)
    keys, values = (tokens.padded(project(inputs)) for project in (attention.k, attention.v))
    hidden = hidden + own.dropout(attend(attention, inputs, keys, values, bias))
    attention, inputs = cross.EncDecAttention, cross.layer_norm(hidden)
    keys, values = attention.k(encoded), attention.v(encoded)
    return feed(hidden + cross.dropout(attend(attention, inputs, keys, values, padding)))
