"""Random decoders, each with a batch to decode by raycap's stepper, by its graph and by transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

from raycap.decoding.cuda_graphs import Step
from raycap.decoding.decoder_only.passes import Prompts
from raycap.decoding.decoder_only.prefill import Embedded
from raycap.decoding.decoder_only.stepper import SlotStepper
from raycap.decoding.stepper import Stepper
from raycap.decoding.t5 import T5Stepper
from raycap.decoding.t5_graphed import GraphedT5Stepper
from raycap.models.devices import Device

BEAMS = 3
_VOCABULARY, _PROMPT = 2048, 48

Recorder = Callable[[Step], Step | None]


class Decoder:
    """Its tokens and parents are fixed, so that a near tie cannot part two searches.

    Each `by` gives the last step's logits, which depend on all the steps before.
    """

    def __init__(self, device: Device) -> None:
        rows, steps, layers, heads = (32, 32, 12, 12) if device.where.type == "cuda" else (4, 8, 2, 4)
        self.model = device.serve(self._built(layers, heads))
        self.states = torch.randn(rows, _PROMPT, 64 * heads).to(device.where, device.dtype)
        self.mask = (
            (torch.arange(_PROMPT) < torch.randint(32, _PROMPT + 1, (rows, 1))).long().to(device.where)
        )
        self.tokens = torch.randint(2, _VOCABULARY, (steps, rows, BEAMS)).to(device.where)
        self.parents = torch.randint(BEAMS, (steps, rows, BEAMS)).to(device.where)
        self.firsts = torch.arange(0, rows * BEAMS, BEAMS, device=device.where)[:, None]

    def _built(self, layers: int, heads: int) -> Any:
        raise NotImplementedError

    def stepper(self, record: Recorder | None = None) -> Stepper:
        """With `record`, one that replays graphs."""
        raise NotImplementedError

    def by_transformers(self) -> Tensor:
        raise NotImplementedError

    def by_stepper(self, record: Recorder | None = None) -> Tensor:
        (stepper := self.stepper(record)).begin(BEAMS, len(self.tokens))
        for tokens, parents in zip(self.tokens, self.parents, strict=True):
            logits = stepper.step(tokens)
            stepper.follow(parents)
        return logits


class T5(Decoder):
    def _built(self, layers: int, heads: int) -> Any:
        config = T5Config(
            vocab_size=_VOCABULARY,
            d_model=64 * heads,
            d_ff=160 * heads,
            num_layers=1,
            num_decoder_layers=layers,
            num_heads=heads,
            feed_forward_proj="gated-gelu",
            decoder_start_token_id=0,
        )
        return T5ForConditionalGeneration(config)

    def stepper(self, record: Recorder | None = None) -> Stepper:
        given = self.model, self.states, self.mask
        return GraphedT5Stepper(*given, record) if record else T5Stepper(*given)

    def by_transformers(self) -> Tensor:
        encoded, mask = (each.repeat_interleave(BEAMS, 0) for each in (self.states, self.mask))
        cache = None
        for tokens, parents in zip(self.tokens, self.parents, strict=True):
            output = self.model(
                encoder_outputs=(encoded,),
                attention_mask=mask,
                decoder_input_ids=tokens.view(-1, 1),
                past_key_values=cache,
                use_cache=True,
            )
            cache = output.past_key_values
            cache.reorder_cache((self.firsts + parents).flatten())
        return output.logits.view(*tokens.shape, -1)


class Llama(Decoder):
    """Its prompts are padded on the left."""

    def _built(self, layers: int, heads: int) -> Any:
        config = LlamaConfig(
            vocab_size=_VOCABULARY,
            hidden_size=64 * heads,
            intermediate_size=160 * heads,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 2,
        )
        return LlamaForCausalLM(config)

    def stepper(self, record: Recorder | None = None) -> Stepper:
        decoder, head = self.model.get_decoder(), self.model.get_output_embeddings()
        return SlotStepper(
            decoder, head, Embedded(decoder, Prompts(self.states, self.mask.flip(1))), [1], record
        )

    def by_transformers(self) -> Tensor:
        states, mask = (each.repeat_interleave(BEAMS, 0) for each in (self.states, self.mask.flip(1)))
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        output = self.model(
            inputs_embeds=states, attention_mask=mask, position_ids=positions, logits_to_keep=1
        )
        for tokens, parents in zip(self.tokens[1:], self.parents, strict=False):
            output.past_key_values.reorder_cache((self.firsts + parents).flatten())
            mask, positions = torch.cat([mask, mask[:, -1:]], 1), positions[:, -1:] + 1
            output = self.model(tokens.view(-1, 1), mask, positions, output.past_key_values)
        return output.logits.view(*tokens.shape, -1)
