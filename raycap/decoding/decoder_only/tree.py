"""Lays out prompts and their answers for one pass, in which a prompt is read once for all its answers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raycap.decoding.decoder_only.attention import bias_of


class Tree:
    """A row holds a prompt and then its answers. An answer sees the prompt and itself, but no other answer.

    Layers take the real tokens of all rows as one list, so they spend nothing on padding. Only attention
    needs rows.
    """

    def __init__(self, mask: Tensor, labelled: Tensor | None = None, blocks: Tensor | None = None) -> None:
        """`labelled` (answers, length) marks the real labels. A prompt's answers follow each other.

        Prompt tokens with the same positive number in `blocks` see each other both ways.
        """
        rows, mask = len(mask), mask.bool()
        labelled = (mask[:, :1] | True if labelled is None else labelled).unflatten(0, (rows, -1))
        # An answer's last token is only predicted, and never read.
        read = labelled[..., 1:]
        self.real = torch.cat([mask, read.flatten(1)], 1)
        self.offsets = torch.arange(read.shape[2], device=mask.device).repeat(rows, read.shape[1])
        """How far into its answer each token is."""
        numbers = torch.arange(1, read.shape[1] + 1, device=mask.device)[:, None].expand_as(read).flatten(1)
        self.rows, self.width = rows, int(self.real.sum(1).max())
        starts = torch.arange(rows, device=mask.device)[:, None] * self.width
        self.slots = (starts + self.real.cumsum(1) - 1)[self.real]
        self.places = self.padded(self.listed(mask.cumsum(1) - 1, mask.sum(1, keepdim=True) + self.offsets))
        self.branches = self.padded(self.listed(torch.ones_like(mask).long(), numbers + 1)) - 1
        """0 in the prompt, an answer's number in that answer, and -1 in padding."""
        self.blocks = None if blocks is None else self.padded(self.listed(blocks, torch.zeros_like(numbers)))

        order = self.real.flatten().cumsum(0).view(rows, -1) - 1
        ends = order[:, mask.shape[1] - 1, None, None].expand(-1, read.shape[1], 1)
        self.sources = torch.cat([ends, order[:, mask.shape[1] :].view(read.shape)], 2)[labelled]
        """For each real label, the listed token that predicts it."""
        self._biases: dict[int | None, Tensor] = {}

    def listed(self, prompts: Tensor, answers: Tensor) -> Tensor:
        """The real tokens' values. Both have a row for each prompt."""
        return torch.cat([prompts, answers], 1)[self.real]

    def padded(self, listed: Tensor) -> Tensor:
        blank = listed.new_zeros(self.rows * self.width, *listed.shape[1:])
        return blank.index_copy(0, self.slots, listed).unflatten(0, (self.rows, self.width))

    def unpadded(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.slots)

    def bias(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        """(rows, 1, queries, keys), to add to the attention scores."""
        if window not in self._biases:
            behind = self.places[..., None] - self.places[:, None]
            visible = behind >= 0
            if self.blocks is not None:
                visible |= (self.blocks[..., None] == self.blocks[:, None]) & (self.blocks[..., None] > 0)
            visible &= (self.branches[:, None] == 0) | (self.branches[..., None] == self.branches[:, None])
            self._biases[window] = bias_of(visible & (behind < window) if window else visible, dtype)[:, None]
        return self._biases[window]

    def by_row(self, listed: Tensor) -> Tensor:
        """From (1, heads, tokens, width) to (rows, heads, slots, width)."""
        return self.padded(listed[0].transpose(0, 1)).transpose(1, 2)

    def attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, **options: Any
    ) -> Tensor:
        groups = queries.shape[1] // keys.shape[1]
        keys, values = (self.by_row(each).repeat_interleave(groups, 1) for each in (keys, values))
        bias = self.bias(queries.dtype, window)
        mixed = functional.scaled_dot_product_attention(self.by_row(queries), keys, values, bias, **options)
        return self.unpadded(mixed.transpose(1, 2))[None]
