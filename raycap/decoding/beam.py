"""Batched beam search, token for token that of transformers' `generate`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.rules import apply_rules
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import Hypothesis, Stepper, survivors


class Candidates(NamedTuple):
    """One step's best continuations, for the rows still being decoded."""

    rows: Tensor
    """(rows,) each row's place in the original batch."""
    tokens: Tensor
    """(rows, candidates, length) without the start token."""
    scores: Tensor
    """(rows, candidates) summed log-probabilities."""


Rescorer = Callable[[Candidates], Tensor]
"""Gives the scores by which candidates are ranked. They are not carried into the next step."""


def beam_search(
    decoder: Stepper, settings: Decoding, rescore: Rescorer | None = None
) -> list[list[Hypothesis]]:
    """The best `settings.candidates` sequences for each row, best first."""
    beams, limit, device = settings.beams, settings.max_tokens, decoder.device
    count = decoder.begin(beams, limit)
    rows = torch.arange(count, device=device)
    history = torch.full((count, beams, 1), decoder.start, device=device)
    scores = torch.full((count, beams), -torch.inf, device=device)
    scores[:, 0] = 0
    finished = _Finished(count, beams, limit, device)

    for length in range(1, limit + 1):
        log_probs = decoder.step(history[..., -1]).float().log_softmax(-1)
        apply_rules(log_probs, history, settings, decoder.end)
        # At most one continuation of each beam ends, so twice the beams always leave enough to go on.
        totals, parents, tokens = _best_continuations(log_probs, scores, 2 * beams)
        grown = torch.cat([history.take_along_dim(parents[..., None], 1), tokens[..., None]], -1)
        ranks = totals
        if rescore is not None:
            ranks = rescore(Candidates(rows, grown[..., 1:], totals)).masked_fill(totals.isinf(), -torch.inf)
            ranks, order = ranks.sort(dim=1, descending=True, stable=True)
            totals, parents = totals.gather(1, order), parents.gather(1, order)
            grown = grown.take_along_dim(order[..., None], 1)

        ends = (grown[..., -1] == decoder.end) | (length == limit)
        norm = length**settings.length_penalty
        finished.offer(rows, grown[:, :beams, 1:], (ranks / norm).masked_fill(~ends, -torch.inf)[:, :beams])
        open_ranks, chosen = ranks.masked_fill(ends, -torch.inf).topk(beams)
        history = grown.take_along_dim(chosen[..., None], 1)
        scores = totals.masked_fill(ends, -torch.inf).gather(1, chosen)
        decoder.follow(parents.gather(1, chosen))

        alive = open_ranks[:, 0] / norm > finished.scores[rows, -1]
        if not alive.all():
            kept = survivors(alive)
            if not len(kept):
                break
            decoder.keep(kept)
            rows, history, scores = rows[kept], history[kept], scores[kept]
    return finished.best(settings.candidates)


def _best_continuations(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The top totals over all beams and tokens, with their beams and tokens.

    They lie in the blocks of the vocabulary with the top maxima, and a maximum is far cheaper than top-k.
    """
    rows, _, vocabulary = log_probs.shape
    width = math.gcd(vocabulary, 128)
    per_beam = vocabulary // width
    blocks = log_probs.view(rows, -1, width)
    offsets = scores.repeat_interleave(per_beam, 1)
    best = (blocks.amax(-1) + offsets).topk(min(count, blocks.shape[1])).indices
    shortlist = (
        blocks[torch.arange(rows, device=best.device)[:, None], best] + offsets.gather(1, best)[..., None]
    )
    totals, places = shortlist.flatten(1).topk(count)
    block = best.gather(1, places // width)
    return totals, block // per_beam, block % per_beam * width + places % width


class _Finished:
    """Each row's best ended sequences so far, best first. Unused places hold -1."""

    def __init__(self, rows: int, beams: int, limit: int, device: torch.device) -> None:
        self.tokens = torch.full((rows, beams, limit), -1, device=device)
        self.scores = torch.full((rows, beams), -torch.inf, device=device)

    def offer(self, rows: Tensor, tokens: Tensor, scores: Tensor) -> None:
        _, beams, limit = self.tokens.shape
        padded = torch.nn.functional.pad(tokens, (0, limit - tokens.shape[-1]), value=-1)
        self.scores[rows], order = torch.cat([self.scores[rows], scores], 1).topk(beams)
        self.tokens[rows] = torch.cat([self.tokens[rows], padded], 1).take_along_dim(order[..., None], 1)

    def best(self, count: int) -> list[list[Hypothesis]]:
        return [
            [
                Hypothesis([token for token in tokens if token >= 0], score)
                for tokens, score in zip(row_tokens, row_scores, strict=True)
                if score > -math.inf
            ]
            for row_tokens, row_scores in zip(
                self.tokens[:, :count].tolist(), self.scores[:, :count].tolist(), strict=True
            )
        ]
