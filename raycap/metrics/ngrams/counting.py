"""Counts a caption's runs of words."""

from collections import Counter
from functools import lru_cache

from raycap.metrics.overlap import REMEMBERED_TEXTS
from raycap.metrics.rouge import words_of

LONGEST = 4

Ngram = tuple[str, ...]


@lru_cache(REMEMBERED_TEXTS)
def ngrams_of(caption: str) -> list[Counter[Ngram]]:
    """Its single words, its pairs and so on. The words are ROUGE's."""
    words = words_of(caption)
    return [
        Counter(zip(*(words[start:] for start in range(length)), strict=False))
        for length in range(1, LONGEST + 1)
    ]
