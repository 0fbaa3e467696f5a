"""Steps a decoder with a cache that is allocated once, and that holds each prompt once for all its beams.

A row's beams are the few tokens of one sequence. Their keys are appended side by side and never move:
when a beam goes on from another, only its mask changes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache

from raycap.decoding.cached import cache_argument
from raycap.decoding.decoder_only.attention import bias_of, own_attention
from raycap.decoding.decoder_only.passes import Prompts, states_of, tree_of
from raycap.decoding.rules import merge_ends
from raycap.decoding.stepper import NO_START
from raycap.models.packed_linear import Products


class Prefill(NamedTuple):
    """What a pass over the prompts leaves."""

    cache: list[Tensor]
    """Each layer's keys and then its values: (rows, heads, length, width)."""
    mask: Tensor
    logits: Tensor
    """(rows, vocabulary), for the first token."""
    positions: Tensor
    """(rows, 1), of the first token."""


def prefill(decoder: Any, head: nn.Module, prompts: Prompts) -> Prefill:
    tree, cache = tree_of(decoder, prompts), list[Tensor]()

    def attend(
        layer: int, queries: Tensor, keys: Tensor, values: Tensor, *more: Any, **options: Any
    ) -> Tensor:
        cache.extend(map(tree.by_row, (keys, values)))
        return tree.attend(layer, queries, keys, values, *more, **options)

    with own_attention(decoder):
        states = states_of(decoder, prompts, tree, tree.offsets, attend)
    return Prefill(cache, tree.branches == 0, head(states), prompts.next_positions())


def prefill_through(model: Any, inputs: Mapping[str, Any]) -> Prefill:
    """By a whole model's own forward pass, which takes images too. The prompts are padded on the left."""
    # A cache that is not told the model's config keeps what lies outside a sliding window.
    mask, cache = inputs["attention_mask"], DynamicCache()
    # A model with positions in several dimensions, such as Qwen-VL, counts them itself.
    counts_itself = hasattr(model.base_model, "get_rope_index")
    options = {} if counts_itself else {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    output = model(**inputs, **options, **{cache_argument(model): cache}, use_cache=True, logits_to_keep=1)
    positions = mask.sum(1, keepdim=True) + (model.base_model.rope_deltas if counts_itself else 0)
    kept = [each for layer in cache.layers for each in (layer.keys, layer.values)]
    return Prefill(kept, mask, output.logits[:, -1], positions)


class Ancestry:
    """Which entries of its row's cache each beam sees."""

    def __init__(self, mask: Tensor, beams: int, steps: int) -> None:
        self.prompt, self.beams = mask.shape[1], beams
        self.seen = functional.pad(mask.bool(), (0, steps * beams))[:, None].repeat(1, beams, 1)
        self.own = torch.arange(beams, device=mask.device)

    def enter(self, step: int | Tensor) -> Tensor:
        """Each beam sees its own token of this step. Returns those tokens' entries."""
        entries = self.prompt + step * self.beams + self.own
        self.seen.scatter_(2, entries[:, None].expand(len(self.seen), -1, 1), True)
        return entries

    def span(self, step: int) -> int:
        return self.prompt + (step + 1) * self.beams

    def visible(self, span: int, window: int | None = None) -> Tensor:
        """(rows, 1, beams, span). A window holds that many of the last entries that a beam sees."""
        seen = self.seen[:, None, :, :span]
        return seen & (seen.sum(-1, keepdim=True) - seen.cumsum(-1) < window) if window else seen

    def follow(self, parents: Tensor, rows: Tensor | slice = slice(None)) -> None:
        self.seen[rows] = self.seen[rows].take_along_dim(parents[..., None], 1)


class SharedPromptStepper:
    """A `Stepper`. A chat model may have several end tokens. They act as one, the first."""

    start = NO_START

    def __init__(
        self, decoder: Any, head: nn.Module, read: Callable[[], Prefill], ends: Sequence[int]
    ) -> None:
        self.decoder, self.head, self.read, self.ends, self.end = (
            decoder,
            head,
            read,
            [*dict.fromkeys(ends)],
            ends[0],
        )
        self.device = decoder.get_input_embeddings().weight.device

    @torch.no_grad()
    def begin(self, beams: int, steps: int) -> int:
        self.cache, mask, self.first, self.positions = self.read()
        # The last token that is written is never read.
        self.ancestry, self.written = Ancestry(mask, beams, steps - 1), 0
        for place, each in enumerate(self.cache):
            self.cache[place] = functional.pad(each, (0, 0, 0, (steps - 1) * beams)).contiguous()
        self.products = Products([*self.decoder.modules(), self.head], len(mask) * beams)
        return len(mask)

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        logits = self._next(tokens) if self.written else self.first[:, None].repeat(1, tokens.shape[1], 1)
        self.written += 1
        return merge_ends(logits, self.ends)

    def _next(self, tokens: Tensor) -> Tensor:
        return self._logits(tokens, self.written - 1, self.ancestry.span(self.written - 1))

    def _logits(self, tokens: Tensor, step: int | Tensor, span: int) -> Tensor:
        entries, biases = self.ancestry.enter(step), {}

        def attend(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, **options: Any
        ) -> Tensor:
            (rows, heads, beams, _), shared = queries.shape, keys.shape[1]
            keys, values = (
                kept.index_copy_(2, entries, new)[:, :, :span]
                for kept, new in zip(self.cache[2 * layer : 2 * layer + 2], (keys, values), strict=True)
            )
            if window not in biases:
                visible = self.ancestry.visible(span, window).repeat(1, 1, heads // shared, 1)
                biases[window] = bias_of(visible, queries.dtype)
            # Heads that share their keys are more queries of one head, so the cache is not copied for each.
            queries = queries.reshape(rows, shared, -1, queries.shape[-1])
            mixed = functional.scaled_dot_product_attention(queries, keys, values, biases[window], **options)
            return mixed.reshape(rows, heads, beams, -1).transpose(1, 2)

        positions = (self.positions + step).expand_as(tokens)
        with own_attention(self.decoder), self.products.in_place():
            output = self.decoder(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)
            return self.head(output.last_hidden_state)

    def follow(self, parents: Tensor) -> None:
        self.ancestry.follow(parents)

    def keep(self, rows: Tensor) -> None:
        moved = (rows != torch.arange(len(rows), device=self.device)).nonzero()[:, 0]
        for place, each in enumerate(self.cache):
            each[moved] = each[rows[moved]]
            self.cache[place] = each[: len(rows)]
        self.ancestry.seen, self.positions = self.ancestry.seen[rows], self.positions[rows]
