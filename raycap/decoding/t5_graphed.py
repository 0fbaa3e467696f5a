"""T5's decoding step as CUDA graphs. Kernel by kernel, the host launches it slower than a GPU runs it.

A graph has fixed shapes and addresses. So a model keeps its buffers from batch to batch, with a graph for
each of a few numbers of rows and of steps, and every step replays the smallest graph that holds it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.decoding.checked_attention import CheckedAttention
from raycap.decoding.cuda_graphs import Step, cuda_graph, kept_buffers, recorded, rounded_up
from raycap.decoding.stepper import sent
from raycap.decoding.t5 import T5Stepper
from raycap.decoding.t5_layers import by_head
from raycap.models.packed_linear import Products

# With fewer sequences than this, a step takes as long as reading the weights does.
_FEWEST_SEQUENCES = 32

_Key = tuple[tuple[int, int, bool], list[int]]
"""The kind of search, and the weights' addresses."""

ATTENTION = CheckedAttention()


class _Buffers:
    """All that a recorded step reads and writes, but for the weights, and the steps recorded so far."""

    def __init__(self, stepper: T5Stepper, key: _Key, rows: int, length: int, beams: int, steps: int):
        model, like, heads, width = stepper.model, stepper.encoded, stepper.heads, stepper.width
        self.key, self.rows, self.length, self.searches = key, rows, length, 0
        halves = 2 * len(model.decoder.block)
        self.memory = like.new_empty(halves, rows, heads, length, width)
        self.cache = like.new_empty(halves, rows, heads, steps * beams, width)
        self.padding = like.new_empty(rows, 1, 1, length)
        self.ancestry = like.new_empty(rows, beams, steps, beams)
        self.own = like.new_full((beams, beams), -torch.inf).fill_diagonal_(0)
        self.bias = like.new_empty(heads, steps, steps)
        self.beams = torch.arange(beams, device=like.device)
        self.tokens, self.now = self.beams.new_zeros(rows, beams), self.beams.new_zeros(1)
        self.logits = like.new_empty(rows, beams, model.lm_head.out_features, dtype=torch.float32)
        self.replays: dict[tuple[int, int], Step | None] = {}


class GraphedT5Stepper(T5Stepper):
    """A row that has ended keeps its place until a smaller graph holds the rest.

    A model runs one search at a time, because its searches share their buffers.
    """

    def __init__(
        self, model: Any, encoded: Tensor, mask: Tensor, record: Callable[[Step], Step | None] = cuda_graph
    ) -> None:
        super().__init__(model, encoded, mask)
        self.record, self.product = record, Products([], 0)

    def begin(self, beams: int, steps: int) -> int:
        (rows, length, _), blocks, steps = self.encoded.shape, self.model.decoder.block, rounded_up(steps)
        self.buffers = held = self._buffers(rows, rounded_up(length), beams, steps)
        held.searches += 1
        for each in (held.memory, held.cache, held.padding, held.now):
            each.zero_()  # A mask does not hide a NaN.
        held.ancestry.fill_(-torch.inf)
        held.padding[..., length:], held.padding[:rows, ..., :length] = -torch.inf, self.padding
        held.bias.copy_(blocks[0].layer[0].SelfAttention.compute_bias(steps, steps)[0])
        crossing = (block.layer[1].EncDecAttention for block in blocks)
        for memory, project in zip(held.memory, (p for a in crossing for p in (a.k, a.v)), strict=True):
            memory[:rows, :, :length] = by_head(project(self.encoded), self.heads)
        self.live, self.position = torch.arange(rows, device=self.device), 0
        self._narrow(self._fitting(rows))
        return rows

    def _buffers(self, rows: int, length: int, beams: int, steps: int) -> _Buffers:
        # Training changes weights in place, which a graph follows. ZeRO 3 moves them, which it does not.
        weights = (*self.model.decoder.parameters(), *self.model.lm_head.parameters())
        key = (beams, steps, torch.is_inference_mode_enabled()), [each.data_ptr() for each in weights]
        # Mixer can take turns between two searches, so a model keeps the buffers of its last two kinds.
        kept: list[_Buffers] = kept_buffers.setdefault(self.model, [])
        sizes = [(each.rows, each.length) for each in kept if each.key == key]
        grown = (max(sizes[0][0], rows), max(sizes[0][1], length)) if sizes else (rows, length)
        if grown not in sizes:
            kept[:] = [each for each in kept if each.key != key and each.key[1] == key[1]][-1:]
            kept.append(_Buffers(self, key, *grown, beams, steps))
        return next(each for each in kept if each.key == key)

    @property
    def _recurs(self) -> bool:
        """Smaller graphs repay their recording only in buffers that serve again and again."""
        return self.buffers.searches > 1

    def _fitting(self, rows: int) -> int:
        """The rows of the smallest graph that holds this many. Each size is half the one before."""
        size, least = self.buffers.rows, max(rows, _FEWEST_SEQUENCES / len(self.buffers.beams))
        while self._recurs and least <= math.ceil(size / 2) < size:
            size = math.ceil(size / 2)
        return size

    def _narrow(self, rows: int) -> None:
        held = self.buffers
        self.cache, self.memory = list(held.cache[:, :rows]), list(held.memory[:, :rows])
        self.ancestry, self.padding = held.ancestry[:rows], held.padding[:rows]

    def step(self, tokens: Tensor) -> Tensor:
        held, self.position = self.buffers, self.position + 1
        span = rounded_up(self.position) if self._recurs else held.bias.shape[-1]
        held.tokens[self.live] = tokens
        step = partial(self._fixed_step, span)
        if (shape := (len(self.ancestry), span)) not in held.replays:
            held.replays[shape] = recorded(self.record, step, held.logits[: len(self.ancestry)])
        (held.replays[shape] or step)()
        held.now += 1
        return held.logits[self.live]

    def _fixed_step(self, span: int) -> None:
        """It takes its position from a tensor, and running it twice changes nothing."""
        held, (rows, beams, *_) = self.buffers, self.ancestry.shape
        self.ancestry.index_copy_(2, held.now, held.own[:, None].expand(rows, -1, -1, -1))
        bias = held.bias.index_select(1, held.now)[None, :, :, :span, None]
        visible = (self.ancestry[:, None, :, :span] + bias).flatten(-2)
        held.logits[:rows] = self._logits(held.tokens[:rows], visible, held.now * beams + held.beams)

    def _mixed(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return ATTENTION(queries, keys, values, mask, 1.0)

    def follow(self, parents: Tensor) -> None:
        self.ancestry[self.live] = self.ancestry[self.live].take_along_dim(parents[..., None, None], 1)

    def keep(self, rows: np.ndarray) -> None:
        self.live, count = self.live[sent(rows, self.device)], len(rows)
        if (size := self._fitting(count)) == len(self.ancestry):
            return
        held = self.buffers
        # A layer at a time, so that the copy on the way is small.
        filled = held.cache[..., : self.position * len(held.beams), :]
        for each in (*filled, *held.memory, held.ancestry, held.padding):
            each[:count] = each[self.live]
        self.live = torch.arange(count, device=self.device)
        self._narrow(size)
