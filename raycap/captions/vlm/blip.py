"""Plain BLIP, whose decoder goes on from the prompt and looks at the image through cross-attention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from raycap.captions.protocol import IGNORED, Text
from raycap.captions.settings import Viewing
from raycap.captions.vlm.captioner import VlmCaptioner
from raycap.decoding.cached import cache_argument
from raycap.decoding.decoder_only.attention import bias_of
from raycap.decoding.decoder_only.slots import Ancestry
from raycap.decoding.decoder_only.tree import Tree
from raycap.decoding.stepper import NO_START, Stepper, sent
from raycap.errors import InputError
from raycap.models.padding import pad


class BlipText(Text):
    def __init__(self, tokenizer: Any, config: Any) -> None:
        self.tokenizer, self.begin, self.ends = tokenizer, config.bos_token_id, [config.sep_token_id]
        self.limit = config.max_position_embeddings // 2
        """The tokens of a prompt. The other half of the positions is the caption's."""

    def prompts(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        tokens, mask = pad([[self.begin, *row][: self.limit] for row in self.tokens(list(prompts))])
        return {"prompt": tokens, "prompt_mask": mask}

    def require_room(self, tokens: int) -> None:
        if tokens > self.limit:
            raise InputError(f"This BLIP has room for {self.limit} tokens of a caption. Lower `max_tokens`.")


class Reading(NamedTuple):
    states: Tensor
    """The tokens of all of a study's images, one after another."""
    bias: Tensor
    """Hides those of its empty slots."""
    prompt: Tensor
    mask: Tensor


def _masked(module: nn.Module, inputs: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """transformers hands cross-attention its mask under a name that it does not read."""
    return inputs, named | {"encoder_attention_mask": named["attention_mask"]}


class BlipCaptioner(VlmCaptioner):
    text: BlipText

    def __init__(self, whole: Any, viewing: Viewing, tower: nn.Module | None = None) -> None:
        super().__init__(whole, {"language_model": whole.text_decoder}, viewing, tower)
        for layer in self.language_model.bert.encoder.layer:
            layer.crossattention.self.register_forward_pre_hook(_masked, with_kwargs=True)

    def checkpoint_activations(self) -> None:
        # Its layers can, though only the whole BLIP says so. Its embedding adds in place, so it is no leaf.
        self.language_model.supports_gradient_checkpointing = True
        super().checkpoint_activations()
        self.language_model.disable_input_require_grads()

    def tokenized(self, images: Tensor, prompts: Sequence[str]) -> dict[str, Tensor]:
        return self.text.prompts(prompts)

    def read(self, images: Tensor, **prompts: Tensor) -> Reading:
        (tokens, slots), dtype = self.vision_tokens(images), self.language_model.dtype
        bias = bias_of(slots.repeat_interleave(tokens.shape[2], 1), dtype)[:, None, None]
        return Reading(tokens.flatten(1, 2).to(dtype), bias, prompts["prompt"], prompts["prompt_mask"])

    def states(
        self, reading: Reading, tokens: Tensor, positions: Tensor, bias: Tensor, cache: Any = None
    ) -> Tensor:
        bert = self.language_model.bert
        return bert(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=bias,
            encoder_hidden_states=reading.states,
            encoder_attention_mask=reading.bias,
            is_decoder=True,
            use_cache=cache is not None,
            **{cache_argument(bert): cache},
        ).last_hidden_state

    def tree_logits(self, reading: Reading, tree: Tree, read: Tensor, cache: Any = None) -> Tensor:
        tokens = tree.padded(tree.listed(reading.prompt, read.reshape(tree.offsets.shape)))
        states = self.states(reading, tokens, tree.places, tree.bias(reading.bias.dtype), cache)
        return self.language_model.cls(tree.unpadded(states)[tree.sources])

    def logits(self, reading: Reading, labels: Tensor) -> Tensor:
        self.text.require_room(labels.shape[1])
        return self.tree_logits(reading, Tree(reading.mask, labels != IGNORED), labels[:, :-1].clamp(min=0))

    def stepper(self, reading: Reading) -> Stepper:
        return _Stepper(self, reading)


class _Stepper:
    """A row's beams are the tokens of one sequence, so they share the image's keys and values."""

    start = NO_START

    def __init__(self, model: BlipCaptioner, reading: Reading) -> None:
        self.model, self.reading, self.end, self.device = model, reading, model.text.end, reading.mask.device

    @torch.no_grad()
    def begin(self, beams: int, steps: int) -> int:
        self.model.text.require_room(steps)
        tree, self.cache = Tree(self.reading.mask), EncoderDecoderCache(DynamicCache(), DynamicCache())
        self.first = self.model.tree_logits(self.reading, tree, tree.offsets, self.cache)
        self.ancestry, self.written = Ancestry(tree.branches == 0, beams, (steps - 1) * beams), 0
        return len(self.first)

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        step, self.written = self.written - 1, self.written + 1
        if step < 0:
            return self.first[:, None].repeat(1, tokens.shape[1], 1)
        self.ancestry.enter(step)
        bias = bias_of(self.ancestry.visible(self.ancestry.span(step)), self.reading.bias.dtype)
        positions = (self.reading.mask.sum(1, keepdim=True) + step).expand_as(tokens)
        return self.model.language_model.cls(
            self.model.states(self.reading, tokens, positions, bias, self.cache)
        )

    def follow(self, parents: Tensor) -> None:
        self.ancestry.follow(parents)

    def keep(self, rows: np.ndarray) -> None:
        self.cache.reorder_cache(kept := sent(rows, self.device))
        self.reading, self.ancestry.seen = (
            Reading(*(each[kept] for each in self.reading)),
            self.ancestry.seen[kept],
        )
