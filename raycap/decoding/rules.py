"""Length and repetition rules. Each touches only the tokens it concerns, never the whole vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raycap.decoding.settings import Decoding


def apply_rules(
    scores: Tensor, history: Tensor, settings: Decoding, end: int, has_start: bool = True
) -> None:
    """Change `scores` (rows, beams, vocabulary) in place. `history` begins with the start token.

    Without `has_start`, that first token only holds a place, and no rule sees it.
    """
    if history.shape[-1] <= settings.min_tokens:
        scores[..., end] = -torch.inf
    if not has_start:
        history = history[..., 1:]
    if settings.repetition_penalty != 1:
        seen, penalty = scores.gather(-1, history), settings.repetition_penalty
        scores.scatter_(-1, history, torch.where(seen < 0, seen * penalty, seen / penalty))
    length, size = history.shape[-1], settings.no_repeat_ngram
    if 0 < size <= length:
        ngrams = history.unfold(-1, size, 1)
        would_repeat = (ngrams[..., :-1] == history[..., None, length - size + 1 :]).all(-1)
        scores.scatter_add_(-1, ngrams[..., -1], torch.where(would_repeat, -torch.inf, 0.0))


def merge_ends(logits: Tensor, ends: Sequence[int]) -> Tensor:
    """In place, give the first end token the probability of them all."""
    if len(ends) > 1:
        ending = logits[..., list(ends)].logsumexp(-1)
        logits[..., list(ends)], logits[..., ends[0]] = -torch.inf, ending
    return logits
