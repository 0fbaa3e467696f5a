"""The pass over prompts that fills a decoder's cache."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from transformers import DynamicCache

from raycap.decoding.cached import cache_argument
from raycap.decoding.decoder_only.attention import own_attention
from raycap.decoding.decoder_only.passes import Prompts, states_of, tree_of

Store = Callable[[int, Tensor, Tensor], None]
"""Takes a layer's number, and its keys and values: (rows, heads, length, width)."""


class Prefill(NamedTuple):
    mask: Tensor
    """(rows, length): which of the stored keys are real."""
    states: Tensor
    """(rows, width), from which the output layer gives the first token."""
    positions: Tensor
    """(rows, 1), of the first token."""


class Reader(Protocol):
    rows: int
    length: int
    """No prompt leaves more keys than this."""
    is_divisible: bool
    """Whether it can read some of its rows alone."""

    def read(self, start: int, stop: int, store: Store) -> Prefill: ...


class Embedded:
    """Reads prompts that are embedded already, with no padding."""

    is_divisible = True

    def __init__(self, decoder: Any, prompts: Prompts) -> None:
        self.decoder, self.prompts = decoder, prompts
        self.rows, self.length = len(prompts.mask), int(prompts.mask.sum(1).max())

    def read(self, start: int, stop: int, store: Store) -> Prefill:
        prompts = self.prompts.part(start, stop)
        tree = tree_of(self.decoder, prompts)

        def attend(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, *more: Any, **options: Any
        ) -> Tensor:
            store(layer, tree.by_row(keys), tree.by_row(values))
            return tree.attend(layer, queries, keys, values, *more, **options)

        with own_attention(self.decoder):
            states = states_of(self.decoder, prompts, tree, tree.offsets, attend)
        return Prefill(tree.branches == 0, states, prompts.next_positions())


class ThroughModel:
    """Reads by a whole model's own forward pass, which takes images too. Prompts are padded on the left."""

    is_divisible = False

    def __init__(self, model: Any, inputs: Mapping[str, Any]) -> None:
        self.model, self.inputs = model.base_model, inputs
        self.rows, self.length = inputs["attention_mask"].shape

    def read(self, start: int, stop: int, store: Store) -> Prefill:
        # A cache that is not told the model's config keeps what lies outside a sliding window.
        model, mask, cache = self.model, self.inputs["attention_mask"], DynamicCache()
        # A model with positions in several dimensions, such as Qwen-VL, counts them itself.
        counts_itself = hasattr(model, "get_rope_index")
        options = {} if counts_itself else {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        output = model(**self.inputs, **options, **{cache_argument(model): cache}, use_cache=True)
        for number in range(len(cache.layers)):
            layer: Any = cache.layers.pop(0)  # Its memory is free for the next layer's copy.
            store(number, layer.keys, layer.values)
        positions = mask.sum(1, keepdim=True) + (model.rope_deltas if counts_itself else 0)
        return Prefill(mask, output.last_hidden_state[:, -1], positions)
