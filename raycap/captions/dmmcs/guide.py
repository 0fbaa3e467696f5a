"""Ranks a beam search's candidates by language score and by distance from the tags' medians."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.captions.dmmcs.spelling import Speller
from raycap.captions.dmmcs.statistics import Statistics
from raycap.decoding.beam import Guide

# The ranges that the method's authors scale by: 20 for the language score, and 1.5 for the penalty.
PENALTY_SCALE = 20 / 1.5


class Dmmcs:
    """Makes each batch's guide. It serves one tokenizer, and any alpha."""

    def __init__(self, statistics: Statistics, tokenizer: Any) -> None:
        self.speller = Speller.of(tokenizer, statistics.words)
        self.tag_rows = {tag: row for row, tag in enumerate(statistics.tags, 1)}
        # Row 0 stands for no word, and for no tag.
        self.words, self.tags = (
            torch.tensor(np.pad(each, ((1, 0), (0, 0))))
            for each in (statistics.word_vectors, statistics.tag_vectors)
        )
        self.medians = torch.tensor(np.pad(statistics.medians, (1, 0)))

    def rows_of(self, tags: Sequence[Sequence[str]]) -> Tensor:
        """Each image's known tags, padded with 0."""
        known = [sorted({self.tag_rows[tag] for tag in own if tag in self.tag_rows}) for own in tags]
        most = max(1, *map(len, known))
        return torch.tensor([own + [0] * (most - len(own)) for own in known])

    def guide(self, tags: Sequence[Sequence[str]], alpha: float) -> Guide:
        return _Guide(self, self.rows_of(tags), alpha)


class _Guide(Guide):
    """Each beam keeps, for each tag, its highest cosine with a closed word.

    The last word may still grow. It counts while it is a known word, but never enters that maximum.
    """

    def __init__(self, shared: Dmmcs, tags: Tensor, alpha: float) -> None:
        self.shared, self.rows, self.alpha = shared, tags, alpha

    def begin(self, beams: int, device: torch.device) -> None:
        shared, rows = self.shared, self.rows
        # The large tables stay on the device for the next batch.
        shared.words, shared.speller = (
            shared.words.to(device),
            Speller(*(t.to(device) for t in shared.speller)),
        )
        self.tags, self.medians = shared.tags[rows].mT.to(device), shared.medians[rows][:, None].to(device)
        self.counts = (rows > 0).sum(1, keepdim=True).clamp(min=1).to(device)
        self.highest = torch.zeros(len(rows), beams, rows.shape[1], device=device)
        self.letters = torch.zeros(len(rows), beams, dtype=torch.long, device=device)

    def rank(self, rows: Tensor, parents: Tensor, tokens: Tensor, totals: Tensor, norms: Tensor) -> Tensor:
        letters, words = self.shared.speller.add(self.letters[rows].gather(1, parents), tokens)
        cosines = (self.shared.words[words.flatten(1)] @ self.tags[rows]).unflatten(1, words.shape[1:])
        highest = self.highest[rows].take_along_dim(parents[..., None], 1).maximum(cosines[:, :, :-1].amax(2))
        self.ranked = letters, highest
        penalty = (highest.maximum(cosines[:, :, -1]) - self.medians[rows]).square().sum(-1) / self.counts[
            rows
        ]
        return (1 - self.alpha) * totals - self.alpha * PENALTY_SCALE * norms * penalty

    def follow(self, rows: Tensor, chosen: Tensor) -> None:
        letters, highest = self.ranked
        self.letters[rows] = letters.gather(1, chosen)
        self.highest[rows] = highest.take_along_dim(chosen[..., None], 1)
