"""Lets a user's function choose the beams. It runs on the host at every token, so it is slower than DMMCS."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.beam import Guide


class Candidates(NamedTuple):
    """The best continuations of some rows that are at the same step."""

    rows: Tensor
    """(rows,) each row's place in the batch."""
    tokens: Tensor
    """(rows, candidates, length) without the start token."""
    scores: Tensor
    """(rows, candidates) summed log-probabilities."""


Rescorer = Callable[[Candidates], Tensor]
"""Gives the scores by which candidates are ranked. They are not carried into the next step."""


class Rescoring(Guide):
    """Shows the function those candidates that a plain beam search would choose among."""

    def __init__(self, rescore: Rescorer) -> None:
        self.rescore = rescore

    def begin(self, beams: int, device: torch.device) -> None:
        self.empty = torch.zeros(beams, 0, dtype=torch.long, device=device)
        self.written: dict[int, Tensor] = {}

    def rank(self, rows: Tensor, parents: Tensor, tokens: Tensor, totals: Tensor, norms: Tensor) -> Tensor:
        self.grown = [
            torch.cat([self.written.get(row, self.empty)[own], last[:, None]], 1)
            for row, own, last in zip(rows.tolist(), parents, tokens, strict=True)
        ]
        scores, best = totals.topk(min(2 * len(self.empty), totals.shape[1]))
        ranks = torch.full_like(totals, -torch.inf)
        for length in sorted({each.shape[1] for each in self.grown}):
            alike = [place for place, each in enumerate(self.grown) if each.shape[1] == length]
            shown = torch.stack([self.grown[place][best[place]] for place in alike])
            given = self.rescore(Candidates(rows[alike], shown, scores[alike]))
            ranks[alike] = ranks[alike].scatter(1, best[alike], given.to(ranks))
        return ranks

    def follow(self, rows: Tensor, chosen: Tensor) -> None:
        for row, grown, own in zip(rows.tolist(), self.grown, chosen, strict=True):
            self.written[row] = grown[own]
