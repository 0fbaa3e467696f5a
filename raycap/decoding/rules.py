"""Length and repetition rules. Each touches only the tokens it concerns, never the whole vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raycap.decoding.settings import Decoding


def apply_rules(
    scores: Tensor, history: Tensor, settings: Decoding, end: int, has_start: bool = True
) -> None:
    """Change `scores` (rows, beams, vocabulary) in place. `history` begins with the start token.

    Without `has_start`, that first token only holds a place, and no rule sees it. Nor does any see the
    negative tokens that stand in front of a row that is shorter than the others.
    """
    if not has_start:
        history = history[..., 1:]
    if settings.min_tokens:
        scores[..., end].masked_fill_((history >= 0).sum(-1) < settings.min_tokens + has_start, -torch.inf)
    if settings.repetition_penalty != 1:
        # Padding stands for the last token, so that all that is written to one place is the same.
        last = history[..., -1:]
        tokens = torch.where(history < 0, last, history).clamp(min=0)
        seen, penalty = scores.gather(-1, tokens), settings.repetition_penalty
        lowered = torch.where(seen < 0, seen * penalty, seen / penalty)
        scores.scatter_(-1, tokens, torch.where(last < 0, seen, lowered))
    length, size = history.shape[-1], settings.no_repeat_ngram
    if 0 < size <= length:
        ngrams = history.unfold(-1, size, 1)
        would_repeat = (ngrams[..., :-1] == history[..., None, length - size + 1 :]).all(-1)
        bans = torch.where(would_repeat & (ngrams[..., 0] >= 0), -torch.inf, 0.0)
        scores.scatter_add_(-1, ngrams[..., -1].clamp(min=0), bans)


def merge_ends(logits: Tensor, ends: Sequence[int]) -> Tensor:
    """In place, give the first end token the probability of them all."""
    if len(ends) > 1:
        # One by one, because a list of tokens would be copied to the GPU, and the host would wait for that.
        logits[..., ends[0]] = torch.stack([logits[..., end] for end in ends], -1).logsumexp(-1)
        for end in ends[1:]:
            logits[..., end].fill_(-torch.inf)
    return logits
