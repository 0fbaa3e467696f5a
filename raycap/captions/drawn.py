"""Turns a model's logits into those from which sampling drew, so that samples are scored under them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from raycap.decoding.rules import apply_rules, merge_ends
from raycap.decoding.sampling import shares_of
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import NO_START


def as_drawn(
    logits: Tensor, labels: Tensor, real: Tensor, settings: Decoding, start: int, ends: Sequence[int]
) -> Tensor:
    """`logits` has a row for each `real` label. A token that was ruled out gets minus infinity."""
    if settings.repetition_penalty != 1:
        raise ValueError("Samples that were drawn with a repetition penalty cannot be scored.")
    if len(ends) > 1:
        logits = merge_ends(logits.clone(), ends)
    if settings.min_tokens or settings.no_repeat_ngram:
        logits = logits.masked_fill(_forbidden(logits, labels, real, settings, start, ends[0]), -torch.inf)
    if settings.top_k or settings.top_p < 1:
        # Rounding can put a token that was drawn just outside the nucleus.
        outside = (shares_of(logits.detach(), settings) == 0).scatter_(1, labels[real][:, None], False)
        logits = logits.masked_fill(outside, -torch.inf)
    return logits if settings.temperature == 1 else logits / settings.temperature


def _forbidden(
    logits: Tensor, labels: Tensor, real: Tensor, settings: Decoding, start: int, end: int
) -> Tensor:
    """All steps at once. Each token's history is padded in front, as that of a row that came late."""
    length = labels.shape[1]
    written = functional.pad(
        functional.pad(labels[:, :-1], (1, 0), value=start), (length - 1, 0), value=NO_START
    )
    scores = torch.zeros_like(logits)[:, None]
    apply_rules(scores, written.unfold(1, length, 1)[real][:, None], settings, end, start != NO_START)
    return scores[:, 0].isinf()
