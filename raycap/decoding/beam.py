"""Batched beam search, token for token that of transformers' `generate`."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.engine import Engine, Search
from raycap.decoding.rules import apply_rules
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import NO_START, Hypothesis, Stepper


class Guide(ABC):
    """Ranks the best tokens of every beam by a score of its own, which is not carried into the next step."""

    @abstractmethod
    def begin(self, beams: int, device: torch.device) -> None: ...

    @abstractmethod
    def rank(self, rows: Tensor, parents: Tensor, tokens: Tensor, totals: Tensor, norms: Tensor) -> Tensor:
        """`rows` are the live rows' places in the batch, and the next three are (rows, candidates).

        The search divides what it gets by `norms` (rows, 1) to compare lengths.
        """

    @abstractmethod
    def follow(self, rows: Tensor, chosen: Tensor) -> None:
        """The beams go on from these of the candidates that were ranked last."""


def beam_search(decoder: Stepper, settings: Decoding, guide: Guide | None = None) -> Engine:
    """Finds the best `settings.candidates` sequences for each row, best first.

    With several groups, each group's best comes before any group's second.
    """
    return Engine(decoder, settings.beams, settings.max_tokens, partial(_Beams, decoder, settings, guide))


class _Group:
    """Beams that compete with each other, for all rows of the batch. Plain beam search has one group."""

    def __init__(self, total: int, beams: int, limit: int, device: torch.device) -> None:
        self.scores = torch.full((total, beams), -torch.inf, device=device)
        self.scores[:, 0] = 0
        self.finished = _Finished(total, beams, limit, device)


class _Grown(NamedTuple):
    """A group after a step."""

    history: Tensor
    parents: Tensor
    taken: Tensor
    """The tokens that later groups pay for."""
    alive: Tensor


class _Beams(Search):
    def __init__(self, decoder: Stepper, settings: Decoding, guide: Guide | None, total: int) -> None:
        super().__init__(decoder, settings, settings.beams)
        self.beams, self.guide, limit = settings.beams // settings.groups, guide, settings.max_tokens
        self.groups = [_Group(total, self.beams, limit, self.device) for _ in range(settings.groups)]
        self.has_ended = torch.zeros(total, dtype=torch.bool, device=self.device)
        norms = [max(1, length) ** settings.length_penalty for length in range(limit + 1)]
        self.norms = torch.tensor(norms, dtype=torch.float32, device=self.device)
        if guide:
            guide.begin(self.beams, self.device)

    def advance(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        logits, has_ended, grown = logits.float().contiguous(), self.has_ended[self.rows], list[_Grown]()
        # In place, because fresh memory of this size costs more than the sum.
        log_probs = torch.log_softmax(logits, -1, out=logits)
        apply_rules(log_probs, self.history, self.settings, self.end, self.start != NO_START)
        parts = zip(
            self.groups, log_probs.split(self.beams, 1), self.history.split(self.beams, 1), strict=True
        )
        for group, own, history in parts:
            own = own.contiguous()
            for earlier in grown:
                taken = earlier.taken[:, None].expand(-1, self.beams, -1)
                own.scatter_add_(-1, taken, own.new_full(taken.shape, -self.settings.diversity))
            grown.append(self._grown(group, own, history, has_ended))
        self.history = torch.cat([each.history for each in grown], 1)
        alive = torch.stack([each.alive for each in grown]).any(0) & ~has_ended
        self.has_ended[self.rows] = ~alive
        return torch.cat([each.parents + number * self.beams for number, each in enumerate(grown)], 1), alive

    def _grown(self, group: _Group, log_probs: Tensor, history: Tensor, has_ended: Tensor) -> _Grown:
        beams, guide, lengths = self.beams, self.guide, self.lengths[:, None]
        norms, is_last = self.norms[lengths], lengths == self.settings.max_tokens
        # At most one continuation of each beam ends, so twice the beams always leave enough to go on.
        best = _best_of_each_beam if guide else _best_continuations
        totals, parents, tokens = best(log_probs, group.scores[self.rows], 2 * beams)
        ranks = totals
        if guide:
            ranks = guide.rank(self.rows, parents, tokens, totals, norms)
            ranks, order = ranks.masked_fill(totals.isinf(), -torch.inf).sort(descending=True, stable=True)
            ranks, order = ranks[:, : 2 * beams], order[:, : 2 * beams]
            totals, parents, tokens = (each.gather(1, order) for each in (totals, parents, tokens))

        grown = torch.cat([history.take_along_dim(parents[..., None], 1), tokens[..., None]], -1)
        ends = (tokens == self.end) | is_last
        ended = (ranks / norms).masked_fill(~ends | has_ended[:, None], -torch.inf)
        group.finished.offer(self.rows, grown[:, :beams, 1:], ended[:, :beams])
        open_ranks, chosen = ranks.masked_fill(ends, -torch.inf).topk(beams)
        grown = grown.take_along_dim(chosen[..., None], 1)
        group.scores[self.rows] = totals.masked_fill(ends, -torch.inf).gather(1, chosen)
        worst = group.finished.scores[self.rows, -1]
        alive = open_ranks[:, 0] / norms[:, 0] > worst
        if self.settings.early_stopping:
            alive &= worst.isinf()
        if guide:
            guide.follow(self.rows, order.gather(1, chosen))
        return _Grown(
            grown, parents.gather(1, chosen), tokens[:, :beams].where(is_last, grown[..., -1]), alive
        )

    def results(self, rows: slice) -> list[list[Hypothesis]]:
        count = self.settings.candidates
        return [
            [
                hypothesis
                for place in range(self.beams)
                for hypothesis in sorted(
                    (found[place] for found in row if place < len(found)), key=lambda each: -each.score
                )
            ][:count]
            for row in zip(*(group.finished.best(rows, count) for group in self.groups), strict=True)
        ]


def _best_of_each_beam(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """A beam that the guide favours must not lose all its continuations to the language score alone."""
    rows, beams, vocabulary = log_probs.shape
    count = min(count, vocabulary)
    totals, _, tokens = _best_continuations(log_probs.view(rows * beams, 1, -1), scores.view(-1, 1), count)
    parents = torch.arange(beams, device=tokens.device).repeat_interleave(count).expand(rows, -1)
    return totals.view(rows, -1), parents, tokens.view(rows, -1)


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

    def best(self, rows: slice, count: int) -> list[list[Hypothesis]]:
        return [
            [
                Hypothesis([token for token in tokens if token >= 0], score)
                for tokens, score in zip(row_tokens, row_scores, strict=True)
                if score > -math.inf
            ]
            for row_tokens, row_scores in zip(
                self.tokens[rows, :count].tolist(), self.scores[rows, :count].tolist(), strict=True
            )
        ]
