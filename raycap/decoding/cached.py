"""Steps any transformers generator through its own forward pass and cache."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycap.decoding.rules import merge_ends
from raycap.decoding.stepper import NO_START, sent


def cache_argument(model: Any) -> str:
    """transformers is renaming it."""
    return "cache" if "cache" in signature(model.forward).parameters else "past_key_values"


class CachedStepper:
    """A `Stepper` whose first pass reads the prompt and any images once for each row, not for each beam.

    A chat model may have several end tokens. They act as one, the first.
    """

    def __init__(self, model: Any, inputs: Mapping[str, Any], ends: Sequence[int]) -> None:
        self.model, self.inputs, self.ends = model, dict(inputs), list(dict.fromkeys(ends))
        self.has_encoder, self.device = model.config.is_encoder_decoder, inputs["attention_mask"].device
        self.start = model.generation_config.decoder_start_token_id if self.has_encoder else NO_START
        self.end, takes = ends[0], signature(model.forward).parameters
        self.options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in takes else {})
        self.cache_name = cache_argument(model)
        # A model with positions in several dimensions, such as Qwen-VL, counts them itself.
        counts_itself = hasattr(model.base_model, "get_rope_index")
        self.positioned = "position_ids" in takes and not (self.has_encoder or counts_itself)

    def begin(self, beams: int, steps: int) -> int:
        self.mask, self.cache, self.beams = self.inputs["attention_mask"], None, beams
        # For each beam, the row of the cache that it goes on from.
        self.source = torch.arange(len(self.mask), device=self.device)[:, None].expand(-1, beams)
        return len(self.mask)

    def step(self, tokens: Tensor) -> Tensor:
        if self.cache is None:
            inputs = self.inputs | ({"decoder_input_ids": tokens[:, :1]} if self.has_encoder else {})
            output = self.model(**inputs, **self._positions(self.mask.shape[1]), **self.options)
            self.encoded = output.encoder_last_hidden_state if self.has_encoder else None
            logits = output.logits[:, -1:].repeat(1, self.beams, 1)
        else:
            output = self.model(**self._next_inputs(tokens.reshape(-1, 1)), **self.options)
            logits = output.logits.view(*tokens.shape, -1)
        self.cache = output["cache" if "cache" in output else "past_key_values"]
        return merge_ends(logits, self.ends)

    def _next_inputs(self, tokens: Tensor) -> dict[str, Any]:
        source, cache = self.source.flatten(), self.cache
        unmoved = torch.arange(len(source), device=self.device)
        if cache is not None and (len(source) != len(self.mask) or not torch.equal(source, unmoved)):
            cache.reorder_cache(source)
            self.mask, self.encoded = (
                self.mask[source],
                None if self.encoded is None else self.encoded[source],
            )
            if (shifts := getattr(self.model.base_model, "rope_deltas", None)) is not None:
                self.model.base_model.rope_deltas = shifts[source]
        self.source = unmoved.view(-1, self.beams)
        if self.has_encoder:
            inputs = {"decoder_input_ids": tokens, "encoder_outputs": (self.encoded,)}
        else:
            self.mask, inputs = functional.pad(self.mask, (0, 1), value=1), {"input_ids": tokens}
        return inputs | {"attention_mask": self.mask, self.cache_name: cache} | self._positions(1)

    def _positions(self, last: int) -> dict[str, Any]:
        return {"position_ids": (self.mask.cumsum(1) - 1).clamp(min=0)[:, -last:]} if self.positioned else {}

    def follow(self, parents: Tensor) -> None:
        self.source = self.source.gather(1, parents)

    def keep(self, rows: np.ndarray) -> None:
        self.source = self.source[sent(rows, self.device)]
