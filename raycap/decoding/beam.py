"""Batched beam search, token for token that of transformers' `generate`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.rules import apply_rules
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import NO_START, Hypothesis, Stepper, survivors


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


class Guide(ABC):
    """A rescorer that keeps something for each beam, and is shown the best tokens of every beam."""

    @abstractmethod
    def begin(self, beams: int) -> None: ...

    @abstractmethod
    def rank(self, parents: Tensor, tokens: Tensor, totals: Tensor, norm: float) -> Tensor:
        """All are (rows, candidates). The search divides what it gets by `norm` to compare lengths."""

    @abstractmethod
    def follow(self, chosen: Tensor) -> None:
        """The beams go on from these of the candidates that were ranked last."""

    @abstractmethod
    def keep(self, rows: Tensor) -> None: ...


@torch.no_grad()
def beam_search(
    decoder: Stepper, settings: Decoding, rescore: Rescorer | Guide | None = None
) -> list[list[Hypothesis]]:
    """The best `settings.candidates` sequences for each row, best first.

    With several groups, each group's best comes before any group's second.
    """
    count, width = decoder.begin(settings.beams, settings.max_tokens), settings.beams // settings.groups
    groups = [_Group(decoder, count, width, settings, rescore) for _ in range(settings.groups)]
    if isinstance(rescore, Guide):
        rescore.begin(width)

    for _ in range(settings.max_tokens):
        history = torch.cat([group.history for group in groups], 1)
        logits = decoder.step(history[..., -1]).float().contiguous()
        # In place, because fresh memory of this size costs more than the sum.
        log_probs = torch.log_softmax(logits, -1, out=logits)
        apply_rules(log_probs, history, settings, decoder.end, decoder.start != NO_START)
        parents = []
        for number, group in enumerate(groups):
            own = log_probs[:, number * width : (number + 1) * width].contiguous()
            for earlier in groups[:number]:
                taken = earlier.taken[:, None].expand(-1, width, -1)
                own.scatter_add_(-1, taken, own.new_full(taken.shape, -settings.diversity))
            parents.append(group.advance(own) + number * width)
        decoder.follow(torch.cat(parents, 1))

        alive = torch.stack([group.alive for group in groups]).any(0)
        if not alive.all():
            kept = survivors(alive)
            if not len(kept):
                break
            decoder.keep(kept)
            for group in groups:
                group.keep(kept)
    return [
        [
            hypothesis
            for place in range(width)
            for hypothesis in sorted(
                (found[place] for found in row if place < len(found)), key=lambda each: -each.score
            )
        ][: settings.candidates]
        for row in zip(*(group.finished.best(settings.candidates) for group in groups), strict=True)
    ]


class _Group:
    """Beams that compete with each other. Plain beam search has one group."""

    def __init__(
        self, decoder: Stepper, count: int, beams: int, settings: Decoding, rescore: Rescorer | Guide | None
    ) -> None:
        self.beams, self.settings, self.rescore, self.end = beams, settings, rescore, decoder.end
        self.rows = torch.arange(count, device=decoder.device)
        self.history = torch.full((count, beams, 1), decoder.start, device=decoder.device)
        self.scores = torch.full((count, beams), -torch.inf, device=decoder.device)
        self.scores[:, 0] = 0
        self.finished = _Finished(count, beams, settings.max_tokens, decoder.device)

    def advance(self, log_probs: Tensor) -> Tensor:
        """Grow by one token, and return the beam that each new one continues."""
        beams, length, rescore = self.beams, self.history.shape[-1], self.rescore
        norm = length**self.settings.length_penalty
        # At most one continuation of each beam ends, so twice the beams always leave enough to go on.
        best = _best_of_each_beam if isinstance(rescore, Guide) else _best_continuations
        totals, parents, tokens = best(log_probs, self.scores, 2 * beams)
        ranks = totals
        if rescore is not None:
            if isinstance(rescore, Guide):
                ranks = rescore.rank(parents, tokens, totals, norm)
            else:
                ranks = rescore(Candidates(self.rows, self._grown(parents, tokens)[..., 1:], totals))
            ranks, order = ranks.masked_fill(totals.isinf(), -torch.inf).sort(descending=True, stable=True)
            ranks, order = ranks[:, : 2 * beams], order[:, : 2 * beams]
            totals, parents, tokens = (each.gather(1, order) for each in (totals, parents, tokens))

        grown, ends = (
            self._grown(parents, tokens),
            (tokens == self.end) | (length == self.settings.max_tokens),
        )
        ended = (ranks / norm).masked_fill(~ends, -torch.inf)
        self.finished.offer(self.rows, grown[:, :beams, 1:], ended[:, :beams])
        open_ranks, chosen = ranks.masked_fill(ends, -torch.inf).topk(beams)
        self.history = grown.take_along_dim(chosen[..., None], 1)
        self.scores = totals.masked_fill(ends, -torch.inf).gather(1, chosen)
        self.taken = tokens[:, :beams] if length == self.settings.max_tokens else self.history[..., -1]
        worst = self.finished.scores[self.rows, -1]
        self.alive = open_ranks[:, 0] / norm > worst
        if self.settings.early_stopping:
            self.alive &= worst.isinf()
        if isinstance(rescore, Guide):
            rescore.follow(order.gather(1, chosen))
        return parents.gather(1, chosen)

    def _grown(self, parents: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat([self.history.take_along_dim(parents[..., None], 1), tokens[..., None]], -1)

    def keep(self, rows: Tensor) -> None:
        self.rows, self.history, self.scores = self.rows[rows], self.history[rows], self.scores[rows]
        if isinstance(self.rescore, Guide):
            self.rescore.keep(rows)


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
