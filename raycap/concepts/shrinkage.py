"""Per-label thresholds that move from the global one only as far as held-out images support."""

import math
from typing import NamedTuple

import numpy as np

from raycap.concepts.per_label import per_label_thresholds
from raycap.concepts.thresholds import TIE, best_threshold, checked, mean_f1

# From the most cautious, which keeps the global threshold and so wins a tie.
STRENGTHS = (math.inf, 3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 0.0)


class Shrunk(NamedTuple):
    thresholds: np.ndarray
    strength: float


def shrunk_thresholds(
    scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None = None, folds: int = 5, seed: int = 0
) -> Shrunk:
    """A label with n gold images moves n / (n + strength) of the way to its own best threshold.

    The strength is chosen by cross-validation.
    """
    scores, gold, sizes = checked(scores, gold, sizes)
    fold = np.random.default_rng(seed).permutation(len(scores)) % folds
    totals = np.zeros(len(STRENGTHS))
    for held in (fold == number for number in np.unique(fold) if len(scores) > 1):
        candidates = _candidates(scores[~held], gold[~held], sizes[~held])
        part = scores[held], gold[held], sizes[held]
        totals += [mean_f1(part[0] >= each, *part[1:]) * held.sum() for each in candidates]
    best = int(np.argmax(totals >= totals.max() - TIE))
    return Shrunk(_candidates(scores, gold, sizes)[best], STRENGTHS[best])


def _candidates(scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    common = best_threshold(scores, gold, sizes)
    own, evidence = per_label_thresholds(scores, gold, sizes, start=common), gold.sum(0)
    return [
        (common + (own - common) * (evidence / (evidence + strength) if strength else 1)).astype(scores.dtype)
        for strength in STRENGTHS
    ]
