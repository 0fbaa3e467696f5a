"""BLEU-4 (Papineni et al., 2002), as pycocoevalcap computes it: for a whole split, and for one caption."""

from collections.abc import Sequence

import numpy as np

from raycap.metrics.ngrams.counting import LONGEST, ngrams_of
from raycap.metrics.scorer import Scorer

# What pycocoevalcap adds above and below each fraction, so that none is 0 or undefined.
_ABOVE, _BELOW = 1e-15, 1e-9


def _counts(captions: Sequence[str], references: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pair: the matched n-grams of each length, all the caption's, and the reference's words."""
    pairs = [(ngrams_of(own), ngrams_of(true)) for own, true in zip(captions, references, strict=True)]
    matched = [[(one & other).total() for one, other in zip(own, true, strict=True)] for own, true in pairs]
    written = [[each.total() for each in own] for own, _ in pairs]
    return np.array(matched), np.array(written), np.array([true[0].total() for _, true in pairs])


def _bleu(matched: np.ndarray, written: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    precision = ((matched + _ABOVE) / (written + _BELOW)).prod(-1) ** (1 / LONGEST)
    return precision * np.exp(np.minimum(0, 1 - (wanted + _BELOW) / (written[..., 0] + _ABOVE)))


def bleu4_shares(captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """A number for each image, whose mean is the BLEU-4 of them all together.

    BLEU pools its counts before it divides. Each number is the pooled score plus that image's first-order
    influence on it, so that intervals and paired tests can treat BLEU as they do any mean.
    """
    matched, written, wanted = counts = _counts(captions, references)
    more_matched, more_written, more_wanted = (each / np.maximum(each.mean(0), _BELOW) for each in counts)
    influence = (more_matched - more_written).mean(1)
    if wanted.sum() > (words := written[:, 0].sum()) > 0:
        influence -= wanted.sum() / words * (more_wanted - more_written[:, 0])
    return _bleu(matched.sum(0), written.sum(0), wanted.sum()) * (1 + influence - influence.mean())


class SentenceBleu(Scorer):
    both_empty = 0.0

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        return _bleu(*_counts(captions, references))[None]
