"""Hands the attention of transformers' own layers to a function that knows how the tokens are laid out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

LANGUAGE_MODELS = frozenset(
    {
        "gemma3_text",
        "llama",
        "mistral",
        "qwen2",
        "qwen2_5_vl_text",
        "qwen2_vl_text",
        "qwen3",
        "qwen3_vl_text",
    }
)
"""The types whose layers are all plain attention, and whose logits are the output layer's own."""
VISION_MODELS = frozenset(
    {"gemma3", "idefics2", "idefics3", "llava", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "smolvlm"}
)
"""The types that put an image's tokens into the prompt of such a language model."""
OWN = "raycap"


def shares_prompts(config: Any) -> bool:
    language = config.text_config if config.model_type in VISION_MODELS else config
    return language.model_type in LANGUAGE_MODELS


class Attend(Protocol):
    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, **options: Any
    ) -> Tensor:
        """From (rows, heads, tokens, width) to (rows, tokens, heads, width). `options` are for PyTorch."""


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    attend: Attend,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    options = {"scale": scaling, "dropout_p": dropout}
    return attend(module.layer_idx, queries, keys, values, sliding_window, **options), None


AttentionInterface.register(OWN, _attention)


@contextmanager
def own_attention(decoder: Any) -> Iterator[None]:
    """Inside, the decoder takes the argument `attend`, and builds no mask and no cache."""
    before, decoder.config._attn_implementation = decoder.config._attn_implementation, OWN
    try:
        yield
    finally:
        decoder.config._attn_implementation = before


def bias_of(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch would make this of a boolean mask anew in every layer."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
