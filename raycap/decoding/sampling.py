"""Greedy decoding and sampling: each sequence goes its own way."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from raycap.decoding.engine import Engine, Search
from raycap.decoding.rules import apply_rules
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import NO_START, Hypothesis, Stepper, sent


def roll_out(
    decoder: Stepper, settings: Decoding, keys: Sequence[int], with_greedy: bool = False
) -> list[list[Hypothesis]]:
    """`settings.candidates` sequences for each row, in the order drawn, and then any greedy one.

    A row's draws depend on its key and the seed alone, so they do not change with the batch.
    """
    return drawing(decoder, settings, keys, with_greedy).finish()


def drawing(decoder: Stepper, settings: Decoding, keys: Sequence[int], with_greedy: bool = False) -> Engine:
    """It reads a row's key when the row begins."""
    width = settings.candidates + with_greedy
    return Engine(decoder, width, settings.max_tokens, partial(_Draws, decoder, settings, width, keys))


class _Draws(Search):
    def __init__(
        self, decoder: Stepper, settings: Decoding, width: int, keys: Sequence[int], total: int
    ) -> None:
        super().__init__(decoder, settings, width)
        limit, self.drawn = settings.max_tokens, settings.candidates * settings.sample
        self.keys, self.uniform = keys, torch.zeros((total, self.drawn, limit), device=self.device)
        self.ended = torch.zeros((total, width), dtype=torch.bool, device=self.device)
        self.written = torch.full((total, width, limit), -1, device=self.device)
        self.totals = torch.zeros((total, width), device=self.device)

    def add(self, added: range) -> None:
        super().add(added)
        if self.drawn:
            seeds = ([self.settings.seed, self.keys[row]] for row in added)
            draws = [np.random.default_rng(seed).random(self.uniform.shape[1:]) for seed in seeds]
            self.uniform[added.start : added.stop] = sent(np.stack(draws).astype(np.float32), self.device)

    def advance(self, logits: Tensor) -> tuple[None, Tensor]:
        logits, rows, steps, drawn = logits.float(), self.rows, self.lengths - 1, self.drawn
        apply_rules(logits, self.history, self.settings, self.end, self.start != NO_START)
        picks = []
        if drawn:
            picks.append(_draw(shares_of(logits[:, :drawn], self.settings), self.uniform[rows, :, steps]))
        if drawn < logits.shape[1]:
            picks.append(_likeliest(logits[:, drawn:]))
        tokens, log_probs = (torch.cat(each, 1) for each in zip(*picks, strict=True))
        ended = self.ended[rows]
        self.totals[rows] += log_probs.masked_fill(ended, 0)
        self.written[rows, :, steps] = tokens.masked_fill(ended, -1)
        self.history = torch.cat([self.history, tokens[..., None]], -1)
        self.ended[rows] = ended = ended | (tokens == self.end)
        return None, ~ended.all(1)

    def results(self, rows: slice) -> list[list[Hypothesis]]:
        scores = self.totals[rows] / (self.written[rows] >= 0).sum(-1) ** self.settings.length_penalty
        return [
            [
                Hypothesis([token for token in tokens if token >= 0], score)
                for tokens, score in zip(*row, strict=True)
            ]
            for row in zip(self.written[rows].tolist(), scores.tolist(), strict=True)
        ]


def shares_of(logits: Tensor, settings: Decoding) -> Tensor:
    """In proportion to each token's chance of being drawn."""
    logits = logits if settings.temperature == 1 else logits / settings.temperature
    if 0 < settings.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(settings.top_k).values[..., -1:], -torch.inf)
    shares = logits.softmax(-1)
    if settings.top_p < 1:
        shares.mul_(shares >= _least_share(shares, settings.top_p))
    return shares


def _least_share(shares: Tensor, top_p: float, count: int = 256) -> Tensor:
    """That of the nucleus's last token. Most nuclei are small, so the whole vocabulary is seldom sorted."""
    count = min(count, shares.shape[-1])
    top = shares.topk(count).values
    reached = top.cumsum(-1) >= top_p
    least = top.gather(-1, (~reached).sum(-1, keepdim=True).clamp(max=count - 1))
    if count < shares.shape[-1] and (wider := ~reached[..., -1]).any():
        least[wider] = _least_share(shares[wider], top_p, 8 * count)
    return least


def _likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    tokens = logits.argmax(-1, keepdim=True)
    return tokens[..., 0], logits.log_softmax(-1).gather(-1, tokens)[..., 0]


def _draw(shares: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens, and their log-probabilities."""
    cumulative = shares.cumsum(-1)
    # A point in (0, total] never lands on a token whose probability is zero.
    point = (1 - uniform[..., None]).clamp(min=1e-12) * cumulative[..., -1:]
    tokens = torch.searchsorted(cumulative, point).clamp(max=shares.shape[-1] - 1)
    return tokens[..., 0], (shares.gather(-1, tokens) / cumulative[..., -1:]).log()[..., 0]
