"""A cache that is allocated once, with a slot for each prompt and all its beams.

A row's beams are the few tokens of one sequence. Their keys are appended side by side and never move:
when a beam goes on from another, only its mask changes.
"""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import functional

from raycap.decoding.cuda_graphs import Step
from raycap.decoding.decoder_only.prefill import Prefill


class Ancestry:
    """Which entries of its row's cache each beam sees."""

    def __init__(self, mask: Tensor, beams: int, room: int) -> None:
        """`room` is the number of entries after the prompt's."""
        self.prompt, self.beams = mask.shape[1], beams
        self.seen = functional.pad(mask.bool(), (0, room))[:, None].repeat(1, beams, 1)
        self.numbers = torch.arange(beams, device=mask.device)
        self.own = self.numbers[:, None] == self.numbers

    def enter(self, steps: int | Tensor, rows: int | None = None) -> Tensor:
        """Each beam of the first rows sees its own token of its row's step. Returns those tokens' entries."""
        seen = self.seen[:rows]
        entries = (self.prompt + steps * self.beams + self.numbers).expand(len(seen), -1)
        seen.scatter_(2, entries[:, None].expand(-1, self.beams, -1), self.own.expand(len(seen), -1, -1))
        return entries

    def span(self, step: int) -> int:
        return self.prompt + (step + 1) * self.beams

    def visible(self, span: int, window: int | None = None, rows: int | None = None) -> Tensor:
        """(rows, 1, beams, span). A window holds that many of the last entries that a beam sees."""
        seen = self.seen[:rows, None, :, :span]
        if not window or window >= span:
            return seen
        return seen & (seen.sum(-1, keepdim=True) - seen.cumsum(-1) < window)

    def follow(self, parents: Tensor, rows: Tensor | slice = slice(None)) -> None:
        self.seen[rows] = self.seen[rows].take_along_dim(parents[..., None], 1)


class Slots:
    """All that a recorded step reads and writes, but for the weights, and the steps recorded so far."""

    def __init__(self, key: Hashable, count: int, prompt: int, beams: int, room: int, like: Tensor) -> None:
        """`like` is the word table."""
        self.key, self.count, self.prompt, self.length, self.searches = key, count, prompt, prompt + room, 0
        self.ancestry = Ancestry(torch.zeros(count, prompt, device=like.device), beams, room)
        self.cache: dict[tuple[int, int], Tensor] = {}
        """By layer, the keys and then the values: (slots, heads, length, width)."""
        self.tokens = torch.zeros(count, beams, dtype=torch.long, device=like.device)
        self.steps = self.tokens.new_zeros(count, 1)
        """The step whose token a slot reads next. It is -1 until the first token has been chosen."""
        self.positions = self.tokens.new_zeros(count, 1)
        self.states = like.new_zeros(count, beams, like.shape[1])
        self.replays: dict[int, Step | None] = {}
        """By the number of slots that they compute."""

    def store(self, slots: Tensor, layer: int, *halves: Tensor) -> None:
        for half, new in enumerate(halves):
            if (layer, half) not in self.cache:
                self.cache[layer, half] = new.new_zeros(self.count, new.shape[1], self.length, new.shape[3])
            read, rest = self.cache[layer, half].tensor_split([new.shape[2]], 2)
            read.index_copy_(0, slots, new)
            rest.index_fill_(0, slots, 0)  # A mask would not hide a NaN that the slot's last row left.

    def open(self, slots: Tensor, read: Prefill) -> None:
        seen = functional.pad(read.mask.bool(), (0, self.length - read.mask.shape[1]))
        self.ancestry.seen[slots], self.positions[slots] = seen[:, None], read.positions.long()
        self.steps.index_fill_(0, slots, -1)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for each in (*self.cache.values(), self.ancestry.seen, self.steps, self.positions):
            each[targets] = each[sources]
