"""Greedy decoding and sampling: each sequence goes its own way."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raycap.decoding.rules import apply_rules
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import NO_START, Hypothesis, Stepper, survivors


def roll_out(
    decoder: Stepper, settings: Decoding, keys: Sequence[int], with_greedy: bool = False
) -> list[list[Hypothesis]]:
    """`settings.candidates` sequences for each row, in the order drawn, and then any greedy one.

    A row's draws depend on its key and the seed alone, so they do not change with the batch.
    """
    width, limit, device = settings.candidates + with_greedy, settings.max_tokens, decoder.device
    count, drawn = decoder.begin(width, limit), settings.candidates * settings.sample
    draws = np.stack([np.random.default_rng([settings.seed, key]).random((width, limit)) for key in keys])
    uniform = torch.tensor(draws, dtype=torch.float32, device=device)
    rows = torch.arange(count, device=device)
    history = torch.full((count, width, 1), decoder.start, device=device)
    ended = torch.zeros((count, width), dtype=torch.bool, device=device)
    written = torch.full((count, width, limit), -1, device=device)
    totals = torch.zeros((count, width), device=device)

    for step in range(limit):
        logits = decoder.step(history[..., -1]).float()
        apply_rules(logits, history, settings, decoder.end, decoder.start != NO_START)
        picks = [_draw(shares_of(logits[:, :drawn], settings), uniform[rows, :drawn, step])] if drawn else []
        picks += [_likeliest(logits[:, drawn:])] if drawn < width else []
        tokens, log_probs = (torch.cat(each, 1) for each in zip(*picks, strict=True))
        totals[rows] += log_probs.masked_fill(ended, 0)
        written[rows, :, step] = tokens.masked_fill(ended, -1)
        history = torch.cat([history, tokens[..., None]], -1)
        ended = ended | (tokens == decoder.end)
        alive = ~ended.all(1)
        if not alive.all():
            kept = survivors(alive)
            if not len(kept):
                break
            decoder.keep(kept)
            rows, history, ended = rows[kept], history[kept], ended[kept]

    scores = totals / (written >= 0).sum(-1) ** settings.length_penalty
    return [
        [
            Hypothesis([token for token in tokens if token >= 0], score)
            for tokens, score in zip(*row, strict=True)
        ]
        for row in zip(written.tolist(), scores.tolist(), strict=True)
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
