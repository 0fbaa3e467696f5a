"""A tree's attention with no mask, which lets a GPU use its flash kernels and skip the hidden half."""

import logging
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raycap.decoding.decoder_only.attention import Attend
from raycap.decoding.decoder_only.tree import Tree
from raycap.models.fusing import require_close


def attention_for(tree: Tree, answers: int) -> Attend:
    """`answers` is how many each prompt has."""
    return (
        Unmasked(tree, answers).attend
        if is_faster(tree.slots) and Unmasked.is_sound is not False
        else tree.attend
    )


def is_faster(like: Tensor) -> bool:
    return like.is_cuda


class Unmasked:
    """Each answer, after its prompt, is a causal sequence. Only attention sees the prompt more than once.

    An image whose tokens see each other both ways gets a second call, for its own queries. A window that is
    shorter than a sequence, or images that lie differently from row to row, need the tree's mask.
    """

    is_sound: bool | None = None
    """Whether this process's first result was the mask's."""

    def __init__(self, tree: Tree, answers: int) -> None:
        places, branches = tree.unpadded(tree.places), tree.unpadded(tree.branches)
        self.tree, self.length = tree, int(places.max()) + 1
        self.homes = (tree.slots // tree.width * answers + (branches - 1).clamp(min=0)) * self.length + places
        """Where each listed token lies in the sequences. For a prompt's, that is in the first."""
        # Padding repeats the first token. It is on the right, where no real token sees it.
        own = places.new_zeros(tree.rows, answers, self.length)
        own.view(-1)[self.homes] = torch.arange(len(places), device=places.device)
        self.tokens = own[:, :1].where((tree.branches == 0)[:, None, : self.length], own).flatten()
        self.images = _images(tree.blocks)

    def attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, **options: Any
    ) -> Tensor:
        given = queries, keys, values
        if self.images is None or (window and window < self.length) or options.get("dropout_p"):
            return self.tree.attend(layer, *given, window, **options)
        if Unmasked.is_sound is None:
            Unmasked.is_sound = self._agrees(layer, given, options)
        return (
            self._mixed(given, options)
            if Unmasked.is_sound
            else self.tree.attend(layer, *given, window, **options)
        )

    @torch.no_grad()
    def _agrees(self, layer: int, given: tuple[Tensor, Tensor, Tensor], options: dict[str, Any]) -> bool:
        try:
            require_close([self._mixed(given, options)], [self.tree.attend(layer, *given, None, **options)])
        except torch.OutOfMemoryError:
            raise
        except (ArithmeticError, RuntimeError) as error:
            logging.getLogger(__name__).warning(
                f"Training with a mask in attention, which is slower: {error}"
            )
            return False
        return True

    def _mixed(self, given: tuple[Tensor, Tensor, Tensor], options: dict[str, Any]) -> Tensor:
        queries, keys, values = (
            each[0].transpose(0, 1).index_select(0, self.tokens).unflatten(0, (-1, self.length))
            for each in given
        )
        keys, values = (
            each.repeat_interleave(queries.shape[2] // each.shape[2], 2) for each in (keys, values)
        )

        def attended(start: int, stop: int, is_causal: bool) -> Tensor:
            asked, seen, told = (
                each.transpose(1, 2) for each in (queries[:, start:stop], keys[:, :stop], values[:, :stop])
            )
            mixed = functional.scaled_dot_product_attention(asked, seen, told, is_causal=is_causal, **options)
            return mixed.transpose(1, 2)

        mixed = attended(0, self.length, True)
        for start, stop in self.images or ():
            mixed = torch.cat([mixed[:, :start], attended(start, stop, False), mixed[:, stop:]], 1)
        return mixed.flatten(0, 1).index_select(0, self.homes)[None]


def _images(blocks: Tensor | None) -> list[tuple[int, int]] | None:
    """Where each starts and stops. None unless all rows have them there, each in one piece."""
    if blocks is None:
        return []
    first, *others = blocks.tolist()
    spans, start = [], 0
    for number, run in groupby(first):
        stop = start + len(list(run))
        spans += [(start, stop)] * (number > 0)
        start = stop
    is_plain = all(row == first for row in others) and len(spans) == len(set(first) - {0})
    return spans if is_plain else None
