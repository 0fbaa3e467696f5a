"""One pass of a decoder over prompts, and over any answers to them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from raycap.decoding.decoder_only.attention import Attend
from raycap.decoding.decoder_only.tree import Tree
from raycap.decoding.decoder_only.unmasked import attention_for


class Prompts(NamedTuple):
    """Embedded prompts, padded on either side."""

    states: Tensor
    mask: Tensor
    positions: Tensor | None = None
    """(rows, length, 3), for a model that places an image's tokens in time, height and width."""
    images: Tensor | None = None
    """(rows, length): the number of the image that each token stands for, and 0 for text."""
    deep: Tensor | None = None
    """(image tokens, layers, width): what Qwen3-VL adds to the image's tokens after its first layers."""

    def part(self, start: int, stop: int) -> "Prompts":
        *by_row, deep = self
        if deep is not None and self.images is not None:
            deep = deep[int((self.images[:start] > 0).sum()) : int((self.images[:stop] > 0).sum())]
        parts: list[Any] = [each if each is None else each[start:stop] for each in by_row]
        return Prompts(*parts)._replace(deep=deep)

    def places(self) -> Tensor:
        """The positions, with one or three axes."""
        return (self.mask.cumsum(1) - 1)[..., None] if self.positions is None else self.positions

    def next_positions(self) -> Tensor:
        return (self.places().amax(2) * self.mask).amax(1, keepdim=True) + 1


def tree_of(decoder: Any, prompts: Prompts, labelled: Tensor | None = None) -> Tree:
    both_ways = decoder.config.model_type == "gemma3_text"
    return Tree(prompts.mask, labelled, prompts.images if both_ways else None)


def label_states(decoder: Any, prompts: Prompts, labels: Tensor, labelled: Tensor) -> Tensor:
    """(real labels, width): the states that predict them. The decoder must be on raycap's attention."""
    tree = tree_of(decoder, prompts, labelled)
    attend = attention_for(tree, len(labels) // tree.rows)
    return states_of(decoder, prompts, tree, labels[:, :-1].clamp(min=0), attend)


def states_of(decoder: Any, prompts: Prompts, tree: Tree, read: Tensor, attend: Attend) -> Tensor:
    places, answers = prompts.places(), decoder.get_input_embeddings()(read.reshape(tree.offsets.shape))
    later = (prompts.next_positions() + tree.offsets)[..., None].expand(-1, -1, places.shape[2])
    positions, more = tree.listed(places, later).T, {}
    if prompts.deep is not None and prompts.images is not None:
        is_image = tree.listed(prompts.images, torch.zeros_like(tree.offsets)) > 0
        more = {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": prompts.deep.unbind(1)}
    hidden = decoder(
        inputs_embeds=tree.listed(prompts.states, answers)[None],
        position_ids=positions if len(positions) == 1 else positions[:, None],
        use_cache=False,
        attend=attend,
        **more,
    ).last_hidden_state
    return hidden[0, tree.sources]
