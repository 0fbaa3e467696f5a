"""Ranks a beam search's candidates by language score and by distance from the tags' medians."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.captions.dmmcs.statistics import Statistics
from raycap.captions.dmmcs.words import NO_WORD, Speller
from raycap.decoding.beam import Guide

# The ranges that the method's authors scale by: 20 for the language score, and 1.5 for the penalty.
PENALTY_SCALE = 20 / 1.5


class Dmmcs:
    """Makes each batch's guide. It serves one tokenizer, and any alpha."""

    def __init__(self, statistics: Statistics, tokenizer: Any) -> None:
        self.statistics = statistics
        self.speller = Speller(tokenizer, {word: row for row, word in enumerate(statistics.words, 1)})
        self.tag_rows = {tag: row for row, tag in enumerate(statistics.tags)}
        # Row 0 stands for no word, and for no tag.
        self.words, self.tags = (
            torch.tensor(np.pad(each, ((1, 0), (0, 0))))
            for each in (statistics.word_vectors, statistics.tag_vectors)
        )
        self.medians = torch.tensor(np.pad(statistics.medians, (1, 0)))

    def guide(self, tags: Sequence[Sequence[str]], alpha: float) -> Guide:
        known = [sorted({self.tag_rows[tag] + 1 for tag in own if tag in self.tag_rows}) for own in tags]
        most = max(1, *map(len, known))
        return _Guide(self, torch.tensor([own + [0] * (most - len(own)) for own in known]), alpha)


class _Guide(Guide):
    """Each beam keeps, for each tag, its highest cosine with a closed word.

    The last word may still grow. It counts while it is a known word, but never enters that maximum.
    """

    def __init__(self, shared: Dmmcs, tags: Tensor, alpha: float) -> None:
        self.speller, self.words, self.alpha = shared.speller, shared.words, alpha
        self.tags, self.medians = shared.tags[tags].transpose(1, 2), shared.medians[tags][:, None]
        self.counts = (tags > 0).sum(1, keepdim=True).clamp(min=1)

    def begin(self, beams: int) -> None:
        rows, _, tags = self.tags.shape
        self.highest, self.letters = torch.zeros(rows, beams, tags), [[""] * beams for _ in range(rows)]

    def rank(self, parents: Tensor, tokens: Tensor, totals: Tensor, norm: float) -> Tensor:
        parents, add = parents.cpu(), self.speller.add
        moves = [
            [add(letters[parent], token) for parent, token in zip(own_parents, own_tokens, strict=True)]
            for letters, own_parents, own_tokens in zip(
                self.letters, parents.tolist(), tokens.tolist(), strict=True
            )
        ]
        self.letters = [[move[0] for move in row] for row in moves]
        self.highest = self.highest.take_along_dim(parents[..., None], 1)
        for place in range(max(len(move[2]) for row in moves for move in row)):
            closed = [[move[2][place] if place < len(move[2]) else NO_WORD for move in row] for row in moves]
            self.highest = self.highest.maximum(self._cosines(closed))
        highest = self.highest.maximum(self._cosines([[move[1] for move in row] for row in moves]))
        penalty = ((highest - self.medians).square().sum(-1) / self.counts).to(totals.device)
        return (1 - self.alpha) * totals - self.alpha * PENALTY_SCALE * norm * penalty

    def _cosines(self, words: list[list[int]]) -> Tensor:
        return self.words[torch.tensor(words)] @ self.tags

    def follow(self, chosen: Tensor) -> None:
        chosen = chosen.cpu()
        self.highest = self.highest.take_along_dim(chosen[..., None], 1)
        self.letters = [
            [row[place] for place in own] for row, own in zip(self.letters, chosen.tolist(), strict=True)
        ]

    def keep(self, rows: Tensor) -> None:
        kept = rows.tolist()
        self.letters = [self.letters[row] for row in kept]
        self.highest, self.tags = self.highest[kept], self.tags[kept]
        self.medians, self.counts = self.medians[kept], self.counts[kept]
